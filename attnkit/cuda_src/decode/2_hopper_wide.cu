// Split-KV decoding with `wgmma`, for heads wider than 256. It runs the warpgroups of forward/5_hopper_wide.cu.
//
// This is the kernel of multi-head latent attention (MLA), where up to 128 query heads share one row of 576 columns
// for each token. Packed as rows, they fill whole `wgmma` tiles, so that arithmetic limits it as much as memory does.
// 128 heads are two tiles, which read the same keys. With a CLUSTER of 2, they load them together.
#include "decode/packed_rows.cuh"
#include "wide/hopper_attend.cuh"

static_assert(TILE_ROWS == WARPGROUP_ROWS);

extern "C" __global__ __cluster_dims__(CLUSTER) __launch_bounds__(THREADS, 1) void decode(
    const __grid_constant__ Params p, const __grid_constant__ Plan plan, const __grid_constant__ ptx::TensorMap k_map,
    const __grid_constant__ ptx::TensorMap v_map) {
  attend<PackedRows>(p, k_map, v_map, [&](auto visit) {
    for_each_split(p, plan, [&](const Split& item) { visit(PackedRows{item, my_top_row(), plan}); });
  });
}
