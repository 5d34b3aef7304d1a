"""`--model NAME`: a model with the sizes of a published one, and random weights: generation, and a long prompt."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from attnkit.core.stage import Stage
from attnkit.device import arrays
from attnkit.device.formats import DTYPES
from attnkit.lab.results.records import Result
from attnkit.lab.timing import loop, meters, peaks, rival_models, rivals
from attnkit.lab.workloads import digests
from attnkit.nn.models.llama import Llama
from attnkit.nn.transformer import Transformer
from attnkit.verify.accuracy import Verdict
from attnkit.verify.cases import Shape

_SHARED = {"model_type": "llama", "tie_word_embeddings": True, "rms_norm_eps": 1e-5}
_FIELDS = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
_FIELDS += ["num_key_value_heads", "max_position_embeddings", "rope_theta"]
CONFIGS = {
    name: _SHARED | dict(zip(_FIELDS, values, strict=True))
    for name, values in {
        "smollm2-135m": (49152, 576, 1536, 30, 9, 3, 8192, 1e5),
        "llama-3.2-1b": (128256, 2048, 8192, 16, 32, 8, 131072, 5e5),
    }.items()
}
PROMPT, NEW_TOKENS = 16, 48
_LONG_PROMPTS = {"cpu": 512, "gpu": 8192}
_OFF_BY = (0, -4, 4, -2, 2, -1, 1)  # the prompts' lengths take turns at being so far from the one that is asked for

Generate = Callable[[np.ndarray, int], Any]


def on_new_prompts(generate: Generate, vocab_size: int, batch: int, length: int, new_tokens: int) -> meters.Call:
    """A call that has other tokens and another length each time. Every such call goes through the same prompts."""
    generator, lengths = np.random.default_rng(0), itertools.cycle(max(1, length + x) for x in _OFF_BY)
    return lambda: generate(generator.integers(0, vocab_size, (batch, next(lengths))), new_tokens)


def check_tokens(truth: Transformer, dtype: np.dtype, new_tokens: int) -> loop.Check:
    """The error is how far a chosen token's true logit is under the best, as random weights leave near ties."""

    def check(call: meters.Call) -> Verdict:
        tokens, network = arrays.to_numpy(arrays.as_array("tokens", call())), truth._network
        logits = arrays.to_numpy(network.head(network.hidden(tokens[:, :-1])[:, -new_tokens:].copy()))
        chosen = np.take_along_axis(logits, tokens[:, -new_tokens:, None], -1)[..., 0]
        return Verdict(
            float((logits.max(-1) - chosen).max()), 8 * float(ml_dtypes.finfo(dtype).eps * np.abs(logits).max())
        )

    return check


@dataclass(frozen=True)
class LanguageModelBenchmark(loop.Benchmark):
    sizes: Mapping[str, Any]  # any of dtype, batch_size and seq_len, each as a list
    stage: Stage | None
    with_rival: bool
    name: str

    def cases(self, report: loop.Progress) -> Iterator[list[Result]]:
        config = Llama.from_saved(CONFIGS[self.name])
        if "width" in self.sizes:
            raise ValueError(f"{self.name} has a width of its own")
        if (longest := max(self.sizes.get("seq_len", [0]))) + max(_OFF_BY) >= config.context:
            raise ValueError(f"seq_len must be under {config.context - max(_OFF_BY)} for {self.name}, got {longest}")
        if self.with_rival:
            rivals.import_first()
        for device, dtype in itertools.product(self.devices, self.sizes.get("dtype", ["bfloat16"])):
            report("weights")
            weights = config.random_weights(0, DTYPES[dtype])
            model = Transformer(config, weights, device=device, dtype=dtype).using(stage=self.stage)
            wider = "float32" if model.dtype.itemsize == 2 else "float64"
            truth = Transformer(config, weights, device=device, dtype=wider)
            rival = rival_models.Model(CONFIGS[self.name], weights, device)
            for batch in self.sizes.get("batch_size", [1]):
                yield self._time(model, truth, rival, (batch, PROMPT, NEW_TOKENS), report)
                for length in self.sizes.get("seq_len", [_LONG_PROMPTS[device]]):
                    yield self._time(model, truth, rival, (batch, length, 1), report)

    def _time(
        self, model: Transformer, truth: Transformer, rival: Any, sizes: tuple[int, int, int], report: loop.Progress
    ) -> list[Result]:
        (batch, length, new_tokens), config = sizes, model.config
        (heads, kv_heads, dim), weights = config.attention_heads, config.weight_count()
        label = f"{self.name}: {'generation, for each token' if new_tokens > 1 else 'a prompt, to its first token'}"
        flops, least_bytes = 2 * batch * weights, weights * model.dtype.itemsize
        if new_tokens == 1:  # only the last token gets logits
            of_blocks = weights - config.vocab_size * config.width
            flops += 2 * batch * (length - 1) * of_blocks + 2 * batch * config.layers * heads * dim * length**2
        what = model.device, model.dtype.name, Shape(batch, heads, kv_heads, length, length, dim, dim), True, [label]
        blank = Result("", "", *what, flops, least_bytes, workload_digest=digests.of([label, flops, least_bytes]))

        def add_peaks(call: meters.Call, result: Result) -> None:
            result.roof = peaks.best(model.device, model.dtype, least_bytes)

        def prepared(generate: Generate) -> Callable[[], meters.Call]:
            return lambda: on_new_prompts(generate, config.vocab_size, *sizes)

        check = check_tokens(truth, model.dtype, new_tokens)
        entries = [loop.Entry("generate", "stage", prepared(model.generate), check, add_peaks)]
        entries += [loop.Entry("transformers", "rival", prepared(rival.generate), check)] * self.with_rival
        return loop.time_case(blank, entries, self.rounds, loop.within(label, report), meters.one_round, new_tokens)
