"""Fill in `struct Params` of cuda_src/common/params.cuh, the argument of every attention kernel."""

import functools
from typing import Any

from attnkit.core.problem import Operands, Problem, per_sequence
from attnkit.device import structs
from attnkit.device.arrays import Array, address_of
from attnkit.gpu.abi.tensors import TensorArgument, pointer
from attnkit.utils.sizes import ceil_div
from attnkit.variants import tape

_HEADER = "common/params.cuh"
PageTable = structs.struct(_HEADER, "PageTable")


def word_count(problem: Problem) -> int:
    return (problem.variant and problem.variant.words) or 1


@functools.cache
def params_type(words: int = 1, is_paged: bool = False) -> Any:
    return structs.struct(_HEADER, "Params", WORDS=words, KeyTensor="PagedTensor" if is_paged else "Tensor")


def set_integers(field: Any, array: Array | None) -> None:
    """Fills in a `struct Integers`. The array must be as `staging.plain_integers` leaves it."""
    if array is None:
        field.data = 0
    else:
        field.data, field.itemsize = array.data.ptr, array.itemsize


class Sides:
    """The queries' and the keys' `struct Side`. It keeps their fields, for which ctypes would make objects anew."""

    def __init__(self, queries: Any, keys: Any) -> None:
        self.queries, self.keys = queries, keys
        self._fields = queries.offsets, keys.offsets, queries.lengths, keys.lengths, queries.cu_seqlens, keys.cu_seqlens

    def point_at(self, operands: Operands) -> None:
        for field, array in zip(self._fields, per_sequence(operands), strict=False):  # the page table is left over
            if array is not None or field.data:
                set_integers(field, array)


class Arguments:
    """The argument buffer of a plan. Each call patches what may differ from the last."""

    def __init__(self, problem: Problem) -> None:
        kind = params_type(word_count(problem), problem.page_size > 0)
        self.p = p = kind(
            heads=problem.heads, group=problem.group, dim=problem.dim, v_dim=problem.v_dim, dropout_rescale=1
        )
        k, v = (p.k.pool, p.v.pool) if problem.page_size else (p.k, p.v)
        self.q, self.k, self.v, self.out, self.d_out = map(TensorArgument, (p.q, k, v, p.out, None))
        self._bias, self._mask = TensorArgument(p.bias, broadcasts=True), TensorArgument(p.mask, broadcasts=True)
        self._sides, self._words = Sides(p.queries, p.keys), memoryview(p.words).cast("B")
        self._start_together = False  # k and v did, in the last call

    def set_sizes(self, problem: Problem) -> None:
        p = self.p
        p.batch, p.sequences, p.q_len, p.kv_len = problem.batch, problem.sequences, problem.q_len, problem.kv_len
        p.batch_origin, p.head_origin, p.aligns_ends = problem.batch_origin, problem.head_origin, problem.aligns_ends
        (p.q_scale, p.score_scale), p.decodes_all = problem.scale_factors, problem.few_queries is not None
        self._sides.queries.offset, self._sides.keys.offset = problem.q_offset, problem.kv_offset
        if problem.page_size:
            p.k.table = p.v.table = page_table(problem, p.k.table.entries)

    def set_arrays(self, problem: Problem, operands: Operands, backward: Any) -> bool:
        """Gives whether the `alignment` may have changed. The operands must have been through `staging.readable`."""
        p = self.p
        p.lse = 0 if operands.lse is None else operands.lse.data.ptr
        if operands.row_max is not None or p.row_max:  # the two come together
            p.row_max, p.row_sum = pointer(operands.row_max), pointer(operands.row_sum)
        if problem.has_per_sequence_arrays:
            self._sides.point_at(operands)
        if problem.page_size:
            p.k.table.entries = p.v.table.entries = pointer(operands.page_table)
            p.k.scales, p.v.scales = pointer(operands.k_scales), pointer(operands.v_scales)
        if problem.variant:
            self._set_variant(operands)
        inputs_changed = self.q.point_at(operands.q) | self.k.point_at(operands.k) | self.v.point_at(operands.v)
        if (start_together := self.k.field.data == self.v.field.data) is not self._start_together:
            self._start_together, inputs_changed = start_together, True
        return (
            inputs_changed
            | self.out.point_at(operands.out)
            | (backward is not None and self.d_out.point_at(backward.d_out))
        )

    def alignment(self) -> tuple[Any, ...]:
        """The fields of an `Alignment`."""
        q, k, v, d_out = self.q, self.k, self.v, self.d_out
        suits_tma = q.suits_tma and k.suits_tma and v.suits_tma and d_out.suits_tma
        return (
            q.alignment,
            k.alignment,
            v.alignment,
            self.out.alignment,
            d_out.alignment,
            suits_tma,
            v.has_the_rows_of(k),
        )

    def _set_variant(self, operands: Operands) -> None:
        p = self.p
        if operands.bias is not None:
            self._bias.point_at(operands.bias)
        if operands.mask is not None:
            self._mask.point_at(operands.mask)
        if operands.sinks is not None:
            p.sinks, p.sinks_are_elements = operands.sinks.data.ptr, operands.sinks.dtype == operands.q.dtype
        if operands.arguments:
            self._words[:], p.dropout_rescale = tape.words(operands.arguments, address_of), operands.dropout_rescale


def page_table(problem: Problem, entries: int) -> Any:
    max_pages = ceil_div(problem.kv_len, problem.page_size) if problem.page_size else 0
    return PageTable(
        entries=entries,
        max_pages=max_pages,
        page_size=problem.page_size,
        pages=problem.pages,
        kv_heads=problem.kv_heads,
    )
