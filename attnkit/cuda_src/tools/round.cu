// Rounds a contiguous array of float32 to 16 bits, at the speed of memory. Macros: ELEMENT, THREADS.
#include "common/element.cuh"

// A thread does four numbers, in one load and one store if it has all four.
extern "C" __global__ __launch_bounds__(THREADS) void round_floats(
    const float* source, Element* target, const i64 count) {
  const i64 first = 4 * (i64(blockIdx.x) * THREADS + threadIdx.x);
  if (first + 4 <= count) {
    const float4 x = *reinterpret_cast<const float4*>(source + first);
    auto bits = [](float value) { return Element(value).bits; };
    *reinterpret_cast<ushort4*>(target + first) = {bits(x.x), bits(x.y), bits(x.z), bits(x.w)};
  } else {
    for (i64 i = first; i < count; ++i) target[i] = Element(source[i]);
  }
}
