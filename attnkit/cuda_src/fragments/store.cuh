// The tensor-core kernels' epilogue: normalises a warp's output fragment and stores it, with the row statistics.
// Macro: WIDE_STORES, true if the result's rows are contiguous, and divide into aligned vectors of 16 bytes.
#pragma once
#include "common/epilogue.cuh"
#include "common/fragment_softmax.cuh"

// A 4 x 4 transpose among a quad's lanes: lane l ends up with words[l] of each of the four.
INLINE void transpose_in_quad(u32 (&words)[QUAD]) {
  UNROLL for (int bit = 1; bit < QUAD; bit *= 2) {
    const bool upper = threadIdx.x & bit;
    UNROLL for (int i = 0; i < QUAD; ++i) {
      if (i & bit) continue;
      const u32 received = __shfl_xor_sync(ALL_LANES, upper ? words[i] : words[i + bit], bit);
      words[i] = upper ? received : words[i];
      words[i + bit] = upper ? words[i + bit] : received;
    }
  }
}

// A quad stores the first `columns` elements of a row. `value(c)` gives a thread's element in its `c`th column.
template <int Width, bool WideStores = WIDE_STORES, template <class> class Result, class T, class Value>
INLINE void store_row(Result<T> result, int row, int columns, Value value) {
  if constexpr (!WideStores) {
    T* next = &result(row, fragment_column(0));
    UNROLL for (int c = 0; c < Width / QUAD; ++c) {
      const T rounded(value(c));
      if (c / 2 * 8 + c % 2 < columns - fragment_column(0)) *next = rounded;
      next += (c % 2 ? 7 : 1) * result.column_stride;
    }
  } else if constexpr (sizeof(T) == 4) {
    float2* pairs = reinterpret_cast<float2*>(&result(row, 0)) + lane_in_quad();
    UNROLL for (int c = 0; c < Width / QUAD; c += 2)
      if (fragment_column(c) < columns) pairs[c / 2 * QUAD] = make_float2(value(c), value(c + 1));
  } else {
    // A lane holds 4 bytes of every 16. After a transpose it holds all 16, which takes a quarter as many stores.
    T* start = &result(row, 0);
    UNROLL for (int first = 0; first < Width; first += 8 * QUAD) {
      u32 words[QUAD];
      UNROLL for (int i = 0; i < QUAD; ++i) {
        const int c = first / QUAD + 2 * i;
        words[i] = T::pair(value(c), value(c + 1));
      }
      transpose_in_quad(words);
      if (const int column = first + 8 * lane_in_quad(); column < columns)
        *reinterpret_cast<uint4*>(start + column) = make_uint4(words[0], words[1], words[2], words[3]);
    }
  }
}

// `statistics(r)` gives a row's maximum score and its sum of weights.
template <int Width, class Statistics>
INLINE void store_result(Fragment<Width>& out, const Params& p, const WorkItem& item, int first_query,
                         Statistics statistics) {
  UNROLL for (int r = 0; r < 2; ++r) {
    const int query = first_query + fragment_row(r);
    const auto [row_max, row_sum] = statistics(r);
    const RowEpilogue epilogue(p, item, query, fmaxf(row_max, LOWEST), row_sum);
    const float factor = epilogue.row_sum == 0 ? 0 : epilogue.weight_scale * ptx::rcp_approx(epilogue.row_sum);
    store_row<Width>(item.out(p), query, epilogue.is_written ? p.v_dim : 0,
                     [&](int c) { return epilogue.zero_if_padding(out(r, c) * factor); });
    if (lane_in_quad() == 0) epilogue.store_statistics(p, item, query);
  }
  __syncwarp();  // without it the compiler treats all that follows as divergent, and the main loop slows down
}

template <int Width>
INLINE void store_result(Fragment<Width>& out, const OnlineSoftmax& softmax, float scale, const Params& p,
                         const WorkItem& item, int first_query) {
  store_result(out, p, item, first_query, [&](int r) {
    return float2{softmax.row_max[r] * scale, sum_across<QUAD>(softmax.lane_sum[r])};
  });
}
