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
    if (threadIdx.x == 0) for_my_tiles(p, [&](Assignment mine) { produce(pipeline, n, p, mine, k_map, v_map); });
  } else {
    ptx::setmaxnreg_inc<CONSUMER_REGISTERS>();
    const int warp = threadIdx.x / WARP - 4, consumer = warp / 4;
    const PingPong turns = {1 + consumer, 2 - consumer};
    if (consumer == 1) turns.pass_turn();
    for_my_tiles(p, [&](Assignment mine) { consume(pipeline, n, p, mine, warp, turns); });
    if (consumer == 0) turns.wait_for_turn();
  }
}
