"""What a user would write with NumPy or CuPy alone."""

from collections.abc import Mapping

import numpy as np

from attnkit import arrays
from attnkit.arrays import Array
from attnkit.problem import Problem

NAMES = {"cpu": "numpy", "gpu": "cupy"}
_MOST_BYTES = {"cpu": 2**32, "gpu": 2**34}


def plain_attention(q: Array, k: Array, v: Array, causal: bool) -> Array:
    xp, dtype = arrays.library(arrays.device_of(q)), q.dtype
    if dtype.itemsize == 2:  # NumPy has no fast 16-bit product, and both would sum the softmax in 16 bits
        q, k, v = (x.astype(np.float32) for x in (q, k, v))
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat(group, axis=1), v.repeat(group, axis=1)
    scores = (q * q.shape[-1] ** -0.5) @ k.swapaxes(-1, -2)
    if causal:
        q_len, kv_len = scores.shape[-2:]
        scores = xp.where(xp.tri(q_len, kv_len, kv_len - q_len, dtype=bool), scores, -np.inf)
    weights = xp.exp(scores - scores.max(axis=-1, keepdims=True))
    return (weights @ v / weights.sum(axis=-1, keepdims=True)).astype(dtype, copy=False)


def why_unsupported(problem: Problem, options: Mapping[str, object]) -> str | None:
    if options.keys() - {"causal", "deterministic"}:
        return "it is written for plain and causal attention only"
    if problem.causal and problem.q_len > problem.kv_len:
        return "it gives NaN for a query that sees no key"
    needed = 3 * problem.rows * problem.kv_len * problem.sum_dtype.itemsize
    if needed > _MOST_BYTES[problem.device]:
        return f"its scores would take {needed / 2**30:.0f} GiB"
    return None
