// Tiles in shared memory, and the two products that a warpgroup takes of them.
#pragma once
#include "common/fragment.cuh"
#include "ptx/wgmma.cuh"

constexpr int WARPGROUP_ROWS = 64;  // of every product

// The layout that TMA writes and wgmma reads: panels 64 columns (128 bytes) wide. The eight 16-byte pieces of
// a row are permuted by the row's number, so that the same piece of eight rows lies in eight different banks.
template <int Rows, int Columns> struct alignas(1024) SharedTile {
  static constexpr int PANEL_COLUMNS = 64, PANELS = ceil_div(Columns, PANEL_COLUMNS);
  static constexpr int ROW_BYTES = 128, PANEL_BYTES = Rows * ROW_BYTES;
  static_assert(sizeof(Element) == 2 && Rows % 16 == 0 && Columns % 16 == 0);
  Element panels[PANELS][Rows][PANEL_COLUMNS];

  INLINE Element& operator()(int row, int column) {
    return panels[column / PANEL_COLUMNS][row][column % PANEL_COLUMNS ^ row % 8 * 8];
  }
  INLINE ptx::Descriptor descriptor() const { return {this, PANEL_BYTES}; }
  static INLINE int bytes_to_column(int column) {
    return column / PANEL_COLUMNS * PANEL_BYTES + column % PANEL_COLUMNS * sizeof(Element);
  }
};

// Starts result = a * transpose(b).
template <int Width, int Depth>
INLINE void start_product_transposed(Fragment<Width>& result, const SharedTile<WARPGROUP_ROWS, Depth>& a,
                                     const SharedTile<Width, Depth>& b) {
  ptx::wgmma_begin();
  UNROLL for (int d = 0; d < Depth; d += 16)
    ptx::Wgmma<Width>::times_transposed(result.registers, a.descriptor() + a.bytes_to_column(d),
                                        b.descriptor() + b.bytes_to_column(d), d > 0);
  ptx::wgmma_commit();
}

// Starts result += a * b.
template <int Width, int Depth>
INLINE void start_adding_product(Fragment<Width>& result, PackedFragment<Depth>& a, const SharedTile<Depth, Width>& b) {
  ptx::pin(result.registers);
  ptx::pin(a.registers);
  ptx::wgmma_begin();
  UNROLL for (int d = 0; d < Depth; d += 16)
    ptx::Wgmma<Width>::add_product(result.registers, a.registers + d / 4, b.descriptor() + d * b.ROW_BYTES);
  ptx::wgmma_commit();
}

// Waits for all products but the newest `Running`. The fragments named are the ones that this sets free.
template <int Running, class... Fragments> INLINE void finish_products(Fragments&... freed) {
  ptx::wgmma_wait<Running>();
  (ptx::pin(freed.registers), ...);
}
