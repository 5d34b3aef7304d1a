// The activation of a linear layer. Macro: ACTIVATION.
//
// SwiGLU is silu(gate) * up, for two outputs of the product. The weights are interleaved, GATE_GROUP gates and then
// their GATE_GROUP ups, so that one thread has both. The result is half as wide as the product.
#pragma once
#include "common/element.cuh"

enum Activation { NONE, TANH, EXACT, SWIGLU };  // the middle two are forms of GELU
constexpr bool IS_GATED = ACTIVATION == SWIGLU;
constexpr int GATE_GROUP = 8;

// x / (1 + 2^exponent).
INLINE Sum times_logistic(Sum x, Sum exponent) {
  if constexpr (sizeof(Sum) == 8) return x / (1 + exp2(exponent));
  return x * ptx::rcp_approx(1 + ptx::ex2_approx(exponent));
}

// Only SwiGLU looks at `up`.
INLINE Sum activation(Sum x, Sum up) {
  constexpr double LOG2_OF_E = 1.4426950408889634;
  if constexpr (ACTIVATION == NONE) return x;
  if constexpr (ACTIVATION == SWIGLU) return times_logistic(x, x * Sum(-LOG2_OF_E)) * up;
  if constexpr (ACTIVATION == EXACT) return Sum(0.5) * x * (1 + erf(x * Sum(0.7071067811865476)));
  // (1 + tanh(u)) / 2 is 1 / (1 + exp(-2 u)), which stays accurate where it is small.
  constexpr double FACTOR = -2 * 0.7978845608028654 * LOG2_OF_E;  // the second factor is sqrt(2 / pi)
  return times_logistic(x, x * (Sum(FACTOR) + Sum(FACTOR * 0.044715) * (x * x)));
}
