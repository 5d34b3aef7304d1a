"""`--model`: a transformer of GPT-2's shape, with random weights: each layer, the forward pass and generation."""

import copy
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from attnkit.core.stage import Stage
from attnkit.device import arrays
from attnkit.device.arrays import Array
from attnkit.device.formats import DTYPES
from attnkit.lab.results.records import KernelTime, Result
from attnkit.lab.timing import costs, loop, meters, peaks, rival_models, rivals
from attnkit.lab.timing.language_models import NEW_TOKENS, PROMPT, check_tokens, on_new_prompts
from attnkit.lab.timing.loop import Progress
from attnkit.lab.workloads import digests
from attnkit.lab.workloads.specs import MAX_INPUT_BYTES
from attnkit.nn.models.gpt2 import Config
from attnkit.nn.transformer import PARTS, Transformer
from attnkit.verify.accuracy import Verdict
from attnkit.verify.cases import Shape

BASE = Config()
HEAD_DIM = 64
_BLAS_SPINS = 0.15  # seconds for which BLAS's threads stay busy after the plain layers have run
_CHECKED_ROWS = 4  # the last of each sequence's logits
# LayerNorm gets this many times the batch. With fewer rows, a GPU would run it from its cache, as fast as it is queued.
_NORM_BATCHES = {"cpu": 1, "gpu": 4}


class ModelSizes(NamedTuple):
    """The values of each size, of which every combination is run."""

    dtype: Sequence[str]
    batch_size: Sequence[int]
    width: Sequence[int] = (BASE.width,)
    seq_len: Sequence[int] = (BASE.context,)


_DEFAULTS = {"cpu": ModelSizes(["float32"], [1]), "gpu": ModelSizes(["bfloat16"], [16])}


@dataclass(frozen=True)
class ModelBenchmark(loop.Benchmark):
    sizes: Mapping[str, Any]  # the fields of `ModelSizes` that were given
    stage: Stage | None
    with_rival: bool

    def cases(self, report: Progress) -> Iterator[list[Result]]:
        if self.stage and self.devices != [self.stage.device]:
            raise ValueError(f"{self.stage} runs on the {self.stage.device.upper()} alone")
        sizes = {device: _DEFAULTS[device]._replace(**self.sizes) for device in self.devices}
        checked = [
            (device, DTYPES[dtype], _config(width, its))
            for device, its in sizes.items()
            for dtype, width in dict.fromkeys(itertools.product(its.dtype, its.width))
        ]
        if self.with_rival:
            rivals.import_first()
        for device, dtype, config in checked:
            report("weights")
            try:
                yield from _Models(self, config, dtype, device, report).cases(sizes[device])
            except MemoryError as error:
                message = f"the {device.upper()} ran out of memory; try a smaller batch_size ({error})"
                raise ValueError(message) from error


