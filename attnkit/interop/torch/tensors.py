"""Tensors as NumPy or CuPy arrays over the same memory, and PyTorch's stream and allocator for our kernels."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from attnkit.device import cuda_runtime, launch
from attnkit.device.arrays import Array
from attnkit.device.formats import BFLOAT16, DTYPES
from attnkit.interop.symbols import as_dtype

_INTEGERS = ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
NAMES = {getattr(torch, name): name for name in (*DTYPES, *_INTEGERS)}
_NUMPY_DTYPES = {dtype: as_dtype(name) for dtype, name in NAMES.items()}
_METADATA = ["dtype", "device", "shape", "ndim", "dim", "size", "numel", "__len__", "is_floating_point", "is_cuda"]
# `torch.compile` asks these of each input.
_METADATA += ("layout", "stride", "storage_offset", "untyped_storage", "_base", "_is_view", "is_conj", "is_neg")
_METADATA += ("requires_grad", "grad", "grad_fn", "is_leaf", "is_nested", "is_sparse", "is_meta", "is_mkldnn")
_METADATA += ("is_quantized",)


@torch.compiler.assume_constant_result
def is_metadata(function: Any) -> bool:
    """Whether it tells of a tensor's shape, dtype or device, or the like, and reads none of its values."""
    name = getattr(function, "__name__", "")
    return (function.__self__.__name__ if name == "__get__" else name) in _METADATA


def as_array(tensor: Tensor) -> Array:
    if (dtype := _NUMPY_DTYPES.get(tensor.dtype)) is None:
        raise TypeError(f"attnkit takes no tensor of {tensor.dtype}; its floats are {', '.join(DTYPES)}")
    if tensor.is_neg() or tensor._is_zerotensor():  # its memory does not hold its values
        tensor = tensor.clone()
    if not tensor.is_cuda:
        return _on_host(tensor, dtype)
    cupy = cuda_runtime.real_cupy()
    cuda = cupy.cuda
    if tensor.is_contiguous():  # the usual case has no time to spare
        memory = cuda.UnownedMemory(tensor.data_ptr(), tensor.nbytes, tensor, tensor.get_device())
        return cupy.ndarray(tuple(tensor.shape), dtype, cuda.MemoryPointer(memory, 0))
    storage, size = tensor.untyped_storage(), dtype.itemsize
    memory = cuda.UnownedMemory(storage.data_ptr(), storage.nbytes(), tensor, tensor.get_device())
    pointer = cuda.MemoryPointer(memory, tensor.storage_offset() * size)
    return cupy.ndarray(tuple(tensor.shape), dtype, pointer, tuple([stride * size for stride in tensor.stride()]))


def _on_host(tensor: Tensor, dtype: Any) -> Array:
    if not tensor.is_cpu:
        raise ValueError(f"a tensor must be on the CPU or a CUDA GPU; this one is on {tensor.device}")
    plain = tensor.detach()
    return plain.view(torch.int16).numpy().view(dtype) if dtype == BFLOAT16 else plain.numpy()


def running_beside(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    """A context in which our kernels use that tensor's GPU, PyTorch's current stream there, and its allocator."""
    if not tensor.is_cuda:
        return contextlib.nullcontext()
    gpu_id = tensor.get_device()
    return _with_torchs_resources(gpu_id) if gpu_id == cuda_runtime.current_gpu_id() else _on_another_gpu(gpu_id)


def _with_torchs_resources(gpu_id: int) -> contextlib.AbstractContextManager[object]:
    def allocate(size: int) -> tuple[int, Tensor]:
        memory = torch.empty(size, dtype=torch.uint8, device=gpu_id)
        return memory.data_ptr(), memory

    return launch.using(torch._C._cuda_getCurrentRawStream(gpu_id), allocate)


@contextlib.contextmanager
def _on_another_gpu(gpu_id: int) -> Iterator[None]:
    with cuda_runtime.using(gpu_id), _with_torchs_resources(gpu_id):
        yield
