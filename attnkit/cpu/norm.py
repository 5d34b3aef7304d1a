"""LayerNorm or RMSNorm, with a residual add. A row is read from memory once, and then stays in the cache."""

import ctypes
from typing import Any

import numpy as np

from attnkit.core.layers import NormWeights
from attnkit.cpu import parallel
from attnkit.cpu.common.record import Record, address, fields
from attnkit.cpu.intrinsics import jit, pointers
from attnkit.cpu.intrinsics.pointers import address_of, advance, at_address
from attnkit.cpu.intrinsics.vector import as_vectors, filled, lane_count, load_vector, multiply_add, sum_of_lanes
from attnkit.utils.once import once

_JOB = Record(*fields("x residual total out weight bias rows width threads"), *fields("eps", ctypes.c_double))
_JOB_TYPE = _JOB.type
_MIN_ELEMENTS_PER_THREAD = 2**16


def apply(x: np.ndarray, residual: np.ndarray | None, weights: NormWeights) -> tuple[np.ndarray, np.ndarray]:
    """The normalised `x + residual`, and that sum. The arrays are contiguous, and all float32 or all float64."""
    weight, bias, eps = weights
    out, total = np.empty_like(x), x if residual is None else np.empty_like(x)
    threads = max(1, min(parallel.default_threads(), x.size // _MIN_ELEMENTS_PER_THREAD))
    arrays = {"x": x, "residual": residual, "total": total, "out": out, "weight": weight, "bias": bias}
    addresses = {name: address(array) for name, array in arrays.items()}
    job = _JOB.fill({**addresses, "rows": x.size // weight.size, "width": weight.size, "threads": threads, "eps": eps})
    parallel.run(_worker(x.dtype), ctypes.addressof(job), threads)
    return out, total


@jit.inline
def _moment(row: Any, width: int, mean_hi: float, mean_lo: float, squared: bool) -> float:
    """The mean of `(row - mean_hi) - mean_lo`, or of its square."""
    like = as_vectors(row)
    whole, acc = width - width % lane_count(like), filled(like, 0)
    for column in range(0, whole, lane_count(like)):
        x = (load_vector(like, address_of(advance(row, column))) - filled(like, mean_hi)) - filled(like, mean_lo)
        acc = multiply_add(x, x, acc) if squared else acc + x
    total = np.float64(sum_of_lanes(acc))
    for column in range(whole, width):
        one = (row[column] - mean_hi) - mean_lo
        total += one * one if squared else one
    return total / width


@once
def _worker(dtype: np.dtype) -> Any:
    scalar = dtype.type

    def normalise(job_address: int, thread: int) -> int:
        job = pointers.record_at(job_address, _JOB_TYPE)
        weight, bias, width = at_address(job.weight, scalar), at_address(job.bias, scalar), job.width
        for row in range(job.rows * thread // job.threads, job.rows * (thread + 1) // job.threads):
            total = advance(at_address(job.total, scalar), row * width)
            out = advance(at_address(job.out, scalar), row * width)
            if job.residual:
                x = advance(at_address(job.x, scalar), row * width)
                residual = advance(at_address(job.residual, scalar), row * width)
                for column in range(width):
                    total[column] = x[column] + residual[column]
            if not job.bias:
                factor = scalar(1 / np.sqrt(_moment(total, width, scalar(0), scalar(0), True) + job.eps))
                for column in range(width):
                    out[column] = total[column] * factor * weight[column]
                continue
            # The mean is held as two numbers: if it is large, the rounding of one would drown the spread.
            mean_hi = scalar(_moment(total, width, scalar(0), scalar(0), False))
            mean_lo = scalar(_moment(total, width, mean_hi, scalar(0), False))
            factor = scalar(1 / np.sqrt(_moment(total, width, mean_hi, mean_lo, True) + job.eps))
            for column in range(width):
                out[column] = ((total[column] - mean_hi) - mean_lo) * factor * weight[column] + bias[column]
        return 0

    return jit.c_function(normalise, pointers.signature(2), dtype.name)
