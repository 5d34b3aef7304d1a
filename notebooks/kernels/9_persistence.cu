// Step 9: persistence. One thread block stays on each SM, and takes one tile of queries after another.
//
// attnkit: dtypes = ["bfloat16"]
// attnkit: dims = [128]
// attnkit: whole_tiles = true
// attnkit: without = ["causal", "lse", "strides"]
// attnkit: settings = { block_q = [128], block_kv = [128] }
// attnkit: tma = true
// attnkit: persistent = true
#include "ping_pong.cuh"
#include "ptx/mma.cuh"

// The queries go through the pipeline too, in the place of a tile of keys, so that they are loaded ahead of time.
static_assert(BLOCK_Q == BLOCK_KV);

INLINE void send_queries(Pipeline& pipeline, u32 n, const Assignment& mine, const TensorMap& q_map) {
  wait_until_empty(pipeline, n);
  ptx::fence_proxy_async();
  ptx::Mbarrier& full = pipeline.full[n % STAGES];
  ptx::mbarrier_arrive_expect_tx(full, sizeof(Tile));
  UNROLL for (int column = 0; column < DIM; column += 64)
    ptx::tma_load(&pipeline.stage(n).k(0, column), q_map, column, mine.first, mine.head, mine.batch, full);
}

INLINE Operands<DIM> receive_queries(Pipeline& pipeline, u32 n, int warp) {
  Operands<DIM> queries;
  pipeline.wait_until_full(n);
  UNROLL for (int d = 0; d < DIM; d += 16)
    ptx::ldmatrix<false>(&queries.at[d / 4], &pipeline.stage(n).k(warp * WARP_ROWS + lane() % 16, d + lane() / 16 * 8));
  pipeline.release(n);
  return queries;
}

// Calls `work` for each tile of queries that is this thread block's. The producer and the consumers both do so.
template <class Work> INLINE void for_my_tiles(const Params& p, Work work) {
  const u32 tiles = p.batch * p.heads * (p.q_len / BLOCK_Q);
  // BEGIN ANSWER
  for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) work(my_queries(p, tile));
  // END ANSWER
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void forward(
    const Params p, const __grid_constant__ TensorMap q_map, const __grid_constant__ TensorMap k_map,
    const __grid_constant__ TensorMap v_map) {
  Pipeline& pipeline = shared_memory<Pipeline>();
  pipeline.init();
  u32 n = 0;  // it goes on counting from one tile of queries to the next, so the pipeline never drains
  if (threadIdx.x < WARPGROUP) {
    ptx::setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (threadIdx.x == 0)
      for_my_tiles(p, [&](Assignment mine) {
        send_queries(pipeline, n++, mine, q_map);
        produce(pipeline, n, p, mine, k_map, v_map);
      });
  } else {
    ptx::setmaxnreg_inc<CONSUMER_REGISTERS>();
    const int warp = threadIdx.x / WARP - 4, consumer = warp / 4;
    const PingPong turns = {1 + consumer, 2 - consumer};
    if (consumer == 1) turns.pass_turn();
    for_my_tiles(p, [&](Assignment mine) {
      const Operands<DIM> queries = receive_queries(pipeline, n++, warp);
      consume(pipeline, n, p, queries, turns).store(p, mine, warp);
    });
    if (consumer == 0) turns.wait_for_turn();
  }
}
