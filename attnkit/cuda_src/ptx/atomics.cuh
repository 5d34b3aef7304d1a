// Atomic additions to global memory, and the accesses with which blocks signal to each other.
#pragma once
#include "base/types.cuh"

namespace ptx {

// Adds four floats. From compute capability 9.0 that takes one instruction.
INLINE void red_add(float4* target, float4 x) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(target), "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w));
#else
  atomicAdd(&target->x, x.x), atomicAdd(&target->y, x.y), atomicAdd(&target->z, x.z), atomicAdd(&target->w, x.w);
#endif
}

// Add one 16-bit float, or two pairs of them. From compute capability 9.0.
INLINE void red_add_f16(void* target, u16 x) {
  asm volatile("red.global.add.noftz.f16 [%0], %1;" ::"l"(target), "h"(x));
}
INLINE void red_add_bf16(void* target, u16 x) {
  asm volatile("red.global.add.noftz.bf16 [%0], %1;" ::"l"(target), "h"(x));
}
INLINE void red_add_v2_f16x2(void* target, u32 x, u32 y) {
  asm volatile("red.global.add.noftz.v2.f16x2 [%0], {%1, %2};" ::"l"(target), "r"(x), "r"(y));
}
INLINE void red_add_v2_bf16x2(void* target, u32 x, u32 y) {
  asm volatile("red.global.add.noftz.v2.bf16x2 [%0], {%1, %2};" ::"l"(target), "r"(x), "r"(y));
}

// A thread that acquires a value sees all that was written before its release.
INLINE u32 ld_acquire(const u32* source) {
  u32 x;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(x) : "l"(source) : "memory");
  return x;
}
INLINE void st_release(u32* target, u32 x) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(target), "r"(x) : "memory");
}

}  // namespace ptx
