// The backward pass of gpu.hopper. Read pass.cuh first; the techniques are those of forward/5_hopper.cu.
// Macros: DIM and V_DIM (padded), BLOCK_RESIDENT, BLOCK_STREAMED, RESIDENT_STAGES, QK_STAGES, OV_STAGES, LOADER,
// OVERLAPS, ATOMIC_DQ, and those of the headers.
//
// The producer's four warps have a task each: one schedules, and three each fill a pipeline of tiles. So none is held
// up when another's pipeline is full. While one consumer does its elementwise work, the other keeps the tensor cores
// busy. If there are the registers and stages for it (OVERLAPS), a step's gradient products are put off until the
// consumer's next turn, so that they and its next scores run back to back.
#include "backward/atomic_dq.cuh"
#include "backward/warp_tile.cuh"
#include "common/shared_memory.cuh"
#include "hopper/bias_prefetcher.cuh"
#include "hopper/loaders.cuh"
#include "hopper/pipeline.cuh"
#include "hopper/products.cuh"
#include "hopper/scheduler.cuh"
#include "ptx/pdl.cuh"
#include "ptx/prefetch.cuh"

using Loader = LOADER;
constexpr int CONSUMERS = BLOCK_RESIDENT / WARPGROUP_ROWS, CONSUMER_WARPS = 4 * CONSUMERS;
constexpr int STEP_STAGES = QK_STAGES > 2 || OV_STAGES > 2 ? 4 : 3;  // the scheduler runs ahead of the tiles
constexpr int PRODUCER_REGISTERS = CONSUMERS == 3 ? 32 : 24;          // it spills a few words, but has time to spare
constexpr bool PING_PONG = OVERLAPS || !MAKES_D_Q;                    // a dQ pass with no overlap is 6% faster without

using ResidentTiles = Residents<SharedTile<WARPGROUP_ROWS, DIM>, SharedTile<WARPGROUP_ROWS, V_DIM>>;

// What the scheduler tells the other warps about each step.
struct StepInfo {
  StreamedTerms<BLOCK_STREAMED> terms;
  Step step;
};

struct Shared {
  ResidentTiles resident[CONSUMERS][RESIDENT_STAGES];
  SharedTile<BLOCK_STREAMED, DIM> qk[QK_STAGES];
  SharedTile<BLOCK_STREAMED, V_DIM> ov[OV_STAGES];
  DqBuffers<ATOMIC_DQ * BLOCK_STREAMED> dq_buffers;
  BiasPrefetcher<BLOCK_STREAMED, STREAMED>::Buffer biases[CONSUMER_WARPS];
  StepInfo steps[STEP_STAGES];
  Job jobs[2];
  PipelineBarriers<RESIDENT_STAGES> resident_barriers[CONSUMERS];
  PipelineBarriers<QK_STAGES> qk_barriers;
  PipelineBarriers<OV_STAGES> ov_barriers;
  PipelineBarriers<STEP_STAGES> step_barriers;
  PipelineBarriers<2> job_barriers;
};
NEEDS_SHARED_MEMORY(Shared)

template <Axis Along> INLINE RowRange range_of(const Params& p, const Head& head) {
  if (Along == KEYS) return {head.batch, head.kv_head, head.kv_start(), head.kv_length(p)};
  return {head.batch, head.head, head.q_start(), head.q_length(p)};
}

// The scheduler warp fetches work items, and sends each of their steps to the other warps.
INLINE void schedule_steps(Shared& shared, const Params& p, const Backward& b, const Schedule& schedule) {
  Pipeline job_writer(shared.jobs, shared.job_barriers), jobs(shared.jobs, shared.job_barriers);
  Pipeline steps(shared.steps, shared.step_barriers);
  for (bool first = true;; first = false) {
    Job job = schedule.next_job<BLOCK_RESIDENT, RESIDENT>(job_writer, jobs, p, first);
    if (!job.exists) return;

    Steps<BLOCK_STREAMED> walk(p, job.item);
    Step step;
    do {
      step = walk.next(p, job.item);
      step.enter(p, job.item);
      steps.write([&](StepInfo& stage, ptx::Mbarrier& full) {
        if (STREAMED == QUERIES) {
          stage.terms.start_loading(p, b, job.item, step.block.first);
          ptx::cp_async_mbarrier_arrive(full);
        }
        if (lane() == 0) {
          stage.step = step;
          ptx::mbarrier_arrive(full);
        }
        __syncwarp();
      });
    } while (!step.block.last);
  }
}

// The consumers read an item's rows of `out` themselves, for `delta`, so a warp brings those into the L2 cache first.
INLINE void prefetch_out(const Params& p, const WorkItem& item) {
  NO_UNROLL for (int row = max(item.q_begin, 0) + lane(); row < item.q_end; row += WARP)
    NO_UNROLL for (int column = 0; column < p.v_dim; column += 32) ptx::prefetch_l2(&item.out(p)(row, column));
  __syncwarp();
}

