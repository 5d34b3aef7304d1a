"""Each layer as a user would write it with NumPy or CuPy alone."""

import math

import numpy as np
import scipy

from attnkit.core.layers import Activation, NormWeights, Rotary
from attnkit.device import arrays
from attnkit.device.arrays import Array
from attnkit.device.formats import acc_dtype


def attention(q: Array, k: Array, v: Array, causal: bool, window: tuple[int, None] | None = None) -> Array:
    xp, dtype = arrays.library(arrays.device_of(q)), q.dtype
    if dtype.itemsize == 2:  # NumPy has no fast 16-bit product, and both would sum the softmax in 16 bits
        q, k, v = (x.astype(np.float32) for x in (q, k, v))
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat(group, axis=1), v.repeat(group, axis=1)
    scores = (q * q.shape[-1] ** -0.5) @ k.swapaxes(-1, -2)
    q_len, kv_len = scores.shape[-2:]
    if causal:
        scores = xp.where(xp.tri(q_len, kv_len, kv_len - q_len, dtype=bool), scores, -np.inf)
    if window:
        scores = xp.where(xp.tri(q_len, kv_len, kv_len - q_len - window[0] - 1, dtype=bool), -np.inf, scores)
    weights = xp.exp(scores - scores.max(axis=-1, keepdims=True))
    return (weights @ v / weights.sum(axis=-1, keepdims=True)).astype(dtype, copy=False)


def rotate(q: Array, k: Array, rotary: Rotary, positions: Array | None) -> None:
    """In place. They are (batch, length, heads, dim)."""
    xp, wide = arrays.library(arrays.device_of(q)), acc_dtype(q.dtype)
    angles = 2 * math.pi * (xp.arange(q.shape[1]) if positions is None else positions)[..., None, None] * rotary.turns
    cosines, sines = ((rotary.scale * x).astype(wide) for x in (np.cos(angles), np.sin(angles)))
    for which, heads in enumerate((q, k)):
        x = heads.astype(wide)
        if rotary.norms is not None:
            x, _ = norm(x, None, NormWeights(rotary.norms[which], None, rotary.eps))
        first, second = np.split(x, 2, -1)
        heads[...] = np.concatenate([first * cosines - second * sines, second * cosines + first * sines], -1)


def norm(x: Array, residual: Array | None, weights: NormWeights) -> tuple[Array, Array]:
    weight, bias, eps = weights
    x = x.astype(weight.dtype, copy=False)
    x = x if residual is None else x + residual.astype(x.dtype, copy=False)
    centred = x if bias is None else x - x.mean(-1, keepdims=True)
    scaled = centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + eps) * weight
    return scaled if bias is None else scaled + bias, x


def bias_and_activation(product: Array, bias: Array, activation: Activation, group: int) -> Array:
    """For SwiGLU, the columns are `group` gates and then `group` ups, again and again."""
    x = product.astype(bias.dtype, copy=False)
    x += bias
    if activation == "swiglu":
        (rows, columns), pairs = x.shape, x.reshape(len(x), x.shape[1] // (2 * group), 2, group)
        gate, up = pairs[:, :, 0], pairs[:, :, 1]
        x = (gate * scipy.special.expit(gate) * up).reshape(rows, columns // 2)
    elif activation == "exact":
        x = 0.5 * x * (1 + scipy.special.erf(x / math.sqrt(2)))
    elif activation == "tanh":
        x = 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return x.astype(product.dtype, copy=False)
