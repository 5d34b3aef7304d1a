// Merges each row's splits, and writes the rows that have none, such as padding. Macros: V_DIM (padded), MAX_WARPS.
//
// A block does one row at a time. It is bound by the latency of its loads, so its warps share out the splits, and each
// loads several at once. The sums are doubles, so that hundreds of splits add no error.
#include "common/reduce.cuh"
#include "common/shared_memory.cuh"
#include "decode/plan.cuh"

constexpr int COLUMNS = V_DIM / WARP;  // per lane
constexpr int SPLITS_AT_ONCE = COLUMNS * sizeof(Sum) <= 32 ? 4 : 1;

struct Shared {
  Sum out[MAX_WARPS][V_DIM], row_max[MAX_WARPS], row_sum[MAX_WARPS];
};
NEEDS_SHARED_MEMORY(Shared)

INLINE void merge_row(const Params& p, const Plan& plan, const SplitKv& split_kv, const Sequence& sequence,
                      const WorkItem& item, int query) {
  const int warps = blockDim.x / WARP, warp = warp_index(), splits = query < item.q_end ? split_kv.splits : 0;
  const int packed = sequence.packed_heads(p), tiles = sequence.tiles(p);
  const int first_query = HAS_INDICES ? query - query % sequence.MAX_PACKED_QUERIES : 0;
  const int row = (query - first_query) * packed + item.head % packed;
  const int first_item = split_kv.first_item + item.head / packed * sequence.tiles_per_head(p) +
                         sequence.tiles_before(p, first_query) + row / TILE_ROWS;
  ptx::griddepcontrol_wait();

  Sum row_max = LOWEST;
  double out[COLUMNS] = {}, row_sum = 0;
  for (int first = warp; first < splits; first += SPLITS_AT_ONCE * warps) {
    Sum split_out[SPLITS_AT_ONCE][COLUMNS], split_max[SPLITS_AT_ONCE], split_sum[SPLITS_AT_ONCE], new_max = row_max;
    UNROLL for (int i = 0; i < SPLITS_AT_ONCE; ++i) {
      const bool exists = first + i * warps < splits;
      const Sum* from = plan.partial(p, first_item + (exists ? first + i * warps : first) * tiles, row % TILE_ROWS);
      UNROLL for (int c = 0; c < COLUMNS; ++c) split_out[i][c] = exists ? from[min(c * WARP + lane(), p.v_dim)] : 0;
      split_sum[i] = exists ? from[p.v_dim + 1] : 0;
      new_max = fmax(new_max, split_max[i] = from[p.v_dim]);
    }
    const double correction = exp(row_max - new_max);
    row_max = new_max, row_sum *= correction;
    UNROLL for (int c = 0; c < COLUMNS; ++c) out[c] *= correction;
    UNROLL for (int i = 0; i < SPLITS_AT_ONCE; ++i) {
      const double factor = exp(split_max[i] - row_max);
      row_sum += factor * split_sum[i];
      UNROLL for (int c = 0; c < COLUMNS; ++c) out[c] += factor * split_out[i][c];
    }
  }

  Shared& shared = shared_memory<Shared>();
  __syncthreads();  // every warp has read the previous row's totals
  if (lane() == 0) shared.row_max[warp] = row_max;
  __syncthreads();
  const Sum largest = max_across<WARP>(lane() < warps ? shared.row_max[lane()] : LOWEST);
  const Sum factor = exp(row_max - largest);
  UNROLL for (int c = 0; c < COLUMNS; ++c) shared.out[warp][c * WARP + lane()] = out[c] * factor;
  if (lane() == 0) shared.row_sum[warp] = row_sum * factor;
  __syncthreads();
  auto total = [&](int column) {
    double sum = 0;
    for (int each = 0; each < warps; ++each) sum += shared.out[each][column];
    return sum;
  };
  write_row(p, item, query, largest, sum_across<WARP>(lane() < warps ? shared.row_sum[lane()] : 0), total, blockDim.x);
}

// Each group of `heads_per_block` heads of each sequence has `blocks_per_head` blocks.
extern "C" __global__ __launch_bounds__(MAX_WARPS* WARP) void merge_splits(
    const Params p, const Plan plan, const u32 blocks_per_head, const u32 heads_per_block) {
  // The plan and the lengths were final before this kernel could start. The fence drops any older copy of them in L1.
  __threadfence();
  // Let only a planning kernel start early. A decoding kernel's blocks would crowd onto the first free multiprocessors.
  if (IS_PLANNED) ptx::griddepcontrol_launch_dependents();
  const u32 head_index = blockIdx.x / blocks_per_head * heads_per_block, index = head_index / p.heads;
  const Sequence sequence(p, index);
  WorkItem item(p, sequence, 0, sequence.q_length(p));
  item.move_by(head_index % p.heads);
  const SplitKv split_kv = plan.split_kv_of(p, index);
  const int first = split_kv.splits == 1 ? item.q_end : 0, end = sequence.is_decoded(p) ? item.q_padded_length(p) : 0;
  NO_UNROLL for (int i = 0; i < heads_per_block && first < end; ++i, item.move_by(1))
    for (int query = first + blockIdx.x % blocks_per_head; query < end; query += blocks_per_head)
      merge_row(p, plan, split_kv, sequence, item, query);
  // Even with nothing to merge, this kernel must not end before the previous one, since the next waits only for this.
  if (blockIdx.x == 0) ptx::griddepcontrol_wait();
}
