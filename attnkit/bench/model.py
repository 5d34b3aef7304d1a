"""A transformer of GPT-2's shape, with random weights: its layers one by one, its forward pass, and generation."""

import copy
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from attnkit.arrays import DTYPES
from attnkit.bench import meters, results, rivals, roofs, traffic
from attnkit.bench.results import KernelTime, Result
from attnkit.bench.run import Run
from attnkit.bench.workloads import MAX_INPUT_BYTES
from attnkit.cpu.stages import CpuParallel
from attnkit.errors import UnsupportedError
from attnkit.nn.config import Config, random_weights
from attnkit.nn.transformer import PARTS, Transformer
from attnkit.problem import sum_dtype
from attnkit.stage_base import Stage
from attnkit.verify.accuracy import errors
from attnkit.verify.cases import Shape

BASE = Config()
HEAD_DIM = 64
PROMPT, NEW_TOKENS = 16, 48
_BLAS_SPINS = 0.15  # seconds for which its threads stay busy after the plain layers have run
_CHECKED_ROWS = 4  # the last of each sequence's logits


class ModelSizes(NamedTuple):
    """Every combination is run."""

    dtype: Sequence[str] = ("float32",)
    width: Sequence[int] = (BASE.width,)
    batch_size: Sequence[int] = (1,)
    seq_len: Sequence[int] = (BASE.context,)


class _Entry(NamedTuple):
    name: str
    kind: str
    call: partial[Any]
    model: Transformer | None = None  # whose layers are to be timed
    traffic: int | None = None  # beyond the least. With None, it is not placed on the roofline.


class _Heat(NamedTuple):
    """The first entry is the plain one, whose error sets what the others are allowed."""

    label: str
    shape: Shape
    flops: int
    least_bytes: int
    error_of: Callable[[Any], tuple[float, float]]  # and the size of the right result
    entries: list[_Entry]
    steps: int = 1  # that a call's time is divided among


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
        models = _Models(configs[width], weights, stage, threads if with_rival else None)
        for batch in dict.fromkeys(sizes.batch_size):
            of_lengths = (heat for length in dict.fromkeys(sizes.seq_len) for heat in models.heats(batch, length))
            for heat in itertools.chain(of_lengths, [models.generation(batch)]):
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


class _Models:
    def __init__(self, config: Config, weights: dict[str, Any], stage: Stage | None, rival_threads: int | None) -> None:
        self.config, self.dtype, self.stage = config, weights["wte.weight"].dtype, stage
        self.fused = Transformer(config, weights, dtype=self.dtype).using(stage=stage)
        self.plain = self.fused.using(plain=True)
        self.truth = Transformer(config, weights, dtype="float64").using(plain=True)
        self.rival = rival_threads and rivals.Gpt2(config, weights, rival_threads)

    def heats(self, batch: int, length: int) -> Iterator[_Heat]:
        generator, width, size = np.random.default_rng(0), self.config.width, sum_dtype(self.dtype).itemsize
        shape, rows = self._shape(batch, length), batch * length
        x, residual = generator.standard_normal((2, batch, length, width)).astype(self.dtype)
        stream, scores = rows * width * size, rows * self.config.heads * length * size
        flops = {
            "layer_norm": 8 * rows * width,
            "attention": 8 * rows * width**2 + 2 * rows * (length + 1) * width,
            "mlp": 16 * rows * width**2,
        }
        # Each layer, its inputs, its least bytes, and its passes over what it makes on the way: plain, and fused.
        layers = {
            "layer_norm": ("norm_1", (x, residual), 4 * stream, [(11, stream)], []),
            "attention": (
                "attention",
                (x,),
                2 * stream + 4 * width**2 * size,
                [(10, scores), (16, stream)],
                [(8, stream)],
            ),
            "mlp": ("mlp", (x,), 2 * stream + 8 * width**2 * size, [(24, 4 * stream)], [(2, 4 * stream)]),
        }
        for name, (field, inputs, least, *passes) in layers.items():
            truth = getattr(self.truth.blocks[0], field)(*(each.astype(float) for each in inputs))
            entries = [
                _Entry(
                    f"{name}{suffix}",
                    kind,
                    partial(getattr(model.blocks[0], field), *inputs),
                    None,
                    traffic.of_passes(its),
                )
                for model, suffix, kind, its in zip(
                    (self.plain, self.fused), (":plain", ""), ("baseline", "stage"), passes, strict=True
                )
            ]
            yield _Heat(f"one {name} layer", shape, flops[name], least, _against(truth, np.asarray), entries)

        ids = generator.integers(0, self.config.vocab_size, (batch, length))
        truth = self.truth._vocabulary(self.truth._normalised(ids, self.config.layers)[:, -_CHECKED_ROWS:])
        entries = [_Entry("plain", "baseline", partial(self.plain, ids), self.plain)]
        for count, part in enumerate(PARTS, 1):
            model = self.fused.using(plain=PARTS[count:], stage=self.stage)
            entries.append(_Entry(f"+{part}", "stage", partial(model, ids), model))
        if self.rival:
            entries.append(_Entry("transformers", "rival", partial(self.rival.forward, ids)))
        total = (
            self.config.layers * (sum(flops.values()) + flops["layer_norm"]) + 2 * rows * width * self.config.vocab_size
        )
        least = (self._weight_count() + rows * self.config.vocab_size) * size
        yield _Heat("forward", shape, total, least, _against(truth, lambda logits: logits[:, -_CHECKED_ROWS:]), entries)

    def generation(self, batch: int) -> _Heat:
        prompt = np.random.default_rng(0).integers(0, self.config.vocab_size, (batch, PROMPT))

        def error_of(tokens: np.ndarray) -> tuple[float, float]:
            """How far a chosen token's true logit is under the best. Random weights leave near ties."""
            logits = self.truth(tokens[:, :-1])[:, PROMPT - 1 :]
            chosen = np.take_along_axis(logits, tokens[:, PROMPT:, None], -1)[..., 0]
            return float((logits.max(-1) - chosen).max()), float(np.abs(logits).max())

        entries = [
            _Entry("generate:plain", "baseline", partial(self.plain.generate, prompt, NEW_TOKENS), None, 0),
            _Entry("generate", "stage", partial(self.fused.generate, prompt, NEW_TOKENS), None, 0),
        ]
        if self.rival:
            entries.append(_Entry("transformers", "rival", partial(self.rival.generate, prompt, NEW_TOKENS)))
        count, shape = self._weight_count(), self._shape(batch, PROMPT + NEW_TOKENS)
        least = count * sum_dtype(self.dtype).itemsize
        return _Heat("generation, for each token", shape, 2 * batch * count, least, error_of, entries, NEW_TOKENS)

    def _shape(self, batch: int, length: int) -> Shape:
        return Shape(batch, self.config.heads, self.config.heads, length, length, HEAD_DIM, HEAD_DIM)

    def _weight_count(self) -> int:
        return (12 * self.config.layers * self.config.width + self.config.vocab_size) * self.config.width


def _against(truth: Any, part: Callable[[Any], np.ndarray]) -> Callable[[Any], tuple[float, float]]:
    return lambda found: (float(errors(part(found), np.asarray(truth)).max()), float(np.abs(truth).max()))


def _race(heat: _Heat, dtype: str, rounds: int, threads: int, report: Callable[[str], None]) -> list[Result]:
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
