// The elementwise part of the backward pass (see pair.cuh) on fragments: a warp's 16 resident rows by a streamed block.
#pragma once
#include "backward/pair.cuh"
#include "backward/row_terms.cuh"
#include "fragments/store.cuh"
#include "fragments/warp_tile.cuh"
#include "ptx/prefetch.cuh"
#include "ptx/sync.cuh"

// Whether the code for one pair is short enough to be repeated for each of a thread's pairs.
constexpr bool CAN_UNROLL =
    !Variant::score_is_long && !(PARAM_READS && (Derivative::partials_are_long || GATHERS_KEYS));

// `IsAsync` says that the kernel's products are asynchronous, and that it calls `hash_ahead` while they run.
template <int Width, bool IsAsync = false> struct BackwardWarpTile {
  // To pack dropout's decisions as bits costs more than it hides if the products are short, or in the dQ pass, which
  // uses each only once.
  static constexpr bool HASHES_AHEAD =
      IsAsync && Variant::drops_weights && CAN_UNROLL && STREAMED == QUERIES && DIM > 64;

  const WorkItem* item;
  int top;
  Block block;
  PairInputs<Width, STREAMED> inputs;
  u32 kept_bits[2];

  BackwardWarpTile() = default;
  template <class Prefetcher = NoBiasPrefetcher>
  INLINE BackwardWarpTile(const Params& p, const WorkItem& item, int top, Block block, Prefetcher&& prefetcher = {})
      : item(&item), top(top), block(block) {
    if (CAN_UNROLL) inputs.fetch(p, item, top, block, prefetcher);
  }

  // Dropout's hash needs no score, so it can be done before they are ready.
  INLINE void hash_ahead(const Params& p, const StreamedTerms<Width>& terms) {
    if constexpr (HASHES_AHEAD) {
      UNROLL for (int r = 0; r < 2; ++r) {
        kept_bits[r] = 0;
        UNROLL for (int c = 0; c < Width / QUAD; ++c)
          if (terms.kept(p, pair(r, c), c)) kept_bits[r] |= 1u << c;
      }
      ptx::fence_operand(kept_bits);  // or the compiler would move all this back to where the bits are used
    }
  }

  // Turns `scores` from dot products into weights, and `d_weights` into the scores' gradients. It does not touch
  // `d_weights` until it has called `wait_for_d_weights()`, so the product that fills it may still be running.
  template <class Wait>
  INLINE void differentiate(Fragment<Width>& scores, Fragment<Width>& d_weights, const Params& p, const Backward& b,
                            const ResidentTerms& resident, const StreamedTerms<Width>& streamed,
                            ParamGradAccumulator& param_acc, Wait wait_for_d_weights) const {
    auto with = [&](const auto& terms) {
      const bool sums_exactly = PARAM_READS && b.param_grads.phase != ParamGrads::ADD;
      if (!CAN_UNROLL || sums_exactly || terms.has_large_lse() || (Variant::visible_is_long && !block.all_visible)) {
        wait_for_d_weights();
        pair_by_pair(scores, d_weights, p, b, param_acc);
      } else if constexpr (CAN_UNROLL && PARAM_READS) {
        wait_for_d_weights();
        unrolled_with_params(scores, d_weights, p, b, terms, param_acc);
      } else if constexpr (CAN_UNROLL) {
        unrolled(scores, d_weights, p, terms, wait_for_d_weights);
      }
    };
    if constexpr (RESIDENT == QUERIES) with(resident);
    else with(streamed);
  }

  // Stores both, if keys are gathered, for the kernels that make d_k and d_v.
  INLINE void store_factors(Fragment<Width>& weights, Fragment<Width>& d_scores, const Params& p,
                            const Backward& b) const {
#if GATHERS_KEYS
    UNROLL for (int r = 0; r < 2; ++r) {
      const int row = top + fragment_row(r), columns = item->has_query(row) ? Width : 0;
      const i64 offset = b.factors.offset(p, item->number(p), row) + block.first;
      auto store = [&](void* to, Fragment<Width>& from) {
        const Matrix<Element> target{static_cast<Element*>(to) + offset, 0, 1};
        store_row<Width, Width % 32 == 0>(target, 0, columns, [&](int c) { return from(r, c); });
      };
      store(b.factors.weights, weights), store(b.factors.d_scores, d_scores);
    }
    __syncwarp();
#endif
  }

 private:
  INLINE Pair pair(int r, int c) const {
    const int resident = top + fragment_row(r), streamed = block.first + fragment_column(c);
    return RESIDENT == QUERIES ? item->pair(resident, streamed) : item->pair(streamed, resident);
  }

  template <class Terms> INLINE bool kept(const Params& p, const Terms& terms, int r, int c) const {
    if constexpr (HASHES_AHEAD) return kept_bits[r] >> c & 1;
    else return terms.kept(p, pair(r, c), c);
  }

  // The fast path, which stays in registers.
  template <class Terms, class Wait>
  INLINE void unrolled(Fragment<Width>& scores, Fragment<Width>& d_weights, const Params& p, const Terms& terms,
                       Wait wait_for_d_weights) const {
    // If the variant has a derivative, it is multiplied into `d_weights` at once, which saves a third fragment.
    constexpr bool HAS_DERIVATIVE = Derivative::has_derivative && MAKES_D_QK;
    auto less_delta = [&](int r, int c) {
      const float dropout_rescale = kept(p, terms, r, c) ? float(p.dropout_rescale) : 0;
      return (Variant::drops_weights ? d_weights(r, c) * dropout_rescale : d_weights(r, c)) - terms.delta(r, c);
    };
    if constexpr (HAS_DERIVATIVE) wait_for_d_weights();
    if constexpr (!SCALE_IS_DEFERRED)
      scores.each([&](float& s, int r, int c) {
        s = rounded_product(full_scale(p), s);
        if constexpr (HAS_DERIVATIVE) {
          const DualScore dual = Derivative::dual_score(p, pair(r, c), s, inputs.bias(r, c));
          s = dual.score, d_weights(r, c) = less_delta(r, c) * dual.derivative;
        } else {
          s = Variant::score(p, pair(r, c), s, inputs.bias(r, c));
        }
      });
    hide(scores, p);
    const float to_log2 = deferred_scale(p) * LOG2_E;
    scores.each([&](float& s, int r, int c) { s = ptx::ex2_approx(fmaf(s, to_log2, -terms.log2_lse_lo(r, c))); });

    if constexpr (!HAS_DERIVATIVE) wait_for_d_weights();
    scores.each([&](float& weight, int r, int c) {
      // A masked pair's derivative may be NaN, which a weight of 0 would not clear.
      if constexpr (HAS_DERIVATIVE) d_weights(r, c) = weight == 0 ? 0 : weight * d_weights(r, c);
      else if constexpr (MAKES_D_QK) d_weights(r, c) = weight * less_delta(r, c);
      if ((MAKES_D_V || GATHERS_KEYS) && !kept(p, terms, r, c)) weight = 0;
    });
  }

  // The same with the parameters' gradients, which need a pair's score from before the variant beside its d_score. So
  // it finishes one pair at a time. It is only for the dQ pass, which does not use the weights: so `scores` is free to
  // collect the bias's terms.
  template <class Terms>
  INLINE void unrolled_with_params(Fragment<Width>& scores, Fragment<Width>& d_weights, const Params& p,
                                   const Backward& b, const Terms& terms, ParamGradAccumulator& param_acc) const {
    hide(scores, p);
    auto finish_pair = [&](int r, int c) {
      const float score = rounded_product(full_scale(p), scores(r, c)), bias = inputs.bias(r, c);
      const DualScore dual = Derivative::has_derivative ? Derivative::dual_score(p, pair(r, c), score, bias)
                                                        : DualScore{Variant::score(p, pair(r, c), score, bias), 1};
      const float weight = ptx::ex2_approx(fmaf(dual.score, LOG2_E, -terms.log2_lse_lo(r, c)));
      const float rescale = !Variant::drops_weights ? 1 : kept(p, terms, r, c) ? p.dropout_rescale : 0;
      const bool counts = scores(r, c) != minus_infinity() && weight != 0 && item->has_query(top + fragment_row(r));
      const float d_score = weight * (d_weights(r, c) * rescale - terms.delta(r, c));
      d_weights(r, c) = counts ? d_score * dual.derivative : 0;
      const int query = top + fragment_row(r), key = block.first + fragment_column(c);
      const ParamTerms params(p, b.param_grads, *item, query, key, score, bias, d_score, counts);
      if (Derivative::has_bias_grad) scores(r, c) = params.terms[0];
      param_acc.add(b.param_grads, params, Derivative::has_bias_grad);
    };
    // A thread's pairs (0, c) and (1, c + 2) lie on one diagonal, so they read one element of a table by distance.
    constexpr int COLUMNS = Width / QUAD;
    UNROLL for (int c = 0; c < COLUMNS; ++c) finish_pair(0, c), finish_pair(1, (c + 2) % COLUMNS);
    if (Derivative::has_bias_grad && !param_acc.is_duplicate) add_bias_terms(scores, b.param_grads);
    __syncwarp();
  }

  // Atomics cost by the cache line. So if the tile is whole and aligned, pairs of lanes swap terms until each has four
  // neighbouring keys, and a quad adds 16 at once.
  INLINE void add_bias_terms(Fragment<Width>& terms, const ParamGrads& param_grads) const {
    const i64 corner = param_grads.starts[0] + bias_element(param_grads, *item, top, block.first);
    const i64* strides = param_grads.bias_strides;
    const Matrix<ParamSum> sums{param_grads.sums + corner, strides[2], strides[3]};
    const bool is_whole = top >= 0 && top + 16 <= item->q_end && block.first + Width <= item->kv_end;
    if (!is_whole || sums.column_stride != 1 || (corner | sums.row_stride) % 4)
      return terms.each([&](float term, int r, int c) {  // the pairs outside have terms of 0
        if (term != 0) atomic_add(&sums(fragment_row(r), fragment_column(c)), term);
      });

    const bool is_odd = lane() % 2;
    UNROLL for (int r = 0; r < 2; ++r) {
      ParamSum* row = &sums(fragment_row(r), 0);
      // An atomic that misses the L2 cache holds up those behind it, so the next step's sums are prefetched.
      constexpr int PER_PREFETCH = 64 / sizeof(ParamSum);
      UNROLL for (int left = 0; left < Width && param_grads.overflows_l2; left += PER_PREFETCH * QUAD)
        if (const int key = Width + left + PER_PREFETCH * lane_in_quad(); block.first + key < item->kv_end)
          ptx::prefetch_l2(row + key);
      ParamSum* mine = row + lane_in_quad() / 2 * 4 + 8 * is_odd;
      UNROLL for (int c = 0; c < terms.COLUMNS; c += 4) {
        const float x = __shfl_xor_sync(ALL_LANES, is_odd ? terms(r, c) : terms(r, c + 2), 1);
        const float y = __shfl_xor_sync(ALL_LANES, is_odd ? terms(r, c + 1) : terms(r, c + 3), 1);
        atomic_add(mine + 4 * c, is_odd ? float4{x, y, terms(r, c + 2), terms(r, c + 3)}
                                        : float4{terms(r, c), terms(r, c + 1), x, y});
      }
    }
  }

  // Applies the masks. Most tiles take no branch. Resident rows past the end need no mask, as they are not stored.
  INLINE void hide(Fragment<Width>& scores, const Params& p) const {
    if (Variant::hides_keys && !Variant::visible_is_long && !block.all_visible)
      scores.each([&](float& s, int r, int c) {
        s = Variant::visible(p, pair(r, c), inputs.mask(r, c)) ? s : minus_infinity();
      });
    if constexpr (GATHERS_KEYS) {
      if (!block.all_visible) hide_gathered_keys(scores, *item, top, block);
      return;
    }
    const Pair least_visible =
        RESIDENT == QUERIES ? item->pair(top, block.first + Width - 1) : item->pair(block.first, top + 15);
    if (!causally_visible(least_visible))
      scores.each([&](float& s, int r, int c) { s = apply_causal_mask(s, pair(r, c)); });
    if (const int columns = item->end(STREAMED) - block.first; columns < Width)
      scores.each([&](float& s, int, int c) { s = fragment_column(c) < columns ? s : minus_infinity(); });
  }

  // The slow path, for a large `lse`, a long variant or exact sums. A loop cannot index registers, so it goes through
  // local memory.
  INLINE void pair_by_pair(Fragment<Width>& scores, Fragment<Width>& d_weights, const Params& p, const Backward& b,
                           ParamGradAccumulator& param_acc) const {
    constexpr int COLUMNS = Width / QUAD;
    PairGradient pairs[2 * COLUMNS];
    scores.each([&](float s, int r, int c) { pairs[r * COLUMNS + c] = {s, MAKES_D_QK ? d_weights(r, c) : 0}; });
    NO_UNROLL for (u32 i = 0; i < 2 * COLUMNS; ++i)
      pairs[i] = differentiate_pair(rounded_product(full_scale(p), pairs[i].weight), pairs[i].d_score, p, b, *item,
                                    top + fragment_row(i / COLUMNS), block.first + fragment_column(i % COLUMNS),
                                    block.all_visible, param_acc);
    __syncwarp();
    scores.each([&](float& s, int r, int c) {
      s = pairs[r * COLUMNS + c].weight;
      if (MAKES_D_QK) d_weights(r, c) = pairs[r * COLUMNS + c].d_score;
    });
  }
};

// The epilogue: scales a warp's gradients, and stores them from row `top` on.
INLINE void store_gradients(Fragment<DIM>& d_qk, Fragment<V_DIM>& d_v, const Params& p, const Backward& b,
                            const WorkItem& item, int top) {
  const Outputs outputs(p, b, item);
  const float scale = full_scale(p), dropout_rescale = Variant::drops_weights ? p.dropout_rescale : 1;
  UNROLL for (int r = 0; r < 2; ++r) {
    const int row = top + fragment_row(r);
    if constexpr (MAKES_D_QK)
      store_row<DIM>(outputs.d_qk, row, outputs.has(row) ? p.dim : 0,
                     [&](int c) { return outputs.zero_if_padding(row, d_qk(r, c) * scale); });
    if constexpr (MAKES_D_V)
      store_row<V_DIM>(outputs.d_v, row, outputs.has(row) ? p.v_dim : 0,
                       [&](int c) { return outputs.zero_if_padding(row, d_v(r, c) * dropout_rescale); });
  }
  __syncwarp();
}
