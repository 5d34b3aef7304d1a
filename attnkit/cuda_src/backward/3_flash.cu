// The backward pass of gpu.flash, on the ordinary cores, for every dtype, dim and GPU. Read pass.cuh first.
// Macros: BLOCK_RESIDENT, BLOCK_STREAMED, DIM and V_DIM (rounded up to 64), and those of the headers.
#include "backward/pair.cuh"
#include "backward/range_check.cuh"
#include "common/kahan.cuh"
#include "common/order.cuh"
#include "common/shared_memory.cuh"
#include "flash/thread_tile.cuh"

constexpr int ROWS = BLOCK_RESIDENT / SIDE, COLUMNS = BLOCK_STREAMED / SIDE;  // of a thread tile of scores
using ThreadTile = Sum[ROWS][COLUMNS];

struct Shared {
  Tile<BLOCK_RESIDENT, DOT_SLICE> resident;
  Tile<BLOCK_STREAMED, DOT_SLICE> streamed;
  Tile<BLOCK_RESIDENT, BLOCK_STREAMED> factors;
  Tile<BLOCK_STREAMED, VALUE_SLICE> values;
};
NEEDS_SHARED_MEMORY(Shared)

// The rows [first, end) of an input, which are multiplied by `factor` as they are loaded.
template <class Source> struct Operand {
  Source matrix;
  int first, end, columns;
  Sum factor;
};
template <class Source> Operand(Source, int, int, int, Sum) -> Operand<Source>;

// dots += resident * transpose(streamed)
template <class Resident, class Streamed>
INLINE void add_dots(ThreadTile& dots, const Resident& resident, const Streamed& streamed, Shared& shared) {
  for (int d = 0; d < resident.columns; d += DOT_SLICE) {
    shared.resident.load(resident.matrix, resident.first, resident.end, d, resident.columns, resident.factor);
    shared.streamed.load(streamed.matrix, streamed.first, streamed.end, d, resident.columns, streamed.factor);
    __syncthreads();
    add_dots(dots, shared.resident, shared.streamed);
    __syncthreads();
  }
}

// A thread's part of one gradient of the resident rows.
template <int Width> struct Gradient {
  Vec4 slices[Width / VALUE_SLICE][ROWS] = {};

  // gradient += factors * streamed
  template <class Streamed> INLINE void add(const ThreadTile& factors, const Streamed& streamed, Shared& shared) {
    Sum ones[ROWS];
    UNROLL for (int r = 0; r < ROWS; ++r) {
      ones[r] = 1;
      UNROLL for (int c = 0; c < COLUMNS; ++c) shared.factors(thread_row<ROWS>(r), thread_column(c)) = factors[r][c];
    }
    UNROLL for (int slice = 0; slice < Width / VALUE_SLICE; ++slice) {
      shared.values.load(streamed.matrix, streamed.first, streamed.end, slice * VALUE_SLICE, streamed.columns,
                         streamed.factor);
      __syncthreads();
      add_values(slices[slice], ones, shared.factors, shared.values);
      __syncthreads();
    }
  }

  // Adds the chunk so far to the result, with Kahan compensation, and multiplies the total by `factor`.
  template <class Result>
  INLINE void flush_chunk(Result result, const Outputs& outputs, int top, int columns, bool is_first, Sum factor) {
    UNROLL for (int r = 0; r < ROWS; ++r)
      UNROLL for (int slice = 0; slice < Width / VALUE_SLICE; ++slice)
        UNROLL for (int i = 0; i < 4; ++i) {
          const int row = top + thread_row<ROWS>(r), column = slice * VALUE_SLICE + 4 * threadIdx.x + i;
          if (!outputs.has(row) || column >= columns) continue;
          Sum total = is_first ? 0 : Sum(result(row, column));
          kahan_flush(slices[slice][r].data[i], total);
          result(row, column) = Element(outputs.zero_if_padding(row, total * factor));
        }
  }
};

