// Joins the partial results of each row, and writes it. Macros: V_DIM (padded), MOST_WARPS.
//
// A block does a row at a time. Its warps take turns at the splits, because the time all goes on waiting for loads.
// The sums are doubles, so that hundreds of splits add no error.
#include "common/reduce.cuh"
#include "common/row_end.cuh"
#include "common/shared_memory.cuh"
#include "decode/plan.cuh"

constexpr int COLUMNS = V_DIM / WARP;  // per lane

struct Shared {
  double sums[V_DIM + 1];  // the last is `row_sum`
};
NEEDS_SHARED_MEMORY(Shared)

INLINE void merge_row(const Params& p, const Plan& plan, const Share& share, const Sequence& sequence,
                      const WorkItem& item, int query) {
  auto& sums = shared_memory<Shared>().sums;
  const int warps = blockDim.x / WARP, splits = query < item.q_end ? share.splits : 0;
  const int row = query * p.group + item.head % p.group;
  const int first_item = share.first_item + item.kv_head * sequence.tiles_per_head(p) + row / TILE_ROWS;
  auto partial = [&](int split) { return plan.partial(p, first_item + split * sequence.tiles(p), row % TILE_ROWS); };

  Sum row_max = LOWEST;
  _Pragma("unroll 4") for (int split = lane(); split < splits; split += WARP)
    row_max = fmax(row_max, partial(split)[p.v_dim]);
  row_max = max_across<WARP>(row_max);

  double out[COLUMNS] = {}, row_sum = 0;
  _Pragma("unroll 4") for (int split = warp_index(); split < splits; split += warps) {
    const Sum* from = partial(split);
    const double factor = exp(from[p.v_dim] - row_max);
    row_sum += factor * from[p.v_dim + 1];
    UNROLL for (int c = 0; c < COLUMNS; ++c)
      if (c * WARP + lane() < p.v_dim) out[c] += factor * from[c * WARP + lane()];
  }
  for (int warp = 0; warp < warps; ++warp) {  // in a fixed order
    __syncthreads();
    if (warp != warp_index()) continue;
    UNROLL for (int c = 0; c < COLUMNS; ++c) sums[c * WARP + lane()] = out[c] + (warp ? sums[c * WARP + lane()] : 0);
    if (lane() == 0) sums[V_DIM] = row_sum + (warp ? sums[V_DIM] : 0);
  }
  __syncthreads();

  const RowEnd end(p, item, query, row_max, sums[V_DIM]);
  const Sum factor = end.share * normaliser(end.row_sum);
  for (int column = threadIdx.x; column < p.v_dim; column += blockDim.x)
    item.out(p)(query, column) = Output(Sum(sums[column] * factor));
  if (threadIdx.x == 0) end.store_statistics(p, item, query);
}

// Each head of each sequence has `blocks_per_head` blocks, which also write its padding.
extern "C" __global__ __launch_bounds__(MOST_WARPS* WARP) void merge_splits(const Params p, const Plan plan,
                                                                            const u32 blocks_per_head) {
  const u32 head_index = blockIdx.x / blocks_per_head, number = head_index / p.heads;
  const Sequence sequence(p, number);
  if (!sequence.is_decoded(p)) return;
  WorkItem item(p, sequence, 0, sequence.q_length(p));
  item.move_by(head_index % p.heads);
  item.kv_head = item.head / p.group;
  const Share share = plan.share_of(p, number);
  for (int query = blockIdx.x % blocks_per_head; query < item.q_room(p); query += blocks_per_head)
    merge_row(p, plan, share, sequence, item, query);
}
