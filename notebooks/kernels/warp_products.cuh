// A warp's two products with mma.sync, for the steps of lesson 6. They differ only in how the B operands are loaded, so
// each step defines `load_keys` and `load_values` for its own `Tile`.
#pragma once
#include "accumulators.cuh"

constexpr int THREADS = BLOCK_Q / WARP_ROWS * WARP;

// A lane's part of 16 x 16 keys or values: the B operands of two mma.sync, each 16 deep and 8 wide.
struct OperandPair {
  u32 at[4];
};

// d (16 x 8) += a (16 x 16) * b (16 x 8), by the whole warp.
INLINE void mma_sync(float* d, const u32* a, const u32* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// One tile of keys and values: the scores, their softmax, and the weighted values.
template <class Tile>
INLINE void attend(WarpResult& result, const Operands<DIM>& queries, Tile& k, Tile& v, const Params& p) {
  Accumulators<BLOCK_KV> scores = {};
  UNROLL for (int d = 0; d < DIM; d += 16)
    UNROLL for (int key = 0; key < BLOCK_KV; key += 16) {
      const OperandPair keys = load_keys(k, key, d);
      mma_sync(scores.from_column(key), queries.from_column(d), &keys.at[0]);
      mma_sync(scores.from_column(key + 8), queries.from_column(d), &keys.at[2]);
    }

  const Operands<BLOCK_KV> weights = result.softmax(scores, p);

  UNROLL for (int key = 0; key < BLOCK_KV; key += 16)
    UNROLL for (int d = 0; d < DIM; d += 16) {
      const OperandPair values = load_values(v, key, d);
      mma_sync(result.out.from_column(d), weights.from_column(key), &values.at[0]);
      mma_sync(result.out.from_column(d + 8), weights.from_column(key), &values.at[2]);
    }
}
