// Reductions by shuffle, within each aligned group of `Lanes` lanes of a warp. Every lane gets the result.
#pragma once
#include "ptx/basics.cuh"

template <int Lanes, class T> INLINE T max_across(T x) {
  UNROLL for (int step = 1; step < Lanes; step *= 2) x = fmax(x, __shfl_xor_sync(ALL_LANES, x, step));
  return x;
}

template <int Lanes, class T> INLINE T sum_across(T x) {
  UNROLL for (int step = 1; step < Lanes; step *= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
  return x;
}
