"""What every rung of the ladder offers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from attnkit.checks import is_integer
from attnkit.problem import Backward, Operands, Problem


def setting(allowed: Sequence[int], default: int | None = None) -> Any:
    """A field that `attnkit.stage` can set. Left at None, the stage chooses for each problem."""
    return field(default=default, metadata={"allowed": allowed})


@dataclass(frozen=True)
class Stage(ABC):
    """A way to compute attention. It holds its settings and no other state."""

    name: ClassVar[str]
    device: ClassVar[str]
    idea: ClassVar[str]
    takes_variants: ClassVar[bool] = False  # the lower rungs stay small

    def __post_init__(self) -> None:
        for item in fields(self):
            value, allowed = getattr(self, item.name), item.metadata["allowed"]
            if value is None and item.default is None:
                continue
            wanted = f"{item.name} of {self.name} must be {_spell(allowed)}, got {value!r}"
            if not is_integer(value):
                raise TypeError(wanted)
            if int(value) not in allowed:
                raise ValueError(wanted)
            object.__setattr__(self, item.name, int(value))

    def __str__(self) -> str:
        """The name with any settings, as `attnkit.stage` and the benchmark read it."""
        changed = [item.name for item in fields(self) if getattr(self, item.name) != item.default]
        settings = ",".join(f"{name}={getattr(self, name)}" for name in changed)
        return f"{self.name}:{settings}" if settings else self.name

    @property
    def has_settings(self) -> bool:
        return str(self) != self.name

    def why_unavailable(self) -> str | None:
        """What this machine lacks to run the stage at all."""
        return None

    def why_unsupported(self, problem: Problem) -> str | None:
        """What stops an available stage from taking this problem."""
        return None

    @abstractmethod
    def configuration(self, problem: Problem, operands: Operands) -> Mapping[str, object]:
        """The choices that `forward` would make, for `attnkit.explain`."""

    @abstractmethod
    def forward(self, problem: Problem, operands: Operands) -> None:
        """Fill `operands.out` and the row statistics. No axis of the problem is empty."""

    def why_no_backward(self, problem: Problem) -> str | None:
        """What stops a stage that takes this problem from taking its backward pass."""
        return "it has no backward pass"

    def backward(self, problem: Problem, operands: Operands, backward: Backward) -> None:
        """Fill the gradients, from `operands.out` and `operands.lse`.

        `row_max` and `row_sum` are given only if this stage's `forward` made them. There is at least one query and
        one sequence. If there are no keys, only `d_sinks` is left to fill.
        """
        raise NotImplementedError


def _spell(allowed: Sequence[int]) -> str:
    if not isinstance(allowed, range):
        return "one of " + ", ".join(map(str, allowed))
    kind = "an integer" if allowed.step == 1 else f"a multiple of {allowed.step}"
    return f"{kind} from {allowed[0]} to {allowed[-1]}"
