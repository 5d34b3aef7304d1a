// out = activation(x * transpose(weight) + bias) on Hopper's tensor cores, in 16 bits.
// Macros: BLOCK_COLUMNS; CLUSTER, which is 1 or 2; and those of the headers.
//
// It is gpu.hopper's design with a single product: a producer has TMA fill a pipeline of tiles, and two consumer
// warpgroups each compute 64 rows of the block's tile. Two things are new.
//   Clusters  Two blocks take the same columns. Each loads half of the weights, and multicasts them to both.
//   Epilogue  GELU takes a third as long as a narrow layer's product. So a finished tile is only rounded and kept in
//             registers. It is activated and stored a slab at a time, while the next tile's products run.
#include "common/shared_memory.cuh"
#include "hopper/pipeline.cuh"
#include "hopper/products.cuh"
#include "layers/activation.cuh"
#include "ptx/mma.cuh"
#include "ptx/pdl.cuh"
#include "ptx/tma.cuh"

constexpr int CONSUMERS = 2, CONSUMER_WARPS = 4 * CONSUMERS, PRODUCER_REGISTERS = 24;
constexpr int BLOCK_ROWS = CONSUMERS * WARPGROUP_ROWS, STEP = SLAB_COLUMNS;
constexpr int PARTS = 1 + IS_GATED, SLABS = BLOCK_COLUMNS / PARTS / SLAB_COLUMNS;  // the second counts the result's
constexpr int BAND_ROWS = 1024;

struct Stage {
  SharedTile<WARPGROUP_ROWS, STEP> x[CONSUMERS];
  SharedTile<BLOCK_COLUMNS, STEP> weight;
};
using Slab = SharedTile<16, SLAB_COLUMNS>;  // a warp's rows of one slab of the result
constexpr int STAGES = 208 * 1024 / sizeof(Stage);

struct Shared {
  Stage stages[STAGES];
  Slab outgoing[CONSUMER_WARPS];
  PipelineBarriers<STAGES> barriers;
};
NEEDS_SHARED_MEMORY(Shared)

struct Corner {
  int row, column;
};

struct Sizes {
  int rows, inputs, outputs;

  // The steps of a tile. The epilogue needs a minimum, and extra ones do no harm, as TMA reads zeros past the edge.
  INLINE int steps() const { return max(CONSUMERS * SLABS, ceil_div(inputs, STEP)); }

  // Tiles go down each column of a band of BAND_ROWS rows, so that those in flight share most of their reads in L2.
  template <class Visit> INLINE void each_tile_of_block(Visit visit) const {
    constexpr u32 BAND = BAND_ROWS / BLOCK_ROWS;
    const u32 down = ceil_div(rows, CLUSTER * BLOCK_ROWS) * CLUSTER, across = ceil_div(outputs, BLOCK_COLUMNS);
    NO_UNROLL for (u32 tile = blockIdx.x; tile < down * across; tile += gridDim.x) {
      const u32 top = tile / (BAND * across) * BAND, height = min(BAND, down - top), in_band = tile - top * across;
      visit(Corner{int(top + in_band % height) * BLOCK_ROWS, int(in_band / height) * BLOCK_COLUMNS});
    }
  }
};

INLINE void produce(Shared& shared, const Sizes& sizes, const ptx::TensorMap& x, const ptx::TensorMap& weight) {
  Pipeline pipeline(shared.stages, shared.barriers);
  const int first_weight_row = blockIdx.x % CLUSTER * (BLOCK_COLUMNS / CLUSTER);
  sizes.each_tile_of_block([&](Corner tile) {
    NO_UNROLL for (int input = 0; input < sizes.steps() * STEP; input += STEP)
      pipeline.write([&](Stage& stage, ptx::Mbarrier& full) {
        ptx::mbarrier_arrive_expect_tx(full, sizeof(stage));
        ptx::tma_load(stage.x, x, input, tile.row, 0, 0, full);
        ptx::tma_load_multicast<CLUSTER>(&stage.weight(first_weight_row, 0), weight, input,
                                         tile.column + first_weight_row, 0, 0, full);
      });
  });
}

