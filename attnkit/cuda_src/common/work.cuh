// Which head and which rows a block works on. All of it is worked out on the device.
#pragma once
#include "common/variant.cuh"

// One query head of one sequence.
struct Head {
  int batch, head, kv_head;
  Pair origin;  // query 0 and key 0, as a variant knows them

  Head() = default;
  // `index` runs over (batch, heads).
  INLINE Head(const Params& p, u32 index)
      : batch(index / p.heads),
        head(index % p.heads),
        kv_head(u32(head) / p.group),
        origin{p.batch_origin + batch, p.head_origin + head, p.q_offset.of(batch), p.kv_offset.of(batch)} {}

  INLINE Pair pair(int query, int key) const {
    return {origin.batch, origin.head, origin.q_pos + query, origin.kv_pos + key};
  }
  INLINE Span query_positions(int begin, int end) const { return {origin.q_pos + begin, origin.q_pos + end - 1}; }
  INLINE Span key_positions(int begin, int end) const { return {origin.kv_pos + begin, origin.kv_pos + end - 1}; }
};

// A tile of a head's queries, and the keys that any of them sees. Ends are exclusive.
struct WorkItem : Head {
  int q_begin, q_end, kv_begin, kv_end;

  WorkItem() = default;
  INLINE WorkItem(const Params& p, u32 head_index, int first_query, int queries)
      : Head(p, head_index), q_begin(first_query), q_end(min(first_query + queries, p.q_len)) {
    const Span seen = Variant::keys_any_sees(query_positions(q_begin, q_end), key_positions(0, p.kv_len));
    const bool any = seen.first <= seen.last;
    kv_begin = any ? seen.first - origin.kv_pos : 0;
    kv_end = any ? seen.last + 1 - origin.kv_pos : 0;
  }
};
