// Step 2: a swizzle, so that the eight rows of a square lie in different banks.
//
// attnkit: dtypes = ["bfloat16"]
// attnkit: dims = [128]
// attnkit: whole_tiles = true
// attnkit: without = ["causal", "lse", "strides"]
// attnkit: settings = { block_q = [64], block_kv = [64] }
#include "one_stage.cuh"
#include "plain_values.cuh"

// A row is 16 groups of 8 columns. This says at which of the 16 places a group of this row is stored.
INLINE u32 place_of(u32 group, u32 row) {
  // BEGIN ANSWER
  return group ^ (row % 8);
  // END ANSWER
}

struct alignas(16) Tile {
  Element groups[BLOCK_KV][DIM / 8][8];

  INLINE Element& operator()(u32 row, u32 column) { return groups[row][place_of(column / 8, row)][column % 8]; }
};

// The loads of step 1.
INLINE OperandPair load_keys(Tile& k, int key, int d) {
  OperandPair b;
  UNROLL for (int i = 0; i < 4; ++i) b.at[i] = pair_at(k(key + i / 2 * 8 + lane_row(), d + i % 2 * 8 + lane_column()));
  return b;
}

extern "C" __global__ __launch_bounds__(THREADS) void forward(const Params p) {
  __shared__ Tile k_tile, v_tile;
  copy_and_attend(k_tile, v_tile, p);
}
