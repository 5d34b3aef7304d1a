// Quantizes q, k and v into the blocks of blocks.cuh, for forward/6_fp8.cu. A thread block makes one of them.
// Macros: SHARES_SCALES (whether keys may share a scale), and those of the headers.
//
// q and k become int8, with a scale for each row. An error in a score passes through exp, so they need the 7 bits of
// an integer rather than the 4 of e4m3. But an integer's step is set by the largest number in its row, so two changes
// first make the rows small and flat. Neither changes a softmax.
//   Centring  Keys often share a large offset. We subtract a typical key, which only shifts each query's scores.
//   Rotation  A Hadamard transform spreads an outlier over all the channels, and keeps dot products as they are.
// Keys of similar size whose scores go to one lane get the same scale, so the softmax can compare those as integers.
// v becomes e4m3, with a scale for each block, since that is the only 8-bit type that can meet e4m3 weights.
#include "common/reduce.cuh"
#include "common/shared_memory.cuh"
#include "fp8/blocks.cuh"
#include "mma/loader.cuh"
#include "ptx/fp8.cuh"
#include "ptx/pdl.cuh"

constexpr float INT8_MAX = 127;
constexpr float TINY = 0x1p-118f;  // the least maximum that is divided by, so that the quotient stays finite
constexpr float MAX_SIZE_RATIO = 4;  // among keys that share a scale, so the smallest loses at most two bits

// A quad works on a row, and each of its lanes has every fourth vector of 8 channels.
constexpr int QUADS = THREADS / QUAD, LANE_CHANNELS = DIM / QUAD;
constexpr int HADAMARD_SIZE = DIM & -DIM;  // the largest power of two that divides DIM
static_assert(QUERY_BLOCK_ROWS % QUADS == 0 && BLOCK_KV % QUADS == 0);

struct Shared {
  union {
    SharedTile<QUERY_BLOCK_ROWS, DIM> q;
    SharedTile<BLOCK_KV, DIM> k;
    SharedTile<BLOCK_KV, V_DIM> v;
  };
  float centre[DIM];
  float key_sizes[BLOCK_KV];  // each key's largest number, once it is centred and rotated
};
NEEDS_SHARED_MEMORY(Shared)

INLINE int channel_of(int i) { return i / 8 * 8 * QUAD + 8 * lane_in_quad() + i % 8; }
INLINE float median(float a, float b, float c) { return fmaxf(fminf(a, b), fminf(fmaxf(a, b), c)); }

// The typical key. In each channel it is the median of three medians of three keys, spread over the sequence. Every
// block of a head finds the same one, which spares a pass over k. Unlike a mean, it ignores a stray huge key.
INLINE void find_centre(Shared& shared, const Params& p, const Head& head) {
  const auto k = head.k(p);
  const int keys = head.kv_length(p);
  for (int channel = threadIdx.x; channel < DIM; channel += THREADS) {
    float x[9] = {};
    if (channel < p.dim && keys)
      UNROLL for (int i = 0; i < 9; ++i) x[i] = k(i64(keys) * (2 * i + 1) / 18, channel);
    const float centre = median(median(x[0], x[3], x[6]), median(x[1], x[4], x[7]), median(x[2], x[5], x[8]));
    shared.centre[channel] = isfinite(centre) ? centre : 0;
  }
}

// A lane's part of a row of q or k.
struct Row {
  float x[LANE_CHANNELS];

  template <int Rows> INLINE Row(SharedTile<Rows, DIM>& tile, int row) {
    UNROLL for (int i = 0; i < LANE_CHANNELS; i += 8) {
      const uint4 vector = reinterpret_cast<const uint4&>(tile(row, channel_of(i)));
      const u32 pairs[4] = {vector.x, vector.y, vector.z, vector.w};
      UNROLL for (int j = 0; j < 4; ++j) {
        const float2 pair = Element::from_pair(pairs[j]);
        x[i + 2 * j] = pair.x, x[i + 2 * j + 1] = pair.y;
      }
    }
  }

