"""A transformer's block, and how a model runs its layers without checking or rounding between them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from attnkit.cache.kv_cache import KVCache
from attnkit.device import cuda_runtime, streams
from attnkit.device.arrays import Array
from attnkit.nn.layers.attention import Attention, MultiHeadAttention
from attnkit.nn.layers.base import Layer
from attnkit.nn.layers.mlp import MLP, FeedForward, SwiGLU
from attnkit.nn.layers.norms import LayerNorm, Norm, RMSNorm

_OUR_LAYERS = frozenset((LayerNorm, RMSNorm, Attention, MultiHeadAttention, MLP, SwiGLU))


class Block:
    """A pre-norm transformer block: `x += attention(norm_1(x))`, and then `x += mlp(norm_2(x))`.

    It takes its four layers in that order. A model's blocks are in `model.blocks`.

    Attributes:
        norm_1: The norm before attention, such as a `LayerNorm`.
        attention: The attention layer, such as a `MultiHeadAttention`.
        norm_2: The norm before the MLP.
        mlp: The feed-forward layer, such as an `MLP`.

    Examples:
        >>> import numpy as np
        >>> from attnkit import nn
        >>> first, second = nn.Transformer(nn.Config(vocab_size=100, width=32, layers=2, heads=2)).blocks
        >>> block = nn.Block(first.norm_1, first.attention, second.norm_2, second.mlp)
        >>> x = np.random.default_rng(0).standard_normal((1, 5, 32), np.float32)
        >>> y = x + first.attention(first.norm_1(x))
        >>> np.allclose(block(x), y + second.mlp(second.norm_2(y)), atol=1e-5)
        True
    """

    def __init__(self, norm_1: Norm, attention: Attention, norm_2: Norm, mlp: FeedForward) -> None:
        self.norm_1, self.attention, self.norm_2, self.mlp = norm_1, attention, norm_2, mlp

    @streams.borrows_arguments
    def __call__(self, x: Array, cache: KVCache | None = None) -> Array:
        """Runs the block, and gives a result in the shape of `x`.

        Args:
            x: (batch, length, width), with the layers' dtype and device.
            cache: A `KVCache` for the attention layer.
        """
        with cuda_runtime.using(self.norm_1._gpu_id):
            normalised, x = self.norm_2(self.attention(self.norm_1(x), cache), x)
            return np.add(self.mlp(normalised), x)

    @property
    def _layers(self) -> tuple[Layer, ...]:
        return self.norm_1, self.attention, self.norm_2, self.mlp

    def _with(self, changed: Callable[[Any, str], Any]) -> "Block":
        """A block with `changed(layer, part)` in place of each layer."""
        return Block(*map(changed, self._layers, ("layer_norm", "attention", "layer_norm", "mlp")))

    def _step(self, like: Layer, x: Array, residual: Array | None, cache: KVCache | None) -> tuple[Array, Array]:
        """Its input and its result are each two terms, which the next norm adds as it reads them.

        They are laid out as the layer `like` wants them.
        """
        x, residual = _after_norm(like, self.norm_1, self.attention, x, residual, cache)
        return _after_norm(like, self.norm_2, self.mlp, x, residual)


def normalise(like: Layer, norm: Any, x: Array, residual: Array | None) -> tuple[Array, Array]:
    """The normalised `x + residual`, and that sum."""
    if _is_ours(norm, like):
        return norm._apply(x, residual)
    out, total = (
        (norm(like._rounded(x)), like._rounded(x)) if residual is None else norm(*map(like._rounded, (x, residual)))
    )
    return like._prepared("a norm's result", out, *x.shape), like._prepared("a norm's sum", total, *x.shape)


def _after_norm(
    like: Layer, norm: Any, layer: Any, x: Array, residual: Array | None, *cache: Any
) -> tuple[Array, Array]:
    """The layer's result for the normalised `x + residual`, and that sum."""
    if not _is_ours(layer, like):
        normalised, total = normalise(like, norm, x, residual)
        return like._prepared("a layer's result", layer(like._rounded(normalised), *cache), *x.shape), total
    if _is_ours(norm, like) and not (norm._plain or layer._plain):
        projected, total = layer._first.after_norm(x, residual, norm._weights)
    else:
        normalised, total = normalise(like, norm, x, residual)
        projected = layer._first(normalised, layer._plain)
    out = layer._finish(projected, *cache)
    return out if out.flags.c_contiguous else like._laid_out(out), total  # a GPU pads its rows


def _is_ours(layer: Any, like: Layer) -> bool:
    """A user may have replaced a layer with any callable. That is called as it is, and its result is checked."""
    return type(layer) in _OUR_LAYERS and layer._kind == like._kind
