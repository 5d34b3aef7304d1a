// gpu.hopper: flash attention arranged so that Hopper's tensor cores never wait.
// Macros: DIM and V_DIM (padded), BLOCK_Q, BLOCK_KV, LOADER, and those of the headers.
//
// Removes: everything that stood between two matrix products.
//   Loads     Warps specialise. A producer warp has TMA fill pipelines of tiles, ahead of their use.
//   Products  Consumer warpgroups, 64 queries each, start `wgmma` straight from those tiles and carry on.
//   Softmax   It overlaps the previous block's weights * v, and the other consumers' products (ping-pong).
//   Start-up  The kernel is persistent: a block takes work items in turn, and one's end overlaps the next one's start.
// Next limit: the tensor cores and the card's power. At dim 64, exp2 takes as long as the products do.
#include "common/shared_memory.cuh"
#include "fragments/store.cuh"
#include "fragments/warp_tile.cuh"
#include "hopper/bias_prefetcher.cuh"
#include "hopper/loaders.cuh"
#include "hopper/pipeline.cuh"
#include "hopper/products.cuh"
#include "hopper/scheduler.cuh"
#include "ptx/pdl.cuh"

constexpr int CONSUMERS = BLOCK_Q / WARPGROUP_ROWS, CONSUMER_WARPS = 4 * CONSUMERS;
static_assert(BLOCK_Q % WARPGROUP_ROWS == 0 && (CONSUMERS == 2 || CONSUMERS == 3));

using Loader = LOADER;
constexpr int PRODUCER_REGISTERS = CONSUMERS == 3 ? 32 : SKIPS_BLOCKS ? 56 : Loader::REGISTERS;

using QTile = SharedTile<WARPGROUP_ROWS, DIM>;
using KTile = SharedTile<BLOCK_KV, DIM>;
using VTile = SharedTile<BLOCK_KV, V_DIM>;
using BiasBuffers = BiasPrefetcher<BLOCK_KV>::Buffer[CONSUMER_WARPS];

// Two stages let one tile load while the other is used. The queries get a second stage only if there is room.
constexpr int KV_STAGES = 2;
constexpr int KV_BYTES = KV_STAGES * (sizeof(KTile) + sizeof(VTile)), MAX_TILE_BYTES = 226 * 1024;
constexpr int BIAS_BYTES = PREFETCHES_BIAS * sizeof(BiasBuffers);
constexpr int Q_STAGES = KV_BYTES + BIAS_BYTES + 2 * CONSUMERS * sizeof(QTile) <= MAX_TILE_BYTES ? 2 : 1;

// To find a work item takes one thread a microsecond or two, which would make the producer late. So a spare warp does
// it, if there is one. Items share out best if they are taken late, so it waits until this one has a few blocks left.
constexpr bool FETCHES_AHEAD = Loader::WARPS < 4;
constexpr int FETCH_AT_KEYS_LEFT = 5 * BLOCK_KV;
constexpr bool QUERIES_GO_FIRST = HAS_INDICES && Q_STAGES > 1;  // they need no list, and come from main memory

struct Shared {
  QTile q[CONSUMERS][Q_STAGES];
  KTile k[KV_STAGES];
  VTile v[KV_STAGES];
  BiasBuffers biases;
  Job jobs[2];
  Block blocks[4];  // if some blocks are skipped, the producer tells the consumers which ones come
  PipelineBarriers<Q_STAGES> q_barriers[CONSUMERS];
  PipelineBarriers<KV_STAGES> k_barriers, v_barriers;
  PipelineBarriers<2> job_barriers;
  PipelineBarriers<4> block_barriers;
  ptx::Mbarrier wants_job;
};
NEEDS_SHARED_MEMORY(Shared)

