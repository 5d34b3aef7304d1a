"""The host's copy of `struct Params` in cuda_src/common/params.cuh."""

from typing import Any, NamedTuple

import numpy as np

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


class Placement(NamedTuple):
    """Where the operands lie: all that a launch needs of them, in a form that can key a cache."""

    addresses: tuple[int, ...]  # one per field of `Operands`; 0 where there is no array
    strides: tuple[tuple[int, ...], ...]  # in bytes, of q, k, v and, if it is there yet, out


def placement(operands: Operands) -> Placement:
    addresses = [0 if array is None else array.data.ptr for array in operands]
    return Placement(tuple(addresses), tuple([array.strides for array in operands[:4] if array is not None]))


def fields(problem: Problem, at: Placement) -> tuple[Any, ...]:
    """The values of a `PARAMS`."""
    sizes = [problem.dtype.itemsize] * 3 + [problem.out_dtype.itemsize]
    tensors = [
        (address, *(stride // size for stride in strides))
        for address, strides, size in zip(at.addresses[:4], at.strides, sizes, strict=True)
    ]
    lse, row_max, row_sum, q_offsets, kv_offsets = at.addresses[4:]
    offsets = (q_offsets, problem.q_offset), (kv_offsets, problem.kv_offset)
    counts = (getattr(problem, name) for name in _SIZES)
    return *tensors, lse, row_max, row_sum, *offsets, *problem.scale_factors, *counts
