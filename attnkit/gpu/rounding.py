"""The host half of cuda_src/tools/round.cu, which is over twice as fast as CuPy's `astype`."""

import functools

import numpy as np

from attnkit.device import cuda_runtime, launch
from attnkit.device.arrays import Array
from attnkit.device.cuda_compiler import Program
from attnkit.device.cuda_runtime import Gpu
from attnkit.device.formats import FLOAT32, TENSOR_CORE_DTYPES
from attnkit.utils.sizes import ceil_div

MIN_SIZE = 2**22  # under it, the gain would not be worth compiling a kernel for
_THREADS, _PER_THREAD = 256, 4


@functools.cache
def function(gpu: Gpu, dtype: np.dtype) -> launch.Function:
    program = Program.of("tools/round.cu", gpu.architecture, element=dtype.name, threads=_THREADS)
    return launch.Function(program, "round_floats", _THREADS)


def suits(array: Array, dtype: np.dtype) -> bool:
    """For a contiguous array on the GPU."""
    return array.dtype == FLOAT32 and dtype in TENSOR_CORE_DTYPES and array.size > MIN_SIZE and array.data.ptr % 16 == 0


def rounded(array: Array, dtype: np.dtype) -> Array:
    result, round_floats = cuda_runtime.cupy().ndarray(array.shape, dtype), function(cuda_runtime.current_gpu(), dtype)
    blocks = ceil_div(array.size, _THREADS * _PER_THREAD)
    round_floats(blocks, source=array.data.ptr, target=result.data.ptr, count=array.size)
    return result
