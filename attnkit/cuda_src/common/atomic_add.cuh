// Atomic additions to one sum, or to four that are aligned, in any dtype. 16 bits need compute capability 9.0.
#pragma once
#include "common/numbers.cuh"
#include "ptx/atomics.cuh"

INLINE void atomic_add(double* sum, double term) { atomicAdd(sum, term); }
INLINE void atomic_add(float* sum, float term) { atomicAdd(sum, term); }
INLINE void atomic_add(float16* sum, float term) { ptx::red_add_f16(sum, float16(term).bits); }
INLINE void atomic_add(bfloat16* sum, float term) { ptx::red_add_bf16(sum, bfloat16(term).bits); }

INLINE void atomic_add(float* sums, float4 terms) { ptx::red_add(reinterpret_cast<float4*>(sums), terms); }
INLINE void atomic_add(float16* sums, float4 terms) {
  ptx::red_add_v2_f16x2(sums, float16::pair(terms.x, terms.y), float16::pair(terms.z, terms.w));
}
INLINE void atomic_add(bfloat16* sums, float4 terms) {
  ptx::red_add_v2_bf16x2(sums, bfloat16::pair(terms.x, terms.y), bfloat16::pair(terms.z, terms.w));
}
