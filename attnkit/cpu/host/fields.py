"""The values, by field name, that the argument records of the vector kernels have in common."""

import functools
from typing import Any

import numpy as np

from attnkit.core.problem import Operands, Problem
from attnkit.cpu.codegen import hooks
from attnkit.cpu.common import rows
from attnkit.cpu.common.panels import SPARE_ROWS
from attnkit.cpu.common.record import OPTIONAL_OPERANDS, PROBLEM_FIELDS, TENSOR, address
from attnkit.cpu.host.scratch import Buffer
from attnkit.cpu.host.sequence_table import SequenceTable
from attnkit.cpu.intrinsics.pointers import CACHE_LINE
from attnkit.device.arrays import broadcast_strides
from attnkit.device.formats import acc_dtype
from attnkit.utils.sizes import round_up
from attnkit.variants import tape
from attnkit.variants.table import DeviceCopies
from attnkit.variants.variant import Variant

_PROBLEM_FIELDS, _OPTIONAL_OPERANDS = PROBLEM_FIELDS.split(), OPTIONAL_OPERANDS.split()
NO_TENSOR = bytes(TENSOR.dtype.itemsize)


def tensor(array: np.ndarray) -> bytes:
    """The value of a tensor field."""
    return TENSOR.pack(array.ctypes.data, *array.strides)


def broadcast_tensor(array: np.ndarray | None) -> bytes:
    return NO_TENSOR if array is None else TENSOR.pack(array.ctypes.data, *broadcast_strides(array))


def pack_arguments(operands: Operands) -> tuple[int, list[Any]]:
    """The address of a variant's runtime arguments, and the arrays that must stay alive until the kernel ends."""
    if not operands.arguments:
        return 0, []
    arguments = [x.on(None) if isinstance(x, DeviceCopies) else x for x in operands.arguments]
    packed = np.frombuffer(tape.words(arguments, address), np.int64)
    return address(packed), [packed, *arguments]


def row_pitch(columns: int, itemsize: int) -> int:
    """A buffer's row stride in elements: an odd number of cache lines, so that a column spreads over the sets."""
    return (round_up((columns + SPARE_ROWS) * itemsize, CACHE_LINE) | CACHE_LINE) // itemsize


def common(
    problem: Problem, operands: Operands, table: SequenceTable, buffer: Buffer, along: str = "q_pos"
) -> dict[str, Any]:
    """The fields of every attention kernel. `along` is the position that runs along a vector's lanes.

    `keep_alive` is no field: it holds arrays that fields point to, so the result must outlive the kernel.
    """
    args, keep_alive = pack_arguments(operands)
    q_scale, score_scale = problem.scale_factors
    return {
        **_common_functions(problem.dtype, problem.causal, problem.variant, along),
        **{name: getattr(problem, name) for name in _PROBLEM_FIELDS},
        "next_task": 0,
        "q": tensor(operands.q),
        "k": tensor(operands.k),
        "v": tensor(operands.v),
        "bias": broadcast_tensor(operands.bias),
        "mask": broadcast_tensor(operands.mask),
        "args": args,
        "sequence_table": table.address,
        "scratch": buffer.start,
        "q_scale": q_scale,
        "score_scale": score_scale,
        "dropout_rescale": operands.dropout_rescale,
        "keep_alive": keep_alive,
    }


def forward(
    problem: Problem, operands: Operands, table: SequenceTable, buffer: Buffer, along: str = "q_pos"
) -> dict[str, Any]:
    """The fields of `common`, and those that the forward and decoding kernels add."""
    values, page_table = common(problem, operands, table, buffer, along), operands.page_table
    if page_table is not None:
        page_table = np.require(page_table, np.int32, ["C", "A"])
        values["keep_alive"].append(page_table)
    values |= _forward_functions(problem.dtype, problem.stored_dtype, problem.out_dtype)
    values |= {name: address(getattr(operands, name)) for name in _OPTIONAL_OPERANDS}
    values.update(out=tensor(operands.out), page_table=address(page_table))
    return values


@functools.cache
def _common_functions(dtype: np.dtype, causal: bool, variant: Variant | None, along: str) -> dict[str, int]:
    acc = acc_dtype(dtype)
    compiled = hooks.compile_hooks(causal, variant, acc, along)
    return {
        **{name: hook.address if hook else 0 for name, hook in compiled._asdict().items()},
        "read_rows": rows.reader(dtype, acc).address,
        "read_bias": rows.reader(variant.bias, acc).address if variant and variant.bias is not None else 0,
        "read_mask": rows.reader(np.dtype(bool), acc).address if variant and variant.has_mask else 0,
    }


@functools.cache
def _forward_functions(dtype: np.dtype, stored_dtype: np.dtype, out_dtype: np.dtype) -> dict[str, float]:
    return {
        "read_keys": rows.reader(stored_dtype, acc_dtype(dtype)).address,
        "scale_rows": rows.scaler(dtype).address if stored_dtype != dtype else 0,
        "write_rows": rows.writer(out_dtype).address,
        "lowest": float(np.finfo(acc_dtype(dtype)).min),
    }
