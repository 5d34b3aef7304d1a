// The hooks through which masks, score modifications and dropout enter a kernel. Macro: CAUSAL.
//
// gpu/codegen/expressions.py writes a call's traced options and functions as a struct `Variant`. That derives from
// `Plain`, and replaces the hooks that it needs. The causal mask alone is built in, since the keys that it leaves are a
// simple range.
#pragma once
#include "common/numpy.cuh"
#include "common/params.cuh"
#include "common/tanh.cuh"

// The coordinates of one query and one key, as the hooks see them.
struct Pair {
  int batch, head, q_pos, kv_pos;
};

struct Coverage {
  bool all, some;  // whether all of a tile is visible, and whether any of it may be
};

// The part of dropout's hash that all the keys of a query share. It is most of the work.
struct DropoutRow {
  u32 words[2];
};

// Plain attention. `coverage` is asked about the tile whose corners are `first` and `last`; `kept` is for dropout.
// `coverage` takes a `mask` array to keep every pair. mask_tiles.cuh says what it really keeps.
struct Plain {
  static constexpr bool changes_scores = false, score_has_tanh = false, hides_keys = false, drops_weights = false;
  static constexpr bool score_is_long = false, visible_is_long = false;  // too much code to unroll for each score

  static INLINE Sum score(const Params&, Pair, Sum score, Sum bias, numpy::Tanh = {}) { return score; }
  static INLINE bool visible(const Params&, Pair, bool mask) { return true; }
  static INLINE Coverage coverage(const Params&, Pair first, Pair last) { return {true, true}; }
  static INLINE bool kept(const Params&, Pair) { return true; }
  // `kept` in two steps.
  static INLINE DropoutRow dropout_row(const Params&, Pair) { return {}; }
  static INLINE bool kept_in_row(const Params&, Pair, DropoutRow) { return true; }
};

// The hooks of the backward pass. The generated `Derivative` derives from `NoDerivative`; see variants/derivative.py.
struct DualScore {
  Sum score, derivative;  // the modified score, and its derivative by the score that went in
};

// The partial derivative of a score by one element of a parameter, such as a bias or a table.
struct Partial {
  int element;
  Sum derivative;
};

struct NoDerivative {
  static constexpr bool has_derivative = false, has_bias_grad = false, partials_are_long = false;
  static constexpr int PARAM_READS = 0;  // how many parameter elements a score reads: each gets a Partial

  static INLINE DualScore dual_score(const Params&, Pair, Sum score, Sum bias) { return {score, 1}; }
  static INLINE void partials(const Params&, Pair, Sum score, Sum bias, Partial* of_each_read) {}
};

#include "generated/variant.cuh"

// The coverage of one tile over `heads` consecutive heads, starting with `first.head`.
INLINE Coverage coverage_in_heads(const Params& p, Pair first, Pair last, int heads) {
  Coverage found{true, false};
  for (int i = 0; i < heads; ++i, ++first.head) {
    const Coverage one = Variant::coverage(p, first, last);
    found = {found.all && one.all, found.some || one.some};
  }
  return found;
}

INLINE bool causally_visible(Pair pair) { return !CAUSAL || pair.kv_pos <= pair.q_pos; }
INLINE Sum apply_causal_mask(Sum score, Pair pair) { return causally_visible(pair) ? score : minus_infinity(); }
