"""Check a caller's arguments, once, and turn them into a `Problem` and its `Operands`."""

import functools
import numbers
from typing import Any, NamedTuple

import numpy as np

from attnkit import arrays
from attnkit.arrays import DTYPES, Array
from attnkit.problem import MAX_DIM, MAX_LENGTH, MAX_OFFSET, Operands, Problem, sum_dtype

Shape = tuple[int, ...]
Signature = tuple[Shape, np.dtype, int | None]  # all that the checks need of an array; the last is its GPU


class Call(NamedTuple):
    """A checked call. `operands` holds the inputs only."""

    problem: Problem
    operands: Operands
    layout: str
    out_shape: Shape  # as the caller will see it

    @property
    def rows_shape(self) -> Shape:
        return self.problem.batch, self.problem.heads, self.problem.q_len

    @property
    def lse_shape(self) -> Shape:
        return self.rows_shape[4 - len(self.out_shape) :]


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
    q, k, v = arrays.as_array("q", q), arrays.as_array("k", k), arrays.as_array("v", v)
    kv_offset, kv_offsets = _check_offset("kv_offset", kv_offset, q)
    q_offset, q_offsets = (None, kv_offsets) if q_offset is None else _check_offset("q_offset", q_offset, q)
    problem = _describe(
        (q.shape, q.dtype, arrays.gpu_of(q)),
        (k.shape, k.dtype, arrays.gpu_of(k)),
        (v.shape, v.dtype, arrays.gpu_of(v)),
        layout,
        None if scale is None else _check_number("scale", scale),
        check_flag("causal", causal),
        q_offset,
        kv_offset,
    )
    views = four_axes(q, layout), four_axes(k, layout), four_axes(v, layout)
    operands = Operands(*views, q_offsets=q_offsets, kv_offsets=kv_offsets)
    return Call(problem, operands, layout, (*q.shape[:-1], problem.v_dim))


def check_out(value: Any, call: Call) -> Array:
    out = arrays.as_array("out", value)
    _check_like_q("out", out.dtype, arrays.gpu_of(out), call.problem.dtype, call.problem.gpu_id)
    if out.shape != call.out_shape:
        raise ValueError(f"out must have shape {call.out_shape}, got {out.shape}")
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise ValueError("out is read-only; pass a writable array")
    if arrays.may_overlap_itself(out):
        raise ValueError(f"out has elements that share memory (strides {out.strides}); pass a plain array")
    for name, array in zip("qkv", call.operands, strict=False):
        if arrays.overlap(out, array):
            raise ValueError(f"out overlaps {name}; pass an array with memory of its own")
    return out


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def is_integer(value: Any) -> bool:
    return isinstance(value, (int, np.integer)) and not isinstance(value, bool)


def four_axes(array: Array, layout: str) -> Array:
    """A view shaped (batch, heads, length, dim) of an array as the caller holds it."""
    if layout == "blhd" and array.ndim > 2:
        array = array.swapaxes(-3, -2)
    return array if array.ndim == 4 else array[(None,) * (4 - array.ndim)]


