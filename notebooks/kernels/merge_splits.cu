// Split-KV within a thread block. Its four warps work on one query, and each takes a quarter of the keys.
//
// attnkit: dtypes = ["float32"]
// attnkit: dims = [32]
// attnkit: without = ["causal", "lse"]
// attnkit: settings.block_q = [1]
#include "attnkit.cuh"

constexpr int SPLITS = 4;

extern "C" __global__ __launch_bounds__(SPLITS * WARP) void forward(const Params p) {
  __shared__ float maxima[SPLITS], sums[SPLITS], totals[SPLITS][DIM];
  const Assignment mine = my_queries(p);
  const auto k = p.k.of(mine.batch, mine.kv_head), v = p.v.of(mine.batch, mine.kv_head);
  const int query = mine.first, split = threadIdx.x / WARP, column = threadIdx.x % WARP;
  const float my_q = p.q.of(mine.batch, mine.head)(query, column);

  const int split_keys = (p.kv_len + SPLITS - 1) / SPLITS, end = min(p.kv_len, (split + 1) * split_keys);
  float total = 0, row_max = LOWEST, row_sum = 0;
  for (int key = split * split_keys; key < end; ++key) {
    const float score = rounded_product(sum_across<WARP>(my_q * k(key, column)), scale_of(p));
    const float new_max = fmax(row_max, score);
    const float correction = exp(row_max - new_max), weight = exp(score - new_max);
    row_max = new_max;
    row_sum = row_sum * correction + weight;
    total = total * correction + weight * v(key, column);
  }

  float result;
  // BEGIN ANSWER
  totals[split][column] = total;
  if (column == 0) {
    maxima[split] = row_max;
    sums[split] = row_sum;
  }
  __syncthreads();

  float largest = LOWEST, whole_total = 0, whole_sum = 0;
  for (int s = 0; s < SPLITS; ++s) largest = fmax(largest, maxima[s]);
  for (int s = 0; s < SPLITS; ++s) {
    const float correction = exp(maxima[s] - largest);
    whole_total += correction * totals[s][column];
    whole_sum += correction * sums[s];
  }
  result = whole_total / whole_sum;
  // END ANSWER
  if (split == 0) p.out.of(mine.batch, mine.head)(query, column) = result;
}
