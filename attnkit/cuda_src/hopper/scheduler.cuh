// Persistent scheduling: one block per multiprocessor, each drawing numbered work items until none is left.
#pragma once
#include "common/work.cuh"
#include "hopper/tiles.cuh"

struct Schedule {
  u32* counter;  // 0 before the kernel, and again after it
  int q_tiles;   // per head
  int section_heads;

  INLINE u32 item_count(const Params& p) const { return p.batch * p.heads * q_tiles; }

  // A block starts on item blockIdx.x, and draws once after each item. So there are as many draws as items,
  // and the last of them wraps the counter round to 0.
  INLINE u32 draw(const Params& p) const { return gridDim.x + atomicInc(counter, item_count(p) - 1); }

  // Heads go in sections whose keys fit the L2 cache together. Within a section the last queries, which see
  // the most keys, go first, so that the short items are left to even out the finish.
  INLINE WorkItem item(const Params& p, u32 number, int block_q) const {
    const u32 first_head = number / (section_heads * q_tiles) * section_heads;
    const u32 heads = min(section_heads, p.batch * p.heads - first_head);
    const u32 within = number - first_head * q_tiles;
    // Tiles are counted from the end, so that the partly empty one is the cheapest. It may start before row 0.
    const int end = ceil_div(p.q_len, WARPGROUP_ROWS) * WARPGROUP_ROWS;
    return WorkItem(p, first_head + within % heads, end - (within / heads + 1) * block_q, block_q);
  }
};
