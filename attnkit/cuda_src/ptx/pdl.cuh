// Programmatic dependent launch (PDL): a kernel that is launched with `pdl` may start while the one before it in the
// stream still runs, to hide the launch's latency. Below compute capability 9.0, or without `pdl`, these do nothing.
#pragma once
#include "base/types.cuh"

namespace ptx {

// Lets the next kernel start, once every block of this one has said so or ended.
INLINE void griddepcontrol_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Waits until the previous kernel has ended and its writes are visible.
INLINE void griddepcontrol_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Both. In a chain of such kernels each starts as soon as there is room for it, and waits for its turn.
INLINE void griddepcontrol_launch_and_wait() {
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
}

// Prefetches aligned multiples of 16 bytes into the L2 cache. That is safe before `griddepcontrol_wait`, because the
// previous kernel's writes go through L2 too, so nothing there can be stale.
INLINE void cp_async_bulk_prefetch(const void* start, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes) : "memory");
#endif
}

// The same for the sector that holds one address, on any card.
INLINE void prefetch_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

}  // namespace ptx
