// One work item of split-KV decoding: a tile of rows against one split of the keys.
#pragma once
#include "common/walk.cuh"
#include "decode/plan.cuh"

struct Split : WorkItem {
  int index, first_row, rows;
  bool is_only_split;

  INLINE Split(const Params& p, const Plan& plan, int index) : index(index) {
    const int owner = plan.sequence_of(p, index);
    const SplitKv split_kv = plan.split_kv_of(p, owner);
    Sequence sequence(p, owner);
    const u32 within = index - split_kv.first_item, tile = within % sequence.tiles(p);
    const u32 tile_of_head = tile % sequence.tiles_per_head(p);
    sequence.move_by(tile / sequence.tiles_per_head(p) * sequence.packed_heads(p));
    sequence.kv_head = HAS_INDICES ? sequence.head / p.group : tile / sequence.tiles_per_head(p);
#if GATHERS_KEYS
    const u32 list_tiles = sequence.tiles_of_queries(p, sequence.q_length(p));
    first_row = tile_of_head % list_tiles * TILE_ROWS;
    WorkItem::operator=({p, {p, sequence, int(tile_of_head / list_tiles) * INDEX_QUERIES}, first_row, TILE_ROWS});
    rows = q_end - first_row;
#else
    first_row = tile_of_head * TILE_ROWS;
    rows = min(TILE_ROWS, sequence.q_length(p) * p.group - first_row);
    const int first_query = first_row / p.group;
    WorkItem::operator=({p, sequence, first_query, ceil_div(first_row + rows, p.group) - first_query});
#endif
    kv_begin = split_kv.first_key + within / sequence.tiles(p) * split_kv.split_keys;
    kv_end = min(kv_end, kv_begin + split_kv.split_keys);
    is_only_split = split_kv.splits == 1;
  }

  // Row `r` of the block's tile, as a work item whose only query is `q_begin`.
  INLINE WorkItem row_of_tile(const Params& p, int r) const {
    const u32 row = first_row + r, group = GATHERS_KEYS ? 1 : p.group;  // a gathering item packs its heads itself
    WorkItem item = *this;
    item.move_by(row % group);
    item.q_begin = row / group;
    item.q_end = item.q_begin + 1;
    return item;
  }
};

template <class Do> INLINE void for_each_split(const Params& p, const Plan& plan, Do attend) {
  auto wait = [&] {
    ptx::griddepcontrol_wait();
    if (plan.merges) ptx::griddepcontrol_launch_dependents();
  };
  // A reused plan was final before this kernel could start, so a block can find its work while the previous one runs.
  // The fence drops any older copy of it in L1.
  const bool is_early = IS_PLANNED && plan.is_reused;
  is_early ? __threadfence() : wait();
  for (int index = blockIdx.x; index < plan.item_count(p); index += gridDim.x) {
    const Split split(p, plan, index);
    if (is_early) wait();
    attend(split);
  }
  if (is_early && blockIdx.x == 0) wait();  // even with no work, since the next kernel waits only for this one
}

using SplitWalk = Walk<BLOCK_KV, KEYS, true>;
