// LayerNorm of x + residual. Macros: WIDTH; PACK, which divides it; HAS_RESIDUAL; THREADS; ROW_THREADS, the threads
// that share a row, which are a warp or the whole block.
//
// It is bound by memory, so a row is read once and held in registers, and its sums are taken by shuffles.
#include "common/reduce.cuh"
#include "layers/pack.cuh"
#include "ptx/pdl.cuh"
#include "ptx/prefetch.cuh"

using Stored = Pack<Element, PACK>;
using Values = Pack<Sum, PACK>;
constexpr int PACKS = WIDTH / PACK, THREAD_PACKS = ceil_div(PACKS, ROW_THREADS);
constexpr bool IS_HELD = THREAD_PACKS * sizeof(Values) <= 256;  // in registers; a longer row is read for each pass

// Calls visit(slot, pack) for each of this thread's packs of the row.
template <class Visit> INLINE void each_pack(Visit visit) {
#pragma unroll(IS_HELD ? THREAD_PACKS : 1)
  for (int slot = 0; slot < THREAD_PACKS; ++slot) {
    const int pack = slot * ROW_THREADS + threadIdx.x % ROW_THREADS;
    if (PACKS % ROW_THREADS == 0 || slot < THREAD_PACKS - 1 || pack < PACKS) visit(slot, pack);
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void layer_norm(const Stored* x, const Stored* residual,
                                                                 const Values* weight, const Values* bias, Stored* out,
                                                                 Stored* total, const i64 rows, const Sum eps) {
  const i64 row = i64(blockIdx.x) * (THREADS / ROW_THREADS) + threadIdx.x / ROW_THREADS, start = row * PACKS;
  if (WIDTH % 4 == 0 && blockIdx.x == 0 && threadIdx.x < 2)
    ptx::cp_async_bulk_prefetch(threadIdx.x ? bias : weight, WIDTH * sizeof(Sum));
  ptx::griddepcontrol_launch_and_wait();
  if (row >= rows) return;

  auto read = [&](int pack) {
    const Stored first = x[start + pack], second = HAS_RESIDUAL ? residual[start + pack] : first;
    Values values = first.as<Sum>();
    if constexpr (HAS_RESIDUAL)
      UNROLL for (int i = 0; i < PACK; ++i) values.data[i] += second.data[i];
    return values;
  };
  Values held[IS_HELD ? THREAD_PACKS : 1];
  if constexpr (IS_HELD) each_pack([&](int slot, int pack) { held[slot] = read(pack); });
  auto values_at = [&](int slot, int pack) { return IS_HELD ? held[slot] : read(pack); };
  auto mean_of = [&](auto term) {
    Sum sum = 0;
    each_pack([&](int slot, int pack) {
      const Values values = values_at(slot, pack);
      UNROLL for (int i = 0; i < PACK; ++i) sum += term(values.data[i]);
    });
    return sum_across<ROW_THREADS>(sum) * Sum(1.0 / WIDTH);
  };

  // The mean is kept as two numbers, a rough one and its error. A large mean's rounding could swamp a small variance.
  const Sum rough = mean_of([](Sum value) { return value; });
  const Sum rest = mean_of([&](Sum value) { return value - rough; });
  auto centred = [&](Sum value) { return value - rough - rest; };
  const Sum factor = rsqrt(mean_of([&](Sum value) { return centred(value) * centred(value); }) + eps);

  each_pack([&](int slot, int pack) {
    Values values = values_at(slot, pack);
    if constexpr (HAS_RESIDUAL) total[start + pack] = values.as<Element>();
    const Values scale = weight[pack], shift = bias[pack];
    UNROLL for (int i = 0; i < PACK; ++i)
      values.data[i] = centred(values.data[i]) * factor * scale.data[i] + shift.data[i];
    out[start + pack] = values.as<Element>();
  });
}
