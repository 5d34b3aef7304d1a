// The kernels before and after the call of cache/shared_prefix.py, which describes pieces and slots.
// Macros: ELEMENT, THREADS.
#include "common/element.cuh"
#include "common/tensors.cuh"
#include "ptx/pdl.cuh"

struct Slot {
  int sequence, piece;
  int first_page, end_page;  // of the piece, in the sequence's row of the table
};

struct Layout {
  const Slot* slots;             // by piece
  const int* slots_by_sequence;  // indices into those
  const int* sequence_starts;    // into these
  int count, heads, group, page_size, dim, v_dim;

  // The packed rows are (kv_heads, slots, group).
  INLINE i64 row(int slot, int head) const { return (i64(head / group) * count + slot) * group + head % group; }
};

struct Pages {
  int* table;
  i64* lengths;
  int max_pages;
};

// The arrays of the call on the pieces. All are contiguous.
struct PackedArrays {
  Element* q;
  const Sum *out, *row_max, *row_sum;
  Pages pages;
};

// A warp copies one query of one slot. Those of a piece's first slot also write its pages and its length.
extern "C" __global__ __launch_bounds__(THREADS) void make_pieces(
    const Layout layout, const PackedArrays packed, const Tensor<const Element> q, const Pages of_sequences) {
  ptx::griddepcontrol_launch_and_wait();
  const u32 warp = blockIdx.x * (THREADS / WARP) + warp_index();
  const u32 index = warp / layout.heads, head = warp % layout.heads;
  if (index >= layout.count) return;
  const Slot slot = layout.slots[index];
  for (int column = lane(); column < layout.dim; column += WARP)
    packed.q[layout.row(index, head) * layout.dim + column] = q.of(slot.sequence, head)(0, column);
  if (index > 0 && layout.slots[index - 1].piece == slot.piece) return;

  const Pages& of_pieces = packed.pages;
  const int* pages = of_sequences.table + i64(slot.sequence) * of_sequences.max_pages;
  for (int i = head * WARP + lane(); i < of_pieces.max_pages; i += layout.heads * WARP)
    of_pieces.table[i64(slot.piece) * of_pieces.max_pages + i] = pages[min(slot.first_page + i, slot.end_page - 1)];
  const i64 keys_left = of_sequences.lengths[slot.sequence] - i64(slot.first_page) * layout.page_size;
  const int room = (slot.end_page - slot.first_page) * layout.page_size;
  if (head == 0 && lane() == 0) of_pieces.lengths[slot.piece] = clamp(keys_left, 0, room);
}

// A block merges the slots of one head of one sequence.
extern "C" __global__ __launch_bounds__(THREADS) void merge_pieces(
    const Layout layout, const PackedArrays packed, const Tensor<Element> out, Sum* lse) {
  const int sequence = blockIdx.x / layout.heads, head = blockIdx.x % layout.heads;
  const int first = layout.sequence_starts[sequence], end = layout.sequence_starts[sequence + 1];
  auto row_of = [&](int i) { return layout.row(layout.slots_by_sequence[i], head); };
  ptx::griddepcontrol_wait();

  for (int column = threadIdx.x; column < layout.v_dim; column += THREADS) {
    Sum row_max = Arithmetic<Element>::lowest;
    double total = 0, row_sum = 0;
#pragma unroll 4
    for (int i = first; i < end; ++i) {
      const i64 row = row_of(i);
      const Sum its_max = packed.row_max[row], new_max = fmax(row_max, its_max);
      const double correction = exp(row_max - new_max), weight = packed.row_sum[row] * exp(its_max - new_max);
      total = total * correction + weight * packed.out[row * layout.v_dim + column];
      row_sum = row_sum * correction + weight, row_max = new_max;
    }
    out.of(sequence, head)(0, column) = Element(Sum(row_sum == 0 ? 0 : total / row_sum));
    if (lse && column == 0) lse[blockIdx.x] = row_max + log(Sum(row_sum));
  }
}
