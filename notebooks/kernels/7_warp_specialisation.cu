// Step 7: warp specialisation. A producer only starts loads, and each consumer warpgroup goes at its own pace.
//
// attnkit: dtypes = ["bfloat16"]
// attnkit: dims = [128]
// attnkit: whole_tiles = true
// attnkit: without = ["causal", "lse", "strides"]
// attnkit: settings = { block_q = [128], block_kv = [128] }
// attnkit: tma = true
#include "pipeline.cuh"

INLINE void produce(Pipeline& pipeline, const Params& p, const TensorMap& k_map, const TensorMap& v_map) {
  const Assignment mine = my_queries(p);
  for (u32 n = 0; n < p.kv_len / BLOCK_KV; ++n) {
    // BEGIN ANSWER
    if (n >= STAGES) ptx::mbarrier_wait(pipeline.empty[n % STAGES], (n / STAGES - 1) % 2);
    // END ANSWER
    pipeline.start_loading(n, k_map, v_map, mine, n * BLOCK_KV);
  }
}

INLINE void consume(Pipeline& pipeline, const Params& p, int warp) {
  const Assignment mine = my_queries(p);
  const Operands<DIM> queries = load_queries(p, mine, warp);
  WarpResult result;
  for (u32 n = 0; n < p.kv_len / BLOCK_KV; ++n) {
    pipeline.wait_until_full(n);
    attend(result, queries, pipeline.stage(n), p);
    pipeline.release(n);
  }
  result.store(p, mine, warp);
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void forward(
    const Params p, const __grid_constant__ TensorMap q_map, const __grid_constant__ TensorMap k_map,
    const __grid_constant__ TensorMap v_map) {
  Pipeline& pipeline = shared_memory<Pipeline>();
  pipeline.init();
  if (threadIdx.x < WARPGROUP) {
    ptx::setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (threadIdx.x == 0) produce(pipeline, p, k_map, v_map);
  } else {
    ptx::setmaxnreg_inc<CONSUMER_REGISTERS>();
    consume(pipeline, p, threadIdx.x / WARP - 4);
  }
}
