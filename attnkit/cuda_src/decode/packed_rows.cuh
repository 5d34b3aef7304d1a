// A warp's 16 rows of a split, for the wide kernels and 2_hopper.cu. wide/query_rows.cuh has the interface.
#pragma once
#include "common/pair_score.cuh"
#include "decode/split.cuh"
#include "fragments/warp_tile.cuh"
#include "wide/rows.cuh"

// Those rows against one block of keys. Unlike in a WarpTile, each row has a head of its own.
struct PackedWarpTile {
  const Split& item;
  int top;
  Block block;

  // Rows past the end repeat the last one.
  INLINE WorkItem row(const Params& p, int r) const {
    return item.row_of_tile(p, min(top + fragment_row(r), item.rows - 1));
  }

  INLINE void apply_variant(Fragment<BLOCK_KV>& scores, float scale, const Params& p) const {
    const int last_key = block.first + BLOCK_KV - 1;
    const bool is_inside =
        GATHERS_KEYS || (last_key < item.kv_end && causally_visible(item.pair(item.q_begin, last_key)));
    if (SCALE_IS_DEFERRED && block.all_visible && is_inside) return;

    // A long variant would take too long to compile if it were unrolled, so it goes through local memory.
    constexpr int COLUMNS = BLOCK_KV / QUAD;
    UNROLL for (int r = 0; r < 2; ++r) {
      const WorkItem query = row(p, r);
      float of_row[COLUMNS];
      UNROLL for (int c = 0; c < COLUMNS; ++c) of_row[c] = scores(r, c);
#pragma unroll(Variant::score_is_long || Variant::visible_is_long ? 1 : COLUMNS)
      for (int c = 0; c < COLUMNS; ++c)
        of_row[c] = score_of(of_row[c], SCALE_IS_DEFERRED ? 1 : scale, p, query, query.q_begin,
                             block.first + fragment_column(c), block.all_visible);
      UNROLL for (int c = 0; c < COLUMNS; ++c) scores(r, c) = of_row[c];
    }
    __syncwarp();
  }

  INLINE void apply_dropout(Fragment<BLOCK_KV>& weights, const Params& p) const {
    if constexpr (Variant::drops_weights) {
      const WorkItem queries[2] = {row(p, 0), row(p, 1)};
      weights.each([&](float& w, int r, int c) {
        w = Variant::kept(p, queries[r].pair(queries[r].q_begin, block.first + fragment_column(c))) ? w : 0;
      });
    }
  }
};

struct PackedRows {
  static constexpr bool MAY_BE_PARTIAL = true;
  Split item;
  int top;
  const Plan& plan;

  INLINE SplitWalk walk(const Params& p) const { return {p, item}; }
  INLINE Row<Element> query(const Params& p, int row) const {
    const WorkItem query = item.row_of_tile(p, top + row);
    return row_of(query.q(p), query.q_begin, top + row < item.rows ? query.q_end : 0);
  }
  INLINE PackedWarpTile against(const Params& p, Block block) const { return {item, top, block}; }

  INLINE Destination finish(const Params& p, int row, float row_max, float row_sum, bool stores_statistics) const {
    if (top + row >= item.rows) return {nullptr, 0, false, !item.is_only_split};
    if (item.is_only_split) {
      const WorkItem query = item.row_of_tile(p, top + row);
      return finish_query(p, query, query.q_begin, row_max, row_sum, stores_statistics);
    }
    float* partial = plan.partial(p, item.index, top + row);
    if (stores_statistics) partial[p.v_dim] = row_max, partial[p.v_dim + 1] = row_sum;
    return {partial, 1, false, true};
  }
};
