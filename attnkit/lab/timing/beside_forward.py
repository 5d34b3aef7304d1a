"""The benchmarks of `attention_jvp` and `attention_stats`. Each is timed beside the same stage's forward pass."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from attnkit.arguments.inputs import four_axes
from attnkit.autodiff.jvp import attention_jvp
from attnkit.device import arrays
from attnkit.lab.results.records import Result
from attnkit.lab.timing import checking, costs, loop, meters
from attnkit.lab.timing.implementations import Implementation
from attnkit.lab.timing.sweep import Sweep, in_turn
from attnkit.lab.workloads import digests, specs
from attnkit.lab.workloads.specs import Task, Workload
from attnkit.reference import Piece, pieces
from attnkit.stats import Stats, attention_stats
from attnkit.utils.errors import UnsupportedError
from attnkit.verify import accuracy, stats, tangents
from attnkit.verify.accuracy import Expected, Verdict

_PRODUCTS = {"jvp": 6, "stats": 2}  # where the forward pass has two


@dataclass(frozen=True)
class BesideForward(loop.Benchmark):
    sweep: Sweep
    op: Literal["jvp", "stats"]

    def cases(self, report: loop.Progress) -> Iterator[list[Result]]:
        for number, workload in enumerate(self.sweep.workloads, 1):
            for impl in self.sweep.implementations:
                if impl.stage and impl.takes(workload):
                    yield self._time(impl, workload, loop.within(f"workload {number}", report))

    def _time(self, impl: Implementation, workload: Workload, report: loop.Progress) -> list[Result]:
        task = workload.task()
        tasks, name = workload.rotation(task), f"{impl.name} {self.op}"
        if self.op == "jvp":
            along = specs.normal(workload.device, workload.dtype, 3, *(x.shape for x in task.inputs))
            prepare, check = partial(_jvp, impl, along), partial(_check_jvp, task, along)
        else:
            prepare, check = partial(_stats, impl), partial(_check_stats, task)
        entries = [
            loop.Entry(impl.name, "stage", lambda: in_turn([*map(impl.prepare, tasks)]), checking.for_task(task)),
            loop.Entry(name, "stage", lambda: in_turn([*map(prepare, tasks)]), check),
        ]
        blank = workload.blank_result(costs.flops(task), workload.min_bytes(task.problem))
        blank.workload_digest = digests.of_workload(workload, task)
        forward, other = loop.time_case(blank, entries, self.rounds, report, meters.one_round)
        other.flops = blank.flops * _PRODUCTS[self.op] // 2
        other.least_bytes *= 2 if self.op == "jvp" else 1
        return [forward, other]


def _jvp(impl: Implementation, along: list[Any], task: Task) -> meters.Call:
    if task.cache:
        raise UnsupportedError("a cache holds no tangents")
    return partial(attention_jvp, task.inputs, along, stage=impl.stage, **task.options)


def _stats(impl: Implementation, task: Task) -> meters.Call:
    if task.cache:
        options = {name: value for name, value in task.options.items() if name != "kv_lengths"}
        call = partial(task.cache.stats, task.inputs[0], stage=impl.stage, **options)
    else:
        call = partial(attention_stats, *task.inputs[:2], stage=impl.stage, **task.options)
    return lambda: tuple(vars(call()).values())


def _some_pieces(task: Task) -> list[Piece]:
    return [piece for head in checking.sampled_heads(task) for piece in head] or list(pieces(task.call))


def _check_jvp(task: Task, along: list[Any], call: meters.Call) -> Verdict:
    (out, t_out), of_tangents = (four_axes(x, task.call.layout) for x in call()), tangents.along(task.call, along)
    verdicts = []
    for piece in _some_pieces(task):
        verdicts.append(accuracy.expect_piece(piece)[0].judge(out[piece.rows]))
        verdicts.append(tangents.expect_piece(piece, of_tangents)[0].judge(t_out[piece.rows]))
    return checking.worst(verdicts)


def _check_stats(task: Task, call: meters.Call) -> Verdict:
    """Each key's mass needs every row, so here it is only checked that a head's masses add up to its rows' weights."""
    found, verdicts = Stats(*map(arrays.to_numpy, call())), []
    row_max, lse, entropy = (x.reshape(task.call.rows_shape) for x in (found.row_max, found.lse, found.entropy))
    for piece in _some_pieces(task):
        expected = stats.of_rows(*stats.of_piece(piece)[:2], accuracy.expect_piece(piece)[1])
        verdicts += [
            each.judge(x[piece.rows]) for each, x in zip(expected.values(), (row_max, lse, entropy), strict=True)
        ]
    sinks = -np.inf if task.operands.sinks is None else arrays.to_numpy(task.operands.sinks)[:, None]
    with np.errstate(invalid="ignore"):
        weights = np.where(row_max > -np.inf, -np.expm1(sinks - lse.astype(float)), 0).sum((0, 2))
    masses = found.key_mass.reshape(-1, task.problem.heads, found.key_mass.shape[-1]).sum((0, 2), np.float64)
    total = Expected(weights, max(each.allowed for each in verdicts) * weights.max()).judge(masses)
    return checking.worst(verdicts) if total.passed else total
