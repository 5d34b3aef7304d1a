// Transposes some of the lists: for each block of keys, finds the lists that have it. Macro: THREADS.
//
// It is a counting sort with atomics, in four launches: count, place the segments, fill them, and sort each one. The
// atomics leave a segment in any order, so it takes the sort to make the gradients' sums repeat bit for bit.
#include "common/work.cuh"

// A warp takes each list. The first launch only counts, and the second `fills`.
extern "C" __global__ __launch_bounds__(THREADS) void add_to_segments(const Params p, const u32 first_list,
                                                                      const u32 lists, const int fills) {
  const u32 index = blockIdx.x * (THREADS / WARP) + warp_index();
  if (index >= lists) return;
  const GatheredHead head = find_list(p, first_list + index);
  for (u32 position = lane(); position < head.keys.list.count; position += WARP) {
    Segment& segment = p.indices.segments[segment_of(p, head, head.keys.list.entries[position] * INDEX_KEYS)];
    const int place = atomicAdd(&segment.count, 1);
    if (fills) p.indices.listed_in[segment.start + place] = {position, first_list + index};
  }
}

// Segments may lie in any order, so each takes its room from a counter, which is the `start` after the last one.
extern "C" __global__ __launch_bounds__(THREADS) void place_segments(const Params p, const u32 count) {
  Segment* const segments = p.indices.segments;
  if (const u32 i = blockIdx.x * THREADS + threadIdx.x; i < count && segments[i].count)
    segments[i] = {atomicAdd(&segments[count].start, segments[i].count), 0};
}

// A block sorts each segment in place, with a bitonic network. Every comparison in it puts the smaller entry first, so
// those that would reach past the end can just be left out.
extern "C" __global__ __launch_bounds__(THREADS) void sort_segments(const Params p) {
  const Segment segment = p.indices.segments[blockIdx.x];
  u64* const entries = reinterpret_cast<u64*>(p.indices.listed_in + segment.start);
  auto compare_across = [&](u32 flipped_bits) {
    for (u32 i = threadIdx.x; i < segment.count; i += THREADS)
      if (const u32 j = i ^ flipped_bits; i < j && j < segment.count)
        if (const u64 first = entries[i], second = entries[j]; first > second) entries[i] = second, entries[j] = first;
    __syncthreads();
  };
  for (u32 sorted = 1; sorted < segment.count; sorted *= 2) {
    compare_across(2 * sorted - 1);
    for (u32 distance = sorted / 2; distance; distance /= 2) compare_across(distance);
  }
}
