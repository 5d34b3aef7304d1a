"""What a stage is given: a frozen description of the work, and the arrays to read and write."""

from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from attnkit.core.options import Options
from attnkit.device.arrays import Array, to_numpy
from attnkit.device.formats import FORMATS
from attnkit.device.structs import constant
from attnkit.variants.derivative import Derivative
from attnkit.variants.variant import Variant

MAX_DIM, MAX_V_DIM = 576, 512
# Together these two keep every position, and a tile's overhang, within 32 bits.
MAX_LENGTH = 2**29
MAX_OFFSET = constant("common/tensors.cuh", "MAX_OFFSET")
MAX_DECODED_QUERIES = constant("common/work.cuh", "MAX_DECODED_QUERIES")  # a sequence with no more is decoded
MAX_SPLIT_QUERIES = 128  # up to these, a GPU may decode a whole call for the sake of splitting its keys
MANY_DECODED_ROWS = 64  # for each key head. With more, arithmetic limits decoding on `mma.sync`.
SMALL_HEAD, MANY_HEADS = 64, 512  # the first is for both lengths and both dims
SHORT_QUERIES, LONG_LENGTH, MANY_ROWS = 384, 4096, 2**18
# The rounding of an `lse` past this size would show in the weights, so the backward pass uses `row_max` and `row_sum`.
LARGE_LSE = constant("common/params.cuh", "LARGE_LSE")
# How a kernel adds to `ParamGrads`: as floats in one run, or exactly in two.
ADD, FIND_LARGEST, ADD_LIMBS = range(3)
LIMB_BITS = constant("backward/arguments.cuh", "LIMB_BITS")  # of each term, which leaves an int64 room for 2^36 of them
INT8 = np.dtype(np.int8)
_sizes = attrgetter("batch", "heads", "q_len", "kv_len", "sequences")
_structure = attrgetter(
    *("gpu_id", "dtype", "out_dtype", "heads", "kv_heads", "dim", "v_dim", "causal", "packed", "ragged", "page_size"),
    *("has_per_sequence_arrays", "quantized", "deterministic", "wants_statistics", "variant", "derivative"),
    *("index_block", "index_heads", "rounds_param_sums"),
)


class Operands(Struct, frozen=True, eq=False):
    """The arrays of a call. The first four are views shaped (batch, heads, length, dim), with any strides.

    In a paged problem, `k` and `v` are (pages, kv_heads, page_size, dim).
    """

    q: Array
    k: Array
    v: Array
    out: Array = None
    # Optional statistics of each row: contiguous, (batch, heads, q_len), of the problem's `acc_dtype`.
    # `lse` is `row_max + log(row_sum)`, whose rounding loses the second beside a huge first.
    lse: Array | None = None
    row_max: Array | None = None  # finite; it may lie a little under the row's largest score
    row_sum: Array | None = None
    # Optional integers per sequence, on the host or with the inputs. The first two add to the problem's offsets.
    q_offsets: Array | None = None
    kv_offsets: Array | None = None
    q_lengths: Array | None = None
    kv_lengths: Array | None = None
    cu_seqlens_q: Array | None = None  # where each packed sequence starts, and the last one ends
    cu_seqlens_k: Array | None = None
    page_table: Array | None = None
    indices: Array | None = None  # (sequences or 1, index_heads, lists, index_count), on the host or with the inputs
    bad_indices: Array | None = None  # int32, one per sequence, which a GPU sets where it finds one out of range
    # If `k` and `v` are int8, the float32 that each of their rows is multiplied by: contiguous, and shaped like those.
    k_scales: Array | None = None
    v_scales: Array | None = None
    # What the problem's variant reads. The first three are as in `Options`.
    sinks: Array | None = None
    mask: Array | None = None
    bias: Array | None = None
    arguments: tuple[Any, ...] = ()
    dropout_rescale: float = 1.0  # makes up for dropout
    options: Options | None = None  # what the variant was traced from, for a stage that is a user's function


PER_SEQUENCE = ("q_offsets", "kv_offsets", "q_lengths", "kv_lengths", "cu_seqlens_q", "cu_seqlens_k", "page_table")
per_sequence = attrgetter(*PER_SEQUENCE)  # those arrays of an `Operands`


