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
# Under this share of its ceiling, a result could double its speed and meet neither peak. So they are not its limit.
_NEAR_CEILING = 0.5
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
    """One implementation's time, error and memory on one workload: a row of the benchmark's table.

    The fields are named as in a saved run.

    Attributes:
        name: The stage, baseline or rival, with any settings, such as "gpu.flash:block_q=64".
        kind: "stage" (ours or yours), "baseline" (plain NumPy or CuPy) or "rival" (another library).
        device: "cpu" or "gpu".
        dtype: The name of the inputs' dtype.
        shape: A named tuple of `batch`, `heads`, `kv_heads`, `q_len`, `kv_len`, `dim` and `v_dim`.
        causal: Whether the causal mask was applied.
        options: A label for each other option of the call.
        flops: The operations in the matrix products, counting only the query-key pairs that are not masked.
        least_bytes: The bytes moved if each input is read once and each output is written once.
        backward: Whether the backward pass was timed, and not the forward pass.
        round_seconds: The time of one call, in each round.
        extra_bytes: The peak memory allocated beyond the inputs and outputs, or None if it was not measured.
        error: The largest absolute difference from the float64 reference.
        allowed_error: The largest `error` that passes.
        error_is_rms: Whether those two are relative RMS errors instead, as they are for 8-bit kernels.
        checked: False if the error was not judged, as for a rival's dropout.
        skipped: Why it did not run, or None if it did.
        kernels: The `name` and `seconds` of each GPU kernel of a call, or of each kind of layer in a model.
        roof: The roofline's inputs, or None: the arithmetic `unit`, its measured `flops_per_second`, main memory's
            measured `bytes_per_second`, the call's `modelled_bytes` of traffic, and its `overhead_seconds`.
        workload_digest: A hash of the workload, by which `Run.against` pairs results. Release 0.1.0 saved none.

    Examples:
        >>> from attnkit import lab
        >>> (result,) = lab.compare("numpy", seq_len=32, num_heads=1, head_dim=8, num_runs=1).results
        >>> result.name, result.kind, result.shape.q_len, result.flops, result.passed
        ('numpy', 'baseline', 32, 32768, True)
    """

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
    round_seconds: list[float] = field(default_factory=list)
    extra_bytes: int | None = None
    error: float = math.nan
    allowed_error: float = math.nan
    error_is_rms: bool = False
    checked: bool = True
    skipped: str | None = None
    kernels: list[KernelTime] = field(default_factory=list)
    roof: Peaks | None = None
    workload_digest: str | None = None

    @property
    def seconds(self) -> float:
        """The time of one call: the median of `round_seconds`, or NaN if it was skipped.

        Examples:
            >>> from attnkit import lab
            >>> (result,) = lab.compare("numpy", seq_len=32, num_runs=1).results
            >>> result.round_seconds == [result.seconds]
            True
        """
        return statistics.median(self.round_seconds) if self.round_seconds else math.nan

    @property
    def wrong(self) -> bool:
        """Whether it was checked and its error is over the limit, or is NaN.

        Examples:
            >>> from attnkit import lab
            >>> lab.compare(lambda q, k, v: v, seq_len=32, num_runs=1).results[0].wrong
            True
        """
        return self.skipped is None and self.checked and not Verdict(self.error, self.allowed_error).passed

    @property
    def passed(self) -> bool | None:
        """Whether its error is within the limit. It is None if the result was skipped or not checked.

        Examples:
            >>> from attnkit import lab
            >>> run = lab.compare(["numpy", "cpu.naive"], seq_len=32, backward=True, num_runs=1)
            >>> [result.passed for result in run.results]  # plain NumPy has no backward pass
            [None, True]
        """
        return not self.wrong if self.checked and not self.skipped else None

    def in_words(self, error: float) -> str:
        """Formats an error as the tables do.

        Args:
            error: Usually this result's `error` or `allowed_error`.

        Returns:
            The number in scientific notation, or as a percentage if `error_is_rms`.

        Examples:
            >>> from attnkit import lab
            >>> (result,) = lab.compare("numpy", seq_len=32, num_runs=1).results
            >>> result.in_words(0.00000123)
            '1.2e-06'
        """
        return f"{error:.1%} RMS" if self.error_is_rms else f"{error:.1e}"

    @property
    def workload(self) -> tuple[Any, ...]:
        """A hashable key that is equal for the results in one table of a run.

        Examples:
            >>> from attnkit import lab
            >>> run = lab.compare(["numpy", "cpu.naive"], seq_len=[32, 48], num_runs=1)
            >>> len(run.results), len({result.workload for result in run.results})
            (4, 2)
        """
        return *_basics(self), tuple(self.options), self.workload_digest or self.flops

    def has_workload_of(self, other: "Result") -> bool:
        """Tells whether two results timed the same work, so that their times can be compared.

        Args:
            other: A result of this run or of another.

        Returns:
            Whether the device, dtype, shape, pass and digest agree. If either has no digest, the options' labels,
            `flops` and `least_bytes` are compared in its place.

        Examples:
            >>> from attnkit import lab
            >>> short, long = lab.compare("numpy", seq_len=[32, 48], num_runs=1).results
            >>> short.has_workload_of(short), short.has_workload_of(long)
            (True, False)
        """
        if self.workload_digest and other.workload_digest:
            return (_basics(self), self.workload_digest) == (_basics(other), other.workload_digest)
        return (_basics(self), _labels_and_counts(self)) == (_basics(other), _labels_and_counts(other))

    @property
    def facts(self) -> list[str]:
        """The workload in words, as in the heading of its table.

        Examples:
            >>> from attnkit import lab
            >>> (result,) = lab.compare("numpy", seq_len=32, num_runs=1).results
            >>> result.facts
            ['float32', 'batch 1', 'heads 8', 'length 32', 'dim 64']
        """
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
        """What limits its speed, or None if it has no `roof`.

        It is "launch" if making the call takes most of the time, and "neither" if `share_of_ceiling` is under a half.
        Otherwise it is "memory" or "compute", whichever peak sets the ceiling.

        Examples:
            >>> from attnkit import lab
            >>> (result,) = lab.compare("numpy", seq_len=32, num_runs=1).results
            >>> result.round_seconds = [1.0]  # as if a call took a whole second
            >>> result.bound
            'neither'
        """
        if not self.roof:
            return None
        if self.roof.overhead_seconds >= _OVERHEAD_SHARE[self.device] * self.seconds:
            return "launch"
        if (share := self.share_of_ceiling) is not None and share < _NEAR_CEILING:
            return "neither"
        return "memory" if self.roof.memory_seconds > self.flops / self.roof.flops_per_second else "compute"

    @property
    def share_of_ceiling(self) -> float | None:
        """Its speed as a fraction of the roofline's height at its FLOPs per byte, or None if it has no `roof`.

        Examples:
            >>> from attnkit import lab
            >>> (result,) = lab.compare("numpy", seq_len=32, num_runs=1).results
            >>> result.round_seconds = [1.0]  # as if a call took a whole second
            >>> result.share_of_ceiling < 0.01
            True
        """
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
