// online_softmax.cu with a thread tile: each warp owns ROWS queries, and each lane COLUMNS keys of every tile.
//
// attnkit: dtypes = ["float32"]
// attnkit: dims = [32]
// attnkit: whole_tiles = true
// attnkit: without = ["causal", "lse", "strides"]
// attnkit: settings.block_q = [32]
// attnkit: settings.block_kv = [128]
#include "attnkit.cuh"

constexpr int ROWS = 4, COLUMNS = BLOCK_KV / WARP, WARPS = BLOCK_Q / ROWS;

extern "C" __global__ __launch_bounds__(WARPS * WARP) void forward(const Params p) {
  __shared__ float q_tile[BLOCK_Q][DIM], k_tile[DIM][BLOCK_KV + 1], v_tile[BLOCK_KV][DIM];
  const Assignment mine = my_queries(p);
  const auto q = p.q.of(mine.batch, mine.head);
  const auto k = p.k.of(mine.batch, mine.kv_head), v = p.v.of(mine.batch, mine.kv_head);
  const auto out = p.out.of(mine.batch, mine.head);
  const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  const int top = warp * ROWS;  // this warp's first row of q_tile

  float row_max[ROWS], row_sum[ROWS] = {}, total[ROWS] = {};
  UNROLL for (int r = 0; r < ROWS; ++r) {
    q_tile[top + r][lane] = q(mine.first + top + r, lane) * scale_of(p);
    row_max[r] = LOWEST;
  }

  for (int first = 0; first < p.kv_len; first += BLOCK_KV) {
    for (int j = warp; j < BLOCK_KV; j += WARPS) {
      k_tile[lane][j] = k(first + j, lane);
      v_tile[j][lane] = v(first + j, lane);
    }
    __syncthreads();  // the tiles are whole

    // 1. scores[r][c] is for the query in row top + r of q_tile, and the key in column lane + c * WARP of k_tile.
    float scores[ROWS][COLUMNS] = {};
    NO_UNROLL for (int d = 0; d < DIM; ++d) {
      // BEGIN ANSWER
      float from_q[ROWS], from_k[COLUMNS];
      UNROLL for (int r = 0; r < ROWS; ++r) from_q[r] = q_tile[top + r][d];
      UNROLL for (int c = 0; c < COLUMNS; ++c) from_k[c] = k_tile[d][lane + c * WARP];
      UNROLL for (int r = 0; r < ROWS; ++r)
        UNROLL for (int c = 0; c < COLUMNS; ++c) scores[r][c] += from_q[r] * from_k[c];
      // END ANSWER
    }

    // 2. Online softmax, which turns the scores into weights where they lie.
    UNROLL for (int r = 0; r < ROWS; ++r) {
      float lane_max = row_max[r], lane_sum = 0;
      UNROLL for (int c = 0; c < COLUMNS; ++c) lane_max = fmax(lane_max, scores[r][c]);
      const float new_max = max_across<WARP>(lane_max), correction = exp(row_max[r] - new_max);
      UNROLL for (int c = 0; c < COLUMNS; ++c) {
        scores[r][c] = exp(scores[r][c] - new_max);
        lane_sum += scores[r][c];
      }
      row_max[r] = new_max;
      row_sum[r] = row_sum[r] * correction + sum_across<WARP>(lane_sum);
      total[r] *= correction;
    }

    // 3. The tile's values. Each is loaded once, and serves ROWS queries.
    UNROLL for (int c = 0; c < COLUMNS; ++c)
      for (int j = 0; j < WARP; ++j) {
        const float value = v_tile[j + c * WARP][lane];
        UNROLL for (int r = 0; r < ROWS; ++r) total[r] += __shfl_sync(ALL_LANES, scores[r][c], j) * value;
      }
    __syncthreads();  // the tiles may be overwritten
  }
  UNROLL for (int r = 0; r < ROWS; ++r) out(mine.first + top + r, lane) = total[r] / row_sum[r];
}
