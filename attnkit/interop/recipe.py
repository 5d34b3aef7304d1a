"""A call's options as text, with the arrays and numbers apart from it. `restore.py` reads the text.

The text is a Python literal made of *terms*, such as `("array", 0)`. New values give the same text, so a framework's
compiler sees one operator with new inputs. All of this is plain enough for `torch.compile` to trace.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from attnkit.autodiff.param_grads import DIFFERENTIABLE
from attnkit.core.stage import Stage
from attnkit.variants.table import Table

FUNCTIONS = ("score_mod", "mask_mod")
stages: list[Stage] = []  # those that calls have named by an object, which the text names by its place here


def stage_number(stage: Stage) -> int:
    if stage not in stages:
        stages.append(stage)
    return stages.index(stage)


def joined(*terms: str) -> str:
    return f"({', '.join(terms)},)"


def literal(value: Any) -> str:
    return f"('literal', {value!r})"


class Recipe(ABC):
    """Each framework has a subclass."""

    def __init__(self) -> None:
        self.arrays: list[Any] = []
        self.integers: list[int] = []
        self.floats: list[float] = []

    @abstractmethod
    def is_array(self, value: Any) -> bool:
        """Whether it is an array of the framework's."""

    @abstractmethod
    def from_host(self, values: Any, holds_floats: bool) -> Any:
        """A list or a NumPy array as one of those."""

    @abstractmethod
    def from_table(self, table: Table) -> Any:
        """What the table holds now, in its stored dtype."""

    @abstractmethod
    def record(self, name: str, function: Any) -> str:
        """The term of a score_mod or a mask_mod."""

    def stage_number(self, stage: Stage) -> int:
        return stage_number(stage)

    def text(self, options: dict[str, Any]) -> str:
        given = [f"{name!r}: {self._option(name, value)}" for name, value in options.items() if value is not None]
        return f"{{{', '.join(given)}}}"

    def _option(self, name: str, value: Any) -> str:
        if isinstance(value, Stage):
            return f"('stage', {self.stage_number(value)})"
        if name in FUNCTIONS and callable(value):
            return self.record(name, value)
        if isinstance(value, (list, tuple, range, np.ndarray)) and name not in ("window", "index_block"):
            value = self.from_host(value, name in DIFFERENTIABLE)
        return self.term(value, name)

    def term(self, value: Any, name: str) -> str:
        if self.is_array(value):
            self.arrays.append(value)
            return f"('array', {len(self.arrays) - 1})"
        if isinstance(value, (list, tuple)):
            return joined("'tuple'", *[self.term(each, name) for each in value])
        if isinstance(value, np.generic):
            value = value.item()
        if (
            value is None
            or isinstance(value, (bool, str))
            or (name == "seed" and type(value) is int and value >= 2**63)
        ):
            return literal(value)
        if self.is_integer(value):
            self.integers.append(value)
            return f"('integer', {len(self.integers) - 1})"
        if isinstance(value, float):
            self.floats.append(value)
            return f"('float', {len(self.floats) - 1})"
        raise TypeError(f"{name} cannot take a {type(value).__name__}")

    def is_integer(self, value: Any) -> bool:
        return isinstance(value, int)
