// A float32 split into two float16 parts, for the tensor cores: x = (high + low / 2048) * scale.
//
// The parts hold 23 bits between them. The per-tile scale is a power of two that puts the tile's largest magnitude just
// under 2^15, so a tile may lie anywhere in float32's range. A number under 2^-28 of that largest one loses bits: the
// error of a split is at most the larger of 2^-23 * |x| and 2^-36 * scale.
#pragma once
#include "common/reduce.cuh"
#include "mma/loader.cuh"
#include "mma/operands.cuh"

constexpr float LOW_SCALE = 2048;  // so that the low part becomes subnormal no sooner than the high part

struct SplitPair {
  u32 high, low;
};

INLINE SplitPair split(float first, float second) {
  const u32 high = float16::pair(first, second);
  const float2 kept = ptx::cvt_f32x2_f16x2(high);
  return {high, float16::pair((first - kept.x) * LOW_SCALE, (second - kept.y) * LOW_SCALE)};
}

// The scale of an array's latest tile. It covers the earlier tiles too, so like a row's maximum it only grows.
struct TileScale {
  float amax = 0;                   // the largest magnitude so far
  float min_column_amax = -LOWEST;  // the smallest nonzero amax that this thread has seen in its part of a column

  INLINE int exponent() const { return max(int(__float_as_uint(amax) >> 23) - 127 - 14, -126); }
  INLINE float value() const { return __uint_as_float(127 + exponent() << 23); }
  INLINE float inverse() const { return __uint_as_float(127 - exponent() << 23); }
};

// A tile is loaded as float32, and then overwritten by its two parts.
template <int Rows, int Columns> union SplitTile {
  SharedTile<Rows, Columns, float> unsplit;
  struct {
    SharedTile<Rows, Columns, float16> high, low;
  } parts;
};

struct alignas(16) Vector {
  float data[VECTOR_SIZE];
};

template <class Wide, class T> INLINE Wide& as(T& first) { return reinterpret_cast<Wide&>(first); }

// The whole block waits for the tile that it is loading, updates the scale, and splits the tile in place.
// `warp_amax` is scratch space in shared memory.
template <int Rows, int Columns>
INLINE void finish_loading(SplitTile<Rows, Columns>& tile, TileScale& scale, float (&warp_amax)[THREADS / WARP]) {
  static_assert(Rows % ROWS_AT_ONCE == 0);
  constexpr int STEPS = Rows / ROWS_AT_ONCE, SLABS = ceil_div(Columns, SLAB_COLUMNS);
  Vector vectors[SLABS][STEPS];
  float amax = scale.amax;
  ptx::cp_async_wait_all();  // a thread reads only what it copied, so this needs no barrier
  UNROLL for (int slab = 0; slab < SLABS; ++slab) {
    float column_amax[VECTOR_SIZE] = {};
    UNROLL for (int step = 0; step < STEPS; ++step) {
      const Vector vector = vectors[slab][step] = as<Vector>(my_vector(tile.unsplit, step * ROWS_AT_ONCE, slab));
      UNROLL for (int i = 0; i < VECTOR_SIZE; ++i) column_amax[i] = fmaxf(column_amax[i], fabsf(vector.data[i]));
    }
    UNROLL for (const float x : column_amax) {
      amax = fmaxf(amax, x);
      if (x > 0) scale.min_column_amax = fminf(scale.min_column_amax, x);
    }
  }

  // Positive floats sort as their bits do, and a warp can take the maximum of integers in one instruction.
  auto across_warp = [](float x) { return __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(x))); };
  amax = across_warp(amax);
  if (lane() == 0) warp_amax[threadIdx.x / WARP] = amax;
  __syncthreads();
  scale.amax = across_warp(warp_amax[lane() % (THREADS / WARP)]);

  const float inverse_scale = scale.inverse();
  UNROLL for (int slab = 0; slab < SLABS; ++slab)
    UNROLL for (int step = 0; step < STEPS; ++step) {
      const float* x = vectors[slab][step].data;
      const SplitPair front = split(x[0] * inverse_scale, x[1] * inverse_scale);
      const SplitPair back = split(x[2] * inverse_scale, x[3] * inverse_scale);
      as<u64>(my_vector(tile.parts.high, step * ROWS_AT_ONCE, slab)) = front.high | u64(back.high) << 32;
      as<u64>(my_vector(tile.parts.low, step * ROWS_AT_ONCE, slab)) = front.low | u64(back.low) << 32;
    }
  __syncthreads();
}

struct SplitOperand {
  OperandFragment<float16> high, low;
};

// Splits a thread's 8 accumulators into an A operand. They must have been divided by their scale already.
INLINE SplitOperand split_operand(const float* numbers) {
  SplitOperand operand;
  UNROLL for (int i = 0; i < 4; ++i) {
    const SplitPair pair = split(numbers[2 * i], numbers[2 * i + 1]);
    operand.high.registers[i] = pair.high;
    operand.low.registers[i] = pair.low;
  }
  return operand;
}

// The accumulators of a 16 x 16 product of split operands. It leaves out low * low, which is too small to matter.
struct SplitSums {
  float high[8], cross[8];

  INLINE void add(const SplitOperand& a, const SplitOperand& b, bool first) {
    if (first) UNROLL for (int i = 0; i < 8; ++i) cross[i] = 0;
    add_product(cross, a.high, b.low);
    add_product(cross, a.low, b.high);
    // Tensor cores round towards zero, which would bias a running sum. So the main term is summed outside them.
    float product[8] = {};
    add_product(product, a.high, b.high);
    UNROLL for (int i = 0; i < 8; ++i) high[i] = first ? product[i] : high[i] + product[i];
  }
  INLINE float operator[](int i) const { return fmaf(cross[i], 1 / LOW_SCALE, high[i]); }
};
