"""Lengths, offsets, `cu_seqlens`, pages and indices on the GPU are checked there. A bad one makes its sequence NaN.

This is the host half of cuda_src/tools/invalid.cu.
"""

import functools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from attnkit.core.problem import Operands, Problem
from attnkit.device import cuda_runtime, launch, structs
from attnkit.device.arrays import Array
from attnkit.device.cuda_compiler import Program
from attnkit.device.cuda_runtime import Gpu
from attnkit.device.launch import Function
from attnkit.gpu.abi import params, staging
from attnkit.gpu.abi.tensors import pointer

_FILE, _THREADS = "tools/invalid.cu", 256
_CheckedSide, _Results = structs.struct(_FILE, "CheckedSide"), structs.struct(_FILE, "Results")
_BadIndices = structs.struct(_FILE, "BadIndices")
_NO_PAGES = params.PageTable()


@functools.cache
def functions(gpu: Gpu) -> tuple[Function, Function]:
    program = Program.of(_FILE, gpu.architecture, threads=_THREADS)
    return Function(program, "repair_cu_seqlens", _THREADS, pdl=True), Function(
        program, "fill_invalid", _THREADS, pdl=True
    )


class Checked(NamedTuple):
    """`operands` are safe for the attention kernels: their `cu_seqlens` never fall, so no two sequences share a row."""

    problem: Problem
    operands: Operands
    bad_cu_seqlens_q: Array | None  # a flag for each entry
    bad_cu_seqlens_k: Array | None

    def fill(
        self, by_query: Sequence[Array | None], by_key: Sequence[Array] = (), param_grads: Array | None = None
    ) -> None:
        """Queues NaN for the rows of each invalid sequence, and for `param_grads`, to which all of them add."""
        problem, operands = self.problem, self.operands
        queries, keys, sides, results, slots, indices = _per_thread.arguments
        sides.point_at(operands)
        indices.flags = pointer(operands.bad_indices)
        queries.bad_cu_seqlens, queries.rows = pointer(self.bad_cu_seqlens_q), problem.q_len
        keys.bad_cu_seqlens, keys.rows = pointer(self.bad_cu_seqlens_k), problem.kv_len
        arrays = [x for x in (*by_query, *by_key) if x is not None]
        for slot, array in zip(slots, arrays, strict=False):
            _set_result(slot, array)
        results.count, results.first_of_keys = len(arrays), len(arrays) - len(by_key)
        results.param_grads, results.total_bytes = (
            pointer(param_grads),
            0 if param_grads is None else param_grads.nbytes,
        )
        table = params.page_table(problem, pointer(operands.page_table)) if problem.page_size else _NO_PAGES
        _, fill_invalid = functions(cuda_runtime.current_gpu())
        fill_invalid(problem.sequences, queries=queries, keys=keys, table=table, results=results, indices=indices)


class _PerThread(threading.local):
    """The structs that `fill_invalid` takes. Patching them is several times as quick as making them."""

    def __init__(self) -> None:
        queries, keys, results = _CheckedSide(), _CheckedSide(), _Results()
        self.arguments = (
            queries,
            keys,
            params.Sides(queries.side, keys.side),
            results,
            list(results.arrays),
            _BadIndices(),
        )


_per_thread = _PerThread()


def check(problem: Problem, operands: Operands) -> Checked:
    staged = staging.with_plain_integers(operands)
    if problem.index_block:
        staged = replace(staged, bad_indices=launch.zeroed_scratch(problem.sequences, np.int32))
    if not problem.packed:
        return Checked(problem, staged, None, None)
    cu_seqlens_q, q_flags = _repaired(operands.cu_seqlens_q, staged.cu_seqlens_q, problem.q_len)
    cu_seqlens_k, kv_flags = _repaired(operands.cu_seqlens_k, staged.cu_seqlens_k, problem.kv_len)
    return Checked(problem, replace(staged, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k), q_flags, kv_flags)


def _repaired(given: Array | None, cu_seqlens: Array, rows: int) -> tuple[Array | None, Array | None]:
    if given is None or isinstance(given, np.ndarray):
        return cu_seqlens, None
    safe, flags = launch.scratch(cu_seqlens.size, np.int64), launch.scratch(cu_seqlens.size, bool)
    side = _CheckedSide(bad_cu_seqlens=flags.data.ptr, rows=rows)
    params.set_integers(side.side.cu_seqlens, cu_seqlens)
    repair_cu_seqlens, _ = functions(cuda_runtime.current_gpu())
    repair_cu_seqlens(1, given=side, repaired=safe.data.ptr, count=cu_seqlens.size)
    return safe, flags


def _set_result(result: Any, array: Array) -> None:
    """One that is shaped like `lse` gets a single column."""
    shape, strides = array.shape, array.strides
    result.data, result.itemsize, result.heads = array.data.ptr, array.itemsize, shape[1]
    result.batch_stride, result.head_stride, result.row_stride = strides[:3]
    result.columns, result.column_stride = (shape[3], strides[3]) if len(shape) == 4 else (1, 0)
