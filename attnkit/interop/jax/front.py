"""`attention` for JAX's arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from attnkit.arguments.call import check_call
from attnkit.core.checks import check_flag, check_number
from attnkit.dispatch import registry
from attnkit.interop import passes, recipe
from attnkit.interop.jax import callbacks, derivatives, functions, words
from attnkit.variants.table import Table

_NUMBERS = ("scale", "softcap", "dropout")


def attention(q: jax.Array, k: jax.Array, v: jax.Array, *, return_lse: bool = False, **options: Any) -> Any:
    """`attnkit.attention` on JAX arrays, under `jit`, `grad` and `vmap`.

    Gradients flow from the result and from `lse` to `q`, `k`, `v`, `bias`, `sinks`, `alibi_slopes` and the arrays that
    a `score_mod` closes over. A second derivative raises.

    Args:
        q, k, v: Arrays shaped as for `attnkit.attention`. For the order of axes of `jax.nn.dot_product_attention`, pass
            `layout="blhd"`.
        return_lse: Also return each query's log-sum-exp.
        **options: Every other option of `attnkit.attention`, except `out`. A `score_mod` or `mask_mod` may be written
            with `jax.numpy`, and `seed` may be a key of `jax.random`. `scale`, `softcap` and `dropout` cannot be
            traced.

    Returns:
        The result, or `(result, lse)`, as JAX arrays.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from attnkit.interop.jax import attention
        >>> q, k, v = jax.random.normal(jax.random.key(0), (3, 1, 2, 32, 16))
        >>> def loss(gains):
        ...     return attention(q, k, v, score_mod=lambda score, b, h, q_pos, kv_pos: gains[h] * score).sum()
        >>> jax.jit(jax.grad(loss))(jnp.ones(2)).shape
        (2,)
    """
    q, k, v = map(jnp.asarray, (q, k, v))
    for name in _NUMBERS:
        if isinstance(options.get(name), jax.core.Tracer):
            raise TypeError(f"{name} must be a plain number, not a traced one. To learn it, use it in a score_mod")
        if options.get(name) is not None:
            options[name] = check_number(name, options[name])
    _check(q, k, v, options)
    if options.get("seed") is not None:  # as an array, a new seed compiles nothing
        options["seed"] = words.from_seed(options["seed"])
    parts = _Recipe("float64" if q.dtype == jnp.float64 else "float32")
    constants = passes.Constants(parts.text(options), tuple(parts.integers), tuple(parts.floats))
    wants_lse = check_flag("return_lse", return_lse)
    wide = tuple((number, x.dtype) for number, x in enumerate(parts.arrays) if isinstance(x, words.Words))
    inputs = [q, k, v, *(x.halves if isinstance(x, words.Words) else x for x in parts.arrays)]
    settings = callbacks.Settings(constants, options.get("layout", "bhld"), wide)
    out, lse = derivatives.attend(settings, *callbacks.varying_alike(inputs, inputs))
    return (out, lse) if wants_lse else out


def _check(q: jax.Array, k: jax.Array, v: jax.Array, options: dict[str, Any]) -> None:
    """Checks shapes and dtypes now. An error from inside a compiled program would be harder to read."""

    def blank(x: Any) -> Any:
        return np.broadcast_to(np.zeros((), x.dtype), x.shape) if isinstance(x, jax.Array) else x

    given: dict[str, Any] = dict(options, seed=0) if isinstance(options.get("seed"), jax.Array) else dict(options)
    if (stage := given.pop("stage", None)) is not None:
        registry.stage(stage)
    if isinstance(given.get("cu_seqlens_q"), jax.Array) or isinstance(given.get("cu_seqlens_k"), jax.Array):
        given["q_lengths"] = given["kv_lengths"] = None  # they need not fit sequences that are blank
    if given.get("page_table") is None:
        check_call(*map(blank, (q, k, v)), **{name: blank(value) for name, value in given.items()})


class _Recipe(recipe.Recipe):
    def __init__(self, score_dtype: str) -> None:
        super().__init__()
        self._score_dtype = score_dtype

    def is_array(self, value: Any) -> bool:
        return isinstance(value, (jax.Array, words.Words))

    def from_host(self, values: Any, holds_floats: bool) -> Any:
        return words.from_numpy(np.array(values, float) if holds_floats and type(values) is list else values)

    def from_table(self, table: Table) -> Any:
        return words.from_numpy(table.copies.on(None).reshape(table.shape))

    def record(self, name: str, function: Any) -> str:
        return functions.record(self, name, self._score_dtype, function)
