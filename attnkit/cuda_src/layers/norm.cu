// LayerNorm or RMSNorm of many rows, at the speed of memory. Macros: THREADS, and those of the headers.
#include "layers/norm.cuh"
#include "ptx/pdl.cuh"

extern "C" __global__ __launch_bounds__(THREADS) void normalise(const Norm norm, Stored* out, const i64 rows) {
  const i64 row = i64(blockIdx.x) * (THREADS / ROW_THREADS) + threadIdx.x / ROW_THREADS;
  prefetch_weights(norm);
  ptx::griddepcontrol_launch_and_wait();
  if (row < rows) normalise_row(out + row * PACKS, norm, row, true);
}
