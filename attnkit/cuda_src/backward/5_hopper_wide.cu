// The backward pass of gpu.hopper for heads wider than 256. Read pass.cuh and forward/5_hopper_wide.cu first.
// Macros: DIM and V_DIM (padded); HELD, the resident columns that stay in registers; V_IN_K, true in a pass for d_q if
// the values are the keys' first columns; and those of the headers.
//
// The warpgroups have the same roles as going forward, with other tiles in the pipelines:
//   pass       keys                                        weights    values
//   d_v        q                                           weights    d_out
//   d_q, d_k   streamed.ov, then any tail of streamed.qk   d_scores   streamed.qk, which the scorer reads as well
// The accumulators hold 512 columns. The scorer itself accumulates the rest of a wider gradient, its tail.
#include "backward/wide.cuh"
#include "common/order.cuh"
#include "common/shared_memory.cuh"
#include "wide/accumulator.cuh"
#include "wide/loader.cuh"
#include "wide/scorer.cuh"

static_assert(BLOCK_RESIDENT == WARPGROUP_ROWS && BLOCK_STREAMED == BLOCK && CLUSTER == 1);
constexpr int SHARED_CHUNKS = MAKES_D_QK ? VALUE_CHUNKS : 0, TERM_WARP = 3;
constexpr bool HAS_TAIL = GRADIENT_DIM > VALUE_CHUNKS * CHUNK;
constexpr int TERM_STAGES = HAS_TAIL && Variant::drops_weights ? 1 : 2;  // the widest heads leave no room for more

struct Shared {
  SharedTile<WARPGROUP_ROWS, DIM - HELD> resident_qk;
#if !MAKES_D_V
  SharedTile<WARPGROUP_ROWS, V_DIM> resident_ov;
#endif
  SharedTiles tiles;
  SharedSignals signals;
  StreamedTerms<BLOCK> terms[TERM_STAGES];
  PipelineBarriers<TERM_STAGES> term_barriers;
};
NEEDS_SHARED_MEMORY(Shared)

INLINE void load(Shared& shared, const Params& p, const Backward& b, WorkItem item, const ptx::TensorMap& qk_map,
                 const ptx::TensorMap& ov_map) {
  Loader loader(shared.tiles, shared.signals);
  Pipeline terms(shared.terms, shared.term_barriers);
  Steps<BLOCK> steps(p, item);
  for (Step step{}; !step.block.last;) {
    step = steps.next(p, item);
    step.enter(p, item);
    const RowRange range = STREAMED == KEYS ? RowRange{item.batch, item.kv_head, item.kv_start(), item.kv_length(p)}
                                            : RowRange{item.batch, item.head, item.q_start(), item.q_length(p)};
    const Inputs inputs = inputs_of<STREAMED>(p, b, item);
    const HeadSource qk{qk_map, range, inputs.qk, p.dim, DIM - SLAB_COLUMNS};
    const HeadSource ov{ov_map, range, inputs.ov, p.v_dim, V_DIM - SLAB_COLUMNS};
    if (MAKES_D_QK && !V_IN_K) loader.load_keys(ov, step.block.first, 0, V_DIM);
    if (MAKES_D_QK) loader.load_values(qk, step.block.first);
    loader.load_keys(qk, step.block.first, SHARED_CHUNKS * CHUNK, DIM);
    if (MAKES_D_V) loader.load_values(ov, step.block.first);
    if (STREAMED == QUERIES && warp_index() == TERM_WARP)
      terms.write([&](StreamedTerms<BLOCK>& stage, ptx::Mbarrier& full) {
        stage.start_loading(p, b, item, step.block.first);
        ptx::cp_async_mbarrier_arrive(full);
      });
  }
  ptx::cp_async_wait_all();
}

