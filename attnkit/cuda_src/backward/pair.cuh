// The elementwise part of the backward pass, for one query and one key. cpu/naive_backward.py has the formulas.
#pragma once
#include "backward/param_grads.cuh"

// Whether `differentiate_pair` is so much code that unrolling it for each of a thread's pairs would compile too slowly.
constexpr bool PAIR_IS_LONG = PARAM_READS || Variant::score_is_long;

// The factors of the gradient products. `weight` still lacks `dropout_rescale`, and `d_score` the scale: it is cheaper
// to apply those once, to the sums.
struct PairGradient {
  Sum weight, d_score;
};

// `score` is the scaled dot product, before the variant. `resident` and `streamed` are the pair's two rows.
INLINE PairGradient differentiate_pair(Sum score, Sum d_weight, const Params& p, const Backward& b,
                                       const WorkItem& item, int resident, int streamed, bool all_visible,
                                       ParamGradAccumulator& param_acc) {
  const int query = RESIDENT == QUERIES ? resident : streamed, key = RESIDENT == QUERIES ? streamed : resident;
  const Pair pair = item.pair(query, key);
  if (!item.has_query(query) || !item.has_key(key) || !causally_visible(pair)) return {0, 0};
  if (!all_visible && !Variant::visible(p, pair, !HAS_MASK || item.mask(p)(query, key))) return {0, 0};

  const Sum bias = HAS_BIAS ? Sum(item.bias(p)(query, key)) : 0;
  const DualScore dual = Derivative::has_derivative ? Derivative::dual_score(p, pair, score, bias)
                                                    : DualScore{Variant::score(p, pair, score, bias), 1};
  const RowTerms row = b.rows[item.row_index(p, query)];
  const Sum exponent = dual.score - row.lse_hi - row.lse_lo;
  // A huge score may round higher than it did in the forward pass, so the weight is capped at 1.
  const Sum weight = exp(exponent > 0 ? 0 : exponent);
  if (weight == 0) return {0, 0};

  const bool kept = Variant::kept(p, pair);
  if (Variant::drops_weights) d_weight = kept ? d_weight * Sum(p.dropout_rescale) : 0;
  const Sum d_score = weight * (d_weight - row.delta);
  if (PARAM_READS) param_acc.add(b.param_grads, ParamTerms(p, b.param_grads, item, query, key, score, bias, d_score));
  return {kept ? weight : 0, d_score * dual.derivative};
}
