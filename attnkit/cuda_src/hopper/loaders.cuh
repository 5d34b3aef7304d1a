// The producer's ways to load a tile: with TMA where the array allows it, and with `cp.async` where it does not. All of
// them write zeros for whatever lies outside the sequence, since a weight of 0 times a stale NaN in v would be NaN.
#pragma once
#include "common/shared_tile.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/sync.cuh"
#include "ptx/tma.cuh"

// An input array, with its tensor map for TMA.
template <class Array> struct SourceOf {
  const ptx::TensorMap& map;
  const Array& tensor;
  int columns;
};
using Source = SourceOf<Tensor<const Element>>;
using KeySource = SourceOf<KeyTensor>;

// The rows of such an array that belong to one head of one sequence.
struct RowRange {
  int batch, head, start, length;
};

// The rows of one TMA copy from pages. A box may not cross a page, so it has the most that divide a page and a tile.
INLINE int box_rows_in_pages(const PageTable& table, int tile_rows) {
  const int either = table.page_size | tile_rows;
  return either & -either;
}

// An aligned group of `Threads` threads copies a tile, `Bytes` at a time. It returns once wgmma can see their writes.
template <int Threads, int Bytes, int Rows, int Columns, class Source>
INLINE void gather(SharedTile<Rows, Columns>& tile, const Source& source, RowRange range, int first_row) {
  // The threads cover a multiple of 8 rows, so that each keeps its place in the swizzle as it goes down.
  constexpr int VECTOR_SIZE = Bytes / sizeof(Element);
  constexpr int ACROSS = Threads == WARP ? 4 : 8, ROWS_AT_ONCE = Threads / ACROSS;
  const auto matrix = source.tensor.of(range.batch, range.head, range.start);
  NO_UNROLL for (u32 column = threadIdx.x % ACROSS * VECTOR_SIZE; column < Columns; column += ACROSS * VECTOR_SIZE) {
    const u32 top = threadIdx.x % Threads / ACROSS, rows = column < source.columns ? range.length : 0;
    const Element* from = &matrix(first_row + top, column);
    Element* to = &tile(top, column);
    // Two-byte copies are ordinary loads, which overlap only if unrolled. `cp.async` overlaps anyway.
#pragma unroll(Bytes == 2 ? 8 : 1)
    for (int down = 0; down < Rows; down += ROWS_AT_ONCE) {
      const bool inside = first_row + top + down < rows;  // unsigned, so a negative row is outside too
      if constexpr (matrix.is_paged) from = &matrix(first_row + top + down, column);
      ptx::cp_async_zfill<Bytes>(to, from, inside);
      from += ROWS_AT_ONCE * matrix.row_stride;
      to += ROWS_AT_ONCE * PANEL_COLUMNS;
    }
  }
  ptx::cp_async_wait_all();
  ptx::fence_proxy_async();
}

// One warp copies the tile. This is for strides and alignments that TMA refuses, and for a sequence's last tile.
template <int Bytes> struct WarpLoader {
  template <class Tile, class Source>
  static INLINE void load(Tile& tile, ptx::Mbarrier& full, const Source& source, RowRange range, int first_row) {
    gather<WARP, Bytes>(tile, source, range, first_row);
    __syncwarp();
    if (ptx::elect_sync()) ptx::mbarrier_arrive(full);
  }
};

// One thread starts the copy, and TMA does the addressing, the swizzle and the zero fill.
struct TmaLoader {
  static constexpr int WARPS = 1, SIGNALLING_THREADS = 1, REGISTERS = RAGGED ? 56 : 40;

  template <int Rows, int Columns>
  static INLINE void load(SharedTile<Rows, Columns>& tile, ptx::Mbarrier& full, const Source& source, RowRange range,
                          int first_row) {
    if (RAGGED && first_row + Rows > range.length) {  // TMA zero-fills past the array's end, but not past a sequence's
      WarpLoader<16>::load(tile, full, source, range, first_row);
    } else if (ptx::elect_sync()) {
      ptx::mbarrier_arrive_expect_tx(full, sizeof(tile));
      const int row = range.start + first_row;
      UNROLL for (int panel = 0; panel < tile.PANELS; ++panel)
        ptx::tma_load(tile.panels[panel], source.map, panel * PANEL_COLUMNS, row, range.head, range.batch, full);
    }
  }

  // The same from pages. Each lane loads one box.
  template <int Rows, int Columns>
  static INLINE void load(SharedTile<Rows, Columns>& tile, ptx::Mbarrier& full,
                          const SourceOf<PagedTensor<const Element>>& source, RowRange range, int first_row) {
    if (first_row + Rows > range.length) return WarpLoader<16>::load(tile, full, source, range, first_row);
    if (ptx::elect_sync()) ptx::mbarrier_arrive_expect_tx(full, sizeof(tile));
    __syncwarp();
    if (const int down = lane() * box_rows_in_pages(source.tensor.table, Rows); down < Rows) {
      const auto where = source.tensor.table.find(range.batch, first_row + down);
      UNROLL for (int panel = 0; panel < tile.PANELS; ++panel)
        ptx::tma_load(tile.panels[panel][down], source.map, panel * PANEL_COLUMNS, where.row, range.head, where.page,
                      full);
    }
    __syncwarp();
  }
};

// The whole producer warpgroup copies the tile. The forward kernel uses this for arrays that TMA refuses.
template <int Bytes> struct GatherLoader {
  static constexpr int WARPS = 4, SIGNALLING_THREADS = WARPS * WARP, REGISTERS = 56;

  template <class Tile, class Source>
  static INLINE void load(Tile& tile, ptx::Mbarrier& full, const Source& source, RowRange range, int first_row) {
    gather<SIGNALLING_THREADS, Bytes>(tile, source, range, first_row);
    ptx::mbarrier_arrive(full);
  }
};
