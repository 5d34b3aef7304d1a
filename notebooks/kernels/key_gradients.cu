// Attention with a backward pass in two kernels. A warp works on one row, and each lane holds one column.
//
// attnkit: dtypes = ["float32"]
// attnkit: dims = [32]
// attnkit: without = ["grouped_heads"]
// attnkit: settings.block_q = [1]
// attnkit: settings.block_kv = [1]
#include "attnkit.cuh"

INLINE float score_of(const Params& p, const Assignment& mine, int query, int key) {
  const auto q = p.q.of(mine.batch, mine.head), k = p.k.of(mine.batch, mine.head);
  return rounded_product(sum_across<WARP>(q(query, threadIdx.x) * k(key, threadIdx.x)), scale_of(p));
}

extern "C" __global__ __launch_bounds__(WARP) void forward(const Params p) {
  const Assignment mine = my_queries(p);
  const int query = mine.first, column = threadIdx.x;
  float out = 0, row_max = LOWEST, row_sum = 0;
  for (int key = 0; key < p.kv_len && key <= query + mine.diagonal; ++key) {
    const float score = score_of(p, mine, query, key), new_max = fmax(row_max, score);
    const float correction = exp(row_max - new_max), weight = exp(score - new_max);
    row_max = new_max;
    row_sum = row_sum * correction + weight;
    out = out * correction + weight * p.v.of(mine.batch, mine.head)(key, column);
  }
  p.out.of(mine.batch, mine.head)(query, column) = out * normaliser(row_sum);
  if (column == 0) p.store_row_statistics(mine.batch, mine.head, query, row_max, row_sum);
}

struct PairTerms {
  float weight, d_dot;
};

// One pair's weight, and the gradient of its dot product. All 32 lanes call it together.
INLINE PairTerms terms_of(const Params& p, const Backward& g, const Assignment& mine, int query, int key) {
  const auto v = p.v.of(mine.batch, mine.head), d_out = g.d_out.of(mine.batch, mine.head);
  const QueryTerms row(p, g, mine.batch, mine.head, query);
  const float weight = row.weight(score_of(p, mine, query, key));
  const float d_weight = sum_across<WARP>(d_out(query, threadIdx.x) * v(key, threadIdx.x));
  return {weight, scale_of(p) * weight * (d_weight - row.delta())};
}

extern "C" __global__ __launch_bounds__(WARP) void backward_queries(const Params p, const Backward g) {
  const Assignment mine = my_queries(p);
  const auto k = p.k.of(mine.batch, mine.head);
  const int query = mine.first, column = threadIdx.x;
  float d_q = 0;
  for (int key = 0; key < p.kv_len && key <= query + mine.diagonal; ++key) {
    const PairTerms pair = terms_of(p, g, mine, query, key);
    d_q += pair.d_dot * k(key, column);
  }
  g.d_q.of(mine.batch, mine.head)(query, column) = d_q;
}

extern "C" __global__ __launch_bounds__(WARP) void backward_keys(const Params p, const Backward g) {
  const Assignment mine = my_keys(p);
  const auto q = p.q.of(mine.batch, mine.head), d_out = g.d_out.of(mine.batch, mine.head);
  const int key = mine.first, column = threadIdx.x;
  float d_k = 0, d_v = 0;
  // BEGIN ANSWER
  for (int query = max(0, key - mine.diagonal); query < p.q_len; ++query) {
    const PairTerms pair = terms_of(p, g, mine, query, key);
    d_k += pair.d_dot * q(query, column);
    d_v += pair.weight * d_out(query, column);
  }
  // END ANSWER
  g.d_k.of(mine.batch, mine.head)(key, column) = d_k;
  g.d_v.of(mine.batch, mine.head)(key, column) = d_v;
}
