// out = activation(x * transpose(weight) + bias), for the few rows of a step of generation.
// Macros: ROWS, up to 16, which a block takes at once; THREADS; SUMS; NORM_IS_FUSED; and those of the headers.
//
// With so few rows this is a matrix-vector product, and all that counts is how soon the weights arrive.
//   Prefetch  A block loads its first weights into registers while the previous kernel is still making x.
//   Split-K   A block has 8 outputs, and its warps share the inputs. So even a narrow layer keeps many loads in flight.
//   Fusion    A launch costs more than a norm of one row. So with NORM, each block first normalises x for itself.
// A row's sums are taken in the same order whatever ROWS is, so its bits do not depend on the batch.
#include "fragments/fragment.cuh"
#include "layers/activation.cuh"
#include "layers/norm.cuh"
#include "ptx/mma.cuh"
#include "ptx/pdl.cuh"

constexpr int WARPS = THREADS / WARP, OUTPUTS = GATE_GROUP, PARTS = 1 + IS_GATED;

// In a step, each quad reads 64 adjacent bytes of one output's weights. The warps read the next ones in turn.
constexpr int STEP_PACKS = WARPS * QUAD, STEPS = ceil_div(PACKS, STEP_PACKS);

// A warp's sums on the tensor cores, with the rows of x as the A operand and the weights as B. The order of the inputs
// does not matter if both have the same. So each lane loads whole packs, and takes their words for its operands.
struct TensorCoreSums {
  static constexpr int LOADED_ROWS = ceil_div(ROWS, 8);
  Fragment<OUTPUTS> sums = {};

  static INLINE int loaded_row(int r) { return min(fragment_row(r), ROWS - 1); }

  INLINE void add(const Stored (&x)[LOADED_ROWS], const Stored& weights) {
    const u32 *upper = reinterpret_cast<const u32*>(&x[0]), *lower = reinterpret_cast<const u32*>(&x[LOADED_ROWS - 1]);
    UNROLL for (int word = 0; word < 4; word += 2) {
      const u32 a[4] = {upper[word], lower[word], upper[word + 1], lower[word + 1]};
      const u32* b = reinterpret_cast<const u32*>(&weights) + word;
      is_float16<Element> ? ptx::mma_sync_f16(sums.registers, a, b) : ptx::mma_sync_bf16(sums.registers, a, b);
    }
  }
  INLINE void store(Sum (&to)[ROWS][OUTPUTS]) {
    sums.each([&](float sum, int r, int c) {
      if (fragment_row(r) < ROWS) to[fragment_row(r)][fragment_column(c)] = sum;
    });
  }
};

// The same on the CUDA cores, for wider dtypes and older cards.
struct SimtSums {
  static constexpr int LOADED_ROWS = ROWS;
  Sum sums[ROWS] = {};

  static INLINE int loaded_row(int r) { return r; }

  INLINE void add(const Stored (&x)[ROWS], const Stored& weights) {
    UNROLL for (int r = 0; r < ROWS; ++r)
      UNROLL for (int i = 0; i < PACK; ++i) sums[r] = fma(Sum(weights.data[i]), Sum(x[r].data[i]), sums[r]);
  }
  INLINE void store(Sum (&to)[ROWS][OUTPUTS]) {
    UNROLL for (int r = 0; r < ROWS; ++r)
      if (const Sum sum = sum_across<QUAD>(sums[r]); lane_in_quad() == 0) to[r][lane() / QUAD] = sum;
  }
};

using Sums = SUMS;

// The steps go in even rounds, whose loads are all in flight at once. They fill up to 96 registers.
constexpr int MAX_ROUND = NORM ? 16 / PARTS : 24 / (PARTS + Sums::LOADED_ROWS);
constexpr int ROUND = ceil_div(STEPS, ceil_div(STEPS, MAX_ROUND));

// One load of 16 bytes.
INLINE Stored load_or_zero(const Stored* pack, bool exists) {
  const uint4 bits = exists ? *reinterpret_cast<const uint4*>(pack) : uint4{};
  return reinterpret_cast<const Stored&>(bits);
}

// A norm's weights, and its result for this block's rows.
struct NormStage {
  Values weight[PACKS], bias[NORM == LAYER_NORM ? PACKS : 1];
  Stored rows[ROWS * PACKS];

