// The dot products of tensor_cores.cu, for float32. Read dots_16_bit.cuh first. Macros: DIM, BLOCK_KV.
//
// Each number is split into three bfloat16 parts: x = high + middle / 256 + low / 256^2. That is exact for every finite
// float32, since a part has 8 of its 24 bits and all of its range. So unlike the float16 parts of mma/split.cuh, these
// need no scale for each tile and no second kernel for hard inputs. The price is six products in place of three.
#pragma once
#include "common/work.cuh"
#include "mma/split.cuh"

enum Part { HIGH, MIDDLE, LOW, PARTS };
constexpr float PART_SCALE = 256;  // without it, the lower parts of a tiny number would underflow
// With that scale, the sums of the lower parts can reach twice the dot product, and might overflow. So the queries are
// halved, which costs only the last bit of one that is or becomes subnormal.
constexpr float HEADROOM = 2;

// The largest floats would round to infinity, so they are moved to just under the point where that starts.
INLINE float roundable(float x) { return fabsf(x) >= 0x1.ffp127f ? x * (1 - 0x1p-9f) : x; }

// The parts of two numbers, each as a pair of bfloat16.
struct PairParts {
  u32 pairs[PARTS];

  INLINE PairParts(float first, float second) {
    UNROLL for (int part = HIGH; part < LOW; ++part) {
      pairs[part] = bfloat16::pair(roundable(first), roundable(second));
      const float2 kept = bfloat16::from_pair(pairs[part]);
      first = (first - kept.x) * PART_SCALE, second = (second - kept.y) * PART_SCALE;
    }
    pairs[LOW] = bfloat16::pair(first, second);
  }
};

using OperandParts = OperandFragment<bfloat16>[PARTS];

// What turns a dot product into a score. A scale under 1 is in the queries, so that a finite score has a finite dot.
INLINE float dot_scale(const Params& p) { return p.score_scale; }

// A block of keys in shared memory. The next is loaded while the parts of this one are multiplied.
struct Keys {
  SharedTile<BLOCK_KV, DIM> unsplit;
  SharedTile<BLOCK_KV, DIM, bfloat16> parts[PARTS];

  INLINE auto& target(int) { return unsplit; }
  // The whole block splits the keys that it has loaded. Each thread takes the vectors that it copied.
  INLINE void prepare() {
    static_assert(BLOCK_KV % ROWS_AT_ONCE == 0);
    UNROLL for (int slab = 0; slab < unsplit.SLABS; ++slab) {
      Vector vectors[BLOCK_KV / ROWS_AT_ONCE];  // all are read before any is stored, so that the reads overlap
      UNROLL for (int down = 0; down < BLOCK_KV; down += ROWS_AT_ONCE)
        vectors[down / ROWS_AT_ONCE] = as<Vector>(my_vector(unsplit, down, slab));
      UNROLL for (int down = 0; down < BLOCK_KV; down += ROWS_AT_ONCE) {
        const float* x = vectors[down / ROWS_AT_ONCE].data;
        const PairParts front(x[0], x[1]), back(x[2], x[3]);
        UNROLL for (int part = 0; part < PARTS; ++part)
          as<u64>(my_vector(parts[part], down, slab)) = front.pairs[part] | u64(back.pairs[part]) << 32;
      }
    }
    __syncthreads();
  }
};

// 16 queries, in the registers of A operands.
struct Queries {
  OperandParts operands[DIM / 16];

  INLINE void load(const Params& p, const WorkItem& item, int first_query) {
    UNROLL for (int r = 0; r < 2; ++r) {
      const int query = first_query + fragment_row(r), columns = item.has_query(query) ? p.dim : 0;
      const float* row = &item.q(p)(query, 0);
      auto scaled = [&](int column) {
        const float x = column < columns ? row[column * p.q.column_stride] : 0;
        return rounded_product(1 / HEADROOM, rounded_product(p.q_scale, x));
      };
      UNROLL for (int c = 0; c < DIM / QUAD; c += 2) {
        const PairParts found(scaled(fragment_column(c)), scaled(fragment_column(c + 1)));
        UNROLL for (int part = 0; part < PARTS; ++part) operands[c / 4][part].registers[c % 4 + r] = found.pairs[part];
      }
    }
  }
};

// The accumulators of a 16 x 16 product, by the power of PART_SCALE that they are to be divided by. The three products
// of higher powers are left out. Together they are about 2^-24 of a term at most, like float32's own rounding.
struct PartSums {
  float high[8] = {}, middle[8] = {}, low[8] = {};

  INLINE void add(const OperandParts& a, const OperandParts& b) {
    // Tensor cores round towards zero, which would bias a running sum. So the main term is summed outside them.
    float product[8] = {};
    add_product(product, a[HIGH], b[HIGH]);
    add_product(middle, a[HIGH], b[MIDDLE]);
    add_product(middle, a[MIDDLE], b[HIGH]);
    add_product(low, a[HIGH], b[LOW]);
    add_product(low, a[MIDDLE], b[MIDDLE]);
    add_product(low, a[LOW], b[HIGH]);
    UNROLL for (int i = 0; i < 8; ++i) high[i] += product[i];
  }
  // The lower parts of an infinity are NaN, but a score of -inf must stay one: it only hides its key.
  INLINE float operator[](int i) const {
    const float lower = fmaf(low[i], 1 / PART_SCALE, middle[i]);
    return HEADROOM * (isinf(high[i]) ? high[i] : fmaf(lower, 1 / PART_SCALE, high[i]));
  }
};

INLINE void multiply(Fragment<BLOCK_KV>& dots, const Queries& queries, Keys& keys, int) {
  UNROLL for (int j = 0; j < BLOCK_KV; j += 16) {
    PartSums sums;
    UNROLL for (int d = 0; d < DIM; d += 16) {
      OperandParts of_keys;
      UNROLL for (int part = 0; part < PARTS; ++part) of_keys[part] = load_b_transposed(keys.parts[part], j, d);
      sums.add(queries.operands[d / 16], of_keys);
    }
    UNROLL for (int i = 0; i < 8; ++i) accumulators_at(dots, j)[i] = sums[i];
  }
}
