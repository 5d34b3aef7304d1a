"""What the benchmark measures, and on which machine."""

import importlib.metadata
import math
import os
import platform
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from attnkit.device import cuda_runtime, machine
from attnkit.utils.version import __version__
from attnkit.verify.accuracy import Verdict
from attnkit.verify.cases import Shape

_T = TypeVar("_T")
_DEVICE_NAMES = {"cpu": "{name}, {threads} threads, {vectors}", "gpu": "{name}"}
# The share of a call's time from which its overhead is the limit. A GPU's kernels run while the next call is made.
_OVERHEAD_SHARE = {"cpu": 0.5, "gpu": 0.8}
# Release 0.1.0 labelled the gallery's functions with their option twice, and a function with no name gets it once.
_NAMELESS = {"mask_mod mask_mod": "mask_mod", "score_mod score_mod": "score_mod"}


class KernelTime(NamedTuple):
    name: str
    seconds: float


class Peaks(NamedTuple):
    """The measured peaks that a result is held against, its modelled memory traffic, and the cost of making a call."""

    unit: str
    flops_per_second: float
    bytes_per_second: float
    modelled_bytes: int
    overhead_seconds: float

    @property
    def memory_seconds(self) -> float:
        return self.modelled_bytes / self.bytes_per_second


@dataclass
class Result:
    """One implementation on one workload. The fields are named as in a saved run."""

    name: str
    kind: str
    device: str
    dtype: str
    shape: Shape
    causal: bool
    options: list[str]
    flops: int
    least_bytes: int
    backward: bool = False
    round_seconds: list[float] = field(default_factory=list)  # per call, in each round
    extra_bytes: int | None = None
    error: float = math.nan
    allowed_error: float = math.nan
    error_is_rms: bool = False  # the two are relative RMS errors, as for 8 bits, and not the largest
    checked: bool = True
    skipped: str | None = None
    kernels: list[KernelTime] = field(default_factory=list)
    roof: Peaks | None = None
    workload_digest: str | None = None  # see digests.py. The files of release 0.1.0 have none.

    @property
    def seconds(self) -> float:
        return statistics.median(self.round_seconds) if self.round_seconds else math.nan

    @property
    def wrong(self) -> bool:
        return self.skipped is None and self.checked and not Verdict(self.error, self.allowed_error).passed

    @property
    def passed(self) -> bool | None:
        return not self.wrong if self.checked and not self.skipped else None

    def in_words(self, error: float) -> str:
        """Its error, or the one that it is allowed."""
        return f"{error:.1%} RMS" if self.error_is_rms else f"{error:.1e}"

    @property
    def workload(self) -> tuple[Any, ...]:
        """What the results of one case have in common."""
        return *_basics(self), tuple(self.options), self.flops, self.workload_digest

    def has_workload_of(self, other: "Result") -> bool:
        """Whether another run's result is of the same work: by their digests, or else by their labels and counts."""
        if self.workload_digest and other.workload_digest:
            return (_basics(self), self.workload_digest) == (_basics(other), other.workload_digest)
        return (_basics(self), _labels_and_counts(self)) == (_basics(other), _labels_and_counts(other))

    @property
    def facts(self) -> list[str]:
        """The workload in words."""
        batch, heads, kv_heads, q_len, kv_len, dim, v_dim = self.shape
        return [
            self.dtype,
            f"batch {batch}",
            f"heads {heads}" if heads == kv_heads else f"heads {heads} on {kv_heads}",
            f"length {q_len}" if q_len == kv_len else f"length {q_len} x {kv_len}",
            f"dim {dim}" if dim == v_dim else f"dim {dim} and {v_dim}",
            *(["causal"] if self.causal else []),
            *self.options,
            *(["backward"] if self.backward else []),
        ]

    @property
    def bound(self) -> str | None:
        """What limits it: "launch", "memory" or "compute"."""
        if not self.roof:
            return None
        if self.roof.overhead_seconds >= _OVERHEAD_SHARE[self.device] * self.seconds:
            return "launch"
        return "memory" if self.roof.memory_seconds > self.flops / self.roof.flops_per_second else "compute"

    @property
    def share_of_ceiling(self) -> float | None:
        """Its speed over the best that the peaks allow."""
        if not self.roof:
            return None
        return max(self.roof.memory_seconds, self.flops / self.roof.flops_per_second) / self.seconds


def grouped(items: Iterable[_T], key: Callable[[_T], Any]) -> dict[Any, list[_T]]:
    """The items by key, with the keys in the order in which they first come."""
    groups: dict[Any, list[_T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def marked(text: str, *results: Result) -> str:
    """`text`, with a warning after it if any of the results is wrong."""
    return f"{text} WRONG" if any(result.wrong for result in results) else text


def _basics(result: Result) -> tuple[Any, ...]:
    return result.device, result.dtype, result.shape, result.causal, result.backward


def _labels_and_counts(result: Result) -> tuple[list[str], int, int]:
    return sorted(_NAMELESS.get(label, label) for label in result.options), result.flops, result.least_bytes


def hardware(devices: list[str], threads: int) -> dict[str, Any]:
    from attnkit.cpu.intrinsics.vector import HOST

    cpu = {"name": machine.device_name("cpu"), "cores": os.cpu_count(), "threads": threads, "vectors": HOST.name}
    return {"cpu": cpu} | ({"gpu": cuda_runtime.current_gpu()._asdict()} if "gpu" in devices else {})


def device_names(found: dict[str, Any], devices: Iterable[str]) -> dict[str, str]:
    """Each of the devices in words, from what `hardware` found."""
    return {device: _DEVICE_NAMES[device].format(**found[device]) for device in devices}


def versions(devices: list[str]) -> dict[str, str]:
    found = {"attnkit": __version__, "python": platform.python_version()}
    found |= {name: importlib.metadata.version(name) for name in ("numpy", "numba", "scipy", "ml_dtypes")}
    if "gpu" in devices:
        cupy = cuda_runtime.cupy()
        found["cupy"] = cupy.__version__
        found["nvrtc"] = ".".join(map(str, cuda_runtime.nvrtc().nvrtcVersion()[1:]))
        found["cuda_driver"] = str(cupy.cuda.runtime.driverGetVersion())
    return found
