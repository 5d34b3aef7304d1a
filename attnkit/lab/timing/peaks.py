"""What could limit an implementation: the peak of its unit, the memory's bandwidth, or the cost of making a call."""

import statistics
from typing import Any

import numpy as np

from attnkit.core.problem import MAX_DECODED_QUERIES
from attnkit.cpu.stages import CpuSimd, CpuStage
from attnkit.custom.function import Function
from attnkit.device import cuda_compiler, cuda_runtime, launch
from attnkit.device.formats import acc_dtype
from attnkit.dispatch import plans
from attnkit.gpu.codegen import wgmma
from attnkit.lab.results.records import KernelTime, Peaks, Result
from attnkit.lab.timing import costs, gpu_peaks, meters
from attnkit.lab.timing.implementations import Implementation
from attnkit.lab.workloads import specs
from attnkit.lab.workloads.specs import Task
from attnkit.utils.errors import UnsupportedError

_ROUNDS = 3
_LONG_SECONDS = 0.02  # such a call varies so little that one round will do
_UNIT_NAMES = {"float32": "float32 cores", "float64": "float64 cores", "mma": "mma.sync", "wgmma": "wgmma"}
_UNIT_NAMES["wgmma_8_bit"] = "8-bit wgmma"


def add(impl: Implementation, task: Task, call: meters.Call, result: Result) -> None:
    """Gives the result its peaks and, on a GPU, the time of each kernel that it launches through attnkit."""
    problem, traffic = task.problem, modelled_bytes(impl, task, result.least_bytes)
    if isinstance(impl.stage, Function):  # its code is unknown, but what it allocates is at least written and read
        traffic += costs.of_passes([(2, result.extra_bytes or 0)], problem.device)
    if problem.device == "cpu":
        found = _of_cpu(_threads(impl), problem.acc_dtype, traffic)
        result.roof = found._replace(overhead_seconds=_seconds_of_tiny_call(impl, task))
        return
    launches, times = _time_kernels(call, rounds := _ROUNDS if result.seconds < _LONG_SECONDS else 1)
    # Kernels that cannot be seen from here are held to the best unit. The baseline computes 16-bit inputs in float32.
    unit, products = _best_unit(problem.acc_dtype if impl.kind == "baseline" else problem.dtype), 1
    if launches:
        longest = launches[max(range(len(times)), key=lambda i: times[i].seconds)].function.program
        ptx = cuda_compiler.build(longest).ptx
        unit = "wgmma" if "wgmma.mma" in ptx else "mma" if "mma.sync" in ptx else problem.acc_dtype.name
        products = 3 if unit == "mma" and problem.dtype.itemsize == 4 else 1  # float32 takes three 16-bit products
    if impl.is_approximate and not problem.few_queries:  # even on short calls, where quantizing takes longer
        unit = "wgmma_8_bit"
    result.roof = _of_gpu(unit, traffic, products)._replace(overhead_seconds=_seconds_to_queue(call, rounds))
    result.kernels = times


def best(device: str, dtype: np.dtype, traffic: int) -> Peaks:
    """The peaks of the whole device, with its best unit for that dtype."""
    if device == "gpu":
        return _of_gpu(_best_unit(dtype), traffic)
    return _of_cpu(meters.cpu_threads(), acc_dtype(dtype), traffic)


def _of_gpu(unit: str, traffic: int, products: int = 1) -> Peaks:
    gpu_id, name = cuda_runtime.current_gpu_id(), _UNIT_NAMES[unit]
    rates = gpu_peaks.flops_per_second(gpu_id, unit) / products, gpu_peaks.bytes_per_second(gpu_id)
    return Peaks(f"{name} / {products}" if products > 1 else name, *rates, traffic, 0.0)


def _of_cpu(threads: int, dtype: np.dtype, traffic: int) -> Peaks:
    from attnkit.lab.timing import cpu_peaks

    unit = f"{dtype} vectors, {threads} {'cores' if threads > 1 else 'core'}"
    return Peaks(unit, cpu_peaks.flops_per_second(threads, dtype), cpu_peaks.bytes_per_second(threads), traffic, 0.0)


def modelled_bytes(impl: Implementation, task: Task, min_bytes: int) -> int:
    problem, tiles = task.problem, dict[str, Any]()
    if impl.stage and not task.cache:
        tiles |= plans.find(impl.stage, problem).configuration(problem, task.operands)
    workers = cuda_runtime.current_gpu().multiprocessors if problem.device == "gpu" else tiles.get("threads", 1)
    return min_bytes + costs.excess_bytes(impl, task, tiles.get("block_q"), workers)


def _best_unit(dtype: np.dtype) -> str:
    capability = cuda_runtime.current_gpu().capability
    if capability < 80 or dtype.itemsize > 2:
        return acc_dtype(dtype).name
    return "wgmma" if capability == wgmma.CAPABILITY else "mma"


def _time_kernels(call: meters.Call, count: int) -> tuple[list[launch.Launch], list[KernelTime]]:
    """The launches of one call, and the median time of each over `count` calls."""
    cuda, rounds = cuda_runtime.cupy().cuda, list[list[Any]]()

    def timed(each: launch.Launch) -> None:
        with meters.Stopwatch("gpu") as watch:
            each.start()
        rounds[-1].append((each, watch))

    for _ in range(count):
        rounds.append([])
        meters.rest()
        gpu_peaks.hold()
        with launch.watching(timed):
            call()
        cuda.get_current_stream().synchronize()
    times = [
        KernelTime(marks[0][0].function.name, statistics.median(watch.seconds for _, watch in marks))
        for marks in zip(*rounds, strict=False)
    ]
    return [each for each, _ in rounds[0]], times


def _seconds_to_queue(call: meters.Call, rounds: int) -> float:
    """The host's time for one call, with the GPU idle."""
    seconds = []
    for _ in range(rounds):
        seconds.append(meters.seconds_per_call(call, "cpu"))
        cuda_runtime.cupy().cuda.get_current_stream().synchronize()
    return min(seconds)


def _threads(impl: Implementation) -> int:
    if isinstance(impl.stage, CpuStage):
        return impl.stage.max_threads() if isinstance(impl.stage, CpuSimd) else 1
    return meters.cpu_threads(impl.threads)


def _seconds_of_tiny_call(impl: Implementation, task: Task) -> float:
    """A CPU call's overhead: its time on the fewest rows that are not decoded."""
    corner = task.corner(MAX_DECODED_QUERIES + 1)
    try:
        call = impl.prepare(specs.task(corner, task.d_out is not None, causal=task.problem.causal))
        return min(meters.seconds_per_call(call, "cpu") for _ in range(1 + _ROUNDS))
    except UnsupportedError:
        return 0.0
