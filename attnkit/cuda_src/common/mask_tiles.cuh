// A summary of a `mask` array, so that kernels skip its empty tiles and do not read its full ones.
//
// `p.mask_tiles` has a byte of flags for each square of the mask, and broadcasts as that does. tools/mask_tiles.cu
// fills it in. The squares need not match a kernel's tiles, which just look at all those that they touch.
#pragma once
#include "common/work.cuh"

constexpr int MASK_SQUARE = 64;
enum MaskFlags { MASK_KEEPS_SOME = 1, MASK_HIDES_SOME = 2 };

// For `heads` heads from the given one on. `queries` and `keys` are each a first and a last.
INLINE Coverage mask_coverage(const Params& p, const Head& head, int heads, int2 queries, int2 keys) {
  if (!p.mask_tiles.data) return {false, true};
  if (queries.y < queries.x || keys.y < keys.x) return {false, false};
  const u32 top = head.q_start() + queries.x, bottom = head.q_start() + queries.y;
  const u32 left = head.kv_start() + keys.x, right = head.kv_start() + keys.y;
  u32 flags = 0;
  NO_UNROLL for (int i = 0; i < (p.mask_tiles.head_stride ? heads : 1); ++i)
    NO_UNROLL for (u32 row = top / MASK_SQUARE; row <= bottom / MASK_SQUARE; ++row)
      NO_UNROLL for (u32 column = left / MASK_SQUARE; column <= right / MASK_SQUARE; ++column)
        flags |= __ldg(&p.mask_tiles.of(head.batch, head.head + i)(row, column));
  return {!(flags & MASK_HIDES_SOME), bool(flags & MASK_KEEPS_SOME)};
}
