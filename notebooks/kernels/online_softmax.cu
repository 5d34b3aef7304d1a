// A fused kernel: one warp for each query, and one walk over the keys, with no row of scores stored.
//
// attnkit: dtypes = ["float32"]
// attnkit: dims = [32]
// attnkit: whole_tiles = true
// attnkit: without = ["causal", "lse", "strides"]
// attnkit: settings.block_q = [8]
// attnkit: settings.block_kv = [32]
#include "attnkit.cuh"

constexpr int WARPS = BLOCK_Q;

extern "C" __global__ __launch_bounds__(WARPS * WARP) void forward(const Params p) {
  __shared__ float k_tile[DIM][BLOCK_KV + 1], v_tile[BLOCK_KV][DIM];
  const Assignment mine = my_queries(p);
  const auto q = p.q.of(mine.batch, mine.head);
  const auto k = p.k.of(mine.batch, mine.kv_head), v = p.v.of(mine.batch, mine.kv_head);
  const auto out = p.out.of(mine.batch, mine.head);
  const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  const int query = mine.first + warp;

  float my_q[DIM];
  UNROLL for (int d = 0; d < DIM; ++d) my_q[d] = q(query, d);

  float row_max = LOWEST, row_sum = 0, total = 0;
  for (int first = 0; first < p.kv_len; first += BLOCK_KV) {
    for (int j = warp; j < BLOCK_KV; j += WARPS) {
      k_tile[lane][j] = k(first + j, lane);
      v_tile[j][lane] = v(first + j, lane);
    }
    __syncthreads();  // the tiles are whole

    // 1. The score of this lane's key.
    float dot = 0;
    UNROLL for (int d = 0; d < DIM; ++d) dot += my_q[d] * k_tile[d][lane];
    const float score = dot * scale_of(p);

    // 2. Online softmax.
    float weight = 0;
    // BEGIN ANSWER
    const float new_max = fmax(row_max, max_across<WARP>(score));
    const float correction = exp(row_max - new_max);
    weight = exp(score - new_max);
    row_max = new_max;
    row_sum = row_sum * correction + sum_across<WARP>(weight);
    total *= correction;
    // END ANSWER

    // 3. The tile's values, each times its key's weight. Each lane takes one of the 32 columns.
    UNROLL for (int j = 0; j < BLOCK_KV; ++j) total += __shfl_sync(ALL_LANES, weight, j) * v_tile[j][lane];
    __syncthreads();  // the tiles may be overwritten
  }
  out(query, lane) = total / row_sum;
}
