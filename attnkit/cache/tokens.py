"""Check the arguments that give or name tokens."""

from typing import Any, NamedTuple

import numpy as np

from attnkit.arguments import sequences
from attnkit.arguments.call import any_on_gpu
from attnkit.arguments.inputs import four_axes
from attnkit.core.checks import check_layout, check_like
from attnkit.device import arrays
from attnkit.device.arrays import Array


class Batch(NamedTuple):
    """How many tokens an append gives each of its sequences."""

    sequences: int
    rows: int  # of its arrays: for each sequence, or in all if they are packed
    lengths: Array | None = None
    cu_seqlens: Array | None = None

    @property
    def are_counted_on_host(self) -> bool:
        return not any_on_gpu(self.cu_seqlens if self.lengths is None else self.lengths)

    def counts(self) -> np.ndarray:
        """The tokens for each sequence. `lengths` and `cu_seqlens` must be on the host."""
        if self.lengths is not None:
            return self.lengths.astype(np.int64)
        return (
            np.full(self.sequences, self.rows) if self.cu_seqlens is None else np.diff(self.cu_seqlens.astype(np.int64))
        )


class Tokens(NamedTuple):
    stored: list[Array]  # for each pool, (batch, kv_heads, rows, dim), with a batch of 1 if they are packed
    batch: Batch


def check_like_cache(name: str, value: Any, dtype: np.dtype, gpu_id: int | None) -> Array:
    array = arrays.as_array(name, value)
    check_like(name, array.dtype, arrays.gpu_of(array), "the cache", dtype, gpu_id)
    if not 2 <= array.ndim <= 4:
        raise ValueError(f"{name} must have 2, 3 or 4 axes, as in (batch, heads, len, dim); got shape {array.shape}")
    return array


def check_tokens(
    k: Array, v: Array | None, lengths: Any, cu_seqlens: Any, layout: str, shape: tuple[int, int, int, int]
) -> Tokens:
    """Checks the arguments of an append against `shape`, which is (sequences, kv_heads, dim, v_dim)."""
    check_layout(layout)
    (count, heads, dim, v_dim), gpu_id, given = shape, arrays.gpu_of(k), (k, v)
    k, v = four_axes(k, layout), None if v is None else four_axes(v, layout)
    batch, rows = count if cu_seqlens is None else 1, k.shape[2]
    if k.shape != (batch, heads, rows, dim) or (v is not None and v.shape != (batch, heads, rows, v_dim)):
        axes = ["tokens", heads] if layout == "blhd" else [heads, "tokens"]
        front = ", ".join(map(str, [count, *axes] if cu_seqlens is None else axes))
        wanted = f"k must be ({front}, {dim})" + ("" if v is None else f" and v ({front}, {v_dim})")
        found = " and ".join(f"{name} {x.shape}" for name, x in zip("kv", given, strict=True) if x is not None)
        raise ValueError(f"for {count} sequences, {wanted}; got {found}")
    if cu_seqlens is not None:
        cu_seqlens = sequences.check_cu_seqlens("cu_seqlens", cu_seqlens, rows, gpu_id)
        if cu_seqlens.size != count + 1:
            raise ValueError(f"cu_seqlens must have {count + 1} entries for {count} sequences, got {cu_seqlens.size}")
    lengths = sequences.check_lengths("lengths", lengths, count, gpu_id, rows, cu_seqlens)
    return Tokens([k] if v is None else [k, v], Batch(count, rows, lengths, cu_seqlens))


def check_kept(tokens: Any, kv_heads: int) -> np.ndarray:
    """The argument of `keep`, on the host, as (1 or kv_heads, count)."""
    kept = arrays.to_numpy(arrays.as_array("tokens", tokens)) if arrays.is_array(tokens) else np.asarray(tokens)
    if kept.size and kept.dtype.kind not in "iu":
        raise TypeError(f"tokens must be integer indices, got dtype {kept.dtype}")
    if kept.shape[:-1] not in ((), (1,), (kv_heads,)) or not kept.ndim:
        raise ValueError(f"tokens must be (count,) or ({kv_heads}, count), got shape {kept.shape}")
    kept = np.atleast_2d(kept).astype(np.int64)
    if (kept[:, 1:] <= kept[:, :-1]).any():
        raise ValueError("tokens must rise, with none given twice; sort them")
    return kept