class ParamGrads(NamedTuple):
    """Where the gradients of a derivative's sources are summed, end to end. See autodiff/param_grads.py."""

    sums: Array  # of the problem's `acc_dtype`, unless it `rounds_param_sums`
    limbs: Array | None  # (len(sums), 2) int64, for sums that do not depend on their order
    starts: tuple[int, ...]  # for each source, where its array starts
    bias_strides: tuple[int, ...]  # in elements, and 0 along the axes that are summed over

    @property
    def phases(self) -> tuple[int, ...]:
        return (ADD,) if self.limbs is None else (FIND_LARGEST, ADD_LIMBS)


class BackwardOperands(NamedTuple):
    """The further arrays of a backward pass, shaped as in `Operands`. It writes all but the first two."""

    d_out: Array
    d_lse: Array | None  # of the problem's `acc_dtype`. It and `lse` may have any strides here.
    d_q: Array  # these three are new, so their rows are contiguous and aligned
    d_k: Array
    d_v: Array
    d_sinks: Array | None = None  # each row's share, laid out like `lse`
    param_grads: ParamGrads | None = None  # 0 at first


class Tangents(NamedTuple):
    """The further arrays of a Jacobian-vector product, shaped as in `Operands`. It writes the last two."""

    q: Array
    k: Array
    v: Array
    out: Array
    lse: Array | None


class StatsOperands(NamedTuple):
    """What a kernel for `attention_stats` writes beside `lse`. All are contiguous, in `acc_dtype`."""

    row_max: Array  # like `lse`
    entropy: Array
    key_mass: Array  # (kv_batch, heads, kv_len)


class Sequences(NamedTuple):
    """Where each sequence lies. Each field is a host array with an integer per sequence."""

    q_start: np.ndarray  # its first row in the array, which is 0 unless that is packed
    q_padded_length: np.ndarray  # its rows of the result, padding included
    q_length: np.ndarray
    q_pos: np.ndarray  # the position of its first row
    kv_start: np.ndarray
    kv_padded_length: np.ndarray
    kv_length: np.ndarray
    kv_pos: np.ndarray


