// The kernels before and after the call of cache/shared_prefix.py, which describes pieces and slots.
// Macros: ELEMENT, THREADS.
#include "common/element.cuh"
#include "common/tensors.cuh"

struct Slot {
  int sequence, piece;
  int first_page, end_page;  // of the piece, in the sequence's row of the table
};

struct Layout {
  const Slot* slots;             // by piece
  const int* slots_by_sequence;  // indices into those
  const int* sequence_starts;    // into these
  int count, heads, group;

  // The packed rows are (kv_heads, slots, group).
  INLINE i64 row(int slot, int head) const { return (i64(head / group) * count + slot) * group + head % group; }
};

struct Pages {
  int* table;
  i64* lengths;
  int max_pages;
};

// A block copies one slot's queries. The first slot of a piece also writes its pages and its length.
extern "C" __global__ __launch_bounds__(THREADS) void make_pieces(
    const Layout layout, const Tensor<const Element> q, Element* packed_q, const Pages of_sequences,
    const Pages of_pieces, const int page_size, const int dim) {
  const Slot slot = layout.slots[blockIdx.x];
#pragma unroll 4
  for (u32 i = threadIdx.x; i < layout.heads * dim; i += THREADS)
    packed_q[layout.row(blockIdx.x, i / dim) * dim + i % dim] = q.of(slot.sequence, i / dim)(0, i % dim);
  if (blockIdx.x > 0 && layout.slots[blockIdx.x - 1].piece == slot.piece) return;

  const int* pages = of_sequences.table + i64(slot.sequence) * of_sequences.max_pages;
  for (int i = threadIdx.x; i < of_pieces.max_pages; i += THREADS)
    of_pieces.table[i64(slot.piece) * of_pieces.max_pages + i] = pages[min(slot.first_page + i, slot.end_page - 1)];
  const i64 keys_left = of_sequences.lengths[slot.sequence] - i64(slot.first_page) * page_size;
  const int room = (slot.end_page - slot.first_page) * page_size;
  if (threadIdx.x == 0) of_pieces.lengths[slot.piece] = clamp(keys_left, 0, room);
}

// The results of the packed rows. All three are contiguous.
struct Partials {
  const Sum *out, *row_max, *row_sum;
};

// A block merges the slots of one head of one sequence.
extern "C" __global__ __launch_bounds__(THREADS) void merge_pieces(
    const Layout layout, const Partials partials, const Tensor<Element> out, Sum* lse, const int v_dim) {
  const int sequence = blockIdx.x / layout.heads, head = blockIdx.x % layout.heads;
  const int first = layout.sequence_starts[sequence], end = layout.sequence_starts[sequence + 1];
  auto row_of = [&](int i) { return layout.row(layout.slots_by_sequence[i], head); };
  Sum row_max = Arithmetic<Element>::lowest;
#pragma unroll 4
  for (int i = first; i < end; ++i) row_max = fmax(row_max, partials.row_max[row_of(i)]);

  for (int column = threadIdx.x; column < v_dim; column += THREADS) {
    double total = 0, row_sum = 0;
#pragma unroll 4
    for (int i = first; i < end; ++i) {
      const i64 row = row_of(i);
      const double weight = partials.row_sum[row] * exp(partials.row_max[row] - row_max);
      row_sum += weight, total += weight * partials.out[row * v_dim + column];
    }
    out.of(sequence, head)(0, column) = Element(Sum(row_sum == 0 ? 0 : total / row_sum));
    if (lse && column == 0) lse[blockIdx.x] = row_max + log(Sum(row_sum));
  }
}
