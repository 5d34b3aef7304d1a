// Follows allocate.cu where the tokens are written later, as a model's are by each layer. A thread finds one token's
// position, and its slot in the pools, which is page * page_size + row. Padding gets a slot of -1. Macro: THREADS.
#include "cache/block_manager.cuh"
#include "ptx/pdl.cuh"

// The entry of the batch that a row belongs to. If the rows are packed, it is found by binary search.
INLINE int entry_of(const Batch& batch, i64 row) {
  if (!batch.side.cu_seqlens) return row / batch.rows;
  int entry = 0;
  for (int step = 1 << (31 - __clz(int(batch.count))); step; step /= 2)
    if (entry + step < batch.count && batch.side.cu_seqlens[entry + step] <= row) entry += step;
  return entry;
}

extern "C" __global__ __launch_bounds__(THREADS) void find_slots(const BlockManager manager, const Batch batch,
                                                                 i64* positions, i64* slots, const i64 rows) {
  ptx::griddepcontrol_launch_and_wait();
  const i64 row = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (row >= rows) return;
  const int entry = entry_of(batch, row), sequence = batch.target(entry), tokens = batch.tokens(entry);
  const int token = row - (batch.side.cu_seqlens ? batch.side.start(entry, batch.rows) : entry * batch.rows);
  if (manager.status->refused || token >= tokens) {
    positions[row] = 0, slots[row] = -1;
    return;
  }
  const int index = manager.lengths[sequence] - tokens + token, page_size = manager.page_size;
  positions[row] = manager.starts[sequence] + index;
  slots[row] = i64(manager.table[sequence * manager.max_pages + index / page_size]) * page_size + index % page_size;
}
