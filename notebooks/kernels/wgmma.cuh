// The wgmma instruction, for the steps of lesson 7.
#pragma once
#include "accumulators.cuh"
#include "common/shared_tile.cuh"
#include "ptx/sync.cuh"

static_assert(DIM == 128 && BLOCK_KV == 128, "both products use the shape 64 x 128 x 16");
constexpr int WARPGROUP = 4 * WARP, CONSUMER_THREADS = BLOCK_Q / WARP_ROWS * WARP;
using Tile = SharedTile<BLOCK_KV, DIM>;

// A descriptor: where a B operand starts, and how its tile is laid out. It counts in units of 16 bytes.
// `row` is a multiple of 8. Such a row is not swizzled, and the hardware swizzles the rows under it by itself.
INLINE u64 describe(Tile& tile, int row, int column) {
  constexpr u64 TO_NEXT_SLAB = Tile::SLAB_BYTES / 16, TO_NEXT_8_ROWS = 1024 / 16, SWIZZLE_128_BYTES = 1;
  const u32 start = ptx::cvta_shared(&tile(row, column)) / 16;
  return start | TO_NEXT_SLAB << 16 | TO_NEXT_8_ROWS << 32 | SWIZZLE_128_BYTES << 62;
}

// Starts d (64 x 128) = a (64 x 16) * b (16 x 128), or with `adds`, d += a * b. Each warp has 16 rows of d and of a.
// By itself wgmma sums along the rows of b's tile, as the keys need. The values need `Transposed`.
#define EIGHT(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                 "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
template <bool Transposed> INLINE void wgmma(float (&d)[64], const u32* a, u64 b, bool adds) {
  asm volatile(
      "{ .reg .pred adds; setp.ne.b32 adds, %69, 0;\n"
      "  wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16"
      "  {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22,"
      "   %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43,"
      "   %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63},"
      "  {%64, %65, %66, %67}, %68, adds, 1, 1, %70; }"
      : EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24), EIGHT(32), EIGHT(40), EIGHT(48), EIGHT(56)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(adds)), "n"(int(Transposed)));
}
#undef EIGHT

// The compiler does not know that a wgmma uses its registers long after it has started. These keep it from moving any
// other use of them in between.
template <class... Registers> INLINE void begin_products(Registers&... used) {
  (ptx::fence_operand(used.at), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
template <class... Registers> INLINE void wait_for_products(Registers&... used) {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  (ptx::fence_operand(used.at), ...);
}

// Starts out += weights * v.
INLINE void start_values(Accumulators<DIM>& out, Operands<BLOCK_KV>& weights, Tile& v) {
  begin_products(out, weights);
  UNROLL for (int key = 0; key < BLOCK_KV; key += 16)
    wgmma<true>(out.at, weights.from_column(key), describe(v, key, 0), true);
}
