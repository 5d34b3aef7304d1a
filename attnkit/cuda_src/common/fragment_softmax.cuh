// Online softmax on a fragment, in as few instructions per score as it takes: a max, a multiply-add, an
// exp2 and an add. Macro: LAZY_RESCALE.
#pragma once
#include "common/fragment.cuh"
#include "common/reduce.cuh"

// What the output so far must be multiplied by, now that the row maxima have grown.
struct Correction {
  float factor[2];
  bool needed;

  template <int Width> INLINE void apply(Fragment<Width>& out) const {
    if (needed) out.each([&](float& x, int r, int) { x *= factor[r]; });
  }
};

struct OnlineSoftmax {
  float row_max[2] = {LOWEST, LOWEST};  // before the scale
  float lane_sum[2] = {0, 0};           // the quad adds these up only at the end

  // Replaces each s by exp(scale * (s - row_max)), for a positive scale.
  template <int Width> INLINE Correction update(Fragment<Width>& scores, float scale) {
    const float to_log2 = scale * 1.44269504088896f;
    float top[2] = {row_max[0], row_max[1]};
#if X_CHAINS == 2
    float top2[2] = {row_max[0], row_max[1]};
    scores.each([&](float s, int r, int c) { if (c % 2) top[r] = fmaxf(top[r], s); else top2[r] = fmaxf(top2[r], s); });
    UNROLL for (int r = 0; r < 2; ++r) top[r] = fmaxf(top[r], top2[r]);
#else
    scores.each([&](float s, int r, int) { top[r] = fmaxf(top[r], s); });
#endif
#if LAZY_RESCALE == 2
    {
    Correction correction{{1, 1}, false};
    float shift[2] = {row_max[0] * to_log2, row_max[1] * to_log2};
    const float growth = fmaxf(top[0] - row_max[0], top[1] - row_max[1]) * to_log2;
    correction.needed = __any_sync(ALL_LANES, growth > 8 || fmaxf(fabsf(shift[0]), fabsf(shift[1])) > 1024);
    if (correction.needed) {
      UNROLL for (int r = 0; r < 2; ++r) {
        const float new_max = max_across<QUAD>(top[r]);
        correction.factor[r] = ptx::exp2((row_max[r] - new_max) * to_log2);
        row_max[r] = new_max;
        lane_sum[r] *= correction.factor[r];
        shift[r] = new_max * to_log2;
      }
      if (__any_sync(ALL_LANES, fmaxf(fabsf(shift[0]), fabsf(shift[1])) > 1024)) {
        scores.each([&](float& s, int r, int) { s -= row_max[r]; });
        shift[0] = shift[1] = 0;
      }
    }
    scores.each([&](float& s, int r, int) {
      s = ptx::exp2(fmaf(s, to_log2, -shift[r]));
      lane_sum[r] += s;
    });
    return correction;
    }
#endif
    UNROLL for (int r = 0; r < 2; ++r) top[r] = max_across<QUAD>(top[r]);

    // Any shift near the maximum would do. The lazy way keeps the old one until a weight would pass 2^8.
    Correction correction;
    const float growth = fmaxf(top[0] - row_max[0], top[1] - row_max[1]) * to_log2;
    correction.needed = !LAZY_RESCALE || __any_sync(ALL_LANES, growth > 8);
    float shift[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      const float new_max = correction.needed ? top[r] : row_max[r];
      correction.factor[r] = ptx::exp2((row_max[r] - new_max) * to_log2);
      row_max[r] = new_max;
      lane_sum[r] *= correction.factor[r];
      shift[r] = new_max * to_log2;
    }

    // A multiply-add leaves the rounding error of `shift` in the exponent. For huge scores, subtract first.
    if (X_HUGE && __builtin_expect(__any_sync(ALL_LANES, fmaxf(fabsf(shift[0]), fabsf(shift[1])) > 1024), false)) {
      scores.each([&](float& s, int r, int) { s -= row_max[r]; });
      shift[0] = shift[1] = 0;
    }
    scores.each([&](float& s, int r, int) {
      s = ptx::exp2(fmaf(s, to_log2, -shift[r]));
      lane_sum[r] += s;
    });
    return correction;
  }
};
