// Attention in which a query sees WINDOW_KEYS keys: its own, and those just before it. A thread works on one query.
//
// attnkit: dtypes = ["float32"]
// attnkit: dims = [32]
// attnkit: whole_tiles = true
// attnkit: without = ["causal", "lse"]
// attnkit: settings.block_q = [32]
// attnkit: settings.block_kv = [16]
// attnkit: settings.window_keys = [17, 18]
#include "attnkit.cuh"

// is_visible(query, key) is the mask.
// any_visible(first_query, last_query, first_key, last_key) says whether it keeps any pair of a tile.
// BEGIN ANSWER
INLINE bool is_visible(int query, int key) { return key <= query && query - key < WINDOW_KEYS; }

INLINE bool any_visible(int first_query, int last_query, int first_key, int last_key) {
  return first_key <= last_query && first_query - last_key < WINDOW_KEYS;
}
// END ANSWER

extern "C" __global__ __launch_bounds__(BLOCK_Q) void forward(const Params p) {
  __shared__ float k_tile[BLOCK_KV][DIM], v_tile[BLOCK_KV][DIM];
  const Assignment mine = my_queries(p);
  const auto k = p.k.of(mine.batch, mine.kv_head), v = p.v.of(mine.batch, mine.kv_head);
  const int lane = threadIdx.x, query = mine.first + lane;
  float my_q[DIM], out[DIM] = {}, row_max = LOWEST, row_sum = 0;
  UNROLL for (int d = 0; d < DIM; ++d) my_q[d] = p.q.of(mine.batch, mine.head)(query, d);

  for (int first = 0; first < p.kv_len; first += BLOCK_KV) {
    if (!any_visible(mine.first, mine.first + BLOCK_Q - 1, first, first + BLOCK_KV - 1)) continue;
    for (int j = 0; j < BLOCK_KV; ++j) {
      k_tile[j][lane] = k(first + j, lane);
      v_tile[j][lane] = v(first + j, lane);
    }
    __syncthreads();  // the tiles are whole

    for (int j = 0; j < BLOCK_KV; ++j) {
      float dot = 0;
      UNROLL for (int d = 0; d < DIM; ++d) dot += my_q[d] * k_tile[j][d];
      const float score = is_visible(query, first + j) ? dot * scale_of(p) : minus_infinity();
      const float new_max = fmax(row_max, score);
      const float correction = exp(row_max - new_max), weight = exp(score - new_max);
      row_max = new_max;
      row_sum = row_sum * correction + weight;
      UNROLL for (int d = 0; d < DIM; ++d) out[d] = out[d] * correction + weight * v_tile[j][d];
    }
    __syncthreads();  // the tiles may be overwritten
  }
  UNROLL for (int d = 0; d < DIM; ++d) p.out.of(mine.batch, mine.head)(query, d) = out[d] * normaliser(row_sum);
}
