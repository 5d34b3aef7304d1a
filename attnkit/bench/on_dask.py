"""`--distributed`: attention on Dask arrays, against a single call."""

import argparse
import contextlib
import dataclasses
import importlib
import logging
import warnings
from collections.abc import Iterator
from typing import Any

from attnkit.api import attention
from attnkit.bench import from_flags
from attnkit.cpu.stages import CpuParallel
from attnkit.device.arrays import Array
from attnkit.lab import planning
from attnkit.lab.planning import Sizes
from attnkit.lab.timing import implementations, meters
from attnkit.lab.timing.implementations import Implementation
from attnkit.lab.timing.sweep import Sweep
from attnkit.lab.workloads.specs import Task
from attnkit.utils.errors import UnsupportedError

_DEFAULTS = {"cpu": Sizes(["float32"], [64], [1], [2], [2**15]), "gpu": Sizes(["bfloat16"], [128], [1], [2], [2**19])}
_CHUNKS = {"cpu": 2**13, "gpu": 2**16}


@contextlib.contextmanager
def plan(flags: argparse.Namespace) -> Iterator[Sweep]:
    """The sweep, with local clusters for the CPU that last as long as the context. The GPU runs on Dask's threads."""
    try:
        importlib.import_module("attnkit.distributed")
    except ImportError as error:
        raise UnsupportedError(str(error)) from error
    devices, cores = planning.choose_devices(flags.device), meters.cpu_threads()
    request = from_flags.request(flags)._replace(defaults=_DEFAULTS)
    sweep = planning.plan(request, [], devices, None, flags.num_runs or 3, 60)
    counts = sorted(set(flags.workers or [2**power for power in range(cores.bit_length())]))
    if counts[-1] > cores:
        raise ValueError(f"--workers must be at most {cores}, one for each core")
    impls = []
    with contextlib.ExitStack() as stack:
        if "cpu" in devices:
            # A cluster for each count. In a shared one, the first workers would hold everyone's inputs. Dask drops
            # spare copies from the fullest worker and sends tasks to their data, so they would lose their share.
            clients = {x: stack.enter_context(local_client(x)) for x in counts}
            impls += [_on_dask(f"dask:workers={x}", "cpu", flags.chunk, clients[x]) for x in counts]
            impls += [implementations.from_stage(CpuParallel(threads=x)) for x in sorted({min(2, cores), counts[-1]})]
        if "gpu" in devices:
            on_gpu = [workload for workload in sweep.workloads if workload.device == "gpu"]
            impls += implementations.top_stages(on_gpu, from_flags.op(flags), None)
            impls.append(_on_dask("dask", "gpu", flags.chunk))
        yield dataclasses.replace(sweep, implementations=impls)


@contextlib.contextmanager
def local_client(workers: int, **settings: Any) -> Iterator[Any]:
    """A client of a new cluster of one-thread processes, which only this machine can reach."""
    from distributed import Client, LocalCluster

    settings |= {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    settings |= {"threads_per_worker": 1, "preload": ["attnkit.distributed"], "silence_logs": logging.ERROR}
    with LocalCluster(n_workers=workers, **settings) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


def _on_dask(name: str, device: str, chunk: int | None, client: Any = None) -> Implementation:
    """Attention on inputs that the workers already hold. A call builds the graph, runs it, and gathers the result."""
    import dask
    import dask.array as da

    from attnkit.distributed import calls

    def lazy(array: Array) -> Any:
        chunks = 1, 1 if device == "cpu" else -1, chunk or _CHUNKS[device], -1
        chunked = da.from_array(array, chunks[: array.ndim], name=False, asarray=False)
        with warnings.catch_warnings(action="ignore"):  # that the graph is large, since it holds the data
            return client.persist(chunked) if client else chunked

    def compute(*results: Any) -> Any:
        on_cluster = {"scheduler": client.get, "direct": True} if client else {}
        return dask.compute(*results, **on_cluster)

    def prepare(task: Task) -> meters.Call:
        q, k, v = map(lazy, task.inputs)
        if task.d_out is None:
            return lambda: compute(calls.attention(q, k, v, **task.options))[0]
        out, lse = map(lazy, attention(*task.inputs, return_lse=True, **task.options))
        usual = lazy(task.d_out)

        def backward(d_out: Array | None = None) -> Any:
            chosen = usual if d_out is None else lazy(d_out)
            found = calls.attention_backward(chosen, q, k, v, out, lse, **task.options)
            return compute(found.q, found.k, found.v)

        return backward

    return Implementation(name, "stage", device, prepare, runs_here=False)
