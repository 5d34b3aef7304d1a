// The JVP on the ordinary cores, for every dtype and GPU. Read tangents.cuh and forward/3_flash.cu first.
// Macros: BLOCK_Q, BLOCK_KV, V_DIM (v_dim rounded up to 64).
#include "common/kahan.cuh"
#include "common/pair_score.cuh"
#include "common/reduce.cuh"
#include "common/shared_memory.cuh"
#include "common/walk.cuh"
#include "flash/thread_tile.cuh"
#include "jvp/tangents.cuh"

constexpr int ROWS = BLOCK_Q / SIDE, COLUMNS = BLOCK_KV / SIDE, V_SLICES = V_DIM / VALUE_SLICE;
constexpr int BLOCKS_PER_FLUSH = 32;

union Shared {
  struct {
    Tile<BLOCK_Q, DOT_SLICE> q, t_q;
    Tile<BLOCK_KV, DOT_SLICE> k;  // and then t_k
  } scoring;
  struct {
    Tile<BLOCK_Q, BLOCK_KV> weights, t_weights;  // p, and p * t_score
    Tile<BLOCK_KV, VALUE_SLICE> v;               // and then t_v
  } adding;
};
NEEDS_SHARED_MEMORY(Shared)

// A thread's part of a row sum and of a result. There is one such pair for `out`, and one for its tangent.
struct Sums {
  Sum lane_sum[ROWS];
  Vec4 out[V_SLICES][ROWS];

  // One running sum over thousands of blocks would drift, so every few it moves to `earlier`, with compensation.
  INLINE void flush(Sums& earlier, const Sum (&correction)[ROWS]) {
    UNROLL for (int r = 0; r < ROWS; ++r) {
      kahan_flush(lane_sum[r], earlier.lane_sum[r] *= correction[r]);
      UNROLL for (int slice = 0; slice < V_SLICES; ++slice)
        UNROLL for (int i = 0; i < 4; ++i)
          kahan_flush(out[slice][r].data[i], earlier.out[slice][r].data[i] *= correction[r]);
    }
  }
};

INLINE Sum derivative_of(Sum dot, const Params& p, const WorkItem& item, int query, int key) {
  const Sum bias = HAS_BIAS ? Sum(item.bias(p)(query, key)) : 0;
  return Derivative::dual_score(p, item.pair(query, key), rounded_product(p.score_scale, dot), bias).derivative;
}

