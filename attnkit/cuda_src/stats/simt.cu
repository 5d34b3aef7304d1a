// The statistics on the ordinary cores, for every dtype and GPU. Read sums.cuh and forward/3_flash.cu first.
// Macros: BLOCK_Q, BLOCK_KV.
#include "common/pair_score.cuh"
#include "common/shared_memory.cuh"
#include "common/walk.cuh"
#include "flash/thread_tile.cuh"
#include "stats/sums.cuh"

constexpr int ROWS = BLOCK_Q / SIDE, COLUMNS = BLOCK_KV / SIDE;

struct Shared {
  Tile<BLOCK_Q, DOT_SLICE> q;
  Tile<BLOCK_KV, DOT_SLICE> k;
};
NEEDS_SHARED_MEMORY(Shared)

extern "C" __global__ __launch_bounds__(SIDE* SIDE) void summarise(const Params p, const Stats stats) {
  Shared& shared = shared_memory<Shared>();
  const u32 q_tiles = tile_count(p, BLOCK_Q), index = blockIdx.x / stats.splits, split = blockIdx.x % stats.splits;
  WorkItem item = tile_of(p, index / q_tiles, q_tiles - 1 - index % q_tiles, BLOCK_Q);
  stats.narrow(item, split, BLOCK_KV);
  auto query = [&](int r) { return item.q_begin + thread_row<ROWS>(r); };

  RowSums sums[ROWS];
  RowWeights rows[ROWS];
  if constexpr (FINDS_KEY_MASS)
    UNROLL for (int r = 0; r < ROWS; ++r) rows[r] = stats.finish_row<SIDE>(p, item, query(r), split, 1);

  Walk<BLOCK_KV> walk(p, item);
  for (Block block{}; !block.last;) {
    block = walk.next(p, item);
    Sum scores[ROWS][COLUMNS] = {};
    for (int d = 0; d < p.dim; d += DOT_SLICE) {
      shared.q.load(item.q(p), item.q_begin, item.q_end, d, p.dim, p.q_scale);
      shared.k.load(item.k(p), block.first, item.kv_end, d, p.dim);
      __syncthreads();
      add_dots(scores, shared.q, shared.k);
      __syncthreads();
    }
    UNROLL for (int r = 0; r < ROWS; ++r)
      UNROLL for (int c = 0; c < COLUMNS; ++c)
        scores[r][c] =
            score_of(scores[r][c], p.score_scale, p, item, query(r), block.first + thread_column(c), block.all_visible);

    if constexpr (FINDS_KEY_MASS) {
      UNROLL for (int c = 0; c < COLUMNS; ++c) {
        Sum mass = 0;
        UNROLL for (int r = 0; r < ROWS; ++r) mass += exp(scores[r][c] - rows[r].max) * rows[r].factor;
        mass += __shfl_xor_sync(ALL_LANES, mass, SIDE);  // the other half of the warp has the same keys
        if (threadIdx.y % 2 == 0) stats.add_mass(p, item, block.first + thread_column(c), mass);
      }
    } else {
      UNROLL for (int r = 0; r < ROWS; ++r) {
        RowSums of_block = {sums[r].max};
        UNROLL for (int c = 0; c < COLUMNS; ++c) of_block.max = fmax(of_block.max, scores[r][c]);
        UNROLL for (int c = 0; c < COLUMNS; ++c) {
          const Sum below = scores[r][c] - of_block.max, weight = exp(below);
          of_block.sum += weight, of_block.moment += weight == 0 ? 0 : weight * below;
        }
        sums[r].move_to(of_block.max, 1);
        sums[r].sum += of_block.sum, sums[r].moment += of_block.moment;
      }
    }
  }
  if constexpr (!FINDS_KEY_MASS)
    UNROLL for (int r = 0; r < ROWS; ++r) stats.store_partial<SIDE>(p, item, query(r), split, sums[r], 1);
}
