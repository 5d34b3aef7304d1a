// Arrays as a kernel sees them, and where each sequence lies in one.
#pragma once
#include "common/numbers.cuh"

// One head of one sequence. Strides count elements, in 64 bits: an array may hold more than 2^31.
template <class T> struct Matrix {
  static constexpr bool is_paged = false, has_row_stride = true;
  T* data;
  i64 row_stride, column_stride;

  INLINE T& operator()(int row, int column) const { return data[row * row_stride + column * column_stride]; }
  INLINE Matrix from(int row, int column) const { return {&(*this)(row, column), row_stride, column_stride}; }
};

template <class T> struct Tensor {
  T* data;
  i64 batch_stride, head_stride, row_stride, column_stride;

  INLINE Matrix<T> of(int batch, int head) const {
    return {data + batch * batch_stride + head * head_stride, row_stride, column_stride};
  }
  INLINE Matrix<T> of(int batch, int head, int first_row) const { return of(batch, head).from(first_row, 0); }
};

// With the host's limit on lengths, this keeps every position and a tile's overhang within 32 bits.
constexpr int MAX_OFFSET = 1 << 30;

INLINE int clamp(i64 x, int low, int high) { return min(max(x, i64(low)), i64(high)); }

// An optional array of int32 or int64. Both are read where they lie, since converting one would take another launch.
struct Integers {
  const void* data;
  int itemsize;

  INLINE explicit operator bool() const { return data; }
  INLINE i64 operator[](i64 i) const {
    return itemsize == 4 ? static_cast<const int*>(data)[i] : static_cast<const i64*>(data)[i];
  }
};

// The per-sequence options of one side, the queries or the keys: position offsets, lengths and cu_seqlens.
struct Side {
  Integers offsets, lengths, cu_seqlens;  // clamped here, and checked in tools/invalid.cu
  i64 offset;                             // added to the positions of every sequence

  INLINE int position(int sequence) const {
    return offset + (offsets ? clamp(offsets[sequence], -MAX_OFFSET, MAX_OFFSET) : 0);
  }
  INLINE int start(int sequence, int rows) const {
    return cu_seqlens && sequence ? clamp(cu_seqlens[sequence], 0, rows) : 0;
  }
};

// The rows of an array that belong to one sequence. Those from `length` up to `padded_length` are padding.
struct Rows {
  int start, length, padded_length;

  Rows() = default;
  INLINE Rows(const Side& side, int sequence, bool is_last, int rows)
      : start(side.start(sequence, rows)), length(rows) {
    if (side.cu_seqlens) length = max(side.start(sequence + 1, rows) - start, 0);
    padded_length = is_last ? rows - start : length;
    if (side.lengths) length = clamp(side.lengths[sequence], 0, length);
  }
};
