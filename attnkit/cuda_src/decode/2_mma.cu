// Split-KV decoding on the tensor cores, for 16-bit queries. Macros: DIM (padded), STAGES, RESIDENT_BLOCKS, KEY_TILE.
//
// Most of a product's 16 rows are unused, but it takes so few instructions that the warps do little but wait for
// memory. What counts is to keep many bytes in flight. So each block has a `cp.async` pipeline of STAGES tiles, and
// several blocks share a multiprocessor, so that the others go on loading while one starts or ends an item.
#include "common/fragment_softmax.cuh"
#include "decode/operands.cuh"
#include "decode/warp_split.cuh"
#include "ptx/prefetch.cuh"

static_assert(WARP_ROWS == 16);
constexpr int SLICE_KEYS = 16;
template <int Columns> using KeyTile = KEY_TILE<Columns>;

union Shared {
  struct {
    KeyTile<DIM> k[STAGES];
    KeyTile<V_DIM> v[STAGES];
  } tiles;
  WarpTotals totals;
};
NEEDS_SHARED_MEMORY(Shared)

// Loads the queries as A operands. That happens only once for an item, so it reads global memory directly.
INLINE void load_queries(OperandFragment<Element> (&queries)[DIM / 16], const Params& p, const WorkItem (&rows)[2]) {
  UNROLL for (int r = 0; r < 2; ++r) {
    const Matrix<const Element> q{&rows[r].q(p)(rows[r].q_begin, 0), 0, p.q.column_stride};
    auto bits = [&](int c) -> u32 { return KeyTile<DIM>::column(c) < p.dim ? q(0, KeyTile<DIM>::column(c)).bits : 0; };
    UNROLL for (int c = 0; c < DIM / QUAD; c += 2) queries[c / 4].registers[c % 4 + r] = bits(c) | bits(c + 1) << 16;
  }
}

INLINE void attend(const Params& p, const WarpSplit& item, Shared& shared) {
  auto& tiles = shared.tiles;
  const auto k = item.Head::k(p), v = item.Head::v(p);  // the loader gathers for itself
  KeyLoader loader;
  SplitWalk walk(p, item);
  Block in_flight[STAGES - 1], newest{};
  auto start_loading_block = [&](int stage) {
    if (!newest.last) {
      newest = walk.next(p, item);
      loader.move_to(k, item, newest.first);
      tiles.k[stage].load(loader, k, p.dim);
      tiles.v[stage].load(loader, v, p.v_dim);
    }
    ptx::cp_async_commit_group();  // even an empty group, since the wait below counts groups
    return newest;
  };
  UNROLL for (int stage = 0; stage < STAGES - 1; ++stage) in_flight[stage] = start_loading_block(stage);

  const WorkItem rows[2] = {item.my_row(p, fragment_row(0)), item.my_row(p, fragment_row(1))};
  const float scale = float(p.q_scale) * float(p.score_scale);
  OperandFragment<Element> queries[DIM / 16];
  load_queries(queries, p, rows);

  Fragment<V_DIM> out = {};
  OnlineSoftmax softmax;
  Block block{};
  NO_UNROLL for (int stage = 0; !block.last; stage = stage + 1 < STAGES ? stage + 1 : 0) {
    ptx::cp_async_wait_group<STAGES - 2>();
    __syncthreads();  // this stage is full, and every warp has finished with the one before
    block = in_flight[0];
    UNROLL for (int i = 0; i < STAGES - 2; ++i) in_flight[i] = in_flight[i + 1];
    in_flight[STAGES - 2] = start_loading_block(stage ? stage - 1 : STAGES - 1);

    const int keys = min(BLOCK_KV, item.kv_end - block.first);
    NO_UNROLL for (int top = item.my_slice * SLICE_KEYS; top < keys; top += item.slices * SLICE_KEYS) {
      OperandFragment<Element> operands[2];
      Fragment<SLICE_KEYS> scores = {};
      UNROLL for (int d = 0; d < DIM; d += 32) {
        tiles.k[stage].as_keys(operands, top, d);
        UNROLL for (int i = 0; i < 2; ++i) add_product(scores.registers, queries[d / 16 + i], operands[i]);
      }

      auto key = [&](int c) { return block.first + top + fragment_column(c); };
      scores.each([&](float& s, int r, int c) {
        s = score_of(s, scale, p, rows[r], rows[r].q_begin, key(c), block.all_visible);
      });
      softmax.update(scores, 1).apply(out);
      scores.each([&](float& w, int r, int c) { w = Variant::kept(p, rows[r].pair(rows[r].q_begin, key(c))) ? w : 0; });

      const auto weights = rounded<Element>(scores.registers);
      UNROLL for (int column = 0; column < V_DIM; column += 32) {
        tiles.v[stage].as_values(operands, top, column);
        UNROLL for (int i = 0; i < 2; ++i) add_product(accumulators_at(out, column + 16 * i), weights, operands[i]);
      }
    }
  }

  __syncthreads();  // the totals overwrite the tiles
  UNROLL for (int r = 0; r < 2; ++r) {
    const int row = warp_index() * WARP_ROWS + fragment_row(r);
    const float row_sum = sum_across<QUAD>(softmax.lane_sum[r]);
    if (lane_in_quad() == 0) shared.totals.row_max[row] = softmax.row_max[r], shared.totals.row_sum[row] = row_sum;
    UNROLL for (int c = 0; c < out.COLUMNS; ++c) shared.totals.out[row][KeyTile<V_DIM>::column(c)] = out(r, c);
  }
}

// Prefetches the first keys and values into L2 while the previous kernel ends, when memory would otherwise stand idle.
// It does so only if their address needs no load, since the previous kernel's writes are not visible yet.
INLINE void prefetch_first_block(const Params& p, const Plan& plan) {
#if !PAGED && !HAS_INDICES
  if (IS_PLANNED || COPY_BYTES < 16 || p.queries.offsets || p.keys.offsets || blockIdx.x >= plan.item_count(p)) return;
  const Split item(p, plan, blockIdx.x);
  const auto rows = threadIdx.x ? item.v(p) : item.k(p);
  const int columns = threadIdx.x ? p.v_dim : p.dim, keys = min(BLOCK_KV, item.kv_end - item.kv_begin);
  if (threadIdx.x < 2 && rows.row_stride == columns && keys > 0)
    ptx::cp_async_bulk_prefetch(&rows(item.kv_begin, 0), keys * columns * sizeof(Element));
#endif
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS) void decode(const Params p, const Plan plan) {
  Shared& shared = shared_memory<Shared>();
  prefetch_first_block(p, plan);
  for_each_split(p, plan, [&](const WarpSplit& item) {
    attend(p, item, shared);
    shared.totals.store(p, plan, item);
  });
}
