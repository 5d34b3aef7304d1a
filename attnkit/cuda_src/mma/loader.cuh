// Loads a tile from global to shared memory with `cp.async`, which needs no registers and does not wait.
// Macros: THREADS, which all take part; COPY_BYTES, the widest aligned access that the rows of q, k and v all allow.
#pragma once
#include "common/shared_tile.cuh"
#include "ptx/cp_async.cuh"

// In each slab, a thread copies the same 16-byte vector of every ROWS_AT_ONCE'th row.
constexpr int VECTOR_SIZE = 16 / sizeof(Element);
constexpr int ROW_THREADS = SLAB_COLUMNS / VECTOR_SIZE, ROWS_AT_ONCE = THREADS / ROW_THREADS;

INLINE u32 my_row() { return threadIdx.x / ROW_THREADS; }
INLINE u32 my_column() { return threadIdx.x % ROW_THREADS * VECTOR_SIZE; }

template <class Tile> INLINE auto& my_vector(Tile& tile, int down, int slab) {
  return tile.near(down / 8 * 8, slab * SLAB_COLUMNS, down % 8 + my_row(), my_column());
}

// Starts to copy source[first_row:row_end, :columns] into the tile, and fills the rest with zeros. Stale data would not
// do even for masked keys: a weight of 0 times a NaN in v is NaN.
template <int Rows, int Columns, class Source>
INLINE void start_loading(SharedTile<Rows, Columns>& tile, Source source, int first_row, int row_end, int columns) {
  constexpr int COPY = COPY_BYTES / sizeof(Element);
  if constexpr (COPY > 1) source.column_stride = 1;
  const int top = first_row + my_row();

#pragma unroll(COPY == VECTOR_SIZE ? Rows : 1)
  for (int down = 0; down < Rows; down += ROWS_AT_ONCE) {
    if (Rows % ROWS_AT_ONCE && down + my_row() >= Rows) break;
    const Element* row;
    if constexpr (Source::has_row_stride) row = &source(top, my_column()) + down * source.row_stride;
    else row = &source(top + down, my_column());
    const bool row_exists = u32(top + down) < u32(row_end);  // unsigned, so that a negative row fails too
    UNROLL for (int slab = 0; slab < tile.SLABS; ++slab)
      UNROLL for (int i = 0; i < VECTOR_SIZE; i += COPY) {
        const int across = slab * SLAB_COLUMNS + i;
        const Element* from = row + across * source.column_stride;
        Element* to = &my_vector(tile, down, slab) + i;
        // `Columns` is `columns` rounded up, so only the last slab needs the second test.
        const bool exists = row_exists && (slab + 1 < tile.SLABS || across + my_column() < columns);
        ptx::cp_async_zfill<COPY_BYTES>(to, from, exists);
      }
  }
}
