"""Check a caller's arguments, once, and turn them into a `Problem` and four-axis views."""

import numbers
from typing import Any, NamedTuple

import numpy as np

from attnkit import arrays
from attnkit.arrays import DTYPES, Array
from attnkit.problem import MAX_DIM, MAX_LENGTH, MAX_OFFSET, Offset, Problem, sum_dtype


class Call(NamedTuple):
    """A checked call. `q`, `k` and `v` are views shaped (batch, heads, length, dim)."""

    problem: Problem
    q: Array
    k: Array
    v: Array
    layout: str
    rank: int

    @property
    def lse_shape(self) -> tuple[int, ...]:
        return self.q.shape[4 - self.rank : 3]

    @property
    def out_shape(self) -> tuple[int, ...]:
        batch, heads, q_len, _ = self.q.shape
        swapped = self.layout == "blhd" and self.rank > 2
        leading = (batch, q_len, heads) if swapped else (batch, heads, q_len)
        return (*leading[4 - self.rank :], self.problem.v_dim)


def four_axes(array: Array, layout: str) -> Array:
    """A view shaped (batch, heads, length, dim) of an array as the caller holds it."""
    if layout == "blhd" and array.ndim > 2:
        array = array.swapaxes(-3, -2)
    return array if array.ndim == 4 else array[(None,) * (4 - array.ndim)]


def check_call(
    q: Any,
    k: Any,
    v: Any,
    *,
    layout: str = "bhld",
    scale: Any = None,
    causal: Any = False,
    q_offset: Any = None,
    kv_offset: Any = 0,
) -> Call:
    if not isinstance(layout, str) or layout not in ("bhld", "blhd"):
        raise ValueError(f"layout must be 'bhld' or 'blhd', got {layout!r}")
    given = q, k, v = arrays.as_array("q", q), arrays.as_array("k", k), arrays.as_array("v", v)
    _check_alike(q, k, v)
    q, k, v = four_axes(q, layout), four_axes(k, layout), four_axes(v, layout)
    if fault := _shape_fault(q.shape, k.shape, v.shape):
        shapes = ", ".join(f"{name} {array.shape}" for name, array in zip("qkv", given, strict=True))
        raise ValueError(f"{fault}; got {shapes} with layout={layout!r}")

    (batch, heads, q_len, dim), (_, kv_heads, kv_len, v_dim) = q.shape, v.shape
    kv_start = _check_offset("kv_offset", kv_offset, q)
    if q_offset is None:
        q_start = Offset(kv_start.shared + kv_len - q_len, kv_start.per_sequence)
    else:
        q_start = _check_offset("q_offset", q_offset, q)
    problem = Problem(
        device=arrays.device_of(q),
        dtype=q.dtype,
        out_dtype=q.dtype,
        batch=batch,
        heads=heads,
        kv_heads=kv_heads,
        q_len=q_len,
        kv_len=kv_len,
        dim=dim,
        v_dim=v_dim,
        scale=dim**-0.5 if scale is None else _check_scale(scale, q.dtype),
        causal=check_flag("causal", causal),
        q_offset=q_start,
        kv_offset=kv_start,
    )
    return Call(problem, q, k, v, layout, given[0].ndim)


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def check_out(value: Any, call: Call) -> Array:
    out = arrays.as_array("out", value)
    if arrays.place_of(out) != arrays.place_of(call.q):
        raise ValueError(f"out must be on {arrays.place_of(call.q)}, like q; it is on {arrays.place_of(out)}")
    if out.dtype != call.problem.dtype:
        raise TypeError(f"out must have the dtype of q, {call.problem.dtype}; got {out.dtype}")
    if out.shape != call.out_shape:
        raise ValueError(f"out must have shape {call.out_shape}, got {out.shape}")
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise ValueError("out is read-only; pass a writable array")
    if arrays.may_overlap_itself(out):
        raise ValueError(f"out has elements that share memory (strides {out.strides}); pass a plain array")
    for name, array in (("q", call.q), ("k", call.k), ("v", call.v)):
        if arrays.overlap(out, array):
            raise ValueError(f"out overlaps {name}; pass an array with memory of its own")
    return out