// Stores both, if keys are gathered, for the kernel that makes d_k and d_v.
INLINE void store_factors(const ThreadTile& weights, const ThreadTile& d_scores, const Params& p, const Backward& b,
                          const WorkItem& item, Block block) {
#if GATHERS_KEYS
  UNROLL for (int r = 0; r < ROWS; ++r)
    if (const int row = item.q_begin + thread_row<ROWS>(r); item.has_query(row))
      UNROLL for (int c = 0; c < COLUMNS; ++c) {
        const i64 index = b.factors.offset(p, item.number(p), row) + block.first + thread_column(c);
        static_cast<Sum*>(b.factors.weights)[index] = weights[r][c];
        static_cast<Sum*>(b.factors.d_scores)[index] = d_scores[r][c];
      }
#endif
}

// As in forward/3_flash.cu, a float32 or float64 result is summed in chunks, so that a long sum does not drift.
constexpr int BLOCKS_PER_CHUNK = sizeof(Element) == sizeof(Sum) ? 64 : 1 << 30;

extern "C" __global__ __launch_bounds__(SIDE* SIDE) void flash_backward(
    const Params p, const Backward b, const Order order) {
  Shared& shared = shared_memory<Shared>();
  WorkItem item = order.item<BLOCK_RESIDENT, RESIDENT>(p, blockIdx.x);
#ifdef ONLY_INACCURATE_HEADS
  if (split_was_accurate(p, b, item)) return;
#endif
  const Inputs resident = inputs_of<RESIDENT>(p, b, item);
  const Outputs outputs(p, b, item);
  const int top = item.begin(RESIDENT);
  // q is scaled as it is loaded, just as in the forward pass.
  const Sum resident_scale = RESIDENT == QUERIES ? p.q_scale : 1, streamed_scale = RESIDENT == QUERIES ? 1 : p.q_scale;

  Gradient<DIM> d_qk;
  Gradient<V_DIM> d_v;
  ParamGradAccumulator param_acc;
  Steps<BLOCK_STREAMED> steps(p, item);
  for (bool first = true, last = false; !last; first = false) {
    for (int blocks = 0; blocks < BLOCKS_PER_CHUNK && !last; ++blocks) {
      const Step step = steps.next(p, item);
      step.enter(p, item);
      last = step.block.last;
      const Inputs streamed = inputs_of<STREAMED>(p, b, item);
      const Operand streamed_qk{streamed.qk, step.block.first, item.end(STREAMED), p.dim, streamed_scale};
      const Operand streamed_ov{streamed.ov, step.block.first, item.end(STREAMED), p.v_dim, 1};

      ThreadTile weights = {}, d_scores = {};  // at first the dot products, and the weights' gradients
      add_dots(weights, Operand{resident.qk, top, item.end(RESIDENT), p.dim, resident_scale}, streamed_qk, shared);
      if (MAKES_D_QK)
        add_dots(d_scores, Operand{resident.ov, top, item.end(RESIDENT), p.v_dim, 1}, streamed_ov, shared);
      PairGradient pairs[ROWS * COLUMNS];
      UNROLL for (int r = 0; r < ROWS; ++r)
        UNROLL for (int c = 0; c < COLUMNS; ++c) pairs[r * COLUMNS + c] = {weights[r][c], d_scores[r][c]};
#pragma unroll(PAIR_IS_LONG ? 1 : ROWS * COLUMNS)
      for (u32 i = 0; i < ROWS * COLUMNS; ++i)
        pairs[i] = differentiate_pair(rounded_product(p.score_scale, pairs[i].weight), pairs[i].d_score, p, b, item,
                                      top + thread_row<ROWS>(i / COLUMNS),
                                      step.block.first + thread_column(i % COLUMNS), step.block.all_visible, param_acc);
      UNROLL for (int r = 0; r < ROWS; ++r)
        UNROLL for (int c = 0; c < COLUMNS; ++c)
          weights[r][c] = pairs[r * COLUMNS + c].weight, d_scores[r][c] = pairs[r * COLUMNS + c].d_score;
      store_factors(weights, d_scores, p, b, item, step.block);
      if (MAKES_D_QK) d_qk.add(d_scores, streamed_qk, shared);
      if (MAKES_D_V) d_v.add(weights, streamed_ov, shared);
    }
    if (MAKES_D_QK)
      d_qk.flush_chunk(outputs.d_qk, outputs, top, p.dim, first, last ? resident_scale * Sum(p.score_scale) : 1);
    if (MAKES_D_V) d_v.flush_chunk(outputs.d_v, outputs, top, p.v_dim, first, last ? p.dropout_rescale : 1);
  }
  param_acc.flush(b.param_grads);
}
