"""A transformer of GPT-2's shape, with random weights: its layers one by one, its forward pass, and generation."""

import copy
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from attnkit.arrays import DTYPES
from attnkit.bench import meters, results, rivals, roofs
from attnkit.bench.model_heats import HEAD_DIM, NEW_TOKENS, PROMPT, Heat, Models
from attnkit.bench.results import KernelTime, Result
from attnkit.bench.run import Run
from attnkit.bench.workloads import MAX_INPUT_BYTES
from attnkit.cpu.stages import CpuParallel
from attnkit.errors import UnsupportedError
from attnkit.nn.config import Config, random_weights
from attnkit.nn.transformer import Transformer
from attnkit.problem import sum_dtype
from attnkit.stage_base import Stage

BASE = Config()
_BLAS_SPINS = 0.15  # seconds for which its threads stay busy after the plain layers have run


class ModelSizes(NamedTuple):
    """Every combination is run."""

    dtype: Sequence[str] = ("float32",)
    width: Sequence[int] = (BASE.width,)
    batch_size: Sequence[int] = (1,)
    seq_len: Sequence[int] = (BASE.context,)


def run(
    sizes: ModelSizes,
    stage: Stage | None,
    with_rival: bool,
    rounds: int,
    report: Callable[[str], None] = lambda step: None,
    show: Callable[[list[Result]], None] = lambda race: None,
) -> Run:
    configs = {width: _config(width, sizes) for width in sizes.width}
    if with_rival:
        rivals.import_first()
    everything, threads = [], CpuParallel().most_threads()
    for dtype, width in dict.fromkeys(itertools.product(sizes.dtype, sizes.width)):
        report("weights")
        weights = {name: x.astype(DTYPES[dtype], copy=False) for name, x in random_weights(configs[width], 0).items()}
        models = Models(configs[width], weights, stage, threads if with_rival else None)
        for batch in dict.fromkeys(sizes.batch_size):
            for heat in models.heats(batch, dict.fromkeys(sizes.seq_len)):
                show(found := _race(heat, dtype, rounds, threads, report))
                everything += found
    return Run(everything, results.hardware(["cpu"], threads), results.versions(["cpu"]) | rivals.versions())


def _config(width: int, sizes: ModelSizes) -> Config:
    if width % HEAD_DIM:
        raise ValueError(f"the width must be a multiple of {HEAD_DIM}, the size of a head; got {width}")
    heads, batch, length = width // HEAD_DIM, max(sizes.batch_size), max(sizes.seq_len)
    largest = 8 * max(batch * length * max(BASE.vocab_size // 2, heads * length), BASE.layers * 12 * width**2)
    if largest > MAX_INPUT_BYTES:
        raise ValueError(f"these sizes would need arrays of {largest:,} bytes; the limit is {MAX_INPUT_BYTES:,}")
    context = max(length, PROMPT + NEW_TOKENS)
    return Config(vocab_size=BASE.vocab_size, context=context, width=width, layers=BASE.layers, heads=heads)


def _race(heat: Heat, dtype: str, rounds: int, threads: int, report: Callable[[str], None]) -> list[Result]:
    found, ready = list[Result](), []
    for entry in heat.entries:
        report(f"{heat.label}: {entry.name}")
        sizes = heat.flops, heat.least_bytes
        found.append(result := Result(entry.name, entry.kind, "cpu", dtype, heat.shape, False, [heat.label], *sizes))
        try:
            result.error, scale = heat.error_of(entry.call())
        except UnsupportedError as error:
            result.skipped = str(error)
            continue
        result.allowed_error = 3 * found[0].error + 8 * float(ml_dtypes.finfo(DTYPES[dtype]).eps) * scale
        result.checked = entry.kind != "baseline"  # it sets the allowance, so it could not fail
        if entry.kind != "rival":
            result.extra_bytes = meters.extra_bytes(entry.call, "cpu")
        if entry.model:
            result.kernels = _time_layers(entry.model, *entry.call.args)
        if entry.traffic is not None:
            result.roof = roofs.of_cores(threads, sum_dtype(DTYPES[dtype]), heat.least_bytes + entry.traffic)
        ready.append((result, entry.call, meters.seconds_per_call(entry.call, "cpu")))
    for number in range(rounds):
        report(f"{heat.label}: round {number + 1} of {rounds}")
        for result, call, estimate in ready:
            time.sleep(_BLAS_SPINS)
            result.round_seconds.append(meters.one_round(call, "cpu", estimate) / heat.steps)
    return found


def _time_layers(model: Transformer, ids: np.ndarray) -> list[KernelTime]:
    """In one forward pass, summed over the blocks."""
    seconds = defaultdict[str, float](float)

    def timed(layer: Any, name: str) -> Any:
        def call(*arguments: Any) -> Any:
            start, result = time.perf_counter(), layer(*arguments)
            seconds[name] += time.perf_counter() - start
            return result

        return call

    watched = copy.copy(model)
    watched.blocks = [block._with(timed) for block in model.blocks]
    timed(model._vocabulary, "logits")(watched._normalised(ids, model.config.layers))
    return [KernelTime(*item) for item in seconds.items()]
