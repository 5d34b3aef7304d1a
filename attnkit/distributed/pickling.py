"""Have Dask pickle CuPy chunks. Its own format for them loses bfloat16, and a worker then retries for ever."""

import contextlib
import importlib
import sys
from typing import NoReturn

from distributed.protocol import dask_serialize


def _decline(array: object) -> NoReturn:
    raise NotImplementedError  # which makes Dask try its next format


@dask_serialize.register_lazy("cupy")
def _register() -> None:
    with contextlib.suppress(ImportError):
        importlib.import_module("distributed.protocol.cupy")  # now, or it could later undo this
    dask_serialize.register(sys.modules["cupy"].ndarray, _decline)


if "distributed.protocol.cupy" in sys.modules:
    _register()