def _config(width: int, sizes: ModelSizes) -> Config:
    if width % HEAD_DIM:
        raise ValueError(f"the width must be a multiple of {HEAD_DIM}, the size of a head; got {width}")
    heads, batch, length = width // HEAD_DIM, max(sizes.batch_size), max(sizes.seq_len)
    largest = 8 * max(batch * length * max(BASE.vocab_size // 2, heads * length), BASE.layers * 12 * width**2)
    if largest > MAX_INPUT_BYTES:
        raise ValueError(f"these sizes would need arrays of {largest:,} bytes; the limit is {MAX_INPUT_BYTES:,}")
    context = max(length, 2 * PROMPT + NEW_TOKENS)
    return Config(vocab_size=BASE.vocab_size, context=context, width=width, layers=BASE.layers, heads=heads)


class _Models:
    """One set of weights as a fused model, a plain one, a plain one in float64 to check against, and the rival's."""

    def __init__(self, run: ModelBenchmark, config: Config, dtype: np.dtype, device: str, report: Progress) -> None:
        self.run, self.config, self.dtype, self.device, self.report = run, config, dtype, device, report
        weights = config.random_weights(0, dtype)
        self.fused = Transformer(config, weights, device=device, dtype=dtype).using(stage=run.stage)
        self.plain = self.fused.using(plain=True)
        self.truth = Transformer(config, weights, device=device, dtype="float64").using(plain=True)
        settings = {"model_type": "gpt2", "vocab_size": config.vocab_size, "n_positions": config.context}
        settings |= {"n_embd": config.width, "n_layer": config.layers, "n_head": config.heads}
        self.rival = rival_models.Model(settings, weights, device)
        self.itemsize, self.eps = self.fused._network.working_dtype.itemsize, float(ml_dtypes.finfo(dtype).eps)
        self.weight_count = (12 * config.layers * config.width + config.vocab_size) * config.width

    def cases(self, sizes: ModelSizes) -> Iterator[list[Result]]:
        for batch, length in dict.fromkeys(itertools.product(sizes.batch_size, sizes.seq_len)):
            for input_count in (1, 2):  # the second is a residual
                yield self.layer("layer_norm", batch * _NORM_BATCHES[self.device], length, input_count)
            yield from (self.layer(name, batch, length) for name in ("attention", "mlp"))
            yield self.forward(batch, length)
        yield from map(self.generation, sorted({1, *sizes.batch_size}))

    def layer(self, name: str, batch: int, length: int, input_count: int = 1) -> list[Result]:
        width, rows = self.config.width, batch * length
        stream, matrix = self.itemsize * rows * width, self.itemsize * width**2
        wide_stream, scores = (max(4, self.itemsize) * rows * x for x in (width, self.config.heads * length))
        # The bytes that it must move; then (passes, bytes) for each temporary array, when plain and when fused.
        min_bytes, plain_passes, fused_passes = {
            "layer_norm": (2 * input_count * stream, [(11, wide_stream)], []),
            "attention": (2 * stream + 4 * matrix, [(10, scores), (16, wide_stream)], [(8, stream)]),
            "mlp": (2 * stream + 8 * matrix, [(24, 4 * wide_stream)], [(2, 4 * stream)]),
        }[name]
        field = "norm_1" if name == "layer_norm" else name
        truth, plain, fused = (getattr(model.blocks[0], field) for model in (self.truth, self.plain, self.fused))
        generator = arrays.library(self.device).random.default_rng(0)
        inputs = [generator.standard_normal((batch, length, width)).astype(self.dtype) for _ in range(input_count)]
        entries = [
            _entry(f"{name}:plain", "baseline", partial(plain, *inputs), partial(self._add_peaks, plain_passes)),
            _entry(name, "stage", partial(fused, *inputs), partial(self._add_peaks, fused_passes)),
            loop.Entry("torch", "rival", partial(self.rival.layer, name, *inputs)),
        ]
        label = f"one {name} layer{' with no residual' if name == 'layer_norm' and input_count == 1 else ''}"
        check = self._check_against(truth(*(x.astype(float) for x in inputs)))
        flops = rows * self._flops_per_token(length)[name]
        return self._time(self._blank(label, batch, length, flops, min_bytes), entries, check)

    def forward(self, batch: int, length: int) -> list[Result]:
        config, rows, of_layer = self.config, batch * length, self._flops_per_token(length)
        ids = np.random.default_rng(0).integers(0, config.vocab_size, (batch, length))
        entries = [_entry("plain", "baseline", partial(self.plain, ids), partial(_add_layer_times, self.plain, ids))]
        for count, part in enumerate(PARTS, 1):
            model = self.fused.using(plain=PARTS[count:], stage=self.run.stage)
            entries.append(_entry(f"+{part}", "stage", partial(model, ids), partial(_add_layer_times, model, ids)))
        entries.append(_entry("transformers", "rival", partial(self.rival.forward, ids)))
        last = np.s_[:, -_CHECKED_ROWS:]
        check = self._check_against(self.truth._network.head(self.truth._network.hidden(ids)[last].copy()), last)
        flops = config.layers * (sum(of_layer.values()) + of_layer["layer_norm"]) + 2 * config.width * config.vocab_size
        min_bytes = (self.weight_count + rows * config.vocab_size) * self.itemsize
        return self._time(self._blank("forward", batch, length, rows * flops, min_bytes), entries, check)

    def generation(self, batch: int) -> list[Result]:
        def calls(generate: Callable[..., Any]) -> meters.Call:
            return on_new_prompts(generate, self.config.vocab_size, batch, PROMPT, NEW_TOKENS)

        entries = [
            _entry(name, kind, calls(model.generate), partial(self._add_peaks, []))
            for name, kind, model in (("generate:plain", "baseline", self.plain), ("generate", "stage", self.fused))
        ]
        entries.append(_entry("transformers", "rival", calls(self.rival.generate)))
        check = check_tokens(self.truth, self.dtype, NEW_TOKENS)
        counts = 2 * batch * self.weight_count, self.weight_count * self.itemsize
        blank = self._blank("generation, for each token", batch, PROMPT + NEW_TOKENS, *counts)
        return self._time(blank, entries, check, NEW_TOKENS)

    def _blank(self, label: str, batch: int, length: int, flops: int, min_bytes: int) -> Result:
        shape = Shape(batch, self.config.heads, self.config.heads, length, length, HEAD_DIM, HEAD_DIM)
        what = self.device, self.dtype.name, shape, False, [label]
        return Result("", "", *what, flops, min_bytes, workload_digest=digests.of([label, flops, min_bytes]))

    def _time(self, blank: Result, entries: list[loop.Entry], check: loop.Check, steps: int = 1) -> list[Result]:
        """The results for one of each call's `steps`. The first entry is the plain one."""
        entries = [entry._replace(check=check) for entry in entries if entry.kind != "rival" or self.run.with_rival]
        report = loop.within(blank.options[0], self.report)
        results = loop.time_case(blank, entries, self.run.rounds, report, _one_round, steps)
        if results[0].skipped is not None:  # the plain layers take any input that fits in memory
            raise MemoryError(results[0].skipped)
        for result in results:
            result.allowed_error += 3 * results[0].error
        results[0].checked = False  # it sets the allowance, so it could not fail
        return results

    def _check_against(self, truth: Any, part: Any = ...) -> loop.Check:
        """A check of that `part` of a result, or of each in a tuple. It allows 8 eps of the largest true value."""

        def joined(result: Any, part: Any) -> Array:
            return np.stack([arrays.as_array("the result", x[part]).astype(float) for x in meters.as_tuple(result)])

        wanted = joined(truth, ...)
        allowed = 8 * self.eps * float(abs(wanted).max())
        return lambda call: Verdict(float(abs(joined(call(), part) - wanted).max()), allowed)

    def _add_peaks(self, passes: list[tuple[int, int]], call: meters.Call, result: Result) -> None:
        result.roof = peaks.best(self.device, self.dtype, result.least_bytes + costs.of_passes(passes, self.device))

    def _flops_per_token(self, length: int) -> dict[str, int]:
        width = self.config.width
        return {"layer_norm": 8 * width, "attention": 8 * width**2 + 2 * (length + 1) * width, "mlp": 16 * width**2}


def _one_round(call: meters.Call, device: str, estimate: float) -> float:
    time.sleep(_BLAS_SPINS if device == "cpu" else 0)
    return meters.one_round(call, device, estimate)


def _entry(name: str, kind: str, call: meters.Call, analyse: Callable[..., None] | None = None) -> loop.Entry:
    return loop.Entry(name, kind, lambda: call, analyse=analyse)


def _add_layer_times(model: Transformer, ids: np.ndarray, call: meters.Call, result: Result) -> None:
    """Gives the result the time of each kind of layer in one forward pass, summed over the blocks."""
    watches = defaultdict[str, list[meters.Stopwatch]](list)

    def timed(layer: Any, name: str) -> Any:
        def timed_layer(*arguments: Any) -> Any:
            with meters.Stopwatch(model.device) as watch:
                watches[name].append(watch)
                return layer(*arguments)

        return timed_layer

    watched = copy.copy(model)
    watched.blocks = [block._with(timed) for block in model.blocks]
    if model.device == "gpu":
        call()  # while this runs, the host gets ahead
    timed(model._network.head, "logits")(watched._network.hidden(ids))
    result.kernels = [KernelTime(name, sum(watch.seconds for watch in its)) for name, its in watches.items()]
