// out = activation(x * transpose(weight) + bias), for the few rows of a step of generation.
// Macros: ROWS, which a warp takes at once; THREADS; and those of the headers.
//
// With so few rows this is a matrix-vector product, and all that counts is how soon the weights arrive. A warp takes
// one output's weights, and prefetches them while the previous kernel, which makes x, is still running.
#include "common/reduce.cuh"
#include "layers/activation.cuh"
#include "layers/pack.cuh"
#include "ptx/pdl.cuh"
#include "ptx/prefetch.cuh"

constexpr int WARPS = THREADS / WARP, PACKS_AT_ONCE = ROWS <= 2 ? 4 : 2;

extern "C" __global__ __launch_bounds__(THREADS) void linear_vector(const Pack<Element>* x, const Pack<Element>* weight,
                                                                    const Sum* bias, Element* out, const int rows,
                                                                    const int packs, const int outputs) {
  const u32 groups = ceil_div(rows, ROWS);
  const int top = blockIdx.x % groups * ROWS, output = blockIdx.x / groups * WARPS + warp_index();
  weight += i64(output) * packs;
  if (lane() == 0) ptx::cp_async_bulk_prefetch(weight, packs * sizeof(*weight));
  const Sum my_bias = bias[output];
  ptx::griddepcontrol_launch_and_wait();

  Sum sums[ROWS] = {};
  NO_UNROLL for (int first = lane(); first < packs; first += PACKS_AT_ONCE * WARP) {
    Pack<Element> weights[PACKS_AT_ONCE] = {}, inputs[PACKS_AT_ONCE][ROWS] = {};
    UNROLL for (int i = 0; i < PACKS_AT_ONCE; ++i) {
      if (const int pack = first + i * WARP; pack < packs) {
        weights[i] = weight[pack];
        UNROLL for (int r = 0; r < ROWS; ++r) inputs[i][r] = x[i64(min(top + r, rows - 1)) * packs + pack];
      }
    }
    UNROLL for (int i = 0; i < PACKS_AT_ONCE; ++i)
      UNROLL for (int r = 0; r < ROWS; ++r)
        UNROLL for (int e = 0; e < WIDEST_PACK; ++e) sums[r] += Sum(weights[i].data[e]) * Sum(inputs[i][r].data[e]);
  }

  UNROLL for (int r = 0; r < ROWS; ++r) {
    const Element result(activation(sum_across<WARP>(sums[r]) + my_bias));
    if (lane() == 0 && top + r < rows) out[i64(top + r) * outputs + output] = result;
  }
}