// The producer fetches work items and loads their tiles, in the order in which the consumers need them. So k runs one
// block ahead of v, even from one item to the next.
INLINE void produce(Shared& shared, const Params& p, const Schedule& schedule, const Source& q, const KeySource& k,
                    const KeySource& v) {
  Pipeline job_writer(shared.jobs, shared.job_barriers), jobs(shared.jobs, shared.job_barriers);
  Pipeline blocks(shared.blocks, shared.block_barriers);
  Pipeline k_pipeline(shared.k, shared.k_barriers);
  Pipeline v_pipeline(shared.v, shared.v_barriers);

  auto next_job = [&](bool first) {
    return FETCHES_AHEAD ? jobs.pop() : schedule.next_job<BLOCK_Q>(job_writer, jobs, p, first);
  };
  auto load = [](auto& pipeline, const auto& source, RowRange range, int first_row) {
    pipeline.write([&](auto& tile, ptx::Mbarrier& full) { Loader::load(tile, full, source, range, first_row); });
  };
  auto load_queries = [&](const WorkItem& item, u32 items_before) {
    NO_UNROLL for (int consumer = 0; consumer < CONSUMERS; ++consumer) {
      Pipeline q_pipeline(shared.q[consumer], shared.q_barriers[consumer]);
      q_pipeline.count = items_before;
      const RowRange queries{item.batch, item.head, item.q_start(), item.q_length(p)};
      load(q_pipeline, q, queries, item.q_begin + consumer * WARPGROUP_ROWS);
    }
  };
  auto load_values = [&](const WorkItem& item, int first_key) {
    load(v_pipeline, v, {item.kv_batch(p), item.kv_head, item.kv_start(), item.kv_length(p)}, first_key);
  };
  auto load_next_keys = [&](Walk<BLOCK_KV>& walk, const WorkItem& item) {
    const Block block = walk.next(p, item);
    if constexpr (SKIPS_BLOCKS) blocks.push(block);
    // Keys past the sequence's end need no zeros, since their scores are replaced.
    load(k_pipeline, k, {item.kv_batch(p), item.kv_head, item.kv_start(), p.kv_len - item.kv_start()}, block.first);
    return block;
  };

  Job job = next_job(true);
  Walk<BLOCK_KV> walk(p, job.item);
  Block block = load_next_keys(walk, job.item);
  for (u32 items_done = 0; job.exists; ++items_done) {
    const WorkItem item = job.item;
    if constexpr (!SKIPS_BLOCKS) block = (walk = {p, item}).next(p, item);  // recomputed, to save registers
    bool has_asked = !FETCHES_AHEAD;
    auto ask_for_job_in_time = [&] {
      if (has_asked || !(HAS_INDICES || block.last || item.kv_end - block.first <= FETCH_AT_KEYS_LEFT)) return;
      if (threadIdx.x == 0) ptx::mbarrier_arrive(shared.wants_job);
      has_asked = true;
    };
    ask_for_job_in_time();
    if (!QUERIES_GO_FIRST || items_done == 0) load_queries(item, items_done);
    NO_UNROLL while (!block.last) {
      const int first_key = block.first;
      block = load_next_keys(walk, item);
      ask_for_job_in_time();
      load_values(item, first_key);
    }
    const int first_key = block.first;
    job = next_job(false);
    if (job.exists) {
      if (QUERIES_GO_FIRST) load_queries(job.item, items_done + 1);
      walk = {p, job.item};
      block = load_next_keys(walk, job.item);
    }
    load_values(item, first_key);
  }
  if (Loader::NEEDS_FENCE) ptx::cp_async_wait_all();
}

