// The four dtypes under their NumPy names. The 16-bit ones are only for storage: arithmetic is done in float32.
#pragma once
#include "common/warp.cuh"
#include "ptx/basics.cuh"

using float64 = double;
using float32 = float;
using int8 = signed char;  // the codes of a quantized KV cache
template <class T> constexpr bool is_int8 = false;
template <> constexpr bool is_int8<int8> = true;

struct float16 {
  u16 bits;

  float16() = default;
  INLINE explicit float16(float x) : bits(ptx::cvt_f16_f32(x)) {}
  INLINE operator float() const { return ptx::cvt_f32_f16(bits); }
  static INLINE u32 pair(float low, float high) { return ptx::cvt_f16x2_f32(low, high); }
  static INLINE float2 from_pair(u32 bits) { return ptx::cvt_f32x2_f16x2(bits); }
};

template <class T> constexpr bool is_float16 = false;
template <> constexpr bool is_float16<float16> = true;

// A bfloat16 is the upper half of a float32.
struct bfloat16 {
  u16 bits;

  bfloat16() = default;
  INLINE explicit bfloat16(float x) {
#if __CUDA_ARCH__ >= 800
    bits = pair(x, 0);
#else
    const u32 wide = __float_as_uint(x);
    bits = x != x ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // to nearest, ties to even
#endif
  }
  INLINE operator float() const { return __uint_as_float(u32(bits) << 16); }
  static INLINE u32 pair(float low, float high) { return ptx::cvt_bf16x2_f32(low, high); }
  static INLINE float2 from_pair(u32 bits) { return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000)}; }
};

// The type in which arithmetic on T is done, and its most negative finite value.
template <class T> struct Arithmetic {
  using type = float;
  static constexpr float lowest = -0x1.fffffep127f;
};
template <> struct Arithmetic<double> {
  using type = double;
  static constexpr double lowest = -0x1.fffffffffffffp1023;
};

constexpr float LOG2_E = 1.44269504088896f;

INLINE float minus_infinity() { return __uint_as_float(0xff800000); }
INLINE float not_a_number() { return __uint_as_float(0x7fc00000); }

__host__ __device__ constexpr int ceil_div(int count, int step) { return (count + step - 1) / step; }
