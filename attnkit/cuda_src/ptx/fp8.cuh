// Conversions to and from 8 bits. e4m3 is the 8-bit float that has 4 bits of exponent and 3 of mantissa.
#pragma once
#include "ptx/basics.cuh"

namespace ptx {

constexpr float E4M3_MAX = 448;
constexpr u32 E4M3_MAX_BITS = 0x7e, E4M3_ONE_BITS = 0x38;  // 0x7f is NaN, and there is no infinity

// Numbers past the largest become the largest.
INLINE u32 cvt_e4m3_f32(float x) {
  u16 bits;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(0.f), "f"(x));
  return bits;
}

INLINE float cvt_f32_e4m3(u32 bits) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(bits)));
  return cvt_f32_f16(halves);
}

// These round four floats to integers, clamp them, and pack them with the first in the lowest byte. NaN gives 0. The
// assembler joins each packing instruction with its two roundings, so the whole takes two instructions.
#define CVT_PACK(name, type)                                                        \
  INLINE u32 name(float a, float b, float c, float d) {                             \
    u32 bytes;                                                                      \
    asm("{ .reg .b32 high; cvt.pack.sat." type ".s32.b32 high, %4, %3, 0;"          \
        "  cvt.pack.sat." type ".s32.b32 %0, %2, %1, high; }"                       \
        : "=r"(bytes)                                                               \
        : "r"(__float2int_rn(a)), "r"(__float2int_rn(b)), "r"(__float2int_rn(c)), "r"(__float2int_rn(d))); \
    return bytes;                                                                   \
  }
CVT_PACK(cvt_pack_u8, "u8")
CVT_PACK(cvt_pack_s8, "s8")
#undef CVT_PACK

// An 8-bit integer cannot hold NaN, so its scale must. Unlike fmaxf, this gives NaN if either number is.
INLINE float max_nan(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

}  // namespace ptx
