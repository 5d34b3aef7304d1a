"""Describe an array to Hopper's copy engine, the tensor memory accelerator (TMA)."""

import ctypes
import functools

import numpy as np

from attnkit.arrays import Array

TENSOR_MAP = np.dtype([("opaque", "V128")])
UNUSED = (bytes(128),)
_PANEL_COLUMNS = 64  # 128 bytes of 16-bit elements, the width of the swizzle


def can_describe(array: Array) -> bool:
    """For an array whose rows are contiguous and 16-byte aligned: whether TMA can take its strides."""
    return all(0 <= stride < 2**40 for size, stride in zip(array.shape, array.strides, strict=True) if size > 1)


def encode(array: Array, rows: int) -> tuple[bytes]:
    """A map of a four-axis, 16-bit array for copies of `rows` x 64. What lies outside the array reads as 0."""
    return _encode(array.data.ptr, array.shape, array.strides, rows)


@functools.lru_cache(maxsize=1024)
def _encode(address: int, shape: tuple[int, ...], strides: tuple[int, ...], rows: int) -> tuple[bytes]:
    from cuda.bindings import driver

    outer_strides = [stride if size > 1 else 16 for size, stride in zip(shape[:3], strides, strict=False)]
    status, tensor_map = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        len(shape),
        address,
        [driver.cuuint64_t(size) for size in reversed(shape)],
        [driver.cuuint64_t(stride) for stride in reversed(outer_strides)],
        [driver.cuuint32_t(size) for size in (_PANEL_COLUMNS, rows, 1, 1)],
        [driver.cuuint32_t(1)] * len(shape),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the driver gave {status.name} for a tensor map of shape {shape}, strides {strides}")
    return (ctypes.string_at(tensor_map.getPtr(), TENSOR_MAP.itemsize),)
