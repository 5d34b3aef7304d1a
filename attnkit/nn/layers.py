"""The layers of a transformer. Each runs fused, or with `plain=True` as one would write it in NumPy."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from attnkit import api, arrays, registry
from attnkit.arrays import Array
from attnkit.cache.kv_cache import KVCache
from attnkit.checks import check_flag, check_floating, check_like
from attnkit.errors import UnsupportedError
from attnkit.nn import plain as plainly
from attnkit.nn.config import check_eps, check_gelu, check_heads
from attnkit.nn.linear import Linear
from attnkit.problem import sum_dtype
from attnkit.stage_base import Stage

CPU_ONLY = "attnkit.nn runs only on the CPU in this release"


class Layer:
    """Its dtype and width are those of its first weight. 16-bit inputs are computed in float32."""

    def __init__(self, name: str, first: Array, axes: int, plain: bool) -> None:
        first = arrays.as_array(name, first)
        if arrays.device_of(first) != "cpu":
            raise UnsupportedError(CPU_ONLY)
        check_floating(name, first.dtype)
        if first.ndim != axes or not first.size:
            raise ValueError(f"{name} must be a {('vector', 'matrix')[axes - 1]} that is not empty, got {first.shape}")
        self._dtype, self._shape, self._plain = first.dtype, first.shape, check_flag("plain", plain)

    def _checked(self, name: str, value: Array, *shape: int) -> Array:
        """With no shape, it may have any whose last axis is the layer's width."""
        array = arrays.as_array(name, value)
        check_like(name, array.dtype, arrays.gpu_of(array), "the layer", self._dtype, None)
        if array.shape != shape if shape else array.shape[-1:] != self._shape[:1]:
            raise ValueError(f"{name} must have shape {shape or f'(..., {self._shape[0]})'}, got {array.shape}")
        return array

    def _linear(self, which: str, weight: Array, bias: Array, inputs: int, outputs: int) -> Linear:
        return Linear(
            self._checked(f"weight_{which}", weight, inputs, outputs), self._checked(f"bias_{which}", bias, outputs)
        )

    def _widened(self, name: str, value: Array, *shape: int) -> Array:
        return np.require(self._checked(name, value, *shape), sum_dtype(self._dtype), ["C", "A"])

    def _rounded(self, array: Array) -> Array:
        return array.astype(self._dtype, copy=False)


class LayerNorm(Layer):
    def __init__(self, weight: Array, bias: Array, *, eps: float = 1e-5, plain: bool = False) -> None:
        super().__init__("weight", weight, 1, plain)
        self._weight = self._widened("weight", weight, *self._shape).copy()
        self._bias, self._eps = self._widened("bias", bias, *self._shape).copy(), check_eps(eps)

    def __call__(self, x: Array, residual: Array | None = None) -> Any:
        """`x` normalised along its last axis. With a residual, the same of `x + residual`, and then that sum."""
        from attnkit.cpu import layer_norm  # it imports Numba

        x = self._widened("x", x)
        added = None if residual is None else self._widened("residual", residual, *x.shape)
        if self._plain:
            total = x if added is None else x + added
            out = plainly.layer_norm(total, self._weight, self._bias, self._eps)
        else:
            out, total = layer_norm.apply(x, added, self._weight, self._bias, self._eps)
        return self._rounded(out) if added is None else (self._rounded(out), self._rounded(total))


class MLP(Layer):
    """`gelu(x @ weight_in + bias_in) @ weight_out + bias_out`, where `gelu` is "tanh" or "exact"."""

    def __init__(
        self,
        weight_in: Array,
        bias_in: Array,
        weight_out: Array,
        bias_out: Array,
        *,
        gelu: str = "tanh",
        plain: bool = False,
    ) -> None:
        super().__init__("weight_in", weight_in, 2, plain)
        (width, hidden), self._gelu = self._shape, check_gelu(gelu)
        self._in = self._linear("in", weight_in, bias_in, width, hidden)
        self._out = self._linear("out", weight_out, bias_out, hidden, width)

    def __call__(self, x: Array) -> Array:
        return self._rounded(self._out(self._in(self._widened("x", x), self._plain, self._gelu), self._plain))


