// Attention whose long sums do not drift. A warp works on one query, and each lane holds one column.
//
// attnkit: dtypes = ["float32"]
// attnkit: dims = [32]
// attnkit: without = ["causal", "lse"]
// attnkit: settings.block_q = [1]
#include "attnkit.cuh"

struct Total {
  float sum, lost;  // the sum so far, and what rounding has left out of it
};

// add(total, term) adds a term, and rescale(total, factor) multiplies the total by a factor.
// BEGIN ANSWER
INLINE void add(Total& total, float term) {
  const float wanted = term + total.lost, next = total.sum + wanted;
  total.lost = wanted - (next - total.sum);
  total.sum = next;
}

INLINE void rescale(Total& total, float factor) {
  total.sum *= factor;
  total.lost *= factor;
}
// END ANSWER

extern "C" __global__ __launch_bounds__(WARP) void forward(const Params p) {
  const Assignment mine = my_queries(p);
  const auto k = p.k.of(mine.batch, mine.kv_head), v = p.v.of(mine.batch, mine.kv_head);
  const int query = mine.first, column = threadIdx.x;
  const float my_q = p.q.of(mine.batch, mine.head)(query, column);

  Total out = {0, 0}, row_sum = {0, 0};
  float row_max = LOWEST;
  for (int key = 0; key < p.kv_len; ++key) {
    const float score = rounded_product(sum_across<WARP>(my_q * k(key, column)), scale_of(p));
    if (score > row_max) {
      rescale(out, exp(row_max - score));
      rescale(row_sum, exp(row_max - score));
      row_max = score;
    }
    const float weight = exp(score - row_max);
    add(row_sum, weight);
    add(out, weight * v(key, column));
  }
  p.out.of(mine.batch, mine.head)(query, column) = out.sum / row_sum.sum;
}
