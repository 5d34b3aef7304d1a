// Block sparsity: `Walk` is an iterator over the blocks that a work item must visit. An item that sees no key still
// gets one block, which is then masked. All the lanes of a warp must iterate together.
#pragma once
#include "common/block.cuh"
#include "common/mask_tiles.cuh"

// Whether a walk may leave out blocks, so that the next one cannot be worked out from the last.
constexpr bool SKIPS_BLOCKS = Variant::hides_keys || HAS_INDICES;

#if HAS_INDICES
#include "common/list_walk.cuh"
#else
// It skips the blocks that the variant masks completely. With `WholeGroup`, the item stands for all the query heads
// that share its key head.
template <int Size, Axis Along = KEYS, bool WholeGroup = false> struct Walk {
  int from;                       // the start of the latest block, or of the 32 blocks that the bit masks cover
  u32 seen = 0, all_visible = 0;  // a bit for each block: is it still to be visited, and does it need no mask?

  INLINE Walk(const Params& p, const WorkItem& item)
      : from(item.begin(Along) - (Variant::hides_keys ? WARP : 1) * Size) {
    if constexpr (Variant::hides_keys) look_ahead(p, item);
  }

  // The start of the block that `next` will give.
  INLINE int peek(const WorkItem& item) const {
    return !Variant::hides_keys ? from + Size : seen ? from + (__ffs(seen) - 1) * Size : item.begin(Along);
  }

  INLINE Block next(const Params& p, const WorkItem& item) {
    const int first = peek(item);
    if constexpr (!Variant::hides_keys) return {from = first, true, first + Size >= item.end(Along)};
    const bool is_all_visible = all_visible & seen & -seen;
    seen &= seen - 1;
    look_ahead(p, item);
    return {first, is_all_visible, !seen};
  }

 private:
  // Moves on until some block is visible. It tests 32 blocks at a time, one in each lane.
  INLINE void look_ahead(const Params& p, const WorkItem& item) {
    while (!seen && from + WARP * Size < item.end(Along)) {
      from += WARP * Size;
      const int start = from + (threadIdx.y * blockDim.x + threadIdx.x) % WARP * Size, limit = item.end(Along) - 1;
      const int first = min(start, limit), last = min(start + Size - 1, limit);
      const int2 queries = Along == KEYS ? int2{max(item.q_begin, 0), item.q_end - 1} : int2{first, last};
      const int2 keys = Along == KEYS ? int2{first, last} : int2{item.kv_begin, item.kv_end - 1};
      const Pair first_pair = item.pair(queries.x, keys.x), last_pair = item.pair(queries.y, keys.y);
      Coverage tile = WholeGroup ? coverage_in_heads(p, first_pair, last_pair, p.group)
                                 : Variant::coverage(p, first_pair, last_pair);
      if (HAS_MASK && tile.some) {
        const Coverage masked = mask_coverage(p, item, WholeGroup ? p.group : 1, queries, keys);
        tile = {tile.all && masked.all, masked.some};
      }
      seen = __ballot_sync(ALL_LANES, start <= limit && tile.some);
      all_visible = __ballot_sync(ALL_LANES, tile.all);
    }
  }
};
#endif
