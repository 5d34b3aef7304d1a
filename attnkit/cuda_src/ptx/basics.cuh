// Single instructions on addresses and floats. Each wrapper in ptx/ is named after its PTX instruction.
#pragma once
#include "base/types.cuh"

namespace ptx {

// A pointer into shared memory, as the 32-bit address that PTX instructions take.
INLINE u32 cvta_shared(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Conversions. As in PTX, a name has the result's type first, and then the source's.
INLINE float cvt_f32_f16(u16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

INLINE float2 cvt_f32x2_f16x2(u32 bits) {
  float2 x;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(x.x), "=f"(x.y) : "r"(bits));
  return x;
}

INLINE u16 cvt_f16_f32(float x) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

// These two round a pair in one instruction, from compute capability 8.0.
INLINE u32 cvt_f16x2_f32(float low, float high) {
  u32 bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

INLINE u32 cvt_bf16x2_f32(float low, float high) {
  u32 bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

// 2^x in one instruction, to about 2 units in the last place.
INLINE float ex2_approx(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// 1/x in one instruction, to 1 unit in the last place.
INLINE float rcp_approx(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

}  // namespace ptx
