// One head of one sequence: where its rows lie. Kernels work this out, as the host may not know the lengths.
// Macros: RAGGED, true if the sequences have lengths of their own or are packed; SKIPS_DECODED, true if the sequences
// with few queries are left to the kernels in decode/.
#pragma once
#include "common/variant.cuh"

constexpr int MAX_DECODED_QUERIES = 16;

// One query head of one sequence. Queries and keys are counted from that sequence's first.
struct Head {
  int batch, head, kv_head;  // indices into the arrays, so `batch` is 0 if the sequences are packed
  Pair origin;               // the coordinates that a variant sees for query 0 and key 0
  Rows ragged_queries, ragged_keys;

  Head() = default;
  // `index` runs over (batch, heads).
  INLINE Head(const Params& p, u32 index, int packed_sequence = 0)
      : batch(index / p.heads), head(index % p.heads), kv_head(u32(head) / p.group) {
    const int sequence = batch + packed_sequence;
    origin = {p.batch_origin + sequence, p.head_origin + head, p.queries.position(sequence), p.keys.position(sequence)};
    if (RAGGED) {
      ragged_queries = Rows(p.queries, sequence, sequence + 1 == p.sequences, p.q_len);
      ragged_keys = Rows(p.keys, sequence, sequence + 1 == p.sequences, p.kv_len);
      if (p.aligns_ends) origin.q_pos += ragged_keys.length - ragged_queries.length;
      if (SKIPS_DECODED && ragged_queries.length <= MAX_DECODED_QUERIES)
        ragged_queries.length = ragged_queries.padded_length = 0;
    }
  }

  INLINE int sequence(const Params& p) const { return origin.batch - p.batch_origin; }
  INLINE int kv_batch(const Params& p) const { return PAGED ? sequence(p) : batch; }
  INLINE int q_start() const { return RAGGED ? ragged_queries.start : 0; }
  INLINE int kv_start() const { return RAGGED ? ragged_keys.start : 0; }
  INLINE int q_length(const Params& p) const { return RAGGED ? ragged_queries.length : p.q_len; }
  INLINE int kv_length(const Params& p) const { return RAGGED ? ragged_keys.length : p.kv_len; }
  INLINE int q_padded_length(const Params& p) const { return RAGGED ? ragged_queries.padded_length : p.q_len; }
  INLINE int kv_padded_length(const Params& p) const { return RAGGED ? ragged_keys.padded_length : p.kv_len; }

  // Its rows of an array that is shaped like q.
  template <class T> INLINE Matrix<T> rows_of(const Tensor<T>& array) const { return array.of(batch, head, q_start()); }
  // And of one that is like k.
  INLINE auto keys_of(const Params& p, const KeyTensor& array) const {
    return array.of(kv_batch(p), kv_head, kv_start());
  }
  INLINE auto q(const Params& p) const { return rows_of(p.q); }
  INLINE auto k(const Params& p) const { return keys_of(p, p.k); }
  INLINE auto v(const Params& p) const { return keys_of(p, p.v); }
  INLINE auto out(const Params& p) const { return rows_of(p.out); }
  INLINE auto bias(const Params& p) const { return p.bias.of(batch, head).from(q_start(), kv_start()); }
  INLINE auto mask(const Params& p) const { return p.mask.of(batch, head).from(q_start(), kv_start()); }

  // What a kernel's queries and keys stand for. Here that is themselves, but not in a `GatheredHead`.
  INLINE int head_of(int query) const { return head; }
  INLINE int query_row(int query) const { return query; }
  INLINE int key_row(int key) const { return key; }
  INLINE bool key_exists(int key) const { return true; }

  // A query's index in an array that is laid out like `lse`.
  INLINE i64 row_index(const Params& p, int query) const {
    return (i64(batch) * p.heads + head) * p.q_len + q_start() + query;
  }

  // Moves on by some query heads. It leaves `kv_head` as it is.
  INLINE void move_by(int heads) { head += heads, origin.head += heads; }

  INLINE Pair pair(int query, int key) const {
    return {origin.batch, origin.head, origin.q_pos + query, origin.kv_pos + key};
  }
};

enum Axis { QUERIES, KEYS };

// A head's rows are cut into blocks of `size`. Every packed sequence starts a new one, so each gets one extra.
template <Axis Along> INLINE int row_block_count(const Params& p, int size) {
  const int rows = Along == QUERIES ? p.q_len : p.kv_len;
  return RAGGED && p.queries.cu_seqlens ? rows / size + p.sequences : ceil_div(rows, size);
}

// The number of the block that holds a sequence's row.
template <Axis Along> INLINE int row_block_of(const Params& p, const Head& head, int row, int size) {
  const int start = Along == QUERIES ? head.q_start() : head.kv_start();
  return (RAGGED && p.queries.cu_seqlens ? start / size + head.sequence(p) : 0) + row / size;
}

struct RowBlock {
  Head head;
  int first_row;  // within the sequence
};

// The reverse. If the sequences are packed, a binary search finds the one that the block belongs to.
template <Axis Along> INLINE RowBlock find_row_block(const Params& p, u32 head_index, int block, int size) {
  int sequence = 0;
  if (RAGGED && p.queries.cu_seqlens) {
    const int rows = Along == QUERIES ? p.q_len : p.kv_len;
    auto first_block = [&](int s) { return (Along == QUERIES ? p.queries : p.keys).start(s, rows) / size + s; };
    for (int end = p.sequences; sequence + 1 < end;) {
      const int middle = sequence + (end - sequence) / 2;
      if (first_block(middle) <= block) sequence = middle;
      else end = middle;
    }
    block = min(block - first_block(sequence), ceil_div(rows, size));
  }
  return {Head(p, head_index, sequence), block * size};
}