def _check_alike(q: Array, k: Array, v: Array) -> None:
    if q.dtype not in DTYPES.values():
        raise TypeError(f"q has dtype {q.dtype}; it must be one of {', '.join(DTYPES)}")
    if not 2 <= q.ndim <= 4:
        raise ValueError(f"q must have 2, 3 or 4 axes, as in (batch, heads, len, dim); got shape {q.shape}")
    place = arrays.place_of(q)
    for name, array in (("k", k), ("v", v)):
        if arrays.place_of(array) != place:
            raise ValueError(f"{name} must be on {place}, like q; it is on {arrays.place_of(array)}")
        if array.dtype != q.dtype:
            raise TypeError(f"{name} must have the dtype of q, {q.dtype}; got {array.dtype}")
        if array.ndim != q.ndim:
            raise ValueError(f"{name} must have {q.ndim} axes, like q; got shape {array.shape}")


def _shape_fault(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> str | None:
    if not q[0] == k[0] == v[0]:
        return "q, k and v must have the same batch size"
    if k[1:3] != v[1:3]:
        return "k and v must have the same heads and length"
    if q[1] % k[1] if k[1] else q[1]:
        return f"the {q[1]} heads of q must be a multiple of the {k[1]} heads of k and v"
    if q[3] != k[3]:
        return "q and k must have the same dim"
    if not (1 <= q[3] <= MAX_DIM and 1 <= v[3] <= MAX_DIM):
        return f"dim and v_dim must be from 1 to {MAX_DIM}"
    if max(q[2], k[2]) > MAX_LENGTH:
        return f"the lengths of q and k must be at most {MAX_LENGTH}"
    return None


def _check_scale(scale: Any, dtype: np.dtype) -> float:
    is_scalar = isinstance(scale, numbers.Real) or type(scale) is arrays.BFLOAT16.type
    if not is_scalar or isinstance(scale, bool):
        raise TypeError(f"scale must be a number or None, got {scale!r}")
    value = float(scale)
    if not abs(value) <= float(np.finfo(sum_dtype(dtype)).max):
        raise ValueError(f"scale must be finite in {sum_dtype(dtype)}, got {scale!r}")
    return value


def _check_offset(name: str, value: Any, q: Array) -> Offset:
    if is_integer(value):
        _check_offset_range(name, int(value))
        return Offset(int(value))
    batch = q.shape[0]
    wanted = f"{name} must be an integer or one integer per sequence, shape ({batch},)"
    if isinstance(value, list | tuple | range):
        if not all(map(is_integer, value)):
            raise TypeError(f"{wanted}; got {value!r}")
        _check_offset_range(name, max(map(int, value), key=abs, default=0))
        value = np.array(value, np.int64)
    if not hasattr(value, "__dlpack_device__"):
        raise TypeError(f"{wanted}; got {value!r}")
    values = arrays.as_array(name, value)
    if values.dtype.kind not in "iu":
        raise TypeError(f"{wanted}; got dtype {values.dtype}")
    if values.shape not in ((), (batch,)):
        raise ValueError(f"{wanted}; got shape {values.shape}")
    if isinstance(values, np.ndarray):
        _check_offset_range(name, max(int(values.min(initial=0)), int(values.max(initial=0)), key=abs))
    elif arrays.place_of(values) != arrays.place_of(q):
        raise ValueError(f"{name} is on {arrays.place_of(values)}, but q is on {arrays.place_of(q)}")
    return Offset(0, arrays.library(arrays.device_of(values)).broadcast_to(values, (batch,)))


def _check_offset_range(name: str, value: int) -> None:
    if abs(value) > MAX_OFFSET:
        raise ValueError(f"{name} must be from {-MAX_OFFSET} to {MAX_OFFSET}, got {value}")
