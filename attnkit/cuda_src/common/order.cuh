// The order in which work items start, chosen for L2 locality and for load balance. gpu/order.py fills it in.
#pragma once
#include "common/work.cuh"

// A work item is a tile of queries or, in the backward pass, of keys. A tile of keys belongs to a key head, and its
// `head` is the first query head that reads it.
struct Order {
  int tiles;          // per head
  int section_heads;  // how many heads fit the L2 cache together
  u32 first_item;     // of this launch, if it gathers keys
  int first_tile;     // of each head, if a kernel finds that it can leave some out
  int batch_first;    // whether a section has one head of several sequences, because those read one large bias

  template <Axis Along = QUERIES> INLINE u32 item_count(const Params& p) const { return head_count<Along>(p) * tiles; }

  // The item that starts `index`th. Heads go a section at a time. Within a section the last queries or the first keys
  // go first: under a causal mask they have the most work, and the short items that remain even out the finish.
  // backward/ordered_dq.cuh relies on that order of the keys.
  // A kernel that sums over queries asks for tiles `FromRowZero`, so that its bits do not depend on the padding.
  template <int Size, Axis Along = QUERIES, bool FromRowZero = false>
  INLINE WorkItem item(const Params& p, u32 index) const {
#if GATHERS_KEYS  // lists are about equally long
    return tile_of(p, (first_item + index) / tiles, (first_item + index) % tiles, Size);
#else
    const u32 first_head = index / (section_heads * tiles) * section_heads;
    const u32 heads = min(section_heads, head_count<Along>(p) - first_head);
    const u32 within = index - first_head * tiles;
    u32 head_index = first_head + within % heads, rank = within / heads;
    if (HAS_BIAS && batch_first)
      head_index = head_index % p.batch * (head_count<Along>(p) / p.batch) + head_index / p.batch;
    if (Along == KEYS) return tile_of<KEYS>(p, head_index * p.group, rank, Size);
    if (RAGGED || HAS_INDICES || FromRowZero) return tile_of(p, head_index, first_tile + tiles - 1 - rank, Size);
    // Tiles are aligned to the end, so that the partly empty one is the first and cheapest. It may start before row 0.
    constexpr int STEP = Size % 64 ? Size : 64;
    return WorkItem(p, Head(p, head_index), ceil_div(p.q_len, STEP) * STEP - (rank + 1) * Size, Size);
#endif
  }

 private:
  template <Axis Along> static INLINE u32 head_count(const Params& p) {
    return p.batch * (u32(p.heads) / (Along == KEYS ? p.group : PACKED_HEADS));
  }
};
