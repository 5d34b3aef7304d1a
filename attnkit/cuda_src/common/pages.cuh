// A paged KV cache. PagedMatrix and PagedTensor have the interface of Matrix and Tensor, so one loader serves both.
#pragma once
#include "common/tensors.cuh"

struct PageTable {
  const int* entries;  // (sequences, max_pages), contiguous
  u32 max_pages, page_size, pages, kv_heads;

  struct Place {
    u32 page, row;
  };

  // Where a key lies in the pool. The key and the table's entry are both clamped, so the result is always in bounds.
  INLINE Place find(int sequence, u32 key) const { return place(entry(sequence, key), key); }
  INLINE u32 entry(int sequence, u32 key) const {
    return __ldg(entries + i64(sequence) * max_pages + min(key / page_size, max_pages - 1));
  }
  INLINE Place place(u32 entry, u32 key) const { return {min(entry, pages - 1), key % page_size}; }

  // A row's index in a contiguous (pages, kv_heads, page_size) array, such as the scales.
  INLINE i64 index(Place where, int head) const { return (i64(where.page) * kv_heads + head) * page_size + where.row; }
};

template <class T> struct PagedMatrix {
  static constexpr bool is_paged = true, has_row_stride = false;  // its `row_stride` holds only within a page
  T* data;
  i64 page_stride, row_stride, column_stride;
  PageTable table;
  const float* scales;
  int sequence, head;

  INLINE T& operator()(int key, int column) const { return row(table.find(sequence, key))[column * column_stride]; }
  INLINE T* row(PageTable::Place where) const { return data + where.page * page_stride + where.row * row_stride; }
  INLINE const float* scale(PageTable::Place where) const { return scales + table.index(where, head); }
};

template <class T> struct PagedTensor {
  Tensor<T> pool;  // (pages, kv_heads, page_size, dim)
  PageTable table;
  const float* scales;  // of a quantized cache: one for each row

  // The last argument is Tensor's `first_row`. It is always 0 here, since paged sequences are never packed.
  INLINE PagedMatrix<T> of(int sequence, int head, int = 0) const {
    T* data = pool.data + head * pool.head_stride;
    return {data, pool.batch_stride, pool.row_stride, pool.column_stride, table, scales, sequence, head};
  }
};
