// warp_per_query.cu, with the warps of a thread block sharing one copy of each tile of keys.
//
// attnkit: dtypes = ["float32"]
// attnkit: dims = [32]
// attnkit: whole_tiles = true
// attnkit: without = ["causal", "lse", "strides"]
// attnkit: settings.block_q = [8]
// attnkit: settings.block_kv = [32]
#include "attnkit.cuh"

constexpr int WARPS = BLOCK_Q, MAX_KEYS = 1024;

extern "C" __global__ __launch_bounds__(WARPS * WARP) void forward(const Params p) {
  __shared__ float k_tile[DIM][BLOCK_KV];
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

  // 1. Scores, a tile of keys at a time. The tile is transposed: k_tile[d][j] is k(first + j, d).
  for (int first = 0; first < p.kv_len; first += BLOCK_KV) {
    float dot = 0;
    // BEGIN ANSWER
    for (int d = warp; d < DIM; d += WARPS) k_tile[d][lane] = k(first + lane, d);
    __syncthreads();  // the tile is whole
    UNROLL for (int d = 0; d < DIM; ++d) dot += my_q[d] * k_tile[d][lane];
    __syncthreads();  // the tile may be overwritten
    // END ANSWER
    scores[warp][first + lane] = dot * scale_of(p);
  }

  // 2. Softmax, but for its division.
  float lane_max = LOWEST, lane_sum = 0;
  for (int key = lane; key < p.kv_len; key += WARP) lane_max = fmax(lane_max, scores[warp][key]);
  const float row_max = max_across<WARP>(lane_max);
  for (int key = lane; key < p.kv_len; key += WARP) {
    scores[warp][key] = exp(scores[warp][key] - row_max);
    lane_sum += scores[warp][key];
  }
  const float row_sum = sum_across<WARP>(lane_sum);
  __syncwarp();

  // 3. The weighted mean of the values. Each lane takes one of the 32 columns.
  float total = 0;
  for (int key = 0; key < p.kv_len; ++key) total += scores[warp][key] * v(key, lane);
  out(query, lane) = total / row_sum;
}
