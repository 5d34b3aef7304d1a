// Checks the lengths, offsets, cu_seqlens, pages and indices that the host has not seen.
// gpu/invalid.py is the host half. Macro: THREADS.
//
// The attention kernels clamp these values, which keeps them in bounds but turns a mistake into plausible numbers. So
// `fill_invalid` runs after them, and overwrites with NaN the results of each sequence that had an invalid value.
#include "common/pages.cuh"
#include "ptx/pdl.cuh"

struct CheckedSide {
  Side side;
  bool* bad_cu_seqlens;  // a flag for each entry of cu_seqlens, or null if the host has checked them
  i64 rows;
};

// Runs before attention, in one block, if cu_seqlens lie on the GPU. If they decrease, two sequences get the same rows,
// and a bad one could overwrite a good one. So each bad entry is flagged, and replaced by the last good entry.
extern "C" __global__ __launch_bounds__(THREADS) void repair_cu_seqlens(const CheckedSide given, i64* repaired,
                                                                        const i64 count) {
  ptx::griddepcontrol_launch_and_wait();
  const Integers cu_seqlens = given.side.cu_seqlens;
  auto is_in_range = [&](i64 i) {
    return i == 0 ? cu_seqlens[i] == 0 : 0 <= cu_seqlens[i] && cu_seqlens[i] <= given.rows;
  };
  bool any_bad = false;
  for (i64 i = threadIdx.x; i < count; i += THREADS) {
    any_bad |= !is_in_range(i) || (i > 0 && cu_seqlens[i] < cu_seqlens[i - 1]);
    repaired[i] = cu_seqlens[i], given.bad_cu_seqlens[i] = false;
  }
  if (!__syncthreads_or(any_bad) || threadIdx.x > 0) return;

  // Of two entries in the wrong order, either may be at fault, so both count as bad.
  for (i64 i = count - 1, min_after = given.rows; i >= 0; --i) {
    given.bad_cu_seqlens[i] = !is_in_range(i) || cu_seqlens[i] > min_after;
    if (is_in_range(i)) min_after = min(min_after, cu_seqlens[i]);
  }
  for (i64 i = 0, max_before = 0, last_good = 0; i < count; ++i) {
    given.bad_cu_seqlens[i] |= cu_seqlens[i] < max_before;
    if (is_in_range(i)) max_before = max(max_before, cu_seqlens[i]);
    repaired[i] = last_good = given.bad_cu_seqlens[i] ? last_good : cu_seqlens[i];
  }
}

// An output array of shape (batch, heads, rows, columns), with its strides in bytes.
struct Result {
  u8* data;
  i64 heads, columns, itemsize;
  i64 batch_stride, head_stride, row_stride, column_stride;
};

struct Results {
  Result arrays[4];
  int count, first_of_keys;  // the arrays in use, and the first whose rows are keys, as those of d_k are
  u8* param_grads;           // gradients that all the sequences add to, so any invalid one spoils them
  i64 total_bytes;
};

// A flag for each sequence, which sparse/lists.cu has set, or null if the call has no `indices`.
struct BadIndices {
  int* flags;
};

INLINE bool is_invalid(const CheckedSide& checked, int sequence, const Rows& clamped) {
  const Side& side = checked.side;
  return (checked.bad_cu_seqlens && (checked.bad_cu_seqlens[sequence] || checked.bad_cu_seqlens[sequence + 1])) ||
         (side.lengths && side.lengths[sequence] != clamped.length) ||
         (side.offsets && side.offsets[sequence] != side.position(sequence));
}

constexpr u8 NAN_BYTE = 0xff;  // all ones are NaN in each of the dtypes

INLINE void fill(const Result& result, int batch, const Rows& rows) {
  const i64 row_bytes = result.columns * result.itemsize, head_bytes = rows.padded_length * row_bytes;
  for (i64 i = threadIdx.x; i < result.heads * head_bytes; i += THREADS) {
    const i64 head = i / head_bytes, row = rows.start + i % head_bytes / row_bytes;
    u8* first = result.data + batch * result.batch_stride + head * result.head_stride + row * result.row_stride;
    first[i % row_bytes / result.itemsize * result.column_stride + i % result.itemsize] = NAN_BYTE;
  }
}

// One block checks each sequence. Filling is slow, but only an invalid call gets that far.
extern "C" __global__ __launch_bounds__(THREADS) void fill_invalid(const CheckedSide queries, const CheckedSide keys,
                                                                   const PageTable table, const Results results,
                                                                   const BadIndices indices) {
  ptx::griddepcontrol_wait();
  const int sequence = blockIdx.x;
  const bool is_last = sequence + 1 == gridDim.x;
  const Rows q_rows(queries.side, sequence, is_last, queries.rows), kv_rows(keys.side, sequence, is_last, keys.rows);
  bool invalid = is_invalid(queries, sequence, q_rows) || is_invalid(keys, sequence, kv_rows);
  invalid |= indices.flags && indices.flags[sequence];
  if (table.page_size) {
    const int* entries = table.entries + i64(sequence) * table.max_pages;
    const int in_use = ceil_div(kv_rows.length, table.page_size);
    _Pragma("unroll 8") for (int i = threadIdx.x; i < in_use; i += THREADS) invalid |= u32(entries[i]) >= table.pages;
  }
  if (!__syncthreads_or(invalid)) return;

  UNROLL for (int i = 0; i < 4; ++i) {
    const bool of_keys = i >= results.first_of_keys, is_packed = bool((of_keys ? keys : queries).side.cu_seqlens);
    if (i < results.count) fill(results.arrays[i], is_packed ? 0 : sequence, of_keys ? kv_rows : q_rows);
  }
  for (i64 i = threadIdx.x; i < results.total_bytes; i += THREADS) results.param_grads[i] = NAN_BYTE;
}
