// Two matrix products on the ordinary (SIMT) cores, with register tiling. Each thread holds a small tile of the result,
// its thread tile, so an operand that it loads from shared memory is used several times.
#pragma once
#include "common/params.cuh"

// A block is SIDE x SIDE threads. Those with the same threadIdx.y, half a warp, share the same rows of the result.
constexpr int SIDE = 16;
// Columns pass through shared memory a slice at a time, so that its size does not depend on the dims.
constexpr int DOT_SLICE = 32, VALUE_SLICE = 4 * SIDE;

// Four neighbouring elements, for vectorised loads from shared memory.
struct alignas(16) Vec4 {
  Sum data[4];
};

// A tile in shared memory.
template <int Rows, int Columns> struct Tile {
  Vec4 vectors[Rows][Columns / 4 + 1];  // padded by one vector, so that rows start in different banks

  INLINE Sum& operator()(int row, int column) { return vectors[row][column / 4].data[column % 4]; }

  // The whole block copies factor * source[first_row:row_end, first_column:column_end], padded with zeros.
  template <class Source>
  INLINE void load(Source source, int first_row, int row_end, int first_column, int column_end, Sum factor = 1) {
    constexpr int STEP = SIDE * SIDE / Columns;
    const int thread = threadIdx.y * SIDE + threadIdx.x, top = thread / Columns, column = thread % Columns;
    const int rows = first_column + column < column_end ? row_end - first_row : 0;
    const Element* next = &source(first_row + top, first_column + column);
    UNROLL for (int down = 0; down < Rows; down += STEP) {
      (*this)(top + down, column) = 0 <= first_row + top + down && top + down < rows ? factor * *next : 0;
      if constexpr (Source::has_row_stride) next += STEP * source.row_stride;
      else next = &source(first_row + top + down + STEP, first_column + column);
    }
  }
};

// The row and column, in the block's tile of scores, of element (r, c) of a thread tile with `Rows` rows.
template <int Rows> INLINE int thread_row(int r) { return threadIdx.y * Rows + r; }
INLINE int thread_column(int c) { return threadIdx.x + c * SIDE; }

// dots += a * transpose(b)
template <int Rows, int Columns>
INLINE void add_dots(Sum (&dots)[Rows][Columns], const Tile<Rows * SIDE, DOT_SLICE>& a,
                     const Tile<Columns * SIDE, DOT_SLICE>& b) {
  _Pragma("unroll 2") for (int d = 0; d < DOT_SLICE / 4; ++d)
    UNROLL for (int r = 0; r < Rows; ++r)
      UNROLL for (int c = 0; c < Columns; ++c) {
        const Vec4 x = a.vectors[thread_row<Rows>(r)][d], y = b.vectors[thread_column(c)][d];
        UNROLL for (int i = 0; i < 4; ++i) dots[r][c] += x.data[i] * y.data[i];
      }
}

// out = out * correction + weights * values
template <int Rows, int Depth>
INLINE void add_values(Vec4 (&out)[Rows], const Sum (&correction)[Rows], const Tile<Rows * SIDE, Depth>& weights,
                       const Tile<Depth, VALUE_SLICE>& values) {
  Vec4 from_block[Rows] = {};  // summed apart from `out`, since one running sum would drift over many keys
  _Pragma("unroll 2") for (int group = 0; group < Depth / 4; ++group)
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec4 w = weights.vectors[thread_row<Rows>(r)][group];
      UNROLL for (int j = 0; j < 4; ++j) {
        const Vec4 v = values.vectors[4 * group + j][threadIdx.x];
        UNROLL for (int i = 0; i < 4; ++i) from_block[r].data[i] += w.data[j] * v.data[i];
      }
    }
  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int i = 0; i < 4; ++i) out[r].data[i] = out[r].data[i] * correction[r] + from_block[r].data[i];
}
