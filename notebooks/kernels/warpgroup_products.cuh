// The products of step 5, for the steps after it.
#pragma once
#include "wgmma.cuh"

struct Stage {
  Tile k, v;
};

INLINE void start_scores(Accumulators<BLOCK_KV>& scores, const Operands<DIM>& queries, Tile& k) {
  begin_products();
  UNROLL for (int d = 0; d < DIM; d += 16) wgmma<false>(scores.at, queries.from_column(d), describe(k, 0, d), d > 0);
}

INLINE void attend(WarpResult& result, const Operands<DIM>& queries, Stage& stage, const Params& p) {
  Accumulators<BLOCK_KV> scores;
  start_scores(scores, queries, stage.k);
  wait_for_products(scores);
  Operands<BLOCK_KV> weights = result.softmax(scores, p);
  start_values(result.out, weights, stage.v);
  wait_for_products(result.out, weights);
}
