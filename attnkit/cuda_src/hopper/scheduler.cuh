// The tile scheduler of a persistent kernel. There is one block for each multiprocessor, and each takes work items from
// an atomic counter until none is left.
#pragma once
#include "common/order.cuh"
#include "hopper/pipeline.cuh"

struct Job {
  WorkItem item;
  bool exists;  // false tells the block to stop
};

struct Schedule {
  u32* counter;  // 0 before the kernel, and again after it. It is null if each item has a block of its own.
  Order order;

  // Each packed sequence has a tile even if it is decoded, and to draw and discard those for every head takes long.
  // They usually lie together at one end, so this narrows the range of tiles to the others'. A whole warp calls it.
  template <int Size> INLINE Schedule without_decoded(const Params& p) const {
    if (!SKIPS_DECODED || !p.queries.cu_seqlens || HAS_INDICES) return *this;
    u32 first = order.tiles, end = 0;
    for (int sequence = lane(); sequence < p.sequences; sequence += WARP) {
      const Head head(p, 0, sequence);
      if (const int rows = head.q_padded_length(p)) {
        first = min(first, row_block_of<QUERIES>(p, head, 0, Size));
        end = max(end, row_block_of<QUERIES>(p, head, rows - 1, Size) + 1);
      }
    }
    first = __reduce_min_sync(ALL_LANES, first), end = __reduce_max_sync(ALL_LANES, end);
    Schedule trimmed = *this;
    trimmed.order.tiles = max(int(end - first), ceil_div(gridDim.x, p.heads));  // every block must have a first item
    trimmed.order.first_tile = min(first, order.tiles - trimmed.order.tiles);
    return trimmed;
  }

  // Fetches the block's next job. The first is item blockIdx.x, and the counter is incremented once after each item.
  // So there are as many increments as items, and the last one wraps the counter round to 0 for the next launch.
  template <int Size, Axis Along = QUERIES> INLINE void fetch(Job& job, const Params& p, bool first) const {
    const u32 count = order.item_count<Along>(p);
    auto is_spare = [&](const WorkItem& item) {
      return item.begin(Along) >= (Along == QUERIES ? item.q_padded_length(p) : item.kv_padded_length(p));
    };
    do {
      const u32 index = first ? blockIdx.x : counter ? gridDim.x + atomicInc(counter, count - 1) : count;
      job.exists = index < count;
      if (job.exists) job.item = order.item<Size, Along>(p, index);
    } while (RAGGED && !first && job.exists && is_spare(job.item));  // `tile_count` gives packed sequences spare tiles
  }

  // Thread 0 fetches a job and sends it to all the warps through a pipeline. Its own warp reads it as the others do.
  template <int Size, Axis Along = QUERIES, int Stages>
  INLINE Job next_job(Pipeline<Job, Stages>& writer, Pipeline<Job, Stages>& reader, const Params& p, bool first) const {
    if (threadIdx.x == 0)
      writer.write([&](Job& job, ptx::Mbarrier& full) {
        fetch<Size, Along>(job, p, first);
        ptx::mbarrier_arrive(full);
      });
    __syncwarp();
    return reader.pop();
  }

  // Or else a thread that has nothing else to do sends them all. Each but the first waits for a phase of `wanted`.
  template <int Size, int Stages>
  INLINE void send_all_jobs(Pipeline<Job, Stages> writer, ptx::Mbarrier& wanted, const Params& p) const {
    for (bool exists = true; exists;) {
      if (writer.count) ptx::mbarrier_wait(wanted, (writer.count - 1) % 2);
      writer.write([&](Job& job, ptx::Mbarrier& full) {
        fetch<Size>(job, p, writer.count == 0);
        exists = job.exists;
        ptx::mbarrier_arrive(full);
      });
    }
  }
};
