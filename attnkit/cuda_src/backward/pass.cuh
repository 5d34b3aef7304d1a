// The two passes of the backward computation, which one kernel serves. Macros: MAKES_D_Q, MAKES_D_K, MAKES_D_V.
//
// d_q sums over keys, and d_k and d_v sum over queries. So in the dQ pass a block keeps a tile of queries *resident*
// and *streams* the keys past it, and the dKV pass swaps those roles. Both recompute the scores, which makes seven
// products where five would do. In return every sum stays in one block's registers: no atomics, no float32 accumulator
// in memory, and the same bits on every run. atomic_dq.cuh and ordered_dq.cuh take five, and sum d_q in memory.
//
// Let `qk` be a side's q or k, and `ov` its d_out or v. In either pass, a step is then
//   scores    = resident.qk * transpose(streamed.qk)      d_qk += d_scores * streamed.qk
//   d_weights = resident.ov * transpose(streamed.ov)      d_v  += weights  * streamed.ov
// where only the dKV pass has d_v. If d_k and d_v do not fit the registers together, each gets a pass of its own.
// If keys are gathered there is no dKV pass: sparse/factors.cuh says what takes its place.
#pragma once
#include "backward/arguments.cuh"
#include "common/walk.cuh"

constexpr Axis RESIDENT = MAKES_D_Q ? QUERIES : KEYS, STREAMED = MAKES_D_Q ? KEYS : QUERIES;
constexpr bool MAKES_D_QK = MAKES_D_Q || MAKES_D_K;

// One side's inputs: q and d_out, or k and v. Row 0 is the sequence's first.
template <class Source> struct Inputs {
  Source qk, ov;

  INLINE Inputs(const Source& qk, const Source& ov) : qk(qk), ov(ov) {}
};

template <Axis Side> INLINE auto inputs_of(const Params& p, const Backward& b, const WorkItem& item) {
  if constexpr (Side == KEYS) return Inputs(item.k(p), item.v(p));
  else return Inputs(item.q(p), item.rows_of(b.d_out));
}

// The resident tiles of those. A pass for d_v alone never reads `ov`, so there it takes no room of its own.
#if MAKES_D_Q || MAKES_D_K
template <class QkTile, class OvTile> struct Residents {
#else
template <class QkTile, class OvTile> union Residents {
#endif
  QkTile qk;
  OvTile ov;
};

// Where the resident rows' gradients go. Padding, and tiles with nothing to stream, get zeros even if they hold NaN.
struct Outputs {
  decltype(WorkItem().rows_of(Tensor<Element>())) d_qk;
  Matrix<Element> d_v;
  int end, padded_length;

  INLINE Outputs(const Params& p, const Backward& b, const WorkItem& item)
#if MAKES_D_Q
      : d_qk(item.rows_of(b.d_q)),
#else
      : d_qk(b.d_k.of(item.batch, item.kv_head, item.kv_start())),
#endif
        d_v(b.d_v.of(item.batch, item.kv_head, item.kv_start())),
        end(item.begin(STREAMED) < item.end(STREAMED) ? item.end(RESIDENT) : 0),
        padded_length(RESIDENT == KEYS ? item.kv_padded_length(p) : item.q_padded_length(p)) {}

  INLINE bool has(int row) const { return 0 <= row && row < padded_length; }
  INLINE Sum zero_if_padding(int row, Sum value) const { return RAGGED && row >= end ? 0 : value; }
};

// One streamed block, and the query head that it belongs to.
struct Step {
  Block block;  // `last` is for the whole work item
  int head;

  // Switches the item to this step's head.
  INLINE void enter(const Params& p, WorkItem& item) const {
    if (RESIDENT == KEYS) item.head = head, item.origin.head = p.head_origin + head;
  }
};

// An iterator over a work item's steps. A tile of keys streams the queries of each head in its group, head by head.
template <int Size> struct Steps {
  Walk<Size, STREAMED> walk;
  int head;

  INLINE Steps(const Params& p, const WorkItem& item) : walk(p, item), head(item.head) {}

  INLINE Step next(const Params& p, WorkItem item) {
#if HAS_INDICES && !MAKES_D_Q
    head = walk.upcoming.head;  // a transposed list has the blocks of all the heads
#endif
    Step step{{}, head};
    step.enter(p, item);
    step.block = walk.next(p, item);
    if (RESIDENT == KEYS && !HAS_INDICES && step.block.last && head + 1 < (item.kv_head + 1) * p.group) {
      Step{{}, ++head}.enter(p, item);
      walk = {p, item};
      step.block.last = false;
    }
    return step;
  }
};
