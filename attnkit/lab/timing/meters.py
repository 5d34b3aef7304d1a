"""Time and memory of a call, on either device."""

import time
import tracemalloc
from collections.abc import Callable
from typing import Any

from attnkit.cpu.host import scratch
from attnkit.cpu.stages import CpuParallel
from attnkit.device import cuda_runtime
from attnkit.utils.errors import UnsupportedError

Call = Callable[..., Any]  # gives the result, or the three gradients
Round = Callable[[Call, str, float], float]  # (call, device, estimated seconds) to measured seconds

_REST = 0.03  # seconds
_GPU_LAUNCHES = 8
_PEAK_ROUNDS = 4
_ROUND_SECONDS = {"cpu": 0.05, "gpu": 0.25}


def refuse_emulator(devices: list[str]) -> None:
    if "gpu" in devices and cuda_runtime.is_emulating():
        raise UnsupportedError("the emulator cannot tell how long a GPU would take; lab.count says what a kernel does")


class Stopwatch:
    """Times what is done or queued inside it. Only reading `seconds` waits for a GPU."""

    def __init__(self, device: str) -> None:
        self._events = [cuda_runtime.cupy().cuda.Event() for _ in range(2)] if device == "gpu" else []

    def __enter__(self) -> "Stopwatch":
        if self._events:
            self._events[0].record()
        self._start = time.perf_counter()
        return self

    def __exit__(self, *error: object) -> None:
        self._end = time.perf_counter()
        if self._events:
            self._events[1].record()

    @property
    def seconds(self) -> float:
        if not self._events:
            return self._end - self._start
        self._events[1].synchronize()
        return cuda_runtime.cupy().cuda.get_elapsed_time(*self._events) / 1000


def seconds_per_call(call: Call, device: str, count: int = 1, untimed: int = 0) -> float:
    watch = Stopwatch(device)
    for _ in range(untimed):
        call()
    with watch:
        for _ in range(count):
            call()
    return watch.seconds / count


def rest() -> None:
    """Lets a GPU's power recover, and the last implementation's threads stop spinning."""
    time.sleep(_REST)


def one_round(call: Call, device: str, estimate: float) -> float:
    """Seconds per call, after a rest: over 8 calls on the GPU and 50 ms of them on the CPU, or fewer slow ones."""
    count = max(1, round(_ROUND_SECONDS[device] / estimate))
    rest()
    untimed = 1 if count > 1 else 0  # that call wakes the threads, or fills the GPU's queue
    return seconds_per_call(call, device, min(count, _GPU_LAUNCHES) if device == "gpu" else count, untimed)


def sustained_round(call: Call, device: str, estimate: float) -> float:
    """Seconds per call with no rest, in the second half of a round so long that a GPU meets its power limit."""
    count = max(1, round(_ROUND_SECONDS["gpu"] / estimate))
    return seconds_per_call(call, device, count, untimed=count)


def wall_round(call: Call, device: str, estimate: float) -> float:
    """One call's time by the host's clock, from an idle device until that has finished the call's work."""
    wait = cuda_runtime.cupy().cuda.Device().synchronize if device == "gpu" else lambda: None
    wait()
    return seconds_per_call(lambda: (call(), wait()), "cpu")


def min_seconds(call: Call, device: str) -> float:
    """Seconds per call in the best of a few rounds, for measuring a peak."""
    call()  # compiles
    estimate = seconds_per_call(call, device)
    return min(one_round(call, device, estimate) for _ in range(_PEAK_ROUNDS))


def extra_bytes(call: Call, device: str) -> int:
    """The peak memory that a call allocates through NumPy, Numba or CuPy, beyond its result."""
    if device == "cpu":
        tracemalloc.start()
        try:
            return -_bytes_of(call()) + tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    cuda = cuda_runtime.cupy().cuda
    pool = cuda.MemoryPool()  # a new one, so that all it ever holds is this call's
    with cuda.using_allocator(pool.malloc):
        extra = -_bytes_of(call()) + pool.total_bytes()
    cuda.Device().synchronize()
    pool.free_all_blocks()
    return extra


def _bytes_of(result: Any) -> int:
    return sum(array.nbytes for array in as_tuple(result))


def as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def cpu_threads(threads: int | None = None) -> int:
    """`threads`, or by default one for each core."""
    return CpuParallel(threads=threads).max_threads()


def release_memory(device: str) -> None:
    if device == "gpu":
        cuda_runtime.cupy().get_default_memory_pool().free_all_blocks()
    else:
        scratch.release()
