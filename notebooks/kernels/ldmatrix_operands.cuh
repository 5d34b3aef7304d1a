// The loads of step 3, for step 4.
#pragma once
#include "ptx/mma.cuh"
#include "warp_products.cuh"

template <class Tile> INLINE OperandPair load_keys(Tile& k, int key, int d) {
  OperandPair b;
  ptx::ldmatrix<false>(b.at, &k(key + lane() / 16 * 8 + lane() % 8, d + lane() / 8 % 2 * 8));
  return b;
}

template <class Tile> INLINE OperandPair load_values(Tile& v, int key, int d) {
  OperandPair b;
  ptx::ldmatrix<true>(b.at, &v(key + lane() % 16, d + lane() / 16 * 8));
  return b;
}
