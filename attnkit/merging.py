"""Join results over disjoint sets of keys."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from attnkit.arguments.options import check_floats, check_per_head
from attnkit.core.checks import check_layout, place
from attnkit.device import arrays, cuda_runtime, streams
from attnkit.device.arrays import Array
from attnkit.device.formats import DTYPES, acc_dtype


def merge(parts: Iterable[tuple[Array, Array]], *, sinks: Any = None, layout: str = "bhld") -> tuple[Array, Array]:
    """Combines attention results of the same queries over disjoint sets of keys, as split-KV and ring attention do.

    Where positions matter, place each part's keys with `kv_offset`, and give every part the same `q_offset`.

    Args:
        parts: Each the `(out, lse)` of `attention(..., return_lse=True)` over its own keys.
        sinks: As for `attention`. Give them here or to one of the parts, since they must count only once.
        layout: That of each `out`, and of the result: "bhld" or "blhd".

    Returns:
        The `(out, lse)` over all the keys.

    Examples:
        >>> import numpy as np, attnkit
        >>> q, k, v = np.random.default_rng(0).standard_normal((3, 32, 16), np.float32)
        >>> parts = [attnkit.attention(q, k[i : i + 16], v[i : i + 16], return_lse=True) for i in (0, 16)]
        >>> out, lse = attnkit.merge(parts)
        >>> np.allclose(out, attnkit.attention(q, k, v), atol=1e-5)
        True
    """
    return merge_vjp(parts, sinks=sinks, layout=layout)[0]


@dataclass(frozen=True, eq=False)
class MergeGradients:
    parts: list[tuple[Array, Array]]  # the `(d_out, d_lse)` of each, which its own `backward` takes
    sinks: Array | None


def merge_vjp(
    parts: Iterable[tuple[Array, Array]], *, sinks: Any = None, layout: str = "bhld"
) -> tuple[tuple[Array, Array], Callable[..., MergeGradients]]:
    """`merge`, and a function for its backward pass.

    `backward(d_out, d_lse=None)` takes the gradients of a loss with respect to the merged `out` and `lse`. Its result
    has `.parts`, a `(d_out, d_lse)` to pass to each part's own `backward`, and `.sinks`, their gradient or None.

    Args:
        parts, sinks, layout: As for `merge`.

    Returns:
        `((out, lse), backward)`.

    Examples:
        >>> import numpy as np, attnkit
        >>> q, k, v, d_out = np.random.default_rng(0).standard_normal((4, 32, 16), np.float32)
        >>> left, left_backward = attnkit.attention_vjp(q, k[:16], v[:16], return_lse=True)
        >>> right, right_backward = attnkit.attention_vjp(q, k[16:], v[16:], return_lse=True)
        >>> (out, lse), backward = attnkit.merge_vjp([left, right])
        >>> d_left, d_right = backward(d_out).parts
        >>> d_q = left_backward(*d_left).q + right_backward(*d_right).q
        >>> _, whole_backward = attnkit.attention_vjp(q, k, v)
        >>> np.allclose(d_q, whole_backward(d_out).q, atol=1e-5)
        True
    """
    check_layout(layout)
    parts = list(parts)
    if not parts or not all(isinstance(part, (tuple, list)) and len(part) == 2 for part in parts):
        raise ValueError("merge takes a list of one or more (out, lse) pairs, as attention(..., return_lse=True) gives")
    given = [array for part in parts for array in part]
    with streams.borrowing(*given, sinks):
        result, of_arrays = _merge_vjp(parts, sinks, layout)

    def backward(d_out: Array, d_lse: Array | None = None) -> MergeGradients:
        with streams.borrowing(*given, d_out, d_lse):
            return of_arrays(d_out, d_lse)

    return result, backward


def _merge_vjp(parts: list[Any], sinks: Any, layout: str) -> tuple[tuple[Array, Array], Callable[..., MergeGradients]]:
    outs, lses = _check_parts(parts, layout)
    first, gpu_id = outs[0], arrays.gpu_of(outs[0])
    library, accumulator = arrays.library(arrays.device_of(first)), acc_dtype(first.dtype)
    with cuda_runtime.using(gpu_id), np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        logs = [lse.astype(accumulator, copy=False) for lse in lses]
        if sinks is not None:
            heads = lses[0].shape[-2] if first.ndim > 2 else 1
            per_head = library.asarray(check_per_head("sinks", sinks, heads, accumulator, gpu_id)).astype(accumulator)
            logs.append(library.broadcast_to(per_head[:, None] if first.ndim > 2 else per_head, lses[0].shape))
        shares, largest, total = shares_of(logs, [1] * len(logs))
        merged = weighted_sum(outs, shares, layout)
        result = merged.astype(first.dtype, copy=False), largest + library.log(total)

    def backward(d_out: Array, d_lse: Array | None = None) -> MergeGradients:
        d_out = _check_gradient("d_out", d_out, result[0]).astype(accumulator, copy=False)
        d_lse = 0 if d_lse is None else _check_gradient("d_lse", d_lse, result[1])

        def by_log(share: Array, out: Any) -> Array:
            """The gradient of a part's `lse`. A larger share pulls the result towards that part's `out`."""
            pull = _beside_out((d_out * (out - merged)).sum(-1), layout)
            return library.where(share == 0, share, share * (pull + d_lse))

        with cuda_runtime.using(gpu_id), np.errstate(invalid="ignore", over="ignore"):
            of_parts = [
                (
                    (_beside_out(share, layout)[..., None] * d_out).astype(out.dtype),
                    by_log(share, out.astype(accumulator)).astype(lse.dtype),
                )
                for share, out, lse in zip(shares, outs, lses, strict=False)
            ]
            if sinks is None:
                return MergeGradients(of_parts, None)
            by_row = by_log(shares[-1], 0)[(None,) * (4 - first.ndim)]
            return MergeGradients(of_parts, by_row.sum((0, 2)).astype(check_floats("sinks", sinks, gpu_id).dtype))

    return result, backward


def shares_of(row_maxes: Sequence[Array], row_sums: Sequence[Any]) -> tuple[list[Array], Array, Array]:
    """Each part's share of each row, and the `row_max` and `row_sum` of all together."""
    dtype = row_maxes[0].dtype
    row_max = functools.reduce(np.maximum, row_maxes, np.finfo(dtype).min)  # finite, so that empty rows give no NaN
    weights = [np.exp(its_max - row_max) * its_sum for its_max, its_sum in zip(row_maxes, row_sums, strict=True)]
    row_sum = functools.reduce(np.add, weights)
    divisor = row_sum + (row_sum == 0)
    return [weight / divisor for weight in weights], row_max, row_sum


