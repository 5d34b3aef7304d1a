// online_softmax.cu for any lengths, and with a causal mask. It walks only the keys that its queries can see.
//
// attnkit: dtypes = ["float32"]
// attnkit: dims = [32]
// attnkit: without = ["lse", "strides"]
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
  UNROLL for (int d = 0; d < DIM; ++d) my_q[d] = query < p.q_len ? q(query, d) : 0;

  // BEGIN ANSWER
  const int kv_end = min(p.kv_len, mine.first + BLOCK_Q + mine.diagonal);
  // END ANSWER

  float row_max = LOWEST, row_sum = 0, total = 0;
  for (int first = 0; first < kv_end; first += BLOCK_KV) {
    for (int j = warp; j < BLOCK_KV; j += WARPS) {
      k_tile[lane][j] = first + j < kv_end ? k(first + j, lane) : 0;
      v_tile[j][lane] = first + j < kv_end ? v(first + j, lane) : 0;
    }
    __syncthreads();  // the tiles are whole

    // 1. The score of this lane's key.
    float dot = 0;
    UNROLL for (int d = 0; d < DIM; ++d) dot += my_q[d] * k_tile[d][lane];
    const bool is_visible = first + lane < kv_end && first + lane <= query + mine.diagonal;
    const float score = is_visible ? dot * scale_of(p) : minus_infinity();

    // 2. Online softmax.
    const float new_max = fmax(row_max, max_across<WARP>(score));
    const float correction = exp(row_max - new_max);
    const float weight = exp(score - new_max);
    row_max = new_max;
    row_sum = row_sum * correction + sum_across<WARP>(weight);
    total *= correction;

    // 3. The tile's values, each times its key's weight. Each lane takes one of the 32 columns.
    UNROLL for (int j = 0; j < BLOCK_KV; ++j) total += __shfl_sync(ALL_LANES, weight, j) * v_tile[j][lane];
    __syncthreads();  // the tiles may be overwritten
  }
  if (query < p.q_len) out(query, lane) = total * normaliser(row_sum);
}