INLINE void score(Shared& shared, const Params& p, const Backward& b, WorkItem item) {
  Scorer scorer(shared.tiles, shared.signals);
  Pipeline terms(shared.terms, shared.term_barriers);
  const Inputs inputs = inputs_of<RESIDENT>(p, b, item);
  const int top = item.begin(RESIDENT) + my_top_row(), end = max(item.end(RESIDENT), 0);
  Resident<DIM, HELD> resident_qk{shared.resident_qk};
#if !MAKES_D_V
  Resident<V_DIM, 0> resident_ov{shared.resident_ov};
  resident_ov.load(p.v_dim, [&](int r) { return row_of(inputs.ov, top + r, end); });
#endif
  resident_qk.load(p.dim, [&](int r) { return row_of(inputs.qk, top + r, end); });
  const ResidentTerms resident_terms(p, b, item, top);

  Fragment<SLAB_COLUMNS> tail = {};
  ParamGradAccumulator param_acc;
  Steps<BLOCK> steps(p, item);
  NO_UNROLL for (Step step{}; !step.block.last;) {
    step = steps.next(p, item);
    step.enter(p, item);
    Fragment<BLOCK> weights, d_scores;  // at first the dot products, and the weights' gradients
#if !MAKES_D_V
    // This product comes first, since the chunks of qk are still in use by the accumulators, or on their way.
    Scorer ahead = scorer;  // if v lies in k, both products read the same chunks
    // The shuffle hides that from the compiler, which would keep all their descriptors in registers, and spill.
    UNROLL for (auto& pipeline : ahead.values) pipeline.count = __shfl_sync(ALL_LANES, pipeline.count, 0);
    (V_IN_K ? ahead : scorer).start_dots<V_IN_K ? SHARED_CHUNKS : 0>(d_scores, resident_ov);
    scorer.finish_dots(d_scores, !V_IN_K);
#endif
    const BackwardWarpTile<BLOCK> warp_tile(p, item, top, step.block);
    scorer.start_dots<SHARED_CHUNKS>(weights, resident_qk);
    scorer.finish_dots(weights, MAKES_D_V);

    const auto& streamed_terms = STREAMED == QUERIES ? terms.wait() : terms.current();
    warp_tile.differentiate(weights, d_scores, p, b, resident_terms, streamed_terms, param_acc, [] {});
    if (STREAMED == QUERIES) terms.advance(), terms.release_previous_per_thread();
    __syncwarp();
    scorer.write_weights(MAKES_D_V ? weights : d_scores, {{1, 1}}, step.block.last);
    scorer.send(0, ACCUMULATORS);
    warp_tile.store_factors(weights, d_scores, p, b);

    if constexpr (HAS_TAIL) {
      PackedFragment<BLOCK> rounded;
      rounded.round_from(d_scores);
      const auto& first_slab = reinterpret_cast<const SharedTile<BLOCK, SLAB_COLUMNS>&>(scorer.keys.previous());
      start_adding_product(tail, rounded, first_slab);
      finish_products<0>(tail, rounded);
      scorer.keys.release_previous();
    }
  }

  auto destination = [&](int r) { return gradient_row(p, b, item, top + fragment_row(r)); };
  scorer.send_destinations(destination);
  if constexpr (HAS_TAIL)
    UNROLL for (int r = 0; r < 2; ++r) destination(r).store<Element>(tail, r, VALUE_CHUNKS * CHUNK, p.dim);
  param_acc.flush(b.param_grads);
}

// The maps are those of the streamed side.
extern "C" __global__ __launch_bounds__(THREADS, 1) void hopper_wide_backward(
    const __grid_constant__ Params p, const __grid_constant__ Backward b, const __grid_constant__ Order order,
    const __grid_constant__ ptx::TensorMap qk_map, const __grid_constant__ ptx::TensorMap ov_map) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.signals.init();
    shared.term_barriers.init(WARP, ptx::WARPGROUP);
    ptx::fence_proxy_async();
  }
  __syncthreads();

  auto item = [&] { return order.item<BLOCK_RESIDENT, RESIDENT>(p, blockIdx.x); };
  auto accumulate = [&](int number) {
    Accumulator(shared.tiles, shared.signals, number).run([&](const Destination& to, auto& sums, int r, int left) {
      to.store<Element>(sums, r, left, gradient_columns(p));
    });
  };
  run_roles([&] { load(shared, p, b, item(), qk_map, ov_map); }, [&] { score(shared, p, b, item()); }, accumulate);
}
