"""Check a caller's arguments, once, and turn them into a `Problem` and its `Operands`."""

from collections.abc import Callable
from typing import Any, TypedDict

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict, replace

from attnkit.arguments import paging, sequences
from attnkit.arguments.indices import with_indices
from attnkit.arguments.inputs import check_inputs
from attnkit.arguments.options import check_options
from attnkit.core.checks import check_like, place
from attnkit.core.options import NO_WINDOW, PLAIN, Options
from attnkit.core.problem import Operands, Problem, per_sequence
from attnkit.device import arrays
from attnkit.device.arrays import Array, gpu_of

Shape = tuple[int, ...]
_NOT_ON_GPU = {type(None), np.ndarray}


class Keywords(TypedDict, total=False):
    """The options that every public call shares. `attnkit.attention` describes them."""

    layout: str
    scale: float | None
    causal: bool
    q_offset: int | Array | None
    kv_offset: int | Array
    window: tuple[int | None, int | None] | None
    q_lengths: Array | None
    kv_lengths: Array | None
    mask: Array | None
    bias: Array | None
    softcap: float | None
    alibi_slopes: Array | None
    sinks: Array | None
    dropout: float
    seed: int | Array | None
    score_mod: Callable[..., Any] | None
    mask_mod: Callable[..., Any] | None
    cu_seqlens_q: Array | None
    cu_seqlens_k: Array | None
    page_table: Array | None
    indices: Array | None
    index_block: tuple[int, int] | None
    deterministic: bool


class Call(Struct, frozen=True, eq=False):
    """A checked call. `operands` holds the inputs only. `tracing.traced` adds the options to it and to `problem`."""

    problem: Problem
    operands: Operands
    layout: str
    out_shape: Shape  # as the caller will see it
    options: Options
    known: Operands | None = None  # `operands` with the lengths of a KVCache on the GPU as the host knows them

    @property
    def shapes(self) -> list[Shape]:
        """The shapes of q, k and v, as the caller holds them."""
        order = (0, 2, 1, 3) if self.layout == "blhd" and len(self.out_shape) > 2 else (0, 1, 2, 3)
        inputs = self.operands.q, self.operands.k, self.operands.v
        return [tuple([x.shape[axis] for axis in order[-len(self.out_shape) :]]) for x in inputs]

    @property
    def rows_shape(self) -> Shape:
        return self.problem.batch, self.problem.heads, self.problem.q_len

    @property
    def lse_shape(self) -> Shape:
        return self.rows_shape[4 - len(self.out_shape) :]

    def new_out(self) -> Array:
        return arrays.empty(self.problem.gpu_id, self.out_shape, self.problem.out_dtype)

    def new_rows(self) -> Array:
        """An array for a statistic of each row, such as `lse`."""
        return arrays.empty(self.problem.gpu_id, self.rows_shape, self.problem.acc_dtype)

    def as_lse(self, rows: Array) -> Array:
        """An array of row statistics, with the axes that the caller expects of `lse`."""
        return rows if len(self.out_shape) == 4 else rows.reshape(self.lse_shape)


def check_call(
    q: Any,
    k: Any,
    v: Any,
    scales: tuple[Array, Array] | None = None,  # of a KVCache's 8-bit `k` and `v`
    /,
    *,
    layout: str = "bhld",
    scale: Any = None,
    causal: Any = False,
    q_offset: Any = None,
    kv_offset: Any = 0,
    q_lengths: Any = None,
    kv_lengths: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    page_table: Any = None,
    indices: Any = None,
    index_block: Any = (1, 1),
    deterministic: Any = False,
    **options: Any,
) -> Call:
    if not (type(q) is type(k) is type(v) and type(q) in arrays.OWN_TYPES):
        q, k, v = arrays.as_array("q", q), arrays.as_array("k", k), arrays.as_array("v", v)
    table = None if page_table is None else paging.check_table(page_table, gpu_of(q))
    problem, operands = check_inputs(q, k, v, scales, table, layout, scale, causal, deterministic)
    if table is not None:
        paging.check_companions(kv_lengths, cu_seqlens_k)
    if not (q_lengths is None and kv_lengths is None and cu_seqlens_q is None and cu_seqlens_k is None):
        operands = _with_lengths(problem, operands, q, q_lengths, kv_lengths, cu_seqlens_q, cu_seqlens_k)
        problem, operands = _with_positions(problem, operands, True, q_offset, kv_offset)
        if table is not None:
            paging.check_entries(table, problem, operands.kv_lengths)
    elif q_offset is not None or type(kv_offset) is not int or kv_offset:
        problem, operands = _with_positions(problem, operands, False, q_offset, kv_offset)
    if indices is not None:
        problem, operands = with_indices(problem, operands, indices, index_block)
    checked = check_options(problem, options) if options else PLAIN
    if problem.may_be_right_padded and (
        problem.causal or checked.window != NO_WINDOW or checked.alibi_slopes is not None
    ):
        sequences.refuse_right_padding()
    return Call(problem, operands, layout, (*q.shape[:-1], problem.v_dim), checked)


