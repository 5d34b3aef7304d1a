// A whole kernel: any lengths, with or without the causal mask, and with GQA.
//
// attnkit: dtypes = ["float32"]
// attnkit: dims = [32]
// attnkit: without = ["lse"]
// attnkit: settings.block_q = [32]
// attnkit: settings.block_kv = [32]
#include "attnkit.cuh"

// BEGIN ANSWER
extern "C" __global__ __launch_bounds__(BLOCK_Q) void forward(const Params p) {
  __shared__ float k_tile[BLOCK_KV][DIM], v_tile[BLOCK_KV][DIM];
  const Assignment mine = my_queries(p);
  const auto q = p.q.of(mine.batch, mine.head);
  const auto k = p.k.of(mine.batch, mine.kv_head), v = p.v.of(mine.batch, mine.kv_head);
  const int lane = threadIdx.x, query = mine.first + lane;

  float my_q[DIM], out[DIM] = {}, row_max = LOWEST, row_sum = 0;
  UNROLL for (int d = 0; d < DIM; ++d) my_q[d] = query < p.q_len ? q(query, d) : 0;

  const int kv_end = min(p.kv_len, mine.first + BLOCK_Q + mine.diagonal);
  for (int first = 0; first < kv_end; first += BLOCK_KV) {
    const int keys = min(BLOCK_KV, kv_end - first);
    for (int j = 0; j < keys; ++j) {
      k_tile[j][lane] = k(first + j, lane);
      v_tile[j][lane] = v(first + j, lane);
    }
    __syncthreads();  // the tiles are whole

    for (int j = 0; j < keys && first + j <= query + mine.diagonal; ++j) {
      float dot = 0;
      UNROLL for (int d = 0; d < DIM; ++d) dot += my_q[d] * k_tile[j][d];
      const float score = rounded_product(dot, scale_of(p)), new_max = fmax(row_max, score);
      const float correction = exp(row_max - new_max), weight = exp(score - new_max);
      row_max = new_max;
      row_sum = row_sum * correction + weight;
      UNROLL for (int d = 0; d < DIM; ++d) out[d] = out[d] * correction + weight * v_tile[j][d];
    }
    __syncthreads();  // the tiles may be overwritten
  }

  if (query >= p.q_len) return;
  UNROLL for (int d = 0; d < DIM; ++d) p.out.of(mine.batch, mine.head)(query, d) = out[d] * normaliser(row_sum);
}
// END ANSWER
