// Work items: which head and which rows a block works on.
#pragma once
#include "common/gathered_head.cuh"

#if GATHERS_KEYS
using ItemHead = GatheredHead;
#else
using ItemHead = Head;
#endif

// A tile of a head's queries, with the range of keys that the causal mask lets any of them see. In the backward pass it
// can also be a tile of keys, with the range of queries that see them. Ends are exclusive.
struct WorkItem : ItemHead {
  int q_begin, q_end, kv_begin, kv_end;  // `q_end` leaves out padding, and may be before `q_begin`

  WorkItem() = default;
  INLINE WorkItem(const Params& p, const ItemHead& head, int first_query, int queries)
      : ItemHead(head), q_begin(first_query), q_end(min(first_query + queries, q_length(p))), kv_begin(0) {
    constexpr bool ends_at_diagonal = CAUSAL && !GATHERS_KEYS;
    kv_end = ends_at_diagonal ? clamp(i64(origin.q_pos) + q_end - origin.kv_pos, 0, kv_length(p)) : kv_length(p);
    if ((RAGGED || GATHERS_KEYS) && q_end <= q_begin) kv_end = 0;
  }

  static INLINE WorkItem of_keys(const Params& p, const ItemHead& head, int first_key, int keys) {
    WorkItem item(p, head, 0, head.q_length(p));
    item.kv_begin = first_key;
    item.kv_end = min(first_key + keys, head.kv_length(p));
    if (CAUSAL) item.q_begin = clamp(i64(head.origin.kv_pos) + first_key - head.origin.q_pos, 0, item.q_end);
    if (RAGGED && item.kv_end <= first_key) item.q_begin = item.q_end;
    return item;
  }

  INLINE int begin(Axis axis) const { return axis == QUERIES ? q_begin : kv_begin; }
  INLINE int end(Axis axis) const { return axis == QUERIES ? q_end : kv_end; }
  INLINE bool has_query(int query) const { return 0 <= query && query < q_end; }
  INLINE bool has_key(int key) const { return (key < kv_end) & key_exists(key); }
  INLINE bool is_padding(const Params& p, int query) const {
    return RAGGED && q_end <= query && query < q_padded_length(p);
  }
};

#if GATHERS_KEYS
// Heads are packed, so `head_index` counts every PACKED_HEADS'th, and each list has the same number of tiles.
INLINE int tiles_per_list(const Params& p, int size) { return ceil_div(rows_per_list(p), size); }
template <Axis Along = QUERIES> INLINE int tile_count(const Params& p, int size) {
  return list_count(p) * tiles_per_list(p, size);
}
template <Axis Along = QUERIES> INLINE WorkItem tile_of(const Params& p, u32 head_index, int tile, int size) {
  const u32 tiles = tiles_per_list(p, size);
  return {p, find_list(p, head_index * list_count(p) + tile / tiles), int(tile % tiles) * size, size};
}
#else
// The number of tiles for each head, and the work item for one of them.
template <Axis Along = QUERIES> INLINE int tile_count(const Params& p, int size) {
  return row_block_count<Along>(p, size);
}
template <Axis Along = QUERIES> INLINE WorkItem tile_of(const Params& p, u32 head_index, int tile, int size) {
  const auto [head, first_row] = find_row_block<Along>(p, head_index, tile, size);
  return Along == QUERIES ? WorkItem(p, head, first_row, size) : WorkItem::of_keys(p, head, first_row, size);
}
#endif
