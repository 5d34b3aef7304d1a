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
    """One implementation of attention, with its settings: a rung of the ladder, or a kernel of your own.

    Get one from `attnkit.stage`, `attnkit.stages` or `lab.kernel`, and pass it as `attention(..., stage=...)`. It is
    immutable, and holds no state but its settings.

    Attributes:
        name: Its name, such as "gpu.flash".
        device: Where it runs, "cpu" or "gpu".
        idea: The optimisation that it adds to the rung before.
        is_custom: Whether it is a user's own. Such a stage never hands over to the decoding kernels.
        is_approximate: Whether it has a looser accuracy rule, as "gpu.fp8" does. It then runs only if it is named.

    Examples:
        >>> import attnkit
        >>> blocked = attnkit.stage("cpu.blocked", block_q=32)
        >>> blocked.name, blocked.idea
        ('cpu.blocked', 'cache blocks and online softmax')
        >>> blocked.settings, blocked.allowed["block_kv"]
        ({'block_q': 32}, range(1, 4097))
    """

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
        """The names of the settings that `lab.tune` may choose."""
        return [item.name for item in fields(self) if item.metadata["is_tuned"]]

    @property
    def tuned_settings(self) -> dict[str, int]:
        """The tunable settings that have been given a value."""
        return {name: value for name, value in self.settings.items() if name in self.tunable}

    @property
    def digest(self) -> str:
        """A hash of a user's source, which tells its edits apart. It is empty for a built-in stage."""
        return ""

    def current(self) -> "Stage":
        """The stage as its source now stands, after any edit to a user's file."""
        return self

    def why_unavailable(self) -> str | None:
        """What this machine lacks to run the stage at all, or None if it can."""
        return None

    @abstractmethod
    def kernels(self) -> Sequence[Kernel]:
        """Its kernels, with its settings. Of those for one operation, the first that fits is taken."""

    @property
    def takes_variants(self) -> bool:
        """Whether it runs masks, biases, dropout and user-defined functions."""
        return any(kernel.takes_variants for kernel in self.kernels())

    def kernel_for(self, op: Op, problem: Problem) -> Kernel | str:
        """The kernel that does an operation on a problem, or else the reason why none can. Dispatch calls this.

        Args:
            op: The operation, such as "forward" or "backward".
            problem: The shapes, dtype and options of a checked call.
        """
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
