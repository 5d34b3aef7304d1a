// Step 3: a swizzle, so that the eight rows of a square lie in different banks.
//
// attnkit: dtypes = ["bfloat16"]
// attnkit: dims = [128]
// attnkit: whole_tiles = true
// attnkit: without = ["causal", "lse", "strides"]
// attnkit: settings = { block_q = [64, 128], block_kv = [64] }
#include "ldmatrix_operands.cuh"
#include "one_stage.cuh"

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

extern "C" __global__ __launch_bounds__(THREADS) void forward(const Params p) {
  __shared__ Tile k_tile, v_tile;
  copy_and_attend(k_tile, v_tile, p);
}
