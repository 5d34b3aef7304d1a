// Wide heads: how single rows come in from global memory, and how results go back out.
// Macro: COPY_BYTES, the widest aligned access that the rows of the inputs allow.
#pragma once
#include "common/shared_tile.cuh"
#include "fragments/store.cuh"
#include "ptx/cp_async.cuh"

// A row of an input. One that does not exist reads as zeros.
template <class T> struct Row {
  const T* data;
  i64 column_stride;
  bool exists;
  float scale;  // if T is int8
};

// The comparisons are unsigned, so that a negative row does not exist either.
template <class T> INLINE Row<T> row_of(const Matrix<const T>& matrix, int row, int end) {
  return {&matrix(row, 0), matrix.column_stride, u32(row) < u32(end)};
}
template <class T> INLINE Row<T> row_of(const PagedMatrix<const T>& matrix, int row, int end) {
  const auto where = matrix.table.find(matrix.sequence, row);
  const bool exists = u32(row) < u32(end);
  return {matrix.row(where), matrix.column_stride, exists, is_int8<T> && exists ? *matrix.scale(where) : 0};
}

#if HAS_INDICES
template <class T> INLINE Row<T> row_of(const PackedMatrix<const T>& matrix, int row, int end) {
  return {&matrix(row, 0), matrix.column_stride, row < end};
}
template <class Whole> INLINE auto row_of(const GatheredMatrix<Whole>& matrix, int key, int end) {
  return row_of(matrix.whole, matrix.keys.row(key), key < end ? matrix.keys.length : 0);
}
#endif

constexpr int VECTOR = 8;  // elements in 16 bytes

// Starts to copy one vector of a row that has `columns` elements. 8-bit codes are dequantized on the way.
template <class T> INLINE void start_copying(Element* to, const Row<T>& row, int column, int columns) {
  if constexpr (is_int8<T>) {
    const u64 codes = row.exists && column < columns ? __ldg(reinterpret_cast<const u64*>(row.data + column)) : 0;
    auto value = [&](int i) { return column + i < columns ? T(codes >> 8 * i) * row.scale : 0; };
    auto pair = [&](int i) { return Element::pair(value(i), value(i + 1)); };
    *reinterpret_cast<uint4*>(to) = make_uint4(pair(0), pair(2), pair(4), pair(6));
  } else {
    constexpr int COPY = COPY_BYTES / sizeof(Element);
    const i64 stride = COPY > 1 ? 1 : row.column_stride;
    UNROLL for (int i = 0; i < VECTOR; i += COPY)
      ptx::cp_async_zfill<COPY_BYTES>(to + i, row.data + (column + i) * stride, row.exists && column + i < columns);
  }
}

// An aligned group of `Threads` threads starts to fill `Rows` rows of a tile, from row `top` down. `find(r)` gives the
// source of the `r`th, whose columns from `left` on are copied.
template <int Threads, int Rows, int TileRows, int Columns, class Find>
INLINE void start_gathering(SharedTile<TileRows, Columns>& tile, int top, int left, int columns, Find find) {
  constexpr int ACROSS = SLAB_COLUMNS / VECTOR, SLABS = ceil_div(Columns, SLAB_COLUMNS);
  NO_UNROLL for (int r = threadIdx.x % Threads / ACROSS; r < Rows; r += Threads / ACROSS) {
    const auto row = find(r);
    Element* to = &tile(top + r, threadIdx.x % ACROSS * VECTOR);
#pragma unroll(COPY_BYTES == 16 ? SLABS : 1)
    for (int slab = 0; slab < SLABS; ++slab)
      start_copying(to + slab * TileRows * SLAB_COLUMNS, row,
                    left + slab * SLAB_COLUMNS + threadIdx.x % ACROSS * VECTOR, columns);
  }
}

// Where a row of accumulators goes. Whoever knows the row works this out, so that whoever holds its columns need not.
struct Destination {
  void* row;  // null if it is not stored
  float factor;
  bool is_padding;  // then it gets zeros, even if the accumulators hold NaN
  bool is_partial;  // then it is a row of floats, for split-KV's merge

  // Stores a thread's row `r` of a fragment as the columns from `left` on, in a row of `columns` elements.
  template <class T, int Width>
  INLINE void store(Fragment<Width>& sums, int r, int left, int columns, i64 column_stride = 1) const {
    const Matrix<T> target{static_cast<T*>(row) + left * column_stride, 0, column_stride};
    store_row<Width>(target, 0, row ? columns - left : 0, [&](int c) { return is_padding ? 0 : sums(r, c) * factor; });
  }

  // The same for a row of the result.
  template <bool MayBePartial, int Width>
  INLINE void store_result(Fragment<Width>& sums, int r, int left, const Params& p) const {
    if (MayBePartial && is_partial) store<float>(sums, r, left, p.v_dim);
    else store<Output>(sums, r, left, p.v_dim, p.out.column_stride);
  }
};

// Ends a query's softmax. `stores_statistics` must be true in exactly one of the threads that call this for it.
INLINE Destination finish_query(const Params& p, const WorkItem& item, int query, float row_max, float row_sum,
                                bool stores_statistics) {
  const RowEpilogue epilogue(p, item, query, row_max, row_sum);
  if (stores_statistics) epilogue.store_statistics(p, item, query);
  const float factor = epilogue.row_sum == 0 ? 0 : epilogue.weight_scale * ptx::rcp_approx(epilogue.row_sum);
  return {epilogue.is_written ? &item.out(p)(query, 0) : nullptr, factor, epilogue.is_padding, false};
}