@functools.lru_cache(maxsize=1024)
def _describe(
    q: Signature,
    k: Signature,
    v: Signature,
    layout: str,
    scale: float | None,
    causal: bool,
    q_offset: int | None,
    kv_offset: int,
) -> Problem:
    q_shape, dtype, gpu_id = q
    if dtype not in DTYPES.values():
        raise TypeError(f"q has dtype {dtype}; it must be one of {', '.join(DTYPES)}")
    if not 2 <= len(q_shape) <= 4:
        raise ValueError(f"q must have 2, 3 or 4 axes, as in (batch, heads, len, dim); got shape {q_shape}")
    for name, (shape, its_dtype, its_gpu) in (("k", k), ("v", v)):
        _check_like_q(name, its_dtype, its_gpu, dtype, gpu_id)
        if len(shape) != len(q_shape):
            raise ValueError(f"{name} must have {len(q_shape)} axes, like q; got shape {shape}")
    shapes = [_four_sizes(shape, layout) for shape, _, _ in (q, k, v)]
    if fault := _shape_fault(*shapes):
        raise ValueError(f"{fault}; got q {q[0]}, k {k[0]}, v {v[0]} with layout={layout!r}")
    if scale is not None and not abs(scale) <= float(np.finfo(sum_dtype(dtype)).max):
        raise ValueError(f"scale must be finite in {sum_dtype(dtype)}, got {scale}")

    (batch, heads, q_len, dim), _, (_, kv_heads, kv_len, v_dim) = shapes
    return Problem(
        gpu_id=gpu_id,
        dtype=dtype,
        out_dtype=dtype,
        batch=batch,
        heads=heads,
        kv_heads=kv_heads,
        q_len=q_len,
        kv_len=kv_len,
        dim=dim,
        v_dim=v_dim,
        scale=dim**-0.5 if scale is None else scale,
        causal=causal,
        q_offset=kv_offset + kv_len - q_len if q_offset is None else q_offset,
        kv_offset=kv_offset,
    )


def _check_like_q(name: str, dtype: np.dtype, gpu: int | None, q_dtype: np.dtype, q_gpu: int | None) -> None:
    if gpu != q_gpu:
        raise ValueError(f"{name} must be on {_place(q_gpu)}, like q; it is on {_place(gpu)}")
    if dtype != q_dtype:
        raise TypeError(f"{name} must have the dtype of q, {q_dtype}; got {dtype}")


def _place(gpu: int | None) -> str:
    return "the CPU" if gpu is None else f"GPU {gpu}"


def _four_sizes(shape: Shape, layout: str) -> Shape:
    batch, outer, inner, dim = (1,) * (4 - len(shape)) + shape
    return (batch, inner, outer, dim) if layout == "blhd" and len(shape) > 2 else (batch, outer, inner, dim)


def _shape_fault(q: Shape, k: Shape, v: Shape) -> str | None:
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


def _check_number(name: str, value: Any) -> float:
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if not isinstance(value, (float, numbers.Real, arrays.BFLOAT16.type)) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number or None, got {value!r}")
    return float(value)


def _check_offset(name: str, value: Any, q: Array) -> tuple[int, Array | None]:
    """The part that all sequences share, and the part that is each one's own."""
    if is_integer(value):
        return _check_offset_range(name, int(value)), None
    batch = q.shape[0] if q.ndim == 4 else 1
    wanted = f"{name} must be an integer or one integer per sequence, shape ({batch},)"
    if isinstance(value, (list, tuple, range)) and all(map(is_integer, value)):
        _check_offset_range(name, max(map(int, value), key=abs, default=0))
        value = np.array(value, np.int64)
    if not hasattr(value, "__dlpack_device__") or isinstance(value, np.generic):
        raise TypeError(f"{wanted}; got {value!r}")
    values = arrays.as_array(name, value)
    if values.dtype.kind not in "iu":
        raise TypeError(f"{wanted}; got dtype {values.dtype}")
    if values.shape not in ((), (batch,)):
        raise ValueError(f"{wanted}; got shape {values.shape}")
    if isinstance(values, np.ndarray):
        _check_offset_range(name, max(int(values.min(initial=0)), int(values.max(initial=0)), key=abs))
    elif arrays.gpu_of(values) != arrays.gpu_of(q):
        raise ValueError(f"{name} is on {_place(arrays.gpu_of(values))}, but q is on {_place(arrays.gpu_of(q))}")
    return 0, arrays.library(arrays.device_of(values)).broadcast_to(values, (batch,))


def _check_offset_range(name: str, value: int) -> int:
    if abs(value) > MAX_OFFSET:
        raise ValueError(f"{name} must be from {-MAX_OFFSET} to {MAX_OFFSET}, got {value}")
    return value
