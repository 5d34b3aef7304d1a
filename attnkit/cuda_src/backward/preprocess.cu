// Runs before the backward kernels, and computes each query's `RowTerms` and any `DropoutRow`.
// Macro: LOAD_BYTES, the widest aligned access that the rows of out and d_out allow.
#include "backward/arguments.cuh"
#include "common/reduce.cuh"

constexpr int THREADS = 256, ROW_LANES = 8, ROWS = THREADS / ROW_LANES;
// A lane takes 16 bytes at a time however they are loaded, so that alignment does not change the order of the sum.
constexpr int LANE_SIZE = 16 / sizeof(Element), VECTOR_SIZE = LOAD_BYTES / sizeof(Element);

struct alignas(LOAD_BYTES) Vector {
  Element data[VECTOR_SIZE];
};

// Splits a large `lse` in two, if the forward kernel has been run again for `row_max` and `row_sum`.
INLINE RowTerms split_lse(const Params& p, i64 index, Sum delta) {
  const Sum lse = p.lse[index];
  if (lse == minus_infinity()) return RowTerms::of_no_row();
  if (!is_large_lse(lse)) return RowTerms::of(0, lse, delta);
  if (p.row_max) {
    const Sum lse_hi = p.row_max[index], lse_lo = log(p.row_sum[index]), eps = sizeof(Sum) == 4 ? 0x1p-23 : 0x1p-52;
    // If `lse` is larger than these give, it comes from a merge with other keys, and they do not describe it.
    if (lse - (lse_hi + lse_lo) <= 8 * eps * fabs(lse)) return RowTerms::of(lse_hi, lse_lo, delta);
  }
  return RowTerms::of(lse, 0, delta);
}

extern "C" __global__ __launch_bounds__(THREADS) void preprocess(const Params p, const Backward b) {
  const u32 tiles = tile_count(p, ROWS);
  const WorkItem item = tile_of(p, blockIdx.x / tiles, blockIdx.x % tiles, ROWS);
  const int query = item.q_begin + threadIdx.x / ROW_LANES, columns = item.has_query(query) ? p.v_dim : 0;
  const auto out = item.out(p);
  const auto d_out = b.d_out.of(item.batch, item.head).from(item.q_start(), 0);

  Sum dot = 0;
#pragma unroll 2
  for (int first = threadIdx.x % ROW_LANES * LANE_SIZE; first < columns; first += ROW_LANES * LANE_SIZE)
    UNROLL for (int along = 0; along < LANE_SIZE; along += VECTOR_SIZE) {
      if (first + along >= columns) break;
      const Vector x = reinterpret_cast<const Vector&>(out(query, first + along));
      const Vector y = reinterpret_cast<const Vector&>(d_out(query, first + along));
      UNROLL for (int i = 0; i < VECTOR_SIZE; ++i) dot = fma(Sum(x.data[i]), Sum(y.data[i]), dot);
    }
  dot = sum_across<ROW_LANES>(dot);
  if (!columns || threadIdx.x % ROW_LANES) return;

  const i64 index = item.row_index(p, query);
  const RowTerms row = b.rows[index] = split_lse(p, index, dot - (b.d_lse ? b.d_lse[index] : 0));
  if (Variant::drops_weights) b.dropout_rows[index] = Variant::dropout_row(p, item.pair(query, 0));
  // A sink acts as one more key. Its value is 0, so its `d_weight` is 0 too.
  if (b.d_sinks) b.d_sinks[index] = -exp(p.sink(item.head) - row.lse_hi - row.lse_lo) * row.delta;
}
