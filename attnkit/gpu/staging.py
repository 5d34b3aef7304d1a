"""Put the rare argument that a kernel cannot read where it can, without synchronising."""

import math

import numpy as np

from attnkit import cuda_runtime, launch
from attnkit.arrays import Array
from attnkit.cuda_compiler import Program
from attnkit.problem import Operands

_UPLOAD_COUNT = 512


def readable(operands: Operands) -> Operands:
    for name, array in zip(("q", "k", "v", "out"), operands[:4], strict=True):
        # A GPU faults on an element that straddles its natural boundary.
        if math.gcd(array.data.ptr, *array.strides) % array.itemsize:
            copy = launch.scratch(array.shape, array.dtype)
            copy_bytes(copy, array)
            operands = operands._replace(**{name: copy})
    for name in ("q_offsets", "kv_offsets"):
        if (offsets := getattr(operands, name)) is not None:
            operands = operands._replace(**{name: _device_integers(offsets)})
    return operands


def upload_kernel(capability: int) -> launch.Kernel:
    program = Program("common/upload.cu", f"sm_{capability}", (("COUNT", _UPLOAD_COUNT),))
    values = np.dtype([("at", np.int32, _UPLOAD_COUNT)])
    return launch.Kernel(program, "upload", (np.dtype(np.uint64), values))


def _device_integers(values: Array) -> Array:
    """One axis of integers, from either device, as contiguous int64 on the GPU."""
    if isinstance(values, np.ndarray):
        return _upload(values)
    if values.dtype == np.int64 and values.flags.c_contiguous:
        return values
    converted = launch.scratch(values.size, np.int64)
    converted[...] = values
    return converted


def _upload(values: np.ndarray) -> Array:
    """The values travel as kernel arguments, which a graph can capture, unlike a copy from the host."""
    kernel = upload_kernel(cuda_runtime.current_gpu().capability)
    chunks = np.pad(values.astype(np.int32), (0, -values.size % _UPLOAD_COUNT)).reshape(-1, _UPLOAD_COUNT)
    uploaded = launch.scratch(chunks.shape, np.int64)
    for target, chunk in zip(uploaded, chunks, strict=True):
        kernel.bind(1, (_UPLOAD_COUNT,), target.data.ptr, (chunk,))()
    return uploaded


def copy_bytes(target: Array, source: Array) -> None:
    def as_bytes(array: Array) -> Array:
        shape, strides = (*array.shape, array.itemsize), (*array.strides, 1)
        return cuda_runtime.cupy().ndarray(shape, np.uint8, array.data, strides)

    as_bytes(target)[...] = as_bytes(source)
