// The operands of a warp's matrix products, d += a * b. Each is 16 x 16, in a 16-bit type T.
#pragma once
#include "common/shared_tile.cuh"
#include "fragments/fragment.cuh"
#include "ptx/mma.cuh"

// An operand fragment: a 16 x 16 matrix spread over a warp. A thread has one register of each 8 x 8 quarter.
template <class T> struct OperandFragment {
  u32 registers[4];
};

// sums += a * b, as two instructions of 16 x 8. `sums` is a thread's 8 accumulators of the 16 x 16 result.
INLINE void add_product(float* sums, const OperandFragment<float16>& a, const OperandFragment<float16>& b) {
  ptx::mma_sync_f16(sums, a.registers, b.registers);
  ptx::mma_sync_f16(sums + 4, a.registers, b.registers + 2);
}
INLINE void add_product(float* sums, const OperandFragment<bfloat16>& a, const OperandFragment<bfloat16>& b) {
  ptx::mma_sync_bf16(sums, a.registers, b.registers);
  ptx::mma_sync_bf16(sums + 4, a.registers, b.registers + 2);
}

// A thread's 8 accumulators for the 16 columns of a fragment that start at `column`.
template <int Width> INLINE float* accumulators_at(Fragment<Width>& fragment, int column) {
  return fragment.registers + column / 2;
}

// Rounds a thread's 8 accumulators to T. Their layout is already that of an A operand, so no lane needs another's.
template <class T> INLINE OperandFragment<T> rounded(const float* numbers) {
  OperandFragment<T> operand;
  UNROLL for (int i = 0; i < 4; ++i) operand.registers[i] = T::pair(numbers[2 * i], numbers[2 * i + 1]);
  return operand;
}

// Load the 16 x 16 matrix at (top, column) of a shared tile: as an A or a B operand, as it lies or transposed.
// The four differ in the order of the quarters, and in whether `ldmatrix` transposes each.
template <bool Transpose, class T> INLINE OperandFragment<T> load_operand(const T& row_of_lane) {
  OperandFragment<T> operand;
  ptx::ldmatrix<Transpose>(operand.registers, &row_of_lane);
  return operand;
}
template <class Tile> INLINE auto load_a(Tile& tile, u32 top, u32 column) {
  return load_operand<false>(tile.near(top, column, lane() % 16, lane() / 16 * 8));
}
template <class Tile> INLINE auto load_a_transposed(Tile& tile, u32 top, u32 column) {
  return load_operand<true>(tile.near(top, column, lane() % 8 + lane() / 16 * 8, lane() & 8));
}
template <class Tile> INLINE auto load_b(Tile& tile, u32 top, u32 column) {
  return load_operand<true>(tile.near(top, column, lane() % 16, lane() / 16 * 8));
}
template <class Tile> INLINE auto load_b_transposed(Tile& tile, u32 top, u32 column) {
  return load_operand<false>(tile.near(top, column, lane() % 8 + lane() / 16 * 8, lane() & 8));
}
