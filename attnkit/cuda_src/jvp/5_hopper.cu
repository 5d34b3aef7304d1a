// The JVP with `wgmma` and TMA, for 16-bit inputs. Read tangents.cuh and forward/5_hopper.cu first.
// Macros: DIM and V_DIM (padded), BLOCK_Q, BLOCK_KV, and those of the headers.
//
// Two results and two sets of scores fill a consumer's registers, so it cannot overlap one block's softmax with another
// block's products. It has no need to: with three times the products for each softmax, the other consumer keeps the
// tensor cores busy.
#include "common/shared_memory.cuh"
#include "hopper/loaders.cuh"
#include "hopper/products.cuh"
#include "hopper/scheduler.cuh"
#include "jvp/fragments.cuh"

constexpr int CONSUMERS = 2, CONSUMER_WARPS = 4 * CONSUMERS;
static_assert(BLOCK_Q == CONSUMERS * WARPGROUP_ROWS);
constexpr int PRODUCER_REGISTERS = SKIPS_BLOCKS || RAGGED ? 56 : 24, KV_STAGES = 2;

// A stage of a pipeline.
template <int Rows, int Columns> struct DualTile {
  SharedTile<Rows, Columns> primal, tangent;
};
using QTiles = DualTile<WARPGROUP_ROWS, DIM>;
using KTiles = DualTile<BLOCK_KV, DIM>;
using VTiles = DualTile<BLOCK_KV, V_DIM>;
constexpr int KV_BYTES = KV_STAGES * (sizeof(KTiles) + sizeof(VTiles));
constexpr int Q_STAGES = KV_BYTES + 2 * CONSUMERS * sizeof(QTiles) <= 226 * 1024 ? 2 : 1;

struct Shared {
  QTiles q[CONSUMERS][Q_STAGES];
  KTiles k[KV_STAGES];
  VTiles v[KV_STAGES];
  Job jobs[2];
  Block blocks[KV_STAGES];
  PipelineBarriers<Q_STAGES> q_barriers[CONSUMERS];
  PipelineBarriers<KV_STAGES> k_barriers, v_barriers, block_barriers;
  PipelineBarriers<2> job_barriers;
};
NEEDS_SHARED_MEMORY(Shared)

struct DualSource {
  Source primal, tangent;

  template <class Pipeline> INLINE void load(Pipeline& pipeline, RowRange range, int first_row) const {
    pipeline.write([&](auto& tiles, ptx::Mbarrier& full) {
      TmaLoader::load(tiles.primal, full, primal, range, first_row);
      TmaLoader::load(tiles.tangent, full, tangent, range, first_row);
    });
  }
};

INLINE void produce(Shared& shared, const Params& p, const Schedule& schedule, const DualSource& q, const DualSource& k,
                    const DualSource& v) {
  Pipeline job_writer(shared.jobs, shared.job_barriers), jobs(shared.jobs, shared.job_barriers);
  Pipeline blocks(shared.blocks, shared.block_barriers);
  Pipeline k_pipeline(shared.k, shared.k_barriers);
  Pipeline v_pipeline(shared.v, shared.v_barriers);

  for (u32 items_done = 0;; ++items_done) {
    const auto [item, exists] = schedule.next_job<BLOCK_Q>(job_writer, jobs, p, items_done == 0);
    if (!exists) return;
    NO_UNROLL for (int consumer = 0; consumer < CONSUMERS; ++consumer) {
      Pipeline q_pipeline(shared.q[consumer], shared.q_barriers[consumer]);
      q_pipeline.count = items_done;
      const RowRange queries{item.batch, item.head, item.q_start(), item.q_length(p)};
      q.load(q_pipeline, queries, item.q_begin + consumer * WARPGROUP_ROWS);
    }
    const RowRange keys{item.batch, item.kv_head, item.kv_start(), item.kv_length(p)};
    Walk<BLOCK_KV> walk(p, item);
    NO_UNROLL for (Block block{}; !block.last;) {
      block = walk.next(p, item);
      if constexpr (SKIPS_BLOCKS) blocks.push(block);
      k.load(k_pipeline, keys, block.first);
      v.load(v_pipeline, keys, block.first);
    }
  }
}