INLINE void attend_block(Sum (&row_max)[ROWS], Sums& sums, Sums& t_sums, const Params& p, const Tangents& t,
                         const WorkItem& item, Block block) {
  auto& [q, t_q, k] = shared_memory<Shared>().scoring;
  Sum dots[ROWS][COLUMNS] = {}, t_dots[ROWS][COLUMNS] = {};
  for (int d = 0; d < p.dim; d += DOT_SLICE) {
    q.load(item.q(p), item.q_begin, item.q_end, d, p.dim, p.q_scale);
    t_q.load(item.rows_of(t.q), item.q_begin, item.q_end, d, p.dim, p.q_scale);
    k.load(item.k(p), block.first, item.kv_end, d, p.dim);
    __syncthreads();
    add_dots(dots, q, k), add_dots(t_dots, t_q, k);
    __syncthreads();
    k.load(item.keys_of(p, t.k), block.first, item.kv_end, d, p.dim);
    __syncthreads();
    add_dots(t_dots, q, k);
    __syncthreads();
  }

  auto& [weights, t_weights, v] = shared_memory<Shared>().adding;
  Sum correction[ROWS], ones[ROWS];
  UNROLL for (int r = 0; r < ROWS; ++r) {
    const int row = thread_row<ROWS>(r), query = item.q_begin + row;
    Sum scores[COLUMNS], new_max = row_max[r], from_block = 0, t_from_block = 0;
    UNROLL for (int c = 0; c < COLUMNS; ++c) {
      scores[c] =
          score_of(dots[r][c], p.score_scale, p, item, query, block.first + thread_column(c), block.all_visible);
      new_max = fmax(new_max, scores[c]);
    }
    new_max = max_across<SIDE>(new_max);
    correction[r] = exp(row_max[r] - new_max), ones[r] = 1, row_max[r] = new_max;
    UNROLL for (int c = 0; c < COLUMNS; ++c) {
      const int key = block.first + thread_column(c);
      const Sum weight = exp(scores[c] - new_max);
      Sum t_weight = weight == 0 ? 0 : weight * (Sum(p.score_scale) * t_dots[r][c]);
      if (Derivative::has_derivative && weight > 0) t_weight *= derivative_of(dots[r][c], p, item, query, key);
      from_block += weight, t_from_block += t_weight;
      const bool kept = Variant::kept(p, item.pair(query, key));
      weights(row, thread_column(c)) = kept ? weight : 0, t_weights(row, thread_column(c)) = kept ? t_weight : 0;
    }
    sums.lane_sum[r] = sums.lane_sum[r] * correction[r] + from_block;
    t_sums.lane_sum[r] = t_sums.lane_sum[r] * correction[r] + t_from_block;
  }

  UNROLL for (int slice = 0; slice < V_SLICES; ++slice) {
    v.load(item.v(p), block.first, item.kv_end, slice * VALUE_SLICE, p.v_dim);
    __syncthreads();
    add_values(sums.out[slice], correction, weights, v), add_values(t_sums.out[slice], correction, t_weights, v);
    __syncthreads();
    v.load(item.keys_of(p, t.v), block.first, item.kv_end, slice * VALUE_SLICE, p.v_dim);
    __syncthreads();
    add_values(t_sums.out[slice], ones, weights, v);
    __syncthreads();
  }
}

extern "C" __global__ __launch_bounds__(SIDE* SIDE) void jvp(const Params p, const Tangents t) {
  const u32 q_tiles = tile_count(p, BLOCK_Q);
  const WorkItem item = tile_of(p, blockIdx.x / q_tiles, q_tiles - 1 - blockIdx.x % q_tiles, BLOCK_Q);
  Sums recent = {}, t_recent = {}, total = {}, t_total = {};
  Sum row_max[ROWS];
  UNROLL for (int r = 0; r < ROWS; ++r) row_max[r] = LOWEST;

  Walk<BLOCK_KV> walk(p, item);
  for (Block block{}; !block.last;) {
    Sum correction[ROWS];
    UNROLL for (int r = 0; r < ROWS; ++r) correction[r] = row_max[r];
    for (int blocks = 0; blocks < BLOCKS_PER_FLUSH && !block.last; ++blocks)
      attend_block(row_max, recent, t_recent, p, t, item, block = walk.next(p, item));
    UNROLL for (int r = 0; r < ROWS; ++r) correction[r] = exp(correction[r] - row_max[r]);
    recent.flush(total, correction), t_recent.flush(t_total, correction);
  }

  UNROLL for (int r = 0; r < ROWS; ++r) {
    const int query = item.q_begin + thread_row<ROWS>(r);
    const TangentEpilogue epilogue(p, item, query, row_max[r], sum_across<SIDE>(total.lane_sum[r]),
                                   sum_across<SIDE>(t_total.lane_sum[r]));
    if (threadIdx.x == 0) epilogue.store_statistics(p, t, item, query);
    UNROLL for (int slice = 0; slice < V_SLICES; ++slice)
      UNROLL for (int i = 0; i < 4; ++i) {
        const int column = slice * VALUE_SLICE + 4 * threadIdx.x + i;
        if (!epilogue.is_written || column >= p.v_dim) continue;
        const Sum x = total.out[slice][r].data[i];
        item.out(p)(query, column) = Output(epilogue.out(x));
        item.rows_of(t.out)(query, column) = Output(epilogue.t_out(x, t_total.out[slice][r].data[i]));
      }
  }
}
