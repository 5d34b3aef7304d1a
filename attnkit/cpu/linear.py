"""x @ weight + bias, with any activation applied while the result is still in the cache.

BLAS would run on threads of its own. Those spin while they wait, as Numba's do, so a model that passes between the two
in every layer loses milliseconds each time. And a weight never changes, so it can be packed once and for all. 16-bit
weights are widened only as they are used, since generation takes as long as reading them does.
"""

import ctypes
from typing import Any

import numpy as np

from attnkit.core.layers import Activation
from attnkit.cpu import parallel
from attnkit.cpu.common import activations
from attnkit.cpu.common.record import TASK_COUNTER, Record, address, fields
from attnkit.cpu.common.tasks import take_tasks
from attnkit.cpu.intrinsics import jit, pointers, vector
from attnkit.cpu.intrinsics.pointers import advance, at_address
from attnkit.cpu.intrinsics.vector import (
    HOST,
    add_outer_product,
    as_scalars,
    filled,
    lane_count,
    load_widened,
    multiply_add,
    vectors_at,
)
from attnkit.device.formats import BFLOAT16, FLOAT32, acc_dtype
from attnkit.utils.once import once
from attnkit.utils.sizes import ceil_div

_BLOCK_ROWS = 192
_DEPTH = 128  # vectors of a strip that stay in the L1 cache while a block of rows passes
_SCRATCH_VECTORS = 2 * _BLOCK_ROWS + _DEPTH  # of a thread: a panel for each of two strips, and widened weights
_MIN_WORK_PER_THREAD = 2**16  # multiply-adds
_JOB = Record(TASK_COUNTER, *fields("x strips out scratch rows inputs outputs activation"))
_JOB_TYPE = _JOB.type
_FORMS = {None: activations.NONE, "tanh": activations.TANH, "exact": activations.EXACT, "swiglu": activations.SWIGLU}


