// One list of `indices` as a small, dense attention problem of its own. Read index_lists.cuh first.
//
// Its "keys" are the rows of the listed blocks, end to end, so an entry that is given twice counts twice. Its "queries"
// are those of the list, in each of the PACKED_HEADS heads that share both the list and a key head. Packing them lets
// even a single query fill a tile, and reads each key once for all of them.
#pragma once
#include "common/head.cuh"

#if HAS_INDICES
INLINE int list_count(const Params& p) { return row_block_count<QUERIES>(p, INDEX_QUERIES); }  // for each head
INLINE int rows_per_list(const Params& p) { return min(INDEX_QUERIES, p.q_len) * PACKED_HEADS; }

// The memory of a query's list.
INLINE int* list_memory(const Params& p, const Head& head, int query) {
  const IndexLists& all = p.indices;
  const i64 head_index = i64(head.batch) * all.heads + head.head / u32(p.heads / all.heads);
  const i64 list = head_index * list_count(p) + row_block_of<QUERIES>(p, head, query, INDEX_QUERIES);
  return all.lists + list * (all.HEADER_INTS + all.capacity);
}

// The list itself. Padding has none.
INLINE IndexList list_of(const Params& p, const Head& head, int query) {
  if (query >= head.q_length(p)) return {p.indices.lists, 0, 0};
  const int* memory = list_memory(p, head, query);
  return {memory + IndexLists::HEADER_INTS, __ldg(memory), __ldg(memory + 1)};
}

// The index of the `Segment` for the block that holds a key.
INLINE i64 segment_of(const Params& p, const Head& head, int key) {
  const i64 head_index = i64(head.batch) * (p.heads / p.group) + head.kv_head;
  return head_index * row_block_count<KEYS>(p, INDEX_KEYS) + row_block_of<KEYS>(p, head, key, INDEX_KEYS);
}

// The queries of a list, in an array like q. Row r is query r / PACKED_HEADS, in head r % PACKED_HEADS.
template <class T> struct PackedMatrix {
  static constexpr bool has_row_stride = false;
  T* data;
  i64 head_stride, query_stride, column_stride;

  INLINE T& operator()(u32 row, int column) const {
    return data[row % PACKED_HEADS * head_stride + row / PACKED_HEADS * query_stride + column * column_stride];
  }
};

// The keys of a list.
struct GatheredKeys {
  IndexList list;
  int length;  // of the sequence

  INLINE int count() const { return list.count * INDEX_KEYS; }
  // The sequence's last block may reach past its end.
  INLINE bool exists(u32 key) const { return unclamped_row(key) < length; }
  // For a key that does not exist this gives the last row, so that no padding is read. Such a key is then masked.
  INLINE int row(u32 key) const { return max(min(unclamped_row(key), length - 1), 0); }

 private:
  INLINE int unclamped_row(u32 key) const {
    const u32 entry = __ldg(list.entries + (key < count() ? key / INDEX_KEYS : 0));  // with no branch, loads overlap
    return key < count() ? entry * INDEX_KEYS + key % INDEX_KEYS : length;
  }
};

// Those keys in k or v, which may lie in pages.
template <class Whole> struct GatheredMatrix {
  static constexpr bool has_row_stride = false;
  Whole whole;
  GatheredKeys keys;
  i64 column_stride;

  INLINE GatheredMatrix(const Whole& whole, const GatheredKeys& keys)
      : whole(whole), keys(keys), column_stride(whole.column_stride) {}
  INLINE auto& operator()(int key, int column) const { return (&whole(keys.row(key), 0))[column * column_stride]; }
};

// Both, in a bias or a mask.
template <class T> struct GatheredPairs {
  PackedMatrix<T> rows;
  GatheredKeys keys;

  INLINE T& operator()(int row, int key) const { return rows(row, keys.row(key)); }
};

// It has the interface of a `Head`, whose `head` is the first of those that are packed.
struct GatheredHead : Head {
  int first_query;
  GatheredKeys keys;

  GatheredHead() = default;
  INLINE GatheredHead(const Params& p, const Head& head, int first_query)
      : Head(head), first_query(first_query), keys{list_of(p, head, first_query), head.kv_length(p)} {}

  INLINE int q_length(const Params& p) const { return rows_before(Head::q_length(p)); }
  INLINE int q_padded_length(const Params& p) const { return rows_before(Head::q_padded_length(p)); }
  INLINE int kv_length(const Params&) const { return keys.count(); }

  template <class T> INLINE PackedMatrix<T> rows_of(const Tensor<T>& array, int first_column = 0) const {
    return {&Head::rows_of(array)(first_query, first_column), array.head_stride, array.row_stride, array.column_stride};
  }
  INLINE auto keys_of(const Params& p, const KeyTensor& array) const {
    return GatheredMatrix(Head::keys_of(p, array), keys);
  }
  INLINE auto q(const Params& p) const { return rows_of(p.q); }
  INLINE auto k(const Params& p) const { return keys_of(p, p.k); }
  INLINE auto v(const Params& p) const { return keys_of(p, p.v); }
  INLINE auto out(const Params& p) const { return rows_of(p.out); }
  INLINE GatheredPairs<const Bias> bias(const Params& p) const { return {rows_of(p.bias, kv_start()), keys}; }
  INLINE GatheredPairs<const u8> mask(const Params& p) const { return {rows_of(p.mask, kv_start()), keys}; }

  INLINE int head_of(u32 query) const { return head + query % PACKED_HEADS; }
  INLINE int query_row(u32 query) const { return first_query + query / PACKED_HEADS; }
  INLINE int key_row(int key) const { return keys.row(key); }
  INLINE bool key_exists(int key) const { return keys.exists(key); }

  INLINE i64 row_index(const Params& p, u32 query) const {
    return Head::row_index(p, query_row(query)) + i64(query % PACKED_HEADS) * p.q_len;
  }

  INLINE Pair pair(u32 query, int key) const {
    Pair found = Head::pair(query_row(query), key_row(key));
    found.head += query % PACKED_HEADS;
    return found;
  }

  // The list's number, which runs over (batch, heads / PACKED_HEADS, blocks of queries).
  INLINE u32 number(const Params& p) const {
    const u32 head_index = (u32(batch) * p.heads + head) / PACKED_HEADS;
    return head_index * list_count(p) + row_block_of<QUERIES>(p, *this, first_query, INDEX_QUERIES);
  }

 private:
  INLINE int rows_before(int query) const { return clamp(query - first_query, 0, INDEX_QUERIES) * PACKED_HEADS; }
};

// The list that has that number.
INLINE GatheredHead find_list(const Params& p, u32 number) {
  const u32 head_index = number / list_count(p) * PACKED_HEADS;
  const auto [head, first_query] = find_row_block<QUERIES>(p, head_index, number % list_count(p), INDEX_QUERIES);
  return {p, head, first_query};
}

// The same with no search, given any head of the list's sequence.
INLINE GatheredHead find_list(const Params& p, u32 number, Head head) {
  head.move_by(number / list_count(p) * PACKED_HEADS % p.heads - head.head);
  return {p, head, int(number % list_count(p) - row_block_of<QUERIES>(p, head, 0, INDEX_QUERIES)) * INDEX_QUERIES};
}
#endif
