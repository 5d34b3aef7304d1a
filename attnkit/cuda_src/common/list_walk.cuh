// The `Walk` of a call with `indices`. Read walk.cuh and index_lists.cuh first.
#pragma once
#include "common/block.cuh"
#include "common/work.cuh"

#if GATHERS_KEYS
// Gathered keys lie end to end. Here `all_visible` covers the causal mask and the sequence's end too.
template <int Size, Axis Along = KEYS, bool = false> struct Walk {
  int upcoming;

  INLINE Walk(const Params&, const WorkItem& item) : upcoming(item.kv_begin) {}
  INLINE int peek(const WorkItem&) const { return upcoming; }
  INLINE Block next(const Params&, const WorkItem& item) {
    const int unmasked_end = min(item.keys.list.unmasked * INDEX_KEYS, item.kv_end);
    upcoming += Size;
    // The votes tell the compiler that these are the same in every lane, though they come from memory.
    const bool all_visible = __all_sync(ALL_LANES, upcoming <= unmasked_end);
    return {upcoming - Size, all_visible, bool(__all_sync(ALL_LANES, upcoming >= item.kv_end))};
  }
};
#else
// A block that an item's list has: its first row, and the query head that chose it.
struct ListedBlock {
  int first, head;
  bool all_visible;
};

template <Axis Along> struct ListedBlocks;

// A tile of queries visits the blocks of keys in its list.
template <> struct ListedBlocks<KEYS> : IndexList {
  static constexpr int BLOCK_ROWS = INDEX_KEYS;

  INLINE ListedBlocks(const Params& p, const WorkItem& item) : IndexList(list_of(p, item, item.q_begin)) {}
  INLINE ListedBlock at(const Params&, const WorkItem& item, int position) const {
    return {__ldg(entries + position) * INDEX_KEYS, item.head, position < unmasked};
  }
};

// A tile of keys visits the blocks of queries in its transposed list, which has those of all the heads in its group.
template <> struct ListedBlocks<QUERIES> : Segment {
  static constexpr int BLOCK_ROWS = INDEX_QUERIES;

  INLINE ListedBlocks(const Params& p, const WorkItem& item)
      : Segment(item.kv_begin < item.kv_end ? p.indices.segments[segment_of(p, item, item.kv_begin)] : Segment{}) {}
  INLINE ListedBlock at(const Params& p, const WorkItem& item, int position) const {
    const ListedIn entry = p.indices.listed_in[start + position];
    const GatheredHead queries = find_list(p, entry.list, item);
    return {queries.first_query, queries.head, !Variant::hides_keys || entry.position < queries.keys.list.unmasked};
  }
};

// It goes through each listed block in steps of `Size`.
template <int Size, Axis Along = KEYS, bool = false> struct Walk {
  ListedBlocks<Along> blocks;
  static_assert(ListedBlocks<Along>::BLOCK_ROWS % Size == 0);
  int position = 0;
  ListedBlock upcoming;

  // With an empty list, its one block lies past the sequence's end.
  INLINE Walk(const Params& p, const WorkItem& item) : blocks(p, item) {
    const int past_the_end = ceil_div(Along == KEYS ? item.kv_length(p) : item.q_length(p), Size) * Size;
    upcoming = blocks.count ? blocks.at(p, item, 0) : ListedBlock{past_the_end, item.head, true};
  }

  INLINE int peek(const WorkItem&) const { return upcoming.first; }

  INLINE Block next(const Params& p, const WorkItem& item) {
    Block block{upcoming.first, upcoming.all_visible, false};
    upcoming.first += Size;
    if (u32(upcoming.first) % blocks.BLOCK_ROWS == 0 || upcoming.first >= item.end(Along)) {
      block.last = ++position >= blocks.count;
      if (!block.last) upcoming = blocks.at(p, item, position);
    }
    return block;
  }
};
#endif
