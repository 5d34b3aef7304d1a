// The backward pass of gpu.mma for heads wider than 256. Read pass.cuh and wide/slices.cuh first.
// Macros: DIM and V_DIM (padded), BLOCK_RESIDENT, BLOCK_STREAMED, and those of the headers.
#include "backward/wide.cuh"
#include "common/order.cuh"
#include "common/shared_memory.cuh"
#include "wide/slices.cuh"

struct Shared {
  SharedTile<BLOCK_STREAMED, DIM> qk[2];
  SharedTile<BLOCK_STREAMED, V_DIM> ov[2];
  PartialDots<BLOCK_STREAMED> dots, d_weights;
  StreamedTerms<BLOCK_STREAMED> terms[2];
};
NEEDS_SHARED_MEMORY(Shared)

extern "C" __global__ __launch_bounds__(THREADS, 1) void mma_wide_backward(
    const Params p, const Backward b, const Order order) {
  Shared& shared = shared_memory<Shared>();
  WorkItem item = order.item<BLOCK_RESIDENT, RESIDENT>(p, blockIdx.x);
  const int top = item.begin(RESIDENT) + my_top_row();

  auto start_loading_step = [&](int stage, Step step) {
    WorkItem step_item = item;
    step.enter(p, step_item);
    const Inputs streamed = inputs_of<STREAMED>(p, b, step_item);
    start_loading(shared.qk[stage], streamed.qk, step.block.first, item.end(STREAMED), p.dim);
    start_loading(shared.ov[stage], streamed.ov, step.block.first, item.end(STREAMED), p.v_dim);
    if (STREAMED == QUERIES && warp_index() == 0) shared.terms[stage].start_loading(p, b, step_item, step.block.first);
  };
  Steps<BLOCK_STREAMED> steps(p, item);
  Step next_step = steps.next(p, item);
  start_loading_step(0, next_step);

  const Inputs resident = inputs_of<RESIDENT>(p, b, item);
  const int end = max(item.end(RESIDENT), 0);
  ResidentSlice<DIM> resident_qk;
  ResidentSlice<V_DIM> resident_ov;
  resident_qk.load(p.dim, [&](int r) { return row_of(resident.qk, top + r, end); });
  if (MAKES_D_QK) resident_ov.load(p.v_dim, [&](int r) { return row_of(resident.ov, top + r, end); });
  const ResidentTerms resident_terms(p, b, item, top);

  Fragment<GRADIENT_DIM / SLICES> gradient = {};
  ParamGradAccumulator param_acc;
  param_acc.is_duplicate = my_slice() > 0;
  NO_UNROLL for (int stage = 0;; stage ^= 1) {
    ptx::cp_async_wait_all();
    __syncthreads();  // one stage is full, and every warp has finished with the other
    const Block block = next_step.block;
    next_step.enter(p, item);
    if (!block.last) start_loading_step(stage ^ 1, next_step = steps.next(p, item));
    const BackwardWarpTile<BLOCK_STREAMED> warp_tile(p, item, top, block);

    shared.dots.write(resident_qk.partial_dots(shared.qk[stage]));
    if (MAKES_D_QK) shared.d_weights.write(resident_ov.partial_dots(shared.ov[stage]));
    __syncthreads();
    Fragment<BLOCK_STREAMED> weights = shared.dots.total(), d_scores;  // at first dot products and weights' gradients
    if (MAKES_D_QK) d_scores = shared.d_weights.total();
    warp_tile.differentiate(weights, d_scores, p, b, resident_terms, shared.terms[stage], param_acc, [] {});
    if (my_slice() == 0) warp_tile.store_factors(weights, d_scores, p, b);
    if (MAKES_D_V) add_rows(gradient, weights, shared.ov[stage]);
    else add_rows(gradient, d_scores, shared.qk[stage]);
    if (block.last) break;
  }

  UNROLL for (int r = 0; r < 2; ++r)
    gradient_row(p, b, item, top + fragment_row(r))
        .store<Element>(gradient, r, my_slice() * (GRADIENT_DIM / SLICES), gradient_columns(p));
  param_acc.flush(b.param_grads);
}