  INLINE void load_weights(const Norm& norm) {
    UNROLL for (int first = 0; first < PACKS; first += THREADS) {
      const int pack = min(first + int(threadIdx.x), PACKS - 1);
      const Values scale = reinterpret_cast<const Values*>(norm.weight)[pack];
      const Values shift = NORM == LAYER_NORM ? reinterpret_cast<const Values*>(norm.bias)[pack] : scale;
      if (first + threadIdx.x >= PACKS) break;
      weight[pack] = scale;
      if constexpr (NORM == LAYER_NORM) bias[pack] = shift;
    }
    __syncthreads();
  }
  INLINE void normalise(Norm norm, int count, bool stores_total) {
    norm.weight = weight[0].data, norm.bias = bias[0].data;
    for (int r = threadIdx.x / ROW_THREADS; r < count; r += THREADS / ROW_THREADS)
      normalise_row(rows + r * PACKS, norm, r, stores_total);
    __syncthreads();
  }
};

// With NORM, all the rows must fit one block.
extern "C" __global__ __launch_bounds__(THREADS, 512 / THREADS) void linear_vector(
    const Norm norm, const Stored* weight, const Sum* bias, Element* out, const int rows, const int outputs) {
  __shared__ Sum of_warps[WARPS][PARTS][ROWS][OUTPUTS];
  const u32 groups = ceil_div(rows, ROWS);
  const int top = blockIdx.x % groups * ROWS, left = blockIdx.x / groups * OUTPUTS, last_row = rows - 1 - top;
  weight += i64(left) * PARTS * PACKS;

  // Calls visit(step, pack, exists) for this lane's packs in the round of steps from `first` on.
  auto each_step = [&](int first, auto visit) {
    UNROLL for (int step = 0; step < ROUND; ++step) {
      const int pack = (first + step) * STEP_PACKS + threadIdx.x / WARP * QUAD + lane_in_quad();
      visit(step, pack, PACKS % (ROUND * STEP_PACKS) == 0 || pack < PACKS);
    }
  };
  Stored weights[ROUND][PARTS];
  auto load_weights = [&](int first) {
    each_step(first, [&](int step, int pack, bool exists) {
      UNROLL for (int part = 0; part < PARTS; ++part)
        weights[step][part] = load_or_zero(weight + (part * OUTPUTS + lane() / QUAD) * PACKS + pack, exists);
    });
  };

  // All this needs nothing from the previous kernel.
  load_weights(0);
  Sum totals[PARTS];  // of the one result that this thread will store
  UNROLL for (int part = 0; part < PARTS; ++part) totals[part] = bias[left * PARTS + part * OUTPUTS + lane() % OUTPUTS];
  const Stored* x = reinterpret_cast<const Stored*>(norm.x) + i64(top) * PACKS;
  ptx::griddepcontrol_launch_dependents();
#if NORM_IS_FUSED
  __shared__ NormStage stage;
  stage.load_weights(norm);
  ptx::griddepcontrol_wait();
  stage.normalise(norm, rows, left == 0);
  x = stage.rows;
#else
  ptx::griddepcontrol_wait();
#endif

  Sums sums[PARTS];
  NO_UNROLL for (int first = 0; first < STEPS; first += ROUND) {
    Stored inputs[ROUND][Sums::LOADED_ROWS];
    each_step(first, [&](int step, int pack, bool exists) {
      UNROLL for (int r = 0; r < Sums::LOADED_ROWS; ++r)
        inputs[step][r] = load_or_zero(x + min(Sums::loaded_row(r), last_row) * PACKS + pack, exists);
    });
    if (!NORM) __syncwarp();  // or the compiler would save registers by loading a step at a time
    UNROLL for (int step = 0; step < ROUND; ++step)
      UNROLL for (int part = 0; part < PARTS; ++part) sums[part].add(inputs[step], weights[step][part]);
    if (first + ROUND < STEPS) load_weights(first + ROUND);
  }

  UNROLL for (int part = 0; part < PARTS; ++part) sums[part].store(of_warps[warp_index()][part]);
  __syncthreads();
  const int row = threadIdx.x / OUTPUTS, column = threadIdx.x % OUTPUTS;
  if (row >= ROWS || row > last_row) return;
  UNROLL for (int part = 0; part < PARTS; ++part)
    UNROLL for (int warp = 0; warp < WARPS; ++warp) totals[part] += of_warps[warp][part][row][column];
  out[i64(top + row) * outputs + left + column] = Element(activation(totals[0], totals[PARTS - 1]));
}
