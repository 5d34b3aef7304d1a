// wgmma, Hopper's asynchronous matrix instruction: d (64 x Width) += a (64 x 16) * b (16 x Width). Four warps, a
// warpgroup, start it together, and carry on while the tensor cores work.
#pragma once
#include "ptx/basics.cuh"
#include "ptx/sync.cuh"

namespace ptx {

constexpr int WARPGROUP = 4 * WARP;

// A matrix descriptor: where an operand lies in shared memory. Ours have 128-byte rows, swizzled in groups of 8.
struct Descriptor {
  // In a cluster, the top bits of a shared address hold the block's rank. They must not spill into the next field.
#if defined(CLUSTER) && CLUSTER > 1
  static constexpr u32 ADDRESS_MASK = 0x3ffff;
#else
  static constexpr u32 ADDRESS_MASK = ~0u;
#endif
  u32 low;

  INLINE Descriptor(const void* start, int slab_bytes)
      : low((cvta_shared(start) & ADDRESS_MASK) / 16 + (slab_bytes / 16 << 16)) {}
  INLINE Descriptor operator+(int bytes) const {
    Descriptor moved = *this;
    moved.low += bytes / 16;
    return moved;
  }
  INLINE u64 bits() const {
    constexpr u64 BYTES_PER_8_ROWS = 1024, SWIZZLE_128 = 1;
    return low | BYTES_PER_8_ROWS / 16 << 32 | SWIZZLE_128 << 62;
  }
};

// The descriptor of an operand that is not swizzled. It is made of core matrices, each 8 adjacent rows of 16 bytes.
// Here those lie one under another, and then the next 16 bytes of every row start `column_bytes` further on.
struct UnswizzledDescriptor {
  u32 low;

  INLINE UnswizzledDescriptor(const void* start, int column_bytes)
      : low(cvta_shared(start) / 16 + (column_bytes / 16 << 16)) {}
  INLINE UnswizzledDescriptor operator+(int bytes) const {
    UnswizzledDescriptor moved = *this;
    moved.low += bytes / 16;
    return moved;
  }
  INLINE u64 bits() const {
    constexpr u64 BYTES_PER_8_ROWS = 128;
    return low | BYTES_PER_8_ROWS / 16 << 32;
  }
};

template <int Width> struct Wgmma;
template <int Width> struct Wgmma8Bit;
#include "generated/wgmma_shapes.cuh"  // a .cuh.in file, filled in for each width by gpu/codegen/wgmma.py

// A batch of wgmma instructions starts with the fence, which orders them after earlier accesses to their registers.
// It ends with the commit, which makes it a group that can be waited for.
INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most the newest `Running` committed groups are unfinished.
template <int Running> INLINE void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Running) : "memory");
}

}  // namespace ptx
