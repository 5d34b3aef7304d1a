// The first half of an append to a paged KV cache: frees the pages that a sliding window has left behind, and allocates
// new ones. It does so for all the sequences or for none. `BlockManager.allocate` is the same on the host.
// Macro: THREADS, of its only block.
#include "cache/block_manager.cuh"
#include "common/shared_memory.cuh"
#include "ptx/pdl.cuh"

struct Shared {
  u64 wanted;              // new pages, over all the sequences
  int free_count, faults;  // `faults` counts the sequences whose append is not allowed
};
NEEDS_SHARED_MEMORY(Shared)

// What an append would do to one sequence.
struct Change {
  int sequence, tokens, held, dropped = 0, added = 0;  // the last three count pages
  int* pages;
  bool is_allowed;

  INLINE Change(const BlockManager& manager, const Batch& batch, int entry)
      : sequence(batch.target(entry)),
        tokens(batch.tokens(entry)),
        pages(manager.table + sequence * manager.max_pages) {
    const int length = manager.lengths[sequence], page_size = manager.page_size;
    const int needed = manager.window < 0 ? length : min(i64(length), manager.window);
    held = ceil_div(length, page_size);
    is_allowed = tokens >= 0 && needed + tokens <= manager.max_length &&
                 manager.starts[sequence] + length + tokens <= MAX_OFFSET;
    if (!is_allowed || tokens == 0) return;
    dropped = (length - (manager.recycles_late ? min(i64(length), manager.max_length - tokens) : needed)) / page_size;
    added = ceil_div(length + tokens, page_size) - held;
  }
};

// pages[i] = pages[i + by]. A batch of loads goes ahead of its stores, or each load would wait for the last.
INLINE void move_down(int* pages, int count, int by) {
  for (int first = 0; first < count; first += 32) {
    int batch[32];
    UNROLL for (int i = 0; i < 32; ++i) batch[i] = pages[min(first + i, count - 1) + by];
    UNROLL for (int i = 0; i < 32; ++i)
      if (first + i < count) pages[first + i] = batch[i];
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void allocate(const BlockManager manager, const Batch batch) {
  ptx::griddepcontrol_launch_and_wait();
  Shared& shared = shared_memory<Shared>();
  auto for_each_change = [&](auto apply) {
    __syncthreads();
    for (int entry = threadIdx.x; entry < batch.count; entry += THREADS) apply(Change(manager, batch, entry));
    __syncthreads();
  };
  if (threadIdx.x == 0) shared = {0, manager.status->free_count, 0};

  // A shared page becomes free only when its reference count reaches 0. So drop the references first, to learn how many
  // pages there are, and restore them if the append is refused.
  for_each_change([&](const Change& change) {
    if (!change.is_allowed) atomicAdd(&shared.faults, 1);
    if (change.added) atomicAdd(&shared.wanted, u64(change.added));
    for (int i = 0; i < change.dropped; ++i)
      if (const int page = change.pages[i]; atomicAdd(&manager.ref_counts[page], -1) == 1)
        manager.free_pages[atomicAdd(&shared.free_count, 1)] = page;
  });
  const bool refused = shared.faults || shared.wanted > shared.free_count;

  for_each_change([&](const Change& change) {
    if (refused) {
      for (int i = 0; i < change.dropped; ++i) atomicAdd(&manager.ref_counts[change.pages[i]], 1);
      return;
    }
    const int kept = change.held - change.dropped;
    if (change.dropped) move_down(change.pages, kept, change.dropped);
    const int top = change.added ? atomicAdd(&shared.free_count, -change.added) : 0;
    for (int i = 0; i < change.added; ++i)
      manager.ref_counts[change.pages[kept + i] = manager.free_pages[top - 1 - i]] = 1;
    manager.starts[change.sequence] += change.dropped * manager.page_size;
    manager.lengths[change.sequence] += change.tokens - change.dropped * manager.page_size;
  });

  if (threadIdx.x) return;
  manager.status->refused = refused;
  if (!refused) manager.status->free_count = shared.free_count;
  else manager.status->failed = true;
}
