// Turns the integers in which `key_mass` was summed into floats; see sums.cuh. Macro: THREADS.
#include "stats/sums.cuh"

extern "C" __global__ __launch_bounds__(THREADS) void convert_key_mass(const Stats stats, i64 count) {
  const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (index >= count) return;
  const u64* limbs = stats.limbs + index * LIMBS;
  const Sum step = 1 / Sum(stats.one), rest = LIMBS > 1 ? i64(limbs[LIMBS - 1]) * step : 0;
  stats.key_mass[index] = limbs[0] & NAN_BIT ? not_a_number() : (limbs[0] + rest) * step;
}
