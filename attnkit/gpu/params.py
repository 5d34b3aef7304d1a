"""The host's copy of `struct Params` in cuda_src/common/params.cuh."""

from typing import Any, NamedTuple

import numpy as np

from attnkit.arrays import Array
from attnkit.gpu import staging
from attnkit.problem import Operands, Problem

POINTER = np.dtype(np.uint64)
_STRIDES = ("batch_stride", "head_stride", "row_stride", "column_stride")
_TENSOR = np.dtype([("data", POINTER), *((name, np.int64) for name in _STRIDES)])
_OFFSET = np.dtype([("per_sequence", POINTER), ("shared", np.int64)])
_SIZES = ("batch", "heads", "group", "q_len", "kv_len", "dim", "v_dim", "batch_origin", "head_origin")
PARAMS = np.dtype(
    [
        *((name, _TENSOR) for name in ("q", "k", "v", "out")),
        *((name, POINTER) for name in ("lse", "row_max", "row_sum")),
        *((name, _OFFSET) for name in ("q_offset", "kv_offset")),
        *((name, np.float64) for name in ("q_scale", "score_scale")),
        *((name, np.int32) for name in _SIZES),
    ],
    align=True,
)


class Params(NamedTuple):
    fields: tuple[Any, ...]
    offsets: list[Array | None]  # `fields` points into these, so hold on to them until the last launch


def pack(problem: Problem, operands: Operands) -> Params:
    q_offsets, kv_offsets = offsets = [
        None if offset.per_sequence is None else staging.device_integers(offset.per_sequence)
        for offset in (problem.q_offset, problem.kv_offset)
    ]
    fields = (
        *map(_tensor, operands[:4]),
        *map(_pointer, operands[4:]),
        (_pointer(q_offsets), problem.q_offset.shared),
        (_pointer(kv_offsets), problem.kv_offset.shared),
        *problem.scale_factors,
        *(getattr(problem, name) for name in _SIZES),
    )
    return Params(fields, offsets)


def _tensor(array: Array) -> tuple[int, ...]:
    size = array.itemsize
    batch, head, row, column = array.strides
    return array.data.ptr, batch // size, head // size, row // size, column // size


def _pointer(array: Array | None) -> int:
    return 0 if array is None else array.data.ptr
