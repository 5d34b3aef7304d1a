// Split-KV planning, in one block: sizes each sequence's splits, from lengths that the host may never have seen.
// Macro: THREADS.
#include "common/shared_memory.cuh"
#include "decode/plan.cuh"

struct Shared {
  i64 warp_totals[THREADS / WARP];
};
NEEDS_SHARED_MEMORY(Shared)

struct PrefixSum {
  i64 before, of_all;  // the sum over the threads before this one, and that over the whole block
};

INLINE PrefixSum prefix_sum(i64 value) {
  auto& warp_totals = shared_memory<Shared>().warp_totals;
  i64 inclusive = value;
  UNROLL for (int step = 1; step < WARP; step *= 2) {
    const i64 earlier = __shfl_up_sync(ALL_LANES, inclusive, step);
    if (lane() >= step) inclusive += earlier;
  }
  __syncthreads();
  if (lane() == WARP - 1) warp_totals[threadIdx.x / WARP] = inclusive;
  __syncthreads();
  PrefixSum sums{inclusive - value, 0};
  UNROLL for (int warp = 0; warp < THREADS / WARP; ++warp) {
    if (warp < threadIdx.x / WARP) sums.before += warp_totals[warp];
    sums.of_all += warp_totals[warp];
  }
  return sums;
}

// Skips the keys that the variant masks at the start of a sequence, by binary search. A sliding window masks most of a
// long cache, and splitting those keys too would leave the real work to a few blocks.
INLINE int first_key_seen(const Params& p, const Sequence& sequence) {
  const int end = sequence.kv_length(p);
  int first = 0;
  for (int step = 1 << 28; Variant::hides_keys && !HAS_INDICES && step >= BLOCK_KV; step /= 2) {
    if (first + step >= end) continue;
    const Pair first_pair = sequence.pair(0, first);
    const Pair last_pair = sequence.pair(sequence.q_length(p) - 1, first + step - 1);
    if (!coverage_in_heads(p, first_pair, last_pair, p.heads).some) first += step;
  }
  return first;
}

extern "C" __global__ __launch_bounds__(THREADS) void plan_splits(const Params p, const Plan plan) {
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  i64 my_work = 0;
  for (int index = threadIdx.x; index < p.sequences; index += THREADS) {
    const Sequence sequence(p, index);
    const int first_key = plan.shares[index].first_key = first_key_seen(p, sequence);
    my_work += i64(sequence.keys(p) - first_key) * sequence.tiles(p);
  }
  const i64 all_work = prefix_sum(my_work).of_all;
  const bool is_uniform = !__syncthreads_or(my_work > 1.1f * all_work / p.sequences);

  i64 items = 0;
  for (int first = 0; first <= p.sequences; first += THREADS) {
    const int index = first + threadIdx.x;
    SplitKv split_kv{};
    int tiles = 0;
    if (index < p.sequences) {
      const Sequence sequence(p, index);
      const int first_key = plan.shares[index].first_key;
      tiles = sequence.tiles(p);
      split_kv = plan.split(first_key, sequence.keys(p) - first_key, tiles, all_work, is_uniform);
    }
    const i64 my_items = i64(tiles) * split_kv.splits;
    const PrefixSum sums = prefix_sum(my_items);
    // Only overlapping, and so invalid, cu_seqlens can need more than `max_items`. Such a sequence gets no keys.
    if (items + sums.before + my_items > plan.max_items) split_kv.splits = split_kv.split_keys = 0;
    split_kv.first_item = min(items + sums.before, i64(plan.max_items));
    if (index <= p.sequences) plan.shares[index] = split_kv;
    items += sums.of_all;
  }
}
