// Dequantizes the 8-bit keys and values that a call will read, into scratch pages for a forward kernel. Macro: THREADS.
//
// A forward kernel reads each key once for every tile of queries, and its threads have no time to convert them each
// time. A block fills one page of one head. The scratch pages lie in order, so that each sequence has its own.
#include "common/head.cuh"

constexpr int SCRATCH_PAGE_SIZE = 128;
constexpr int VECTOR = 8;  // the columns that a thread converts at a time

struct ScratchPages {
  Element *k, *v;  // (pages, kv_heads, SCRATCH_PAGE_SIZE, columns), with the columns rounded up to whole vectors
  int* table;      // (sequences, max_pages)
  int max_pages;
};

struct alignas(16) Vector {
  Element values[VECTOR];
};

// The cache pads its rows to 16 bytes, so they can always be read as whole vectors.
INLINE void dequantize_rows(Element* page, const PagedMatrix<const Stored>& source, int first_key, int keys,
                            int columns) {
  constexpr int ACROSS = 16;
  const int pitch = ceil_div(columns, VECTOR) * VECTOR, my_row = threadIdx.x / ACROSS;
  for (int column = threadIdx.x % ACROSS * VECTOR; column < columns; column += ACROSS * VECTOR) {
    constexpr int DOWN = THREADS / ACROSS, ROWS = SCRATCH_PAGE_SIZE / DOWN;
    u64 codes[ROWS];
    float scales[ROWS];
    UNROLL for (int i = 0; i < ROWS; ++i) {  // all the loads come first, so that they overlap
      const auto where = source.table.find(source.sequence, first_key + min(i * DOWN + my_row, keys - 1));
      codes[i] = __ldg(reinterpret_cast<const u64*>(source.row(where) + column));
      scales[i] = __ldg(source.scale(where));
    }
    UNROLL for (int i = 0; i < ROWS; ++i) {
      Vector vector;
      UNROLL for (int j = 0; j < VECTOR; ++j) vector.values[j] = Element(Stored(codes[i] >> 8 * j) * scales[i]);
      *reinterpret_cast<Vector*>(page + (i * DOWN + my_row) * pitch + column) = vector;
    }
  }
}

// Left to itself, the compiler would save registers by putting off some of the loads.
extern "C" __global__ __launch_bounds__(THREADS, 1) void dequantize(const Params p, const ScratchPages scratch) {
  const u32 kv_heads = p.heads / p.group, page = blockIdx.x / kv_heads, sequence = page / scratch.max_pages;
  const u32 query_head = blockIdx.x % kv_heads * p.group;
  const Head head = p.queries.cu_seqlens ? Head(p, query_head, sequence) : Head(p, sequence * p.heads + query_head);
  if (threadIdx.x == 0 && query_head == 0) scratch.table[page] = page;
  const int first_key = page % scratch.max_pages * SCRATCH_PAGE_SIZE, keys = head.kv_length(p) - first_key;
  if (keys <= 0 || head.q_length(p) == 0) return;  // which includes the sequences that are left to decoding

  auto page_in = [](Element* pool, int columns) {
    return pool + i64(blockIdx.x) * SCRATCH_PAGE_SIZE * ceil_div(columns, VECTOR) * VECTOR;
  };
  dequantize_rows(page_in(scratch.k, p.dim), head.k(p), first_key, keys, p.dim);
  dequantize_rows(page_in(scratch.v, p.v_dim), head.v(p), first_key, keys, p.v_dim);
}
