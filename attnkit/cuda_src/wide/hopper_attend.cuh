// gpu.hopper's forward pass on wide heads, for long queries and for decoding. Read forward/5_hopper_wide.cu first.
// Macros: DIM (padded); HELD, its columns that stay in registers; V_IN_K, true if v is the first columns of k;
// LATE_ACCUMULATORS and PREFETCH_BLOCKS, see below.
#pragma once
#include "common/shared_memory.cuh"
#include "fragments/warp_tile.cuh"
#include "wide/accumulator.cuh"
#include "wide/loader.cuh"
#include "wide/scorer.cuh"

static_assert(BLOCK_KV == BLOCK);
constexpr int SHARED_CHUNKS = V_IN_K ? VALUE_CHUNKS : 0;

struct Shared {
  SharedTile<WARPGROUP_ROWS, DIM - HELD> q;
  SharedTiles tiles;
  SharedSignals signals;
};
NEEDS_SHARED_MEMORY(Shared)

template <class Rows>
INLINE void load_item(Loader& loader, const Params& p, const Rows& rows, const ptx::TensorMap& k_map,
                      const ptx::TensorMap& v_map) {
  const WorkItem& item = rows.item;
  const RowRange range{item.kv_batch(p), item.kv_head, item.kv_start(), item.kv_length(p)};
  const HeadSource k{k_map, range, item.k(p), p.dim, DIM - SLAB_COLUMNS}, v{v_map, range, item.v(p), p.v_dim, 0};
  auto walk = rows.walk(p);
  for (Block block{}; !block.last;) {
    block = walk.next(p, item);
    if (V_IN_K) loader.load_values(k, block.first);
    loader.load_keys(k, block.first, SHARED_CHUNKS * CHUNK, DIM);
    if (!V_IN_K) loader.load_values(v, block.first);
#if PREFETCH_BLOCKS
    // A decoder's keys come from main memory, whose latency is more than the pipelines can cover.
    if (const int ahead = block.first + PREFETCH_BLOCKS * BLOCK; warp_index() == 0)
      if (ahead + BLOCK <= item.kv_end && blockIdx.x % CLUSTER == 0) prefetch_block(k.matrix, ahead, p.dim);
#endif
  }
}

template <class Rows> INLINE void score_item(Scorer& scorer, Shared& shared, const Params& p, const Rows& rows) {
  Resident<DIM, HELD> queries{shared.q};
  queries.load(p.dim, [&](int row) { return rows.query(p, row); });

  const float scale = deferred_scale(p);
  OnlineSoftmax softmax;
  auto walk = rows.walk(p);
  Block block{};
  NO_UNROLL for (bool first = true; !block.last; first = false) {
    block = walk.next(p, rows.item);
    const auto warp_tile = rows.against(p, block);
    Fragment<BLOCK> scores;
    scorer.start_dots<SHARED_CHUNKS>(scores, queries);
    // A late accumulator gets the previous block's weights only now. So its products do not hold up these scores, and
    // they keep the tensor cores busy during the softmax.
    if (!first) scorer.send(ACCUMULATORS - LATE_ACCUMULATORS, ACCUMULATORS);
    scorer.finish_dots(scores, SHARED_CHUNKS * CHUNK < DIM);

    warp_tile.apply_variant(scores, full_scale(p), p);
    const Correction correction = softmax.update(scores, scale);
    warp_tile.apply_dropout(scores, p);
    scorer.write_weights(scores, correction, block.last);
    scorer.send(0, ACCUMULATORS - LATE_ACCUMULATORS);
  }
  scorer.send(ACCUMULATORS - LATE_ACCUMULATORS, ACCUMULATORS);

  scorer.send_destinations([&](int r) {
    return rows.finish(p, fragment_row(r), fmaxf(softmax.row_max[r] * scale, LOWEST),
                       sum_across<QUAD>(softmax.lane_sum[r]), lane_in_quad() == 0);
  });
}

// `for_each_item(visit)` must call `visit` with the warp's `Rows` of each of the block's work items.
template <class Rows, class ForEach>
INLINE void attend(const Params& p, const ptx::TensorMap& k_map, const ptx::TensorMap& v_map, ForEach for_each_item) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) shared.signals.init(), ptx::fence_proxy_async();
  if constexpr (CLUSTER > 1) ptx::barrier_cluster_sync();
  else __syncthreads();

  auto load = [&] {
    Loader loader(shared.tiles, shared.signals);
    if (warp_index() < LOADING_WARPS)
      for_each_item([&](const Rows& rows) { load_item(loader, p, rows, k_map, v_map); });
  };
  auto score = [&] {
    Scorer scorer(shared.tiles, shared.signals);
    for_each_item([&](const Rows& rows) { score_item(scorer, shared, p, rows); });
  };
  auto accumulate = [&](int number) {
    Accumulator accumulator(shared.tiles, shared.signals, number);
    for_each_item([&](const Rows&) {
      accumulator.run([&](const Destination& to, Fragment<CHUNK>& sums, int r, int left) {
        to.store_result<Rows::MAY_BE_PARTIAL>(sums, r, left, p);
      });
    });
  };
  run_roles(load, score, accumulate);
  if constexpr (CLUSTER > 1) ptx::barrier_cluster_sync();  // the other block may still be signalling this one
}
