// The JVP with `mma.sync`, for 16-bit inputs. Read tangents.cuh and forward/4_mma.cu first.
// Macros: DIM and V_DIM (padded), BLOCK_Q, BLOCK_KV, and those of the headers. A warp has 16 queries.
#include "common/order.cuh"
#include "common/shared_memory.cuh"
#include "jvp/fragments.cuh"
#include "mma/loader.cuh"
#include "mma/operands.cuh"

struct Shared {
  SharedTile<BLOCK_Q, DIM> q, t_q;
  struct {
    SharedTile<BLOCK_KV, DIM> k, t_k;
    SharedTile<BLOCK_KV, V_DIM> v, t_v;
  } stages[2];
};
NEEDS_SHARED_MEMORY(Shared)

extern "C" __global__ __launch_bounds__(THREADS, 1) void jvp(const Params p, const Tangents t, const Order order) {
  Shared& shared = shared_memory<Shared>();
  const WorkItem item = order.item<BLOCK_Q>(p, blockIdx.x);
  const int first_row = 16 * warp_index(), first_query = item.q_begin + first_row;
  auto start_loading_block = [&](auto& stage, int first_key) {
    start_loading(stage.k, item.k(p), first_key, item.kv_end, p.dim);
    start_loading(stage.t_k, item.keys_of(p, t.k), first_key, item.kv_end, p.dim);
    start_loading(stage.v, item.v(p), first_key, item.kv_end, p.v_dim);
    start_loading(stage.t_v, item.keys_of(p, t.v), first_key, item.kv_end, p.v_dim);
  };

  start_loading(shared.q, item.q(p), item.q_begin, item.q_end, p.dim);
  start_loading(shared.t_q, item.rows_of(t.q), item.q_begin, item.q_end, p.dim);
  Walk<BLOCK_KV> walk(p, item);
  start_loading_block(shared.stages[0], walk.peek(item));

  DualResult result;
  Block block{};
  NO_UNROLL for (int index = 0; !block.last; index ^= 1) {
    ptx::cp_async_wait_all();
    __syncthreads();  // one stage is now full, and every warp has finished with the other
    block = walk.next(p, item);
    if (!block.last) start_loading_block(shared.stages[index ^ 1], walk.peek(item));
    const WarpTile<BLOCK_KV> warp_tile(p, item, first_query, block);
    auto& stage = shared.stages[index];

    Fragment<BLOCK_KV> scores = {}, tangents = {};
    UNROLL for (int d = 0; d < DIM; d += 16) {
      const auto queries = load_a(shared.q, first_row, d), t_queries = load_a(shared.t_q, first_row, d);
      UNROLL for (int j = 0; j < BLOCK_KV; j += 16) {
        const auto keys = load_b_transposed(stage.k, j, d);
        add_product(accumulators_at(scores, j), queries, keys);
        add_product(accumulators_at(tangents, j), t_queries, keys);
        add_product(accumulators_at(tangents, j), queries, load_b_transposed(stage.t_k, j, d));
      }
    }

    result.weigh(scores, tangents, warp_tile, p, [] {});

    UNROLL for (int j = 0; j < BLOCK_KV; j += 16) {
      const auto weights = rounded<Element>(accumulators_at(scores, j));
      const auto t_weights = rounded<Element>(accumulators_at(tangents, j));
      UNROLL for (int column = 0; column < V_DIM; column += 16) {
        const auto values = load_b(stage.v, j, column);
        add_product(accumulators_at(result.out, column), weights, values);
        add_product(accumulators_at(result.t_out, column), t_weights, values);
        add_product(accumulators_at(result.t_out, column), weights, load_b(stage.t_v, j, column));
      }
    }
  }
  result.store(p, t, item, first_query);
}
