// The values' B operands by plain loads, for steps 1 and 2.
#pragma once
#include "warp_products.cuh"

// 16 values from `key`, and 16 of their columns from `d`. This product sums along the keys,
// so a pair is in two rows and takes two loads.
template <class Tile> INLINE OperandPair load_values(Tile& v, int key, int d) {
  OperandPair b;
  UNROLL for (int i = 0; i < 4; ++i) {
    const int row = key + i % 2 * 8 + lane_column(), column = d + i / 2 * 8 + lane_row();
    b.at[i] = v(row, column).bits | v(row + 1, column).bits << 16;
  }
  return b;
}
