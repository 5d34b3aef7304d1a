// gpu.mma for heads wider than 256. Macro: BLOCK_Q, and those of the headers.
//
// Removes: the limit that a warp's registers put on the width of its result. Warps split the columns as well as the
// rows: wide/slices.cuh says how, and wide/mma_attend.cuh has the loop.
// Next limit: shared memory's bandwidth, since an operand that is loaded serves only 16 rows.
#include "common/order.cuh"
#include "wide/mma_attend.cuh"
#include "wide/query_rows.cuh"

extern "C" __global__ __launch_bounds__(THREADS, 1) void mma_wide_forward(const Params p, const Order order) {
  const WorkItem item = order.item<BLOCK_Q>(p, blockIdx.x);
  if (!skips_tile(p, item)) attend(p, QueryRows{item, my_top_row()});
}
