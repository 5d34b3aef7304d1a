// The producer's ways to load a tile: with TMA where the array allows it, and with `cp.async` where it does not. All of
// them write zeros for whatever lies outside the sequence, since a weight of 0 times a stale NaN in v would be NaN.
#pragma once
#include "common/params.cuh"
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
using PagedSource = SourceOf<PagedTensor<const Element>>;
using KeySource = SourceOf<KeyTensor>;

// The rows of such an array that belong to one head of one sequence.
struct RowRange {
  int batch, head, start, length;
};

// For a consumer: waits for a pipeline's next tile, which `Loader` fills, until wgmma can see it.
template <class Loader, class Pipeline> INLINE auto& wait_for(Pipeline& pipeline) {
  auto& tile = pipeline.wait();
  if (Loader::NEEDS_FENCE) ptx::fence_proxy_async();
  return tile;
}

// The rows of one TMA copy from pages. A box may not cross a page, so it has the most that divide a page and a tile.
INLINE int box_rows_in_pages(const PageTable& table, int tile_rows) {
  const int either = table.page_size | tile_rows;
  return either & -either;
}

// An aligned group of `Threads` threads starts to copy a tile, `Bytes` at a time.
template <int Threads, int Bytes, int Rows, int Columns, class Source>
INLINE void start_copying_tile(SharedTile<Rows, Columns>& tile, const Source& source, RowRange range, int first_row) {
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
      to += ROWS_AT_ONCE * SLAB_COLUMNS;
    }
  }
}

// The same, but it returns once wgmma can see their writes.
template <int Threads, int Bytes, class Tile, class Source>
INLINE void copy_tile(Tile& tile, const Source& source, RowRange range, int first_row) {
  start_copying_tile<Threads, Bytes>(tile, source, range, first_row);
  ptx::cp_async_wait_all();
  ptx::fence_proxy_async();
  __syncwarp();
}

// One warp copies the tile. This is for strides and alignments that TMA refuses, and for a sequence's last tile.
template <int Bytes> struct WarpLoader {
  template <class Tile, class Source>
  static INLINE void load(Tile& tile, ptx::Mbarrier& full, const Source& source, RowRange range, int first_row) {
    copy_tile<WARP, Bytes>(tile, source, range, first_row);
    if (ptx::elect_sync()) ptx::mbarrier_arrive(full);
  }
};

// One thread starts the copy, and TMA does the addressing, the swizzle and the zero fill.
struct TmaLoader {
  static constexpr int WARPS = 1, SIGNALLING_THREADS = 1, REGISTERS = RAGGED ? 56 : 40;
  static constexpr bool NEEDS_FENCE = false;

  template <int Rows, int Columns>
  static INLINE void load(SharedTile<Rows, Columns>& tile, ptx::Mbarrier& full, const Source& source, RowRange range,
                          int first_row) {
    // TMA zero-fills outside the array, but not past a sequence's end. A tile that is all zeros is read from outside.
    const bool is_empty = RAGGED && first_row >= range.length;
    if (RAGGED && !is_empty && first_row + Rows > range.length) {
      WarpLoader<16>::load(tile, full, source, range, first_row);
    } else if (ptx::elect_sync()) {
      ptx::mbarrier_arrive_expect_tx(full, sizeof(tile));
      const int row = is_empty ? -Rows : range.start + first_row;
      UNROLL for (int slab = 0; slab < tile.SLABS; ++slab)
        ptx::tma_load(tile.slabs[slab], source.map, slab * SLAB_COLUMNS, row, range.head, range.batch, full);
    }
  }
};

// The pages of a source, with their size as a constant. A division by that takes far fewer instructions.
template <int PageSize> INLINE auto pages_of(const PagedSource& source, RowRange range) {
  auto matrix = source.tensor.of(range.batch, range.head);
  matrix.table.page_size = PageSize;
  return matrix;
}

