"""The CPU stages, in Numba."""

import functools
import importlib
import os
import pkgutil
from typing import Any

from attnkit.utils import locks

IMPORTED_IN_PROCESS = os.getpid()  # any other process that reads this was forked


@functools.cache
def _import_kernels() -> None:
    """Imports Numba and every module under cpu/. Forks wait: a child would hang on a half-imported module."""
    with locks.compiling:
        for module in pkgutil.walk_packages(__path__, f"{__name__}."):
            importlib.import_module(module.name)


@functools.cache
def kernel_module(name: str) -> Any:
    """That module under cpu/. Callers ask only when they need it, since it imports Numba."""
    _import_kernels()
    return importlib.import_module(f"{__name__}.{name}")
