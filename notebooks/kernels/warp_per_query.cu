// Attention with one warp for each query. Its lanes share out the keys, and join their results by shuffles.
//
// attnkit: dtypes = ["float32"]
// attnkit: dims = [32]
// attnkit: whole_tiles = true
// attnkit: without = ["causal", "lse", "strides"]
// attnkit: settings.block_q = [8]
// attnkit: settings.block_kv = [32]
#include "attnkit.cuh"

constexpr int WARPS = BLOCK_Q, MAX_KEYS = 1024;

INLINE float warp_sum(float x) {
  for (int step = 1; step < WARP; step *= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
  return x;
}

INLINE float warp_max(float x) {
  // BEGIN ANSWER
  for (int step = 1; step < WARP; step *= 2) x = fmax(x, __shfl_xor_sync(ALL_LANES, x, step));
  // END ANSWER
  return x;
}

extern "C" __global__ __launch_bounds__(WARPS * WARP) void forward(const Params p) {
  __shared__ float scores[BLOCK_Q][MAX_KEYS];
  const Assignment mine = my_queries(p);
  const auto q = p.q.of(mine.batch, mine.head);
  const auto k = p.k.of(mine.batch, mine.kv_head), v = p.v.of(mine.batch, mine.kv_head);
  const auto out = p.out.of(mine.batch, mine.head);
  const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  const int query = mine.first + warp;
  assert(p.kv_len <= MAX_KEYS);

  float my_q[DIM];
  UNROLL for (int d = 0; d < DIM; ++d) my_q[d] = q(query, d);

  // 1. Scores. Each lane takes one key in 32.
  for (int first = 0; first < p.kv_len; first += WARP) {
    float dot = 0;
    UNROLL for (int d = 0; d < DIM; ++d) dot += my_q[d] * k(first + lane, d);
    scores[warp][first + lane] = dot * scale_of(p);
  }

  // 2. Softmax, but for its division.
  float lane_max = LOWEST, lane_sum = 0;
  for (int key = lane; key < p.kv_len; key += WARP) lane_max = fmax(lane_max, scores[warp][key]);
  const float row_max = warp_max(lane_max);
  for (int key = lane; key < p.kv_len; key += WARP) {
    scores[warp][key] = exp(scores[warp][key] - row_max);
    lane_sum += scores[warp][key];
  }
  const float row_sum = warp_sum(lane_sum);
  __syncwarp();

  // 3. The weighted mean of the values. Each lane takes one of the 32 columns.
  float total = 0;
  for (int key = 0; key < p.kv_len; ++key) total += scores[warp][key] * v(key, lane);
  out(query, lane) = total / row_sum;
}
