// Attention at dim 512. A warp works on one query, and each of its lanes holds 16 of the columns.
//
// attnkit: dtypes = ["float32"]
// attnkit: dims = [512]
// attnkit: without = ["causal", "lse"]
// attnkit: settings.block_q = [4]
#include "attnkit.cuh"

constexpr int LANE_COLUMNS = DIM / WARP;

// column_of(lane, i) is the column that a lane holds in place i of its arrays.
// dot_product(my_q, my_k) is the dot product of the two whole rows. Every lane needs it.
// BEGIN ANSWER
INLINE int column_of(int lane, int i) { return i * WARP + lane; }

INLINE float dot_product(const float* my_q, const float* my_k) {
  float part = 0;
  UNROLL for (int i = 0; i < LANE_COLUMNS; ++i) part += my_q[i] * my_k[i];
  return sum_across<WARP>(part);
}
// END ANSWER

extern "C" __global__ __launch_bounds__(BLOCK_Q * WARP) void forward(const Params p) {
  const Assignment mine = my_queries(p);
  const auto q = p.q.of(mine.batch, mine.head);
  const auto k = p.k.of(mine.batch, mine.kv_head), v = p.v.of(mine.batch, mine.kv_head);
  const int query = mine.first + threadIdx.x / WARP, lane = threadIdx.x % WARP;
  if (query >= p.q_len) return;

  float my_q[LANE_COLUMNS], my_k[LANE_COLUMNS], out[LANE_COLUMNS] = {};
  float row_max = LOWEST, row_sum = 0;
  UNROLL for (int i = 0; i < LANE_COLUMNS; ++i) my_q[i] = q(query, column_of(lane, i));

  for (int key = 0; key < p.kv_len; ++key) {
    UNROLL for (int i = 0; i < LANE_COLUMNS; ++i) my_k[i] = k(key, column_of(lane, i));
    const float score = rounded_product(dot_product(my_q, my_k), scale_of(p)), new_max = fmax(row_max, score);
    const float correction = exp(row_max - new_max), weight = exp(score - new_max);
    row_max = new_max;
    row_sum = row_sum * correction + weight;
    UNROLL for (int i = 0; i < LANE_COLUMNS; ++i) out[i] = out[i] * correction + weight * v(key, column_of(lane, i));
  }

  const auto result = p.out.of(mine.batch, mine.head);
  UNROLL for (int i = 0; i < LANE_COLUMNS; ++i) result(query, column_of(lane, i)) = out[i] / row_sum;
}
