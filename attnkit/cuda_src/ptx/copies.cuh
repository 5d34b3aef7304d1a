// Copies from global to shared memory that run while the thread goes on.
#pragma once
#include "ptx/barriers.cuh"

namespace ptx {

// The driver's description of an array and of the box that one copy moves; see gpu/tensor_map.py.
struct alignas(64) TensorMap {
  char opaque[128];
};

// The copy engine (TMA) moves one box, and counts its bytes in at `filled`.
INLINE void copy_box(void* target, const TensorMap& map, int column, int row, int head, int batch,
                     Barrier& filled) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(target)),
      "l"(&map), "r"(column), "r"(row), "r"(head), "r"(batch), "r"(shared_address(&filled))
      : "memory");
}

// One thread moves 4, 8 or 16 aligned bytes, or writes zeros without reading.
template <int Bytes> INLINE void copy_or_zero(void* target, const void* source, bool copy) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(target)), "l"(source),
               "n"(Bytes), "r"(copy ? Bytes : 0)
               : "memory");
}

INLINE void wait_for_own_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace ptx
