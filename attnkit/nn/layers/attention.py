"""Self-attention with its projections."""

import copy
from typing import Any

import numpy as np

from attnkit.api import attention
from attnkit.cache.history import ALL
from attnkit.cache.kv_cache import KVCache
from attnkit.cache.model_cache import LayerCache
from attnkit.core.checks import check_flag, check_integer
from attnkit.core.layers import Heads, Rotary
from attnkit.core.problem import MAX_V_DIM
from attnkit.core.stage import Stage
from attnkit.cpu import kernel_module
from attnkit.device import arrays, cuda_runtime, launch, streams
from attnkit.device.arrays import Array
from attnkit.gpu.layers import rotary as gpu_rotary
from attnkit.nn.layers import plain as plainly
from attnkit.nn.layers.base import Projecting
from attnkit.nn.layers.choices import Choices


def check_heads(heads: int, width: int) -> int:
    heads = check_integer("heads", heads, 1, width)
    if width % heads or width // heads > MAX_V_DIM:
        raise ValueError(f"heads must divide the width, {width}, into at most {MAX_V_DIM} each; got {heads}")
    return heads


class Attention(Projecting):
    """It may have grouped heads, RoPE and a window of its own. `weight_qkv` has the columns of q, k and v in turn."""

    def __init__(
        self,
        weight_qkv: Array,
        bias_qkv: Array | None,
        weight_out: Array,
        bias_out: Array | None,
        heads: Heads,
        rotary: Rotary | None = None,
        window: tuple[int, None] | None = None,
    ) -> None:
        super().__init__("weight_qkv", weight_qkv, 2, False)
        width, self._heads, self._rotary, self._window = self._shape[0], heads, rotary, window
        self._first = self._linear("qkv", weight_qkv, bias_qkv, (width, (heads.heads + 2 * heads.kv_heads) * heads.dim))
        self._out = self._linear("out", weight_out, bias_out, (heads.heads * heads.dim, width))
        self._choose(False)

    def _choose(self, plain: bool, **choices: Any) -> None:
        self._plain, self._choices = plain, Choices(self._gpu_id, plain, self._window, **choices)

    def _with(self, choices: Choices) -> "Attention":
        layer = copy.copy(self)
        layer._choices = choices
        return layer

    @property
    def _is_capturable(self) -> bool:
        return not self._plain and self._choices.are_capturable

    @streams.borrows_arguments
    def __call__(self, x: Array, cache: KVCache | None = None) -> Array:
        """Runs the layer, and gives a result in the shape of `x`.

        Args:
            x: (batch, length, width), with the layer's dtype and device.
            cache: A `KVCache`. The tokens of `x` are then appended to it, and attend to all that it holds.
        """
        with cuda_runtime.using(self._gpu_id):
            return self._rounded(self._finish(self._project(x), cache))

    @streams.borrows_arguments
    def qkv(self, x: Array) -> tuple[Array, ...]:
        """The queries, keys and values that it attends with, after any RoPE.

        Args:
            x: (batch, length, width), with the layer's dtype and device.

        Returns:
            `(q, k, v)`, each (batch, heads, length, dim).
        """
        with cuda_runtime.using(self._gpu_id):
            self._rotate(projected := self._project(x), None)
            return tuple(each.swapaxes(1, 2).astype(self._dtype, order="C") for each in self._heads.split(projected))

    def _project(self, x: Array) -> Array:
        if (x := self._prepared("x", x)).ndim != 3:
            raise ValueError(f"x must be (batch, length, width), got shape {x.shape}")
        return self._first(x, self._plain)

    def _finish(self, projected: Array, cache: KVCache | None = None, *_: Any) -> Array:
        q, k, v = self._heads.split(projected)
        if cache is None:
            self._rotate(projected, None)
            out = self._attend_among(q, *(_in_8_bits(k, v) if self._choices.quantized else (k, v)))
        else:
            self._choices.check_for_cache()
            self._rotate_and_store(projected, k, v, cache)
            out = self._attend_to_cache(q, k, v, cache)
        out = out.reshape(*q.shape[:2], self._heads.heads * self._heads.dim)
        return self._out(
            np.ascontiguousarray(out) if self._gpu_id is None else launch.kept_for_graphs(out), self._plain
        )

    def _rotate(self, projected: Array, positions: Array | None) -> None:
        if not (self._rotary and projected.size):
            return
        if self._plain:
            plainly.rotate(*self._heads.split(projected)[:2], self._rotary, positions)
        else:
            kernel = kernel_module("rotary") if self._gpu_id is None else gpu_rotary
            kernel.apply(projected, self._heads, self._rotary, positions)

    def _rotate_and_store(self, projected: Array, k: Array, v: Array, cache: KVCache) -> None:
        if not isinstance(cache, LayerCache):
            self._rotate(projected, self._rotary and self._positions_after(cache, k))
            cache.append(k, v, layout="blhd")
            return
        step = cache.step
        if cache.kind != (self._heads[1:], k.dtype, self._gpu_id) or step.slots.shape != k.shape[:2]:
            raise ValueError("this layer's keys do not fit its place in the model's cache")
        if self._gpu_id is not None and not self._plain:
            gpu_rotary.apply(projected, self._heads, self._rotary, step.positions, step.slots, cache.pools)
        else:
            self._rotate(projected, step.positions)
            cache.write(k.swapaxes(1, 2), v.swapaxes(1, 2))

    @staticmethod
    def _positions_after(cache: KVCache, k: Array) -> Array:
        if len(lengths := cache.lengths) != len(k):
            raise ValueError(f"x must have a batch of {len(lengths)}, like the cache; got {len(k)}")
        return arrays.library(arrays.device_of(k)).asarray(lengths[:, None] + np.arange(k.shape[1]))

    def _attend_among(self, q: Array, k: Array, v: Array, cu_seqlens: Array | None = None) -> Array:
        """All are (batch, length, heads, dim)."""
        options = self._choices.options
        if self._plain:
            return self._plainly(q, k.swapaxes(1, 2), v.swapaxes(1, 2))
        if cu_seqlens is None:
            return attention(q, k, v, layout="blhd", **options)
        return attention(q[0], k[0], v[0], layout="blhd", cu_seqlens_q=cu_seqlens, cu_seqlens_k=cu_seqlens, **options)

    def _attend_to_cache(self, q: Array, k: Array, v: Array, cache: KVCache) -> Array:
        step = cache.step if isinstance(cache, LayerCache) else None
        if step and step.is_first and not self._choices.quantized:  # a prompt's keys are read faster outside pages
            return self._attend_among(q, k, v, step.batch.cu_seqlens)
        if self._plain:
            return self._plainly(q, *cache._read_together(ALL))
        options = self._choices.options
        if "q_offset" in options:
            options = self._choices.after(step.earlier if step else cache.lengths - q.shape[1])
        if q.shape[1] > 1:
            return cache.attend(q, layout="blhd", **options)
        return cache.attend(q.swapaxes(1, 2), **options)  # the same, but with no option the cache checks less

    def _plainly(self, q: Array, k: Array, v: Array) -> Array:
        causal, window = self._choices.options["causal"], self._choices.options.get("window")
        return plainly.attention(q.swapaxes(1, 2), k, v, causal, window).swapaxes(1, 2) if q.size else q


