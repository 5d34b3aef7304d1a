// gpu.fp8: attention on Hopper's 8-bit tensor cores, which are twice as fast as the 16-bit ones.
// Macros: BLOCK_Q, SLICE_COLUMNS, and those of the headers.
//
// Removes: half of the products' time and of the loads, and with them the exp that would have been the next limit.
//   Inputs    fp8/quantize.cu has made q and k int8, and v e4m3, in blocks that load with one copy each.
//   Scores    They stay integers until a weight is made, unless the block is masked or its keys differ widely in size.
//   Weights   They are e4m3, and their bits come straight from the scores: see fp8/softmax.cuh.
//   Sums      Each block's product is added to a float32 result at once: see fp8/products.cuh.
// The rest is as in 5_hopper.cu: a producer warp, consumer warpgroups and persistent scheduling. But the softmax now
// takes about as long as the products, so the registers go to long blocks of keys, and not to overlapping the two.
// Next limit: the three instructions that each score still costs, and on short sequences the quantizing.
#include "common/shared_memory.cuh"
#include "fp8/products.cuh"
#include "fragments/store.cuh"
#include "fragments/warp_tile.cuh"
#include "hopper/products.cuh"
#include "hopper/scheduler.cuh"
#include "ptx/pdl.cuh"
#include "ptx/tma.cuh"

constexpr int CONSUMERS = BLOCK_Q / QUERY_BLOCK_ROWS, CONSUMER_WARPS = 4 * CONSUMERS;
constexpr int PRODUCER_REGISTERS = CONSUMERS == 3 ? 32 : SKIPS_BLOCKS || RAGGED ? 56 : 40;

constexpr int MAX_BLOCK_BYTES = 226 * 1024, KV_BYTES = sizeof(KeyBlock) + sizeof(ValueBlock);
constexpr int Q_STAGES = 2, Q_BYTES = CONSUMERS * Q_STAGES * sizeof(QueryBlock);
constexpr int KV_STAGES = Q_BYTES + 4 * KV_BYTES <= MAX_BLOCK_BYTES ? 4 : 2;

struct Shared {
  QueryBlock q[CONSUMERS][Q_STAGES];
  KeyBlock k[KV_STAGES];
  ValueBlock v[KV_STAGES];
  Job jobs[2];
  Block blocks[KV_STAGES];  // if some blocks are skipped, the producer tells the consumers which ones come
  PipelineBarriers<Q_STAGES> q_barriers[CONSUMERS];
  PipelineBarriers<KV_STAGES> k_barriers, v_barriers, block_barriers;
  PipelineBarriers<2> job_barriers;
};
NEEDS_SHARED_MEMORY(Shared)

template <class Stage, int Stages> INLINE void load(Pipeline<Stage, Stages>& pipeline, const Stage& source) {
  pipeline.write([&](Stage& stage, ptx::Mbarrier& full) {
    if (!ptx::elect_sync()) return;
    // The consumers read a stage's scales with ordinary loads, which may still be queued when they release it.
    ptx::fence_proxy_async();  // keeps the copy from overtaking those
    ptx::mbarrier_arrive_expect_tx(full, sizeof(Stage));
    ptx::cp_async_bulk(&stage, &source, sizeof(Stage), full);
  });
}

INLINE void produce(Shared& shared, const Params& p, const Schedule& schedule, const Quantized& quantized) {
  Pipeline job_writer(shared.jobs, shared.job_barriers), jobs(shared.jobs, shared.job_barriers);
  Pipeline blocks(shared.blocks, shared.block_barriers);
  Pipeline k(shared.k, shared.k_barriers);
  Pipeline v(shared.v, shared.v_barriers);

  for (u32 items_done = 0;; ++items_done) {
    const auto [item, exists] = schedule.next_job<BLOCK_Q>(job_writer, jobs, p, items_done == 0);
    if (!exists) return;
    NO_UNROLL for (int consumer = 0; consumer < CONSUMERS; ++consumer) {
      Pipeline q(shared.q[consumer], shared.q_barriers[consumer]);
      q.count = items_done;
      load(q, quantized.q[quantized.query_block(p, item, item.q_begin + consumer * QUERY_BLOCK_ROWS)]);
    }
    Walk<BLOCK_KV> walk(p, item);
    NO_UNROLL for (Block block{}; !block.last;) {
      block = walk.next(p, item);
      if constexpr (SKIPS_BLOCKS) blocks.push(block);
      const i64 index = quantized.key_block(p, item, block.first);
      load(k, quantized.k[index]);
      load(v, quantized.v[index]);
    }
  }
}

// Zeroes the weights that dropout drops.
INLINE void apply_dropout(Weights<BLOCK_KV>& weights, const WarpTile<BLOCK_KV>& warp_tile, const Params& p) {
  UNROLL for (int r = 0; r < 2; ++r)
    UNROLL for (int c = 0; c < BLOCK_KV / QUAD; ++c)
      if (!Variant::kept(p, warp_tile.pair(r, c))) weights.four(r, c) &= ~(0xffu << c % 4 * 8);
}

