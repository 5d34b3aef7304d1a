// Runs before the backward kernels that do not compute their own `RowTerms`. Eight lanes do each query.
#include "backward/preprocess.cuh"
#include "common/reduce.cuh"

constexpr int THREADS = 256, ROW_LANES = 8, ROWS = THREADS / ROW_LANES;

extern "C" __global__ __launch_bounds__(THREADS) void preprocess(const Params p, const Backward b) {
  const u32 tiles = tile_count(p, ROWS);
  const WorkItem item = tile_of(p, blockIdx.x / tiles, blockIdx.x % tiles, ROWS);
  const int query = item.q_begin + threadIdx.x / ROW_LANES, columns = item.has_query(query) ? p.v_dim : 0;

  Sum dot = 0;
#pragma unroll 2
  for (int first = threadIdx.x % ROW_LANES * LANE_COLUMNS; first < columns; first += ROW_LANES * LANE_COLUMNS)
    add_to_delta(dot, p, b, item, query, first, columns);
  dot = sum_across<ROW_LANES>(dot);
  if (columns && threadIdx.x % ROW_LANES == 0)
    finish_row_terms(p, b, item, query, p.lse[item.row_index(p, query)], dot, true);
}
