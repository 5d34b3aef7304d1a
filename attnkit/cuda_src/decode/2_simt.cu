// Split-KV decoding on the ordinary (SIMT) cores, for every dtype, dim and GPU.
// Macros: DIM (padded), and those of the headers.
//
// A key meets only a few rows, so it is not worth a trip through shared memory: a warp reads it straight into
// registers, with the lanes along its columns. A warp takes as many keys at a time as make 32 pairs with its rows.
// After the dot products each lane holds one pair, so the variant and the exponential run only once for each.
#include "common/kahan.cuh"
#include "common/reduce.cuh"
#include "decode/warp_split.cuh"

constexpr int SLICE_KEYS = WARP / WARP_ROWS;
NEEDS_SHARED_MEMORY(WarpTotals)

// Loads a lane's columns of one key or value, and dequantizes them. Those from `columns` on are 0.
template <int Columns, class Source>
INLINE void load_row(Sum (&to)[Columns], const Source& source, int key, int columns) {
  const auto* row = &source(key, lane());
  float scale = 0;
  if constexpr (QUANTIZED) scale = columns ? *source.scale(source.table.find(source.sequence, key)) : 0;
  UNROLL for (int c = 0; c < Columns; ++c) {
    to[c] = c * WARP + int(lane()) < columns ? Sum(row[c * WARP * source.column_stride]) : 0;
    if constexpr (QUANTIZED) to[c] = Element(rounded_product(to[c], scale));
  }
}

// Lane l gets the sum of values[l] over all lanes. Each step trades half of what is left, so this takes 31 shuffles
// where 32 separate reductions would take 160.
template <int Count> INLINE Sum reduce_scatter(const Sum (&values)[Count]) {
  if constexpr (Count == 1) {
    return values[0];
  } else {
    constexpr int HALF = Count / 2;
    const bool upper = lane() & HALF;
    Sum kept[HALF];
    UNROLL for (int i = 0; i < HALF; ++i) {
      const Sum received = __shfl_xor_sync(ALL_LANES, upper ? values[i] : values[i + HALF], HALF);
      kept[i] = (upper ? values[i + HALF] : values[i]) + received;
    }
    return reduce_scatter(kept);
  }
}

INLINE void attend(const Params& p, const WarpSplit& item, WarpTotals& totals) {
  const auto k = item.Head::k(p), v = item.Head::v(p);
  const int r_of_lane = lane() / SLICE_KEYS, key_of_lane = lane() % SLICE_KEYS;
  const WorkItem row = item.my_row(p, r_of_lane);
  Sum q[WARP_ROWS][DIM / WARP];
  UNROLL for (int r = 0; r < WARP_ROWS; ++r) {
    const WorkItem row_item = item.my_row(p, r);
    UNROLL for (int c = 0; c < DIM / WARP; ++c)
      q[r][c] = c * WARP + lane() < p.dim ? Sum(p.q_scale) * row_item.q(p)(row_item.q_begin, c * WARP + lane()) : 0;
  }

  // Kahan summation: new terms go into the compensation, which keeps whatever the totals have rounded away.
  Sum row_max = LOWEST, lane_sum = 0, sum_compensation = 0;
  Sum out[WARP_ROWS][V_DIM / WARP] = {}, compensation[WARP_ROWS][V_DIM / WARP] = {};
  SplitWalk walk(p, item);
  for (Block block{}; !block.last;) {
    block = walk.next(p, item);
    const int end = min(block.first + BLOCK_KV, item.kv_end), step = item.slices * SLICE_KEYS;
    NO_UNROLL for (int first = block.first + item.my_slice * SLICE_KEYS; first < end; first += step) {
      Sum dots[WARP] = {};
      UNROLL for (int j = 0; j < SLICE_KEYS; ++j) {
        Sum key[DIM / WARP];
        load_row(key, k, item.key_row(first + j), first + j < end ? p.dim : 0);
        UNROLL for (int r = 0; r < WARP_ROWS; ++r)
          UNROLL for (int c = 0; c < DIM / WARP; ++c) dots[r * SLICE_KEYS + j] += q[r][c] * key[c];
      }

      const Sum dot = reduce_scatter(dots);
      const Sum score = score_of(dot, p.score_scale, p, row, row.q_begin, first + key_of_lane, block.all_visible);
      const Sum new_max = max_across<SLICE_KEYS>(fmax(row_max, score)), correction = exp(row_max - new_max);
      Sum weight = exp(score - new_max);
      row_max = new_max;
      kahan_flush(sum_compensation = sum_compensation * correction + weight, lane_sum *= correction);
      if (!Variant::kept(p, row.pair(row.q_begin, first + key_of_lane))) weight = 0;

      UNROLL for (int r = 0; r < WARP_ROWS; ++r) {
        const Sum factor = __shfl_sync(ALL_LANES, correction, r * SLICE_KEYS);
        UNROLL for (int c = 0; c < V_DIM / WARP; ++c) out[r][c] *= factor, compensation[r][c] *= factor;
      }
      UNROLL for (int j = 0; j < SLICE_KEYS; ++j) {
        Sum value[V_DIM / WARP];
        load_row(value, v, item.key_row(first + j), first + j < end ? p.v_dim : 0);
        UNROLL for (int r = 0; r < WARP_ROWS; ++r) {
          const Sum key_weight = __shfl_sync(ALL_LANES, weight, r * SLICE_KEYS + j);
          UNROLL for (int c = 0; c < V_DIM / WARP; ++c) compensation[r][c] += key_weight * value[c];
        }
      }
      UNROLL for (int r = 0; r < WARP_ROWS; ++r)
        UNROLL for (int c = 0; c < V_DIM / WARP; ++c) kahan_flush(compensation[r][c], out[r][c]);
    }
  }

  const int top = warp_index() * WARP_ROWS;
  const Sum row_sum = sum_across<SLICE_KEYS>(lane_sum);
  if (key_of_lane == 0) totals.row_max[top + r_of_lane] = row_max, totals.row_sum[top + r_of_lane] = row_sum;
  UNROLL for (int r = 0; r < WARP_ROWS; ++r)
    UNROLL for (int c = 0; c < V_DIM / WARP; ++c) totals.out[top + r][c * WARP + lane()] = out[r][c];
}

extern "C" __global__ __launch_bounds__(THREADS) void decode(const Params p, const Plan plan) {
  WarpTotals& totals = shared_memory<WarpTotals>();
  for_each_split(p, plan, [&](const WarpSplit& item) {
    attend(p, item, totals);
    totals.store(p, plan, item);
  });
}
