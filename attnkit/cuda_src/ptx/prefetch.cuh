// Prefetches into the L2 cache.
#pragma once
#include "base/types.cuh"

namespace ptx {

// For aligned multiples of 16 bytes, from Hopper on. A prefetch is safe before `griddepcontrol_wait`, because the
// previous kernel's writes go through L2 too, so nothing there can be stale.
INLINE void cp_async_bulk_prefetch(const void* start, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes) : "memory");
#endif
}

// The same for the sector that holds one address, on any card.
INLINE void prefetch_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

}  // namespace ptx
