"""The unit of dispatch: one kernel for one operation, with its own limits and its plan."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Literal, TypeAlias

import numpy as np

from attnkit.core.problem import MAX_DIM, Operands, Problem
from attnkit.device.formats import FORMATS

Op: TypeAlias = Literal["forward", "decode", "backward", "jvp", "stats"]
# `run(problem, operands)` fills `operands.out` and the row statistics. No axis of the problem is empty.
#
# Going backward it is `run(problem, operands, backward)`, and fills the gradients from `operands.out` and
# `operands.lse`. `row_max` and `row_sum` are given only if this stage's forward kernel made them. There is at least one
# query and one sequence. If there are no keys, only `d_sinks` is left to fill.
#
# For "jvp" and "stats" the third argument is a `Tangents` or a `StatsOperands`, and no axis is empty. "stats" has no
# `out`, and its `v` only stands in.
Run: TypeAlias = Callable[..., None]


class Decoded(Enum):
    """Which sequences of a call a decode kernel takes. The stage's forward kernel does the others."""

    NONE = auto()
    SHORT = auto()
    ALL = auto()


class Kernel(ABC):
    """One way to do one operation.

    `why_unsupported` and `plan` are asked once, so they may go by nothing but the problem's `signature`.
    """

    op: Op = "forward"
    dtypes: tuple[np.dtype, ...] = tuple(FORMATS)
    max_dim = MAX_DIM  # and of `v_dim`, which MAX_V_DIM limits too
    takes_variants = True  # the lower rungs do not, so that they stay small

    def why_unsupported(self, problem: Problem) -> str | None:
        """What stops it from taking a problem of one of its dtypes."""
        if not (problem.is_plain or self.takes_variants):
            return "of the options, it takes only layout, scale, causal and the offsets"
        if max(problem.dim, problem.v_dim) > self.max_dim:
            return f"it takes dim and v_dim up to {self.max_dim}, not {problem.dim} and {problem.v_dim}"
        return None

    def why_not_these_sizes(self, problem: Problem) -> str | None:
        """Its limits on the batch and the lengths. This is asked at every call."""
        return None

    def decodes(self, problem: Problem, operands: Operands) -> Decoded:
        """Which sequences a decode kernel takes. It is asked at every call that is ragged or has few queries."""
        return Decoded.NONE

    def prepare(self, problem: Problem, operands: Operands) -> Operands:
        """The operands, moved and converted so that the kernel can read them."""
        return operands

    @abstractmethod
    def plan(self, problem: Problem) -> Run:
        """What runs any problem with this one's signature."""

    def configuration(self, problem: Problem, operands: Operands) -> Mapping[str, object]:
        """Its source and the choices that it would make, for `attnkit.explain`."""
        return {}
