// The backward pass of gpu.mma for float32: the steps of 4_mma.cu, on operands split into two float16 parts
// (mma/split.cuh). Macros: DIM and V_DIM (padded), BLOCK_RESIDENT, BLOCK_STREAMED, THREADS, and those of the headers.
//
// Where that may not be accurate enough, 3_flash.cu computes the head again. range_check.cuh says when.
#include "backward/range_check.cuh"
#include "backward/warp_tile.cuh"
#include "common/kahan.cuh"
#include "common/order.cuh"
#include "common/shared_memory.cuh"
#include "mma/split.cuh"

// Wide heads leave shared memory for few rows, and so for too few warps. Then two warps share each tile of 16 rows, and
// each takes a slice of the columns: of the dot products, which they then add up, and of the gradients.
constexpr int ROW_WARPS = BLOCK_RESIDENT / 16, SLICES = THREADS / WARP / ROW_WARPS;
static_assert(SLICES == 1 || SLICES == 2);

using Scores = Fragment<BLOCK_STREAMED>;

struct Shared {
  SplitTile<BLOCK_RESIDENT, DIM> resident_qk;
  SplitTile<BLOCK_RESIDENT, V_DIM> resident_ov;
  SplitTile<BLOCK_STREAMED, DIM> qk[2];
  SplitTile<BLOCK_STREAMED, V_DIM> ov[2];
  StreamedTerms<BLOCK_STREAMED> terms[2];
  float warp_amax[THREADS / WARP];
  float partial_dots[2][BLOCK_STREAMED / 2][SLICES > 1 ? THREADS : 1];
};
NEEDS_SHARED_MEMORY(Shared)

INLINE int first_column(int columns) { return SLICES > 1 ? warp_index() / ROW_WARPS * (columns / SLICES) : 0; }

// scale * resident * transpose(streamed), for the warp's rows of `resident` and its slice of the columns.
template <int Depth>
INLINE Scores dot_products(SplitTile<BLOCK_RESIDENT, Depth>& resident, int top,
                           SplitTile<BLOCK_STREAMED, Depth>& streamed, float scale) {
  SplitSums sums[BLOCK_STREAMED / 16];
  const int left = first_column(Depth);
  UNROLL for (int along = 0; along < Depth / SLICES; along += 16) {
    const int d = left + along;
    const SplitOperand a{load_a(resident.parts.high, top, d), load_a(resident.parts.low, top, d)};
    UNROLL for (int j = 0; j < BLOCK_STREAMED; j += 16) {
      const SplitOperand b{load_b_transposed(streamed.parts.high, j, d), load_b_transposed(streamed.parts.low, j, d)};
      sums[j / 16].add(a, b, along == 0);
    }
  }
  Scores dots;
  UNROLL for (int i = 0; i < BLOCK_STREAMED / 2; ++i) dots.registers[i] = sums[i / 8][i % 8] * scale;
  return dots;
}

// Both warps get the same sums. The barriers of the next step keep it from overwriting these too soon.
INLINE void add_other_slice(Shared& shared, Scores& first, Scores& second) {
  Scores* both[2] = {&first, &second};
  auto each = [&](auto visit) {
    UNROLL for (int which = 0; which < 1 + MAKES_D_QK; ++which)
      UNROLL for (int i = 0; i < BLOCK_STREAMED / 2; ++i)
        visit(both[which]->registers[i], shared.partial_dots[which][i]);
  };
  each([](float mine, float* of_threads) { of_threads[threadIdx.x] = mine; });
  __syncthreads();
  each([](float& mine, float* of_threads) { mine += of_threads[threadIdx.x ^ THREADS / 2]; });
}

// A warp's rows of one gradient, in its slice of the columns.
template <int Width> struct Accumulator {
  Fragment<Width / SLICES> totals = {};
  const int left = first_column(Width);

  // totals += factors * streamed * scale. Rows of factors may differ in size by any amount, so each has its own scale.
  INLINE void add(Scores& factors, SplitTile<BLOCK_STREAMED, Width>& streamed, float scale) {
    TileScale rows[2];
    factors.each([&](float x, int r, int) { rows[r].amax = fmaxf(rows[r].amax, fabsf(x)); });
    UNROLL for (TileScale& row : rows) row.amax = max_across<QUAD>(row.amax);
    factors.each([&](float& x, int r, int) { x *= rows[r].inverse(); });
    SplitOperand a[BLOCK_STREAMED / 16];
    UNROLL for (int j = 0; j < BLOCK_STREAMED; j += 16) a[j / 16] = split_operand(accumulators_at(factors, j));
    UNROLL for (int along = 0; along < Width / SLICES; along += 16) {
      const int column = left + along;
      SplitSums sums;
      UNROLL for (int j = 0; j < BLOCK_STREAMED; j += 16)
        sums.add(a[j / 16], {load_b(streamed.parts.high, j, column), load_b(streamed.parts.low, j, column)}, j == 0);
      float* some = accumulators_at(totals, along);
      UNROLL for (int i = 0; i < 8; ++i) some[i] = fmaf(sums[i], rows[i / 2 % 2].value() * scale, some[i]);
    }
  }

  // Adds the chunk so far to the result, with Kahan compensation, and multiplies the total by `factor`. It gives the
  // bits of the largest magnitude that the warp has stored.
  INLINE u32 flush_chunk(Matrix<float> result, const Outputs& outputs, int top, int columns, bool is_first,
                         float factor) {
    u32 amax = 0;
    UNROLL for (int r = 0; r < 2; ++r) {
      const int row = top + fragment_row(r), count = outputs.has(row) ? columns - left - fragment_column(0) : 0;
      float* stored = &result(row, 0) + left + fragment_column(0);
      UNROLL for (int c = 0; c < totals.COLUMNS; ++c) {
        const int i = c / 2 * 8 + c % 2;
        float total = i < count && !is_first ? stored[i] : 0;
        kahan_flush(totals(r, c), total);
        total = outputs.zero_if_padding(row, total * factor);
        if (i < count) stored[i] = total, amax = max(amax, __float_as_uint(total) & 0x7fffffff);
      }
    }
    return __reduce_max_sync(ALL_LANES, amax);
  }
};

