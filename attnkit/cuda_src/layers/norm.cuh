// LayerNorm or RMSNorm of one row of x + residual. The row is read once and held in registers, and summed by
// shuffles. Macros: NORM; WIDTH; PACK, which divides it; HAS_RESIDUAL; and ROW_THREADS, the threads that share the row,
// which are a warp or the whole block.
#pragma once
#include "common/reduce.cuh"
#include "layers/pack.cuh"

enum NormKind { NO_NORM, LAYER_NORM, RMS_NORM };

using Stored = Pack<Element, PACK>;
using Values = Pack<Sum, PACK>;
constexpr int PACKS = WIDTH / PACK, THREAD_PACKS = ceil_div(PACKS, ROW_THREADS);
constexpr bool IS_HELD = THREAD_PACKS * sizeof(Values) <= 256;  // in registers; a longer row is read for each pass

// The arrays are contiguous. `total` gets x + residual, and only LayerNorm has a bias.
struct Norm {
  const Element *x, *residual;
  Element* total;
  const Sum *weight, *bias;
  double eps;
};

// Calls visit(slot, pack) for each of this thread's packs of the row.
template <class Visit> INLINE void each_pack(Visit visit) {
#pragma unroll(IS_HELD ? THREAD_PACKS : 1)
  for (int slot = 0; slot < THREAD_PACKS; ++slot) {
    const int pack = slot * ROW_THREADS + threadIdx.x % ROW_THREADS;
    if (PACKS % ROW_THREADS == 0 || slot < THREAD_PACKS - 1 || pack < PACKS) visit(slot, pack);
  }
}

// Two kernels use this, and must get the same bits. So it spells out each multiply-add.
INLINE void normalise_row(Stored* out, const Norm& norm, i64 row, bool stores_total) {
  const i64 start = row * PACKS;
  auto read = [&](int pack) {
    const Stored first = reinterpret_cast<const Stored*>(norm.x)[start + pack];
    const Stored second = HAS_RESIDUAL ? reinterpret_cast<const Stored*>(norm.residual)[start + pack] : first;
    Values values = first.as<Sum>();
    if constexpr (HAS_RESIDUAL)
      UNROLL for (int i = 0; i < PACK; ++i) values.data[i] += second.data[i];
    return values;
  };
  Values held[IS_HELD ? THREAD_PACKS : 1];
  if constexpr (IS_HELD) each_pack([&](int slot, int pack) { held[slot] = read(pack); });
  auto values_at = [&](int slot, int pack) { return IS_HELD ? held[slot] : read(pack); };
  auto mean_of = [&](auto add_term, Sum plus) {
    Sum sum = 0;
    each_pack([&](int slot, int pack) {
      const Values values = values_at(slot, pack);
      UNROLL for (int i = 0; i < PACK; ++i) sum = add_term(sum, values.data[i]);
    });
    return fma(sum_across<ROW_THREADS>(sum), Sum(1.0 / WIDTH), plus);
  };

  // The mean is kept as two numbers, a rough one and its error. A large mean's rounding could swamp a small variance.
  Sum rough = 0, rest = 0;
  if constexpr (NORM == LAYER_NORM) {
    rough = mean_of([](Sum sum, Sum value) { return sum + value; }, 0);
    rest = mean_of([&](Sum sum, Sum value) { return sum + (value - rough); }, 0);
  }
  auto centred = [&](Sum value) { return NORM == LAYER_NORM ? value - rough - rest : value; };
  auto add_square = [&](Sum sum, Sum value) { return fma(centred(value), centred(value), sum); };
  const Sum factor = rsqrt(mean_of(add_square, Sum(norm.eps)));

  each_pack([&](int slot, int pack) {
    Values values = values_at(slot, pack);
    if (HAS_RESIDUAL && stores_total) reinterpret_cast<Stored*>(norm.total)[start + pack] = values.as<Element>();
    const Values scale = reinterpret_cast<const Values*>(norm.weight)[pack];
    const Values shift = NORM == LAYER_NORM ? reinterpret_cast<const Values*>(norm.bias)[pack] : Values{};
    UNROLL for (int i = 0; i < PACK; ++i)
      values.data[i] = fma(centred(values.data[i]) * factor, scale.data[i], shift.data[i]);
    out[pack] = values.as<Element>();
  });
}
