// gpu.hopper for heads wider than 256, up to keys of 576 columns and values of 512. Read 5_hopper.cu first.
// Macros: BLOCK_Q, which is 64 for each block of the cluster, and those of the headers.
#include "common/order.cuh"
#include "wide/hopper_attend.cuh"
#include "wide/query_rows.cuh"

static_assert(BLOCK_Q == CLUSTER * WARPGROUP_ROWS);

extern "C" __global__ __cluster_dims__(CLUSTER) __launch_bounds__(WARPGROUPS* ptx::WARPGROUP, 1) void
hopper_wide_forward(const __grid_constant__ Params p, const __grid_constant__ Order order,
                    const __grid_constant__ ptx::TensorMap k_map, const __grid_constant__ ptx::TensorMap v_map) {
  if (skips_tile(p, order.item<BLOCK_Q>(p, blockIdx.x / CLUSTER))) return;
  attend<QueryRows>(p, k_map, v_map, [&](auto visit) {
    const int top = blockIdx.x % CLUSTER * WARPGROUP_ROWS + my_top_row();
    NO_UNROLL for (u32 index = blockIdx.x / CLUSTER; index < order.item_count(p); index += gridDim.x / CLUSTER)
      visit(QueryRows{order.item<BLOCK_Q>(p, index), top});
  });
}
