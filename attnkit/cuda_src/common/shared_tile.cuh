// A tile in shared memory, laid out for the tensor cores.
#pragma once
#include "common/element.cuh"

constexpr int SLAB_COLUMNS = 64;

// The tile is cut into slabs of 64 columns, so that a 16-bit row of a slab covers all 32 banks once. Tensor cores
// read the same 8 columns of eight rows at a time, which would all lie in the same four banks. So the layout is
// swizzled: a row's groups of 8 columns are permuted, by exclusive or with the row's number.
template <int Rows, int Columns, class T = Element> struct alignas(1024) SharedTile {
  static constexpr int SLABS = ceil_div(Columns, SLAB_COLUMNS);
  static constexpr int ROW_BYTES = SLAB_COLUMNS * sizeof(T), SLAB_BYTES = Rows * ROW_BYTES;
  static_assert(Rows % 16 == 0 && Columns % 16 == 0);
  T slabs[SLABS][Rows][SLAB_COLUMNS];

  INLINE T& operator()(u32 row, u32 column) {
    return slabs[column / SLAB_COLUMNS][row][column % SLAB_COLUMNS ^ row % 8 * 8];
  }
  // The element at (top + row, left + column), where `top` is a multiple of 8 and `column` stays in `left`'s slab.
  // It is the same as operator(), but in an unrolled loop over `top` and `left` most of this address is a constant.
  INLINE T& near(u32 top, u32 left, u32 row, u32 column) {
    return (&(*this)(row, left % SLAB_COLUMNS + column))[(left / SLAB_COLUMNS * Rows + top) * SLAB_COLUMNS];
  }
};
