// Two stages of keys and values, which cp.async fills.
#pragma once
#include "accumulators.cuh"
#include "common/shared_tile.cuh"
#include "ptx/cp_async.cuh"

using Tile = SharedTile<BLOCK_KV, DIM>;
struct Stage {
  Tile k, v;
};
struct Shared {
  Stage stages[2];
};
NEEDS_SHARED_MEMORY(Shared)

// Each thread starts its share of the copies, 16 bytes at a time, and goes on without waiting.
template <int Threads> INLINE void start_copying(Stage& stage, const Params& p, const Assignment& mine, int first) {
  const Element* k = &p.k.of(mine.batch, mine.kv_head)(first, 0);
  const Element* v = &p.v.of(mine.batch, mine.kv_head)(first, 0);
  UNROLL for (int top = 0; top < BLOCK_KV; top += Threads / 16) {
    const int row = top + threadIdx.x / 16, column = threadIdx.x % 16 * 8;
    ptx::cp_async_zfill<16>(&stage.k(row, column), k + row * DIM + column, true);
    ptx::cp_async_zfill<16>(&stage.v(row, column), v + row * DIM + column, true);
  }
}
