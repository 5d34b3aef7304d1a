// gpu.mma for float32: the products of 4_mma.cu, on operands split into two float16 parts (mma/split.cuh).
// Macros: DIM and V_DIM (padded), BLOCK_Q, BLOCK_KV, and those of the headers.
//
// Removes: the choice between float32's precision and the tensor cores' speed. Three 16-bit products stand in for one
// of float32, in half the time that three in TF32 would take. A scale for each tile makes up for float16's small range.
// A row for which that may not be accurate enough is written as NaN, and 3_flash.cu then computes its tile again.
// Next limit: three times the products, and no product runs while the block splits a tile.
#include "common/kahan.cuh"
#include "common/order.cuh"
#include "common/shared_memory.cuh"
#include "fragments/store.cuh"
#include "fragments/warp_tile.cuh"
#include "mma/split.cuh"

static_assert(BLOCK_Q == THREADS / WARP * 16);

struct Shared {
  SplitTile<BLOCK_Q, DIM> q;
  SplitTile<BLOCK_KV, DIM> k;
  SplitTile<BLOCK_KV, V_DIM> v;
  float warp_amax[THREADS / WARP];
};
NEEDS_SHARED_MEMORY(Shared)

// Online softmax, with more care for rounding than the 16-bit kernels need.
struct Softmax {
  // Each correction adds a rounding error, so `row_max` is left alone until a weight would pass exp(SLACK), which is 2.
  static constexpr float SLACK = 0.69f, WEIGHT_SCALE = 0x1p-14f;

  float row_max[2] = {LOWEST, LOWEST};
  double lane_sum[2] = {0, 0};

  static INLINE float exp(float x) { return ptx::ex2_approx(x * LOG2_E); }

  // Replaces each score by its weight over WEIGHT_SCALE. `correction` gets the factors that rescale the output so far.
  INLINE void update(Fragment<BLOCK_KV>& scores, float (&correction)[2]) {
    UNROLL for (int r = 0; r < 2; ++r) {
      float new_max = row_max[r], from_block = 0;
      UNROLL for (int c = 0; c < scores.COLUMNS; ++c) new_max = fmaxf(new_max, scores(r, c));
      new_max = max_across<QUAD>(new_max);
      if (new_max - row_max[r] <= SLACK) new_max = row_max[r];
      correction[r] = exp(row_max[r] - new_max);
      row_max[r] = new_max;
      UNROLL for (int c = 0; c < scores.COLUMNS; ++c) {
        const float weight = exp(scores(r, c) - new_max);
        from_block += weight;
        scores(r, c) = weight / WEIGHT_SCALE;
      }
      lane_sum[r] = lane_sum[r] * correction[r] + from_block;
    }
  }
};

// q * transpose(k) for the warp's 16 queries. The result is still to be multiplied by the scales of both tiles.
INLINE Fragment<BLOCK_KV> dot_products(Shared& shared, int top) {
  auto& q = shared.q.parts;
  auto& k = shared.k.parts;
  SplitSums sums[BLOCK_KV / 16];
  UNROLL for (int d = 0; d < DIM; d += 16) {
    const SplitOperand queries{load_a(q.high, top, d), load_a(q.low, top, d)};
    UNROLL for (int j = 0; j < BLOCK_KV; j += 16) {
      const SplitOperand keys{load_b_transposed(k.high, j, d), load_b_transposed(k.low, j, d)};
      sums[j / 16].add(queries, keys, d == 0);
    }
  }
  Fragment<BLOCK_KV> dots;
  UNROLL for (int i = 0; i < BLOCK_KV / 2; ++i) dots.registers[i] = sums[i / 8][i % 8];
  return dots;
}

// out = out * correction + weights * v
INLINE void add_values(Fragment<V_DIM>& out, const float* correction, Fragment<BLOCK_KV>& weights, Shared& shared) {
  auto& v = shared.v.parts;
  SplitOperand split_weights[BLOCK_KV / 16];
  UNROLL for (int j = 0; j < BLOCK_KV; j += 16) split_weights[j / 16] = split_operand(accumulators_at(weights, j));
  UNROLL for (int column = 0; column < V_DIM; column += 16) {
    SplitSums sums;
    UNROLL for (int j = 0; j < BLOCK_KV; j += 16)
      sums.add(split_weights[j / 16], {load_b(v.high, j, column), load_b(v.low, j, column)}, j == 0);
    float* totals = accumulators_at(out, column);
    UNROLL for (int i = 0; i < 8; ++i) totals[i] = fmaf(totals[i], correction[i / 2 % 2], sums[i]);
  }
}

// Two error bounds, which say whether the bits that small numbers lose in a split are sure not to show in a row.
// Beyond the usual rounding, a product of scaled numbers a and b is off by at most 2^-35 * (|a| + |b|), and neither is
// above 2^15. So each of a dot product's DIM terms is off by at most 2^-19.
INLINE bool score_error_is_bounded(float dot_scale, float row_max) {
  return fabsf(dot_scale) * (DIM * 0x1p-19f) <= 0x1p-24f * (1 + fabsf(row_max));
}
// The bound for weights * v. Only weights under 2^-27 lose bits. Their scores lie far below the maximum, so the usual
// rounding of those is a few times larger than what the split loses.
INLINE bool value_error_is_bounded(float mean_abs_out, float row_sum, int keys) {
  const float from_values = 0x1p-35f * row_sum / Softmax::WEIGHT_SCALE, from_weights = 0x1p-20f * keys;
  return from_values + from_weights / 8 <= 0x1p-24f * mean_abs_out;
}

