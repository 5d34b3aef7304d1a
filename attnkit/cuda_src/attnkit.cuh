// The header for a kernel of your own. docs/own-kernels.md lists what it promises, in this and every later release.
// Macros: DIM, V_DIM, CAUSAL, BLOCK_Q, BLOCK_KV, and each declared setting in capitals.
#pragma once
#include "backward/arguments.cuh"
#include "common/reduce.cuh"
#include "common/shared_memory.cuh"

constexpr int PARAMS_VERSION = 1;

// The tile of queries, or of keys, that a block works on.
struct Assignment {
  int batch, head, kv_head;  // for a tile of keys, `head` is the first of the p.group that read them
  int first;                 // the tile's first row
  int diagonal;              // query i sees the keys j <= i + diagonal, which without CAUSAL are all of them

  INLINE Assignment(const Params& p, u32 head_index, int first_row) : first(first_row) {
    const Head located(p, head_index);
    batch = located.batch, head = located.head, kv_head = located.kv_head;
    diagonal = CAUSAL ? clamp(i64(located.origin.q_pos) - located.origin.kv_pos, -p.q_len, p.kv_len) : p.kv_len;
  }
};

// The tiles of queries are numbered through all heads and sequences. Only a persistent kernel names one.
INLINE Assignment my_queries(const Params& p, u32 tile = blockIdx.x) {
  const u32 tiles = ceil_div(p.q_len, BLOCK_Q);
  return {p, tile / tiles, int(tile % tiles) * BLOCK_Q};
}

INLINE Assignment my_keys(const Params& p) {
  const u32 tiles = ceil_div(p.kv_len, BLOCK_KV);
  return {p, blockIdx.x / tiles * p.group, int(blockIdx.x % tiles) * BLOCK_KV};
}

INLINE Sum scale_of(const Params& p) { return p.q_scale * p.score_scale; }

// What the backward pass needs of one query: its log-sum-exp, to recompute weights, and delta = dot(d_out, out).
struct QueryTerms {
  RowTerms terms;

  INLINE QueryTerms(const Params& p, const Backward& g, int batch, int head, int query)
      : terms(g.rows[(i64(batch) * p.heads + head) * p.q_len + query]) {}
  INLINE Sum weight(Sum score) const { return exp((score - terms.lse_hi) - terms.lse_lo); }
  INLINE Sum delta() const { return terms.delta; }  // a score's gradient is weight * (dot(d_out, v) - delta)
};
