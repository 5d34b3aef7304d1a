"""Make a stage from a file, a string or a callable."""

import dataclasses
import functools
import keyword
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from attnkit.core.stage import Stage, setting
from attnkit.custom import declarations, source
from attnkit.custom.base import CustomStage, Origin
from attnkit.custom.copies import Copy
from attnkit.custom.declarations import Declarations
from attnkit.custom.draft import Draft
from attnkit.custom.function import Callee, Function
from attnkit.custom.source import Source
from attnkit.dispatch import registry

StageLike = str | os.PathLike[str] | Stage | Callable[..., Any]
_FILE = re.compile(r"(?P<path>.+\.(?:cu|py))(?::(?P<function>\w+))?(?::(?P<settings>[^:/\\]*=[^:/\\]*))?")
# The macros of a draft and the keywords of a function, which a setting would hide.
_TAKEN = {"dim", "v_dim", "element", "stored", "output", "causal", "ragged", "paged", "bias", "words", "scale", "warp"}


def kernel(given: Any, name: str | None, keywords: dict[str, Any]) -> Stage:
    if name is not None and (not isinstance(name, str) or not name or name in registry.LADDER):
        raise ValueError(f"name must be a string, and not that of a built-in stage; got {name!r}")
    checked, settings = tuple(declarations.check(keywords).items()), {}
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if callable(given):
        origin = Origin(name or getattr(given, "__name__", type(given).__name__), checked, function=given)
    elif isinstance(text, str) and (found := _FILE.fullmatch(text)):
        spelled = ":".join(filter(None, found.group("path", "function")))
        origin = Origin(name or spelled, checked, Path(found["path"]).expanduser().absolute(), found["function"])
        settings = registry.read_settings(spelled, found["settings"] or "")
    elif isinstance(text, str) and "__global__" in text:
        origin = Origin(name or "kernel", checked, Path.cwd(), source=Source("<string>", text))
    else:
        raise TypeError(f"a kernel is FILE.cu, FILE.py, FILE.py:FUNCTION, CUDA code or a callable; got {given!r}")
    return registry.stage(make(reread(origin), {}), **settings)


def resolve(given: StageLike) -> Stage:
    """A stage, however it is spelled. One of a user's is pinned, so that an edit cannot fall within a measurement."""
    is_file = isinstance(given, os.PathLike) or (isinstance(given, str) and _FILE.fullmatch(given))
    found = kernel(given, None, {}) if is_file or callable(given) else registry.stage(given)  # type: ignore[arg-type]
    return found.pinned() if isinstance(found, CustomStage) else found


def files_of(spelling: str) -> list[Path]:
    """The user's files that a stage is read from, with their headers. None of them is run."""
    if not (found := _FILE.fullmatch(spelling)):
        return []
    origin = reread(Origin(spelling, (), Path(found["path"]).expanduser().absolute()))
    paths = []
    for each in filter(None, (origin.source, origin.backward_source)):
        paths += [path := Path(each.name), *(path.parent / header for header, _ in each.headers)]
    return paths


def reread(origin: Origin) -> Origin:
    if origin.path is None:
        return origin
    if origin.source and origin.source.name == "<string>":
        folder, latest = origin.path, source.with_headers(origin.source.name, origin.source.text, origin.path)
    else:
        folder, latest = origin.path.parent, source.read(origin.path)
    declared = _declared(latest, origin.keywords)
    second = source.read(folder / declared.backward) if declared.copy_of and declared.backward else None
    return origin._replace(source=latest, backward_source=second)


def make(origin: Origin, settings: dict[str, int]) -> CustomStage:
    # A callable need not be hashable, and only a file is ever made again.
    made = _stage_class if origin.source else _stage_class.__wrapped__
    return made(origin)(**settings)


@functools.lru_cache(maxsize=256)
def _declared(read: Source, keywords: tuple[tuple[str, Any], ...]) -> Declarations:
    return Declarations(**declarations.in_comments(read) | dict(keywords))


@functools.lru_cache(maxsize=256)
def _stage_class(origin: Origin) -> type[CustomStage]:
    declared = _declared(origin.source, origin.keywords) if origin.source else Declarations(**dict(origin.keywords))
    members: dict[str, Any] = {
        "name": origin.name,
        "origin": origin,
        "declared": declared,
        "reread": staticmethod(reread),
        "make": staticmethod(make),
        "__repr__": CustomStage.__repr__,
    }
    is_python = origin.source is None or origin.source.name.endswith(".py")
    bases: tuple[type, ...]
    if origin.function is not None:
        bases, refused = (Function,), ["copy_of", "tma", "persistent"]
        members |= {"device": declared.device or "cpu", "attend": _callee(origin, origin.function)}
        members |= {"differentiate": declared.backward and _callee(origin, declared.backward)}
    elif declared.copy_of:
        rung = registry.LADDER[declared.copy_of]
        if is_python != (rung.device == "cpu"):
            raise ValueError(f"a copy of {rung.name} must be in {'CUDA' if is_python else 'Python'}")
        bases, refused = (Copy, type(rung)), ["device", "settings", "whole_tiles", "tma", "persistent"]
        refused += ["backward"] if is_python else []
        members["idea"] = f"your copy of {rung.name}"
    elif is_python:
        raise ValueError(f"{origin.name} is no copy of a rung, so name its function, as in {origin.name}:attend")
    else:
        bases, refused = (Draft,), ["device", "backward"]
    for name in refused:
        if getattr(declared, name):
            raise ValueError(f"{origin.name} cannot declare {name}, which does not apply to this kind of kernel")
    for name, _ in declared.settings:
        if name in _TAKEN or name in members or keyword.iskeyword(name) or hasattr(bases[0], name):
            raise ValueError(f"{origin.name} cannot have a setting called {name}: that name is taken")
    fields = [(name, int | None, setting(values)) for name, values in declared.settings]
    return dataclasses.make_dataclass("Kernel", fields, bases=bases, namespace=members, frozen=True, repr=False)


def _callee(origin: Origin, function: Callable[..., Any] | str) -> Callee:
    found: Any = function
    if isinstance(function, str):
        in_python = origin.source and origin.source.name.endswith(".py")
        found = vars(source.module_of(origin.source)).get(function) if in_python else None
    if not callable(found):
        raise ValueError(f"{origin.name}: there is no Python function {function!r}")
    return Callee(found)
