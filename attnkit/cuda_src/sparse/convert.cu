// Scales the accumulator of factors.cuh, and rounds it into d_k and d_v. A warp does each key.
#include "sparse/factors.cuh"

extern "C" __global__ __launch_bounds__(THREADS) void convert_sums(const Params p, const Backward b,
                                                                   const Accumulator* all, const double k_factor) {
  const u32 index = blockIdx.x * (THREADS / WARP) + warp_index(), head_index = index / p.kv_len;
  const int kv_heads = p.heads / p.group, batch = head_index / kv_heads, head = head_index % kv_heads;
  if (batch >= p.batch) return;
  const Accumulator* sums = all + i64(index) * (DIM + V_DIM);
  auto store = [&](const Tensor<Element>& gradient, const Accumulator* from, int columns, Accumulator factor) {
    for (int column = lane(); column < columns; column += WARP)
      gradient.of(batch, head)(index % p.kv_len, column) = Element(Sum(from[place_of_column(column)] * factor));
  };
  store(b.d_k, sums, p.dim, k_factor);
  store(b.d_v, sums + DIM, p.v_dim, p.dropout_rescale);
}
