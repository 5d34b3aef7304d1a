// Summarises a `mask` array, as common/mask_tiles.cuh describes. A warp does each square. Macro: THREADS.
#include "common/mask_tiles.cuh"
#include "common/reduce.cuh"

struct MaskShape {
  int heads, rows, columns;  // each is 1 if the mask broadcasts along it
};

INLINE u32 flags_of_bytes(u32 four) {
  const bool has_zero_byte = (four - 0x01010101) & ~four & 0x80808080;
  return (four ? MASK_KEEPS_SOME : 0) | (has_zero_byte ? MASK_HIDES_SOME : 0);
}

extern "C" __global__ __launch_bounds__(THREADS) void summarise_mask(const Tensor<const u8> mask, const MaskShape shape,
                                                                     u8* squares, const i64 count) {
  const i64 square = i64(blockIdx.x) * (THREADS / WARP) + warp_index();
  if (square >= count) return;
  const int across = ceil_div(shape.columns, MASK_SQUARE), down = ceil_div(shape.rows, MASK_SQUARE);
  const int top = square / across % down * MASK_SQUARE, left = square % across * MASK_SQUARE;
  const int rows = min(MASK_SQUARE, shape.rows - top), columns = min(MASK_SQUARE, shape.columns - left);
  const i64 head_index = square / across / down;
  const auto source = mask.of(head_index / shape.heads, head_index % shape.heads).from(top, left);

  u32 flags = 0;
  if (columns == MASK_SQUARE && source.column_stride == 1 && (u64(source.data) | source.row_stride) % 16 == 0) {
    constexpr int ROW_LANES = MASK_SQUARE / 16;
    UNROLL for (int down = 0; down < MASK_SQUARE; down += WARP / ROW_LANES) {
      const int row = min(down + int(lane()) / ROW_LANES, rows - 1);
      const uint4 bytes = *reinterpret_cast<const uint4*>(&source(row, lane() % ROW_LANES * 16));
      flags |= flags_of_bytes(bytes.x) | flags_of_bytes(bytes.y) | flags_of_bytes(bytes.z) | flags_of_bytes(bytes.w);
    }
  } else {
    _Pragma("unroll 8") for (int row = 0; row < rows; ++row)
      UNROLL for (int column = 0; column < MASK_SQUARE; column += WARP)
        flags |= source(row, min(column + int(lane()), columns - 1)) ? MASK_KEEPS_SOME : MASK_HIDES_SOME;
  }
  flags = reduce_across<WARP>(flags, [](u32 a, u32 b) { return a | b; });
  if (lane() == 0) squares[square] = flags;
}
