// A kernel describes its dynamic shared memory once, as a struct. The host reads the size from the binary.
#pragma once
#include "ptx/basics.cuh"

#define NEEDS_SHARED_MEMORY(Layout) extern "C" { __device__ u32 dynamic_shared_bytes = sizeof(Layout); }

template <class Layout> INLINE Layout& shared_memory() {
  extern __shared__ __align__(1024) char bytes[];
  return *reinterpret_cast<Layout*>(bytes);
}
