// A warp's 16 rows of a work item, when they are consecutive queries of one head. The wide kernels are written against
// this interface, so that they can decode too: decode/packed_rows.cuh has the other kind of rows.
#pragma once
#include "fragments/warp_tile.cuh"
#include "wide/rows.cuh"

struct QueryRows {
  static constexpr bool MAY_BE_PARTIAL = false;
  WorkItem item;
  int top;  // the first of the warp's rows, within the item

  INLINE Walk<BLOCK_KV> walk(const Params& p) const { return {p, item}; }
  INLINE Row<Element> query(const Params& p, int row) const {
    return row_of(item.q(p), item.q_begin + top + row, max(item.q_end, 0));
  }
  INLINE WarpTile<BLOCK_KV> against(const Params& p, Block block) const { return {p, item, item.q_begin + top, block}; }
  INLINE Destination finish(const Params& p, int row, float row_max, float row_sum, bool stores_statistics) const {
    return finish_query(p, item, item.q_begin + top + row, row_max, row_sum, stores_statistics);
  }
};
