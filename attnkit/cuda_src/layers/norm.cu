// LayerNorm or RMSNorm of many rows, at the speed of memory. Macros: THREADS, and those of the headers.
#include "layers/norm.cuh"
#include "ptx/pdl.cuh"
#include "ptx/prefetch.cuh"

extern "C" __global__ __launch_bounds__(THREADS) void normalise(const Norm norm, Stored* out, const i64 rows) {
  const i64 row = i64(blockIdx.x) * (THREADS / ROW_THREADS) + threadIdx.x / ROW_THREADS;
  if (WIDTH % 4 == 0 && blockIdx.x == 0 && threadIdx.x < (NORM == LAYER_NORM ? 2 : 1))
    ptx::cp_async_bulk_prefetch(threadIdx.x ? norm.bias : norm.weight, WIDTH * sizeof(Sum));
  ptx::griddepcontrol_launch_and_wait();
  if (row < rows) normalise_row(out + row * PACKS, norm, row, true);
}
