"""The planner: the workbench's keywords and the benchmark's flags both become a `Request`, and that a `Sweep`."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from attnkit.core.checks import check_flag, check_integer, check_number
from attnkit.core.problem import MAX_LENGTH
from attnkit.core.stage import Stage
from attnkit.custom.base import CustomStage, Origin
from attnkit.custom.declarations import dtype_names, listed
from attnkit.device import cuda_runtime
from attnkit.device.formats import DTYPES
from attnkit.lab.timing import implementations
from attnkit.lab.timing.implementations import Implementation
from attnkit.lab.timing.sweep import Sweep
from attnkit.lab.workloads import specs
from attnkit.lab.workloads.extras import Extras
from attnkit.lab.workloads.specs import Workload
from attnkit.utils.errors import UnsupportedError
from attnkit.verify.cases import Shape

MAX_WORKLOADS = 1000


class Sizes(NamedTuple):
    """The values of each size, of which every combination is run. None stands for the size of the queries."""

    dtype: Sequence[str]
    head_dim: Sequence[int]
    batch_size: Sequence[int]
    num_heads: Sequence[int]
    seq_len: Sequence[int]
    kv_heads: Sequence[int | None] = (None,)
    kv_len: Sequence[int | None] = (None,)


DEFAULTS = {
    "cpu": Sizes(["float32"], [64], [1], [8], [512, 2048]),
    "gpu": Sizes(["bfloat16", "float32"], [128], [4], [16], [1024, 4096]),
}
EMULATED_DEFAULTS = Sizes(["float16"], [64], [1], [2], [256])


class Request(NamedTuple):
    """The workloads that a user asked for. With `inputs` or a `grid`, only the dtype is read from `sizes`."""

    sizes: Mapping[str, Any]  # the fields of `Sizes` that were given
    extras: Callable[[Shape], Extras]
    causal: bool
    backward: bool
    sustained: bool = False
    inputs: tuple[Shape, list[np.ndarray]] | None = None
    grid: list[Workload] | None = None
    defaults: Mapping[str, Sizes] = DEFAULTS


def plan(
    request: Request, impls: list[Implementation], devices: list[str], threads: int | None, rounds: int, limit: float
) -> Sweep:
    """The checked sweep. All that can be known to be wrong before the run raises ValueError or TypeError here."""
    by_name: dict[str, Implementation] = {}
    for impl in impls:
        if impl.device not in devices:
            raise ValueError(f"{impl.name} runs on the {impl.device.upper()}, which this run does not use")
        if _origin(by_name.setdefault(impl.name, impl)) != _origin(impl):
            raise ValueError(f"two stages are called {impl.name}; give one a name, with lab.kernel(..., name=...)")
    workloads = [
        workload._replace(backward=request.backward, sustained=request.sustained)
        for device in devices
        for workload in _workloads(request, device, [impl.stage for impl in impls if impl.device == device])
    ]
    for workload in workloads:
        workload.check()
    return Sweep(devices, threads, rounds, workloads, list(by_name.values()), limit)


def _origin(impl: Implementation) -> Origin | None:
    return impl.stage.origin if isinstance(impl.stage, CustomStage) else None


def _workloads(request: Request, device: str, stages: list[Stage | None]) -> list[Workload]:
    if request.grid:
        found = [x for x in request.grid if x.device == device and not (request.backward and x.cached)]
    elif request.inputs:
        shape, saved = request.inputs
        found = [Workload(device, saved[0].dtype, shape, request.causal, request.extras(shape), saved)]
    else:
        defaults = EMULATED_DEFAULTS if device == "gpu" and cuda_runtime.is_emulating() else request.defaults[device]
        return _combinations(request, device, _fit(defaults, stages)._replace(**request.sizes))
    if dtypes := request.sizes.get("dtype"):
        found = [workload._replace(dtype=DTYPES[name]) for name in dict.fromkeys(dtypes) for workload in found]
    return [x for x in found if not (x.dtype == "float64" and x.cached and x.cached.quantized)]


def _fit(sizes: Sizes, stages: list[Stage | None]) -> Sizes:
    """The default sizes, cut to what custom stages declare, so that a draft needs no sizes."""
    for stage in stages:
        if isinstance(stage, CustomStage):
            dtypes, dims = stage.declared.dtypes, stage.declared.dims or sizes.head_dim
            sizes = sizes._replace(
                dtype=[each for each in sizes.dtype if each in dtypes] or dtypes[:1],
                head_dim=[each for each in sizes.head_dim if each in dims] or dims[:1],
            )
    return sizes


def _combinations(request: Request, device: str, sizes: Sizes) -> list[Workload]:
    if (count := math.prod(map(len, sizes))) > MAX_WORKLOADS:
        raise ValueError(f"these sizes make {count} workloads, and the limit is {MAX_WORKLOADS}")
    found = []
    for dtype, dim, batch, heads, length, kv_heads, kv_len in dict.fromkeys(itertools.product(*sizes)):
        shape = Shape(batch, heads, kv_heads or heads, length, kv_len or length, dim, dim)
        found.append(Workload(device, DTYPES[dtype], shape, request.causal, request.extras(shape)))
    return found


def choose_devices(wanted: str | None, named: Iterable[Implementation | Stage] = ()) -> list[str]:
    """The `wanted` device, or else those of the `named` stages, or else all that are here."""
    devices = [wanted] if wanted and wanted != "all" else sorted({each.device for each in named})
    missing = None if devices == ["cpu"] else cuda_runtime.what_is_missing()
    if missing and "gpu" in devices:
        raise UnsupportedError(f"{missing}. The emulator needs no GPU: it can verify a kernel and count what it does")
    return devices or (["cpu"] if missing or cuda_runtime.is_emulating() else ["cpu", "gpu"])


def from_keywords(
    stages: Any,
    num_runs: int = 5,
    time_limit: float = 60,
    /,
    *,
    inputs: Any = None,
    causal: bool = False,
    backward: bool = False,
    options_for: Callable[[Shape], Mapping[str, Any]] = lambda shape: {},
    **options: Any,
) -> Sweep:
    impls = [implementations.named(each, None) for each in listed("stages", stages)]
    devices, sizes = choose_devices(None, impls), take_sizes(Sizes._fields, options)

    def extras(shape: Shape) -> Extras:
        return Extras().plus(**{name: x for name, x in {**options, **options_for(shape)}.items() if x is not None})

    request = Request(sizes, extras, check_flag("causal", causal), check_flag("backward", backward))
    if inputs is not None:
        if fixed := sizes.keys() - {"dtype"}:
            raise ValueError(f"{min(fixed)} cannot be given with inputs, which decide it")
        if not isinstance(inputs, (tuple, list)) or len(inputs) != 3:
            raise TypeError(f"inputs must be (q, k, v), got a {type(inputs).__name__}")
        request = request._replace(inputs=specs.from_arrays(*inputs, **options))
    return plan(request, impls, devices, None, check_rounds(num_runs), check_time_limit(time_limit))


def take_sizes(names: tuple[str, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """Removes the named sizes from `keywords`, and gives each as a checked list."""
    given = {name: value for name in names if (value := keywords.pop(name, None)) is not None}
    return {
        name: dtype_names(value)
        if name == "dtype"
        else [check_integer(name, x, 1, MAX_LENGTH) for x in listed(name, value)]
        for name, value in given.items()
    }


def check_rounds(num_runs: Any) -> int:
    return check_integer("num_runs", num_runs, 1, 10**6)


def check_time_limit(time_limit: Any) -> float:
    if not (checked := check_number("time_limit", time_limit)) > 0:
        raise ValueError(f"time_limit must be above 0, got {time_limit}")
    return checked
