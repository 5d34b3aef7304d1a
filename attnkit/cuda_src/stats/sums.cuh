// The statistics of the weights, without the matrix.
// Macros: FINDS_KEY_MASS, which tells the second pass from the first; MAY_STORE_MASS, see below.
//
// Both passes give a block some queries and a split of their keys, and compute the scores with the same code, so that
// those have the same bits.
//   Pass 1  finds each row's maximum and sums over the split.
//   Merge   adds up those of a row's splits, if it has several (merge.cu).
//   Pass 2  stores the rows' statistics. It knows the weights, and adds them up for each key. Many blocks add to one
//           key, so they add integers, whose sum does not depend on the order. key_mass.cu turns those into floats.
// If one tile holds all of a head's queries, a key gets only one sum. Then pass 2 can store the float itself, in a
// build with MAY_STORE_MASS. The builds for many queries are spared the test.
#pragma once
#include "common/epilogue.cuh"
#include "common/reduce.cuh"

// Over some keys of a row: the largest score m, the sum of exp(s - m), and the *moment*, of exp(s - m) * (s - m).
// The entropy is log(sum) - moment / sum. `max` may still lack a positive factor, which is passed as `scale`.
struct RowSums {
  Sum max = LOWEST, sum = 0, moment = 0;

  INLINE void move_to(Sum new_max, Sum scale) {
    const Sum shift = (max - new_max) * scale, correction = exp(shift);
    moment = correction == 0 ? 0 : correction * (moment + sum * shift);
    sum *= correction, max = new_max;
  }
  INLINE void merge(RowSums other, Sum scale) {
    move_to(fmax(max, other.max), scale), other.move_to(max, scale);
    sum += other.sum, moment += other.moment;
  }
  // Each thread of an aligned group gets the merge of them all.
  template <int Threads> INLINE void merge_across(Sum scale) {
    move_to(max_across<Threads>(max), scale);
    sum = sum_across<Threads>(sum), moment = sum_across<Threads>(moment);
  }
};

// What turns a row's scores into its weights: exp((score - max) * scale) * factor. A row that is not there has 0.
struct RowWeights {
  Sum max, factor;
};

constexpr int LIMBS = sizeof(Sum) / sizeof(float);  // float64 has a second integer, for what the first rounds away
constexpr u64 NAN_BIT = 1ull << 63;

// What a kernel is given beside `Params`. gpu/stats.py fills it in.
struct Stats {
  RowSums* partials;       // laid out like `lse`, with one for each split
  Sum *row_max, *entropy;  // like `lse`
  u64* limbs;              // (kv_batch, heads, kv_len, LIMBS), and 0 at first. Null if each key gets only one sum
  Sum* key_mass;           // (kv_batch, heads, kv_len), and 0 at first if there are no limbs
  double one;              // the integer that stands for a weight of 1
  int splits;

  // Cuts an item down to one split of its keys, in whole blocks.
  INLINE void narrow(WorkItem& item, int split, int block_keys) const {
    if (splits == 1) return;
    const int keys = ceil_div(ceil_div(item.kv_end, splits), block_keys) * block_keys;
    item.kv_begin = split * keys, item.kv_end = min(item.kv_end, item.kv_begin + keys);
  }

  // A row's sums are stored for each split, and finished once they are merged. In both, an aligned group of
  // `Threads` shares the row.
  template <int Threads>
  INLINE void store_partial(const Params& p, const WorkItem& item, int query, int split, RowSums sums,
                            Sum scale) const {
    sums.merge_across<Threads>(scale);
    const bool is_written = item.has_query(query) || item.is_padding(p, query);  // the merge reads every row
    if (is_written && threadIdx.x % Threads == 0) partials[item.row_index(p, query) * splits + split] = sums;
  }
  template <int Threads>
  INLINE RowWeights finish_row(const Params& p, const WorkItem& item, int query, int split, Sum scale) const {
    const RowSums sums = item.has_query(query) ? partials[item.row_index(p, query) * splits] : RowSums{};
    const RowEpilogue epilogue(p, item, query, fmax(sums.max * scale, LOWEST), sums.sum);
    const Sum factor = sums.sum == 0 ? 0 : epilogue.weight_scale * normaliser(epilogue.row_sum);
    if (epilogue.is_written && split == 0 && threadIdx.x % Threads == 0) {
      const Sum share = sums.sum * factor;  // of the weight, that the keys have. A sink has the rest.
      Sum found = share == 0 ? 0 : -share * log(factor) - sums.moment * factor;
      if (HAS_SINKS && share < 1) found -= (1 - share) * log1p(-share);
      entropy[item.row_index(p, query)] = found < 0 ? 0 : found;
      row_max[item.row_index(p, query)] = sums.sum == 0 ? minus_infinity() : sums.max * scale + 0 * sums.sum;
      epilogue.store_statistics(p, item, query);
    }
    return {sums.max, factor};
  }

  INLINE void add_mass(const Params& p, const WorkItem& item, int key, Sum mass) const {
    if (mass == 0 || !item.has_key(key)) return;
    const i64 index = (i64(item.kv_batch(p)) * p.heads + item.head) * p.kv_len + item.kv_start() + item.key_row(key);
#if MAY_STORE_MASS
    if (!limbs) return void(key_mass[index] = mass);
#endif
    if (isnan(mass)) return void(atomicOr(&limbs[index * LIMBS], NAN_BIT));
    UNROLL for (int limb = 0; limb < LIMBS; ++limb) {
      const Sum whole = rint(mass *= Sum(one));
      atomicAdd(&limbs[index * LIMBS + limb], u64(i64(whole)));
      mass -= whole;
    }
  }
};