// A consumer warpgroup.
INLINE void consume(Shared& shared, const Params& p, int consumer, int warp) {
  Pipeline jobs(shared.jobs, shared.job_barriers);
  Pipeline blocks(shared.blocks, shared.block_barriers);
  Pipeline q(shared.q[consumer], shared.q_barriers[consumer]);
  Pipeline k(shared.k, shared.k_barriers);
  Pipeline v(shared.v, shared.v_barriers);

  for (Job job = jobs.pop(); job.exists; job = jobs.pop()) {
    const WorkItem& item = job.item;
    const int first_query = item.q_begin + 16 * warp;
    const QueryBlock& queries = q.wait();
    auto row_in_block = [&](int r) { return warp % 4 * 16 + fragment_row(r); };
    const float q_scale[2] = {queries.scales[row_in_block(0)], queries.scales[row_in_block(1)]};
    auto shift = [&](int r) { return queries.shifts[row_in_block(r)]; };

    Fragment<V_DIM> out = {};
    BlockSoftmax softmax;
    Dots dots;
    Weights<BLOCK_KV> weights;

    // A function of the scores needs their true values. Otherwise the query's scale and shift can wait.
    auto weights_from_scores = [&](const WarpTile<BLOCK_KV>& warp_tile) {
      Fragment<BLOCK_KV> scores = dots.times_scales_of(k.current());
      k.release_after_reading();
      if constexpr (Variant::changes_scores)
        scores.each([&](float& s, int r, int) { s = fmaf(s, q_scale[r], shift(r)); });
      warp_tile.apply_variant(scores, 1, p);
      if constexpr (Variant::changes_scores) softmax.update(weights, scores, 1, {1, 1}, out);
      else softmax.update(weights, scores, 1, q_scale, out);
    };
    // Where the keys have a common scale and nothing is masked, that scale can wait too. Most blocks go this way.
    auto weights_from_dots = [&](float key_scale) {
      k.release_after_reading();
      softmax.update(weights, dots, key_scale, q_scale, out);
    };
    auto add_product = [&](auto product) {
      product.start(weights, v.current());
      finish_products<0>(product, weights);
      product.add_to(out, softmax, v.current().scale);
    };

    Block block{item.kv_begin - BLOCK_KV};
    NO_UNROLL while (!block.last) {
      const KeyBlock& keys = k.wait();
      dots.start(queries, keys);
      const int first_key = block.first + BLOCK_KV;
      block = SKIPS_BLOCKS ? blocks.pop() : Block{first_key, true, first_key + BLOCK_KV >= item.kv_end};
      const WarpTile<BLOCK_KV> warp_tile(p, item, first_query, block);
      const float key_scale = keys.common_scales[lane_in_quad()];
      const bool stays_integer = __all_sync(ALL_LANES, warp_tile.is_plain() && key_scale > 0);
      finish_products<0>(dots);
      if (stays_integer) weights_from_dots(key_scale);
      else weights_from_scores(warp_tile);

      v.wait();
      if constexpr (Variant::drops_weights) {  // the sums count the weights that are dropped, too
        add_product(BlockProduct<V_DIM, SUM_ROWS>());
        apply_dropout(weights, warp_tile, p);
      }
      if constexpr (SLICE_COLUMNS < V_DIM) add_product(BlockProduct<0, SLICE_COLUMNS>());
      add_product(BlockProduct<V_DIM - SLICE_COLUMNS, SLICE_COLUMNS + !Variant::drops_weights * SUM_ROWS>());
      v.release_after_reading();
    }

    if (!Variant::changes_scores) softmax.row_max[0] += shift(0), softmax.row_max[1] += shift(1);
    q.release_after_reading();
    store_result(out, p, item, first_query, [&](int r) { return float2{softmax.row_max[r], softmax.row_sum[r]}; });
  }
}

extern "C" __global__ __launch_bounds__((1 + CONSUMERS) * ptx::WARPGROUP, 1) void fp8_forward(
    const __grid_constant__ Params p, const __grid_constant__ Schedule schedule,
    const __grid_constant__ Quantized quantized) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    for (auto& barriers : shared.q_barriers) barriers.init(1, 4);
    shared.k_barriers.init(1, CONSUMER_WARPS);
    shared.v_barriers.init(1, CONSUMER_WARPS);
    shared.job_barriers.init(1, (1 + CONSUMER_WARPS) * WARP);
    shared.block_barriers.init(1, CONSUMER_WARPS * WARP);
    clear(shared.jobs), clear(shared.blocks);
    ptx::fence_proxy_async();
  }
  __syncthreads();
  ptx::griddepcontrol_launch_and_wait();

  const int warp = warp_index();
  if (warp < 4) {
    ptx::setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (warp == 0) produce(shared, p, schedule.without_decoded<BLOCK_Q>(p), quantized);
  } else {
    ptx::setmaxnreg_inc<consumer_registers(CONSUMERS, PRODUCER_REGISTERS)>();
    consume(shared, p, warp / 4 - 1, warp - 4);
  }
}