def weighted_sum(outs: Sequence[Array], shares: Sequence[Array], layout: str) -> Array:
    """A share with no `out` is a sink's."""
    factors = (
        (_beside_out(share, layout)[..., None], out.astype(share.dtype, copy=False))
        for out, share in zip(outs, shares, strict=False)
    )
    total = np.multiply(*next(factors))
    term = np.empty_like(total)  # reused: on a Dask worker, fresh memory costs more than the arithmetic
    for share, out in factors:
        total += np.multiply(share, out, out=term)
    return total


def _check_gradient(name: str, value: Any, like: Array) -> Array:
    array = arrays.as_array(name, value)
    if array.dtype != like.dtype:
        raise TypeError(f"{name} must be {like.dtype}, got {array.dtype}")
    if (array.shape, arrays.gpu_of(array)) != (like.shape, arrays.gpu_of(like)):
        raise ValueError(
            f"{name} must have shape {like.shape} and be on {place(arrays.gpu_of(like))}; "
            f"got {array.shape} on {place(arrays.gpu_of(array))}"
        )
    return array


def _beside_out(per_row: Array, layout: str) -> Array:
    return per_row.swapaxes(-1, -2) if layout == "blhd" and per_row.ndim > 1 else per_row


def _check_parts(parts: Any, layout: str) -> tuple[list[Array], list[Array]]:
    outs = [arrays.as_array(f"the out of part {i}", out) for i, (out, _) in enumerate(parts)]
    lses = [arrays.as_array(f"the lse of part {i}", lse) for i, (_, lse) in enumerate(parts)]
    first = outs[0]
    if not 2 <= first.ndim <= 4:
        raise ValueError(f"each out must have 2, 3 or 4 axes; got shape {first.shape}")
    for i, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        if out.dtype != first.dtype or not {out.dtype, lse.dtype} <= set(DTYPES.values()):
            raise TypeError(
                f"part {i} has dtypes {out.dtype} and {lse.dtype}; they must be floats, each out's the same"
            )
        if {arrays.gpu_of(out), arrays.gpu_of(lse)} != {arrays.gpu_of(first)}:
            raise ValueError(f"part {i} must be wholly on {place(arrays.gpu_of(first))}, like the first out")
        if out.shape != first.shape or _beside_out(lse, layout).shape != first.shape[:-1]:
            raise ValueError(
                f"part {i} has out {out.shape} and lse {lse.shape}. Each out must be {first.shape} in layout "
                f"{layout!r}, and each lse (batch, heads, q_len)"
            )
    return outs, lses
