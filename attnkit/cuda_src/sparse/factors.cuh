// d_k and d_v for gathered keys. Macros: DIM and V_DIM, padded to 32; ACCUMULATOR, the type of the sums;
// SLICE_COLUMNS.
//
// A dKV pass cannot keep a tile of keys resident if each query has chosen different ones. So the dQ pass stores the
// *factors* that it has computed anyway, the weights and d_scores of the chosen pairs, and two sparse products remain:
//   d_k += transpose(d_scores) * q        d_v += transpose(weights) * d_out
// To bound that memory, the lists go a batch at a time, and the sums wait in an accumulator. One of three kernels adds
// to it:
//   by_key_mma.cu, by_key_simt.cu  A block owns some keys, and goes through their transposed list. The bits repeat.
//   scatter_mma.cu                 A block owns a list, and adds to its keys with atomics. That is for lists with
//                                  many rows and small blocks of keys, whose rows the others would load for every key.
// convert.cu then scales and rounds the sums.
#pragma once
#include "backward/arguments.cuh"

using Accumulator = ACCUMULATOR;

// The accumulator is (batch, kv_heads, kv_len, DIM + V_DIM). This is the row of one of a head's keys.
INLINE Accumulator* sums_of_key(Accumulator* all, const Params& p, const Head& head, int key) {
  const i64 head_index = i64(head.batch) * (p.heads / p.group) + head.kv_head;
  return all + (head_index * p.kv_len + head.kv_start() + key) * (DIM + V_DIM);
}

// Each 32 columns are stored in the order in which a warp holds them, so that a lane's four make one vector.
INLINE int place_of_column(u32 column) { return column / 32 * 32 + column % 8 * 4 + column % 32 / 8; }

// A block works on a slice of the columns of one gradient, and has a thread for each.
constexpr int THREADS = SLICE_COLUMNS, K_SLICES = ceil_div(DIM, SLICE_COLUMNS);
constexpr int SLICES = K_SLICES + ceil_div(V_DIM, SLICE_COLUMNS);

struct Slice {
  bool is_of_k;
  int left;

  INLINE explicit Slice(int number)
      : is_of_k(number < K_SLICES), left((is_of_k ? number : number - K_SLICES) * SLICE_COLUMNS) {}

  INLINE int columns(const Params& p) const { return is_of_k ? p.dim : p.v_dim; }  // of the whole gradient
  INLINE int first_sum() const { return is_of_k ? left : DIM + left; }
  INLINE PackedMatrix<const Element> rows(const Params& p, const Backward& b, const GatheredHead& list) const {
    return list.rows_of(is_of_k ? p.q : b.d_out);
  }
  template <class T> INLINE const T* factors(const Params& p, const Backward& b, u32 list, int row) const {
    return static_cast<const T*>(is_of_k ? b.factors.d_scores : b.factors.weights) + b.factors.offset(p, list, row);
  }
};

// Some keys of one block of keys, for the kernels that go by key. Blocks of threads are numbered by head, by block of
// keys, by tile within that, and last by slice, so that those which read the same rows run together.
template <int Keys> struct KeyTile {
  static constexpr int PER_BLOCK = ceil_div(INDEX_KEYS, Keys);
  Head head;
  int first_key, offset, keys;  // `offset` counts from the start of the block of keys
  Segment segment;

  INLINE explicit KeyTile(const Params& p) : offset(blockIdx.x / SLICES % PER_BLOCK * Keys) {
    const u32 index = blockIdx.x / SLICES / PER_BLOCK, blocks = row_block_count<KEYS>(p, INDEX_KEYS);
    const RowBlock block = find_row_block<KEYS>(p, index / blocks * p.group, index % blocks, INDEX_KEYS);
    head = block.head, first_key = block.first_row + offset, segment = p.indices.segments[index];
    keys = min(min(Keys, INDEX_KEYS - offset), head.kv_length(p) - first_key);
  }

  INLINE bool has_work() const { return segment.count && keys > 0; }
};