// TMA for keys and values in pages, with `BoxRows` rows in a copy. Small pages take many boxes, and one warp could not
// start them all in time, so three do. The fourth is left to fetch work items.
template <int PageSize, int BoxRows> struct PagedTmaLoader {
  static constexpr int WARPS = 3, SIGNALLING_THREADS = WARPS, REGISTERS = 56;
  static constexpr bool NEEDS_FENCE = false;

  template <class Tile>
  static INLINE void load(Tile& tile, ptx::Mbarrier& full, const Source& queries, RowRange range, int first_row) {
    if (warp_index() == 0) TmaLoader::load(tile, full, queries, range, first_row);
    else if (ptx::elect_sync()) ptx::mbarrier_arrive(full);
  }

  template <int Rows, int Columns>
  static INLINE void load(SharedTile<Rows, Columns>& tile, ptx::Mbarrier& full, const PagedSource& source,
                          RowRange range, int first_row) {
    const int warp = warp_index();
    if (first_row + Rows > range.length) {
      if (warp < 2) copy_tile<2 * WARP, 16>(tile, source, range, first_row);
      if (ptx::elect_sync()) ptx::mbarrier_arrive(full);
      return;
    }
    constexpr int ROUNDS = ceil_div(Rows / BoxRows, WARPS);
    const PageTable table = pages_of<PageSize>(source, range).table;
    auto top_of = [&](int round) { return (round * WARPS + warp) * BoxRows; };
    PageTable::Place places[ROUNDS];  // all the lookups come first, so that they overlap
    UNROLL for (int i = 0; i < ROUNDS; ++i) places[i] = table.find(range.batch, first_row + top_of(i));
    if (!ptx::elect_sync()) return;
    int bytes = 0;
    UNROLL for (int i = 0; i < ROUNDS && top_of(i) < Rows; ++i, bytes += BoxRows * tile.SLABS * tile.ROW_BYTES)
      UNROLL for (int slab = 0; slab < tile.SLABS; ++slab)
        ptx::tma_load(tile.slabs[slab][top_of(i)], source.map, slab * SLAB_COLUMNS, places[i].row, range.head,
                      places[i].page, full);
    ptx::mbarrier_arrive_expect_tx(full, bytes);
  }
};

// Several warps copy the tile with `cp.async`, and do not wait for it to land. So a consumer must make the proxy fence
// that lets wgmma see it. The forward kernel uses this for arrays and pages that TMA refuses. Two warps keep up with
// 16-byte copies, which leaves one to fetch work items.
template <int Bytes, int PageSize> struct GatherLoader {
  static constexpr int WARPS = Bytes == 16 ? 2 : 4, SIGNALLING_THREADS = WARPS * WARP, REGISTERS = 56;
  static constexpr bool NEEDS_FENCE = true;

  template <int Rows, int Columns, class Source>
  static INLINE void load(SharedTile<Rows, Columns>& tile, ptx::Mbarrier& full, const Source& source, RowRange range,
                          int first_row) {
    constexpr bool is_paged = decltype(source.tensor.of(0, 0, 0))::is_paged;
    if constexpr (is_paged && Bytes == 16) {
      if (first_row + Rows <= range.length) start_copying_pages(tile, source, range, first_row);
      else start_copying_tile<SIGNALLING_THREADS, Bytes>(tile, source, range, first_row);
    } else {
      start_copying_tile<SIGNALLING_THREADS, Bytes>(tile, source, range, first_row);
    }
    if (Bytes == 2) ptx::mbarrier_arrive(full);  // these pass through registers, so they have landed already
    else ptx::cp_async_mbarrier_arrive(full);
  }

 private:
  // For a tile whose rows all exist. To find a row in pages takes a division and a load. So each lane finds just one,
  // and passes it on by shuffle.
  template <int Rows, int Columns>
  static INLINE void start_copying_pages(SharedTile<Rows, Columns>& tile, const PagedSource& source, RowRange range,
                                         int first_row) {
    constexpr int ACROSS = 8, WARP_ROWS = WARP / ACROSS, ROWS_AT_ONCE = WARPS * WARP_ROWS;
    const auto matrix = pages_of<PageSize>(source, range);
    const u32 my_row = threadIdx.x / ACROSS, my_column = threadIdx.x % ACROSS * 8;
    UNROLL for (int top = 0; top < Rows; top += SIGNALLING_THREADS) {
      const int found_row = top + lane() / WARP_ROWS * ROWS_AT_ONCE + warp_index() * WARP_ROWS + lane() % WARP_ROWS;
      const u64 found = u64(&matrix(first_row + found_row, 0));
      UNROLL for (int down = top; down < Rows && down < top + SIGNALLING_THREADS; down += ROWS_AT_ONCE) {
        const int finder = (down - top) / ROWS_AT_ONCE * WARP_ROWS + lane() / ACROSS;
        const Element* row = reinterpret_cast<const Element*>(__shfl_sync(ALL_LANES, found, finder)) + my_column;
        UNROLL for (int left = 0; left < Columns; left += SLAB_COLUMNS)
          ptx::cp_async_zfill<16>(&tile.near(down, left, my_row, my_column), row + left,
                                  left + SLAB_COLUMNS < Columns || left + my_column < source.columns);
      }
    }
  }
};
