// How a block's four warps share one work item of split-KV decoding, and how their results are merged.
// Macros: THREADS, V_DIM (padded).
#pragma once
#include "common/pair_score.cuh"
#include "common/shared_memory.cuh"
#include "decode/split.cuh"

constexpr int WARPS = THREADS / WARP, WARP_ROWS = TILE_ROWS / WARPS;
static_assert(WARPS == 4);

// A warp takes WARP_ROWS of the rows, a warp tile. Most tiles have too few rows to give each warp its own, so the warps
// that share a warp tile each take a slice of every block of keys.
struct WarpSplit : Split {
  int warp_tiles, slices;  // their product is WARPS
  int my_slice;

  INLINE WarpSplit(const Split& split)
      : Split(split),
        warp_tiles(rows <= WARP_ROWS ? 1 : rows <= 2 * WARP_ROWS ? 2 : 4),
        slices(WARPS / warp_tiles),
        my_slice(warp_index() / warp_tiles) {}

  // Row `r` of this warp's tile. Rows past the end repeat the last one.
  INLINE WorkItem my_row(const Params& p, int r) const {
    return row_of_tile(p, min(warp_index() % warp_tiles * WARP_ROWS + r, rows - 1));
  }
};

// The softmax state and unnormalised output of each warp, in shared memory. Warp w's row r is at [w * WARP_ROWS + r].
struct WarpTotals {
  Sum out[TILE_ROWS][V_DIM + 1], row_max[TILE_ROWS], row_sum[TILE_ROWS];  // `out` is padded against bank conflicts

  // The whole block merges each row's slices. It stores the result if this is the only split, or else a partial one.
  INLINE void store(const Params& p, const Plan& plan, const WarpSplit& item) const {
    __syncthreads();
    const int pitch = item.warp_tiles * WARP_ROWS;
    for (int row = warp_index(); row < item.rows; row += WARPS) {
      Sum largest = LOWEST, sum = 0, factors[WARPS];
      UNROLL for (int slice = 0; slice < WARPS; ++slice)
        if (slice < item.slices) largest = fmax(largest, row_max[row + slice * pitch]);
      UNROLL for (int slice = 0; slice < WARPS; ++slice)
        if (slice < item.slices) {
          factors[slice] = exp(row_max[row + slice * pitch] - largest);
          sum += factors[slice] * row_sum[row + slice * pitch];
        }
      auto total = [&](int column) {
        Sum total = 0;
        UNROLL for (int slice = 0; slice < WARPS; ++slice)
          if (slice < item.slices) total += factors[slice] * out[row + slice * pitch][column];
        return total;
      };
      if (item.is_only_split) {
        const WorkItem row_item = item.row_of_tile(p, row);
        write_row(p, row_item, row_item.q_begin, largest, sum, total, WARP);
      } else {
        Sum* partial = plan.partial(p, item.index, row);
        UNROLL for (int column = 0; column < V_DIM; column += WARP)
          if (column + lane() < p.v_dim) partial[column + lane()] = total(column + lane());
        if (lane() < 2) partial[p.v_dim + lane()] = lane() ? sum : largest;
      }
    }
    __syncthreads();
  }
};
