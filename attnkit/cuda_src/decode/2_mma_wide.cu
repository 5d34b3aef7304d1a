// Split-KV decoding with `mma.sync`, for heads wider than 256. It runs the loop of forward/4_mma_wide.cu.
#include "decode/packed_rows.cuh"
#include "wide/mma_attend.cuh"

extern "C" __global__ __launch_bounds__(THREADS, 1) void decode(const Params p, const Plan plan) {
  for_each_split(p, plan, [&](const Split& item) {
    attend(p, PackedRows{item, my_top_row(), plan});
    __syncthreads();  // every warp has finished with the tiles
  });
}
