// The backward pass of gpu.mma, for 16-bit inputs. Read pass.cuh first; the techniques are those of forward/4_mma.cu.
// Macros: DIM and V_DIM (padded), BLOCK_RESIDENT, BLOCK_STREAMED, RESIDENT_BLOCKS, and those of the headers.
#include "backward/ordered_dq.cuh"
#include "backward/warp_tile.cuh"
#include "common/order.cuh"
#include "common/shared_memory.cuh"
#include "mma/loader.cuh"
#include "mma/operands.cuh"

// A warp has one or two tiles of 16 resident rows. With two, each streamed fragment that it loads is used twice.
constexpr int WARP_ROWS = BLOCK_RESIDENT / (THREADS / WARP), WARP_TILES = WARP_ROWS / 16;

using Scores = Fragment<BLOCK_STREAMED>[WARP_TILES];

struct Shared {
  Residents<SharedTile<BLOCK_RESIDENT, DIM>, SharedTile<BLOCK_RESIDENT, V_DIM>> resident;
  SharedTile<BLOCK_STREAMED, DIM> qk[2];
  SharedTile<BLOCK_STREAMED, V_DIM> ov[2];
#if ORDERED_DQ
  OrderedDq::Buffers d_scores;
#endif
  StreamedTerms<BLOCK_STREAMED> terms[2];
};
NEEDS_SHARED_MEMORY(Shared)

// result += resident * transpose(streamed), for the warp's rows of `resident`.
template <int Depth>
INLINE void add_dots(Scores& result, SharedTile<BLOCK_RESIDENT, Depth>& resident, int first_row,
                     SharedTile<BLOCK_STREAMED, Depth>& streamed) {
  UNROLL for (int d = 0; d < Depth; d += 16) {
    OperandFragment<Element> a[WARP_TILES];
    UNROLL for (int t = 0; t < WARP_TILES; ++t) a[t] = load_a(resident, first_row + 16 * t, d);
    UNROLL for (int j = 0; j < BLOCK_STREAMED; j += 16) {
      const auto b = load_b_transposed(streamed, j, d);
      UNROLL for (int t = 0; t < WARP_TILES; ++t) add_product(accumulators_at(result[t], j), a[t], b);
    }
  }
}

// result += factors * streamed
template <int Width>
INLINE void add_rows(Fragment<Width> (&result)[WARP_TILES], Scores& factors,
                     SharedTile<BLOCK_STREAMED, Width>& streamed) {
  UNROLL for (int j = 0; j < BLOCK_STREAMED; j += 16) {
    OperandFragment<Element> a[WARP_TILES];
    UNROLL for (int t = 0; t < WARP_TILES; ++t) a[t] = rounded<Element>(accumulators_at(factors[t], j));
    UNROLL for (int column = 0; column < Width; column += 16) {
      const auto b = load_b(streamed, j, column);
      UNROLL for (int t = 0; t < WARP_TILES; ++t) add_product(accumulators_at(result[t], column), a[t], b);
    }
  }
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS) void mma_backward(
    const Params p, const Backward b, const Order order) {
  Shared& shared = shared_memory<Shared>();
  WorkItem item = order.item<BLOCK_RESIDENT, RESIDENT>(p, blockIdx.x);
  const int warp = warp_index(), first_row = warp * WARP_ROWS, top = item.begin(RESIDENT) + first_row;

  auto start_loading_step = [&](int stage, Step step) {
    WorkItem step_item = item;
    step.enter(p, step_item);
    const Inputs streamed = inputs_of<STREAMED>(p, b, step_item);
    start_loading(shared.qk[stage], streamed.qk, step.block.first, item.end(STREAMED), p.dim);
    start_loading(shared.ov[stage], streamed.ov, step.block.first, item.end(STREAMED), p.v_dim);
    if (STREAMED == QUERIES && warp == 0) shared.terms[stage].start_loading(p, b, step_item, step.block.first);
  };

  const Inputs resident = inputs_of<RESIDENT>(p, b, item);
  start_loading(shared.resident.qk, resident.qk, item.begin(RESIDENT), item.end(RESIDENT), p.dim);
  if (MAKES_D_QK) start_loading(shared.resident.ov, resident.ov, item.begin(RESIDENT), item.end(RESIDENT), p.v_dim);
  PassSteps steps(p, item);
  Step next_step = steps.next(p, item);
  start_loading_step(0, next_step);
  ResidentTerms resident_terms[WARP_TILES];
  UNROLL for (int t = 0; t < WARP_TILES; ++t) resident_terms[t] = {p, b, item, top + 16 * t};

  Fragment<DIM> d_qk[WARP_TILES] = {};
  Fragment<V_DIM> d_v[WARP_TILES] = {};
  ParamGradAccumulator param_acc;
#if ORDERED_DQ
  OrderedDq d_q(shared.d_scores, p, item);
#endif
  int stage = 0;
  NO_UNROLL for (;; stage ^= 1) {
    ptx::cp_async_wait_all();
    __syncthreads();  // one stage is full, and every warp has finished with the other
    const Block block = next_step.block;
    next_step.enter(p, item);
#if ORDERED_DQ
    d_q.take_turns(b, d_q.tile_of(p, item, block));
#endif
    if (!block.last) start_loading_step(stage ^ 1, next_step = steps.next(p, item));
#if ORDERED_DQ
    d_q.advance(stage ^ 1, d_q.tile_of(p, item, block), shared.resident.qk, p, b);
#endif
    BackwardWarpTile<BLOCK_STREAMED> warp_tiles[WARP_TILES];
    UNROLL for (int t = 0; t < WARP_TILES; ++t) warp_tiles[t] = {p, item, top + 16 * t, block};

    Scores weights = {}, d_scores = {};  // at first the dot products, and the weights' gradients
    add_dots(weights, shared.resident.qk, first_row, shared.qk[stage]);
    if (MAKES_D_QK) add_dots(d_scores, shared.resident.ov, first_row, shared.ov[stage]);
    UNROLL for (int t = 0; t < WARP_TILES; ++t) {
      warp_tiles[t].differentiate(weights[t], d_scores[t], p, b, resident_terms[t], shared.terms[stage], param_acc,
                                  [] {});
      warp_tiles[t].store_factors(weights[t], d_scores[t], p, b);
#if ORDERED_DQ
      d_q.store_d_scores(stage, d_scores[t], item, first_row + 16 * t);
#endif
    }
    if (MAKES_D_V) add_rows(d_v, weights, shared.ov[stage]);
    if (MAKES_D_QK) add_rows(d_qk, d_scores, shared.qk[stage]);
    if (block.last) break;
  }
#if ORDERED_DQ
  d_q.finish(stage, shared.resident.qk, p, b);
#endif

  UNROLL for (int t = 0; t < WARP_TILES; ++t) store_gradients(d_qk[t], d_v[t], p, b, item, top + 16 * t);
  param_acc.flush(b.param_grads);
}
