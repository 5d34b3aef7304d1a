// Step 6: TMA. One thread starts the copies of whole tiles, and a barrier in shared memory counts their bytes.
//
// attnkit: dtypes = ["bfloat16"]
// attnkit: dims = [128]
// attnkit: whole_tiles = true
// attnkit: without = ["causal", "lse", "strides"]
// attnkit: settings = { block_q = [128], block_kv = [128] }
// attnkit: tma = true
#include "attnkit_tma.cuh"
#include "warpgroup_products.cuh"

struct Shared {
  Stage stages[2];
  ptx::Mbarrier full[2];
};
NEEDS_SHARED_MEMORY(Shared)

// One thread calls this. A box is 64 columns of BLOCK_KV rows, from the row `first` of one head.
INLINE void start_loading(Stage& stage, ptx::Mbarrier& full, const TensorMap& k_map, const TensorMap& v_map,
                          const Assignment& mine, int first) {
  // BEGIN ANSWER
  ptx::mbarrier_arrive_expect_tx(full, sizeof(Stage));
  for (int column = 0; column < DIM; column += 64) {
    ptx::tma_load(&stage.k(0, column), k_map, column, first, mine.kv_head, mine.batch, full);
    ptx::tma_load(&stage.v(0, column), v_map, column, first, mine.kv_head, mine.batch, full);
  }
  // END ANSWER
}

extern "C" __global__ __launch_bounds__(CONSUMER_THREADS) void forward(
    const Params p, const __grid_constant__ TensorMap q_map, const __grid_constant__ TensorMap k_map,
    const __grid_constant__ TensorMap v_map) {
  Shared& shared = shared_memory<Shared>();
  const Assignment mine = my_queries(p);
  const int warp = threadIdx.x / WARP, steps = p.kv_len / BLOCK_KV;
  if (threadIdx.x == 0) {
    for (auto& barrier : shared.full) ptx::mbarrier_init(barrier, 1);
    ptx::fence_proxy_async();
    start_loading(shared.stages[0], shared.full[0], k_map, v_map, mine, 0);
  }
  const Operands<DIM> queries = load_queries(p, mine, warp);
  WarpResult result;
  for (int step = 0; step < steps; ++step) {
    __syncthreads();  // every warp has finished with the next stage
    const int now = step % 2, next = 1 - now;
    if (threadIdx.x == 0 && step + 1 < steps)
      start_loading(shared.stages[next], shared.full[next], k_map, v_map, mine, (step + 1) * BLOCK_KV);
    ptx::mbarrier_wait(shared.full[now], step / 2 % 2);
    attend(result, queries, shared.stages[now], p);
  }
  result.store(p, mine, warp);
}