// One running sum over many blocks would drift, so the streamed rows go in chunks that are summed apart.
constexpr int BLOCKS_PER_CHUNK = 64;

extern "C" __global__ __launch_bounds__(THREADS, 1) void mma_backward(
    const Params p, const Backward b, const Order order) {
  Shared& shared = shared_memory<Shared>();
  WorkItem item = order.item<BLOCK_RESIDENT, RESIDENT>(p, blockIdx.x);
  const int warp = warp_index(), first_row = 16 * (SLICES > 1 ? warp % ROW_WARPS : warp);
  const int top = item.begin(RESIDENT) + first_row;

  auto start_loading_step = [&](int stage, Step step) {
    WorkItem step_item = item;
    step.enter(p, step_item);
    const Inputs streamed = inputs_of<STREAMED>(p, b, step_item);
    start_loading(shared.qk[stage].unsplit, streamed.qk, step.block.first, item.end(STREAMED), p.dim);
    start_loading(shared.ov[stage].unsplit, streamed.ov, step.block.first, item.end(STREAMED), p.v_dim);
    if (STREAMED == QUERIES && warp == 0) shared.terms[stage].start_loading(p, b, step_item, step.block.first);
  };
  auto split_tile = [&](auto& tile) {
    TileScale scale;
    finish_loading(tile, scale, shared.warp_amax);
    return scale;
  };
  auto record = [&](HeadArray array, u32 amax) {
    if (lane() == 0) atomicMax(&head_amax(p, b, item, array), amax);
  };

  const Inputs resident = inputs_of<RESIDENT>(p, b, item);
  start_loading(shared.resident_qk.unsplit, resident.qk, item.begin(RESIDENT), item.end(RESIDENT), p.dim);
  start_loading(shared.resident_ov.unsplit, resident.ov, item.begin(RESIDENT), item.end(RESIDENT), p.v_dim);
  Steps<BLOCK_STREAMED> steps(p, item);
  Step next_step = steps.next(p, item);
  start_loading_step(0, next_step);
  const ResidentTerms resident_terms(p, b, item, top);
  const TileScale resident_qk_scale = split_tile(shared.resident_qk);
  const TileScale resident_ov_scale = split_tile(shared.resident_ov);
  if (warp == 0) record(RESIDENT == QUERIES ? Q : K, __float_as_uint(resident_qk_scale.amax));
  if (warp == 0) record(RESIDENT == QUERIES ? D_OUT : V, __float_as_uint(resident_ov_scale.amax));
  // A huge `lse` needs the very scores from which its two parts were found, and those are 3_flash.cu's.
  const int query = top + lane() % 16;
  const bool is_huge = MAKES_D_Q && item.has_query(query) && fabsf(b.rows[item.row_index(p, query)].lse_hi) > 0x1p16f;
  if (__any_sync(ALL_LANES, is_huge)) record(D_Q, __float_as_uint(not_a_number()));

  Accumulator<DIM> d_qk;
  Accumulator<V_DIM> d_v;
  ParamGradAccumulator no_params;
  int stage = 0;
  NO_UNROLL for (bool first = true, last = false; !last; first = false) {
    NO_UNROLL for (int blocks = 0; blocks < BLOCKS_PER_CHUNK && !last; ++blocks, stage ^= 1) {
      // After the barriers in these, every warp has finished with the other stage.
      const float qk_scale = split_tile(shared.qk[stage]).value(), ov_scale = split_tile(shared.ov[stage]).value();
      const Block block = next_step.block;
      next_step.enter(p, item);
      if (!(last = block.last)) start_loading_step(stage ^ 1, next_step = steps.next(p, item));
      const BackwardWarpTile<BLOCK_STREAMED> warp_tile(p, item, top, block);

      // At first these are the dot products, and the weights' gradients.
      Scores weights, d_scores = {};
      weights = dot_products(shared.resident_qk, first_row, shared.qk[stage], resident_qk_scale.value() * qk_scale);
      if (MAKES_D_QK)
        d_scores = dot_products(shared.resident_ov, first_row, shared.ov[stage], resident_ov_scale.value() * ov_scale);
      if constexpr (SLICES > 1) add_other_slice(shared, weights, d_scores);
      warp_tile.differentiate(weights, d_scores, p, b, resident_terms, shared.terms[stage], no_params, [] {});
      if (MAKES_D_V) d_v.add(weights, shared.ov[stage], ov_scale);
      if (MAKES_D_QK) d_qk.add(d_scores, shared.qk[stage], qk_scale);
    }
    const Outputs outputs(p, b, item);
    if (MAKES_D_QK) {
      const u32 amax = d_qk.flush_chunk(outputs.d_qk, outputs, top, p.dim, first, last ? full_scale(p) : 1);
      if (last) record(MAKES_D_Q ? D_Q : D_K, amax);
    }
    if (MAKES_D_V) {
      const u32 amax = d_v.flush_chunk(outputs.d_v, outputs, top, p.v_dim, first, last ? p.dropout_rescale : 1);
      if (last) record(D_V, amax);
    }
  }
}