class Problem(Struct, frozen=True):
    """The sizes and flags of a call. It holds no array. A `Struct` is used since every call builds one."""

    gpu_id: int | None  # None on the CPU
    dtype: np.dtype
    out_dtype: np.dtype  # `dtype`, or `acc_dtype` for a partial result that will be merged
    heads: int
    kv_heads: int
    dim: int
    v_dim: int
    scale: float
    causal: bool
    batch: int = 0  # of the arrays, so 1 if they are packed
    sequences: int = 0
    q_len: int = 0
    kv_len: int = 0  # with pages, what a row of the table can reach
    # Where this problem starts within a larger one. A variant's hooks see indices counted from there.
    q_offset: int = 0
    kv_offset: int = 0
    batch_origin: int = 0
    head_origin: int = 0
    packed: bool = False
    ragged: bool = False  # packed, or with lengths
    has_per_sequence_arrays: bool = False  # it is ragged, or has an offset for each sequence
    aligns_ends: bool = False  # each sequence's kv_length - q_length is still to be added to `q_offset`
    may_be_right_padded: bool = False  # so that the default positions of the queries may not be what was meant
    few_queries: int | None = None  # if the host knows that every sequence is to be decoded: the longest
    skips_decoded: bool = False  # those that are short enough have been done already
    unchecked: bool = False  # some lengths, offsets, cu_seqlens, pages or indices lie on the GPU, unseen by the host
    deterministic: bool = False
    # `row_max` and `row_sum` are wanted, for a backward pass, which must meet the very scores of its own kernel.
    wants_statistics: bool = False
    pages: int = 0
    page_size: int = 0  # 0 unless the keys and values lie in pages
    quantized: bool = False  # they are int8, and stand for their products with the scales, rounded to `dtype`
    index_block: tuple[int, int] | None = None  # the queries that share a list of `indices`, and the keys of an entry
    index_heads: int = 0  # 1, `kv_heads` or `heads`
    index_count: int = 0  # the entries of a list, which are at least one
    variant: Variant | None = None
    derivative: Derivative | None = None  # of the variant's score, in a backward pass
    rounds_param_sums: bool = False  # `ParamGrads.sums` are of `dtype`

    def signature(self) -> tuple[Any, ...]:
        """All that may choose a kernel or its build. Lengths count only by their class, so a plan serves many."""
        q_len, kv_len = self.q_len, self.kv_len
        return (
            _structure(self),
            self.has_ordinary_scale,
            self.few_queries and self.few_queries * self.heads > MANY_DECODED_ROWS * self.kv_heads,
            q_len >= LONG_LENGTH and self.has_many_long_heads,
            q_len <= SMALL_HEAD >= kv_len and self.has_many_small_heads,
            (q_len + 63) // 64 if q_len <= SHORT_QUERIES else -1,  # short queries can do with smaller tiles
            ((q_len if q_len < kv_len else kv_len) // LONG_LENGTH).bit_length() if kv_len else -1,
        )

    @property
    def has_many_small_heads(self) -> bool:
        """As with an image's windows. With `deterministic` the batch may not choose the kernel, so it never has."""
        if self.batch * self.heads < MANY_HEADS or self.deterministic or self.index_block or self.page_size:
            return False
        return max(self.q_len, self.kv_len, self.dim, self.v_dim) <= SMALL_HEAD

    @property
    def has_many_long_heads(self) -> bool:
        """Then a GPU has so many waves of work items that larger ones cost little at the end."""
        return min(self.q_len, self.kv_len) >= LONG_LENGTH and self.rows >= MANY_ROWS and not self.deterministic

    @property
    def is_empty(self) -> bool:
        return 0 in _sizes(self)

    @property
    def is_plain(self) -> bool:
        return self.variant is None and not self.ragged and not self.index_block

    @property
    def has_plain_main_loop(self) -> bool:
        """Sinks enter only the epilogue, so a kernel has as many registers for its tiles as without them."""
        return not (self.ragged or self.index_block or (self.variant and any(self.variant.hooks)))

    @property
    def has_dropout(self) -> bool:
        return bool(self.variant and self.variant.hooks.kept)

    @property
    def heads_per_list(self) -> int:
        """The query heads that share both a list of `indices` and a key head."""
        return 1 if self.index_heads == self.heads else self.group

    @property
    def device(self) -> str:
        return "cpu" if self.gpu_id is None else "gpu"

    @property
    def acc_dtype(self) -> np.dtype:
        return FORMATS[self.dtype].acc_dtype

    @property
    def stored_dtype(self) -> np.dtype:
        return INT8 if self.quantized else self.dtype

    @property
    def group(self) -> int:
        """Query heads per key head."""
        return self.heads // (self.kv_heads or 1)

    @property
    def kv_batch(self) -> int:
        """Sequences in pages have keys of their own, even if their queries are packed."""
        return self.sequences if self.page_size else self.batch

    @property
    def mass_bits(self) -> int:
        """The fraction bits of the integers in which `key_mass` is summed, so that the order does not matter.

        A key can get a weight of 1 from each query, and that must fit in 62 bits. float64 has a second such limb.
        """
        return 42 if self.q_len < 2**20 and not self.deterministic else 62 - (MAX_LENGTH - 1).bit_length()

    @property
    def rows(self) -> int:
        return self.batch * self.heads * self.q_len

    @property
    def scale_factors(self) -> tuple[float, float]:
        """`scale` as (factor on q, factor on q.k): shrink early and grow late, so that nothing overflows."""
        return (self.scale, 1.0) if abs(self.scale) <= 1 else (1.0, self.scale)

    @property
    def has_ordinary_scale(self) -> bool:
        """Whether `scale` keeps the scores' order and is safe to multiply by, so that it can be folded into exp."""
        return 2.0**-60 < self.scale < 2.0**60

    def without_options(self) -> "Problem":
        """The same rows, for a kernel that looks at no pair. One build of it then serves all options."""
        return replace(self, causal=False, variant=None, derivative=None, rounds_param_sums=False, index_block=None)

    def for_statistics(self) -> "Problem":
        """The same scores with next to no values, to find `row_max` and `row_sum` again."""
        return replace(self, v_dim=min(self.dim, 8), derivative=None, wants_statistics=True)

    def locate(self, operands: Operands) -> Sequences:
        """Reads back what lies on a GPU, and raises ValueError if that is out of range."""

        def side(rows: int, offset: int, offsets: Array, lengths: Array, cu_seqlens: Array) -> list[np.ndarray]:
            start, padded, length, position = np.array([[0], [rows], [rows], [offset]], np.int64).repeat(
                self.sequences, 1
            )
            if cu_seqlens is not None:
                cu_seqlens = _on_host("cu_seqlens", cu_seqlens, 0, rows)
                if self.unchecked and (cu_seqlens[0] or (cu_seqlens[1:] < cu_seqlens[:-1]).any()):
                    raise ValueError(f"cu_seqlens must start at 0 and never fall; got {cu_seqlens}")
                start[1:] = cu_seqlens[1:-1]
                length = cu_seqlens[1:] - start
                padded = np.append(length[:-1], rows - start[-1:])  # the last is padded to the array's end
            if lengths is not None:
                length = _on_host("lengths", lengths, 0, length)
            if offsets is not None:
                position += _on_host("offsets", offsets, -MAX_OFFSET, MAX_OFFSET)
            return [start, padded, length, position]

        found = Sequences(
            *side(self.q_len, self.q_offset, operands.q_offsets, operands.q_lengths, operands.cu_seqlens_q),
            *side(self.kv_len, self.kv_offset, operands.kv_offsets, operands.kv_lengths, operands.cu_seqlens_k),
        )
        return found._replace(q_pos=found.q_pos + found.kv_length - found.q_length) if self.aligns_ends else found

    def largest_position(self, operands: Operands) -> int:
        """A bound on the size of any position, found without reading a GPU's memory."""
        largest = max(abs(self.q_offset), abs(self.kv_offset))
        for offsets in (operands.q_offsets, operands.kv_offsets) if self.has_per_sequence_arrays else ():
            if offsets is not None:
                on_host = isinstance(offsets, np.ndarray)
                largest = max(largest, int(abs(offsets.astype(np.int64)).max(initial=0)) if on_host else MAX_OFFSET)
        return largest + max(self.q_len, self.kv_len)

    def diagonals(self, operands: Operands) -> list[int]:
        """Per sequence, the `d` for which query `i` sees the keys `j <= i + d`."""
        found = self.locate(operands)
        return (found.q_pos - found.kv_pos).tolist() if self.causal else [self.kv_len] * self.batch

    def flops(self, operands: Operands) -> int:
        """Two operations per multiply-add of the two products, over the visible pairs of a plain problem."""

        def pairs_in_rows_seeing_up_to(keys: int) -> int:
            ramp = min(max(keys, 0), self.kv_len)
            return ramp * (ramp + 1) // 2 + max(keys - self.kv_len, 0) * self.kv_len

        pairs = sum(
            pairs_in_rows_seeing_up_to(diagonal + self.q_len) - pairs_in_rows_seeing_up_to(diagonal)
            for diagonal in self.diagonals(operands)
        )
        return 2 * (self.dim + self.v_dim) * self.heads * pairs

    def least_bytes(self) -> int:
        """Memory traffic if each input were read once and the result written once."""
        inputs = self.rows * self.dim + self.batch * self.kv_heads * self.kv_len * (self.dim + self.v_dim)
        return inputs * self.dtype.itemsize + self.rows * self.v_dim * self.out_dtype.itemsize


def _on_host(name: str, integers: Array, low: int, high: Any) -> np.ndarray:
    values = to_numpy(integers)
    if ((values < low) | (values > high)).any():
        raise ValueError(f"{name} must be from {low} to {high}; got {values}")
    return values.astype(np.int64)


def is_large_lse(lse: np.ndarray) -> np.ndarray:
    return np.isfinite(lse) & (np.abs(lse) > LARGE_LSE)
