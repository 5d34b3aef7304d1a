// Step 1: both products on the tensor cores. Each lane fetches its own parts of the operands, with plain loads.
//
// attnkit: dtypes = ["bfloat16"]
// attnkit: dims = [128]
// attnkit: whole_tiles = true
// attnkit: without = ["causal", "lse", "strides"]
// attnkit: settings = { block_q = [64], block_kv = [64] }
#include "one_stage.cuh"
#include "plain_values.cuh"

struct alignas(16) Tile {
  Element rows[BLOCK_KV][DIM];

  INLINE Element& operator()(int row, int column) { return rows[row][column]; }
};

// 16 keys from `key`, and 16 of their columns from `d`. The product sums along the columns.
INLINE OperandPair load_keys(Tile& k, int key, int d) {
  OperandPair b;
  // BEGIN ANSWER
  b.at[0] = pair_at(k(key + lane_row(), d + lane_column()));
  b.at[1] = pair_at(k(key + lane_row(), d + lane_column() + 8));
  b.at[2] = pair_at(k(key + lane_row() + 8, d + lane_column()));
  b.at[3] = pair_at(k(key + lane_row() + 8, d + lane_column() + 8));
  // END ANSWER
  return b;
}

extern "C" __global__ __launch_bounds__(THREADS) void forward(const Params p) {
  __shared__ Tile k_tile, v_tile;
  copy_and_attend(k_tile, v_tile, p);
}
