"""Put each argument where a kernel can read it, in the type that it reads, without synchronising."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import DTypeLike

from attnkit.core.problem import PER_SEQUENCE, Operands, Problem, per_sequence
from attnkit.device import cuda_runtime, launch, structs
from attnkit.device.arrays import Array, copy_bytes, is_misaligned
from attnkit.device.cuda_compiler import Program
from attnkit.device.cuda_runtime import Gpu
from attnkit.gpu.abi.tensors import WIDEST
from attnkit.variants.table import DeviceCopies

_UPLOAD_WORDS = 256
_UPLOAD_BYTES = 8 * _UPLOAD_WORDS
_MAX_BYTES_AS_ARGUMENTS = 2**16
_Upload = structs.struct("tools/upload.cu", "Values", COUNT=_UPLOAD_WORDS)
_NUMBERS = {bool, int, float}
_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)


def readable(problem: Problem, operands: Operands) -> Operands:
    """The arrays beside q, k, v and out, on the GPU and in the types that kernels read."""
    # Integers that the host has not seen have been staged already, by gpu/invalid.py.
    changed = _per_sequence(operands) if problem.has_per_sequence_arrays and not problem.unchecked else {}
    if operands.indices is not None:
        changed |= plain_integers([("indices", operands.indices)])
    if problem.variant:
        if operands.bias is not None:
            changed["bias"] = _aligned(operands.bias)
        if operands.mask is not None:
            changed["mask"] = _aligned(operands.mask)
        if operands.sinks is not None:
            changed["sinks"] = contiguous(
                operands.sinks, problem.dtype if operands.sinks.dtype == problem.dtype else problem.acc_dtype
            )
        if not _NUMBERS.issuperset(map(type, operands.arguments)):
            changed["arguments"] = tuple([_argument(x, problem) for x in operands.arguments])
    return replace(operands, **changed) if changed else operands


def aligned_copies(operands: Operands) -> dict[str, Array]:
    """Copies of those of q, k, v and out whose elements straddle their natural boundaries."""
    tensors = {"q": operands.q, "k": operands.k, "v": operands.v, "out": operands.out}
    return {name: plain_copy(array) for name, array in tensors.items() if array is not None and is_misaligned(array)}


def _aligned(array: Array) -> Array:
    return _upload(array)[0] if isinstance(array, np.ndarray) else plain_copy(array) if is_misaligned(array) else array


def with_plain_integers(operands: Operands) -> Operands:
    return replace(operands, **changed) if (changed := _per_sequence(operands)) else operands


def _per_sequence(operands: Operands) -> dict[str, Any]:
    return plain_integers(zip(PER_SEQUENCE, per_sequence(operands), strict=True))


def plain_integers(named: Iterable[tuple[str, Array | None]]) -> dict[str, Any]:
    """Replacements for those that are not yet contiguous int32 or int64 on the GPU. A page table must be int32."""
    changed, on_host = {}, {}
    for name, array in named:
        if array is None:
            continue
        if (dtype := array.dtype) != _INT32 and (dtype != _INT64 or name == "page_table"):
            array = changed[name] = _saturated(array, _INT32 if name == "page_table" else _INT64)
        if isinstance(array, np.ndarray):
            on_host[name] = array
        elif not array.flags.c_contiguous or array.data.ptr % array.itemsize:
            changed[name] = plain_copy(array)
    if on_host:
        changed.update(zip(on_host, _upload(*on_host.values()), strict=True))
    return changed


def _saturated(integers: Array, dtype: np.dtype) -> Array:
    """A number too large for `dtype` must stay out of range, where a plain conversion could wrap it back in."""
    on_host = isinstance(integers, np.ndarray)
    if not np.can_cast(integers.dtype, dtype):
        limits = [integers.dtype.type(x) for x in (-(integers.dtype.kind == "i"), np.iinfo(dtype).max)]
        clipped = None if on_host else launch.scratch(integers.shape, integers.dtype)
        integers = (integers if on_host else contiguous(integers, integers.dtype)).clip(*limits, out=clipped)
    return integers.astype(dtype) if on_host else contiguous(integers, dtype)


def _argument(value: Any, problem: Problem) -> Any:
    if type(value) in _NUMBERS:
        return value
    if isinstance(value, DeviceCopies):
        return launch.kept_for_graphs(value.on(problem.gpu_id))
    return contiguous(value, value.dtype)


def plain_copy(array: Array) -> Array:
    copy = launch.scratch(array.shape, array.dtype)
    copy_bytes(copy, array)
    return copy


def contiguous(values: Array, dtype: DTypeLike) -> Array:
    """`values` as a contiguous, aligned array of `dtype` on the GPU. They may lie on either device."""
    if isinstance(values, np.ndarray):
        return _upload(values.astype(dtype, copy=False))[0]
    if is_misaligned(values):
        values = plain_copy(values)
    if values.dtype == dtype and values.flags.c_contiguous:
        return values
    converted = launch.scratch(values.shape, dtype)
    converted[...] = values
    return converted


@functools.cache
def upload_function(gpu: Gpu) -> launch.Function:
    return launch.Function(
        Program.of("tools/upload.cu", gpu.architecture, count=_UPLOAD_WORDS), "upload", _UPLOAD_WORDS
    )


def _upload(*arrays: np.ndarray) -> list[Array]:
    """Contiguous copies on the GPU. Small ones travel together as a kernel's argument, which a graph can capture."""
    cupy, content, starts = cuda_runtime.cupy(), b"", []
    if sum([x.nbytes for x in arrays]) > _MAX_BYTES_AS_ARGUMENTS:
        return [_upload(x)[0] for x in arrays] if len(arrays) > 1 else [_copied(arrays[0])]
    for array in arrays:
        starts.append(len(content))
        content += array.tobytes() + bytes(-array.nbytes % WIDEST)
    content += bytes(-len(content) % _UPLOAD_BYTES)
    upload, memory = upload_function(cuda_runtime.current_gpu()), launch.scratch(len(content), np.uint8).data
    for start in range(0, len(content), _UPLOAD_BYTES):
        upload(1, target=memory.ptr + start, values=_Upload.from_buffer_copy(content, start))
    return [cupy.ndarray(x.shape, x.dtype, memory + start) for x, start in zip(arrays, starts, strict=True)]


def _copied(values: np.ndarray) -> Array:
    """From page-locked memory CuPy would copy later, when the caller may have changed the array."""
    cupy = cuda_runtime.cupy()
    is_pinned = cupy.cuda.pinned_memory.is_memory_pinned(values.ctypes.data)
    return cupy.asarray(values.copy() if is_pinned else np.asarray(values, order="C"))
