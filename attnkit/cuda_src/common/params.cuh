// The argument of every attention kernel. gpu/abi/params.py fills it in.
// Users' kernels get it too, so the fields that docs/own-kernels.md lists keep their names and meaning.
// Macros: ELEMENT, the dtype of q, k and v; OUTPUT, that of the result; BIAS, that of any bias; WORDS;
// PAGED, true if k and v lie in pages; STORED, their type there, which is ELEMENT or int8.
#pragma once
#include "common/element.cuh"
#include "common/index_lists.cuh"
#include "common/pages.cuh"

using Output = OUTPUT;
using Bias = BIAS;
using Stored = STORED;
constexpr bool QUANTIZED = is_int8<Stored>;

#if PAGED
using KeyTensor = PagedTensor<const Stored>;
#else
using KeyTensor = Tensor<const Element>;
#endif

// Where a running maximum starts. It is finite, so that a row with no visible key never meets inf - inf.
constexpr Sum LOWEST = Arithmetic<Element>::lowest;

struct Params {
  Tensor<const Element> q;
  KeyTensor k, v;
  Tensor<Output> out;
  Tensor<const Bias> bias;
  Tensor<const u8> mask, mask_tiles;  // the second is a summary of the first, or null; see mask_tiles.cuh
  IndexLists indices;
  Sum *lse, *row_max, *row_sum;  // (batch, heads, q_len), contiguous; each may be null
  const void* sinks;             // (heads,)
  Side queries, keys;
  double q_scale, score_scale;  // score = score_scale * dot(q_scale * q, k); one of the two is 1
  double dropout_rescale;       // 1 / (1 - the dropout probability)
  int batch, sequences;         // equal, except that packed (variable-length) arrays have a batch of 1
  int heads, group;             // `group` query heads share a key head
  int q_len, kv_len, dim, v_dim;
  int batch_origin, head_origin;  // what a variant adds to batch and head indices
  int aligns_ends;                // whether to add each sequence's kv_length - q_length to its queries' positions
  int sinks_are_elements;         // or else they are of type Sum. A model keeps them in its own dtype.
  int decodes_all;                // whether the kernels in decode/ take every sequence, however many queries it has
  i64 words[WORDS];               // the variant's runtime arguments: scalars, and the addresses of tables

  template <class T> INLINE T word(int index) const {
    T value;
    memcpy(&value, &words[index], sizeof(T));
    return value;
  }

  INLINE Sum sink(int head) const {
    return sinks_are_elements ? Sum(static_cast<const Element*>(sinks)[head]) : static_cast<const Sum*>(sinks)[head];
  }

  INLINE void store_row_statistics(int batch, int head, int row, Sum max_of_row, Sum sum_of_row) const {
    const i64 index = (i64(batch) * heads + head) * q_len + row;
#ifndef ONLY_LARGE_LSE_TILES
    if (lse) lse[index] = max_of_row + log(sum_of_row);
#endif
    if (row_max) row_max[index] = max_of_row;
    if (row_sum) row_sum[index] = sum_of_row;
  }
};

// Whether `lse` is so large that its rounding error would show in exp(score - lse).
constexpr int LARGE_LSE = 512;
INLINE bool is_large_lse(Sum lse) { return fabs(lse) > LARGE_LSE && isfinite(lse); }

// The factor that turns exp(score - row_max) into weights. An empty row gets 0, and NaN stays NaN.
INLINE Sum normaliser(Sum row_sum) { return row_sum == 0 ? 0 : 1 / row_sum; }

// A product that the compiler may not fuse into a later subtraction. Fused, a score near 1e11 minus its own
// rounded value would be thousands rather than 0.
INLINE Sum rounded_product(Sum a, Sum b) { return sizeof(Sum) == 8 ? Sum(__dmul_rn(a, b)) : Sum(__fmul_rn(a, b)); }
