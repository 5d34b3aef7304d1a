// Cleans the caller's `indices` into the lists of common/index_lists.cuh. A warp does each list. Macro: THREADS.
//
// It drops the entries that are -1, out of range or wholly masked, and moves those that need a mask to the end. So the
// attention kernels check nothing, spend no time on what was not chosen, and mask only their last few blocks.
#include "common/work.cuh"

// The caller's array: (sequences or 1, heads, lists, capacity), and contiguous.
struct GivenIndices {
  Integers values;
  i64 sequence_stride;
  int lists;
  int* bad_sequences;  // a flag for each, or null if the host has checked the values; see tools/invalid.cu
};

enum Verdict { DROPPED, UNMASKED, MASKED };

// `item` has the list's queries, and the keys that the causal mask leaves to any of them.
INLINE Verdict verdict_on(const Params& p, const WorkItem& item, int first_key) {
  if (first_key >= item.kv_end) return DROPPED;
  const int last_key = first_key + INDEX_KEYS - 1;
  const Pair first = item.pair(item.q_begin, first_key);
  const Pair last = item.pair(item.q_end - 1, min(last_key, item.kv_end - 1));
  const Coverage coverage = coverage_in_heads(p, first, last, Variant::hides_keys ? p.heads / p.indices.heads : 1);
  const bool is_inside = last_key < item.kv_end && causally_visible(item.pair(item.q_begin, last_key));
  return !coverage.some ? DROPPED : coverage.all && is_inside && !HAS_MASK ? UNMASKED : MASKED;
}

extern "C" __global__ __launch_bounds__(THREADS) void clean_lists(const Params p, const GivenIndices given) {
  const u32 number = blockIdx.x * (THREADS / WARP) + warp_index(), head_index = number / list_count(p);
  const int heads = p.indices.heads, capacity = p.indices.capacity;
  if (head_index >= p.batch * heads) return;
  const WorkItem item = tile_of(p, head_index * (p.heads / heads), number % list_count(p), INDEX_QUERIES);
  if (item.q_end <= item.q_begin) return;

  const int sequence = item.sequence(p), list = item.q_begin / INDEX_QUERIES;
  const i64 start = sequence * given.sequence_stride + (i64(head_index % heads) * given.lists + list) * capacity;
  const bool is_packed = RAGGED && p.keys.cu_seqlens;
  const int rows = is_packed ? p.keys.start(sequence + 1, p.kv_len) - item.kv_start() : p.kv_len;
  const int limit = ceil_div(rows, INDEX_KEYS), given_count = list < given.lists ? capacity : 0;
  int* const header = list_memory(p, item, item.q_begin);
  bool is_bad = list >= given.lists, has_masked = false;
  int count = 0;

  // Appends the entries that get this verdict, in their order.
  auto append_those = [&](Verdict wanted) {
    constexpr int AT_ONCE = 8;  // loads in flight for each lane
    for (int first = 0; first < given_count; first += AT_ONCE * WARP) {
      i64 entries[AT_ONCE];
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        const int position = first + i * WARP + lane();
        entries[i] = position < given_count ? given.values[start + position] : -1;
      }
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        if (first + i * WARP >= given_count) break;
        const bool is_in_range = u64(entries[i]) < limit;
        const Verdict verdict = is_in_range ? verdict_on(p, item, entries[i] * INDEX_KEYS) : DROPPED;
        is_bad |= !is_in_range && entries[i] != -1, has_masked |= verdict == MASKED;
        const u32 taken = __ballot_sync(ALL_LANES, verdict == wanted), before = __popc(taken & ((1u << lane()) - 1));
        if (verdict == wanted) header[IndexLists::HEADER_INTS + count + before] = entries[i];
        count += __popc(taken);
      }
    }
  };
  append_those(UNMASKED);
  const int unmasked = count;
  if (__any_sync(ALL_LANES, has_masked)) append_those(MASKED);
  if (lane() == 0) header[0] = count, header[1] = unmasked;
  if (__any_sync(ALL_LANES, is_bad) && lane() == 0 && given.bad_sequences) atomicOr(given.bad_sequences + sequence, 1);
}
