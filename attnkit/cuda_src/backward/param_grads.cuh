// Accumulates the gradients of the variant's parameters, such as a bias or a table. The pass for d_q does this.
#pragma once
#include "backward/pass.cuh"
#include "common/atomic_add.cuh"

constexpr int PARAM_READS = MAKES_D_Q ? Derivative::PARAM_READS : 0;

// Adds a term to one element's gradient. ADD is a plain atomic. The other two phases give the same bits on every run:
// the first finds the largest term, and the second adds each term as a fixed-point fraction of it, in two limbs.
INLINE void add_term(const ParamGrads& param_grads, i64 element, Sum term) {
  ParamSum* sum = param_grads.sums + element;
  if (term == 0) return;
  if (sizeof(ParamSum) == 2 || param_grads.phase == ParamGrads::ADD) {
    atomic_add(sum, term);
  } else if (param_grads.phase == ParamGrads::FIND_LARGEST) {  // compared as bits, so that NaN is the largest
    if constexpr (sizeof(Sum) == 4) atomicMax(reinterpret_cast<u32*>(sum), __float_as_uint(fabs(term)));
    else atomicMax(reinterpret_cast<u64*>(sum), u64(__double_as_longlong(fabs(term))));
  } else {
    const double units = double(term) / *sum * (1 << ParamGrads::LIMB_BITS), whole = rint(units);
    atomicAdd(param_grads.limbs + 2 * element, u64(i64(whole)));
    atomicAdd(param_grads.limbs + 2 * element + 1, u64(i64(rint((units - whole) * (1 << ParamGrads::LIMB_BITS)))));
  }
}

INLINE i64 bias_element(const ParamGrads& param_grads, const WorkItem& item, int query, int key) {
  const i64* strides = param_grads.bias_strides;
  return item.batch * strides[0] + item.head_of(query) * strides[1] +
         (item.q_start() + item.query_row(query)) * strides[2] + (item.kv_start() + item.key_row(key)) * strides[3];
}

// What one pair adds: a term for each element that its score reads. The arrays have one unused entry if there are no
// parameters, since C++ has no empty arrays.
struct ParamTerms {
  i64 elements[PARAM_READS + !PARAM_READS];
  Sum terms[PARAM_READS + !PARAM_READS];

  // A pair that does not count, such as a masked one, adds 0 even if its derivatives are NaN.
  INLINE ParamTerms(const Params& p, const ParamGrads& param_grads, const WorkItem& item, int query, int key, Sum score,
                    Sum bias, Sum d_score, bool counts = true) {
    Partial partials[PARAM_READS + !PARAM_READS];
    Derivative::partials(p, item.pair(query, key), score, bias, partials);
    UNROLL for (int s = 0; s < PARAM_READS; ++s) {
      elements[s] = param_grads.starts[s] + partials[s].element;
      terms[s] = counts ? d_score * partials[s].derivative : 0;
    }
    if (Derivative::has_bias_grad) elements[0] += bias_element(param_grads, item, query, key);  // it is the first
  }
};

// A thread's pending terms. Consecutive pairs often read the same element, so their terms are summed here and share one
// atomic.
struct ParamGradAccumulator {
  i64 elements[PARAM_READS + !PARAM_READS] = {};
  Sum partial_sums[PARAM_READS + !PARAM_READS] = {};
  bool is_duplicate = false;  // another thread has the same pairs, and adds their terms

  INLINE void add(const ParamGrads& param_grads, const ParamTerms& pair, int first_read = 0) {
    if (is_duplicate) return;
    UNROLL for (int s = first_read; s < PARAM_READS; ++s) {
      if (pair.elements[s] != elements[s]) {
        add_term(param_grads, elements[s], partial_sums[s]);
        elements[s] = pair.elements[s], partial_sums[s] = 0;
      }
      partial_sums[s] += pair.terms[s];
    }
  }

  INLINE void flush(const ParamGrads& param_grads) const {
    UNROLL for (int s = 0; s < PARAM_READS; ++s) add_term(param_grads, elements[s], partial_sums[s]);
  }
};
