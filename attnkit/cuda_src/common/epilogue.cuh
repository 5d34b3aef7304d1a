// The epilogue of one row: what is left to do after its last key, for sinks, dropout and padding. Macro: HAS_SINKS.
#pragma once
#include "common/work.cuh"

struct RowEpilogue {
  bool is_written, is_padding;  // a row of padding is written too, as zeros
  Sum row_max, row_sum;
  Sum weight_scale = 1;  // the result is multiplied by weight_scale / row_sum

  INLINE RowEpilogue(const Params& p, const WorkItem& item, int query, Sum max_of_keys, Sum sum_of_keys)
      : is_padding(item.is_padding(p, query)), row_max(max_of_keys), row_sum(sum_of_keys) {
    is_written = item.has_query(query) || is_padding;
    if (is_padding) row_sum = 0;
    if (HAS_SINKS) {  // a sink acts as one more key, whose value is 0
      const Sum sink = p.sink(item.head_of(query)), keys_max = row_sum == 0 ? LOWEST : row_max;
      row_max = fmax(keys_max, sink);
      weight_scale = exp(keys_max - row_max);
      row_sum = row_sum * weight_scale + exp(sink - row_max);
    } else if (is_padding) {
      row_max = LOWEST;
    }
    if (Variant::drops_weights) weight_scale *= Sum(p.dropout_rescale);
  }

  INLINE Sum zero_if_padding(Sum value) const { return is_padding ? 0 : value; }

  INLINE void store_statistics(const Params& p, const WorkItem& item, int query) const {
    const int row = item.q_start() + item.query_row(query);
    if (is_written) p.store_row_statistics(item.batch, item.head_of(query), row, row_max, row_sum);
  }
};

// Whether a block has nothing to do, in a build with ONLY_LARGE_LSE_TILES. The backward pass cannot recover accurate
// weights from a large `lse`, so it runs that build of the forward kernel to get `row_max` and `row_sum`. Only the
// tiles that have such a row are computed, and `lse` is left as it is.
INLINE bool skips_tile(const Params& p, const WorkItem& item) {
#ifdef ONLY_LARGE_LSE_TILES
  const int query = item.q_begin + threadIdx.y * blockDim.x + threadIdx.x;
  return !__syncthreads_or(item.has_query(query) && is_large_lse(p.lse[item.row_index(p, query)]));
#else
  return false;
#endif
}
