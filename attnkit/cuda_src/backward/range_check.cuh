// How 4_mma_float32.cu hands a key head over to 3_flash.cu.
//
// A split loses the bits of a number that lie under 2^-50 of its tile's largest. That shows only if the gradients turn
// out far smaller than the inputs' sizes suggest. So the passes record each array's largest magnitude in each head.
#pragma once
#include "backward/arguments.cuh"

enum HeadArray { Q, K, V, D_OUT, D_Q, D_K, D_V };
constexpr int HEAD_ARRAYS = 7;

// The bits of the largest magnitude so far. As integers they sort as the floats do, and NaN is the largest.
INLINE u32& head_amax(const Params& p, const Backward& b, const WorkItem& item, HeadArray array) {
  return b.head_amax[(i64(item.sequence(p)) * (p.heads / p.group) + item.kv_head) * HEAD_ARRAYS + array];
}

INLINE bool split_was_accurate(const Params& p, const Backward& b, const WorkItem& item) {
  auto amax = [&](HeadArray array) -> double { return __uint_as_float(head_amax(p, b, item, array)); };
  // Within these limits, no product of the tiles' scales leaves float32's range.
  auto is_ordinary = [&](HeadArray x, double least) { return amax(x) == 0 || (least < amax(x) && amax(x) < 0x1p30); };
  auto stands_out = [&](HeadArray x, double inputs) { return 0x1p-20 * inputs <= amax(x) && isfinite(amax(x)); };
  const double scale = fabs(p.q_scale * p.score_scale), d_score = amax(D_OUT) * amax(V) * scale;
  return is_ordinary(Q, 0x1p-20) && is_ordinary(K, 0x1p-20) && is_ordinary(V, 0x1p-20) && is_ordinary(D_OUT, 0x1p-50) &&
         amax(Q) * amax(K) * scale * p.dim <= 0x1p24 && stands_out(D_Q, d_score * amax(K)) &&
         stands_out(D_K, d_score * amax(Q)) && stands_out(D_V, amax(D_OUT));
}
