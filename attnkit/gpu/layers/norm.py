"""The host half of cuda_src/layers/norm.cu."""

import functools
import math
from typing import Any

import numpy as np

from attnkit.core.layers import NormWeights
from attnkit.device import cuda_runtime, launch, structs
from attnkit.device.arrays import Array
from attnkit.device.cuda_compiler import Program
from attnkit.device.cuda_runtime import WARP, Gpu
from attnkit.device.formats import acc_dtype
from attnkit.gpu.abi.tensors import pointer
from attnkit.utils.sizes import ceil_div

THREADS = 128
_MAX_WARP_BYTES = 4096  # of a row in registers. A longer row takes the whole block.
Norm = structs.struct("layers/norm.cuh", "Norm")


def apply(x: Array, residual: Array | None, weights: NormWeights) -> tuple[Array, Array]:
    """`x + residual` normalised, and as it is. Both are contiguous and aligned."""
    out, (norm, total), width = launch.scratch(x.shape, x.dtype), argument(x, residual, weights), x.shape[-1]
    if rows := x.size // width:
        normalise = function(cuda_runtime.current_gpu(), x.dtype, width, kind(weights), residual is not None)
        normalise(ceil_div(rows * normalise.macros["ROW_THREADS"], THREADS), norm=norm, out=out.data.ptr, rows=rows)
    return out, total


def argument(x: Array, residual: Array | None, weights: NormWeights) -> tuple[Any, Array]:
    """A `Norm`, and the array that will hold `x + residual`."""
    total = x if residual is None else launch.scratch(x.shape, x.dtype)
    arrays = {"x": x, "residual": residual, "total": total, "weight": weights.weight, "bias": weights.bias}
    return Norm(**{name: pointer(array) for name, array in arrays.items()}, eps=weights.eps), total


def kind(weights: NormWeights) -> str:
    return "RMS_NORM" if weights.bias is None else "LAYER_NORM"


def macros(dtype: np.dtype, width: int, kind: str, has_residual: bool) -> dict[str, Any]:
    """Those of norm.cuh."""
    return {
        "element": dtype.name,
        "norm": kind,
        "width": width,
        "pack": math.gcd(width, 16 // dtype.itemsize),
        "has_residual": has_residual,
        "row_threads": WARP if width * acc_dtype(dtype).itemsize <= _MAX_WARP_BYTES else THREADS,
        "threads": THREADS,
    }


@functools.cache
def function(gpu: Gpu, dtype: np.dtype, width: int, kind: str, has_residual: bool) -> launch.Function:
    program = Program.of("layers/norm.cu", gpu.architecture, **macros(dtype, width, kind, has_residual))
    return launch.Function(program, "normalise", THREADS, pdl=True)
