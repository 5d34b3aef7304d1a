// The Jacobian-vector product (JVP) of attention, in one pass. With t for a tangent, and p for the weights:
//   t_score = scale * (t_q . k + q . t_k), times the derivative of any variant's score
//   t_lse   = sum of p * t_score
//   t_out   = sum of (p * t_score) * v + p * t_v, less t_lse * out
// That is six products, where the forward pass has two. The sums of the last two lines are built on weights that are
// not yet normalised, so the online softmax rescales them just as it does `out` and the row's sum.
#pragma once
#include "common/epilogue.cuh"

// What a kernel is given beside `Params`. gpu/jvp.py fills it in.
struct Tangents {
  Tensor<const Element> q;
  KeyTensor k, v;
  Tensor<Output> out;
  Sum* lse;  // or null
};

// The epilogue of one row. `t_sum` is the sum of p * t_score over the keys.
struct TangentEpilogue : RowEpilogue {
  Sum factor, t_lse;

  INLINE TangentEpilogue(const Params& p, const WorkItem& item, int query, Sum max_of_keys, Sum sum_of_keys, Sum t_sum)
      : RowEpilogue(p, item, query, max_of_keys, sum_of_keys), factor(weight_scale * normaliser(row_sum)) {
    t_lse = zero_if_padding(t_sum * (Variant::drops_weights ? factor / Sum(p.dropout_rescale) : factor));
  }

  // An element of each result, from the accumulators.
  INLINE Sum out(Sum total) const { return zero_if_padding(total * factor); }
  INLINE Sum t_out(Sum total, Sum t_total) const { return out(t_total - t_lse * total); }

  INLINE void store_statistics(const Params& p, const Tangents& t, const WorkItem& item, int query) const {
    RowEpilogue::store_statistics(p, item, query);
    if (is_written && t.lse) t.lse[item.row_index(p, query)] = t_lse;
  }
};
