// The statistics on the tensor cores. Read sums.cuh and forward/4_mma.cu first.
// Macros: DIM (padded), BLOCK_KV, WARP_TILES, BLOCK_HEADS, RESIDENT_BLOCKS, USES_WGMMA, IS_FLOAT32, and the headers'.
//
// There is no result to accumulate, so a warp has the registers to keep the queries of WARP_TILES tiles of 16 rows.
// Several blocks share a multiprocessor, and one's exponentials overlap another's products.
//
// With few queries, as from a cache, a block's warps take BLOCK_HEADS heads of one group, which read each key once.
#include "common/order.cuh"
#include "common/shared_memory.cuh"
#include "fragments/warp_tile.cuh"
#include "mma/loader.cuh"
#include "stats/sums.cuh"
#if IS_FLOAT32
#include "stats/dots_float32.cuh"
#else
#include "stats/dots_16_bit.cuh"
#endif

constexpr int WARP_ROWS = 16 * WARP_TILES, HEAD_WARPS = THREADS / WARP / BLOCK_HEADS, BLOCK_Q = HEAD_WARPS * WARP_ROWS;
constexpr int COLUMNS = BLOCK_KV / QUAD;  // of a thread

using WarpMasses = float[THREADS / WARP][BLOCK_KV];
struct Shared {
  Keys keys;
  WarpMasses masses[2];
};
NEEDS_SHARED_MEMORY(Shared)

// Pass 1, for one of a thread's two rows. Each lane keeps a maximum of its own, so no lane waits for another.
INLINE void add_to_row(RowSums& sums, Fragment<BLOCK_KV>& scores, int r, float scale) {
  float new_max = sums.max, sum = 0, moment = 0;
  UNROLL for (int c = 0; c < COLUMNS; ++c) new_max = fmaxf(new_max, scores(r, c));
  // A hidden key's exponent is -inf, and 0 times that would be NaN.
  auto exponent = [&](float score) { return fmaxf((score - new_max) * (scale * LOG2_E), LOWEST); };
  UNROLL for (int c = 0; c < COLUMNS; ++c) {
    const float weight = ptx::ex2_approx((scores(r, c) - new_max) * (scale * LOG2_E));
    sum += weight, moment = fmaf(weight, exponent(scores(r, c)), moment);
  }
  const float shift = exponent(sums.max), correction = ptx::ex2_approx(shift), earlier = sums.sum * correction;
  sums = {new_max, earlier + sum, sums.moment * correction + (earlier * shift + moment) * (1 / LOG2_E)};
}

// Pass 2: sums each column over the warp's rows. At each step a lane gives half of its columns to a partner, and takes
// the partner's share of the other half.
INLINE void sum_over_rows(float (&of_keys)[BLOCK_KV], float (&mass)[COLUMNS]) {
  int first_column = 0;
  UNROLL for (int step = 0; step < 3; ++step) {
    const int half = COLUMNS / 2 >> step, partner = WARP / 2 >> step;
    const bool is_upper = lane() & partner;
    first_column += is_upper * half;
    UNROLL for (int c = 0; c < COLUMNS / 2; ++c) {  // with `half` as its bound, this would not unroll
      const float lower = mass[c], upper = mass[c + half];
      if (c >= half) continue;
      mass[c] = (is_upper ? upper : lower) + __shfl_xor_sync(ALL_LANES, is_upper ? lower : upper, partner);
    }
  }
  UNROLL for (int c = 0; c < COLUMNS / 8; ++c) of_keys[fragment_column(first_column + c)] = mass[c];
}

// Adds those sums to their keys. Atomics would take longer than the scores, so a head's warps add theirs up first, and
// neighbouring lanes take neighbouring keys.
INLINE void add_to_keys(const WarpMasses& masses, const Params& p, const Stats& stats, const WorkItem& item,
                        int first_key) {
  for (int key = threadIdx.x % (HEAD_WARPS * WARP); key < BLOCK_KV; key += HEAD_WARPS * WARP) {
    float mass = 0;
    UNROLL for (int warp = 0; warp < HEAD_WARPS; ++warp)
      mass += masses[threadIdx.x / (HEAD_WARPS * WARP) * HEAD_WARPS + warp][key];
    stats.add_mass(p, item, first_key + key, mass);
  }
  __syncwarp();
}

// The block's work item, which stands for all its heads, and this warp's own.
struct Items {
  WorkItem of_block, of_warp;

