// The quantized q, k and v of gpu.fp8. Macros: DIM and V_DIM (padded to multiples of 32), BLOCK_KV.
//
// They are kept in blocks, each with its scales, and laid out as wgmma reads them. So one plain copy loads a block.
#pragma once
#include "common/head.cuh"
#include "fragments/fragment.cuh"

constexpr int QUERY_BLOCK_ROWS = 64;  // one warpgroup's
constexpr int SUM_ROWS = 8;           // see ValueBlock

// An 8-bit operand of wgmma, in columns of 16 bytes. Eight rows of one are contiguous, so there is no bank conflict.
template <int Rows, int Depth> struct alignas(128) ByteTile {
  uint4 columns[Depth / 16][Rows];

  INLINE u8& operator()(u32 row, u32 depth) { return reinterpret_cast<u8*>(&columns[depth / 16][row])[depth % 16]; }
};

// A score is the integer dot product, times the query's scale and the key's, plus the query's shift.
struct QueryBlock {
  ByteTile<QUERY_BLOCK_ROWS, DIM> codes;  // int8
  float scales[QUERY_BLOCK_ROWS];         // positive. They include the call's `scale`.
  float shifts[QUERY_BLOCK_ROWS];         // the score against the centre that was subtracted from the keys
};

// A lane of a quad has the scores of a quarter of the keys. If those keys are of similar size, they share one scale.
struct KeyBlock {
  ByteTile<BLOCK_KV, DIM> codes;  // int8
  float4 scales[BLOCK_KV / 4];    // in operand order, so that a thread reads four of its own at once
  float common_scales[QUAD];      // for each lane, or 0 if its keys have different ones
};

// It is transposed, with the keys in operand order. Its last SUM_ROWS rows are ones, so that the product with the
// weights gives their sums too.
struct ValueBlock {
  ByteTile<V_DIM + SUM_ROWS, BLOCK_KV> codes;  // e4m3
  float scale;
};

// Operand order. Of every 16 columns, lane t of a quad has 2t, 2t + 1, 2t + 8 and 2t + 9 in an accumulator, but must
// bring 4t to 4t + 3 to an 8-bit product. A sum over keys can go in any order, so we move v and leave the weights.
__host__ __device__ constexpr int operand_position(int key) {
  return key / 16 * 16 + key % 8 / 2 * 4 + key % 16 / 8 * 2 + key % 2;
}

// The lane of a quad that gets this key's scores.
__host__ __device__ constexpr int lane_of_key(int key) { return key % 8 / 2; }

// The blocks of all heads, in scratch memory. gpu/fp8.py fills it in.
struct Quantized {
  QueryBlock* q;
  KeyBlock* k;
  ValueBlock* v;
  int q_blocks, kv_blocks;  // of each head

  // These give the index of the block that has a row. A row outside the sequence counts as the nearest one inside.
  INLINE i64 query_block(const Params& p, const Head& head, int row) const {
    row = max(min(row, head.q_length(p) - 1), 0);
    return (i64(head.batch) * p.heads + head.head) * q_blocks + row_block_of<QUERIES>(p, head, row, QUERY_BLOCK_ROWS);
  }
  INLINE i64 key_block(const Params& p, const Head& head, int row) const {
    row = max(min(row, head.kv_length(p) - 1), 0);
    const int block = PAGED ? row / BLOCK_KV : row_block_of<KEYS>(p, head, row, BLOCK_KV);
    return (i64(head.kv_batch(p)) * (p.heads / p.group) + head.kv_head) * kv_blocks + block;
  }
};
