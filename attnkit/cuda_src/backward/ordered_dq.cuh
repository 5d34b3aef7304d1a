// On long sequences, gpu.mma's pass for d_k also computes d_q: five products instead of seven. Macro: ORDERED_DQ.
//
// A block's part of d_q is d_scores * k, over its own keys. The blocks add their parts to a float32 accumulator in the
// order of their keys, so the bits are the same on every run. A counter for each tile of d_q says whose turn it is.
// The first block stores its part, and the last writes the result. A block waits only for those with a lower index,
// which the GPU starts no later than it.
#pragma once
#include "backward/pass.cuh"
#include "common/atomic_add.cuh"
#include "fragments/store.cuh"
#include "mma/operands.cuh"

#if ORDERED_DQ
// The first query that a tile of keys must visit. The first tile visits all, so that every row of d_q is written.
INLINE int first_query_visited(const WorkItem& item) { return item.kv_begin ? min(item.q_begin, item.q_end - 1) : 0; }

// Like `Steps`, but from the last queries back, and a group's heads in turn. Under a causal mask, all the tiles of keys
// then take the same steps in the same order, and each just stops at its own diagonal.
struct PassSteps {
  int first, head;

  INLINE PassSteps(const Params&, const WorkItem& item)
      : first((item.q_end - 1) / BLOCK_STREAMED * BLOCK_STREAMED), head(item.head) {}

  INLINE Step next(const Params& p, const WorkItem& item) {
    const bool is_last_head = head + 1 == (item.kv_head + 1) * p.group;
    const Step step{{first, true, is_last_head && first <= first_query_visited(item)}, head++};
    if (is_last_head) head -= p.group, first -= BLOCK_STREAMED;
    return step;
  }
};

// A tile of d_q takes three steps, so that no barrier is added. In the first, the block waits for its turn and stores
// the d_scores. In the second it multiplies and adds. In the third those additions have landed, and the turn passes.
struct OrderedDq {
  // A warp's part of a tile is 32 queries by COLUMNS.
  static constexpr int WARPS_ACROSS = THREADS / BLOCK_STREAMED, COLUMNS = DIM / WARPS_ACROSS;
  static_assert(BLOCK_STREAMED % 32 == 0 && COLUMNS % 16 == 0);
  using Buffers = SharedTile<BLOCK_RESIDENT, BLOCK_STREAMED>[2];  // d_scores for each stage, with a row for each key
  static constexpr u32 NO_TILE = ~0u;

  Buffers& buffers;
  u32 turn;  // this block's place in the order
  int next_blocks_first_query;
  u32 stored = NO_TILE, added = NO_TILE;  // the tiles that are in their second and third steps

  INLINE OrderedDq(Buffers& buffers, const Params& p, const WorkItem& item)
      : buffers(buffers), turn(item.kv_begin / BLOCK_RESIDENT) {
    const WorkItem next = WorkItem::of_keys(p, item, item.kv_begin + BLOCK_RESIDENT, BLOCK_RESIDENT);
    next_blocks_first_query = next.kv_begin < p.kv_len ? first_query_visited(next) : p.q_len + BLOCK_STREAMED;
  }

  static INLINE u32 tiles_per_head(const Params& p) { return ceil_div(p.q_len, BLOCK_STREAMED); }
  static INLINE u32 tile_of(const Params& p, const WorkItem& item, Block block) {
    return (item.batch * p.heads + item.head) * tiles_per_head(p) + block.first / BLOCK_STREAMED;
  }

  // Call it just after a step's barrier, before any load starts: a release waits for all of a thread's accesses.
  INLINE void take_turns(const Backward& b, u32 tile) const {
    if (threadIdx.x == 0 && added != NO_TILE) ptx::st_release(b.dq_turns + added, turn + 1);
    if (threadIdx.x == WARP && tile != NO_TILE && turn)
      while (ptx::ld_acquire(b.dq_turns + tile) != turn) {}
    __syncwarp();
  }

  // Adds the last step's tile, whose d_scores are in `stage`, and moves on to this one's.
  INLINE void advance(int stage, u32 tile, SharedTile<BLOCK_RESIDENT, DIM>& k, const Params& p, const Backward& b) {
    if (stored != NO_TILE) add(stage, k, p, b);
    added = stored, stored = tile;
  }