INLINE void load_resident(Shared& shared, const Params& p, const Source& qk, const Source& ov) {
  Pipeline jobs(shared.jobs, shared.job_barriers);
  for (u32 items_done = 0;; ++items_done) {
    const Job job = jobs.pop();
    if (!job.exists) return;
    const RowRange range = range_of<RESIDENT>(p, job.item);
#ifdef PREPROCESSES
    prefetch_out(p, job.item);
#endif
    NO_UNROLL for (int consumer = 0; consumer < CONSUMERS; ++consumer) {
      Pipeline pipeline(shared.resident[consumer], shared.resident_barriers[consumer]);
      pipeline.count = items_done;
      const int first_row = job.item.begin(RESIDENT) + consumer * WARPGROUP_ROWS;
      pipeline.write([&](ResidentTiles& tiles, ptx::Mbarrier& full) {
        Loader::load(tiles.qk, full, qk, range, first_row);
        if (MAKES_D_QK) Loader::load(tiles.ov, full, ov, range, first_row);
      });
    }
  }
}

template <class Tiles> INLINE void load_streamed(Shared& shared, const Params& p, Tiles tiles, const Source& source) {
  Pipeline jobs(shared.jobs, shared.job_barriers);
  Pipeline steps(shared.steps, shared.step_barriers);
  for (Job job = jobs.pop(); job.exists; job = jobs.pop()) {
    Step step;
    do {
      step = steps.wait().step;
      steps.advance();
      steps.release_previous_per_thread();
      step.enter(p, job.item);
      tiles.write([&](auto& tile, ptx::Mbarrier& full) {
        Loader::load(tile, full, source, range_of<STREAMED>(p, job.item), step.block.first);
      });
    } while (!step.block.last);
  }
}

INLINE void consume(Shared& shared, const Params& p, const Backward& b, int consumer, int warp) {
  Pipeline jobs(shared.jobs, shared.job_barriers);
  Pipeline steps(shared.steps, shared.step_barriers);
  Pipeline resident(shared.resident[consumer], shared.resident_barriers[consumer]);
  Pipeline qk(shared.qk, shared.qk_barriers);
  Pipeline ov(shared.ov, shared.ov_barriers);
  const PingPong<CONSUMERS> ping_pong(consumer);
  BiasPrefetcher<BLOCK_STREAMED, STREAMED> bias_prefetcher(shared.biases[warp]);
  ParamGradAccumulator param_acc;

  for (Job job = jobs.pop(); job.exists; job = jobs.pop()) {
    WorkItem& item = job.item;
    const int top = item.begin(RESIDENT) + 16 * warp;
    const ResidentTerms resident_terms(p, b, item, top);
    Fragment<DIM> d_qk = {};
    Fragment<V_DIM> d_v = {};
    PackedFragment<BLOCK_STREAMED> rounded_weights, rounded_d_scores;

    // The gradient products. They use the tiles of the step that has just ended.
    auto start_gradient_products = [&] {
      if constexpr (MAKES_D_V) start_adding_product(d_v, rounded_weights, ov.previous());
      if constexpr (MAKES_D_QK) start_adding_product(d_qk, rounded_d_scores, qk.previous());
    };
    auto release_their_tiles = [&] {
      if constexpr (MAKES_D_V) ov.release_previous();
      if constexpr (MAKES_D_QK) qk.release_previous();
    };
    auto run_gradient_products = [&] {
      start_gradient_products();
      if constexpr (MAKES_D_V) finish_products<MAKES_D_QK>(d_v, rounded_weights), ov.release_previous();
      if constexpr (MAKES_D_QK) finish_products<0>(d_qk, rounded_d_scores), qk.release_previous();
    };

    AtomicDq<ATOMIC_DQ * BLOCK_STREAMED> atomic_dq{shared.dq_buffers, consumer};
    auto keys_of = [&](int owner) -> auto& { return shared.resident[owner][0].qk; };

    resident.wait();
    bool has_previous = false, last = false;
    NO_UNROLL while (!last) {
      Fragment<BLOCK_STREAMED> weights, d_scores;  // at first the dot products, and the weights' gradients
      qk.wait();
      ov.wait();
      if (PING_PONG) ping_pong.wait();
      if constexpr (ATOMIC_DQ) {
        Fragment<SLAB_COLUMNS> partial_dq = {};
        atomic_dq.start(partial_dq, keys_of);
        if (has_previous) start_gradient_products();
        finish_products<0>(partial_dq);
        ping_pong.pass();  // early, so that the other consumer's products fill the gap
        start_product_transposed(weights, resident.current().qk, qk.current());
        atomic_dq.add(partial_dq, p, b, item.batch);
      } else {
        if (has_previous) start_gradient_products();
        start_product_transposed(weights, resident.current().qk, qk.current());
        if (OVERLAPS) finish_products<1>();  // frees the rounded factors' registers for the next product
      }
      if (has_previous) release_their_tiles();
      if constexpr (MAKES_D_QK) start_product_transposed(d_scores, resident.current().ov, ov.current());
      if (PING_PONG && !ATOMIC_DQ) ping_pong.pass();

      if (steps.count) steps.release_previous_per_thread();  // done here, while the products run
      const StepInfo& info = steps.wait();
      info.step.enter(p, item);
      last = info.step.block.last;
      BackwardWarpTile<BLOCK_STREAMED, true> warp_tile(p, item, top, info.step.block, bias_prefetcher);
      warp_tile.hash_ahead(p, info.terms);
      finish_products<MAKES_D_QK>(weights);
      qk.advance(), ov.advance();
      if constexpr (!MAKES_D_QK) qk.release_previous();
      warp_tile.differentiate(weights, d_scores, p, b, resident_terms, info.terms, param_acc, [&] {
        if constexpr (MAKES_D_QK) finish_products<0>(d_scores);
        if constexpr (!MAKES_D_V) ov.release_previous();
        if (last && !ATOMIC_DQ) resident.release();
      });
      steps.advance();

      // Rounded in this order, both fit in the registers of `d_scores`. So the next scores can go into `weights` while
      // the gradient products still read these.
      if constexpr (MAKES_D_QK) rounded_d_scores.round_from(d_scores);
      if constexpr (MAKES_D_QK && MAKES_D_V)
        ptx::fence_operand(rounded_d_scores.registers), ptx::fence_operand(weights.registers);
      if constexpr (MAKES_D_V) rounded_weights.round_from(weights);
      if constexpr (ATOMIC_DQ) atomic_dq.store_d_scores(rounded_d_scores, item, top, info.step.block.first);
      if (OVERLAPS) has_previous = true;
      else run_gradient_products();
    }
    if (OVERLAPS) run_gradient_products();
    if constexpr (ATOMIC_DQ) atomic_dq.finish(ping_pong, keys_of, p, b, item.batch), resident.release();
    store_gradients(d_qk, d_v, p, b, item, top);
  }
  param_acc.flush(b.param_grads);
}

