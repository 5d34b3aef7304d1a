// The main loop of gpu.mma for wide heads, for long queries and for decoding. Read slices.cuh first.
// Macros: DIM and V_DIM (padded), BLOCK_KV; V_IN_K, true if the values are the first columns of the keys.
#pragma once
#include "common/shared_memory.cuh"
#include "fragments/warp_tile.cuh"
#include "wide/slices.cuh"

struct Shared {
  SharedTile<BLOCK_KV, DIM> k[2];
#if !V_IN_K
  SharedTile<BLOCK_KV, V_DIM> v[2];
#endif
  PartialDots<BLOCK_KV> dots;
};
NEEDS_SHARED_MEMORY(Shared)

template <class Rows> INLINE void attend(const Params& p, const Rows& rows) {
  Shared& shared = shared_memory<Shared>();
#if V_IN_K
  auto& values = shared.k;
#else
  auto& values = shared.v;
#endif
  const WorkItem& item = rows.item;
  auto start_loading_block = [&](int stage, int first_key) {
    start_loading(shared.k[stage], item.k(p), first_key, item.kv_end, p.dim);
    if (!V_IN_K) start_loading(values[stage], item.v(p), first_key, item.kv_end, p.v_dim);
  };
  auto walk = rows.walk(p);
  start_loading_block(0, walk.peek(item));
  ResidentSlice<DIM> queries;
  queries.load(p.dim, [&](int row) { return rows.query(p, row); });

  const float scale = deferred_scale(p);
  Fragment<V_DIM / SLICES> out = {};
  OnlineSoftmax softmax;
  NO_UNROLL for (int stage = 0;; stage ^= 1) {
    ptx::cp_async_wait_all();
    __syncthreads();  // one stage is full, and every warp has finished with the other
    const Block block = walk.next(p, item);
    if (!block.last) start_loading_block(stage ^ 1, walk.peek(item));
    const auto warp_tile = rows.against(p, block);

    shared.dots.write(queries.partial_dots(shared.k[stage]));
    __syncthreads();
    Fragment<BLOCK_KV> scores = shared.dots.total();
    warp_tile.apply_variant(scores, full_scale(p), p);
    softmax.update(scores, scale).apply(out);
    warp_tile.apply_dropout(scores, p);
    add_rows(out, scores, values[stage]);
    if (block.last) break;
  }

  UNROLL for (int r = 0; r < 2; ++r) {
    const Destination to = rows.finish(p, fragment_row(r), fmaxf(softmax.row_max[r] * scale, LOWEST),
                                       sum_across<QUAD>(softmax.lane_sum[r]), my_slice() == 0 && lane_in_quad() == 0);
    __syncwarp();
    to.store_result<Rows::MAY_BE_PARTIAL>(out, r, my_slice() * (V_DIM / SLICES), p);
  }
}
