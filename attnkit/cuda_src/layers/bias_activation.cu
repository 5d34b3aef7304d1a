// One pass that adds the bias to a BLAS product and applies the activation. Macros: THREADS, and those of the headers.
#include "layers/activation.cuh"
#include "layers/pack.cuh"

using Group = Pack<Element, GATE_GROUP>;
using Sums = Pack<Sum, GATE_GROUP>;

// Without a gate, `out` may be `product`.
extern "C" __global__ __launch_bounds__(THREADS) void bias_activation(const Group* product, const Sums* bias,
                                                                      Group* out, const i64 groups,
                                                                      const int groups_per_row) {
  const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (index >= groups) return;
  auto with_bias = [&](int part) {
    const Group stored = product[index * (1 + IS_GATED) + part];
    Sums sums = bias[index % groups_per_row * (1 + IS_GATED) + part];
    UNROLL for (int i = 0; i < GATE_GROUP; ++i) sums.data[i] += stored.data[i];
    return sums;
  };
  Sums sums = with_bias(0), ups = with_bias(IS_GATED);
  UNROLL for (int i = 0; i < GATE_GROUP; ++i) sums.data[i] = activation(sums.data[i], ups.data[i]);
  out[index] = sums.as<Element>();
}
