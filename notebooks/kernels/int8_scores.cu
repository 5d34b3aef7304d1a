// Attention whose scores come from 8-bit integers. A warp works on one query, and each lane holds one column.
//
// attnkit: dtypes = ["float32"]
// attnkit: dims = [32]
// attnkit: without = ["causal", "lse"]
// attnkit: settings.block_q = [4]
#include "attnkit.cuh"

// A lane's number is about code * step. The step is the same for the whole row.
struct Quantized {
  signed char code;
  float step;
};

// centre_of(k, keys, column) is the number to subtract from that column of every key.
// quantize(x) is called by all 32 lanes together, each with its own number of one row.
// BEGIN ANSWER
template <class Keys> INLINE float centre_of(Keys k, int keys, int column) {
  float sum = 0;
  for (int key = 0; key < keys; ++key) sum += k(key, column);
  return sum / keys;
}

INLINE Quantized quantize(float x) {
  const float step = fmax(max_across<WARP>(fabs(x)), 1e-30f) / 127;
  const signed char code = rint(x / step);
  return {code, step};
}
// END ANSWER

extern "C" __global__ __launch_bounds__(BLOCK_Q * WARP) void forward(const Params p) {
  const Assignment mine = my_queries(p);
  const auto q = p.q.of(mine.batch, mine.head);
  const auto k = p.k.of(mine.batch, mine.kv_head), v = p.v.of(mine.batch, mine.kv_head);
  const int query = mine.first + threadIdx.x / WARP, column = threadIdx.x % WARP;
  if (query >= p.q_len) return;

  const float centre = centre_of(k, p.kv_len, column);
  const Quantized my_q = quantize(q(query, column));
  float out = 0, row_max = LOWEST, row_sum = 0;
  for (int key = 0; key < p.kv_len; ++key) {
    const Quantized my_k = quantize(k(key, column) - centre);
    const int dot = sum_across<WARP>(my_q.code * my_k.code);
    const float score = rounded_product(dot * my_q.step * my_k.step, scale_of(p)), new_max = fmax(row_max, score);
    const float correction = exp(row_max - new_max), weight = exp(score - new_max);
    row_max = new_max;
    row_sum = row_sum * correction + weight;
    out = out * correction + weight * v(key, column);
  }
  p.out.of(mine.batch, mine.head)(query, column) = out / row_sum;
}
