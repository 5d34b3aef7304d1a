// Brings a warp's tile of a 16-bit bias into registers through shared memory, one step ahead of its use.
// Macro: PREFETCHES_BIAS.
//
// Loaded straight into a fragment's layout, each instruction would take 16 bytes from each of eight rows, and the L1
// cache handles one row at a time. `cp.async` copies whole rows, and `ldmatrix` deals them out, transposed if need be.
#pragma once
#include "fragments/bias_mask.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/mma.cuh"

#if PREFETCHES_BIAS
// As in PairInputs, the fragment is 16 x Width, and `Across` is the axis of its columns.
template <int Width, Axis Across = KEYS> struct BiasPrefetcher {
  static constexpr int QUERY_COUNT = Across == KEYS ? 16 : Width, KEY_COUNT = Across == KEYS ? Width : 16;
  static constexpr int VECTOR = 8, ROW_VECTORS = KEY_COUNT / VECTOR;
  struct alignas(16) Buffer {
    Bias rows[QUERY_COUNT][KEY_COUNT + VECTOR];  // padded against bank conflicts
  };

  Buffer& buffer;
  const Bias* buffered = nullptr;  // the first element of the tile that is in the buffer, or on its way

  INLINE explicit BiasPrefetcher(Buffer& buffer) : buffer(buffer) {}
  INLINE ~BiasPrefetcher() { ptx::cp_async_wait_all(); }

  // Gives false for a tile that is unaligned or reaches outside the sequence. The caller then loads that itself.
  INLINE bool fetch(Vec2<Bias> (&biases)[2][Width / 8], const Params& p, const WorkItem& item, int top, int left) {
    const Bias* wanted = corner(p, item, top, left);
    if (!wanted) return false;
    if (wanted != buffered) ptx::cp_async_wait_all(), __syncwarp(), start_copying(wanted, p);
    ptx::cp_async_wait_all();
    __syncwarp();
    UNROLL for (int column = 0; column < Width; column += 16) {
      u32 words[4];
      if (Across == KEYS) ptx::ldmatrix<false>(words, &buffer.rows[lane() % 16][column + lane() / 16 * 8]);
      else ptx::ldmatrix<true>(words, &buffer.rows[column + lane() % 8 + lane() / 16 * 8][lane() & 8]);
      UNROLL for (int i = 0; i < 4; ++i) biases[i % 2][column / 8 + i / 2].bits = words[i];
    }
    __syncwarp();
    buffered = corner(p, item, top, left + Width);  // the next step's, unless a mask skips it
    if (buffered) start_copying(buffered, p);
    return true;
  }

 private:
  static INLINE const Bias* corner(const Params& p, const WorkItem& item, int top, int left) {
    const int query = Across == KEYS ? top : left, key = Across == KEYS ? left : top;
    const Bias* first = &item.bias(p)(query, key);
    const bool is_inside = query >= 0 && query + QUERY_COUNT <= item.q_end && key + KEY_COUNT <= item.kv_end;
    const bool is_aligned = u64(first) % 16 == 0 && p.bias.row_stride % VECTOR == 0 && p.bias.column_stride == 1;
    return is_inside && is_aligned ? first : nullptr;
  }

  INLINE void start_copying(const Bias* first, const Params& p) {
    // The lanes cover a few whole rows at a time, or else the same part of a few rows.
    constexpr int LANES_ACROSS = ROW_VECTORS & -ROW_VECTORS, ROWS_AT_ONCE = WARP / LANES_ACROSS;
    const u32 row = lane() / LANES_ACROSS, column = lane() % LANES_ACROSS * VECTOR;
    const Bias* from = first + row * p.bias.row_stride + column;
    UNROLL for (int down = 0; down < QUERY_COUNT; down += ROWS_AT_ONCE, from += ROWS_AT_ONCE * p.bias.row_stride)
      UNROLL for (int across = 0; across < KEY_COUNT; across += LANES_ACROSS * VECTOR)
        ptx::cp_async_zfill<16>(&buffer.rows[down + row][across + column], from + across, true);
  }
};
#else
template <int Width, Axis Across = KEYS> struct BiasPrefetcher : NoBiasPrefetcher {
  struct Buffer {};
  INLINE explicit BiasPrefetcher(Buffer&) {}
};
#endif
