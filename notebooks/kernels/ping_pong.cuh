// The main loops of steps 8 and 9, for one tile of queries. `n` counts the tiles that have gone through the pipeline.
#pragma once
#include "pipeline.cuh"

// The producer's wait of step 7.
INLINE void wait_until_empty(Pipeline& pipeline, u32 n) {
  if (n >= STAGES) ptx::mbarrier_wait(pipeline.empty[n % STAGES], (n / STAGES - 1) % 2);
}

INLINE void produce(Pipeline& pipeline, u32& n, const Params& p, const Assignment& mine, const TensorMap& k_map,
                    const TensorMap& v_map) {
  for (int first = 0; first < p.kv_len; first += BLOCK_KV, ++n) {
    wait_until_empty(pipeline, n);
    pipeline.start_loading(n, k_map, v_map, mine, first);
  }
}

// Two named barriers, at which the consumers hand the tensor cores to each other.
struct PingPong {
  int own, other;

  INLINE void wait_for_turn() const { ptx::bar_sync(own, CONSUMER_THREADS); }
  INLINE void pass_turn() const { ptx::bar_arrive(other, CONSUMER_THREADS); }
};

// In its turn a consumer starts two products: the previous tile's weights * v, and this tile's scores.
INLINE WarpResult consume(Pipeline& pipeline, u32& n, const Params& p, const Operands<DIM>& queries, PingPong turns) {
  WarpResult result;
  Accumulators<BLOCK_KV> scores;
  pipeline.wait_until_full(n);
  start_scores(scores, queries, pipeline.stage(n).k);
  wait_for_products(scores);
  Operands<BLOCK_KV> weights = result.softmax(scores, p);

  for (int first = BLOCK_KV; first < p.kv_len; first += BLOCK_KV, ++n) {
    pipeline.wait_until_full(n + 1);
    turns.wait_for_turn();
    start_values(result.out, weights, pipeline.stage(n).v);
    start_scores(scores, queries, pipeline.stage(n + 1).k);
    turns.pass_turn();
    wait_for_products(result.out, weights, scores);
    pipeline.release(n);
    weights = result.softmax(scores, p);
  }

  start_values(result.out, weights, pipeline.stage(n).v);
  wait_for_products(result.out, weights);
  pipeline.release(n++);
  return result;
}