// One running sum over many blocks would drift, so the keys go in chunks that are summed apart.
constexpr int BLOCKS_PER_CHUNK = 16;

// If two blocks fit in the registers, one can use the tensor cores while the other splits its tiles.
constexpr int RESIDENT_BLOCKS = DIM <= 64 && V_DIM <= 64 && BLOCK_KV <= 32 && !HAS_BIAS && !Variant::hides_keys ? 2 : 1;

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS) void mma_forward(const Params p, const Order order) {
  Shared& shared = shared_memory<Shared>();
  const WorkItem item = order.item<BLOCK_Q>(p, blockIdx.x);
  const auto k = item.k(p), v = item.v(p);
  const int first_row = 16 * warp_index(), first_query = item.q_begin + first_row;

  TileScale q_tile_scale, k_tile_scale, v_tile_scale;
  start_loading(shared.q.unsplit, item.q(p), item.q_begin, item.q_end, p.dim);
  Walk<BLOCK_KV> walk(p, item);
  start_loading(shared.k.unsplit, k, walk.peek(item), item.kv_end, p.dim);
  finish_loading(shared.q, q_tile_scale, shared.warp_amax);
  const double q_factor = p.q_scale * p.score_scale * q_tile_scale.value();
  float dot_scale = 0;
  Softmax softmax;
  Fragment<V_DIM> out = {};
#if HAS_INDICES && !GATHERS_KEYS
  const int max_keys = walk.blocks.count * INDEX_KEYS;
#else
  const int max_keys = item.kv_end - item.kv_begin;
#endif
  const bool several_chunks = max_keys > BLOCKS_PER_CHUNK * BLOCK_KV;
  // Volatile, and indexed at run time: it takes both to keep this in local memory, out of the registers.
  volatile float earlier_chunks[V_DIM / 2];
  NO_UNROLL for (int i = 0; i < several_chunks * V_DIM / 2; ++i) earlier_chunks[i] = 0;
  float chunk_correction[2] = {1, 1};  // what `earlier_chunks` has yet to be multiplied by

  NO_UNROLL for (int blocks_done = 1;; ++blocks_done) {
    const Block block = walk.next(p, item);
    finish_loading(shared.k, k_tile_scale, shared.warp_amax);
    start_loading(shared.v.unsplit, v, block.first, item.kv_end, p.v_dim);
    const WarpTile<BLOCK_KV> warp_tile(p, item, first_query, block);
    Fragment<BLOCK_KV> scores = dot_products(shared, first_row);
    dot_scale = q_factor * k_tile_scale.value();
    warp_tile.apply_variant(scores, dot_scale, p);
    float correction[2];
    softmax.update(scores, correction);
    warp_tile.apply_dropout(scores, p);

    const float old_v_scale = v_tile_scale.value();
    finish_loading(shared.v, v_tile_scale, shared.warp_amax);
    if (!block.last) start_loading(shared.k.unsplit, k, walk.peek(item), item.kv_end, p.dim);
    UNROLL for (int r = 0; r < 2; ++r) {
      correction[r] *= old_v_scale * v_tile_scale.inverse();  // `out` is kept divided by v's scale
      chunk_correction[r] *= correction[r];
    }
    add_values(out, correction, scores, shared);

    if (block.last) break;
    if (blocks_done % BLOCKS_PER_CHUNK == 0) {
      UNROLL for (int i = 0; i < V_DIM / 2; ++i) {
        float total = earlier_chunks[i] * chunk_correction[i / 2 % 2];
        kahan_flush(out.registers[i], total);
        earlier_chunks[i] = total;
      }
      chunk_correction[0] = chunk_correction[1] = 1;
    }
  }
  if (several_chunks)
    UNROLL for (int i = 0; i < V_DIM / 2; ++i) out.registers[i] += earlier_chunks[i] * chunk_correction[i / 2 % 2];

  // A column of v that is far smaller than the rest loses bits. Its error is small beside them, but not beside itself.
  const bool columns_are_accurate = !__syncthreads_or(v_tile_scale.min_column_amax < 0x1p-13f * v_tile_scale.value());
  UNROLL for (int r = 0; r < 2; ++r) {
    const float row_sum = sum_across<QUAD>(softmax.lane_sum[r]);
    float mean_abs = 0;
    UNROLL for (int c = 0; c < out.COLUMNS; ++c) mean_abs += fabsf(out(r, c));
    mean_abs = sum_across<QUAD>(mean_abs) / p.v_dim;
    const bool all_zero = mean_abs == 0 && (row_sum == 0 || v_tile_scale.amax == 0);
    const bool is_accurate = columns_are_accurate && score_error_is_bounded(dot_scale, softmax.row_max[r]) &&
                             (all_zero || value_error_is_bounded(mean_abs, row_sum, max_keys));
    const int query = first_query + fragment_row(r);
    const RowEpilogue epilogue(p, item, query, softmax.row_max[r], row_sum);
    const float factor =
        is_accurate ? epilogue.weight_scale * normaliser(epilogue.row_sum) * Softmax::WEIGHT_SCALE : not_a_number();
    store_row<V_DIM>(item.out(p), query, epilogue.is_written ? p.v_dim : 0,
                     [&](int c) { return epilogue.zero_if_padding(out(r, c) * factor * v_tile_scale.value()); });
    if (lane_in_quad() == 0) epilogue.store_statistics(p, item, query);
  }
}
