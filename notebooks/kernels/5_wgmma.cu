// Step 5: wgmma. Four warps start a product together, and the tensor cores read B from shared memory themselves.
//
// attnkit: dtypes = ["bfloat16"]
// attnkit: dims = [128]
// attnkit: whole_tiles = true
// attnkit: without = ["causal", "lse", "strides"]
// attnkit: settings = { block_q = [128], block_kv = [128] }
#include "two_stages.cuh"
#include "wgmma.cuh"

// Starts scores = queries * transpose(k).
INLINE void start_scores(Accumulators<BLOCK_KV>& scores, const Operands<DIM>& queries, Tile& k) {
  begin_products();
  // BEGIN ANSWER
  UNROLL for (int d = 0; d < DIM; d += 16) wgmma<false>(scores.at, queries.from_column(d), describe(k, 0, d), d > 0);
  // END ANSWER
}

extern "C" __global__ __launch_bounds__(CONSUMER_THREADS) void forward(const Params p) {
  Shared& shared = shared_memory<Shared>();
  const Assignment mine = my_queries(p);
  const int warp = threadIdx.x / WARP, steps = p.kv_len / BLOCK_KV;
  start_copying<CONSUMER_THREADS>(shared.stages[0], p, mine, 0);
  const Operands<DIM> queries = load_queries(p, mine, warp);
  WarpResult result;
  for (int step = 0; step < steps; ++step) {
    ptx::cp_async_wait_all();
    ptx::fence_proxy_async();  // wgmma reads shared memory by another path than the threads do
    __syncthreads();
    Stage &now = shared.stages[step % 2], &next = shared.stages[1 - step % 2];
    if (step + 1 < steps) start_copying<CONSUMER_THREADS>(next, p, mine, (step + 1) * BLOCK_KV);

    Accumulators<BLOCK_KV> scores;
    start_scores(scores, queries, now.k);
    wait_for_products(scores);
    Operands<BLOCK_KV> weights = result.softmax(scores, p);
    start_values(result.out, weights, now.v);
    wait_for_products(result.out, weights);
  }
  result.store(p, mine, warp);
}
