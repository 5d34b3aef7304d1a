"""Plan once, run often. A `Plan` holds the kernels that were chosen for a kind of problem, and runs any of that kind.

It is keyed by the problem's `signature`, so a new address, seed or length finds the same plan.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from attnkit.core.kernel import Decoded, Kernel, Op
from attnkit.core.problem import BackwardOperands, Operands, Problem, StatsOperands, Tangents
from attnkit.core.stage import Stage
from attnkit.device import arrays
from attnkit.dispatch import registry, tuning
from attnkit.gpu import invalid

_MAX_PLANS = 1024
_plans: dict[tuple[Any, ...], "Plan"] = {}


def find(requested: str | Stage | None, problem: Problem, op: Op = "forward") -> "Plan":
    """The plan of the requested stage, or else of the fastest that fits. The problem's GPU must be the current one."""
    if requested is not None and type(requested) is not str:
        requested = registry.stage(requested)  # a user's source may have been edited
    return find_for(requested, problem, op)


def find_for(requested: str | Stage | None, problem: Problem, op: Op) -> "Plan":
    """As `find`, but a user's stage is taken as it is, with no later edit."""
    if (plan := _plans.get(key := (requested, op, problem.signature()))) is None:
        if len(_plans) >= _MAX_PLANS:
            _plans.clear()
        named = registry.stage(requested) if isinstance(requested, str) else requested
        plan = _plans[key] = Plan(registry.choose(named, problem, op), problem, op)
    if reason := plan.kernel.why_not_these_sizes(problem):
        raise registry.refused(plan.stage, reason, problem, op)
    return plan


def reread_tuning() -> None:
    tuning.saved.cache_clear()
    _plans.clear()


class Plan:
    """A stage's kernels for one signature. The caller owns the outputs, and passes them among the operands."""

    def __init__(self, stage: Stage, problem: Problem, op: Op) -> None:
        found, decode = stage.kernel_for(op, problem), registry.decode_kernel(stage, problem, op)
        self.stage, self._decode_kernel = stage, decode
        # A stage can take short queries that its forward kernel could not. Its decode kernel then does all.
        self.kernel: Kernel = found if isinstance(found, Kernel) else decode  # type: ignore[assignment]
        self._run = self.kernel.plan(problem)
        if decode:
            self._decode, self._run_the_rest = decode.plan(problem), self.kernel.plan(_the_rest(problem))

    def forward(self, problem: Problem, operands: Operands) -> None:
        """Fills `out` and any row statistics: for an empty problem too, and with NaN for an invalid sequence."""
        checked = _checked_on_gpu(problem, operands)
        if problem.is_empty:
            _attend_to_nothing(problem, operands)
        else:
            prepared = self.kernel.prepare(problem, checked.operands if checked else operands)
            decoded = self._decoded(problem, operands) if self._decode_kernel else Decoded.NONE
            if decoded is Decoded.NONE:
                self._run(problem, prepared)
            elif decoded is Decoded.ALL:
                self._decode(_all_decoded(problem), prepared)
            else:
                self._decode(problem, prepared)
                self._run_the_rest(_the_rest(problem), prepared)
        if checked:
            checked.fill((operands.out, operands.lse, operands.row_max, operands.row_sum))

    def backward(self, problem: Problem, operands: Operands, backward: BackwardOperands) -> None:
        """Fills the gradients, likewise."""
        if problem.is_empty:
            for gradient in (backward.d_q, backward.d_k, backward.d_v):
                arrays.fill_with_zeros(gradient)
        if not (problem.rows and problem.sequences):
            return
        checked = invalid.check(problem, operands) if problem.unchecked else None
        self._run(problem, self.kernel.prepare(problem, checked.operands if checked else operands), backward)
        if checked:
            param_grads = backward.param_grads and backward.param_grads.sums
            checked.fill((backward.d_q, backward.d_sinks), (backward.d_k, backward.d_v), param_grads)

    def jvp(self, problem: Problem, operands: Operands, tangents: Tangents) -> None:
        """Fills `out`, any `lse`, and their tangents, likewise."""
        checked = _checked_on_gpu(problem, operands)
        if problem.is_empty:
            _attend_to_nothing(problem, operands)
            for tangent in (tangents.out, *([] if tangents.lse is None else [tangents.lse])):
                arrays.fill_with_zeros(tangent)
        else:
            self._run(problem, self.kernel.prepare(problem, checked.operands if checked else operands), tangents)
        if checked:
            checked.fill((operands.out, operands.lse, tangents.out, tangents.lse))

    def stats(self, problem: Problem, operands: Operands, stats: StatsOperands) -> None:
        """Fills `lse` and the other statistics, likewise."""
        checked = _checked_on_gpu(problem, operands)
        if problem.is_empty:
            _fill_lse_of_nothing(problem, operands)
            for array, value in ((stats.row_max, -np.inf), (stats.entropy, 0), (stats.key_mass, 0)):
                array.fill(value)
        else:
            self._run(problem, self.kernel.prepare(problem, checked.operands if checked else operands), stats)
        if checked:
            checked.fill((operands.lse, stats.row_max, stats.entropy), (stats.key_mass,))

    def configuration(self, problem: Problem, operands: Operands) -> Mapping[str, object]:
        """The choices that `forward` would make."""
        if problem.is_empty:
            return {}
        decode = self._decode_kernel
        if not decode or (decoded := self._decoded(problem, operands)) is Decoded.NONE:
            return self.kernel.configuration(problem, operands)
        if decoded is Decoded.ALL:
            return decode.configuration(_all_decoded(problem), operands)
        source = decode.configuration(problem, operands)["source"]
        return {**self.kernel.configuration(_the_rest(problem), operands), "short_sequences": source}

    def _decoded(self, problem: Problem, operands: Operands) -> Decoded:
        decode = self._decode_kernel
        assert decode
        return Decoded.ALL if decode is self.kernel else decode.decodes(problem, operands)


def _all_decoded(problem: Problem) -> Problem:
    return problem if problem.few_queries else replace(problem, few_queries=problem.q_len)


def _the_rest(problem: Problem) -> Problem:
    return replace(problem, skips_decoded=True)


def _checked_on_gpu(problem: Problem, operands: Operands) -> invalid.Checked | None:
    """Queues the check of the values that the host has not seen, if there are any."""
    return invalid.check(problem, operands) if problem.unchecked and problem.rows and problem.sequences else None


def _attend_to_nothing(problem: Problem, operands: Operands) -> None:
    arrays.fill_with_zeros(operands.out)
    _fill_lse_of_nothing(problem, operands)


def _fill_lse_of_nothing(problem: Problem, operands: Operands) -> None:
    if operands.lse is not None:
        operands.lse.fill(-np.inf)
        if operands.sinks is not None:
            operands.lse[...] = arrays.library(problem.device).asarray(operands.sinks)[:, None]
