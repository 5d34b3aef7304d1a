// A warpgroup's asynchronous matrix products on shared tiles: how to start them, and how to wait for them.
#pragma once
#include "common/shared_tile.cuh"
#include "fragments/fragment.cuh"
#include "ptx/wgmma.cuh"

constexpr int WARPGROUP_ROWS = 64;  // the height of every wgmma

// A fragment rounded to 16 bits. Every four registers are the A operand of one wgmma, with no shuffle needed.
template <int Width> struct PackedFragment {
  u32 registers[Width / 4];

  INLINE void round_from(const Fragment<Width>& wide) {
    UNROLL for (int i = 0; i < Width / 4; ++i)
      registers[i] = Element::pair(wide.registers[2 * i], wide.registers[2 * i + 1]);
  }
};

// The matrix descriptor of a tile, from `column` on. SharedTile's swizzle is the one that wgmma reads and TMA writes.
template <class Tile> INLINE ptx::Descriptor describe(const Tile& tile, int column = 0) {
  const int bytes = column / SLAB_COLUMNS * tile.SLAB_BYTES + column % SLAB_COLUMNS * sizeof(Element);
  return ptx::Descriptor(&tile, tile.SLAB_BYTES) + bytes;
}

// Starts result = a * transpose(b), or with `adds`, result += a * transpose(b).
template <int Width, int Depth>
INLINE void start_product_transposed(Fragment<Width>& result, const SharedTile<WARPGROUP_ROWS, Depth>& a,
                                     const SharedTile<Width, Depth>& b, bool adds = false) {
  ptx::wgmma_fence();
  UNROLL for (int d = 0; d < Depth; d += 16)
    ptx::Wgmma<Width>::mma_async_ss(result.registers, describe(a, d), describe(b, d), adds || d > 0);
  ptx::wgmma_commit_group();
}

// Starts result += a * b.
template <int Width, int Depth>
INLINE void start_adding_product(Fragment<Width>& result, PackedFragment<Depth>& a, const SharedTile<Depth, Width>& b) {
  ptx::fence_operand(result.registers);
  ptx::fence_operand(a.registers);
  ptx::wgmma_fence();
  UNROLL for (int d = 0; d < Depth; d += 16)
    ptx::Wgmma<Width>::mma_async_rs(result.registers, a.registers + d / 4, describe(b) + d * b.ROW_BYTES);
  ptx::wgmma_commit_group();
}

// The same with `a` in shared memory.
template <int Width, int Depth>
INLINE void start_adding_product(Fragment<Width>& result, const SharedTile<WARPGROUP_ROWS, Depth>& a,
                                 const SharedTile<Depth, Width>& b) {
  ptx::fence_operand(result.registers);
  ptx::wgmma_fence();
  UNROLL for (int d = 0; d < Depth; d += 16)
    ptx::Wgmma<Width>::mma_async_ss_mn_major(result.registers, describe(a, d), describe(b) + d * b.ROW_BYTES);
  ptx::wgmma_commit_group();
}

// Waits for all products but the newest `Running`. Pass the fragments that the finished ones used, so that the compiler
// does not touch them any earlier.
template <int Running, class... Fragments> INLINE void finish_products(Fragments&... finished) {
  ptx::wgmma_wait_group<Running>();
  (ptx::fence_operand(finished.registers), ...);
}
