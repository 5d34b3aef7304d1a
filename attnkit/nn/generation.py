"""The loop of generation. On the GPU a step is over a hundred tiny kernels, so it is captured once and replayed."""

import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from attnkit import launch
from attnkit.arrays import Array
from attnkit.cache.kv_cache import KVCache
from attnkit.nn.sampling import Rule
from attnkit.nn.text import GpuText, Text
from attnkit.sizes import round_up

if TYPE_CHECKING:
    from attnkit.nn.transformer import Transformer

_ROOM_STEP = 256  # so that prompts of about one length share a graph
# Capturing takes as long as dozens of steps, so a model keeps its last graph, with what that was made for.
_kept: "weakref.WeakKeyDictionary[Transformer, tuple[Any, _Run]]" = weakref.WeakKeyDictionary()


class _Run:
    def __init__(self, model: "Transformer", batch: int, room: int, rule: Rule, use_cache: bool) -> None:
        self.text = (Text if model.device == "cpu" else GpuText)(batch, room, rule)
        sizes = batch, model.config.heads, model.config.width // model.config.heads, room
        self.caches = [
            KVCache(*sizes, dtype=model._working_dtype, device=model.device) for _ in model.blocks * use_cache
        ]
        self.graph: launch.Graph | None = None

    def step(self, model: "Transformer", ids: Array, positions: Array | None = None) -> None:
        last = model._normalised(ids, model.config.layers, positions, self.caches)[:, -1]
        self.text.extend(model._vocabulary(last))


def generate(
    model: "Transformer", ids: np.ndarray, new_tokens: int, rule: Rule, generator: np.random.Generator, use_cache: bool
) -> Array:
    (batch, length), layers = ids.shape, [layer for block in model.blocks for layer in block._layers]
    is_captured = model.device == "gpu" and use_cache and all(getattr(x, "_fits_a_graph", False) for x in layers)
    # A user's function or stage may have changed by the next call, which a graph would not see.
    is_kept = is_captured and not any(block.attention._may_change for block in model.blocks)
    room = round_up(length + new_tokens, _ROOM_STEP if is_kept else 1)

    purpose = batch, room, rule, layers
    last_purpose, run = _kept.pop(model, (None, None)) if is_kept else (None, None)  # no other thread can now get it
    if run and last_purpose == purpose:
        for cache in run.caches:
            cache._store.clear()
    else:
        run = _Run(model, batch, room, rule, use_cache)

    text = run.text
    text.start(ids, generator)
    for end in range(length, length + new_tokens):
        if end == length or not use_cache:
            run.step(model, text.tokens[:, :end])
        elif is_captured:
            run.graph = run.graph or launch.Graph(lambda: run.step(model, text.last_tokens, text.last_positions))
            run.graph.replay()
        else:
            run.step(model, text.last_tokens, text.last_positions)
    tokens = text.finish(length + new_tokens)
    if is_kept:
        _kept[model] = purpose, run
    return tokens
