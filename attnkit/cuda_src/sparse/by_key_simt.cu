// d_k and d_v for gathered keys, by key, on the ordinary cores. Read factors.cuh first. Macro: TILE_KEYS.
//
// A thread has one column of each of the tile's keys. The totals are doubles, so that a long sum does not drift.
#include "sparse/factors.cuh"

constexpr int ROWS_PER_SUM = 32;

extern "C" __global__ __launch_bounds__(THREADS) void add_key_gradients(const Params p, const Backward b, double* all) {
  const KeyTile<TILE_KEYS> tile(p);
  const Slice slice(blockIdx.x % SLICES);
  const int column = slice.left + threadIdx.x;
  if (!tile.has_work() || column >= slice.columns(p)) return;
  auto stored = [&](int key) -> double& {
    return sums_of_key(all, p, tile.head, tile.first_key + key)[slice.first_sum() + place_of_column(threadIdx.x)];
  };
  double totals[TILE_KEYS];
  UNROLL for (int key = 0; key < TILE_KEYS; ++key) totals[key] = key < tile.keys ? stored(key) : 0;

  const Sum scale = slice.is_of_k ? p.q_scale : 1;  // q is scaled as it is loaded, just as in the forward pass
  for (int index = 0; index < tile.segment.count; ++index) {
    const ListedIn entry = p.indices.listed_in[tile.segment.start + index];
    const GatheredHead list = find_list(p, entry.list, tile.head);
    const auto rows = slice.rows(p, b, list);
    for (int first = 0; first < list.q_length(p); first += ROWS_PER_SUM) {
      Sum sums[TILE_KEYS] = {};
      _Pragma("unroll 4") for (int row = first; row < min(first + ROWS_PER_SUM, list.q_length(p)); ++row) {
        const Sum value = scale * rows(row, column);
        const Sum* factors = slice.factors<Sum>(p, b, entry.list, row) + entry.position * INDEX_KEYS + tile.offset;
        UNROLL for (int key = 0; key < TILE_KEYS; ++key) sums[key] += factors[min(key, tile.keys - 1)] * value;
      }
      UNROLL for (int key = 0; key < TILE_KEYS; ++key) totals[key] += sums[key];
    }
  }
  UNROLL for (int key = 0; key < TILE_KEYS; ++key)
    if (key < tile.keys) stored(key) = totals[key];
}
