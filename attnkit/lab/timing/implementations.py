"""What the benchmark compares, behind one interface: stages, baselines in plain NumPy or CuPy, and PyTorch's rivals."""

import dataclasses
import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from attnkit.api import attention
from attnkit.autodiff.vjp import attention_vjp
from attnkit.core.kernel import Op
from attnkit.core.stage import Stage
from attnkit.cpu.stages import CpuParallel
from attnkit.custom import loading
from attnkit.dispatch import registry
from attnkit.lab.results.records import grouped
from attnkit.lab.timing import meters, rivals
from attnkit.lab.workloads.specs import Task, Workload
from attnkit.nn.layers import plain
from attnkit.utils.errors import UnsupportedError

BASELINES = {"numpy": "cpu", "cupy": "gpu"}
BASELINE_SCORE_ARRAYS = 3  # alive at once: the scores, the scores less their maxima, and the weights
_MAX_BASELINE_BYTES = {"cpu": 2**32, "gpu": 2**34}
input_gradients = operator.attrgetter("q", "k", "v")


class Implementation(NamedTuple):
    name: str
    kind: str  # "stage", "baseline" or "rival"
    device: str
    prepare: Callable[[Task], meters.Call]  # gives the call to time, or raises UnsupportedError
    may_be_slow: Callable[[Task], bool] = lambda task: False
    attends: bool = True  # False if it only reads the arrays, so has no result to check
    stage: Stage | None = None
    threads: int | None = None  # of a rival
    runs_here: bool = True  # in this thread, where its memory and its kernels can be watched
    dtypes: tuple[str, ...] | None = None  # if it runs only on the workloads of some

    @property
    def is_approximate(self) -> bool:
        return self.stage.is_approximate if self.stage else self.name in rivals.IN_8_BITS

    def takes(self, workload: Workload) -> bool:
        has_dtype = self.dtypes is None or workload.dtype.name in self.dtypes
        return self.device == workload.device and has_dtype and (self.kind == "stage" or not workload.cached)


def named(given: loading.StageLike, threads: int | None) -> Implementation:
    """A baseline, a rival or a stage."""
    if isinstance(given, str) and given in BASELINES:
        return Implementation(given, "baseline", BASELINES[given], _prepare_baseline)
    if isinstance(given, str) and (device := (rivals.DEVICES | rivals.IN_8_BITS | rivals.ADAPTERS).get(given)):
        rivals.import_first()
        prepare = partial(rivals.prepare, given, threads=threads)
        return Implementation(given, "rival", device, prepare, threads=threads)
    stage = loading.resolve(given)
    if isinstance(stage, CpuParallel) and stage.threads is None:
        stage = dataclasses.replace(stage, threads=threads)
    return from_stage(stage)


def top_stages(workloads: list[Workload], op: Op, threads: int | None) -> list[Implementation]:
    """For each device and dtype, the highest rung that takes it. A rung runs only on the dtypes it is chosen for."""
    chosen: dict[str, tuple[str, ...]] = {}
    for (device, dtype), alike in grouped(workloads, lambda x: (x.device, x.dtype.name)).items():
        problems = [workload.problem() for workload in alike]
        able = (x for x in registry.fastest_first(device) if any(not registry.refusal(x, y, op) for y in problems))
        name = next(able, registry.top(device)).name  # if none is able, the run shows the top rung's reason
        chosen[name] = *chosen.get(name, ()), dtype
    return [named(name, threads)._replace(dtypes=dtypes) for name, dtypes in chosen.items()]


def from_stage(stage: Stage) -> Implementation:
    def prepare(task: Task) -> meters.Call:
        if reason := registry.refusal(stage, task.problem, task.op):
            raise UnsupportedError(reason)
        if task.cache:
            options = {name: value for name, value in task.options.items() if name != "kv_lengths"}
            attend = partial(task.cache.attend, task.inputs[0], stage=stage, **options)
            attend()  # raises now if the stage takes the arrays but not the cache
            return attend
        if task.d_out is None:
            return partial(attention, *task.inputs, stage=stage, **task.options)
        _, backward = attention_vjp(*task.inputs, stage=stage, **task.options)
        return lambda d_out=task.d_out: input_gradients(backward(d_out, wrt=task.wrt))

    def may_be_slow(task: Task) -> bool:
        return not stage.is_custom and registry.choose(None, task.problem, task.op).name != stage.name

    return Implementation(str(stage), "stage", stage.device, prepare, may_be_slow, stage=stage)


def _prepare_baseline(task: Task) -> meters.Call:
    problem, (q, k, v) = task.problem, task.inputs
    if task.d_out is not None:
        raise UnsupportedError("it is written for the forward pass only")
    if task.options.keys() - {"causal", "deterministic"}:
        raise UnsupportedError("it is written for plain and causal attention only")
    if problem.causal and problem.q_len > problem.kv_len:
        raise UnsupportedError("it gives NaN for a query that sees no key")
    needed = BASELINE_SCORE_ARRAYS * problem.rows * problem.kv_len * problem.acc_dtype.itemsize
    if needed > _MAX_BASELINE_BYTES[problem.device]:
        raise UnsupportedError(f"its scores would take {needed / 2**30:.0f} GiB")
    return partial(plain.attention, q, k, v, problem.causal)


def reader(threads: int | None) -> Implementation:
    """A plain read of the keys and values, which no decoding kernel can beat."""
    from attnkit.lab.timing import cpu_peaks

    def prepare(task: Task) -> meters.Call:
        return partial(cpu_peaks.read, meters.cpu_threads(threads), *task.inputs[1:])

    return Implementation("read", "baseline", "cpu", prepare, attends=False)