// A consumer warpgroup. Each step starts two products: this block's scores, and the previous block's weights * v.
INLINE void consume(Shared& shared, const Params& p, int consumer, int warp) {
  Pipeline jobs(shared.jobs, shared.job_barriers);
  Pipeline blocks(shared.blocks, shared.block_barriers);
  Pipeline q(shared.q[consumer], shared.q_barriers[consumer]);
  Pipeline k(shared.k, shared.k_barriers);
  Pipeline v(shared.v, shared.v_barriers);
  const PingPong<CONSUMERS> ping_pong(consumer);
  BiasPrefetcher<BLOCK_KV> bias_prefetcher(shared.biases[warp]);
  const int first_row = 16 * warp;  // of this warp, within an item
  const float scale = deferred_scale(p);

  Fragment<BLOCK_KV> scores;
  PackedFragment<BLOCK_KV> weights;
  Fragment<V_DIM> out;
  OnlineSoftmax softmax;

  auto start_both_products = [&] {
    wait_for<Loader>(k);
    ping_pong.wait();
    start_product_transposed(scores, q.current(), k.current());
    start_adding_product(out, weights, wait_for<Loader>(v));
    ping_pong.pass();
  };
  Block block;
  auto begin_block = [&](const WorkItem& item, int first_key_if_none_skipped) {
    if constexpr (SKIPS_BLOCKS) block = blocks.pop();
    else block = {first_key_if_none_skipped, true, first_key_if_none_skipped + BLOCK_KV >= item.kv_end};
    return WarpTile<BLOCK_KV>(p, item, item.q_begin + first_row, block, bias_prefetcher);
  };
  auto exponentiate_scores = [&](const WarpTile<BLOCK_KV>& warp_tile) {
    k.release();
    if (block.last) q.release();
    warp_tile.apply_variant(scores, full_scale(p), p);
    const Correction correction = softmax.update(scores, scale);
    warp_tile.apply_dropout(scores, p);
    return correction;
  };
  auto finish_output_product = [&] {
    finish_products<0>(out, weights);
    v.release();
    weights.round_from(scores);
  };

  WorkItem item = jobs.pop().item;
  start_product_transposed(scores, wait_for<Loader>(q), wait_for<Loader>(k));
  finish_products<0>(scores);
  exponentiate_scores(begin_block(item, item.kv_begin));
  weights.round_from(scores);
  out.clear();

  while (true) {
    NO_UNROLL while (!block.last) {
      start_both_products();
      const auto warp_tile = begin_block(item, block.first + BLOCK_KV);
      finish_products<1>(scores);
      const Correction correction = exponentiate_scores(warp_tile);
      finish_output_product();
      correction.apply(out);
    }

    const Job next = jobs.pop();
    if (!next.exists) break;

    // The same step between two items: the next item's first scores, and this item's last weights * v.
    const OnlineSoftmax finished = softmax;
    softmax = {};
    wait_for<Loader>(q);
    start_both_products();
    const auto warp_tile = begin_block(next.item, next.item.kv_begin);
    finish_products<1>(scores);
    exponentiate_scores(warp_tile);
    finish_output_product();
    store_result(out, finished, scale, p, item, item.q_begin + first_row);
    out.clear();
    item = next.item;
  }

  start_adding_product(out, weights, wait_for<Loader>(v));
  finish_products<0>(out, weights);
  store_result(out, softmax, scale, p, item, item.q_begin + first_row);
}

extern "C" __global__ __launch_bounds__((1 + CONSUMERS) * ptx::WARPGROUP, 1) void hopper_forward(
    const __grid_constant__ Params p, const __grid_constant__ Schedule schedule,
    const __grid_constant__ ptx::TensorMap q_map, const __grid_constant__ ptx::TensorMap k_map,
    const __grid_constant__ ptx::TensorMap v_map) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    for (auto& barriers : shared.q_barriers) barriers.init(Loader::SIGNALLING_THREADS, 4);
    shared.k_barriers.init(Loader::SIGNALLING_THREADS, CONSUMER_WARPS);
    shared.v_barriers.init(Loader::SIGNALLING_THREADS, CONSUMER_WARPS);
    shared.job_barriers.init(1, (Loader::WARPS + CONSUMER_WARPS) * WARP);
    shared.block_barriers.init(1, CONSUMER_WARPS * WARP);
    ptx::mbarrier_init(shared.wants_job, 1);
    clear(shared.jobs), clear(shared.blocks);
    ptx::fence_proxy_async();
  }
  __syncthreads();
  ptx::griddepcontrol_launch_and_wait();

  const int warp = warp_index();
  if (warp < 4) {
    ptx::setmaxnreg_dec<PRODUCER_REGISTERS>();
    const Schedule trimmed = schedule.without_decoded<BLOCK_Q>(p);
    if (warp < Loader::WARPS)
      produce(shared, p, trimmed, {q_map, p.q, p.dim}, {k_map, p.k, p.dim}, {v_map, p.v, p.v_dim});
    else if (FETCHES_AHEAD && threadIdx.x == Loader::WARPS * WARP)
      trimmed.send_all_jobs<BLOCK_Q>(Pipeline(shared.jobs, shared.job_barriers), shared.wants_job, p);
  } else {
    ptx::setmaxnreg_inc<consumer_registers(CONSUMERS, PRODUCER_REGISTERS)>();
    consume(shared, p, warp / 4 - 1, warp - 4);
  }
}
