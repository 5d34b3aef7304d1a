// The `RowTerms` of a warp tile's queries, held where the tensor-core kernels can read them fast. Both structs are
// indexed by the (r, c) of a fragment. Macro: PREPROCESSES, defined if this pass is to compute the terms.
#pragma once
#include "backward/pass.cuh"
#include "common/reduce.cuh"
#include "fragments/fragment.cuh"
#include "ptx/cp_async.cuh"

// Finds the terms of a thread's two rows.
#ifdef PREPROCESSES
#include "backward/preprocess.cuh"

// A quad computes each row. All its loads come before the first shuffle, so that they overlap.
INLINE void find_row_terms(RowTerms (&rows)[2], const Params& p, const Backward& b, const WorkItem& item, int top) {
  float lses[2], dots[2] = {0, 0};
  UNROLL for (int r = 0; r < 2; ++r) {
    const int query = top + fragment_row(r), columns = item.has_query(query) ? p.v_dim : 0;
    lses[r] = columns ? p.lse[item.row_index(p, query)] : 0;
#pragma unroll(LOAD_BYTES == 16 ? V_DIM : 1)
    for (int first = 0; first < V_DIM; first += QUAD * LANE_COLUMNS)
      add_to_delta(dots[r], p, b, item, query, first + lane_in_quad() * LANE_COLUMNS, columns);
  }
  UNROLL for (int r = 0; r < 2; ++r) {
    const int query = top + fragment_row(r);
    const float dot = sum_across<QUAD>(dots[r]);
    rows[r] = item.has_query(query) ? finish_row_terms(p, b, item, query, lses[r], dot, lane_in_quad() == 0)
                                    : RowTerms::of_no_row();
  }
  __syncwarp();  // the slow path reads what another lane has stored
}
#else
INLINE void find_row_terms(RowTerms (&rows)[2], const Params& p, const Backward& b, const WorkItem& item, int top) {
  UNROLL for (int r = 0; r < 2; ++r) {
    const int query = top + fragment_row(r);
    rows[r] = item.has_query(query) ? b.rows[item.row_index(p, query)] : RowTerms::of_no_row();
  }
}
#endif

// For the dQ pass, where the queries are a fragment's rows: each thread keeps the terms of its two in registers.
struct ResidentTerms {
  float log2_lse_los[2], deltas[2];
  bool any_large;

  ResidentTerms() = default;
  INLINE ResidentTerms(const Params& p, const Backward& b, const WorkItem& item, int top) : any_large(false) {
    if constexpr (RESIDENT == QUERIES) {
      RowTerms rows[2];
      find_row_terms(rows, p, b, item, top);
      UNROLL for (int r = 0; r < 2; ++r)
        log2_lse_los[r] = rows[r].log2_lse_lo, deltas[r] = rows[r].delta, any_large |= rows[r].lse_hi != 0;
    }
  }
  INLINE bool has_large_lse() const { return __any_sync(ALL_LANES, any_large); }
  INLINE float log2_lse_lo(int r, int) const { return log2_lse_los[r]; }
  INLINE float delta(int r, int) const { return deltas[r]; }
  INLINE bool kept(const Params& p, Pair pair, int) const { return Variant::kept(p, pair); }
};

// For the dKV pass, where they are its columns: the terms lie in shared memory, in an order that lets a thread read
// those of four of its columns in one load.
template <int Width> struct alignas(16) StreamedTerms {
  static constexpr int COUNT = STREAMED == QUERIES ? Width : 4;
  float log2_lse_los[COUNT], deltas[COUNT], lse_his[COUNT];
  // A thread has many queries and only two keys here, so it would spend most of its time hashing the queries.
  u32 dropout_words[2][Variant::drops_weights ? COUNT : 2];

  INLINE bool has_large_lse() const {
    bool any_large = false;
    UNROLL for (int i = 0; i < Width; i += WARP) any_large |= lse_his[min(i + lane(), Width - 1)] != 0;
    return __any_sync(ALL_LANES, any_large);
  }
  INLINE float log2_lse_lo(int, int c) const { return log2_lse_los[place(c, lane_in_quad())]; }
  INLINE float delta(int, int c) const { return deltas[place(c, lane_in_quad())]; }
  INLINE bool kept(const Params& p, Pair pair, int c) const {
    const int i = Variant::drops_weights ? place(c, lane_in_quad()) : 0;
    return Variant::kept_in_row(p, pair, {dropout_words[0][i], dropout_words[1][i]});
  }

  // One warp starts the copies. Queries past the end get zeros.
  INLINE void start_loading(const Params& p, const Backward& b, const WorkItem& item, int first_query) {
    const RowTerms* rows = b.rows + item.row_index(p, first_query);
    NO_UNROLL for (int column = lane(); column < Width; column += WARP) {
      const int to = place(column / 8 * 2 + column % 2, column % 8 / 2);
      const bool exists = first_query + column < item.q_end;
      ptx::cp_async_zfill<4>(&log2_lse_los[to], &rows[column].log2_lse_lo, exists);
      ptx::cp_async_zfill<4>(&deltas[to], &rows[column].delta, exists);
      ptx::cp_async_zfill<4>(&lse_his[to], &rows[column].lse_hi, exists);
      if constexpr (Variant::drops_weights)
        UNROLL for (int i = 0; i < 2; ++i)
          ptx::cp_async_zfill<4>(&dropout_words[i][to], &b.dropout_rows[rows - b.rows + column].words[i], exists);
    }
  }

 private:
  static INLINE int place(u32 c, u32 lane_in_quad) { return c / 4 * 16 + lane_in_quad * 4 + c % 4; }
};
