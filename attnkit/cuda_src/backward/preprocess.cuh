// Computes a query's `RowTerms` and any `DropoutRow`. The tensor cores' dQ pass does so as it starts each work item,
// and for the other kernels preprocess.cu runs first.
// Macro: LOAD_BYTES, the widest aligned access that the rows of out and d_out allow.
#pragma once
#include "backward/arguments.cuh"

// A lane takes 16 bytes at a time however they are loaded, so that alignment does not change the order of the sum.
constexpr int LANE_COLUMNS = 16 / sizeof(Element);

// Adds a lane's part of dot(out, d_out), from column `first` on. A row that does not exist has no `columns`.
INLINE void add_to_delta(Sum& dot, const Params& p, const Backward& b, const WorkItem& item, int query, int first,
                         int columns) {
  constexpr int SIZE = LOAD_BYTES / sizeof(Element);
  struct alignas(LOAD_BYTES) Vector {
    Element data[SIZE];
  };
  auto load = [&](const auto& rows, int column) {
    return column < columns ? reinterpret_cast<const Vector*>(&rows(query, 0))[u32(column) / SIZE] : Vector{};
  };
  UNROLL for (int along = 0; along < LANE_COLUMNS; along += SIZE) {
    const Vector x = load(item.out(p), first + along), y = load(item.rows_of(b.d_out), first + along);
    UNROLL for (int i = 0; i < SIZE; ++i) dot = fma(Sum(x.data[i]), Sum(y.data[i]), dot);
  }
}

// Splits a large `lse` in two, if the forward kernel has been run again for `row_max` and `row_sum`.
INLINE RowTerms split_lse(const Params& p, i64 index, Sum lse, Sum delta) {
  if (lse == minus_infinity()) return RowTerms::of_no_row();
  if (!is_large_lse(lse)) return RowTerms::of(0, lse, delta);
  if (p.row_max) {
    const Sum lse_hi = p.row_max[index], lse_lo = log(p.row_sum[index]), eps = sizeof(Sum) == 4 ? 0x1p-23 : 0x1p-52;
    // If `lse` is larger than these give, it comes from a merge with other keys, and they do not describe it.
    if (lse - (lse_hi + lse_lo) <= 8 * eps * fabs(lse)) return RowTerms::of(lse_hi, lse_lo, delta);
  }
  return RowTerms::of(lse, 0, delta);
}

// `dot` is the whole of dot(out, d_out). Of the threads that call this for a query, exactly one `stores`.
INLINE RowTerms finish_row_terms(const Params& p, const Backward& b, const WorkItem& item, int query, Sum lse, Sum dot,
                                 bool stores) {
  const i64 index = item.row_index(p, query);
  const RowTerms row = split_lse(p, index, lse, dot - (b.d_lse ? b.d_lse[index] : 0));
  if (!stores) return row;
  b.rows[index] = row;
  if (Variant::drops_weights) b.dropout_rows[index] = Variant::dropout_row(p, item.pair(query, 0));
  // A sink acts as one more key. Its value is 0, so its `d_weight` is 0 too.
  if (b.d_sinks) b.d_sinks[index] = -exp(p.sink(item.head) - row.lse_hi - row.lse_lo) * row.delta;
  return row;
}
