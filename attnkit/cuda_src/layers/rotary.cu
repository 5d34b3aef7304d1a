// What lies between the projection and attention, in one launch: an RMSNorm of each head of q and k, rotary position
// embedding (RoPE), and storing k and v in a KV cache. Each is optional. A warp takes one head of one token, in place.
// Macros: DIM, HAS_NORM, ROTATES, STORED, THREADS.
#include "common/cache_row.cuh"
#include "ptx/pdl.cuh"

struct Heads {
  Element* data;  // a row for each token, with the heads of q, of k and of v in turn
  i64 rows, row_stride;
  int heads, kv_heads;
  int first, count;  // the heads that need any work
};

struct Rotation {
  const i64* positions;  // one for each row; without them, they count from 0 up to `length` again and again
  i64 length;
  const double* turns;  // (DIM / 2): each pair of channels' frequency, in turns for each position
  const Sum* norms;     // (2, DIM): the RMSNorm's weights for q and for k
  double scale, eps;
};

struct Target {
  const i64* slots;  // one for each row, as from cache/find_slots.cu; without them nothing is stored
  void *k, *v;       // each (pages, kv_heads, page_size, columns)
  float *k_scales, *v_scales;
  int page_size, columns;
};

// Channel i is paired with channel i + DIM / 2, and each pair is turned by its own angle.
INLINE void rotate(Element* head, const Rotation& rotation, i64 row, bool is_key) {
  const Sum* norm = rotation.norms + is_key * DIM;
  const i64 position = rotation.positions ? rotation.positions[row] : row % rotation.length;
  Sum factor = rotation.scale;
  if constexpr (HAS_NORM) {
    Sum squares = 0;
    for (int i = lane(); i < DIM; i += WARP) squares += Sum(head[i]) * Sum(head[i]);
    factor *= rsqrt(sum_across<WARP>(squares) / DIM + Sum(rotation.eps));
    __syncwarp();
  }
  for (int i = lane(), j = i + DIM / 2; j < DIM; i += WARP, j += WARP) {
    // Whole turns are dropped in float64, so the angle stays accurate at any position.
    const double turns = position * rotation.turns[i];
    Sum sine, cosine;
    sincospi(Sum(2 * (turns - rint(turns))), &sine, &cosine);
    const Sum x = Sum(head[i]) * factor * (HAS_NORM ? norm[i] : 1);
    const Sum y = Sum(head[j]) * factor * (HAS_NORM ? norm[j] : 1);
    head[i] = Element(fma(x, cosine, -y * sine)), head[j] = Element(fma(y, cosine, x * sine));
  }
  __syncwarp();
}

extern "C" __global__ __launch_bounds__(THREADS) void rotate_and_store(const Heads qkv, const Rotation rotation,
                                                                       const Target target) {
  ptx::griddepcontrol_launch_and_wait();
  const i64 index = i64(blockIdx.x) * (THREADS / WARP) + warp_index(), row = index / qkv.count;
  if (row >= qkv.rows) return;
  const int head = qkv.first + index % qkv.count, after_q = head - qkv.heads;
  const bool is_value = after_q >= qkv.kv_heads;
  const i64 slot = target.slots && after_q >= 0 ? target.slots[row] : -1;
  Element* data = qkv.data + row * qkv.row_stride + head * DIM;
  if (ROTATES && !is_value) rotate(data, rotation, row, after_q >= 0);
  if (slot < 0) return;

  const int kv_head = after_q - is_value * qkv.kv_heads;
  const i64 pool_row = (slot / target.page_size * qkv.kv_heads + kv_head) * target.page_size + slot % target.page_size;
  STORED* pool = static_cast<STORED*>(is_value ? target.v : target.k);
  float* scales = is_value ? target.v_scales : target.k_scales;
  write_cache_row(Matrix<STORED>{pool + pool_row * target.columns, 0, 1}, scales + pool_row, {data, 0, 1}, DIM);
}
