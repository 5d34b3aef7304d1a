// A tile in shared memory, laid out for the tensor cores.
#pragma once
#include "common/element.cuh"

constexpr int PANEL_COLUMNS = 64;

// Panels 64 columns wide, which is all 32 banks in a 16-bit type. Tensor cores read the same 8 columns of eight
// rows at once. So each row's runs of 8 are permuted by its number ("swizzled"), which spreads them over the banks.
template <int Rows, int Columns, class T = Element> struct alignas(1024) SharedTile {
  static constexpr int PANELS = ceil_div(Columns, PANEL_COLUMNS);
  static constexpr int ROW_BYTES = PANEL_COLUMNS * sizeof(T), PANEL_BYTES = Rows * ROW_BYTES;
  static_assert(Rows % 16 == 0 && Columns % 16 == 0);
  T panels[PANELS][Rows][PANEL_COLUMNS];

  INLINE T& operator()(u32 row, u32 column) {
    return panels[column / PANEL_COLUMNS][row][column % PANEL_COLUMNS ^ row % 8 * 8];
  }
  // The element at (top + row, left + column), where `top` is a multiple of 8 and `column` stays in `left`'s panel.
  // In an unrolled loop over `top` and `left`, most of this address is then a constant.
  INLINE T& near(u32 top, u32 left, u32 row, u32 column) {
    return (&(*this)(row, left % PANEL_COLUMNS + column))[(left / PANEL_COLUMNS * Rows + top) * PANEL_COLUMNS];
  }
};
