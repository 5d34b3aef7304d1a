// What the two tensor-core kernels of the JVP share: all that a warp does between and after its products.
#pragma once
#include "fragments/store.cuh"
#include "fragments/warp_tile.cuh"
#include "jvp/tangents.cuh"

// The accumulators of a warp's 16 rows.
struct DualResult {
  Fragment<V_DIM> out = {}, t_out = {};
  OnlineSoftmax softmax;
  float t_lane_sum[2] = {0, 0};

  // Turns dot products into weights, and their tangents into weights * t_score. It does not touch `tangents` until it
  // has called `wait_for_tangents()`, so the products that fill it may still be running.
  template <int Width, class Wait>
  INLINE void weigh(Fragment<Width>& scores, Fragment<Width>& tangents, const WarpTile<Width>& warp_tile,
                    const Params& p, Wait wait_for_tangents) {
    if constexpr (Derivative::has_derivative) {
      Fragment<Width> derivatives = warp_tile.derivatives(scores, full_scale(p), p);
      wait_for_tangents();
      tangents.each([&](float& x, int r, int c) { x *= derivatives(r, c); });
    }
    warp_tile.apply_variant(scores, full_scale(p), p);
    Correction correction = softmax.update(scores, deferred_scale(p));
    if constexpr (!Derivative::has_derivative) wait_for_tangents();

    UNROLL for (int r = 0; r < 2; ++r) t_lane_sum[r] *= correction.factor[r];
    tangents.each([&](float& x, int r, int c) {
      // A hidden pair's derivative may be NaN, which a weight of 0 would not clear.
      x = Derivative::has_derivative && scores(r, c) == 0 ? 0 : scores(r, c) * (x * full_scale(p));
      t_lane_sum[r] += x;
    });
    if constexpr (is_float16<Element>) keep_in_range(scores, tangents, correction, deferred_scale(p));
    correction.apply(out), correction.apply(t_out);
    if constexpr (Variant::drops_weights)
      scores.each([&](float& weight, int r, int c) {
        if (!Variant::kept(p, warp_tile.pair(r, c))) weight = tangents(r, c) = 0;
      });
  }

  INLINE void store(const Params& p, const Tangents& t, const WorkItem& item, int first_query) {
    UNROLL for (int r = 0; r < 2; ++r) {
      const int query = first_query + fragment_row(r);
      const TangentEpilogue epilogue(p, item, query, fmaxf(softmax.row_max[r] * deferred_scale(p), LOWEST),
                                     sum_across<QUAD>(softmax.lane_sum[r]), sum_across<QUAD>(t_lane_sum[r]));
      const int columns = epilogue.is_written ? p.v_dim : 0;
      store_row<V_DIM>(item.out(p), query, columns, [&](int c) { return epilogue.out(out(r, c)); });
      store_row<V_DIM>(item.rows_of(t.out), query, columns,
                       [&](int c) { return epilogue.t_out(out(r, c), t_out(r, c)); });
      if (lane_in_quad() == 0) epilogue.store_statistics(p, t, item, query);
    }
    __syncwarp();
  }

 private:
  // A weight times its t_score has no bound, and float16 ends at 65504. Softmax may subtract any value, so where a
  // product would overflow, this raises the row's maximum until it fits.
  template <int Width>
  INLINE void keep_in_range(Fragment<Width>& weights, Fragment<Width>& tangents, Correction& correction, float scale) {
    constexpr float LIMIT = 1 << 15;
    float largest[2] = {LIMIT, LIMIT};
    tangents.each([&](float x, int r, int) { largest[r] = fmaxf(largest[r], fabsf(x)); });
    if (!__any_sync(ALL_LANES, fmaxf(largest[0], largest[1]) > LIMIT)) return;
    float factor[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      const float new_max = softmax.row_max[r] + __logf(max_across<QUAD>(largest[r]) / LIMIT) / scale;
      factor[r] = ptx::ex2_approx((softmax.row_max[r] - new_max) * scale * LOG2_E);
      softmax.row_max[r] = new_max;
      softmax.lane_sum[r] *= factor[r], t_lane_sum[r] *= factor[r], correction.factor[r] *= factor[r];
    }
    weights.each([&](float& weight, int r, int c) { weight *= factor[r], tangents(r, c) *= factor[r]; });
    correction.needed = true;
  }
};
