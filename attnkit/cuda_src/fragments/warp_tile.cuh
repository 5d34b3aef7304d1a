// Applies the variant to a fragment of scores. Macro: FOLD_SCALE, true if the scale is positive and of ordinary size.
#pragma once
#include "common/walk.cuh"
#include "fragments/bias_mask.cuh"

// If nothing modifies the scores, the scale is folded into the softmax, which has to multiply by log2(e) anyway.
constexpr bool SCALE_IS_DEFERRED = FOLD_SCALE && !Variant::changes_scores;

INLINE float full_scale(const Params& p) { return float(p.q_scale) * float(p.score_scale); }
INLINE float deferred_scale(const Params& p) { return SCALE_IS_DEFERRED ? full_scale(p) : 1; }

// The causal mask and the sequence's end, for keys that are gathered. They are in no order, so each needs a test.
template <int Width>
INLINE void hide_gathered_keys(Fragment<Width>& scores, const WorkItem& item, int first_query, Block block) {
  u32 visible[2] = {0, 0};  // a bit for each column. They come from a real loop, which needs few registers.
  _Pragma("unroll 4") for (int c = 0; c < scores.COLUMNS; ++c) {
    const int key = block.first + fragment_column(c);
    UNROLL for (int r = 0; r < 2; ++r)
      visible[r] |= u32(item.has_key(key) & causally_visible(item.pair(first_query + fragment_row(r), key))) << c;
  }
  scores.each([&](float& s, int r, int c) { s = visible[r] >> c & 1 ? s : minus_infinity(); });
}

// A warp tile: 16 queries against one block of keys.
template <int Width> struct WarpTile {
  const WorkItem* item;
  int first_query;
  Block block;
  PairInputs<Width> inputs;

  WarpTile() = default;
  template <class Prefetcher = NoBiasPrefetcher>
  INLINE WarpTile(const Params& p, const WorkItem& item, int first_query, Block block, Prefetcher&& prefetcher = {})
      : item(&item), first_query(first_query), block(block) {
    inputs.fetch(p, item, first_query, block, prefetcher);
  }

  INLINE Pair pair(int r, int c) const {
    return item->pair(first_query + fragment_row(r), block.first + fragment_column(c));
  }

  // Turns dot products into scores, with -inf for hidden keys.
  INLINE void apply_variant(Fragment<Width>& scores, float scale, const Params& p) const {
    if constexpr (!SCALE_IS_DEFERRED) modify_scores(scores, scale, p);

    // The variant's mask, the causal mask and the end of the keys. Most tiles take none of these branches.
    if (Variant::hides_keys && !block.all_visible)
      replace_each<Variant::visible_is_long>(scores, [&](float s, float, int r, int c) {
        return Variant::visible(p, pair(r, c), inputs.mask(r, c)) ? s : minus_infinity();
      });
    if constexpr (GATHERS_KEYS) {
      if (!block.all_visible) hide_gathered_keys(scores, *item, first_query, block);
      return;
    }
    if (crosses_diagonal()) scores.each([&](float& s, int r, int c) { s = apply_causal_mask(s, pair(r, c)); });
    if (const int keys = keys_left(); keys < Width)
      scores.each([&](float& s, int, int c) { s = fragment_column(c) < keys ? s : minus_infinity(); });
  }

  // Whether `apply_variant` would leave the dot products as they are.
  INLINE bool is_plain() const {
    if (!SCALE_IS_DEFERRED || GATHERS_KEYS) return false;
    return (!Variant::hides_keys || block.all_visible) && !crosses_diagonal() && keys_left() >= Width;
  }

  INLINE void apply_dropout(Fragment<Width>& weights, const Params& p) const {
    if constexpr (Variant::drops_weights)
      weights.each([&](float& w, int r, int c) { w = Variant::kept(p, pair(r, c)) ? w : 0; });
  }

  // The derivative of the variant's score by the score that goes in, for each dot product.
  INLINE Fragment<Width> derivatives(Fragment<Width> dots, float scale, const Params& p) const {
    replace_each<Variant::score_is_long>(dots, [&](float s, float bias, int r, int c) {
      return Derivative::dual_score(p, pair(r, c), rounded_product(scale, s), bias).derivative;
    });
    return dots;
  }

 private:
  INLINE int keys_left() const { return item->kv_end - block.first; }
  INLINE bool crosses_diagonal() const {
    const Pair corner = item->pair(first_query, block.first);
    return CAUSAL && corner.kv_pos + Width - 1 > corner.q_pos;
  }

  INLINE void modify_scores(Fragment<Width>& scores, float scale, const Params& p) const {
    auto modified = [&](numpy::Tanh tanh) {
      return [&, tanh](float s, float bias, int r, int c) {
        return Variant::score(p, pair(r, c), rounded_product(scale, s), bias, tanh);
      };
    };
    if constexpr (Variant::score_has_tanh && !Variant::score_is_long) {
      float largest = 0;  // this run's results are not used, so the compiler keeps only tanh's arguments
      scores.each([&](float s, int r, int c) { modified({true, &largest})(s, inputs.bias(r, c), r, c); });
      if (__all_sync(ALL_LANES, largest < numpy::Tanh::small_limit))
        return replace_each<false>(scores, modified({true}));
    }
    replace_each<Variant::score_is_long>(scores, modified({}));
  }

  // Replaces each score s by function(s, bias, r, c). Unrolling a long function for every score would take a minute to
  // compile, but a real loop cannot index registers. So each round works on the first two columns, and then rotates
  // the fragment, which moves them to the back.
  template <bool IsLong, class Function> INLINE void replace_each(Fragment<Width>& scores, Function function) const {
    constexpr int COLUMNS = Width / QUAD, STEP = IsLong ? 2 : COLUMNS;
    PairInputs<Width> remaining = inputs;
    NO_UNROLL for (int first = 0; first < COLUMNS; first += STEP) {
      Fragment<Width> rotated;
      rotated.each([&](float& s, int r, int c) {
        const int from = (c + STEP) % COLUMNS;
        s = from < STEP ? function(scores(r, from), remaining.bias(r, from), r, first + from) : scores(r, from);
      });
      scores = rotated;
      if constexpr (HAS_BIAS)
        UNROLL for (int r = 0; r < 2; ++r)
          UNROLL for (int c = STEP; c < COLUMNS; c += 2)
            remaining.biases[r][(c - STEP) / 2] = remaining.biases[r][c / 2];
    }
  }
};