def check_without_values(q: Any, k: Any, **options: Any) -> Call:
    """`check_call` for what needs only the scores. One column of `k` stands in for `v`."""
    k = arrays.as_array("k", k)
    return check_call(q, k, k[..., :1] if k.ndim else k, **options)


def any_on_gpu(*given: Array | None) -> bool:
    return not _NOT_ON_GPU.issuperset(map(type, given))


def _with_lengths(
    problem: Problem,
    operands: Operands,
    q: Array,
    q_lengths: Any,
    kv_lengths: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
) -> Operands:
    if cu_seqlens_q is not None or cu_seqlens_k is not None:
        cu_seqlens_q, cu_seqlens_k = sequences.check_packing(cu_seqlens_q, cu_seqlens_k, q, problem)
    count, gpu_id = problem.batch if cu_seqlens_q is None else cu_seqlens_q.size - 1, problem.gpu_id
    return replace(
        operands,
        q_lengths=sequences.check_lengths("q_lengths", q_lengths, count, gpu_id, problem.q_len, cu_seqlens_q),
        kv_lengths=sequences.check_lengths("kv_lengths", kv_lengths, count, gpu_id, problem.kv_len, cu_seqlens_k),
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
    )


def _with_positions(
    problem: Problem, operands: Operands, ragged: bool, q_offset: Any, kv_offset: Any
) -> tuple[Problem, Operands]:
    packed, by_default = operands.cu_seqlens_q is not None, q_offset is None
    count = problem.batch if operands.cu_seqlens_q is None else operands.cu_seqlens_q.size - 1
    kv_offset, kv_offsets = sequences.check_offset("kv_offset", kv_offset, count, problem.gpu_id)
    if by_default:
        q_offset, q_offsets = kv_offset + (0 if ragged else problem.kv_len - problem.q_len), kv_offsets
    else:
        q_offset, q_offsets = sequences.check_offset("q_offset", q_offset, count, problem.gpu_id)
    if q_offsets is not None or kv_offsets is not None:
        operands = replace(operands, q_offsets=q_offsets, kv_offsets=kv_offsets)
    elif not ragged:
        return replace(problem, q_offset=q_offset, kv_offset=kv_offset), operands
    only_keys_are_cut = operands.kv_lengths is not None and operands.q_lengths is None and not problem.page_size
    problem = replace(
        problem,
        sequences=count,
        q_offset=q_offset,
        kv_offset=kv_offset,
        packed=packed,
        ragged=ragged,
        has_per_sequence_arrays=True,
        aligns_ends=ragged and by_default,
        may_be_right_padded=by_default and only_keys_are_cut and problem.q_len == problem.kv_len > 1,
        few_queries=sequences.few_queries(problem.q_len, operands.q_lengths, operands.cu_seqlens_q),
        unchecked=any_on_gpu(*per_sequence(operands)),
    )
    return problem, operands


def check_like_out(name: str, value: Any, call: Call) -> Array:
    array = arrays.as_array(name, value)
    check_like(name, array.dtype, gpu_of(array), "q", call.problem.dtype, call.problem.gpu_id)
    if array.shape != call.out_shape:
        raise ValueError(f"{name} must have shape {call.out_shape}, got {array.shape}")
    return array


def check_like_lse(name: str, value: Any, call: Call) -> Array:
    array, problem = arrays.as_array(name, value), call.problem
    if gpu_of(array) != problem.gpu_id:
        raise ValueError(f"{name} must be on {place(problem.gpu_id)}, like q; it is on {place(gpu_of(array))}")
    if array.dtype != problem.acc_dtype:
        raise TypeError(f"{name} must be {problem.acc_dtype} for {problem.dtype} inputs; got {array.dtype}")
    if array.shape != call.lse_shape:
        raise ValueError(f"{name} must have shape {call.lse_shape} in either layout, got {array.shape}")
    return array


def check_out(value: Any, call: Call) -> Array:
    out = check_like_out("out", arrays.as_array("out", value, to_write=True), call)
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise ValueError("out is read-only; pass a writable array")
    if arrays.may_overlap_itself(out):
        raise ValueError(f"out has elements that share memory (strides {out.strides}); pass a plain array")
    kind = arrays.library(call.problem.device).ndarray
    for holder in (call.operands,) if call.options is PLAIN else (call.operands, call.options):
        for name, array in asdict(holder).items():
            if isinstance(array, kind) and arrays.overlap(out, array):
                raise ValueError(f"out overlaps {name}; pass an array with memory of its own")
    return out
