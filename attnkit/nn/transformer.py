"""A decoder-only transformer as its users see it: the calls, and the checks of their arguments."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from attnkit.cache.model_cache import Cache
from attnkit.core.checks import check_device, check_flag, check_integer
from attnkit.core.stage import Stage
from attnkit.device import arrays, cuda_runtime
from attnkit.device.arrays import Array
from attnkit.device.formats import DTYPES
from attnkit.nn import generation, perplexity, sampling, token_ids
from attnkit.nn.layers.block import Block
from attnkit.nn.models.base import Architecture
from attnkit.nn.network import Network
from attnkit.utils.errors import UnsupportedError

PARTS = ("attention", "layer_norm", "mlp")
_GPU_STEPS_BETWEEN_STOPS = 8  # looking for a stop token makes the GPU wait for the host


class Transformer:
    """A decoder-only transformer, for inference. `nn.load` makes one from a checkpoint.

    Args:
        config: The architecture and its sizes: an `nn.Config`, or the `config` of a loaded model.
        weights: Arrays under the names of `config.weight_shapes()`; by default random ones. The logits come from
            `lm_head.weight` if that is among them, and from the embedding otherwise.
        device: "cpu", or "gpu" for the current GPU, where the model gives CuPy arrays.
        dtype: That of the weights and the logits: float64, float32, float16 or bfloat16.
        seed: The seed of the random weights.

    Attributes:
        config: Its architecture, which has `vocab_size`, `context`, `width`, `layers` and `heads`.
        device: "cpu" or "gpu".
        dtype: The NumPy dtype of its weights and logits.

    Examples:
        >>> import numpy as np
        >>> from attnkit import nn
        >>> model = nn.Transformer(nn.Config(vocab_size=100, context=32, width=32, layers=2, heads=2))
        >>> ids = [[1, 2, 3]]
        >>> model(ids).shape
        (1, 3, 100)
        >>> tokens = model.generate(ids, 4)
        >>> tokens[0].tolist() == ids[0] + [token for _, token in model.stream(ids, 4)]
        True

        The fused kernels agree with plain NumPy:

        >>> np.allclose(model(ids), model.using(plain=True)(ids), atol=1e-5)
        True
    """

    def __init__(
        self,
        config: Architecture,
        weights: Mapping[str, Array] | None = None,
        *,
        device: str = "cpu",
        dtype: Any = "float32",
        seed: int = 0,
    ) -> None:
        if not isinstance(config, Architecture):
            raise TypeError(f"config must be an attnkit.nn.Config, got {type(config).__name__}")
        self.config, self.device, self.dtype = config, device, check_placement(device, dtype)
        if weights is None:
            weights = config.random_weights(check_integer("seed", seed, 0, 2**64 - 1))
        self._network = Network(config, weights, device, self.dtype)

    def __repr__(self) -> str:
        return f"Transformer({self.config}, device={self.device!r}, dtype={self.dtype.name!r})"

    def __copy__(self) -> "Transformer":
        model = object.__new__(type(self))
        vars(model).update(vars(self), _network=copy.copy(self._network))
        return model

    @property
    def blocks(self) -> list[Block]:
        """The list of its `Block` objects, from first to last."""
        return self._network.blocks

    @blocks.setter
    def blocks(self, blocks: list[Block]) -> None:
        self._network.blocks = blocks

    def using(
        self,
        *,
        plain: bool | str | Collection[str] = False,
        stage: str | Stage | None = None,
        by_layer: Mapping[int, Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> "Transformer":
        """A model that shares these weights, and runs them another way. Earlier choices do not carry over.

        Args:
            plain: True, or any of "attention", "layer_norm" and "mlp", to run those as unfused NumPy or CuPy.
            stage: The stage for attention, which may be your own.
            by_layer: A stage or options for single layers, by their numbers, as in `{0: {"window": None}}`.
            **options: Options of `attnkit.attention`, except `layout`, `return_lse`, `out` and `page_table`. They
                replace the model's own. Also `quantized=True`, which rounds keys and values to int8.

        Returns:
            The new `Transformer`.
        """
        parts, layers = _check_parts(plain), len(self.blocks)
        own = {
            check_integer("a layer in by_layer", i, -layers, layers - 1) % layers: x
            for i, x in (by_layer or {}).items()
        }

        def changed(index: int, layer: Any, part: str) -> Any:
            layer = copy.copy(layer)
            layer._plain = part in parts
            if part == "attention":
                layer._choose(part in parts, **{"stage": stage, **options, **own.get(index, {})})
            return layer

        model = copy.copy(self)
        model._network = network = self._network.with_layers(changed)
        network.final_norm, network.head = changed(0, network.final_norm, "layer_norm"), changed(0, network.head, "mlp")
        return model

    def __call__(self, ids: Any, cache: Cache | None = None, *, sequences: Sequence[int] | None = None) -> Array:
        """The forward pass.

        Args:
            ids: The tokens, as (batch, length) integers.
            cache: A cache from `new_cache`. The tokens then continue its sequences, and are added to it. If the call
                fails, the cache is as it was.
            sequences: A list of the cache's sequences that the batch belongs to; by default all.

        Returns:
            The logits, (batch, length, vocab_size).

        Raises:
            ValueError: A token is out of range, or a sequence would pass the context.
        """
        ids, network = self._check_ids(ids), self._network
        with cuda_runtime.using(network.gpu_id):
            if cache is None and sequences is None:
                return network.head(network.hidden(ids)).astype(self.dtype, copy=False)
            with self._check_cache(cache)._step(ids.shape, sequences) as step:
                self._check_context("a sequence would have {} tokens", step.earlier.max() + ids.shape[1])
                return network.head(network.hidden(ids, cache)).astype(self.dtype, copy=False)

    def new_cache(self, sequences: int, max_length: int) -> Cache:
        """An empty `Cache`, for your own decoding loop with `model(ids, cache)`.

        Args:
            sequences: The number of sequences.
            max_length: The most tokens of a sequence, up to the model's context.
        """
        self._check_context("max_length is {}", check_integer("max_length", max_length, 1, 2**31))
        with cuda_runtime.using(self._network.gpu_id):
            return Cache(self._network.cache_layout(), sequences, max_length)

    def qkv(self, ids: Any, layer: int) -> tuple[Array, ...]:
        """The queries, keys and values that one layer attends with, after any RoPE.

        Args:
            ids: The tokens, as (batch, length) integers.
            layer: The layer's number. A negative one counts from the end.

        Returns:
            `(q, k, v)`, each (batch, heads, length, dim). With GQA, `k` and `v` have fewer heads.
        """
        layer = check_integer("layer", layer, -self.config.layers, self.config.layers - 1) % self.config.layers
        with cuda_runtime.using(self._network.gpu_id):
            normalised = self._network.hidden(self._check_ids(ids), depth=layer)
            return self.blocks[layer].attention.qkv(normalised.astype(self.dtype, copy=False))

    def generate(
        self,
        ids: Any,
        new_tokens: int,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: Collection[int] | int | None = None,
        use_cache: bool = True,
    ) -> Array | list[Array]:
        """Continues prompts, greedily or by sampling.

        Args:
            ids: The prompts, each a list or array of tokens. They may have different lengths.
            new_tokens: The most tokens to add to each.
            temperature: 0 is greedy. Above 0 it samples, and needs a `seed`.
            top_k: Sample among only so many of the likeliest tokens.
            top_p: Sample among the fewest of those whose probabilities add up to this (nucleus sampling).
            seed: The seed for sampling.
            stop: A token, or several, that end a sequence. The sequence keeps the one that ended it.
            use_cache: False runs the whole sequence at each step, which suits a stage that cannot read a cache. That
                also happens where a cache would give other tokens, as with `causal=False`.

        Returns:
            Each prompt with its continuation. That is one array of (batch, length + new_tokens) if the prompts have one
            length and there is no `stop`, and otherwise a list of arrays.
        """
        request = self._check_request(ids, new_tokens, temperature, top_k, top_p, seed, stop, use_cache)
        at_once = 2**31 if stop is None else _GPU_STEPS_BETWEEN_STOPS if self.device == "gpu" else 1
        new = np.hstack(
            [np.empty((len(request.prompts), 0), np.int64), *generation.generate(self._network, request, at_once)]
        )
        whole = [np.concatenate([prompt, row[row >= 0]]) for prompt, row in zip(request.prompts, new, strict=True)]
        with cuda_runtime.using(self._network.gpu_id):
            move = arrays.library(self.device).asarray
            return move(np.stack(whole)) if stop is None and not np.ptp(request.lengths) else list(map(move, whole))

    def stream(
        self,
        ids: Any,
        new_tokens: int,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: Collection[int] | int | None = None,
        use_cache: bool = True,
    ) -> Iterator[tuple[int, int]]:
        """The new tokens of `generate`, one by one as they are made.

        Args:
            ids, new_tokens, temperature, top_k, top_p, seed, stop, use_cache: As for `generate`.

        Returns:
            An iterator of `(the sequence's index, token)`.
        """
        request = self._check_request(ids, new_tokens, temperature, top_k, top_p, seed, stop, use_cache)
        steps = generation.generate(self._network, request, 1)
        return ((index, token) for step in steps for index, token in enumerate(step[:, 0].tolist()) if token >= 0)

    def perplexity(self, ids: Any, *, context: int | None = None, stride: int | None = None) -> float:
        """The perplexity of one text: `exp` of the mean cross-entropy of each token after its first.

        Args:
            ids: The text's tokens, as a flat list or array of any length.
            context: The tokens that the model takes at once. By default that is its whole context.
            stride: How far it then moves on, by default as far. With less, each token has more before it.
        """
        if len(ids := token_ids.check_list("ids", ids, self.config.vocab_size)) < 2:
            raise ValueError("ids must have at least two tokens: one to see, and one to predict")
        context = self.config.context if context is None else check_integer("context", context, 1, self.config.context)
        stride = context if stride is None else check_integer("stride", stride, 1, context)
        with cuda_runtime.using(self._network.gpu_id):
            return perplexity.perplexity(self._network, ids, context, stride)

    def _check_ids(self, given: Any) -> np.ndarray:
        ids = token_ids.check_batch(given, self.config.vocab_size)
        self._check_context("ids has {} tokens", ids.shape[1])
        return ids

    def _check_context(self, what: str, length: int) -> None:
        if length > self.config.context:
            raise ValueError(f"{what.format(length)}, which is past the context, {self.config.context}")

    def _check_cache(self, cache: Any) -> Cache:
        if not isinstance(cache, Cache):
            raise TypeError(f"cache must come from the model's new_cache, got {type(cache).__name__}")
        if cache._layout != self._network.cache_layout():
            raise ValueError("the cache is for a model of other sizes, dtype, device or quantized layers")
        if not all(choices.support_cache(False) for choices in self._network.choices()):
            raise ValueError("with this model's options, a token at a time would not give the whole sequence's logits")
        return cache

    def _check_request(
        self, ids: Any, new_tokens: Any, temperature: Any, top_k: Any, top_p: Any, seed: Any, stop: Any, use_cache: Any
    ) -> generation.Request:
        prompts, context = token_ids.check_prompts(ids, self.config.vocab_size), self.config.context
        longest, new_tokens = max(map(len, prompts)), check_integer("new_tokens", new_tokens, 0, 2**31)
        if longest + new_tokens > context:
            raise ValueError(f"a prompt of {longest} and {new_tokens} new tokens would pass the context, {context}")
        if stop is not None:
            listed = stop if isinstance(stop, Iterable) and getattr(stop, "ndim", None) != 0 else [stop]
            stop = np.array([check_integer("a stop token", x, 0, self.config.vocab_size - 1) for x in listed], np.int64)
        params, seed = sampling.check(temperature, top_k, top_p, seed)
        return generation.Request(prompts, new_tokens, params, seed, stop, check_flag("use_cache", use_cache))


def _check_parts(plain: Any) -> set[str]:
    if isinstance(plain, str):
        parts = {plain}
    elif isinstance(plain, Iterable) and getattr(plain, "ndim", None) != 0:  # a 0-d array is a flag
        parts = set(plain)
    else:
        parts = set(PARTS) if check_flag("plain", plain) else set()
    if unknown := parts - set(PARTS):
        raise ValueError(f"plain must be True, False or some of {', '.join(PARTS)}; got {unknown.pop()!r}")
    return parts


def check_placement(device: str, dtype: Any) -> np.dtype:
    check_device(device)
    if device == "gpu" and (missing := cuda_runtime.what_is_missing()):
        raise UnsupportedError(missing)
    name = dtype if isinstance(dtype, str) or dtype is None else np.dtype(dtype).name
    if name not in DTYPES:
        raise TypeError(f"dtype must be one of {', '.join(DTYPES)}; got {dtype!r}")
    return DTYPES[name]
