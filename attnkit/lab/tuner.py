"""Try a stage's settings: refuse those that do not fit, check the rest in a child process, and time the right ones."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from rich.console import RenderableType
from rich.text import Text

from attnkit.core.problem import Problem
from attnkit.core.stage import Stage
from attnkit.custom.declarations import listed
from attnkit.device import cuda_runtime
from attnkit.dispatch import plans, registry, tuning
from attnkit.lab.results.records import grouped
from attnkit.lab.timing import implementations, meters
from attnkit.lab.timing.loop import Progress
from attnkit.lab.timing.sweep import Sweep
from attnkit.utils import display
from attnkit.utils.errors import CompileError, UnsupportedError
from attnkit.verify import matrix, runner
from attnkit.verify.cases import Shape
from attnkit.verify.child import Child
from attnkit.verify.matrix import Case

_USUAL_SIZES = (8, 16, 32, 48, 64, 80, 96, 128, 192, 256, 512)
_MAX_VALUES, _MAX_CANDIDATES = 8, 1000
_FINALISTS = 5
_MIN_GAIN = 1.02  # less than this is noise
_SHOWN_REJECTS = 8


class _Outcome(NamedTuple):
    title: str
    key: tuning.Key
    best: Stage
    seconds: dict[Stage, float]  # of the defaults and then the finalists: the geometric mean over the lengths
    timed: int
    rejected: dict[Stage, str]


class Tuning(display.Shown):
    """The result of autotuning, as `lab.tune` returns it. It prints the fastest settings, and those that it rejected.

    Attributes:
        best: For each `(dtype, dim)`, the settings that were saved. They are empty where the defaults won.

    Examples:
        >>> from attnkit import lab
        >>> tuning = lab.tune("cpu.blocked", {"block_q": [32], "block_kv": [64]}, seq_len=128, num_runs=1)
        >>> tuning.best["float32", 64] in ({"block_q": 32, "block_kv": 64}, {})
        True
    """

    def __init__(self, outcomes: list[_Outcome]) -> None:
        self._outcomes = outcomes
        self.best = {(each.key.dtype, each.key.dim): each.best.settings for each in outcomes}

    def _parts(self) -> Iterator[RenderableType]:
        for title, _, best, seconds, timed, rejected in self._outcomes:
            default = next(iter(seconds))
            rows = [
                [_spell(x), display.digits(seconds[x] * 1e3), f"{display.digits(seconds[default] / seconds[x])}x"]
                for x in sorted(seconds, key=seconds.__getitem__)
            ]
            yield Text(title, style="bold")
            yield display.table(["settings", "ms", "speed-up"], rows)
            for stage, reason in list(rejected.items())[:_SHOWN_REJECTS]:
                yield Text(f"rejected {_spell(stage)}: {reason.splitlines()[0]}", style="dim")
            verdict = f"Saved {_spell(best)} in {tuning.path()}" if best.settings else "The defaults stay"
            yield Text(f"{timed} timed, {len(rejected)} rejected. {verdict}\n")


def tune(sweep: Sweep, given: Mapping[str, Sequence[int]], report: Progress = lambda step: None) -> Tuning:
    meters.refuse_emulator(sweep.devices)
    if any(workload.backward or not tuning.covers(workload.problem()) for workload in sweep.workloads):
        raise ValueError("tuning is for plain or causal forward calls with more than 16 queries, not deterministic")
    stage, workloads = sweep.only_stage()
    if stage.settings:
        raise ValueError(f"tune takes a stage with no settings of its own, got {stage}")
    candidates, outcomes = _candidates(stage, given), []
    tuning.check_writable()
    for key, group in grouped(workloads, lambda workload: tuning.key_for(stage, workload.problem())).items():
        # A deterministic call runs the same kernel, and ignores any saved tuning.
        untuned = [workload._replace(extras=workload.extras.plus(deterministic=True)) for workload in group]
        of_group = dataclasses.replace(sweep, workloads=untuned, time_limit=math.inf, with_peaks=False)
        outcomes.append(_tune_group(of_group, stage, candidates, key, report))
        tuning.store(key, outcomes[-1].best.settings)
        plans.reread_tuning()
    return Tuning(outcomes)


def _candidates(stage: Stage, given: Mapping[str, Sequence[int]]) -> list[Stage]:
    def usual(allowed: Sequence[int]) -> Sequence[int]:
        is_short = stage.is_custom or len(allowed) <= _MAX_VALUES
        return allowed if is_short else [size for size in _USUAL_SIZES if size in allowed][-_MAX_VALUES:]

    if untuned := given.keys() & stage.allowed.keys() - set(stage.tunable):
        raise ValueError(f"{min(untuned)} is the caller's to choose, and is not tuned")
    values = {name: usual(stage.allowed[name]) for name in stage.tunable}
    values |= {name: listed(name, each) for name, each in given.items()}
    if not values:
        raise ValueError(f"{stage} has no settings to tune")
    if (count := math.prod(map(len, values.values()))) > _MAX_CANDIDATES:
        raise ValueError(f"that makes {count} candidates, and the limit is {_MAX_CANDIDATES}")
    combinations = itertools.product(*values.values())
    return [registry.stage(stage, **dict(zip(values, each, strict=True))) for each in combinations]


def _tune_group(sweep: Sweep, stage: Stage, candidates: list[Stage], key: tuning.Key, report: Progress) -> _Outcome:
    report("compiling")
    with ThreadPoolExecutor() as pool:  # NVRTC releases the GIL
        reasons = pool.map(_refusal, candidates, itertools.repeat(sweep.workloads[0].problem()))
    rejected = {each: reason for each, reason in zip(candidates, reasons, strict=True) if reason}
    with Child(stage, runner.TIME_LIMIT) as child:
        for each in (each for each in candidates if each not in rejected):
            report(f"checking {each}")
            if fault := _fault(child, each, key):
                rejected[each] = fault

    def timed(stages: list[Stage], rounds: int) -> dict[Stage, float]:
        impls, seconds = {each: implementations.from_stage(each) for each in stages}, {}
        cases = dataclasses.replace(sweep, implementations=list(impls.values()), rounds=rounds).cases(report)
        for each, results in zip(impls, zip(*cases, strict=True), strict=True):
            if bad := next((x.skipped or "its result is wrong" for x in results if not x.passed), None):
                rejected[each] = bad
            else:
                seconds[each] = statistics.geometric_mean(result.seconds for result in results)
        return seconds

    first = timed([each for each in candidates if each not in rejected], 1)
    final = timed([stage, *sorted(first, key=first.__getitem__)[:_FINALISTS]], sweep.rounds)
    if stage not in final:
        raise UnsupportedError(f"{stage} cannot be tuned, since with its defaults {rejected[stage]}")
    best = min(final, key=lambda each: final[each] / (_MIN_GAIN if each == stage else 1))
    lengths = " and ".join(dict.fromkeys(str(workload.shape.q_len) for workload in sweep.workloads))
    title = f"{stage} on {key.device}: {key.dtype}, dim {key.dim}{', causal' if key.causal else ''}, length {lengths}"
    return _Outcome(title, key, best, final, len(first), rejected)


def _refusal(stage: Stage, problem: Problem) -> str | None:
    try:
        with cuda_runtime.using(problem.gpu_id):
            return registry.refusal(stage, problem)
    except CompileError as error:
        return " ".join(str(error).splitlines()[:2])


def _fault(child: Child, stage: Stage, key: tuning.Key) -> str | None:
    """What is wrong with the stage on lengths that end inside a tile, which the timed ones may not do."""
    for sizes in ((1, 1, 1, 17, 19), (2, 2, 1, 301, 563)):
        shape = matrix.fit(stage, Shape(*sizes, key.dim, key.v_dim))
        case = Case(shape, key.dtype, "causal" if key.causal else "plain")
        outcome = runner.attempt(child, case, settings=stage.settings)
        if fault := outcome.skipped or next(iter(outcome.faults), None):
            return fault
    return None


def _spell(stage: Stage) -> str:
    return ",".join(f"{name}={value}" for name, value in stage.settings.items()) or "the defaults"
