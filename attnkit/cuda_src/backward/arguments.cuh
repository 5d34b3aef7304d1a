// What a backward kernel is given beside `Params`. gpu/backward.py fills it in.
#pragma once
#include "common/work.cuh"

// What the backward pass needs of each query. preprocess.cuh computes it.
//   weight  = exp((score - lse_hi) - lse_lo)
//   d_score = weight * (d_weight - delta), where delta = dot(d_out, out) - d_lse
// lse_hi + lse_lo is `lse`. Usually lse_hi is 0. If `lse` is so large that its rounding would lose the row's sum,
// lse_hi is the row's maximum and lse_lo is the log of its sum.
struct alignas(16) RowTerms {
  Sum lse_hi, lse_lo, delta;
  Sum log2_lse_lo;  // lse_lo * log2(e), for exp2

  static INLINE RowTerms of(Sum lse_hi, Sum lse_lo, Sum delta) { return {lse_hi, lse_lo, delta, lse_lo * LOG2_E}; }
  // For a row that is padding or sees no key: all its weights come out as 0.
  static INLINE RowTerms of_no_row() { return of(0, -minus_infinity(), 0); }
};

// Macro: ROUNDS_PARAM_SUMS, defined if each sum has at most two terms, and is kept in the inputs' own 16 bits.
#ifdef ROUNDS_PARAM_SUMS
using ParamSum = Element;
#else
using ParamSum = Sum;
#endif

// The gradients of the variant's parameters, such as a bias or a table. autodiff/param_grads.py describes the phases.
struct ParamGrads {
  enum Phase { ADD, FIND_LARGEST, ADD_LIMBS };
  static constexpr int MAX_SOURCES = 16, LIMB_BITS = 26;

  ParamSum* sums;
  u64* limbs;
  i64 starts[MAX_SOURCES];
  i64 bias_strides[4];
  int phase;
  int overflows_l2;  // whether the sums are too many to stay in the L2 cache
};

// The weights and the d_scores of some lists of gathered keys; see sparse/factors.cuh. Each is (lists, rows, pitch).
struct ListFactors {
  void *weights, *d_scores;  // of type Element from the tensor cores, and otherwise Sum
  u32 first_list, lists;
  int pitch;

#if HAS_INDICES
  INLINE i64 offset(const Params& p, u32 list, int row) const {
    return (i64(list - first_list) * rows_per_list(p) + row) * pitch;
  }
#endif
};

struct Backward {
  Tensor<const Element> d_out;
  Tensor<Element> d_q, d_k, d_v;
  // These four are laid out like `lse`. All but the first may be null.
  RowTerms* rows;
  DropoutRow* dropout_rows;
  const Sum* d_lse;
  Sum* d_sinks;
  ParamGrads param_grads;
  float4* dq_acc;  // see dq_acc.cuh and ordered_dq.cuh
  u32* dq_turns;   // see ordered_dq.cuh
  u32* head_amax;  // see range_check.cuh
  ListFactors factors;
};