def _in_8_bits(k: Array, v: Array) -> list[Array]:
    """The keys and values as a quantized cache gives them back."""
    if not k.size:
        return [k, v]
    batch, length, heads, dim = k.shape
    cache = KVCache(batch, heads, dim, length, dtype=k.dtype, device=arrays.device_of(k), quantized=True)
    cache.append(k, v, layout="blhd")
    return [x.swapaxes(1, 2) for x in cache._read_together(ALL)]


class MultiHeadAttention(Attention):
    """Multi-head self-attention with its input and output projections. It copies its weights.

    Args:
        weight_qkv: (width, 3 x width), with the columns of q, k and v in turn. Its dtype and device are the layer's.
        bias_qkv: (3 x width,).
        weight_out: The output projection, as (inputs, outputs), both `width`.
        bias_out: (width,).
        heads: The number of heads, which must divide the width.
        plain: Run unfused NumPy or CuPy, as a baseline. It then takes no stage, and no option but `causal`.
        stage: As for `attnkit.attention`.
        causal: Likewise, but True by default.
        **options: Its other options, except `layout`, `return_lse`, `out` and `page_table`.

    Examples:
        With a cache, the last token alone gives what it gave in the whole sequence:

        >>> import numpy as np, attnkit
        >>> rng = np.random.default_rng(0)
        >>> weights = [rng.random(shape, np.float32) - 0.5 for shape in [(8, 24), (24,), (8, 8), (8,)]]
        >>> layer = attnkit.nn.MultiHeadAttention(*weights, heads=2)
        >>> x = rng.standard_normal((1, 5, 8), np.float32)
        >>> cache = attnkit.KVCache(sequences=1, kv_heads=2, dim=4, max_length=16)
        >>> layer(x[:, :4], cache).shape
        (1, 4, 8)
        >>> np.allclose(layer(x[:, 4:], cache), layer(x)[:, 4:], atol=1e-5)
        True
    """

    @streams.borrows_arguments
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
        width = Projecting("weight_qkv", weight_qkv, 2, plain)._shape[0]
        heads = check_heads(heads, width)
        super().__init__(weight_qkv, bias_qkv, weight_out, bias_out, Heads(heads, heads, width // heads))
        self._choose(check_flag("plain", plain), stage=stage, causal=causal, **options)
