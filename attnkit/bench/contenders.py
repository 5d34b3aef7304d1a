"""Stages, baselines and rivals behind one interface."""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import attnkit
from attnkit import registry
from attnkit.bench import baselines, rivals
from attnkit.bench.meters import Call
from attnkit.bench.workloads import Task, Workload
from attnkit.errors import UnsupportedError
from attnkit.stage_base import Stage

_of_inputs = operator.attrgetter("q", "k", "v")


class Contender(NamedTuple):
    name: str
    kind: str  # "stage", "baseline" or "rival"
    device: str
    prepare: Callable[[Task], Call]  # raises UnsupportedError
    may_be_slow: Callable[[Task], bool] = lambda task: False
    attends: bool = True

    def enters(self, workload: Workload) -> bool:
        return self.device == workload.device and (self.kind == "stage" or not workload.cached)


def from_stage(stage: Stage) -> Contender:
    def prepare(task: Task) -> Call:
        if reason := registry.refusal(stage, task.problem, task.d_out is not None):
            raise UnsupportedError(reason)
        if task.cache:
            options = {name: value for name, value in task.options.items() if name != "kv_lengths"}
            attend = functools.partial(task.cache.attend, task.inputs[0], stage=stage, **options)
            attend()  # a stage may take the arrays and not the cache
            return attend
        if task.d_out is None:
            return functools.partial(attnkit.attention, *task.inputs, stage=stage, **task.options)
        _, backward = attnkit.attention_vjp(*task.inputs, stage=stage, **task.options)
        return lambda d_out=task.d_out: _of_inputs(backward(d_out))

    def may_be_slow(task: Task) -> bool:
        return registry.choose(None, task.problem, task.d_out is not None).name != stage.name

    return Contender(str(stage), "stage", stage.device, prepare, may_be_slow)


def baseline(device: str) -> Contender:
    def prepare(task: Task) -> Call:
        if task.d_out is not None:
            raise UnsupportedError("it is written for the forward pass only")
        if reason := baselines.why_unsupported(task.problem):
            raise UnsupportedError(reason)
        q, k, v = task.inputs
        return functools.partial(baselines.plain_attention, q, k, v, task.problem.causal)

    return Contender(baselines.NAMES[device], "baseline", device, prepare)


def reader(threads: int) -> Contender:
    def prepare(task: Task) -> Call:
        from attnkit.bench import plain_read  # it imports Numba

        return functools.partial(plain_read.read, threads, *task.inputs[1:])

    return Contender("read", "baseline", "cpu", prepare, attends=False)


def rival(name: str, threads: int) -> Contender:
    return Contender(name, "rival", rivals.DEVICES[name], functools.partial(rivals.prepare, name, threads=threads))