  // The fast Walsh-Hadamard transform: butterflies within a lane, and then across the quad. It is not normalised, so
  // it multiplies dot products by HADAMARD_SIZE.
  INLINE void rotate() {
    UNROLL for (int step = 1; step < HADAMARD_SIZE / QUAD; step *= 2)
      UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) {
        if (i & step) continue;
        const float a = x[i], b = x[i + step];
        x[i] = a + b, x[i + step] = a - b;
      }
    UNROLL for (int step = 1; step < QUAD; step *= 2) {
      const float sign = threadIdx.x & step ? -1 : 1;
      UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) x[i] = fmaf(x[i], sign, __shfl_xor_sync(ALL_LANES, x[i], step));
    }
  }

  // The largest magnitude in the whole row. It is NaN if any number is.
  INLINE float largest() const {
    float so_far = TINY;
    UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) so_far = ptx::max_nan(so_far, fabsf(x[i]));
    return reduce_across<QUAD>(so_far, ptx::max_nan);
  }

  // Stores the codes, times `sign`, and gives what one step of them is worth. `largest` gets the largest code.
  template <int Rows> INLINE float quantize(ByteTile<Rows, DIM>& codes, int row, float largest, float sign = 1) const {
    const float f = sign * INT8_MAX * ptx::rcp_approx(largest);
    auto four = [&](int i) { return ptx::cvt_pack_s8(f * x[i], f * x[i + 1], f * x[i + 2], f * x[i + 3]); };
    UNROLL for (int i = 0; i < LANE_CHANNELS; i += 8)
      reinterpret_cast<uint2&>(codes(row, channel_of(i))) = {four(i), four(i + 4)};
    return largest * (1 / INT8_MAX);
  }
};

INLINE void finish_loading() {
  ptx::cp_async_wait_all();
  __syncthreads();
}

INLINE void quantize_queries(Shared& shared, const Params& p, const Head& head, int first_row, QueryBlock& block) {
  start_loading(shared.q, head.q(p), first_row, head.q_length(p), p.dim);
  find_centre(shared, p, head);
  finish_loading();
  const float scale = p.q_scale * p.score_scale;
  NO_UNROLL for (int top = 0; top < QUERY_BLOCK_ROWS; top += QUADS) {
    const int r = top + threadIdx.x / QUAD;
    Row row(shared.q, r);
    float shift = 0;
    UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) shift = fmaf(row.x[i], shared.centre[channel_of(i)], shift);
    shift = sum_across<QUAD>(shift) * scale;
    row.rotate();
    const float step = row.quantize(block.codes, r, row.largest(), scale < 0 ? -1 : scale > 0);
    // The softmax multiplies hidden scores of -inf by this, so it may not be 0.
    const float row_scale = ptx::max_nan(step * (fabsf(scale) / HADAMARD_SIZE), 0x1p-140f);
    if (lane_in_quad() == 0) block.scales[r] = row_scale, block.shifts[r] = shift;
  }
}

INLINE Row centred_and_rotated_key(Shared& shared, int r) {
  Row row(shared.k, r);
  UNROLL for (int i = 0; i < LANE_CHANNELS; ++i) row.x[i] -= shared.centre[channel_of(i)];
  row.rotate();
  return row;
}

// The largest number in all the keys whose scores go to that lane. It is 0 if they differ too much to share a scale.
INLINE float common_largest(Shared& shared, int lane) {
  NO_UNROLL for (int top = 0; top < BLOCK_KV; top += QUADS) {
    const int r = top + threadIdx.x / QUAD;
    const float size = centred_and_rotated_key(shared, r).largest();
    if (lane_in_quad() == 0) shared.key_sizes[r] = size;
  }
  __syncthreads();
  float least = shared.key_sizes[fragment_column(0, lane)], most = least;
  UNROLL for (int c = 1; c < BLOCK_KV / QUAD; ++c) {
    const float size = shared.key_sizes[fragment_column(c, lane)];
    least = fminf(least, size), most = ptx::max_nan(most, size);
  }
  return most / MAX_SIZE_RATIO <= least ? most : 0;
}

INLINE void quantize_keys(Shared& shared, const Params& p, const Head& head, int first_row, KeyBlock& block) {
  start_loading(shared.k, head.k(p), first_row, head.kv_length(p), p.dim);
  find_centre(shared, p, head);
  finish_loading();
  const int lane = lane_of_key(threadIdx.x / QUAD);  // the same for all of this quad's keys
  const float common = SHARES_SCALES ? common_largest(shared, lane) : 0;
  // One thread stores it: the first of the quad that has this lane's first key.
  if (threadIdx.x == 2 * lane * QUAD) block.common_scales[lane] = common * (1 / INT8_MAX);
  NO_UNROLL for (int top = 0; top < BLOCK_KV; top += QUADS) {
    const int r = top + threadIdx.x / QUAD;
    const Row row = centred_and_rotated_key(shared, r);
    const float step = row.quantize(block.codes, r, ptx::max_nan(common, row.largest()));
    if (lane_in_quad() == 0) reinterpret_cast<float*>(block.scales)[operand_position(r)] = step;
  }
}

