// d_k and d_v for gathered keys, by list, with atomics. Read factors.cuh first. Macro: TILE_ROWS.
//
// A block keeps up to TILE_ROWS rows of a list in its registers, and streams their factors 64 keys at a time.
// Next limit: the atomics, which the L2 cache does. So slices go one after another, and their sums stay in that cache.
#include "common/shared_memory.cuh"
#include "ptx/atomics.cuh"
#include "sparse/product.cuh"

// Loads queue behind the atomics, so they start well ahead.
constexpr int STEP_KEYS = 64, STAGES = 4;

union Shared {
  SharedTile<TILE_ROWS, SLICE_COLUMNS> rows;
  SharedTile<TILE_ROWS, STEP_KEYS> factors[STAGES];
};
NEEDS_SHARED_MEMORY(Shared)

extern "C" __global__ __launch_bounds__(THREADS, 2) void add_key_gradients(const Params p, const Backward b,
                                                                           float* all) {
  Shared& shared = shared_memory<Shared>();
  const u32 tiles = ceil_div(rows_per_list(p), TILE_ROWS), index = blockIdx.x / tiles;
  const u32 number = b.factors.first_list + index % b.factors.lists;
  const GatheredHead list = find_list(p, number);
  const Slice slice(index / b.factors.lists);
  const int top = blockIdx.x % tiles * TILE_ROWS, rows = list.q_length(p) - top, keys = list.kv_length(p);
  if (rows <= 0 || keys == 0) return;

  start_gathering<THREADS, TILE_ROWS>(shared.rows, 0, slice.left, slice.columns(p),
                                      [&](int r) { return row_of(slice.rows(p, b, list), top + r, top + rows); });
  ptx::cp_async_wait_all();
  __syncthreads();
  WarpColumns columns[TILE_ROWS / 16];
  UNROLL for (int j = 0; j < TILE_ROWS / 16; ++j) columns[j].load(shared.rows, 16 * j);
  __syncthreads();  // the factors overwrite the rows

  const Element* factors = slice.factors<Element>(p, b, number, top);
  auto start_loading = [&](int first_key) {
    constexpr int ROW_THREADS = STEP_KEYS / VECTOR;
    const int key = threadIdx.x % ROW_THREADS * VECTOR;
    UNROLL for (int down = 0; down < TILE_ROWS; down += THREADS / ROW_THREADS) {
      const int row = down + threadIdx.x / ROW_THREADS;
      if (row >= TILE_ROWS || first_key >= keys) break;
      ptx::cp_async_zfill_evict_first<16>(&shared.factors[first_key / STEP_KEYS % STAGES](row, key),
                                          factors + i64(row) * b.factors.pitch + first_key + key,
                                          row < rows && first_key + key < keys);
    }
    ptx::cp_async_commit_group();  // even an empty group, since the wait below counts groups
  };
  UNROLL for (int stage = 0; stage < STAGES - 1; ++stage) start_loading(stage * STEP_KEYS);

  // Each lane finds the rows of two of a step's keys, a step ahead. One that does not exist gets -1.
  auto find_key = [&](int first) { return list.key_exists(first + lane()) ? list.key_row(first + lane()) : -1; };
  int next_rows[2] = {find_key(0), find_key(WARP)};
  NO_UNROLL for (int first = 0; first < keys; first += STEP_KEYS) {
    ptx::cp_async_wait_group<STAGES - 2>();
    __syncthreads();  // this stage is full, and every warp has finished with the one before
    start_loading(first + (STAGES - 1) * STEP_KEYS);
    if (!has_columns(slice)) continue;
    const int key_rows[2] = {next_rows[0], next_rows[1]};
    UNROLL for (int i = 0; i < 2; ++i) next_rows[i] = find_key(first + STEP_KEYS + i * WARP);

    UNROLL for (int left = 0; left < STEP_KEYS; left += 16) {
      KeySums sums;
      UNROLL for (int j = 0; j < TILE_ROWS / 16; ++j)
        sums.add(columns[j], load_b(shared.factors[first / STEP_KEYS % STAGES], 16 * j, left));
      UNROLL for (int c = 0; c < 4; ++c)
        if (const int row = __shfl_sync(ALL_LANES, key_rows[left / WARP], left % WARP + fragment_column(c)); row >= 0)
          ptx::red_add(&my_vector(sums_of_key(all, p, list, row), slice), sums.get(c));
    }
  }
}
