// The second half of an append: a warp copies one token of one head to its page. Macros: ELEMENT, STORED, THREADS.
#include "cache/block_manager.cuh"
#include "common/element.cuh"
#include "common/reduce.cuh"
#include "ptx/pdl.cuh"

using Stored = STORED;

// The source and the target of a copy, for the keys or for the values.
struct Transfer {
  Tensor<const Element> tokens;
  Tensor<Stored> pool;
  float* scales;
  i64 columns;
};

// A warp copies one row. For an 8-bit cache it quantizes the row, with a scale of its largest magnitude over 127. A row
// that is not finite gets an infinite scale, and so reads back as NaN.
INLINE void write_row(Matrix<Stored> to, float* scale_to, Matrix<const Element> from, int columns) {
  float scale = 0;
  if constexpr (is_int8<Stored>) {
    for (int column = lane(); column < columns; column += WARP) {
      const float x = from(0, column);
      scale = fmaxf(scale, x == x ? fabsf(x) : -minus_infinity());
    }
    scale = max_across<WARP>(scale) / 127;
    if (lane() == 0) *scale_to = scale;
  }
  for (int column = lane(); column < columns; column += WARP) {
    if constexpr (is_int8<Stored>) {
      const float steps = float(from(0, column)) / scale;
      to(0, column) = Stored(isfinite(steps) ? fminf(fmaxf(rintf(steps), -127), 127) : 0);
    } else {
      to(0, column) = Stored(from(0, column));
    }
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void write_tokens(const BlockManager manager, const Batch batch,
                                                                   const PageTable table, const Transfer k,
                                                                   const Transfer v, const u32 blocks_per_head) {
  ptx::griddepcontrol_launch_and_wait();
  if (manager.status->refused) return;
  constexpr int WARPS = THREADS / WARP;
  const u32 head_index = blockIdx.x / blocks_per_head, entry = head_index / table.kv_heads;
  const int head = head_index % table.kv_heads, sequence = batch.target(entry), tokens = batch.tokens(entry);
  const int source_batch = batch.side.cu_seqlens ? 0 : entry, source_start = batch.side.start(entry, batch.rows);
  const int first_token = blockIdx.x % blocks_per_head * WARPS + warp_index();
  for (int token = first_token; token < tokens; token += blocks_per_head * WARPS) {
    const auto where = table.find(sequence, manager.lengths[sequence] - tokens + token);
    auto copy = [&](const Transfer& x) {
      write_row(x.pool.of(where.page, head, where.row), x.scales + table.index(where, head),
                x.tokens.of(source_batch, head, source_start + token), x.columns);
    };
    copy(k);
    if (v.columns) copy(v);  // a latent cache stores no values
  }
}