def pack(weight: np.ndarray, bias: np.ndarray, activation: Activation) -> np.ndarray:
    """The weight as (strips, parts, 1 + inputs, lanes). A strip is one vector wide, and its first row is its bias.

    SwiGLU has two parts: a strip of gates, and one of what they multiply.
    """
    parts, lanes = 2 if activation == "swiglu" else 1, HOST.vector_bytes // acc_dtype(weight.dtype).itemsize
    dtype = FLOAT32 if weight.dtype == np.float16 and not vector.WIDENS_FLOAT16 else weight.dtype
    strips = _aligned_zeros((ceil_div(len(bias) // parts, lanes), parts, 1 + len(weight), lanes), dtype)
    for part, (its_weight, its_bias) in enumerate(zip(np.split(weight, parts, 1), np.split(bias, parts), strict=True)):
        for strip, first in zip(strips[:, part], range(0, len(its_bias), lanes), strict=True):
            columns = min(lanes, len(its_bias) - first)
            strip[0, :columns], strip[1:, :columns] = its_bias[first:][:lanes], its_weight[:, first : first + lanes]
    return strips


def apply(x: np.ndarray, strips: np.ndarray, outputs: int, activation: Activation) -> np.ndarray:
    """The product for a contiguous `x`, (..., inputs). A row's bits depend on no other row, nor on the threads."""
    inputs, out = x.shape[-1], np.empty((*x.shape[:-1], outputs), x.dtype)
    rows = x.size // inputs
    tasks, multiply_adds = len(strips) * ceil_div(rows, _BLOCK_ROWS), rows * strips.size
    threads = max(1, min(parallel.default_threads(), tasks, multiply_adds // _MIN_WORK_PER_THREAD))
    scratch = np.empty((threads * _SCRATCH_VECTORS + 1) * HOST.vector_bytes, np.uint8)
    values = {"x": address(x), "strips": address(strips), "out": address(out), "scratch": address(scratch)}
    values.update(next_task=0, rows=rows, inputs=inputs, outputs=outputs, activation=_FORMS[activation])
    job = _JOB.fill(values)
    parallel.run(_worker(strips.dtype), ctypes.addressof(job), threads, multiply_adds * x.itemsize // 4)
    return out


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    raw = np.zeros(int(np.prod(shape)) * dtype.itemsize + HOST.vector_bytes, np.uint8)
    return np.ndarray(shape, dtype, raw, -address(raw) % HOST.vector_bytes)


@jit.inline
def _add_rows(acc: Any, panel: Any, x: Any, inputs: int, weights: Any, depth: int) -> int:
    for t in range(depth):
        acc = add_outer_product(acc, advance(x, t), inputs, load_widened(panel, weights, t))
    for i in range(len(acc)):
        panel[i] = panel[i] + acc[i]
    return len(acc)


@jit.inline
def _add_all_rows(panel: Any, rows: int, x: Any, inputs: int, weights: Any, depth: int) -> None:
    """Six accumulators stay in registers, as in cpu.simd."""
    i, zero = 0, filled(panel, 0)
    while i < rows:
        target, scalars = advance(panel, i), advance(x, i * inputs)
        if rows - i >= 6:
            i += _add_rows((zero, zero, zero, zero, zero, zero), target, scalars, inputs, weights, depth)
        elif rows - i >= 2:
            i += _add_rows((zero, zero), target, scalars, inputs, weights, depth)
        else:
            i += _add_rows((zero,), target, scalars, inputs, weights, depth)


@jit.inline
def _add_single_row(panel: Any, x: Any, weights: Any) -> None:
    """Adds four depths for a single row. That is bound by memory, which is faster when read in several places."""

    def add(total: Any, t: int) -> Any:
        return multiply_add(filled(panel, x[t]), load_widened(panel, weights, t), total)

    a = b = c = d = filled(panel, 0)
    for t in range(_DEPTH):
        a, b, c, d = add(a, t), add(b, t + _DEPTH), add(c, t + 2 * _DEPTH), add(d, t + 3 * _DEPTH)
    panel[0] = panel[0] + a + b + c + d


@jit.inline
def _multiply(panel: Any, rows: int, x: Any, inputs: int, strip: Any, widened: Any, is_narrow: bool) -> None:
    """Fills a panel with rows of `x` times one strip."""
    lanes = lane_count(panel)
    for i in range(rows):
        panel[i] = load_widened(panel, strip, 0)
    done = inputs - inputs % (4 * _DEPTH) if rows == 1 else 0
    for first in range(0, done, 4 * _DEPTH):
        _add_single_row(panel, advance(x, first), advance(strip, (1 + first) * lanes))
    for first in range(done, inputs, _DEPTH):
        weights, depth = advance(strip, (1 + first) * lanes), min(_DEPTH, inputs - first)
        if is_narrow and rows > 6:  # they will be read several times
            for t in range(depth):
                widened[t] = load_widened(panel, weights, t)
            _add_all_rows(panel, rows, advance(x, first), inputs, as_scalars(widened), depth)
        else:
            _add_all_rows(panel, rows, advance(x, first), inputs, weights, depth)


@once
def _worker(dtype: np.dtype) -> Any:
    scalar, is_float64, is_narrow = acc_dtype(dtype).type, dtype.itemsize == 8, dtype.itemsize == 2
    stored = scalar if not is_narrow else vector.BFLOAT16_BITS if dtype == BFLOAT16 else vector.FLOAT16_BITS
    alignment = HOST.vector_bytes

    def linear(job_address: int, thread: int) -> int:
        job = pointers.record_at(job_address, _JOB_TYPE)
        panel = advance(vectors_at(job.scratch + -job.scratch % alignment, scalar), thread * _SCRATCH_VECTORS)
        lanes, widened = lane_count(panel), advance(panel, 2 * _BLOCK_ROWS)
        parts = 2 if job.activation == activations.SWIGLU else 1
        while True:
            block, strip_index = divmod(take_tasks(job, 1), -(-job.outputs // lanes))
            top, left = block * _BLOCK_ROWS, strip_index * lanes
            rows, x = min(_BLOCK_ROWS, job.rows - top), advance(at_address(job.x, scalar), top * job.inputs)
            if rows <= 0:
                return 0
            for part in range(parts):
                strip = advance(at_address(job.strips, stored), (strip_index * parts + part) * (1 + job.inputs) * lanes)
                _multiply(advance(panel, part * rows), rows, x, job.inputs, strip, widened, is_narrow)
            for i in range(rows):
                if job.activation != activations.NONE:
                    panel[i] = activations.activate(panel, panel[i], job.activation, is_float64)
                if parts == 2:
                    panel[i] = panel[i] * panel[rows + i]
                done = as_scalars(advance(panel, i))
                out = advance(at_address(job.out, scalar), (top + i) * job.outputs + left)
                for column in range(min(lanes, job.outputs - left)):
                    out[column] = done[column]

    return jit.c_function(linear, pointers.signature(2), dtype.name)
