"""What `--model` times: each layer, the forward pass and generation, with their counts and their checks."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from attnkit.bench import rivals, traffic
from attnkit.nn.config import Config
from attnkit.nn.transformer import PARTS, Transformer
from attnkit.problem import sum_dtype
from attnkit.stage_base import Stage
from attnkit.verify.accuracy import errors
from attnkit.verify.cases import Shape

HEAD_DIM = 64
PROMPT, NEW_TOKENS = 16, 48
_CHECKED_ROWS = 4  # the last of each sequence's logits


class Entry(NamedTuple):
    name: str
    kind: str
    call: partial[Any]
    model: Transformer | None = None  # whose layers are to be timed
    traffic: int | None = None  # beyond the least. With None, it is not placed on the roofline.


class Heat(NamedTuple):
    """The first entry is the plain one, whose error sets what the others are allowed."""

    label: str
    shape: Shape
    flops: int
    least_bytes: int
    error_of: Callable[[Any], tuple[float, float]]  # and the size of the right result
    entries: list[Entry]
    steps: int = 1  # that a call's time is divided among


class Models:
    def __init__(self, config: Config, weights: dict[str, Any], stage: Stage | None, rival_threads: int | None) -> None:
        self.config, self.dtype, self.stage = config, weights["wte.weight"].dtype, stage
        self.itemsize = sum_dtype(self.dtype).itemsize
        self.fused = Transformer(config, weights, dtype=self.dtype).using(stage=stage)
        self.plain = self.fused.using(plain=True)
        self.truth = Transformer(config, weights, dtype="float64").using(plain=True)
        self.rival = rival_threads and rivals.Gpt2(config, weights, rival_threads)

    def heats(self, batch: int, lengths: Iterable[int]) -> Iterator[Heat]:
        for length in lengths:
            for name in ("layer_norm", "attention", "mlp"):
                yield self.layer(name, batch, length)
            yield self.forward(batch, length)
        yield self.generation(batch)

    def layer(self, name: str, batch: int, length: int) -> Heat:
        width, rows = self.config.width, batch * length
        stream, matrix, scores = (
            self.itemsize * x for x in (rows * width, width**2, rows * self.config.heads * length)
        )
        # Its least bytes, then its passes over what it makes on the way: when plain, and when fused.
        least, plain_passes, fused_passes = {
            "layer_norm": (4 * stream, [(11, stream)], []),
            "attention": (2 * stream + 4 * matrix, [(10, scores), (16, stream)], [(8, stream)]),
            "mlp": (2 * stream + 8 * matrix, [(24, 4 * stream)], [(2, 4 * stream)]),
        }[name]
        field, count = ("norm_1", 2) if name == "layer_norm" else (name, 1)  # it is given a residual
        truth, plain, fused = (getattr(model.blocks[0], field) for model in (self.truth, self.plain, self.fused))
        inputs = np.random.default_rng(0).standard_normal((count, batch, length, width)).astype(self.dtype)
        entries = [
            Entry(f"{name}:plain", "baseline", partial(plain, *inputs), traffic=traffic.of_passes(plain_passes)),
            Entry(name, "stage", partial(fused, *inputs), traffic=traffic.of_passes(fused_passes)),
        ]
        error_of, flops = _against(truth(*inputs.astype(float)), np.asarray), rows * self._flops_per_token(length)[name]
        return Heat(f"one {name} layer", self._shape(batch, length), flops, least, error_of, entries)

    def forward(self, batch: int, length: int) -> Heat:
        config, rows, of_layer = self.config, batch * length, self._flops_per_token(length)
        ids = np.random.default_rng(0).integers(0, config.vocab_size, (batch, length))
        entries = [Entry("plain", "baseline", partial(self.plain, ids), self.plain)]
        for count, part in enumerate(PARTS, 1):
            model = self.fused.using(plain=PARTS[count:], stage=self.stage)
            entries.append(Entry(f"+{part}", "stage", partial(model, ids), model))
        if self.rival:
            entries.append(Entry("transformers", "rival", partial(self.rival.forward, ids)))
        truth = self.truth._vocabulary(self.truth._normalised(ids, config.layers)[:, -_CHECKED_ROWS:])
        error_of = _against(truth, lambda logits: logits[:, -_CHECKED_ROWS:])
        flops = config.layers * (sum(of_layer.values()) + of_layer["layer_norm"]) + 2 * config.width * config.vocab_size
        least = (self._weight_count() + rows * config.vocab_size) * self.itemsize
        return Heat("forward", self._shape(batch, length), rows * flops, least, error_of, entries)

    def generation(self, batch: int) -> Heat:
        prompt = np.random.default_rng(0).integers(0, self.config.vocab_size, (batch, PROMPT))

        def error_of(tokens: np.ndarray) -> tuple[float, float]:
            """How far a chosen token's true logit is under the best. Random weights leave near ties."""
            logits = self.truth(tokens[:, :-1])[:, PROMPT - 1 :]
            chosen = np.take_along_axis(logits, tokens[:, PROMPT:, None], -1)[..., 0]
            return float((logits.max(-1) - chosen).max()), float(np.abs(logits).max())

        entries = [
            Entry("generate:plain", "baseline", partial(self.plain.generate, prompt, NEW_TOKENS), None, 0),
            Entry("generate", "stage", partial(self.fused.generate, prompt, NEW_TOKENS), None, 0),
        ]
        if self.rival:
            entries.append(Entry("transformers", "rival", partial(self.rival.generate, prompt, NEW_TOKENS)))
        count, shape = self._weight_count(), self._shape(batch, PROMPT + NEW_TOKENS)
        least = count * self.itemsize
        return Heat("generation, for each token", shape, 2 * batch * count, least, error_of, entries, NEW_TOKENS)

    def _flops_per_token(self, length: int) -> dict[str, int]:
        width = self.config.width
        return {"layer_norm": 8 * width, "attention": 8 * width**2 + 2 * (length + 1) * width, "mlp": 16 * width**2}

    def _shape(self, batch: int, length: int) -> Shape:
        return Shape(batch, self.config.heads, self.config.heads, length, length, HEAD_DIM, HEAD_DIM)

    def _weight_count(self) -> int:
        return (12 * self.config.layers * self.config.width + self.config.vocab_size) * self.config.width


def _against(truth: Any, part: Callable[[Any], np.ndarray]) -> Callable[[Any], tuple[float, float]]:
    return lambda found: (float(errors(part(found), np.asarray(truth)).max()), float(np.abs(truth).max()))
