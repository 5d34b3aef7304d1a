// Wide heads with `mma.sync`: four warps share 16 rows, and each takes a slice, a quarter of the columns.
// Macro: THREADS.
//
// A slice of the resident rows fits in a warp's registers, beside its slice of the result. So shared memory holds only
// the streamed tiles, and a card with 99 KB has enough. In return a warp gets only a part of each dot product, and the
// four must add up their parts through shared memory.
#pragma once
#include "mma/operands.cuh"
#include "wide/rows.cuh"

constexpr int SLICES = 4, WARPS = THREADS / WARP;

INLINE int my_slice() { return threadIdx.x / WARP % SLICES; }
INLINE int my_top_row() { return threadIdx.x / WARP / SLICES * 16; }

// A warp's slice of its 16 resident rows, as A operands.
template <int Depth> struct ResidentSlice {
  static constexpr int WIDTH = Depth / SLICES;
  OperandFragment<Element> operands[WIDTH / 16];

  // `find(r)` gives row `r` of the 16. This happens only once for a work item, so it reads global memory directly.
  template <class Find> INLINE void load(int columns, Find find) {
    UNROLL for (int r = 0; r < 2; ++r) {
      const Row<Element> row = find(fragment_row(r));
      auto bits = [&](int c) -> u32 {
        const int column = my_slice() * WIDTH + fragment_column(c);
        return row.exists && column < columns ? row.data[column * row.column_stride].bits : 0;
      };
      UNROLL for (int c = 0; c < WIDTH / QUAD; c += 2)
        operands[c / 4].registers[c % 4 + r] = bits(c) | bits(c + 1) << 16;
    }
  }

  // This slice's part of resident * transpose(streamed).
  template <int Rows, int Columns> INLINE Fragment<Rows> partial_dots(SharedTile<Rows, Columns>& streamed) const {
    Fragment<Rows> dots = {};
    UNROLL for (int d = 0; d < WIDTH; d += 16)
      UNROLL for (int j = 0; j < Rows; j += 16)
        add_product(accumulators_at(dots, j), operands[d / 16], load_b_transposed(streamed, j, my_slice() * WIDTH + d));
    return dots;
  }
};

// The parts of the dot products, in shared memory. A barrier must come between `write` and `total`.
template <int Width> struct PartialDots {
  float4 parts[WARPS][Width / 8][WARP];

  INLINE void write(const Fragment<Width>& dots) {
    const float* x = dots.registers;
    UNROLL for (int i = 0; i < Width / 8; ++i, x += 4) parts[threadIdx.x / WARP][i][lane()] = {x[0], x[1], x[2], x[3]};
  }

  // All four warps add in the same order, so they get the same bits.
  INLINE Fragment<Width> total() const {
    Fragment<Width> dots = {};
    UNROLL for (int slice = 0; slice < SLICES; ++slice) {
      float* x = dots.registers;
      UNROLL for (int i = 0; i < Width / 8; ++i, x += 4) {
        const float4 part = parts[threadIdx.x / WARP / SLICES * SLICES + slice][i][lane()];
        x[0] += part.x, x[1] += part.y, x[2] += part.z, x[3] += part.w;
      }
    }
    return dots;
  }
};

// result += factors * this warp's slice of streamed
template <int Width, int Rows, int Columns>
INLINE void add_rows(Fragment<Width>& result, Fragment<Rows>& factors, SharedTile<Rows, Columns>& streamed) {
  UNROLL for (int j = 0; j < Rows; j += 16) {
    const auto a = rounded<Element>(accumulators_at(factors, j));
    UNROLL for (int column = 0; column < Width; column += 16)
      add_product(accumulators_at(result, column), a, load_b(streamed, j, my_slice() * Width + column));
  }
}

// The whole block starts to copy source[first_row:end, :columns] into a tile, and fills the rest with zeros.
template <int Rows, int Columns, class Source>
INLINE void start_loading(SharedTile<Rows, Columns>& tile, const Source& source, int first_row, int end, int columns) {
  start_gathering<THREADS, Rows>(tile, 0, 0, columns, [&](int r) { return row_of(source, first_row + r, end); });
}
