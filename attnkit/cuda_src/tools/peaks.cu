// Microbenchmarks that measure the card's peak bandwidth and arithmetic, for the roofline.
// Macros: THREADS; STEPS, the length of each loop.
#include "base/types.cuh"

extern "C" __global__ void read_memory(const uint4* words, i64 count, u32* sink) {
  u32 bits = 0;
  _Pragma("unroll 8") for (i64 i = blockIdx.x * THREADS + threadIdx.x; i < count; i += i64(gridDim.x) * THREADS) {
    const uint4 x = words[i];
    bits ^= x.x ^ x.y ^ x.z ^ x.w;
  }
  if (bits == 1) *sink = bits;  // so that the compiler cannot drop the loads
}

// Keeps the GPU busy while the host queues what is to be timed.
extern "C" __global__ void hold(i64 cycles) {
  for (const i64 start = clock64(); clock64() - start < cycles;) {}
}

// Uses the results, so that the compiler cannot drop the work that made them.
template <class T, int Count> INLINE void keep(const T (&results)[Count], T* sink) {
  T total = 0;
  UNROLL for (int i = 0; i < Count; ++i) total += results[i];
  if (total == -1) *sink = total;
}

// Each of the kernels below has enough independent sums to hide its instruction's latency.
template <class T> INLINE void multiply_add(T* sink) {
  T sums[16];
  UNROLL for (int i = 0; i < 16; ++i) sums[i] = threadIdx.x + i;
  _Pragma("unroll 16") for (int step = 0; step < STEPS; ++step)
    UNROLL for (int i = 0; i < 16; ++i) sums[i] = fma(sums[i], sums[i], T(0.125));
  keep(sums, sink);
}

extern "C" __global__ void peak_float32(float* sink) { multiply_add(sink); }
extern "C" __global__ void peak_float64(double* sink) { multiply_add(sink); }

constexpr u32 FLOAT16_ONES = 0x3c003c00;  // two in one register

#if __CUDA_ARCH__ >= 800
#include "ptx/mma.cuh"

extern "C" __global__ void peak_mma(float* sink) {
  const u32 a[4] = {FLOAT16_ONES, FLOAT16_ONES, FLOAT16_ONES, FLOAT16_ONES}, b[2] = {FLOAT16_ONES, FLOAT16_ONES};
  float sums[8 * 4];
  UNROLL for (int i = 0; i < 8 * 4; ++i) sums[i] = threadIdx.x + i;
  _Pragma("unroll 4") for (int step = 0; step < STEPS; ++step)
    UNROLL for (int i = 0; i < 8; ++i) ptx::mma_sync_f16(sums + 4 * i, a, b);
  keep(sums, sink);
}
#endif

#if __CUDA_ARCH__ == 900
#include "ptx/wgmma.cuh"

// `multiply(sums, tile, i)` starts a wgmma on the `i`th 32 bytes of each row of the tile.
template <class T, class Multiply> INLINE void multiply_tiles(T* sink, Multiply multiply) {
  __shared__ __align__(1024) u32 tile[256 * 32];  // 256 rows of 128 bytes
  for (int i = threadIdx.x; i < 256 * 32; i += THREADS) tile[i] = FLOAT16_ONES;
  __syncthreads();
  T sums[128] = {};
  NO_UNROLL for (int step = 0; step < STEPS; step += 16) {
    ptx::fence_operand(sums);
    ptx::wgmma_fence();
    UNROLL for (int i = 0; i < 16; ++i) multiply(sums, tile, i % 4);
    ptx::wgmma_commit_group();
    ptx::wgmma_wait_group<0>();
    ptx::fence_operand(sums);
  }
  keep(sums, sink);
}

extern "C" __global__ __launch_bounds__(THREADS) void peak_wgmma(float* sink) {
  multiply_tiles(sink, [](auto& sums, const auto& tile, int i) {
    const ptx::Descriptor start(tile, sizeof(tile));
    ptx::Wgmma<256>::mma_async_ss(sums, start, start + i * 32, true);
  });
}

// int8 and e4m3 have the same peak.
extern "C" __global__ __launch_bounds__(THREADS) void peak_wgmma_8_bit(int* sink) {
  multiply_tiles(sink, [](auto& sums, const auto& tile, int i) {
    const ptx::UnswizzledDescriptor start(tile, 256 * 16);
    ptx::Wgmma8Bit<256>::mma_async_s8(sums, start, start + i * 256 * 32, true);
  });
}
#endif
