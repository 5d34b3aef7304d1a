// Sparse attention for 64 queries. A thread block is one warp, whose 32 queries share a list of keys. It gathers
// the listed keys into a tile in shared memory, and attends to that tile as any dense kernel would.
//
// attnkit: dtypes = ["float32"]
// attnkit: dims = [32]
// attnkit: without = ["causal", "lse"]
// attnkit: settings.block_q = [32]
#include "attnkit.cuh"

constexpr int ENTRIES = 8, INDEX_KEYS = 4, SLOTS = ENTRIES * INDEX_KEYS;

// Entry n stands for the 4 keys from 4 * n on, and -1 for none.
__constant__ int LISTS[2][ENTRIES] = {{17, 3, -1, 24, 0, 9, -1, 12}, {-1, 5, 21, 2, 14, 24, 8, 19}};

extern "C" __global__ __launch_bounds__(BLOCK_Q) void forward(const Params p) {
  __shared__ float k_tile[SLOTS][DIM], v_tile[SLOTS][DIM];
  __shared__ bool filled[SLOTS];
  const Assignment mine = my_queries(p);
  const auto q = p.q.of(mine.batch, mine.head);
  const auto k = p.k.of(mine.batch, mine.kv_head), v = p.v.of(mine.batch, mine.kv_head);
  const int lane = threadIdx.x, query = mine.first + lane;
  const int* list = LISTS[mine.first / BLOCK_Q];

  // Copy the listed rows of k and v into the tiles, and set `filled` for every slot.
  // BEGIN ANSWER
  for (int slot = 0; slot < SLOTS; ++slot) {
    const int entry = list[slot / INDEX_KEYS], key = entry * INDEX_KEYS + slot % INDEX_KEYS;
    const bool exists = entry >= 0 && key < p.kv_len;
    if (lane == 0) filled[slot] = exists;
    if (exists) {
      k_tile[slot][lane] = k(key, lane);
      v_tile[slot][lane] = v(key, lane);
    }
  }
  // END ANSWER
  __syncthreads();

  float my_q[DIM], out[DIM] = {}, row_max = LOWEST, row_sum = 0;
  UNROLL for (int d = 0; d < DIM; ++d) my_q[d] = q(query, d);
  for (int slot = 0; slot < SLOTS; ++slot) {
    if (!filled[slot]) continue;
    float dot = 0;
    UNROLL for (int d = 0; d < DIM; ++d) dot += my_q[d] * k_tile[slot][d];
    const float score = rounded_product(dot, scale_of(p)), new_max = fmax(row_max, score);
    const float correction = exp(row_max - new_max), weight = exp(score - new_max);
    row_max = new_max;
    row_sum = row_sum * correction + weight;
    UNROLL for (int d = 0; d < DIM; ++d) out[d] = out[d] * correction + weight * v_tile[slot][d];
  }
  UNROLL for (int d = 0; d < DIM; ++d) p.out.of(mine.batch, mine.head)(query, d) = out[d] * normaliser(row_sum);
}
