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

}  // namespace ptx
