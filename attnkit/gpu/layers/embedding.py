"""The host half of cuda_src/layers/embedding.cu."""

import functools
import math
from typing import Any

import numpy as np

from attnkit.device import cuda_runtime, launch, structs
from attnkit.device.arrays import Array
from attnkit.device.cuda_compiler import Program
from attnkit.device.cuda_runtime import Gpu
from attnkit.gpu.abi import staging
from attnkit.gpu.abi.tensors import pointer

_THREADS = 256
_Lookup = structs.struct("layers/embedding.cu", "Lookup")


def apply(
    table: Array, ids: Array, position_table: Array | None, positions: Array | None
) -> tuple[Array, Array | None]:
    """The tables' rows for `ids` and for `positions`, which have one shape. Without `positions`, they count from 0.

    The caller checks the indices. A table's rows are contiguous, and aligned for the widest load that divides them.
    """
    ids, width = staging.contiguous(ids, np.int64), table.shape[1]

    def lookup(rows: Array, indices: Array | None) -> tuple[Any, Array]:
        out = launch.scratch((*ids.shape, width), rows.dtype)
        pointers = {"table": pointer(rows), "indices": pointer(indices), "out": pointer(out)}
        return _Lookup(**pointers, row_stride=rows.strides[0] // rows.itemsize, length=ids.shape[1]), out

    tokens, x = lookup(table, ids)
    places, residual = (_Lookup(), None) if position_table is None else lookup(position_table, positions)
    function(cuda_runtime.current_gpu(), table.dtype, width)(ids.size, tokens=tokens, positions=places)
    return x, residual


@functools.cache
def function(gpu: Gpu, dtype: np.dtype, width: int) -> launch.Function:
    macros = {"element": dtype.name, "width": width, "pack": math.gcd(width, 16 // dtype.itemsize)}
    program = Program.of("layers/embedding.cu", gpu.architecture, threads=_THREADS, **macros)
    return launch.Function(program, "embed", _THREADS, pdl=True)