  // The rows of keys past the end are zeroed. They are not masked, so they may be infinite.
  INLINE void store_d_scores(int stage, Fragment<BLOCK_STREAMED>& d_scores, const WorkItem& item, int top) {
    UNROLL for (int r = 0; r < 2; ++r) {
      const bool exists = item.kv_begin + top + fragment_row(r) < item.kv_end;
      UNROLL for (int c = 0; c < d_scores.COLUMNS; c += 2)
        reinterpret_cast<u32&>(buffers[stage].near(top + 8 * r, 4 * c, fragment_row(0), fragment_column(0))) =
            exists ? Element::pair(d_scores(r, c), d_scores(r, c + 1)) : 0;
    }
  }

  // The second and third steps of the last tiles.
  INLINE void finish(int stage, SharedTile<BLOCK_RESIDENT, DIM>& k, const Params& p, const Backward& b) {
    NO_UNROLL for (int i = 0; i < 2; ++i) {
      __syncthreads();
      take_turns(b, NO_TILE);
      advance(stage, NO_TILE, k, p, b);
    }
  }

 private:
  INLINE void add(int stage, SharedTile<BLOCK_RESIDENT, DIM>& k, const Params& p, const Backward& b) {
    const int top = warp_index() / WARPS_ACROSS * 32, left = warp_index() % WARPS_ACROSS * COLUMNS;
    Fragment<COLUMNS> part[2] = {};
    UNROLL for (int key = 0; key < BLOCK_RESIDENT; key += 16) {
      OperandFragment<Element> a[2];
      UNROLL for (int t = 0; t < 2; ++t) a[t] = load_a_transposed(buffers[stage], key, top + 16 * t);
      UNROLL for (int column = 0; column < COLUMNS; column += 16) {
        const auto keys = load_b(k, key, left + column);
        UNROLL for (int t = 0; t < 2; ++t) add_product(accumulators_at(part[t], column), a[t], keys);
      }
    }

    // The accumulator holds a tile in the order of its registers, so that every access is coalesced. A thread has as
    // many floats in a row as one atomic can add.
    constexpr int RUN = __CUDA_ARCH__ >= 900 ? 4 : 1;
    float* sums = reinterpret_cast<float*>(b.dq_acc) + i64(stored) * BLOCK_STREAMED * DIM + threadIdx.x * RUN;
    auto each_run = [&](auto visit) {
      UNROLL for (int t = 0; t < 2; ++t)
        UNROLL for (int i = 0; i < COLUMNS / 2; i += RUN, sums += RUN * THREADS) visit(part[t].registers + i, sums);
    };
    const u32 head_index = stored / tiles_per_head(p);
    const int first_query = stored % tiles_per_head(p) * BLOCK_STREAMED;
    if (first_query + BLOCK_STREAMED > next_blocks_first_query) {
      if (turn == 0) each_run([](float* x, float* sum) { UNROLL for (int i = 0; i < RUN; ++i) sum[i] = x[i]; });
      else if (RUN == 1) each_run([](float* x, float* sum) { atomic_add(sum, *x); });
      else each_run([](float* x, float* sum) { atomic_add(sum, float4{x[0], x[1], x[2], x[3]}); });
      return;
    }
    if (turn) each_run([](float* x, float* sum) { UNROLL for (int i = 0; i < RUN; ++i) x[i] += sum[i]; });
    const float scale = float(p.q_scale) * float(p.score_scale);
    const Matrix<Element> d_q = b.d_q.of(head_index / p.heads, head_index % p.heads).from(0, left);
    UNROLL for (int i = 0; i < 4; ++i) {
      const int query = first_query + top + fragment_row(i);
      store_row<COLUMNS, WIDE_STORES && COLUMNS % 32 == 0>(d_q, query, query < p.q_len ? p.dim - left : 0,
                                                           [&](int c) { return part[i / 2](i % 2, c) * scale; });
    }
  }
};
#else
using PassSteps = Steps<BLOCK_STREAMED>;
#endif
