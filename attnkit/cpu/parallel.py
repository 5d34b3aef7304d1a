"""cpu.parallel: the vector kernel on every core.

Removes: the single core. `prange` deals its iterations out in advance, but under a causal mask tasks differ
in length. So it runs over threads, not tasks, and each thread takes its next task from an atomic counter.
Next limit: the cores' multiply-add units.
"""

import contextlib
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba

from attnkit.cpu import IMPORTED_IN_PROCESS, jit
from attnkit.cpu.pointers import call


def _under_prange(worker_address: int, job_address: int, threads: int) -> None:
    for thread in numba.prange(threads):
        call(worker_address, (job_address, numba.int64(thread)))


_compiled_under_prange = jit.kernel(_under_prange, parallel=True)


def default_threads() -> int:
    return numba.get_num_threads()


@contextlib.contextmanager
def waking_only(threads: int) -> Iterator[None]:
    """Any `prange` wakes all of Numba's threads, and those without work spin, which slows the rest.

    OpenMP ends the threads that are left out, so this is for a lasting limit, and not for each small job.
    """
    before = numba.get_num_threads()
    numba.set_num_threads(threads)
    try:
        yield
    finally:
        numba.set_num_threads(before)


def run(worker: Any, job_address: int, threads: int) -> None:
    if threads == 1:
        worker.ctypes(job_address, 0)
    elif _prange_can_run(threads):
        _compiled_under_prange(worker.address, job_address, threads)
    else:
        with ThreadPoolExecutor(threads) as pool:  # ctypes releases the GIL
            list(pool.map(worker.ctypes, [job_address] * threads, range(threads)))


def _prange_can_run(threads: int) -> bool:
    """GNU OpenMP ends a forked child, and Numba's fallback, `workqueue`, aborts if two threads enter it."""
    if os.getpid() != IMPORTED_IN_PROCESS or multiprocessing.parent_process():
        return False
    # In this order: asking for the thread count makes Numba choose its layer.
    return threads <= numba.get_num_threads() and numba.threading_layer() != "workqueue"
