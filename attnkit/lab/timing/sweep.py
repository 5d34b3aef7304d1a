"""The benchmark of attention itself: every implementation on every workload."""

import itertools
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

from attnkit.core.stage import Stage
from attnkit.device import cuda_compiler, cuda_runtime
from attnkit.device.cuda_compiler import Program
from attnkit.dispatch import registry
from attnkit.gpu.kernel import GpuKernel
from attnkit.gpu.stages import GpuStage
from attnkit.lab.results.records import Result
from attnkit.lab.timing import checking, costs, loop, meters, peaks
from attnkit.lab.timing.implementations import Implementation
from attnkit.lab.workloads import digests, specs
from attnkit.lab.workloads.extras import NO_EXTRAS
from attnkit.lab.workloads.specs import Task, Workload
from attnkit.utils.errors import UnsupportedError

_PILOT_FLOPS = {"cpu": 1e8, "gpu": 1e10}


@dataclass(frozen=True)
class Sweep(loop.Benchmark):
    workloads: list[Workload]
    implementations: list[Implementation]
    time_limit: float  # seconds for one call, past which a lower rung is skipped
    with_peaks: bool = True

    def cases(self, report: loop.Progress) -> Iterator[list[Result]]:
        report("compiling")
        cuda_compiler.build_together(*self.gpu_programs())
        workloads = [each for each in self.workloads if any(impl.takes(each) for impl in self.implementations)]
        for number, workload in enumerate(workloads, 1):
            yield self._time(workload, loop.within(f"workload {number} of {len(workloads)}", report))

    def _time(self, workload: Workload, report: loop.Progress) -> list[Result]:
        report("reference")
        task = workload.task()
        check_for, tasks = cache(partial(checking.for_task, task)), workload.rotation(task)

        def prepare(impl: Implementation) -> meters.Call:
            call = in_turn([impl.prepare(each) for each in tasks])
            is_limited = self.time_limit < math.inf and impl.may_be_slow(task)
            if is_limited and (guess := _guess_seconds(impl, workload, task)) > self.time_limit:
                raise UnsupportedError(f"a call would take about {guess:.1f} s, past --time_limit {self.time_limit:g}")
            return call

        def entry(impl: Implementation) -> loop.Entry:
            drops_other_weights = impl.kind == "rival" and task.options.get("dropout")
            is_approximate = impl.is_approximate and not workload.backward  # which it refuses
            check = check_for(is_approximate) if impl.attends and not drops_other_weights else None
            analyse = partial(peaks.add, impl, task) if self.with_peaks and impl.attends and impl.runs_here else None
            return loop.Entry(
                impl.name, impl.kind, partial(prepare, impl), check, analyse, impl.runs_here, is_approximate
            )

        blank = workload.blank_result(costs.flops(task), workload.min_bytes(task.problem))
        blank.workload_digest = digests.of_workload(workload, task)
        entries = [entry(impl) for impl in self.implementations if impl.takes(workload)]
        one_round = meters.sustained_round if workload.sustained else meters.one_round
        return loop.time_case(blank, entries, self.rounds, report, one_round)

    def gpu_programs(self) -> set[Program]:
        """The built-in forward kernels of the plain workloads, so that they can compile side by side."""
        pairs = [
            (impl.stage, workload.problem())
            for impl, workload in itertools.product(self.implementations, self.workloads)
            if isinstance(impl.stage, GpuStage) and not impl.stage.is_custom
            if impl.takes(workload) and workload.extras == NO_EXTRAS
        ]
        return {
            program
            for stage, problem in pairs
            if not problem.few_queries and isinstance(kernel := stage.kernel_for("forward", problem), GpuKernel)
            if not registry.refusal(stage, problem)
            for program in kernel.programs(problem, cuda_runtime.current_gpu())
        }

    def with_only(self, impl: Implementation) -> "Sweep":
        return replace(self, implementations=[impl])

    def only_stage(self) -> tuple[Stage, list[Workload]]:
        """The sweep's one stage, and the workloads that it takes."""
        if len(self.implementations) != 1 or (stage := self.implementations[0].stage) is None:
            raise ValueError(f"this takes one stage, got {', '.join(each.name for each in self.implementations)}")
        reasons = [
            registry.refusal(stage, workload.problem(), "backward" if workload.backward else "forward")
            for workload in self.workloads
        ]
        if all(reasons):
            raise UnsupportedError(f"{stage} cannot run: {reasons[0]}")
        return stage, [workload for workload, reason in zip(self.workloads, reasons, strict=True) if not reason]

    def single(self) -> tuple[Stage, Workload]:
        """The same with only the longest of those workloads."""
        stage, workloads = self.only_stage()
        return stage, max(workloads, key=lambda workload: workload.shape.q_len)


def in_turn(calls: list[meters.Call]) -> meters.Call:
    turns = itertools.cycle(calls)
    return calls[0] if len(calls) == 1 else lambda *arguments: next(turns)(*arguments)


def _guess_seconds(impl: Implementation, workload: Workload, task: Task) -> float:
    """A call's time, scaled up from a run on a corner of the inputs. That has no mask, as a slow rung skips nothing."""
    shape = workload.shape
    flops_per_pair = 2 * (shape.dim + shape.v_dim)
    corner = task.corner(int((_PILOT_FLOPS[workload.device] / flops_per_pair) ** 0.5))
    pilot = impl.prepare(specs.task(corner, workload.backward))
    pilot()  # compiles
    seconds = statistics.median(meters.seconds_per_call(pilot, workload.device) for _ in range(3))
    pairs = shape.batch * shape.heads * shape.q_len * shape.kv_len
    return seconds * pairs / (corner[0].shape[2] * corner[1].shape[2])
