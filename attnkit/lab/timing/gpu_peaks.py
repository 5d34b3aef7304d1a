"""The GPU's bandwidth and the peak of each of its units, measured with cuda_src/tools/peaks.cu."""

import functools

import numpy as np

from attnkit.device import cuda_runtime, launch
from attnkit.device.cuda_compiler import Program
from attnkit.device.cuda_runtime import Gpu
from attnkit.device.formats import FLOAT16
from attnkit.gpu.codegen import wgmma
from attnkit.lab.timing import meters

_THREADS, _STEPS, _BLOCKS_PER_MULTIPROCESSOR = 256, 1024, 8
# A thread's share of the operations in one step of each kernel.
_FLOPS = {"float32": 16 * 2, "float64": 16 * 2, "mma": 8 * 2 * 16 * 8 * 16 // 32, "wgmma": 2 * 64 * 256 * 16 // 128}
_FLOPS["wgmma_8_bit"] = 2 * _FLOPS["wgmma"]
_HELD_CYCLES = 2**21  # about a millisecond


def program(gpu: Gpu) -> Program:
    (name, of_16_bits), (_, of_8_bits) = wgmma.header(FLOAT16, 256), wgmma.header_of_8_bits(256)
    shapes = name, of_16_bits + of_8_bits
    return Program.of("tools/peaks.cu", gpu.own_architecture, shapes, threads=_THREADS, steps=_STEPS)


@functools.cache
def bytes_per_second(gpu_id: int) -> float:
    gpu = cuda_runtime.current_gpu()
    data = cuda_runtime.cupy().empty(min(2**31, gpu.memory_bytes // 2**27 * 2**23), np.uint8)
    data.fill(0x5A)
    return data.size / _seconds("read_memory", words=data.data.ptr, count=data.size // 16, sink=data.data.ptr)


@functools.cache
def flops_per_second(gpu_id: int, unit: str) -> float:
    sink, blocks = cuda_runtime.cupy().empty(1, np.float64), _blocks()
    return blocks * _THREADS * _STEPS * _FLOPS[unit] / _seconds(f"peak_{unit}", sink=sink.data.ptr)


def hold() -> None:
    """Keeps the GPU busy for a moment, so that what is queued next runs back to back however slow the host is."""
    launch.Function(program(cuda_runtime.current_gpu()), "hold", 1)(1, cycles=_HELD_CYCLES)


def _blocks() -> int:
    return cuda_runtime.current_gpu().multiprocessors * _BLOCKS_PER_MULTIPROCESSOR


def _seconds(name: str, **arguments: int) -> float:
    function = launch.Function(program(cuda_runtime.current_gpu()), name, _THREADS)
    return meters.min_seconds(functools.partial(function, _blocks(), **arguments), "gpu")
