// The main loop of steps 1 to 3: copy a tile of keys and one of values, use them, and go on to the next.
#pragma once
#include "warp_products.cuh"

// The thread block copies BLOCK_KV rows. A thread moves 16 bytes at a time, through its registers.
template <class Tile> INLINE void copy(Tile& tile, const Element* rows) {
  UNROLL for (int done = 0; done < BLOCK_KV * DIM; done += 8 * THREADS) {
    const int i = done + 8 * threadIdx.x;
    *reinterpret_cast<uint4*>(&tile(i / DIM, i % DIM)) = __ldg(reinterpret_cast<const uint4*>(rows + i));
  }
}

template <class Tile> INLINE void copy_and_attend(Tile& k_tile, Tile& v_tile, const Params& p) {
  const Assignment mine = my_queries(p);
  const auto k = p.k.of(mine.batch, mine.kv_head), v = p.v.of(mine.batch, mine.kv_head);
  const int warp = threadIdx.x / WARP;
  const Operands<DIM> queries = load_queries(p, mine, warp);
  WarpResult result;
  for (int first = 0; first < p.kv_len; first += BLOCK_KV) {
    copy(k_tile, &k(first, 0));
    copy(v_tile, &v(first, 0));
    __syncthreads();  // the tiles are whole
    attend(result, queries, k_tile, v_tile, p);
    __syncthreads();  // the tiles may be overwritten
  }
  result.store(p, mine, warp);
}
