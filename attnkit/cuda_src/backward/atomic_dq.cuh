// With `atomics=1`, on long sequences, Hopper's pass for d_k and d_v also computes d_q: five products instead of seven.
//
// A block's part of d_q is d_scores * k, over its own keys. It is added to a float32 accumulator with atomics, so the
// last bits change from run to run. convert_dq.cu then rounds the accumulator.
//
// Both consumers put their d_scores in shared memory, and each computes 64 x 64 of the product over the keys of both,
// which halves the atomics. The ping-pong order is all the synchronisation that this needs. When its turn comes, the
// second consumer finds both halves of the last step, and the first consumer those of the step before.
#pragma once
#include "backward/dq_acc.cuh"
#include "backward/pass.cuh"
#include "hopper/products.cuh"
#include "ptx/atomics.cuh"
#include "ptx/mma.cuh"
#include "ptx/sync.cuh"

// The d_scores of the last two steps, indexed [consumer][step % 2].
template <int Queries> struct DqBuffers {
  SharedTile<WARPGROUP_ROWS, Queries> d_scores[2][2];  // a row for each key
  int2 places[2][2];                                   // the head and the first query
};
template <> struct DqBuffers<0> {};

template <int Queries> struct AtomicDq {
  // The two consumers split the product by queries, or else by columns.
  static constexpr bool SPLITS_QUERIES = Queries > WARPGROUP_ROWS;
  DqBuffers<Queries>& buffers;
  int consumer;
  int turn = 0, steps = 0;  // the ping-pong turns taken and the steps stored, in this work item

  // The step whose d_scores are complete at this turn.
  INLINE int due_step() const { return turn - 2 + consumer; }

  // Starts the product, where `keys(c)` is consumer c's tile of k. A branch round wgmma would serialise it. So if no
  // step is due, it multiplies this consumer's keys, which nothing is writing, and `add` ignores the result.
  template <class Keys> INLINE void start(Fragment<SLAB_COLUMNS>& partial_dq, Keys keys) const {
    const int half = consumer * SLAB_COLUMNS;
    const bool is_due = u32(due_step()) < steps;
    ptx::wgmma_fence();
    UNROLL for (int c = 0; c < 2; ++c) {
      const auto b = describe(keys(is_due ? c : consumer), SPLITS_QUERIES ? 0 : half);
      const auto a = is_due ? describe(buffers.d_scores[c][due_step() & 1], SPLITS_QUERIES ? half : 0) : b;
      UNROLL for (int key = 0; key < WARPGROUP_ROWS; key += 16) {
        const int down = key * SLAB_COLUMNS * sizeof(Element);
        ptx::Wgmma<SLAB_COLUMNS>::mma_async_ss_transposed(partial_dq.registers, a + down, b + down, c || key);
      }
    }
    ptx::wgmma_commit_group();
  }

  // Adds the finished product to the accumulator, and ends the turn.
  INLINE void add(Fragment<SLAB_COLUMNS>& partial_dq, const Params& p, const Backward& b, int batch) {
    const u32 step = due_step();
    ++turn;
    if (step >= steps) return;
    const auto [head, first_query] = buffers.places[consumer][step % 2];
    const int half = consumer * SLAB_COLUMNS, left = SPLITS_QUERIES ? 0 : half;
    const int top = first_query + (SPLITS_QUERIES ? half : 0) + warp_index() % 4 * 16 + fragment_row(0);
    float4* sums = dq_acc_at(p, b, batch * p.heads + head, top, left) + lane_in_quad();
    UNROLL for (int c = 0; c < SLAB_COLUMNS / QUAD; c += 4, sums += p.q_len * i64(QUAD))
      UNROLL for (int r = 0; r < 2; ++r)
        if (top + 8 * r < p.q_len)
          ptx::red_add(sums + 8 * r * QUAD,
                       {partial_dq(r, c), partial_dq(r, c + 1), partial_dq(r, c + 2), partial_dq(r, c + 3)});
  }

  template <class Packed>
  INLINE void store_d_scores(Packed& d_scores, const WorkItem& item, int first_key, int first_query) {
    // Zero the rows of keys past the end. They are not masked, so they may be infinite, and 0 times infinity is NaN.
    if (const int keys = item.kv_end - first_key; keys < 16)
      UNROLL for (int i = 0; i < Queries / 4; ++i) d_scores.registers[i] *= fragment_row(i % 2) < keys;
    ptx::bar_sync(3 + consumer, ptx::WARPGROUP);  // no warp still reads this buffer
    auto& tile = buffers.d_scores[consumer][steps % 2];
    UNROLL for (int query = 0; query < Queries; query += 16)
      ptx::stmatrix(&tile.near(warp_index() % 4 * 16, query, lane() % 16, lane() / 16 * 8),
                    d_scores.registers + query / 4);
    if (threadIdx.x % ptx::WARPGROUP == 0) buffers.places[consumer][steps % 2] = {item.head, first_query};
    ptx::fence_proxy_async();
    ++steps;
  }

  // Takes the last two turns of a work item. After them, neither consumer reads either tile of k.
  template <class Turns, class Keys>
  INLINE void finish(const Turns& ping_pong, Keys keys, const Params& p, const Backward& b, int batch) {
    NO_UNROLL while (turn < steps + 2) {
      Fragment<SLAB_COLUMNS> partial_dq = {};
      ping_pong.wait();
      start(partial_dq, keys);
      finish_products<0>(partial_dq);
      add(partial_dq, p, b, batch);
      ping_pong.pass();
    }
  }
};
