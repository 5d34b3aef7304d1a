// Between the passes, merges each row's sums over its splits into those of its first; see sums.cuh. If the blocks of
// pass 2 did so themselves, each of a row's splits would read them all.
// Macros: THREADS; ROW_LANES, which share a row; FOLD_SCALE, as in the passes.
#include "fragments/warp_tile.cuh"
#include "stats/sums.cuh"

extern "C" __global__ __launch_bounds__(THREADS) void merge_row_sums(const Params p, const Stats stats, i64 rows) {
  const i64 row = (i64(blockIdx.x) * THREADS + threadIdx.x) / ROW_LANES;
  RowSums* of_splits = stats.partials + row * stats.splits;
  RowSums sums;
  for (int split = threadIdx.x % ROW_LANES; split < stats.splits && row < rows; split += ROW_LANES)
    sums.merge(of_splits[split], deferred_scale(p));
  sums.merge_across<ROW_LANES>(deferred_scale(p));
  if (row < rows && threadIdx.x % ROW_LANES == 0) of_splits[0] = sums;
}
