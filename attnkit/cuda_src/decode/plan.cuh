// Split-KV decoding: a few queries against many keys, at the speed of memory.
// Macros: TILE_ROWS, BLOCK_KV. gpu/decode.py chooses them, and gpu/split_kv.py the fields of `Plan`.
//
// A forward kernel gives a block many queries of one head. With one query it would read each key once for every query
// head, and leave most multiprocessors idle. So here the queries of all the heads that share a key head are packed as
// *rows*, and the keys are *split*. A work item is one tile of rows against one split. Three kernels run in turn:
//   1_plan.cu              sizes each sequence's splits, so that all items are about equally long
//   2_mma.cu or its like   computes each item, and writes it to scratch memory if its row has other splits
//   3_merge.cu             merges those partial results
// The first and last take little more than their launch, so the three overlap by programmatic dependent launch (PDL).
#pragma once
#include "common/epilogue.cuh"
#include "ptx/pdl.cuh"

// Whether 1_plan.cu runs. If all sequences have the same length and no keys are skipped, each block plans for itself.
constexpr bool IS_PLANNED = RAGGED || (Variant::hides_keys && !HAS_INDICES);

// How one sequence is split. Its keys from `first_key` on make `splits` splits of `split_keys` keys. Its work items
// start at `first_item`, and are ordered by split, then by key head, then by tile.
struct SplitKv {
  int first_item, first_key, split_keys, splits;
};

// The first query head of one sequence.
struct Sequence : Head {
  INLINE Sequence(const Params& p, int index)
      : Head(RAGGED && p.queries.cu_seqlens ? Head(p, 0, index) : Head(p, u32(index) * p.heads)) {}

  // Whether these kernels do this sequence.
  INLINE bool is_decoded(const Params& p) const { return p.decodes_all || q_length(p) <= MAX_DECODED_QUERIES; }

#if HAS_INDICES
  // Only the rows of one list can share a tile, and the keys that are split are those that a list has room for.
  static constexpr int MAX_PACKED_QUERIES = INDEX_QUERIES;
  static INLINE int packed_heads(const Params&) { return PACKED_HEADS; }
  INLINE int keys(const Params& p) const { return p.indices.capacity * INDEX_KEYS; }
#else
  static constexpr int MAX_PACKED_QUERIES = MAX_OFFSET;
  static INLINE int packed_heads(const Params& p) { return p.group; }
  INLINE int keys(const Params& p) const { return kv_length(p); }
#endif

  // Row r is query r / packed_heads, in head r % packed_heads. Every MAX_PACKED_QUERIES queries start a new tile.
  INLINE int tiles_of_queries(const Params& p, int queries) const {
    return ceil_div(min(queries, MAX_PACKED_QUERIES) * packed_heads(p), TILE_ROWS);
  }
  INLINE int tiles_before(const Params& p, int query) const {
    if (!HAS_INDICES) return tiles_of_queries(p, query);
    const int whole_lists = query / MAX_PACKED_QUERIES;
    return whole_lists * tiles_of_queries(p, query) + tiles_of_queries(p, query % MAX_PACKED_QUERIES);
  }
  INLINE int tiles_per_head(const Params& p) const { return is_decoded(p) ? tiles_before(p, q_length(p)) : 0; }
  INLINE int tiles(const Params& p) const { return p.heads / packed_heads(p) * tiles_per_head(p); }
};

struct Plan {
  SplitKv* shares;  // one for each sequence, and a last one whose `first_item` is the number of items
  Sum* partials;    // (max_items, slot_rows, v_dim + 2): a row's unnormalised result, its maximum and its sum
  int max_items, slot_rows;
  int target_items, target_items_if_uniform;  // the second applies if all sequences are about equally long
  int min_split_keys;
  int batch_invariant;  // whether the target is per sequence, so that a sequence's bits depend on no other
  int merges;           // whether 3_merge.cu follows
  int is_reused;        // whether an earlier call, on the same lengths, made the shares

  // Splits a sequence in proportion to its part of `all_work`, which is the sum of tiles * keys over the sequences.
  INLINE SplitKv split(int first_key, int keys, int tiles, i64 all_work, bool is_uniform) const {
    const i64 work = batch_invariant ? i64(keys) * tiles : all_work;
    const double part = double(keys) * (is_uniform ? target_items_if_uniform : target_items) / max(work, i64(1));
    const int splits = max(int(min(part, double(keys / min_split_keys))), 1);
    const int split_keys = max(ceil_div(ceil_div(keys, splits), BLOCK_KV), 1) * BLOCK_KV;
    return {0, first_key, split_keys, ceil_div(keys, split_keys)};
  }

  INLINE SplitKv split_kv_of(const Params& p, int index) const {
    if (IS_PLANNED) return shares[index];
    const Sequence sequence(p, 0);
    const int tiles = sequence.tiles(p);
    SplitKv split_kv = split(0, sequence.keys(p), tiles, i64(sequence.keys(p)) * tiles * p.sequences, true);
    split_kv.first_item = index * tiles * split_kv.splits;
    return split_kv;
  }

  INLINE int item_count(const Params& p) const { return split_kv_of(p, p.sequences).first_item; }

  // The sequence that an item belongs to. Each step of the search waits for memory, so a warp tests 32 places at once.
  INLINE int sequence_of(const Params& p, int item) const {
    if (!IS_PLANNED) return item / split_kv_of(p, 1).first_item;
    u32 index = 0, step = 1;
    while (step * u64(WARP) < p.sequences) step *= WARP;
    for (; step; step /= WARP) {
      const u64 candidate = index + u64(lane()) * step;
      const bool has_begun = candidate < p.sequences && shares[candidate].first_item <= item;
      index += step * (__popc(__ballot_sync(ALL_LANES, has_begun)) - 1);
    }
    return index;
  }

  INLINE Sum* partial(const Params& p, int item, int row) const {
    return partials + (i64(item) * slot_rows + row) * (p.v_dim + 2);
  }
};

// An aligned group of `threads` threads normalises and stores one row. `total(column)` is its unnormalised result.
template <class Total>
INLINE void write_row(const Params& p, const WorkItem& item, int query, Sum row_max, Sum row_sum, Total total,
                      u32 threads) {
  const RowEpilogue epilogue(p, item, query, row_max, row_sum);
  const Sum factor = epilogue.weight_scale * normaliser(epilogue.row_sum);
  for (int column = threadIdx.x % threads; column < p.v_dim; column += threads)
    item.out(p)(query, column) = Output(Sum(total(column) * factor));
  if (threadIdx.x % threads == 0) epilogue.store_statistics(p, item, query);
}
