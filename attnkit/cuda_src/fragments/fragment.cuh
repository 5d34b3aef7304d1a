// An accumulator fragment: a warp's 16 x Width tile of floats, in the registers where mma.sync and wgmma put it.
//
// Lane l holds rows l / 4 and l / 4 + 8. In each group of 8 columns it holds column 2 * (l % 4) and the next. So a row
// is spread over four neighbouring lanes, a quad.
#pragma once
#include "common/element.cuh"

constexpr int QUAD = 4;

INLINE int lane_in_quad() { return threadIdx.x % QUAD; }

// The tile's row and column for a thread's row `r` (0 or 1) and its `c`th column.
INLINE int fragment_row(int r) { return threadIdx.x % WARP / QUAD + 8 * r; }
INLINE int fragment_column(int c, int lane) { return c / 2 * 8 + c % 2 + 2 * lane; }
INLINE int fragment_column(int c) { return fragment_column(c, lane_in_quad()); }

template <int Width, class T = float> struct Fragment {
  static constexpr int COLUMNS = Width / QUAD;  // per thread
  T registers[2 * COLUMNS];

  INLINE T& operator()(int r, int c) { return registers[c / 2 * 4 + 2 * r + c % 2]; }

  // Calls visit(value, r, c) for each element that this thread holds.
  template <class Visit> INLINE void each(Visit visit) {
    UNROLL for (int c = 0; c < COLUMNS; ++c)
      UNROLL for (int r = 0; r < 2; ++r) visit((*this)(r, c), r, c);
  }
  INLINE void clear() {
    each([](T& x, int, int) { x = 0; });
  }
};
