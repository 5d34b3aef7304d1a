// What every step of lessons 6 and 7 shares: a warp's registers, and all that is done to them between the products.
// A warp owns 16 queries. mma.sync and wgmma spread a matrix over its lanes in the same way, so this serves both.
//
// The steps take only bfloat16, dim 128 and whole tiles, with no mask. That keeps them short.
#pragma once
#include "attnkit.cuh"

constexpr int WARP_ROWS = 16;

// In every 8 x 8 square of a matrix, a lane holds two neighbouring elements: of this row, from this column.
INLINE int lane_row() { return lane() / 4; }
INLINE int lane_column() { return lane() % 4 * 2; }

// A lane's part of 16 x Columns floats. For each 8 columns it has four: two of lane_row(), and two of lane_row() + 8.
template <int Columns> struct Accumulators {
  float at[Columns / 2];

  INLINE float* from_column(int column) { return &at[column / 2]; }
  static INLINE int row_of(int index) { return index / 2 % 2; }  // 0 for the lane's upper row, and 1 for its lower
};

// A lane's part of 16 x Columns 16-bit numbers, two to a register, in the same order. Four registers are 16 columns,
// which is the A operand of one instruction.
template <int Columns> struct Operands {
  u32 at[Columns / 4];

  INLINE const u32* from_column(int column) const { return &at[column / 4]; }
};

// Two neighbouring 16-bit numbers, as one register.
INLINE u32 pair_at(const Element& first) { return *reinterpret_cast<const u32*>(&first); }

// The queries are used for every tile of keys, so they go straight to registers and stay there.
INLINE Operands<DIM> load_queries(const Params& p, const Assignment& mine, int warp) {
  const auto q = p.q.of(mine.batch, mine.head);
  const Element* upper = &q(mine.first + warp * WARP_ROWS + lane_row(), 0) + lane_column();
  Operands<DIM> queries;
  UNROLL for (int i = 0; i < DIM / 4; ++i) queries.at[i] = pair_at(upper[i % 2 * 8 * DIM + i / 2 * 8]);
  return queries;
}

// The result so far for a warp's queries, with the running totals of online softmax.
struct WarpResult {
  Accumulators<DIM> out = {};
  float row_max[2] = {LOWEST, LOWEST}, lane_sum[2] = {0, 0};

  // Turns a tile's scores into its weights, and corrects the totals for any new maximum.
  INLINE Operands<BLOCK_KV> softmax(Accumulators<BLOCK_KV>& scores, const Params& p) {
    const float scale = scale_of(p) * LOG2_E;  // the hardware's exponential is 2^x
    float new_max[2] = {row_max[0], row_max[1]}, correction[2];
    UNROLL for (int i = 0; i < BLOCK_KV / 2; ++i) {
      scores.at[i] = rounded_product(scores.at[i], scale);
      new_max[scores.row_of(i)] = fmaxf(new_max[scores.row_of(i)], scores.at[i]);
    }
    UNROLL for (int r = 0; r < 2; ++r) {
      new_max[r] = max_across<4>(new_max[r]);  // four lanes share a row
      correction[r] = ptx::ex2_approx(row_max[r] - new_max[r]);
      row_max[r] = new_max[r];
      lane_sum[r] *= correction[r];
    }
    UNROLL for (int i = 0; i < DIM / 2; ++i) out.at[i] *= correction[out.row_of(i)];

    Operands<BLOCK_KV> weights;
    UNROLL for (int i = 0; i < BLOCK_KV / 2; i += 2) {
      const int r = scores.row_of(i);
      const float left = ptx::ex2_approx(scores.at[i] - row_max[r]);
      const float right = ptx::ex2_approx(scores.at[i + 1] - row_max[r]);
      lane_sum[r] += left + right;
      weights.at[i / 2] = Element::pair(left, right);
    }
    return weights;
  }

  INLINE void store(const Params& p, const Assignment& mine, int warp) {
    const auto result = p.out.of(mine.batch, mine.head);
    UNROLL for (int r = 0; r < 2; ++r) {
      const float factor = 1 / sum_across<4>(lane_sum[r]);
      Output* row = &result(mine.first + warp * WARP_ROWS + 8 * r + lane_row(), 0) + lane_column();
      UNROLL for (int column = 0; column < DIM; column += 8) {
        const float* two = out.from_column(column) + 2 * r;
        *reinterpret_cast<u32*>(row + column) = Output::pair(two[0] * factor, two[1] * factor);
      }
    }
  }
};