  INLINE Items(const Params& p, const Stats& stats, const Order& order, u32 index, int split) {
    if constexpr (BLOCK_HEADS == 1) {
      of_block = order.item<BLOCK_Q, QUERIES, true>(p, index);
      stats.narrow(of_block, split, BLOCK_KV);
      of_warp = of_block;
    } else {
      const u32 parts = ceil_div(p.group, BLOCK_HEADS), tile = index / parts % order.tiles;
      const int head = index % parts * BLOCK_HEADS + warp_index() / HEAD_WARPS;  // within the group
      of_block = tile_of(p, index / parts / order.tiles * p.group, tile, BLOCK_Q);
      stats.narrow(of_block, split, BLOCK_KV);
      of_warp = of_block;
      if (head < p.group) of_warp.move_by(head);
      else of_warp.q_end = of_warp.ragged_queries.padded_length = 0;  // it has no rows, not even of padding
    }
  }
};

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS) void summarise(const Params p, const Stats stats,
                                                                                  const Order order) {
  Shared& shared = shared_memory<Shared>();
  const int split = blockIdx.x % stats.splits;
  const Items items(p, stats, order, blockIdx.x / stats.splits, split);
  const WorkItem &whole = items.of_block, &item = items.of_warp;
  const int first_query = item.q_begin + warp_index() % HEAD_WARPS * WARP_ROWS;
  const float scale = deferred_scale(p);
  auto query = [&](int t, int r) { return first_query + 16 * t + fragment_row(r); };

  Walk<BLOCK_KV, KEYS, (BLOCK_HEADS > 1)> walk(p, whole);
  start_loading(shared.keys.target(0), whole.k(p), walk.peek(whole), whole.kv_end, p.dim);
  Queries queries[WARP_TILES];
  RowSums sums[2 * WARP_TILES];  // not [WARP_TILES][2], of which NVRTC gives only the first row its default values
  RowWeights rows[WARP_TILES][2];
  UNROLL for (int t = 0; t < WARP_TILES; ++t) queries[t].load(p, item, first_query + 16 * t);
  if constexpr (FINDS_KEY_MASS)
    UNROLL for (int t = 0; t < WARP_TILES; ++t)
      UNROLL for (int r = 0; r < 2; ++r) rows[t][r] = stats.finish_row<QUAD>(p, item, query(t, r), split, scale);
  __syncwarp();

  Block block{};
  NO_UNROLL for (int stage = 0, done = 0;; stage ^= 1, ++done) {
    ptx::cp_async_wait_all();
#if USES_WGMMA
    ptx::fence_proxy_async();
#endif
    __syncthreads();  // the next keys have now arrived, and every warp has finished with the last
    const Block previous = block;
    if (!previous.last) {
      block = walk.next(p, whole);
      shared.keys.prepare();
    }
    if (!block.last) start_loading(shared.keys.target(stage ^ 1), whole.k(p), walk.peek(whole), whole.kv_end, p.dim);
    if (FINDS_KEY_MASS && done) add_to_keys(shared.masses[stage ^ 1], p, stats, item, previous.first);
    if (previous.last) break;

    float mass[COLUMNS] = {};
    UNROLL for (int t = 0; t < WARP_TILES; ++t) {
      const int top = first_query + 16 * t;
      const WarpTile<BLOCK_KV> warp_tile(p, item, top, block);
      Fragment<BLOCK_KV> scores;
      multiply(scores, queries[t], shared.keys, stage);
      warp_tile.apply_variant(scores, dot_scale(p), p);
      if (FINDS_KEY_MASS && top + 16 > item.q_end)  // a row that is not there may have any score, even NaN
        scores.each([&](float& s, int r, int) { s = item.has_query(query(t, r)) ? s : minus_infinity(); });
      UNROLL for (int r = 0; r < 2; ++r) {
        if (BLOCK_HEADS > 1 && top + 8 * r >= item.q_end) continue;  // a few queries leave half of a tile empty
        if constexpr (FINDS_KEY_MASS)
          UNROLL for (int c = 0; c < COLUMNS; ++c) {
            const float weight = ptx::ex2_approx((scores(r, c) - rows[t][r].max) * (scale * LOG2_E));
            mass[c] = fmaf(weight, rows[t][r].factor, mass[c]);
          }
        else add_to_row(sums[2 * t + r], scores, r, scale);
      }
    }
    if constexpr (FINDS_KEY_MASS) sum_over_rows(shared.masses[stage][warp_index()], mass);
  }
  if constexpr (!FINDS_KEY_MASS)
    UNROLL for (int i = 0; i < 2 * WARP_TILES; ++i)
      stats.store_partial<QUAD>(p, item, query(i / 2, i % 2), split, sums[i], scale);
}
