// Step 3: ldmatrix loads four 8 x 8 squares in one instruction, and deals them out to the lanes.
//
// attnkit: dtypes = ["bfloat16"]
// attnkit: dims = [128]
// attnkit: whole_tiles = true
// attnkit: without = ["causal", "lse", "strides"]
// attnkit: settings = { block_q = [64], block_kv = [64] }
#include "common/shared_tile.cuh"
#include "one_stage.cuh"
#include "ptx/mma.cuh"

using Tile = SharedTile<BLOCK_KV, DIM>;  // the library's tile, which has the swizzle of step 2

// Lane l points at row l % 8 of square l / 8, and that square lands in b.at[l / 8] of all the lanes.
INLINE OperandPair load_keys(Tile& k, int key, int d) {
  OperandPair b;
  const int square = lane() / 8, row = lane() % 8;
  // BEGIN ANSWER
  ptx::ldmatrix<false>(b.at, &k(key + square / 2 * 8 + row, d + square % 2 * 8));
  // END ANSWER
  return b;
}

// With `true`, each square is transposed on its way, which is what the values need.
INLINE OperandPair load_values(Tile& v, int key, int d) {
  OperandPair b;
  const int square = lane() / 8, row = lane() % 8;
  ptx::ldmatrix<true>(b.at, &v(key + square % 2 * 8 + row, d + square / 2 * 8));
  return b;
}

extern "C" __global__ __launch_bounds__(THREADS) void forward(const Params p) {
  __shared__ Tile k_tile, v_tile;
  copy_and_attend(k_tile, v_tile, p);
}
