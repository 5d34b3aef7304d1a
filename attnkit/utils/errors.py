"""The exceptions that attnkit adds to Python's own."""


class UnsupportedError(RuntimeError):
    """The arguments are valid, but this stage or this machine cannot run the call. The message says what can.

    Examples:
        >>> import numpy as np, attnkit
        >>> q = k = v = np.zeros((32, 16), np.float32)
        >>> attnkit.attention(q, k, v, softcap=30, stage="cpu.naive")
        Traceback (most recent call last):
        attnkit.utils.errors.UnsupportedError: cpu.naive cannot run: ... Stages that can: cpu.parallel, cpu.simd
    """


class KernelError(RuntimeError):
    """The emulator has found a fault in a CUDA kernel, such as a race. The message has its source lines and threads.

    Examples:
        >>> import numpy as np, attnkit
        >>> racy = attnkit.lab.kernel('''
        ... #include "attnkit.cuh"
        ... extern "C" __global__ __launch_bounds__(64) void forward(const Params p) {
        ...   __shared__ float values[64];
        ...   values[threadIdx.x] = threadIdx.x;  // __syncthreads() should follow
        ...   p.out.of(0, 0)(threadIdx.x, 0) = values[63 - threadIdx.x];
        ... }''')
        >>> q = k = v = np.zeros((64, 1), np.float32)
        >>> with attnkit.lab.emulator():
        ...     attnkit.attention(q, k, v, stage=racy)
        Traceback (most recent call last):
        attnkit.utils.errors.KernelError: a race on shared memory...
    """


class CompileError(RuntimeError):
    """A CUDA source does not compile, or lacks a kernel that it must define. The message has its file and any line.

    Examples:
        >>> import numpy as np, attnkit
        >>> broken = attnkit.lab.kernel('extern "C" __global__ void forward() { misspelt(); }')
        >>> q = k = v = np.zeros((64, 1), np.float32)
        >>> with attnkit.lab.emulator():
        ...     attnkit.attention(q, k, v, stage=broken)
        Traceback (most recent call last):
        attnkit.utils.errors.CompileError: ...identifier "misspelt" is undefined...
    """
