// The second half of an append: a warp copies one token of one head to its page. Macros: ELEMENT, STORED, THREADS.
#include "cache/block_manager.cuh"
#include "common/cache_row.cuh"
#include "ptx/pdl.cuh"

using Stored = STORED;

// The source and the target of a copy, for the keys or for the values.
struct Transfer {
  Tensor<const Element> tokens;
  Tensor<Stored> pool;
  float* scales;
  i64 columns;
};

extern "C" __global__ __launch_bounds__(THREADS) void write_tokens(const BlockManager manager, const Batch batch,
                                                                   const PageTable table, const Transfer k,
                                                                   const Transfer v, const u32 blocks_per_head) {
  ptx::griddepcontrol_launch_and_wait();
  if (manager.status->refused) return;
  constexpr int WARPS = THREADS / WARP;
  const u32 head_index = blockIdx.x / blocks_per_head, entry = head_index / table.kv_heads;
  const int head = head_index % table.kv_heads, sequence = batch.target(entry), tokens = batch.tokens(entry);
  const int source_batch = batch.side.cu_seqlens ? 0 : entry, source_start = batch.side.start(entry, batch.rows);
  const int first_token = blockIdx.x % blocks_per_head * WARPS + warp_index();
  for (int token = first_token; token < tokens; token += blocks_per_head * WARPS) {
    const auto where = table.find(sequence, manager.lengths[sequence] - tokens + token);
    auto copy = [&](const Transfer& x) {
      write_cache_row(x.pool.of(where.page, head, where.row), x.scales + table.index(where, head),
                      x.tokens.of(source_batch, head, source_start + token), x.columns);
    };
    copy(k);
    if (v.columns) copy(v);  // a latent cache stores no values
  }
}
