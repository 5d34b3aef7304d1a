// The dot products of tensor_cores.cu, for float16 and bfloat16. Macros: DIM, BLOCK_KV, USES_WGMMA, COPY_BYTES.
#pragma once
#include "fragments/warp_tile.cuh"
#include "mma/operands.cuh"
#if USES_WGMMA
#include "hopper/products.cuh"
#endif

// What turns a dot product into a score.
INLINE float dot_scale(const Params& p) { return full_scale(p); }

// A block of keys in shared memory. One stage is loaded while the other is multiplied.
struct Keys {
  SharedTile<BLOCK_KV, DIM> stages[2];

  INLINE auto& target(int stage) { return stages[stage]; }
  INLINE void prepare() {}  // they are multiplied as they lie
};

// 16 queries, in the registers of A operands.
struct Queries {
  OperandFragment<Element> operands[DIM / 16];

  INLINE void load(const Params& p, const WorkItem& item, int first_query) {
    UNROLL for (int r = 0; r < 2; ++r) {
      const int query = first_query + fragment_row(r), columns = item.has_query(query) ? p.dim : 0;
      const Element* row = &item.q(p)(query, 0);
      auto bits = [&](int column) { return column < columns ? u32(row[column * p.q.column_stride].bits) : 0; };
      UNROLL for (int c = 0; c < DIM / QUAD; c += 2) {
        const int column = fragment_column(c);
        u32& pair = operands[c / 4].registers[c % 4 + r];
        if constexpr (COPY_BYTES >= 4) pair = column < columns ? *reinterpret_cast<const u32*>(row + column) : 0;
        else pair = bits(column) | bits(column + 1) << 16;
      }
    }
  }
};

INLINE void multiply(Fragment<BLOCK_KV>& dots, const Queries& queries, Keys& keys, int stage) {
  auto& tile = keys.stages[stage];
#if USES_WGMMA
  ptx::wgmma_fence();
  UNROLL for (int d = 0; d < DIM; d += 16)
    ptx::Wgmma<BLOCK_KV>::mma_async_rs_k_major(dots.registers, queries.operands[d / 16].registers, describe(tile, d),
                                               d > 0);
  ptx::wgmma_commit_group();
  finish_products<0>(dots);
#else
  dots.clear();
  UNROLL for (int d = 0; d < DIM; d += 16)
    UNROLL for (int j = 0; j < BLOCK_KV; j += 16)
      add_product(accumulators_at(dots, j), queries.operands[d / 16], load_b_transposed(tile, j, d));
#endif
}
