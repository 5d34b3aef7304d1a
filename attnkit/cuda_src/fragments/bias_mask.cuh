// Loads the elements of the bias and the mask that match a thread's part of a fragment of scores.
// Macros: HAS_BIAS, HAS_MASK.
#pragma once
#include "common/block.cuh"
#include "common/work.cuh"
#include "fragments/fragment.cuh"

// Two neighbouring elements of a row. They stay in their own type, so that two 16-bit ones share a register.
template <class T, int Size = sizeof(T)> struct alignas(2 * Size) Vec2 {
  T values[2];

  static INLINE Vec2 of(T first, T second) { return {first, second}; }
  INLINE T operator[](int i) const { return values[i]; }
};
template <class T> struct Vec2<T, 2> {
  u32 bits;

  static INLINE Vec2 of(T first, T second) { return {first.bits | u32(second.bits) << 16}; }
  INLINE T operator[](int i) const {
    T value;
    value.bits = bits >> 16 * i;
    return value;
  }
};

// Loads a thread's part of the 16 x Width tile at (top, left), and calls take(vec, r, c) for each even column c.
// Elements outside the sequence read as 0.
template <int Width, Axis Across, class T, class Take>
INLINE void fetch_pairs(Matrix<const T> source, const WorkItem& item, int top, int left, Take take) {
  if (Across == QUERIES) source = {source.data, source.column_stride, source.row_stride};
  const int row_end = item.end(Across == KEYS ? QUERIES : KEYS), column_end = item.end(Across);
  const T* rows[2] = {&source(top + fragment_row(0), left + fragment_column(0)),
                      &source(top + fragment_row(1), left + fragment_column(0))};
  const bool inside = top >= 0 && top + 16 <= row_end && left + Width <= column_end;
  const bool aligned = (u64(&source(0, left)) / sizeof(T) | source.row_stride) % 2 == 0;
  if (inside && aligned && source.column_stride == 1) {
    UNROLL for (int r = 0; r < 2; ++r)
      UNROLL for (int c = 0; c < Width / QUAD; c += 2)
        take(*reinterpret_cast<const Vec2<T>*>(rows[r] + c / 2 * 8), r, c);
    return;
  }
  UNROLL for (int r = 0; r < 2; ++r) {
    const int row = top + fragment_row(r);
    const int columns = 0 <= row && row < row_end ? column_end - left - fragment_column(0) : 0;
    UNROLL for (int c = 0; c < Width / QUAD; c += 2, rows[r] += 8 * source.column_stride) {
      const T first = c / 2 * 8 < columns ? rows[r][0] : T{};
      take(Vec2<T>::of(first, c / 2 * 8 + 1 < columns ? rows[r][source.column_stride] : T{}), r, c);
    }
  }
}

#if GATHERS_KEYS
// The same for gathered keys, which are not neighbours.
template <int Width, Axis, class T, class Take>
INLINE void fetch_pairs(const GatheredPairs<const T>& source, const WorkItem& item, int top, int left, Take take) {
  UNROLL for (int r = 0; r < 2; ++r) {
    const int row = top + fragment_row(r);
    auto at = [&](int c) { return row < item.q_end && item.kv_end ? source(row, left + fragment_column(c)) : T{}; };
    UNROLL for (int c = 0; c < Width / QUAD; c += 2) take(Vec2<T>::of(at(c), at(c + 1)), r, c);
  }
}
#endif

// For the kernels that have no BiasPrefetcher.
struct NoBiasPrefetcher {
  template <class... Ignored> INLINE bool fetch(Ignored&&...) const { return false; }
};

// A thread's biases and mask bits. Fetch them before the product that gives the scores, which then hides the loads.
// `Across` is the axis of the fragment's columns: KEYS, or QUERIES if the scores are transposed.
template <int Width, Axis Across = KEYS> struct PairInputs {
  Vec2<Bias> biases[2][Width / QUAD / 2];
  u32 mask_bits[2] = {0, 0};
  static_assert(!HAS_MASK || Width / QUAD <= 32);

  template <class Prefetcher>
  INLINE void fetch(const Params& p, const WorkItem& item, int top, Block block, Prefetcher& prefetcher) {
    const int left = block.first;
    if (HAS_BIAS && !prefetcher.fetch(biases, p, item, top, left))
      fetch_pairs<Width, Across>(item.bias(p), item, top, left,
                                 [&](Vec2<Bias> vec, int r, int c) { biases[r][c / 2] = vec; });
    if (HAS_MASK && !block.all_visible) {
      mask_bits[0] = mask_bits[1] = 0;
      fetch_pairs<Width, Across>(item.mask(p), item, top, left, [&](Vec2<u8> vec, int r, int c) {
        mask_bits[r] |= u32((vec[0] != 0) | (vec[1] != 0) << 1) << c;
      });
    }
  }

  INLINE float bias(int r, int c) const { return HAS_BIAS ? float(biases[r][c / 2][c % 2]) : 0; }
  INLINE bool mask(int r, int c) const { return mask_bits[r] >> c & 1; }
};
