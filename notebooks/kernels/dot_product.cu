// Attention with one thread for each query, in the three steps of cpu.naive.
//
// attnkit: dtypes = ["float32"]
// attnkit: dims = [32]
// attnkit: without = ["causal", "lse", "strides"]
// attnkit: settings.block_q = [64]
#include "attnkit.cuh"

constexpr int MAX_KEYS = 1024;

extern "C" __global__ __launch_bounds__(BLOCK_Q) void forward(const Params p) {
  const Assignment mine = my_queries(p);
  const auto q = p.q.of(mine.batch, mine.head);
  const auto k = p.k.of(mine.batch, mine.kv_head), v = p.v.of(mine.batch, mine.kv_head);
  const auto out = p.out.of(mine.batch, mine.head);
  const int query = mine.first + threadIdx.x;
  if (query >= p.q_len) return;
  assert(p.kv_len <= MAX_KEYS);

  // 1. Scores.
  float scores[MAX_KEYS];
  for (int key = 0; key < p.kv_len; ++key) {
    float dot = 0;
    // BEGIN ANSWER
    for (int d = 0; d < DIM; ++d) dot += q(query, d) * k(key, d);
    // END ANSWER
    scores[key] = dot * scale_of(p);
  }

  // 2. Softmax, but for its division.
  float row_max = LOWEST, row_sum = 0;
  for (int key = 0; key < p.kv_len; ++key) row_max = fmax(row_max, scores[key]);
  for (int key = 0; key < p.kv_len; ++key) {
    scores[key] = exp(scores[key] - row_max);
    row_sum += scores[key];
  }

  // 3. The weighted mean of the values.
  for (int d = 0; d < DIM; ++d) {
    float total = 0;
    for (int key = 0; key < p.kv_len; ++key) total += scores[key] * v(key, d);
    out(query, d) = total / row_sum;
  }
}
