// Loads a block of keys or values into a shared tile.
// Macros: THREADS; COPY_BYTES, the widest aligned access that their rows allow.
//
// Finding a row in its page takes a division and a load, which is too much to repeat for every vector of the row. So
// each lane finds the address of one of its warp's keys, and passes it to the other lanes by shuffle.
#pragma once
#include "common/shared_tile.cuh"
#include "common/work.cuh"
#include "ptx/cp_async.cuh"

struct KeyLoader {
  // A warp copies one slab of DOWN rows at a time, and the warps take turns down the tile.
  static constexpr int WARPS = THREADS / WARP, WARP_KEYS = BLOCK_KV / WARPS, ACROSS = 8, DOWN = WARP / ACROSS;
  static_assert(WARP_KEYS <= WARP);
  int key, end;  // the key that this lane finds, and the end of the item's keys
  int key_row;   // where that key lies in the sequence
  PageTable::Place place;
  int next_key = -1;
  u32 next_entry;

  // The row of the tile that holds this warp's `i`th key.
  static INLINE u32 row_of(u32 i) { return (i / DOWN * WARPS + threadIdx.x / WARP) * DOWN + i % DOWN; }
  static INLINE u32 my_row() { return row_of(lane() % WARP_KEYS); }

  template <class Source> INLINE void move_to(const Source& source, const WorkItem& item, int first_key) {
    key = first_key + my_row(), end = item.kv_end, key_row = item.key_row(key);
    if constexpr (Source::is_paged) {
      place = source.table.place(key_row == next_key ? next_entry : source.table.entry(source.sequence, key_row),
                                 key_row);
      // Prefetch the page table's entry for the following block, which most often comes next.
      next_entry = source.table.entry(source.sequence, next_key = key_row + BLOCK_KV);
    }
  }

  // Starts to copy `columns` 16-bit words of each row. The rest of the tile is filled with zeros.
  template <int Columns, class Source>
  INLINE void start_loading(SharedTile<BLOCK_KV, Columns>& tile, const Source& source, int columns) const {
    constexpr int COPY = COPY_BYTES / 2;
    const i64 column_stride = COPY > 1 ? 1 : source.column_stride;
    u64 found;
    if constexpr (Source::is_paged) found = u64(source.row(place));
    else found = u64(&source(key_row, 0));
    const int rows = end - (key - int(my_row()));

#pragma unroll(COPY == 8 ? WARP_KEYS : 1)
    for (int down = 0; down < WARP_KEYS; down += DOWN) {
      const int source_lane = down + lane() / ACROSS, row = row_of(source_lane);
      const Element* from = reinterpret_cast<const Element*>(__shfl_sync(ALL_LANES, found, source_lane));
      UNROLL for (int left = 0; left < Columns; left += SLAB_COLUMNS)
        UNROLL for (int i = 0; i < 8; i += COPY) {
          const int column = left + lane() % ACROSS * 8;
          ptx::cp_async_zfill_evict_first<COPY_BYTES>(&tile(row, column) + i, from + (column + i) * column_stride,
                                                      row < rows && column + i < columns);
        }
    }
  }
};
