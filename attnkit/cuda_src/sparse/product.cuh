// What the tensor-core kernels of factors.cuh share. Each warp has 32 of the slice's columns.
//
// They compute the transposes, such as transpose(q) * d_scores. Eight lanes then hold all 32 sums of a key, so that a
// store or an atomic covers whole lines of 128 bytes. The L2 cache does atomics on those a fifth faster than on halves.
#pragma once
#include "mma/operands.cuh"
#include "sparse/factors.cuh"
#include "wide/rows.cuh"

// Whether this warp has any columns. The last slice may be narrow.
INLINE bool has_columns(const Slice& slice) { return slice.left + warp_index() * WARP < (slice.is_of_k ? DIM : V_DIM); }

// The warp's columns of 16 rows of q or d_out, transposed, as two A operands.
struct WarpColumns {
  OperandFragment<Element> halves[2];

  template <class Tile> INLINE void load(Tile& rows, u32 top) {
    UNROLL for (int i = 0; i < 2; ++i)
      halves[i] =
          load_operand<true>(rows.near(top, warp_index() * WARP + 16 * i, lane() % 8 + lane() / 16 * 8, lane() & 8));
  }
};

// The warp's sums for 16 keys. A thread has four of those keys, and of each, one vector of the accumulator.
struct KeySums {
  Fragment<16> halves[2] = {};

  INLINE void add(const WarpColumns& columns, const OperandFragment<Element>& factors) {
    UNROLL for (int i = 0; i < 2; ++i) add_product(halves[i].registers, columns.halves[i], factors);
  }

  // `c` is from 0 to 3, and stands for the key `fragment_column(c)`.
  INLINE float4 get(int c) { return {halves[0](0, c), halves[0](1, c), halves[1](0, c), halves[1](1, c)}; }
  INLINE void set(int c, float4 x) {
    halves[0](0, c) = x.x, halves[0](1, c) = x.y;
    halves[1](0, c) = x.z, halves[1](1, c) = x.w;
  }
};

// Where that vector lies, given the key's row of the accumulator.
INLINE float4& my_vector(float* row, const Slice& slice) {
  return reinterpret_cast<float4*>(row + slice.first_sum() + threadIdx.x / WARP * WARP)[lane() / QUAD];
}
