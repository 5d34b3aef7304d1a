// The one way for a mask or a change of scores to enter a kernel. Macro: VARIANT, the struct to use.
//
// A variant has two hooks, `score` and `visible`, and two bounds on the second that let a kernel skip the
// keys that no query of a tile sees, and leave out the test where all queries see all keys.
#pragma once
#include "common/params.cuh"

struct Pair {
  int batch, head, q_pos, kv_pos;
};

// Positions from `first` to `last`, inclusive.
struct Span {
  int first, last;
};

struct Dense {
  static constexpr bool changes_scores = false;
  static INLINE Sum score(Sum score, Pair) { return score; }
  static INLINE bool visible(Pair) { return true; }

  static INLINE Span keys_any_sees(Span queries, Span keys) { return keys; }
  static INLINE bool all_see_all(Span queries, Span keys) { return true; }
};

struct Causal : Dense {
  static INLINE bool visible(Pair at) { return at.kv_pos <= at.q_pos; }

  static INLINE Span keys_any_sees(Span queries, Span keys) { return {keys.first, min(keys.last, queries.last)}; }
  static INLINE bool all_see_all(Span queries, Span keys) { return keys.last <= queries.first; }
};

using Variant = VARIANT;

// Both hooks, for a kernel that treats every score alike.
INLINE Sum apply_variant(Sum score, Pair at) {
  return Variant::visible(at) ? Variant::score(score, at) : minus_infinity();
}
