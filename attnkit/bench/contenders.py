"""Stages, baselines and rivals behind one interface."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import attnkit
from attnkit import registry
from attnkit.arrays import Array
from attnkit.bench import baselines, rivals
from attnkit.bench.meters import Call
from attnkit.errors import UnsupportedError
from attnkit.problem import Problem
from attnkit.stage_base import Stage


class Contender(NamedTuple):
    name: str
    kind: str  # "stage", "baseline" or "rival"
    device: str
    prepare: Callable[[Problem, list[Array]], Call]  # raises UnsupportedError
    may_be_slow: Callable[[Problem], bool] = lambda problem: False


def from_stage(stage: Stage) -> Contender:
    def prepare(problem: Problem, inputs: list[Array]) -> Call:
        if reason := registry.refusal(stage, problem):
            raise UnsupportedError(reason)
        return functools.partial(attnkit.attention, *inputs, causal=problem.causal, stage=stage)

    def may_be_slow(problem: Problem) -> bool:
        return registry.choose(None, problem).name != stage.name

    return Contender(str(stage), "stage", stage.device, prepare, may_be_slow)


def baseline(device: str) -> Contender:
    def prepare(problem: Problem, inputs: list[Array]) -> Call:
        if reason := baselines.why_unsupported(problem):
            raise UnsupportedError(reason)
        q, k, v = inputs
        return functools.partial(baselines.plain_attention, q, k, v, problem.causal)

    return Contender(baselines.NAMES[device], "baseline", device, prepare)


def rival(name: str, threads: int) -> Contender:
    return Contender(name, "rival", rivals.DEVICES[name], functools.partial(rivals.prepare, name, threads=threads))
