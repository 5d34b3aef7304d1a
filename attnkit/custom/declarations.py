"""What a user says of a kernel, in `// attnkit: name = value` lines or as keywords."""

import re
import tomllib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from attnkit.core.checks import check_flag, check_integer
from attnkit.core.problem import MAX_V_DIM
from attnkit.custom.source import Source
from attnkit.device.formats import DTYPES
from attnkit.dispatch import registry

VERSION = 1  # of cuda_src/attnkit.cuh
_FEATURES = ("causal", "grouped_heads", "strides", "lse", "deterministic")
_LINE = re.compile(r"\s*(?://|#)\s*attnkit:(.*)")


class Declarations(NamedTuple):
    version: int = VERSION
    copy_of: str | None = None
    device: str | None = None
    backward: Any = None
    dtypes: tuple[str, ...] = tuple(DTYPES)
    dims: tuple[int, ...] = ()
    whole_tiles: bool = False
    tma: bool = False
    persistent: bool | int = False  # or the number of thread blocks
    without: tuple[str, ...] = ()
    settings: tuple[tuple[str, tuple[int, ...]], ...] = ()  # the first value of each is its default


def check(given: Mapping[str, Any]) -> dict[str, Any]:
    for name in given:
        if name not in _CHECKS:
            raise TypeError(f"there is no declaration {name!r}; they are {', '.join(_CHECKS)}")
    return {name: _CHECKS[name](name, value) for name, value in given.items()}


def in_comments(source: Source) -> dict[str, Any]:
    # Other lines become blank, so that an error has the file's own line number.
    lines = [found[1] if (found := _LINE.match(line)) else "" for line in source.text.splitlines()]
    try:
        return check(tomllib.loads("\n".join(lines)))
    except (ValueError, TypeError) as error:
        raise ValueError(f"in the attnkit: lines of {source.name}: {error}") from error


def listed(name: str, value: Any) -> list[Any]:
    is_many = isinstance(value, (list, tuple, range)) or (isinstance(value, np.ndarray) and value.ndim > 0)
    if not (values := list(value) if is_many else [value]):
        raise ValueError(f"{name} must have at least one value")
    return values


def _one_of(*choices: object) -> Callable[[str, Any], Any]:
    def checked(name: str, value: Any) -> Any:
        if value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
        return choices[choices.index(value)]

    return checked


def dtype_names(value: Any, name: str = "dtype") -> tuple[str, ...]:
    names = [each if isinstance(each, str) else np.dtype(each).name for each in listed(name, value)]
    return tuple(_one_of(*DTYPES)(name, each) for each in names)


def _settings(name: str, value: Any) -> tuple[tuple[str, tuple[int, ...]], ...]:
    if not isinstance(value, Mapping) or not all(re.fullmatch("[a-z][a-z0-9_]*", str(key)) for key in value):
        raise TypeError(f"settings must map lower-case names to integers, as block_q to [64, 128]; got {value!r}")
    return tuple(
        (key, tuple(check_integer(key, x, int(key.startswith("block_")), 2**20) for x in listed(key, values)))
        for key, values in value.items()
    )


def _backward(name: str, value: Any) -> Any:
    if not (isinstance(value, str) or callable(value)):
        raise TypeError(f"backward must be a function or a name, got {value!r}")
    return value


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "version": _one_of(VERSION),
    "copy_of": _one_of(*registry.LADDER),
    "device": _one_of("cpu", "gpu"),
    "backward": _backward,
    "dtypes": lambda name, value: dtype_names(value, name),
    "dims": lambda name, value: tuple(check_integer(name, each, 1, MAX_V_DIM) for each in listed(name, value)),
    "whole_tiles": check_flag,
    "tma": check_flag,
    "persistent": lambda name, value: value if isinstance(value, bool) else check_integer(name, value, 1, 2**20),
    "without": lambda name, value: tuple(_one_of(*_FEATURES)(name, each) for each in value and listed(name, value)),
    "settings": _settings,
}
