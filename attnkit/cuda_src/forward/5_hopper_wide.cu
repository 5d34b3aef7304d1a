// gpu.hopper for wide heads: keys of up to 576 columns, and values of up to 512. Read 5_hopper.cu first.
// Macros: BLOCK_Q, which is 64 for each block of the cluster, and those of the headers.
//
// Removes: the limit that registers put on the width of the result. 64 rows of 512 floats are half the register file,
// and twice what a warpgroup can hold. So a block has only 64 queries, and its warpgroups specialise by product:
//
//   loader --- keys ---> scorer --- weights ---> accumulator 0, with columns 0-127 and 256-383 of the result
//      |                             |           accumulator 1, with the others
//      +------ values ---------------+---------> (each gets only its own columns)
//
//   Scorer        It computes q * k and the softmax, once, and keeps much of q in its registers (scorer.cuh).
//   Accumulators  They compute weights * v while the scorer does the next softmax (accumulator.cuh).
//   Chunks        A tile of keys fills a quarter of shared memory, so it streams through in parts (pipelines.cuh).
//   Clusters      With 64 queries, a byte from L2 serves only 64 FLOPs. So two blocks take neighbouring queries, and
//                 each loads half of every chunk and multicasts it to both (loader.cuh).
//   Latent rows   If v is the first columns of k, a chunk is loaded once and serves both products.
//
// Those files are in wide/, and hopper_attend.cuh there has the loops of the loader and the scorer.
// Next limit: the bandwidth of shared memory, through which each byte of k and v passes twice for only 64 queries.
#include "common/order.cuh"
#include "wide/hopper_attend.cuh"
#include "wide/query_rows.cuh"

static_assert(BLOCK_Q == CLUSTER * WARPGROUP_ROWS);

// A dense item is so long that its start and end matter little, so each has a block of its own. Lists of gathered keys
// are shorter, so there the kernel is persistent, and one item's first loads overlap the last one's end.
extern "C" __global__ __cluster_dims__(CLUSTER) __launch_bounds__(THREADS, 1) void hopper_wide_forward(
    const __grid_constant__ Params p, const __grid_constant__ Order order, const __grid_constant__ ptx::TensorMap k_map,
    const __grid_constant__ ptx::TensorMap v_map) {
  if (skips_tile(p, order.item<BLOCK_Q>(p, blockIdx.x / CLUSTER))) return;
  const int top = blockIdx.x % CLUSTER * WARPGROUP_ROWS + my_top_row();
  attend<QueryRows>(p, k_map, v_map, [&](auto visit) {
    u32 index = blockIdx.x / CLUSTER;
    do visit(QueryRows{order.item<BLOCK_Q>(p, index), top});
    while (GATHERS_KEYS && (index += gridDim.x) < order.item_count(p));
  });
}
