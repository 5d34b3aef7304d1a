// Applies the variant to one query and one key, for kernels in which a thread has few scores.
// Macros: HAS_BIAS, HAS_MASK.
#pragma once
#include "common/work.cuh"

// Turns a dot product into its score, which is -inf if the pair is masked. `all_visible` is that of the key's Block.
INLINE Sum score_of(Sum dot, double scale, const Params& p, const WorkItem& item, int query, int key,
                    bool all_visible) {
  if (query >= item.q_end || key >= item.kv_end || !(all_visible || item.key_exists(key))) return minus_infinity();
  const Pair pair = item.pair(query, key);
  if (!all_visible && !Variant::visible(p, pair, !HAS_MASK || item.mask(p)(query, key))) return minus_infinity();
  const Sum bias = HAS_BIAS ? Sum(item.bias(p)(query, key)) : 0;
  return apply_causal_mask(Variant::score(p, pair, rounded_product(scale, dot), bias), pair);
}
