"""What every rung of the ladder offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from attnkit.core.checks import is_integer
from attnkit.core.kernel import Kernel, Op
from attnkit.core.problem import Problem


def setting(allowed: Sequence[int], is_tuned: bool = True) -> Any:
    """A field that `attnkit.stage` can set. Left at None, the stage chooses for each problem.

    One that trades more than speed is not for the tuner to choose.
    """
    return field(default=None, metadata={"allowed": allowed, "is_tuned": is_tuned})


@dataclass(frozen=True)
class Stage(ABC):
    """A way to compute attention: a list of kernels. It holds its settings and no other state."""

    name: ClassVar[str]
    device: ClassVar[str]
    idea: ClassVar[str]
    is_custom: ClassVar[bool] = False  # a user's, which never hands over to the decoding kernels
    is_approximate: ClassVar[bool] = False  # it has an accuracy rule of its own, and runs only if it is named

    def __post_init__(self) -> None:
        for name, value in self.settings.items():
            allowed = self.allowed[name]
            wanted = f"{name} of {self.name} must be {_spell(allowed)}, got {value!r}"
            if not is_integer(value):
                raise TypeError(wanted)
            if int(value) not in allowed:
                raise ValueError(wanted)
            object.__setattr__(self, name, int(value))

    def __str__(self) -> str:
        """The name with any settings, as `attnkit.stage` and the benchmark read it."""
        settings = ",".join(f"{name}={value}" for name, value in self.settings.items())
        return f"{self.name}:{settings}" if settings else self.name

    @property
    def allowed(self) -> dict[str, Sequence[int]]:
        """The values that each setting can take."""
        return {item.name: item.metadata["allowed"] for item in fields(self)}

    @property
    def settings(self) -> dict[str, int]:
        """The settings that have been given a value."""
        return {name: value for name in self.allowed if (value := getattr(self, name)) is not None}

    @property
    def tunable(self) -> list[str]:
        return [item.name for item in fields(self) if item.metadata["is_tuned"]]

    @property
    def tuned_settings(self) -> dict[str, int]:
        return {name: value for name, value in self.settings.items() if name in self.tunable}

    @property
    def digest(self) -> str:
        """A hash of a user's source, which tells its edits apart."""
        return ""

    def current(self) -> "Stage":
        """The stage as its source now stands."""
        return self

    def why_unavailable(self) -> str | None:
        """What this machine lacks to run the stage at all."""
        return None

    @abstractmethod
    def kernels(self) -> Sequence[Kernel]:
        """Its kernels, with its settings. Of those for one operation, the first that fits is taken."""

    @property
    def takes_variants(self) -> bool:
        return any(kernel.takes_variants for kernel in self.kernels())

    def kernel_for(self, op: Op, problem: Problem) -> Kernel | str:
        """The kernel that does `op` on this problem, or else why none can."""
        listed = [kernel for kernel in self.kernels() if kernel.op == op]
        if not listed:
            return f"it {'brings' if self.is_custom else 'has'} no {op} pass"
        reason = None
        for kernel in (each for each in listed if problem.dtype in each.dtypes):
            if not (reason := kernel.why_unsupported(problem)):
                return kernel
        *others, last = dict.fromkeys(dtype.name for kernel in listed for dtype in kernel.dtypes) or ["no dtype"]
        dtypes = f"{', '.join(others)} and {last}" if others else last
        return reason or f"{'it' if op == 'forward' else f'its {op} pass'} takes {dtypes}, not {problem.dtype}"


def _spell(allowed: Sequence[int]) -> str:
    if not isinstance(allowed, range):
        return "one of " + ", ".join(map(str, allowed))
    kind = "an integer" if allowed.step == 1 else f"a multiple of {allowed.step}"
    return f"{kind} from {allowed[0]} to {allowed[-1]}"
