"""A model's layers, and a pass through them. Nothing here checks its arguments: transformer.py does that."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from attnkit.cache.model_cache import Cache, Layout
from attnkit.core.checks import check_floating
from attnkit.device import arrays
from attnkit.device.arrays import Array
from attnkit.device.formats import acc_dtype
from attnkit.nn.layers.attention import Attention
from attnkit.nn.layers.block import normalise
from attnkit.nn.layers.choices import Choices
from attnkit.nn.layers.vocabulary import Vocabulary
from attnkit.nn.models.base import HEAD, Architecture


class Network:
    def __init__(self, config: Architecture, weights: Mapping[str, Array], device: str, dtype: np.dtype) -> None:
        shapes, self.config, self.device = config.weight_shapes(), config, device
        for name in shapes:  # before anything is read
            if name not in weights:
                raise ValueError(f"the weights have no tensor {name}")
        shapes[HEAD], library = shapes[config.EMBEDDING], arrays.library(device)

        def on_host(name: str) -> np.ndarray:
            return _weight(name, weights[name], shapes[name], dtype)

        embedding = on_host(config.EMBEDDING)
        self.embedding = self.head = Vocabulary(library.asarray(embedding).T)
        if HEAD in weights and not np.array_equal(head := on_host(HEAD), embedding):  # a tied one is often stored too
            self.head = Vocabulary(library.asarray(head).T)
        embedding = head = np.empty(0)  # they are the largest tensors
        self.blocks, self.final_norm, positions = config.build(lambda name: library.asarray(on_host(name)))
        self.position_embedding = None if positions is None else self.embedding._laid_out(positions).copy()
        self.gpu_id = self.embedding._gpu_id
        self.working_dtype = acc_dtype(dtype) if device == "cpu" else dtype  # of its hidden states

    def with_layers(self, changed: Callable[[int, Any, str], Any]) -> "Network":
        """A copy with `changed(index, layer, part)` in place of each layer of its blocks."""
        network = copy.copy(self)
        network.blocks = [block._with(partial(changed, i)) for i, block in enumerate(self.blocks)]
        return network

    def with_choices(self, changed: Callable[[Choices], Choices]) -> "Network":
        return self.with_layers(lambda _, x, __: x._with(changed(x._choices)) if isinstance(x, Attention) else x)

    def layers(self) -> list[Any]:
        """Those of all blocks. A user may have replaced one with any callable."""
        return [layer for block in self.blocks for layer in block._layers]

    def choices(self) -> list[Choices]:
        return [layer._choices for layer in self.layers() if isinstance(layer, Attention)]

    def cache_layout(self) -> Layout:
        quantized = tuple(isinstance(x := block.attention, Attention) and x._choices.quantized for block in self.blocks)
        return Layout(*self.config.attention_heads[1:], self.working_dtype, self.gpu_id, quantized)

    def hidden(self, ids: Array, cache: Cache | None = None, depth: int | None = None) -> Array:
        """The states after all blocks, or so many, and the next norm. A cache must be inside its `_step`."""
        like, positions = self.embedding, cache._layers[0].step.positions if cache else None
        x, residual = like.embed(arrays.library(self.device).asarray(ids), self.position_embedding, positions)
        for i, block in enumerate(self.blocks[:depth]):
            x, residual = block._step(like, x, residual, cache._layers[i] if cache else None)
        return normalise(like, self.final_norm if depth is None else self.blocks[depth].norm_1, x, residual)[0]


def _weight(name: str, given: Array, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    array = arrays.to_numpy(arrays.as_array(name, given))
    if array.shape != shape:
        raise ValueError(f"the tensor {name} must have shape {shape} for this configuration, got {array.shape}")
    check_floating(f"the tensor {name}", array.dtype)
    with np.errstate(over="ignore"):
        array = array.astype(dtype, copy=False)
    if not np.isfinite(array).all():
        raise ValueError(f"the tensor {name} holds NaN, or numbers too large for {dtype}")
    return array