extern "C" __global__ __launch_bounds__((1 + CONSUMERS) * ptx::WARPGROUP, 1) void hopper_backward(
    const __grid_constant__ Params p, const __grid_constant__ Backward b, const __grid_constant__ Schedule schedule,
    const __grid_constant__ ptx::TensorMap q_map, const __grid_constant__ ptx::TensorMap k_map,
    const __grid_constant__ ptx::TensorMap v_map, const __grid_constant__ ptx::TensorMap d_out_map) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    for (auto& barriers : shared.resident_barriers) barriers.init(1 + MAKES_D_QK, 4);
    shared.qk_barriers.init(1, CONSUMER_WARPS);
    shared.ov_barriers.init(1, CONSUMER_WARPS);
    shared.step_barriers.init(1 + WARP * (STREAMED == QUERIES), (2 + CONSUMER_WARPS) * WARP);
    shared.job_barriers.init(1, (4 + CONSUMER_WARPS) * WARP);
    clear(shared.jobs);
    for (StepInfo& stage : shared.steps) clear(stage.step);
    ptx::fence_proxy_async();
  }
  __syncthreads();
  ptx::griddepcontrol_launch_and_wait();

  const int warp = warp_index();
  if (warp < 4) {
    ptx::setmaxnreg_dec<PRODUCER_REGISTERS>();
    const Source q{q_map, p.q, p.dim}, k{k_map, p.k, p.dim}, v{v_map, p.v, p.v_dim}, d_out{d_out_map, b.d_out, p.v_dim};
    if (warp == 0) schedule_steps(shared, p, b, schedule);
    else if (warp == 1) load_resident(shared, p, RESIDENT == KEYS ? k : q, RESIDENT == KEYS ? v : d_out);
    else if (warp == 2) load_streamed(shared, p, Pipeline(shared.qk, shared.qk_barriers), RESIDENT == KEYS ? q : k);
    else load_streamed(shared, p, Pipeline(shared.ov, shared.ov_barriers), RESIDENT == KEYS ? d_out : v);
  } else {
    ptx::setmaxnreg_inc<consumer_registers(CONSUMERS, PRODUCER_REGISTERS)>();
    consume(shared, p, b, warp / 4 - 1, warp - 4);
  }
}