// Rounds one channel of v, key by key, with error feedback. Plain rounding gives equal values equal errors, of up to
// 6%, which no average removes. So each value is first nudged by a part of the error so far.
struct ChannelRounder {
  static constexpr float FEEDBACK = 1 / 16.f;
  static constexpr float MAX_NUDGE = 1 / 16.f;  // of the value itself. It is half of e4m3's largest step.
  float error = 0;

  INLINE u32 round(float x) {
    const float limit = MAX_NUDGE * fabsf(x);
    const u32 code = ptx::cvt_e4m3_f32(x + fminf(fmaxf(FEEDBACK * error, -limit), limit));
    error += x - ptx::cvt_f32_e4m3(code);
    return code;
  }
};

INLINE void quantize_values(Shared& shared, const Params& p, const Head& head, int first_row, ValueBlock& block) {
  start_loading(shared.v, head.v(p), first_row, head.kv_length(p), p.v_dim);
  finish_loading();
  float largest = TINY;
  UNROLL for (int first = 0; first < sizeof(shared.v) / sizeof(uint4); first += THREADS) {
    const uint4 vector = reinterpret_cast<const uint4*>(&shared.v)[first + threadIdx.x];
    const u32 pairs[4] = {vector.x, vector.y, vector.z, vector.w};
    UNROLL for (const u32 bits : pairs) {
      const float2 pair = Element::from_pair(bits);
      largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
    }
  }
  largest = max_across<THREADS>(largest);
  if (threadIdx.x == 0) block.scale = largest / ptx::E4M3_MAX;

  const float factor = ptx::E4M3_MAX / largest;
  NO_UNROLL for (int channel = threadIdx.x; channel < V_DIM; channel += THREADS) {
    ChannelRounder rounder;
    NO_UNROLL for (int first = 0; first < BLOCK_KV; first += 16) {
      u32 words[4] = {};
      UNROLL for (int key = 0; key < 16; ++key) {
        const int position = operand_position(key);
        const float x = shared.v.near(first + key / 8 * 8, 0, key % 8, channel);
        words[position / 4] += rounder.round(factor * x) << position % 4 * 8;
      }
      block.codes.columns[first / 16][channel] = {words[0], words[1], words[2], words[3]};
    }
  }
  constexpr u32 ONES = ptx::E4M3_ONE_BITS * 0x01010101;
  if (threadIdx.x < BLOCK_KV / 16 * SUM_ROWS)
    block.codes.columns[threadIdx.x / SUM_ROWS][V_DIM + threadIdx.x % SUM_ROWS] = {ONES, ONES, ONES, ONES};
}

// A block of keys. Sequences in pages each have the same number of those, even if their queries are packed.
INLINE RowBlock find_key_block(const Params& p, u32 kv_head_index, int block) {
  const u32 head_index = kv_head_index * p.group;
  if (!PAGED) return find_row_block<KEYS>(p, head_index, block, BLOCK_KV);
  const u32 packed_sequence = p.queries.cu_seqlens ? head_index / p.heads : 0;
  return {Head(p, head_index - packed_sequence * p.heads, packed_sequence), block * BLOCK_KV};
}

// The grid has all the blocks of v, which take longest, then those of k, and then those of q. Blocks that will not be
// read are left out. A sequence's first is always read, even if it is empty.
extern "C" __global__ __launch_bounds__(THREADS) void quantize(const __grid_constant__ Params p,
                                                               const __grid_constant__ Quantized quantized) {
  Shared& shared = shared_memory<Shared>();
  ptx::griddepcontrol_launch_and_wait();
  const u32 key_blocks = (PAGED ? p.sequences : p.batch) * (p.heads / p.group) * quantized.kv_blocks;
  if (blockIdx.x < 2 * key_blocks) {
    const u32 index = blockIdx.x % key_blocks;
    const auto [head, first_row] = find_key_block(p, index / quantized.kv_blocks, index % quantized.kv_blocks);
    if (first_row && (first_row >= head.kv_length(p) || head.q_length(p) == 0)) return;
    if (blockIdx.x < key_blocks) quantize_values(shared, p, head, first_row, quantized.v[index]);
    else quantize_keys(shared, p, head, first_row, quantized.k[index]);
  } else {
    const u32 index = blockIdx.x - 2 * key_blocks;
    const auto [head, first_row] =
        find_row_block<QUERIES>(p, index / quantized.q_blocks, index % quantized.q_blocks, QUERY_BLOCK_ROWS);
    if (first_row && first_row >= head.q_length(p)) return;
    quantize_queries(shared, p, head, first_row, quantized.q[index]);
  }
}
