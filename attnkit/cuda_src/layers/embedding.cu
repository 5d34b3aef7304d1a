// A model's first layer: a block copies one token's row of the embedding, and that of its position if the model has
// such a table. The first norm adds them. CuPy's `take` would do, but it has no programmatic dependent launch (PDL), so
// each step of generation would stall on it. Macros: WIDTH, PACK (which divides it), THREADS.
#include "layers/pack.cuh"
#include "ptx/pdl.cuh"

using Stored = Pack<Element, PACK>;
constexpr int PACKS = WIDTH / PACK;

struct Lookup {
  const Element* table;
  i64 row_stride;
  const i64* indices;  // one for each block; without them, they count from 0 up to `length` again and again
  i64 length;
  Element* out;  // (blocks, WIDTH)

  INLINE const Stored* source() const {
    return reinterpret_cast<const Stored*>(table + (indices ? indices[blockIdx.x] : blockIdx.x % length) * row_stride);
  }
  INLINE Stored* target() const { return reinterpret_cast<Stored*>(out + i64(blockIdx.x) * WIDTH); }
};

// `positions.table` is null if the model has no position embedding, as with RoPE.
extern "C" __global__ __launch_bounds__(THREADS) void embed(const Lookup tokens, const Lookup positions) {
  ptx::griddepcontrol_launch_and_wait();
  const Stored *of_token = tokens.source(), *of_position = positions.table ? positions.source() : of_token;
  for (int pack = threadIdx.x; pack < PACKS; pack += THREADS) {
    const Stored token = of_token[pack], position = of_position[pack];  // both loads are in flight at once
    tokens.target()[pack] = token;
    if (positions.table) positions.target()[pack] = position;
  }
}