// Applies the activation to a warp's rows of one slab, and stores them through shared memory. TMA clips the edges.
INLINE void store_slab(const PackedFragment<BLOCK_COLUMNS>& finished, int slab, Corner corner, Slab& outgoing,
                       const ptx::TensorMap& out) {
  u32 pairs[SLAB_COLUMNS / 4];
  UNROLL for (int i = 0; i < SLAB_COLUMNS / 4; ++i) {
    // Each 8 columns of the product are two registers, one for each of the thread's rows.
    const u32* group = finished.registers + (slab * SLAB_COLUMNS / 8 + i / 2) * 2 * PARTS + i % 2;
    const float2 x = Element::from_pair(group[0]), up = Element::from_pair(group[2 * IS_GATED]);
    pairs[i] = ACTIVATION == NONE ? group[0] : Element::pair(activation(x.x, up.x), activation(x.y, up.y));
  }
  ptx::tma_store_wait();
  __syncwarp();
  UNROLL for (int column = 0; column < SLAB_COLUMNS; column += 16)
    ptx::stmatrix(&outgoing(lane() % 16, column + lane() / 16 * 8), pairs + column / 4);
  ptx::fence_proxy_async();
  __syncwarp();
  if (ptx::elect_sync()) ptx::tma_store(out, corner.column + slab * SLAB_COLUMNS, corner.row, &outgoing);
}

INLINE void consume(Shared& shared, const Sizes& sizes, const float* bias, const ptx::TensorMap& out, int warp) {
  Pipeline pipeline(shared.stages, shared.barriers);
  Fragment<BLOCK_COLUMNS> sums;
  PackedFragment<BLOCK_COLUMNS> finished = {};
  Corner finished_corner{-1, 0};

  auto start_step = [&](bool first) {
    const Stage& stage = pipeline.wait();
    start_product_transposed(sums, stage.x[warp / 4], stage.weight, !first);
    finish_products<1>();
    if (!first) pipeline.release_previous_in_cluster<CLUSTER>();
    pipeline.advance();
  };
  auto store_finished = [&](int slab) {
    if (finished_corner.row >= 0) store_slab(finished, slab, finished_corner, shared.outgoing[warp], out);
  };

  sizes.each_tile_of_block([&](Corner tile) {
    UNROLL for (int step = 0; step < CONSUMERS * SLABS; ++step) {
      start_step(step == 0);
      // The consumers take turns at the epilogue, since they share the units that compute exp.
      if (step % CONSUMERS == warp / 4) store_finished(step / CONSUMERS);
    }
    float biases[BLOCK_COLUMNS / QUAD];
    UNROLL for (int c = 0; c < BLOCK_COLUMNS / QUAD; c += 2) {
      const float2 two = *reinterpret_cast<const float2*>(bias + tile.column + fragment_column(c));
      biases[c] = two.x, biases[c + 1] = two.y;
    }
    NO_UNROLL for (int step = CONSUMERS * SLABS; step < sizes.steps(); ++step) start_step(false);
    finish_products<0>(sums);
    pipeline.release_previous_in_cluster<CLUSTER>();

    sums.each([&](float& sum, int, int c) { sum += biases[c]; });
    finished.round_from(sums);
    finished_corner = {tile.row + 16 * warp, tile.column / PARTS};
  });
  UNROLL for (int slab = 0; slab < SLABS; ++slab) store_finished(slab);
  ptx::tma_store_wait();
}

extern "C" __global__ __cluster_dims__(CLUSTER) __launch_bounds__((1 + CONSUMERS) * ptx::WARPGROUP, 1) void
linear_hopper(const __grid_constant__ ptx::TensorMap x, const __grid_constant__ ptx::TensorMap weight,
              const __grid_constant__ ptx::TensorMap out, const float* bias, const Sizes sizes) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.barriers.init(1, CLUSTER * CONSUMER_WARPS);
    ptx::fence_proxy_async();
  }
  ptx::barrier_cluster_sync();
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();

  if (const int warp = warp_index(); warp < 4) {
    ptx::setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (warp == 0 && ptx::elect_sync()) produce(shared, sizes, x, weight);
  } else {
    ptx::setmaxnreg_inc<consumer_registers(CONSUMERS, PRODUCER_REGISTERS)>();
    consume(shared, sizes, bias, out, warp - 4);
  }
  ptx::barrier_cluster_sync();  // the other block may still be signalling this one
}
