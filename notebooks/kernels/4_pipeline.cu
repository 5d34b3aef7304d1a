// Step 4: a pipeline. cp.async copies the next tiles while the warps work on these.
//
// attnkit: dtypes = ["bfloat16"]
// attnkit: dims = [128]
// attnkit: whole_tiles = true
// attnkit: without = ["causal", "lse", "strides"]
// attnkit: settings = { block_q = [64], block_kv = [64] }
#include "ldmatrix_operands.cuh"
#include "two_stages.cuh"

extern "C" __global__ __launch_bounds__(THREADS) void forward(const Params p) {
  Shared& shared = shared_memory<Shared>();
  const Assignment mine = my_queries(p);
  const int warp = threadIdx.x / WARP, steps = p.kv_len / BLOCK_KV;
  start_copying<THREADS>(shared.stages[0], p, mine, 0);
  const Operands<DIM> queries = load_queries(p, mine, warp);
  WarpResult result;
  for (int step = 0; step < steps; ++step) {
    // BEGIN ANSWER
    ptx::cp_async_wait_all();
    __syncthreads();
    const int now = step % 2, next = 1 - now;
    // END ANSWER
    if (step + 1 < steps) start_copying<THREADS>(shared.stages[next], p, mine, (step + 1) * BLOCK_KV);
    attend(result, queries, shared.stages[now].k, shared.stages[now].v, p);
  }
  result.store(p, mine, warp);
}
