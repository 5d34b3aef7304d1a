// d_k and d_v for gathered keys, by key, on the tensor cores. Read factors.cuh first.
// Macros: TILE_KEYS; ROWS_PER_ENTRY, which is at least the rows of a list.
//
// The rows of all the lists in a transposed list are laid end to end, and pass through shared memory 64 at a time.
#include "common/shared_memory.cuh"
#include "sparse/product.cuh"

constexpr int STEP_ROWS = 64;
constexpr int FACTOR_COPY = INDEX_KEYS % VECTOR ? 1 : VECTOR;  // the elements that are sure to be aligned

struct Stage {
  SharedTile<STEP_ROWS, SLICE_COLUMNS> rows;
  SharedTile<STEP_ROWS, TILE_KEYS> factors;
};
struct Shared {
  Stage stages[2];
};
NEEDS_SHARED_MEMORY(Shared)

INLINE void start_loading(Stage& stage, const Params& p, const Backward& b, const KeyTile<TILE_KEYS>& tile,
                          const Slice& slice, u64 first_row) {
  constexpr int ROW_THREADS = THREADS / STEP_ROWS, THREAD_COLUMNS = SLICE_COLUMNS / ROW_THREADS;
  const int r = threadIdx.x / ROW_THREADS, part = threadIdx.x % ROW_THREADS, row = (first_row + r) % ROWS_PER_ENTRY;
  const u64 index = (first_row + r) / ROWS_PER_ENTRY;
  const ListedIn entry = p.indices.listed_in[tile.segment.start + min(index, u64(tile.segment.count - 1))];
  const GatheredHead list = find_list(p, entry.list, tile.head);
  const Row<Element> source = row_of(slice.rows(p, b, list), row, index < tile.segment.count ? list.q_length(p) : 0);
  UNROLL for (int i = 0; i < THREAD_COLUMNS / VECTOR; ++i) {
    const int column = (i * ROW_THREADS + part) * VECTOR;
    start_copying(&stage.rows(r, column), source, slice.left + column, slice.columns(p));
  }

  const Element* factors = slice.factors<Element>(p, b, entry.list, row) + entry.position * INDEX_KEYS + tile.offset;
  UNROLL for (int i = 0; i < TILE_KEYS / ROW_THREADS / FACTOR_COPY; ++i) {
    const int key = (i * ROW_THREADS + part) * FACTOR_COPY;
    ptx::cp_async_zfill<2 * FACTOR_COPY>(&stage.factors(r, key), factors + key, source.exists && key < tile.keys);
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void add_key_gradients(const Params p, const Backward b, float* all) {
  const KeyTile<TILE_KEYS> tile(p);
  if (!tile.has_work()) return;
  auto& stages = shared_memory<Shared>().stages;
  const Slice slice(blockIdx.x % SLICES);
  start_loading(stages[0], p, b, tile, slice, 0);

  // The sums go on from where the last batch of lists left them, so their bits do not depend on where batches end.
  KeySums sums[TILE_KEYS / 16];
  const int keys = has_columns(slice) ? tile.keys : 0;
  auto for_each_vector = [&](auto visit) {
    UNROLL for (int t = 0; t < TILE_KEYS / 16; ++t)
      UNROLL for (int c = 0; c < 4; ++c)
        if (const int key = 16 * t + fragment_column(c); key < keys)
          visit(sums[t], c, my_vector(sums_of_key(all, p, tile.head, tile.first_key + key), slice));
  };
  for_each_vector([](KeySums& some, int c, const float4& stored) { some.set(c, stored); });

  const u64 rows = u64(tile.segment.count) * ROWS_PER_ENTRY;
  NO_UNROLL for (u64 first = 0; first < rows; first += STEP_ROWS) {
    ptx::cp_async_wait_all();
    __syncthreads();  // one stage is full, and every warp has finished with the other
    const int parity = first / STEP_ROWS % 2;
    if (first + STEP_ROWS < rows) start_loading(stages[parity ^ 1], p, b, tile, slice, first + STEP_ROWS);
    UNROLL for (int top = 0; top < STEP_ROWS; top += 16) {
      WarpColumns columns;
      columns.load(stages[parity].rows, top);
      UNROLL for (int t = 0; t < TILE_KEYS / 16; ++t) sums[t].add(columns, load_b(stages[parity].factors, top, 16 * t));
    }
  }
  for_each_vector([](KeySums& some, int c, float4& stored) { stored = some.get(c); });
}
