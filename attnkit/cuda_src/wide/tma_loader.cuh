// The loader of loader.cuh with TMA. Each pipeline has a warp of its own, so none waits when another's is full.
#pragma once
#include "ptx/prefetch.cuh"

constexpr int KEY_WARP = ACCUMULATORS, LOADING_WARPS = KEY_WARP + 1;  // the warps before KEY_WARP load values

// The rows of one TMA copy. It may not cross a page.
template <class Matrix> INLINE int box_rows(const Matrix& matrix) {
  if constexpr (Matrix::is_paged) return box_rows_in_pages(matrix.table, BLOCK);
  else return BLOCK;
}

// One warp prefetches a block of rows into the L2 cache, if they follow each other with no gap.
template <class Matrix> INLINE void prefetch_block(const Matrix& matrix, int first_row, int columns) {
  if (const int rows = box_rows(matrix); matrix.row_stride == columns && lane() * rows < BLOCK)
    ptx::cp_async_bulk_prefetch(&matrix(first_row + lane() * rows, 0), rows * columns * sizeof(Element));
  __syncwarp();
}

// One warp loads a block of rows into a pipeline: the chunks from column `left`, `left + step` and so on, up to `end`.
template <class Pipeline, class Matrix>
INLINE void load_chunks(Pipeline& pipeline, const HeadSource<Matrix>& source, int first_row, int left, int step,
                        int end) {
  const RowRange& range = source.range;
  // TMA zero-fills past the array's end, but not past a sequence's.
  if (RAGGED && first_row + BLOCK > range.length) {
    NO_UNROLL for (; left < end; left += step)
      pipeline.write([&](auto& chunk, ptx::Mbarrier& full) {
        auto find = [&](int r) { return row_of(source.matrix, first_row + r, range.length); };
        start_gathering<WARP, BLOCK>(chunk, 0, left, source.columns, find);
        ptx::cp_async_wait_all();
        ptx::fence_proxy_async();
        __syncwarp();
        if (ptx::elect_sync()) ptx::mbarrier_arrive(full);
      });
    return;
  }

  const int down = lane() * box_rows(source.matrix);  // each lane loads a box
  int row = range.start + first_row, batch = range.batch;
  if constexpr (Matrix::is_paged) {
    const auto where = source.matrix.table.find(range.batch, first_row + down);
    row = where.row, batch = where.page;
  }
  NO_UNROLL for (; left < end; left += step)
    pipeline.write([&](auto& chunk, ptx::Mbarrier& full) {
      if (lane() == 0) ptx::mbarrier_arrive_expect_tx(full, sizeof(chunk));
      __syncwarp();
      // In a cluster, each block loads its share of the slabs for both.
      if (down < BLOCK)
        for (int slab = blockIdx.x % CLUSTER; slab < chunk.SLABS; slab += CLUSTER)
          ptx::tma_load_multicast<CLUSTER>(chunk.slabs[slab][down], source.map, left + slab * SLAB_COLUMNS, row,
                                           range.head, batch, full);
      __syncwarp();
    });
}

struct Loader {
  Pipeline<KeyChunk, KEY_STAGES> keys;
  Pipeline<ValueChunk, VALUE_STAGES> values;

  INLINE Loader(SharedTiles& tiles, SharedSignals& signals)
      : keys(tiles.keys, signals.keys),
        values(tiles.values[warp_index() % ACCUMULATORS], signals.values[warp_index() % ACCUMULATORS]) {}

  // The columns from `left` up to `end`, for the scorer.
  template <class Source> INLINE void load_keys(const Source& source, int first_row, int left, int end) {
    if (warp_index() == KEY_WARP) load_chunks(keys, source, first_row, left, CHUNK, end);
  }

  template <class Source> INLINE void load_values(const Source& source, int first_row) {
    if (warp_index() < KEY_WARP)
      load_chunks(values, source, first_row, warp_index() * CHUNK, ACCUMULATORS * CHUNK, VALUE_CHUNKS * CHUNK);
  }
};
