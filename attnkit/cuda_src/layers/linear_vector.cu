// out = activation(x * transpose(weight) + bias), for the few rows of a step of generation.
// Macros: ROWS, up to 16, which a block takes at once; THREADS; and those of the headers. WIDTH is that of x.
//
// With so few rows this is a matrix-vector product, and all that counts is how soon the weights arrive.
//   Prefetch  A block asks for its weights while the previous kernel, which makes x, is still running.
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
  static constexpr int LOADED_ROWS = ceil_div(ROWS, 8), STEPS_AT_ONCE = ROWS <= 8 ? 8 : 4;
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
  static constexpr int LOADED_ROWS = ROWS, STEPS_AT_ONCE = ROWS <= 2 ? 4 : 1;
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

extern "C" __global__ __launch_bounds__(THREADS) void linear_vector(const Norm norm, const Stored* weight,
                                                                    const Sum* bias, Element* out, const int rows,
                                                                    const int outputs) {
  __shared__ Stored normalised[NORM ? ROWS * PACKS : 1];
  __shared__ Sum of_warps[WARPS][PARTS][ROWS][OUTPUTS];
  const u32 groups = ceil_div(rows, ROWS);
  const int top = blockIdx.x % groups * ROWS, left = blockIdx.x / groups * OUTPUTS, last_row = rows - 1 - top;

  weight += i64(left) * PARTS * PACKS;
  if (threadIdx.x < PARTS * OUTPUTS) ptx::cp_async_bulk_prefetch(weight + threadIdx.x * PACKS, PACKS * sizeof(Stored));
  if constexpr (NORM) prefetch_weights(norm);
  Sum totals[PARTS];  // of the one result that this thread will store
  UNROLL for (int part = 0; part < PARTS; ++part) totals[part] = bias[left * PARTS + part * OUTPUTS + lane() % OUTPUTS];
  ptx::griddepcontrol_launch_and_wait();

  const Stored* x = NORM ? normalised : reinterpret_cast<const Stored*>(norm.x) + i64(top) * PACKS;
  if constexpr (NORM) {
    for (int r = threadIdx.x / ROW_THREADS; r < ROWS && r <= last_row; r += THREADS / ROW_THREADS)
      normalise_row(normalised + r * PACKS, norm, top + r, left == 0);
    __syncthreads();
  }

  Sums sums[PARTS];
  NO_UNROLL for (int first = 0; first < STEPS; first += Sums::STEPS_AT_ONCE) {
    Stored weights[Sums::STEPS_AT_ONCE][PARTS] = {}, inputs[Sums::STEPS_AT_ONCE][Sums::LOADED_ROWS] = {};
    UNROLL for (int step = 0; step < Sums::STEPS_AT_ONCE; ++step) {
      const int pack = (first + step) * STEP_PACKS + warp_index() * QUAD + lane_in_quad();
      if (PACKS % (Sums::STEPS_AT_ONCE * STEP_PACKS) && pack >= PACKS) continue;
      UNROLL for (int part = 0; part < PARTS; ++part)
        weights[step][part] = weight[(part * OUTPUTS + lane() / QUAD) * PACKS + pack];
      UNROLL for (int r = 0; r < Sums::LOADED_ROWS; ++r)
        inputs[step][r] = x[min(Sums::loaded_row(r), last_row) * PACKS + pack];
    }
    UNROLL for (int step = 0; step < Sums::STEPS_AT_ONCE; ++step)
      UNROLL for (int part = 0; part < PARTS; ++part) sums[part].add(inputs[step], weights[step][part]);
  }

  UNROLL for (int part = 0; part < PARTS; ++part) sums[part].store(of_warps[warp_index()][part]);
  __syncthreads();
  const int row = threadIdx.x / OUTPUTS, column = threadIdx.x % OUTPUTS;
  if (row >= ROWS || row > last_row) return;
  UNROLL for (int part = 0; part < PARTS; ++part)
    UNROLL for (int warp = 0; warp < WARPS; ++warp) totals[part] += of_warps[warp][part][row][column];
  out[i64(top + row) * outputs + left + column] = Element(activation(totals[0], totals[PARTS - 1]));
}
