// Split-KV decoding with `wgmma`, for 16-bit heads up to 256 wide. forward/5_hopper.cu explains the techniques.
// Macros: DIM and V_DIM (padded), STAGES, LOADER, and those of the headers.
//
// In speculative decoding, a few dozen queries for each of a group's heads make hundreds of packed rows. Then
// arithmetic limits 2_mma.cu, and the forward kernel, which takes one head at a time, leaves most of its tiles empty.
#include "common/shared_memory.cuh"
#include "decode/packed_rows.cuh"
#include "hopper/loaders.cuh"
#include "hopper/pipeline.cuh"
#include "hopper/products.cuh"

using Loader = LOADER;
constexpr int CONSUMERS = TILE_ROWS / WARPGROUP_ROWS, PRODUCER_REGISTERS = 72;

struct Shared {
  SharedTile<WARPGROUP_ROWS, DIM> q[CONSUMERS];
  SharedTile<BLOCK_KV, DIM> k[STAGES];
  SharedTile<BLOCK_KV, V_DIM> v[STAGES];
  PipelineBarriers<STAGES> k_barriers, v_barriers;
};
NEEDS_SHARED_MEMORY(Shared)

INLINE void produce(Shared& shared, const Params& p, const Plan& plan, const KeySource& k, const KeySource& v) {
  Pipeline k_pipeline(shared.k, shared.k_barriers);
  Pipeline v_pipeline(shared.v, shared.v_barriers);
  for_each_split(p, plan, [&](const Split& item) {
    const RowRange range{item.kv_batch(p), item.kv_head, item.kv_start(), item.kv_length(p)};
    SplitWalk walk(p, item);
    NO_UNROLL for (Block block{}; !block.last;) {
      block = walk.next(p, item);
      k_pipeline.write([&](auto& tile, ptx::Mbarrier& full) { Loader::load(tile, full, k, range, block.first); });
      v_pipeline.write([&](auto& tile, ptx::Mbarrier& full) { Loader::load(tile, full, v, range, block.first); });
    }
  });
  if (Loader::NEEDS_FENCE) ptx::cp_async_wait_all();
}

// Packed rows come from several heads, which is no box for TMA. So each warp of a consumer gathers its own.
INLINE void load_queries(Shared& shared, const Params& p, const PackedRows& rows, int consumer) {
  ptx::bar_sync(1 + consumer, ptx::WARPGROUP);  // no product still reads the last item's
  auto find = [&](int row) { return rows.query(p, row); };
  start_gathering<WARP, 16>(shared.q[consumer], rows.top % WARPGROUP_ROWS, 0, p.dim, find);
  ptx::cp_async_wait_all();
  ptx::fence_proxy_async();
  ptx::bar_sync(1 + consumer, ptx::WARPGROUP);
}

INLINE void consume(Shared& shared, const Params& p, const Plan& plan, int consumer, int warp) {
  Pipeline k(shared.k, shared.k_barriers);
  Pipeline v(shared.v, shared.v_barriers);
  const float scale = deferred_scale(p);

  for_each_split(p, plan, [&](const Split& item) {
    const PackedRows rows{item, 16 * warp, plan};
    load_queries(shared, p, rows, consumer);
    Fragment<V_DIM> out = {};
    OnlineSoftmax softmax;
    SplitWalk walk(p, item);
    NO_UNROLL for (Block block{}; !block.last;) {
      Fragment<BLOCK_KV> scores;
      start_product_transposed(scores, shared.q[consumer], wait_for<Loader>(k));
      block = walk.next(p, item);
      const PackedWarpTile warp_tile = rows.against(p, block);
      finish_products<0>(scores);
      k.release();

      warp_tile.apply_variant(scores, full_scale(p), p);
      softmax.update(scores, scale).apply(out);
      warp_tile.apply_dropout(scores, p);
      PackedFragment<BLOCK_KV> weights;
      weights.round_from(scores);
      start_adding_product(out, weights, wait_for<Loader>(v));
      finish_products<0>(out, weights);
      v.release();
    }

    UNROLL for (int r = 0; r < 2; ++r) {
      const float row_max = fmaxf(softmax.row_max[r] * scale, LOWEST), row_sum = sum_across<QUAD>(softmax.lane_sum[r]);
      rows.finish(p, fragment_row(r), row_max, row_sum, lane_in_quad() == 0).store_result<true>(out, r, 0, p);
      __syncwarp();
    }
  });
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void decode(
    const __grid_constant__ Params p, const __grid_constant__ Plan plan, const __grid_constant__ ptx::TensorMap k_map,
    const __grid_constant__ ptx::TensorMap v_map) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.k_barriers.init(Loader::SIGNALLING_THREADS, 4 * CONSUMERS);
    shared.v_barriers.init(Loader::SIGNALLING_THREADS, 4 * CONSUMERS);
    ptx::fence_proxy_async();
  }
  __syncthreads();

  const int warp = warp_index();
  if (warp < 4) {
    ptx::setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (warp < Loader::WARPS) produce(shared, p, plan, {k_map, p.k, p.dim}, {v_map, p.v, p.v_dim});
  } else {
    ptx::setmaxnreg_inc<consumer_registers(CONSUMERS, PRODUCER_REGISTERS)>();
    consume(shared, p, plan, warp / 4 - 1, warp - 4);
  }
}
