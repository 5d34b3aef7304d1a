// Step 8: ping-pong. The consumers take turns, so that one's softmax falls under the other's products.
//
// attnkit: dtypes = ["bfloat16"]
// attnkit: dims = [128]
// attnkit: whole_tiles = true
// attnkit: without = ["causal", "lse", "strides"]
// attnkit: settings = { block_q = [128], block_kv = [128] }
// attnkit: tma = true
#include "ping_pong.cuh"

extern "C" __global__ __launch_bounds__(THREADS, 1) void forward(
    const Params p, const __grid_constant__ TensorMap q_map, const __grid_constant__ TensorMap k_map,
    const __grid_constant__ TensorMap v_map) {
  Pipeline& pipeline = shared_memory<Pipeline>();
  pipeline.init();
  u32 n = 0;
  if (threadIdx.x < WARPGROUP) {
    ptx::setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (threadIdx.x == 0) produce(pipeline, n, p, my_queries(p), k_map, v_map);
  } else {
    ptx::setmaxnreg_inc<CONSUMER_REGISTERS>();
    const int warp = threadIdx.x / WARP - 4, consumer = warp / 4;  // 0 or 1
    // BEGIN ANSWER
    const PingPong turns = {1 + consumer, 2 - consumer};
    if (consumer == 1) turns.pass_turn();
    // END ANSWER
    const Assignment mine = my_queries(p);
    consume(pipeline, n, p, load_queries(p, mine, warp), turns).store(p, mine, warp);
    if (consumer == 0) turns.wait_for_turn();  // takes up the last pass, which would be left at the barrier
  }
}