INLINE void consume(Shared& shared, const Params& p, const Tangents& t, int consumer, int warp) {
  Pipeline jobs(shared.jobs, shared.job_barriers);
  Pipeline blocks(shared.blocks, shared.block_barriers);
  Pipeline q(shared.q[consumer], shared.q_barriers[consumer]);
  Pipeline k(shared.k, shared.k_barriers);
  Pipeline v(shared.v, shared.v_barriers);

  for (Job job = jobs.pop(); job.exists; job = jobs.pop()) {
    const WorkItem& item = job.item;
    const int first_query = item.q_begin + 16 * warp;
    const QTiles& queries = q.wait();
    DualResult result;
    Block block{item.kv_begin - BLOCK_KV};
    NO_UNROLL while (!block.last) {
      Fragment<BLOCK_KV> scores, tangents;
      const KTiles& keys = k.wait();
      start_product_transposed(scores, queries.primal, keys.primal);
      start_product_transposed(tangents, queries.tangent, keys.primal);
      start_product_transposed(tangents, queries.primal, keys.tangent, true);
      const int first_key = block.first + BLOCK_KV;
      block = SKIPS_BLOCKS ? blocks.pop() : Block{first_key, true, first_key + BLOCK_KV >= item.kv_end};
      const WarpTile<BLOCK_KV> warp_tile(p, item, first_query, block);
      finish_products<2>(scores);
      result.weigh(scores, tangents, warp_tile, p, [&] {
        finish_products<0>(tangents);
        k.release();
        if (block.last) q.release();
      });

      PackedFragment<BLOCK_KV> weights, t_weights;
      weights.round_from(scores), t_weights.round_from(tangents);
      const VTiles& values = v.wait();
      start_adding_product(result.out, weights, values.primal);
      start_adding_product(result.t_out, t_weights, values.primal);
      start_adding_product(result.t_out, weights, values.tangent);
      finish_products<0>(result.out, result.t_out, weights, t_weights);
      v.release();
    }
    result.store(p, t, item, first_query);
  }
}

extern "C" __global__ __launch_bounds__((1 + CONSUMERS) * ptx::WARPGROUP, 1) void jvp(
    const __grid_constant__ Params p, const __grid_constant__ Tangents t, const __grid_constant__ Schedule schedule,
    const __grid_constant__ ptx::TensorMap q_map, const __grid_constant__ ptx::TensorMap t_q_map,
    const __grid_constant__ ptx::TensorMap k_map, const __grid_constant__ ptx::TensorMap t_k_map,
    const __grid_constant__ ptx::TensorMap v_map, const __grid_constant__ ptx::TensorMap t_v_map) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    for (auto& barriers : shared.q_barriers) barriers.init(2, 4);  // each of a stage's two tiles arrives
    shared.k_barriers.init(2, CONSUMER_WARPS);
    shared.v_barriers.init(2, CONSUMER_WARPS);
    shared.job_barriers.init(1, (1 + CONSUMER_WARPS) * WARP);
    shared.block_barriers.init(1, CONSUMER_WARPS * WARP);
    clear(shared.jobs), clear(shared.blocks);
    ptx::fence_proxy_async();
  }
  __syncthreads();

  const int warp = warp_index();
  if (warp < 4) {
    ptx::setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (warp == 0)
      produce(shared, p, schedule, {{q_map, p.q, p.dim}, {t_q_map, t.q, p.dim}},
              {{k_map, p.k, p.dim}, {t_k_map, t.k, p.dim}}, {{v_map, p.v, p.v_dim}, {t_v_map, t.v, p.v_dim}});
  } else {
    ptx::setmaxnreg_inc<consumer_registers(CONSUMERS, PRODUCER_REGISTERS)>();
    consume(shared, p, t, warp / 4 - 1, warp - 4);
  }
}
