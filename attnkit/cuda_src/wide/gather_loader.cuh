// The loader of loader.cuh with `cp.async`, for rows that lie anywhere. All four warps fill each chunk, and do not wait
// for it to land. They go through the pipelines in turn, so chunks must be loaded in the order of their use.
#pragma once

constexpr int LOADING_WARPS = 4;

// A thread's part of a block: the same vector of each slab, in four rows.
template <class Matrix> struct ThreadRows {
  static constexpr int ACROSS = SLAB_COLUMNS / VECTOR, DOWN = ptx::WARPGROUP / ACROSS, COUNT = BLOCK / DOWN;
  Row<Stored> rows[COUNT];
  int columns, sure_columns;

  INLINE ThreadRows(const HeadSource<Matrix>& source, int first_row)
      : columns(source.columns), sure_columns(source.sure_columns) {
    UNROLL for (int i = 0; i < COUNT; ++i) {
      rows[i] = row_of(source.matrix, first_row + i * DOWN + threadIdx.x / ACROSS, source.range.length);
      rows[i].data += my_column() * (COPY_BYTES > 2 ? 1 : rows[i].column_stride);
    }
  }

  static INLINE int my_column() { return threadIdx.x % ACROSS * VECTOR; }

  template <class Pipeline> INLINE void load_chunk(Pipeline& pipeline, int left) const {
    pipeline.write([&](auto& chunk, ptx::Mbarrier& full) {
      UNROLL for (int i = 0; i < COUNT; ++i)
        UNROLL for (int across = 0; across < chunk.SLABS * SLAB_COLUMNS; across += SLAB_COLUMNS) {
          const bool is_sure = left + across + SLAB_COLUMNS <= sure_columns;
          start_copying(&chunk.near(i * DOWN, across, threadIdx.x / ACROSS, my_column()), rows[i], left + across,
                        is_sure ? sure_columns : columns - my_column());
        }
      // These two kinds of rows pass through registers, so they have landed already.
      if (QUANTIZED || COPY_BYTES == 2) ptx::mbarrier_arrive(full);
      else ptx::cp_async_mbarrier_arrive(full);
    });
  }
};

struct Loader {
  Pipeline<KeyChunk, KEY_STAGES> keys;
  Pipeline<ValueChunk, VALUE_STAGES> values[ACCUMULATORS];

  INLINE Loader(SharedTiles& tiles, SharedSignals& signals)
      : keys(tiles.keys, signals.keys),
        values{{tiles.values[0], signals.values[0]}, {tiles.values[1], signals.values[1]}} {}
  INLINE ~Loader() { ptx::cp_async_wait_all(); }

  template <class Source> INLINE void load_keys(const Source& source, int first_row, int left, int end) {
    const ThreadRows rows(source, first_row);
    UNROLL for (; left < end; left += CHUNK) rows.load_chunk(keys, left);
  }

  template <class Source> INLINE void load_values(const Source& source, int first_row) {
    const ThreadRows rows(source, first_row);
    UNROLL for (int chunk = 0; chunk < VALUE_CHUNKS; ++chunk)
      rows.load_chunk(values[chunk % ACCUMULATORS], chunk * CHUNK);
  }
};
