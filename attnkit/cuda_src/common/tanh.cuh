// tanh for a variant's scores, to about 3 units in the last place. The hardware's `tanh.approx` is too rough for `lse`.
//
// A small argument takes a polynomial, and a large one an exponential and a reciprocal. A thread computes both and
// picks one, unless its warp has found that all its arguments are small. That is usual under a softcap.
#pragma once
#include "ptx/basics.cuh"

namespace numpy {

struct Tanh {
  static constexpr float small_limit = 0.6f;
  bool all_small = false;    // the result is the same, from a third of the instructions
  float* largest = nullptr;  // if it is given, it collects the largest magnitude of any argument

  INLINE double operator()(double x) const { return tanh(x); }
  INLINE float operator()(float x) const {
    if (largest) *largest = fmaxf(*largest, fabsf(x));
    const float square = __fmul_rn(x, x);
    float series = 0.0156126358f;  // a minimax fit of (tanh(x) - x) / x^3
    series = fmaf(series, square, -0.0522118099f);
    series = fmaf(series, square, 0.133131161f);
    series = fmaf(series, square, -0.333325982f);
    const float if_small = fmaf(__fmul_rn(series, square), x, x);
    const float if_large = fmaf(-2.f, ptx::rcp_approx(ptx::ex2_approx(fabsf(x) * 2.88539008f) + 1), 1.f);  // 2 / ln 2
    return all_small || fabsf(x) < small_limit ? if_small : copysignf(if_large, x);
  }
};

}  // namespace numpy
