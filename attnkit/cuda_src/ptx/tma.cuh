// The tensor memory accelerator (TMA) of Hopper. One thread starts a `cp.async.bulk.tensor`, and TMA copies a whole
// box, a rectangle of an array, between global and shared memory.
#pragma once
#include "ptx/mbarrier.cuh"

namespace ptx {

// The driver's description of an array and of the box that one copy moves; see gpu/abi/tensors.py.
struct alignas(64) TensorMap {
  char opaque[128];
};

// Starts to load the box at these coordinates. Its bytes count towards the barrier `full` as they land.
INLINE void tma_load(void* target, const TensorMap& map, int column, int row, int head, int batch, Mbarrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(cvta_shared(target)),
      "l"(&map), "r"(column), "r"(row), "r"(head), "r"(batch), "r"(cvta_shared(&full))
      : "memory");
}

// The same into all `Blocks` blocks of the cluster, at the same `target` and `full` in each.
template <int Blocks>
INLINE void tma_load_multicast(void* target, const TensorMap& map, int column, int row, int head, int batch,
                               Mbarrier& full) {
  if constexpr (Blocks == 1) tma_load(target, map, column, row, head, batch, full);
  else
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(cvta_shared(target)),
        "l"(&map), "r"(column), "r"(row), "r"(head), "r"(batch), "r"(cvta_shared(&full)), "h"(u16((1 << Blocks) - 1))
        : "memory");
}

// The same for plain bytes, which need no tensor map. Their addresses and their number must be multiples of 16.
INLINE void cp_async_bulk(void* target, const void* source, int bytes, Mbarrier& full) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(cvta_shared(target)), "l"(__cvta_generic_to_global(source)), "r"(bytes), "r"(cvta_shared(&full))
               : "memory");
}

// Starts to store a box to a matrix. Whatever lies past the matrix's edges is dropped.
INLINE void tma_store(const TensorMap& map, int column, int row, const void* source) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, 0, 0}], [%3];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map), "r"(column), "r"(row), "r"(cvta_shared(source))
      : "memory");
}

// Waits until this thread's stores have read their shared memory, which may then be overwritten.
INLINE void tma_store_wait() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

}  // namespace ptx