class MultiHeadAttention(Layer):
    """`weight_qkv` is (width, 3 * width), for q, k and v in turn. The options are those of `attnkit.attention`."""

    def __init__(
        self,
        weight_qkv: Array,
        bias_qkv: Array,
        weight_out: Array,
        bias_out: Array,
        *,
        heads: int,
        plain: bool = False,
        stage: str | Stage | None = None,
        causal: bool = True,
        **options: Any,
    ) -> None:
        super().__init__("weight_qkv", weight_qkv, 2, plain)
        width = self._shape[0]
        self._heads = check_heads(heads, width)
        self._qkv = self._linear("qkv", weight_qkv, bias_qkv, width, 3 * width)
        self._out = self._linear("out", weight_out, bias_out, width, width)
        self._choose(stage, causal, **options)

    def _choose(self, stage: str | Stage | None, causal: bool = True, **options: Any) -> None:
        if self._plain and (stage or options):
            raise ValueError("plain attention takes no stage, and no option but causal")
        if taken := options.keys() & {"layout", "out", "return_lse", "page_table"}:
            raise TypeError(f"{min(taken)} is the layer's to choose")
        self._options = {"stage": stage and registry.stage(stage), "causal": check_flag("causal", causal), **options}

    def __call__(self, x: Array, cache: KVCache | None = None) -> Array:
        """`x` is (batch, length, width). With a cache, its tokens are appended, and attend to all that are there."""
        q, k, v = self._project(x)
        batch, heads, length, dim = q.shape
        out, attend = np.empty((batch, length, heads, dim), q.dtype), functools.partial(api.attention, q, k, v)
        if cache is not None:
            cache.append(k, v)
            attend = functools.partial(cache.attend, q)
        if not self._plain:
            attend(out=out.swapaxes(1, 2), **self._options)
        elif out.size:
            if cache is not None:
                k, v = map(np.stack, zip(*map(cache.read, range(batch)), strict=True))
            out[...] = plainly.attention(q, k, v, self._options["causal"]).swapaxes(1, 2)
        return self._rounded(self._out(out.reshape(batch, length, heads * dim), self._plain))

    def qkv(self, x: Array) -> tuple[Array, ...]:
        """What it attends with, each (batch, heads, length, dim)."""
        return tuple(each.astype(self._dtype, order="C") for each in self._project(x))

    def _project(self, x: Array) -> Array:
        if (x := self._widened("x", x)).ndim != 3:
            raise ValueError(f"x must be (batch, length, width), got shape {x.shape}")
        parts = self._qkv(x, self._plain).reshape(*x.shape[:2], 3, self._heads, x.shape[2] // self._heads)
        return parts.transpose(2, 0, 3, 1, 4)


class Vocabulary(Layer):
    """One matrix, (width, vocab_size), both embeds the tokens and gives their logits."""

    def __init__(self, weight: Array) -> None:
        super().__init__("weight", weight, 2, False)
        self._matrix = Linear(weight, np.zeros(weight.shape[1]))

    def __call__(self, x: Array) -> Array:
        return self._rounded(self._matrix(self._widened("x", x), self._plain))

    def embed(self, ids: Array) -> Array:
        return self._rounded(self._matrix.columns(ids))


class Block:
    """`x += attention(norm_1(x))`, and then `x += mlp(norm_2(x))`."""

    def __init__(self, norm_1: LayerNorm, attention: MultiHeadAttention, norm_2: LayerNorm, mlp: MLP) -> None:
        self.norm_1, self.attention, self.norm_2, self.mlp = norm_1, attention, norm_2, mlp

    def __call__(self, x: Array, cache: KVCache | None = None) -> Array:
        return np.add(*self._step(x, self.norm_1(x), cache))

    def _with(self, changed: Callable[[Any, str], Any]) -> "Block":
        """Of `changed(layer, kind)` for each layer."""
        layers = self.norm_1, self.attention, self.norm_2, self.mlp
        return Block(*map(changed, layers, ("layer_norm", "attention", "layer_norm", "mlp")))

    def _step(self, x: Array, normalised: Array, cache: KVCache | None) -> tuple[Array, Array]:
        """Its result as two terms, so that the next LayerNorm can add them as it reads them."""
        normalised, x = self.norm_2(self.attention(normalised, cache), x)
        return self.mlp(normalised), x
