// Online softmax that gives e4m3 weights, with no exp for each score.
//
// Each row of each block is scaled so that its largest weight is e4m3's largest number. So small weights survive
// beside an attention sink in another block, and a dominant weight is not rounded at all. The block's true size goes
// into a float32 factor, which its products are multiplied by as they are added up.
//
// A float's bits, read as an integer, are nearly a linear function of its logarithm: in e4m3 they go up by 8 for each
// doubling. So a weight's bits are one multiply-add away from its score (Schraudolph's approximation). That has an RMS
// error of 3.1%, where an exact exp, rounded to e4m3, has 2.6%. It has no bias beside the largest weight, since that
// one's mantissa of 1.75 happens to have the average error.
#pragma once
#include "common/params.cuh"
#include "common/reduce.cuh"
#include "fragments/fragment.cuh"
#include "ptx/fp8.cuh"

// A fragment of e4m3 weights, in operand order. Every four registers are the A operand of one wgmma.
template <int Width> struct Weights {
  u32 registers[Width / 8];

  // The register that has a thread's columns from `c` to `c + 3` of its row `r`.
  INLINE u32& four(int r, int c) { return registers[c / 4 * 2 + r]; }
};

struct BlockSoftmax {
  static constexpr float SLACK = 5.5f;  // lazy rescaling, as in OnlineSoftmax: weights may reach exp(SLACK)
  static constexpr float CODES_PER_NAT = 8 * LOG2_E;
  static constexpr float HUGE_OFFSET = 1 << 16;  // above this, the offset's rounding would show in the codes

  float row_max[2] = {LOWEST, LOWEST}, row_sum[2] = {0, 0};
  float factor[2];  // what the latest block's weights are to be multiplied by

  // A score is its entry in `scores`, times this lane's `key_scale` and its row's `unit`, which are both positive.
  // `out` is the result so far, which may have to be rescaled.
  template <int Width, class T, int OutWidth>
  INLINE void update(Weights<Width>& weights, Fragment<Width, T>& scores, float key_scale, const float (&unit)[2],
                     Fragment<OutWidth>& out) {
    T lane_max[2] = {};
    scores.each([&](T s, int r, int c) { lane_max[r] = c ? larger(lane_max[r], s) : s; });
    float scaled_max[2], block_max[2], max_score[2], slope[2], offset[2];
    bool is_unusual = false;
    UNROLL for (int r = 0; r < 2; ++r) {
      scaled_max[r] = rounded_product(float(lane_max[r]), key_scale);
      block_max[r] = reduce_across<QUAD>(scaled_max[r], ptx::max_nan);
      // A row that sees no key must stay 0, even if its query is NaN.
      max_score[r] = block_max[r] == minus_infinity() ? block_max[r] : rounded_product(block_max[r], unit[r]);
      slope[r] = unit[r] * CODES_PER_NAT;
      offset[r] = fmaf(-block_max[r], slope[r], ptx::E4M3_MAX_BITS);
      is_unusual |= max_score[r] - row_max[r] > SLACK | fabsf(offset[r]) > HUGE_OFFSET;
    }
    if (__any_sync(ALL_LANES, is_unusual)) {
      float correction[2];
      UNROLL for (int r = 0; r < 2; ++r) {
        const float new_max = fmaxf(row_max[r], max_score[r]);
        correction[r] = ptx::ex2_approx((row_max[r] - new_max) * LOG2_E);
        row_sum[r] *= correction[r], row_max[r] = new_max;
        offset[r] = fmaf(scaled_max[r] - block_max[r], slope[r], ptx::E4M3_MAX_BITS);
      }
      out.each([&](float& x, int r, int) { x *= correction[r]; });
      scores.each([&](T& s, int r, int) { s -= lane_max[r]; });
    }

    // The conversion clamps small weights to 0. If a lane's keys are all hidden its codes are NaN, which gives 0 too.
    UNROLL for (int r = 0; r < 2; ++r) {
      factor[r] = ptx::ex2_approx((max_score[r] - row_max[r]) * LOG2_E) * (1 / ptx::E4M3_MAX);
      auto code = [&](int c) { return fmaf(scores(r, c), key_scale * slope[r], offset[r]); };
      UNROLL for (int c = 0; c < scores.COLUMNS; c += 4)
        weights.four(r, c) = ptx::cvt_pack_u8(code(c), code(c + 1), code(c + 2), code(c + 3));
    }
  }

 private:
  static INLINE int larger(int a, int b) { return max(a, b); }  // Hopper joins two of these into one instruction
  static INLINE float larger(float a, float b) { return ptx::max_nan(a, b); }
};
