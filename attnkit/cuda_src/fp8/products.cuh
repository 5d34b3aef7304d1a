// The two 8-bit products of a block. hopper/products.cuh has the 16-bit ones.
#pragma once
#include "fp8/blocks.cuh"
#include "fp8/softmax.cuh"
#include "ptx/wgmma.cuh"

constexpr int WGMMA_DEPTH = 32;

// The descriptor of a tile's rows from `row` on, at that depth.
template <int Rows, int Depth>
INLINE ptx::UnswizzledDescriptor describe(const ByteTile<Rows, Depth>& tile, int depth, int row = 0) {
  return ptx::UnswizzledDescriptor(&tile, sizeof(tile.columns[0])) + (depth / 16 * Rows + row) * sizeof(uint4);
}

// The integer dot products of 64 queries with a block of keys.
struct Dots : Fragment<BLOCK_KV, int> {
  INLINE void start(const QueryBlock& q, const KeyBlock& k) {
    ptx::wgmma_fence();
    UNROLL for (int d = 0; d < DIM; d += WGMMA_DEPTH)
      ptx::Wgmma8Bit<BLOCK_KV>::mma_async_s8(registers, describe(q.codes, d), describe(k.codes, d), d > 0);
    ptx::wgmma_commit_group();
  }

  INLINE Fragment<BLOCK_KV> times_scales_of(const KeyBlock& k) const {
    Fragment<BLOCK_KV> scaled;
    UNROLL for (int i = 0; i < BLOCK_KV / 2; ++i) scaled.registers[i] = registers[i];
    UNROLL for (int c = 0; c < scaled.COLUMNS; c += 4) {
      const float4 scales = k.scales[c + lane_in_quad()];
      UNROLL for (int r = 0; r < 2; ++r) {
        scaled(r, c) *= scales.x, scaled(r, c + 1) *= scales.y;
        scaled(r, c + 2) *= scales.z, scaled(r, c + 3) *= scales.w;
      }
    }
    return scaled;
  }
};

// One block's weights * v, for `Width` columns of the result from `First` on. Column V_DIM is the sum of the weights.
//
// The tensor cores' accumulator is too narrow for long sums: once it is 2^13 times a term, that term is lost. So it
// starts from 0 for each block, and is then added to a true float32 sum. That is two-level accumulation.
template <int First, int Width> struct BlockProduct : Fragment<Width> {
  INLINE void start(Weights<BLOCK_KV>& weights, const ValueBlock& v) {
    ptx::fence_operand(weights.registers);
    ptx::wgmma_fence();
    UNROLL for (int d = 0; d < BLOCK_KV; d += WGMMA_DEPTH)
      ptx::Wgmma8Bit<Width>::mma_async_e4m3(this->registers, weights.registers + d / 8,
                                            describe(v.codes, d, First), d > 0);
    ptx::wgmma_commit_group();
  }

  INLINE void add_to(Fragment<V_DIM>& out, BlockSoftmax& softmax, float v_scale) {
    this->each([&](float x, int r, int c) {
      c += First / QUAD;
      if (c < out.COLUMNS) out(r, c) = fmaf(x, softmax.factor[r] * v_scale, out(r, c));
      else if (c == out.COLUMNS) softmax.row_sum[r] = fmaf(x, softmax.factor[r], softmax.row_sum[r]);
    });
  }
};
