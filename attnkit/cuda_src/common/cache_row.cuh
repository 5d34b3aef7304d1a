// Storing one row of a KV cache.
#pragma once
#include "common/element.cuh"
#include "common/reduce.cuh"
#include "common/tensors.cuh"

// A warp copies one row. For an 8-bit cache it quantizes the row, with a scale of its largest magnitude over 127. A row
// that is not finite gets an infinite scale, and so reads back as NaN.
template <class Stored>
INLINE void write_cache_row(Matrix<Stored> to, float* scale_to, Matrix<const Element> from, int columns) {
  float scale = 0;
  if constexpr (is_int8<Stored>) {
    for (int column = lane(); column < columns; column += WARP) {
      const float x = from(0, column);
      scale = fmaxf(scale, x == x ? fabsf(x) : -minus_infinity());
    }
    scale = max_across<WARP>(scale) / 127;
    if (lane() == 0) *scale_to = scale;
  }
  for (int column = lane(); column < columns; column += WARP) {
    if constexpr (is_int8<Stored>) {
      const float steps = float(from(0, column)) / scale;
      to(0, column) = Stored(isfinite(steps) ? fminf(fmaxf(rintf(steps), -127), 127) : 0);
    } else {
      to(0, column) = Stored(from(0, column));
    }
  }
}
