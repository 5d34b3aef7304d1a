"""Check q, k and v, and describe them as a `Problem`. All but their batch and lengths is checked once for each kind."""

import functools
from typing import Any

import numpy as np
from msgspec.structs import replace

from attnkit.core.checks import check_flag, check_floating, check_layout, check_like, check_number
from attnkit.core.problem import MAX_DECODED_QUERIES, MAX_DIM, MAX_LENGTH, MAX_V_DIM, Operands, Problem
from attnkit.device.arrays import Array, gpu_of
from attnkit.device.formats import acc_dtype


class _WrongShapes(ValueError):
    """A fault in the shapes. It is raised again with the shapes as the caller holds them."""


def check_inputs(
    q: Array,
    k: Array,
    v: Array,
    scales: tuple[Array, Array] | None,
    table: Array | None,
    layout: str,
    scale: Any,
    causal: Any,
    deterministic: Any,
) -> tuple[Problem, Operands]:
    if q.ndim == k.ndim == v.ndim == 4 and type(layout) is str and layout == "bhld":
        operands = Operands(q, k, v)
    else:
        operands = Operands(*_with_four_axes(q, k, v, layout, is_paged=table is not None))
    batch, heads, q_len, dim = operands.q.shape
    (k_batch, kv_heads, kv_len, k_dim), (v_batch, v_heads, v_len, v_dim) = operands.k.shape, operands.v.shape
    try:
        kind = _without_lengths(
            (q.dtype, gpu_of(q), heads, dim),
            (k.dtype, gpu_of(k), kv_heads, k_dim),
            (v.dtype, gpu_of(v), v_heads, v_dim),
            None if scale is None else check_number("scale", scale),
            causal if type(causal) is bool else check_flag("causal", causal),
            deterministic is not False and check_flag("deterministic", deterministic),
            scales is not None,
        )
        if kv_len != v_len:
            raise _WrongShapes("k and v must have the same heads and length")
        if q_len > MAX_LENGTH or kv_len > MAX_LENGTH:
            raise _WrongShapes(f"the lengths of q and k must be at most {MAX_LENGTH}")
        if table is not None:
            kind, kv_len = _in_pages(kind, k_batch, v_batch, kv_len, table.shape[1])
            k_scales, v_scales = scales or (None, None)
            operands = replace(operands, page_table=table, k_scales=k_scales, v_scales=v_scales)
        elif not batch == k_batch == v_batch:
            raise _WrongShapes("q, k and v must have the same batch size")
    except _WrongShapes as fault:
        raise ValueError(f"{fault}; got q {q.shape}, k {k.shape}, v {v.shape} with layout={layout!r}") from None
    few_queries = (q_len or 1) if q_len <= MAX_DECODED_QUERIES else None
    problem = replace(
        kind, batch=batch, sequences=batch, q_len=q_len, kv_len=kv_len, q_offset=kv_len - q_len, few_queries=few_queries
    )
    return problem, operands


def four_axes(array: Array, layout: str) -> Array:
    """A view shaped (batch, heads, length, dim) of an array as the caller holds it."""
    if layout == "blhd" and array.ndim > 2:
        array = array.swapaxes(-3, -2)
    return array if array.ndim == 4 else array[(None,) * (4 - array.ndim)]


def _with_four_axes(q: Array, k: Array, v: Array, layout: str, is_paged: bool) -> list[Array]:
    check_layout(layout)
    if not 2 <= q.ndim <= 4:
        raise ValueError(f"q must have 2, 3 or 4 axes, as in (batch, heads, len, dim); got shape {q.shape}")
    for name, array in (("k", k), ("v", v)):
        if is_paged and array.ndim != 4:
            raise ValueError(
                f"with page_table, {name} must be (pages, kv_heads, page_size, dim); got shape {array.shape}"
            )
        if not is_paged and array.ndim != q.ndim:
            raise ValueError(f"{name} must have {q.ndim} axes, like q; got shape {array.shape}")
    return [four_axes(array, layout) for array in (q, k, v)]


@functools.lru_cache(maxsize=256)
def _without_lengths(
    q: tuple[Any, ...],
    k: tuple[Any, ...],
    v: tuple[Any, ...],
    scale: float | None,
    causal: bool,
    deterministic: bool,
    quantized: bool,
) -> Problem:
    """The checked problem, less its batch and lengths. Each array is given as its dtype, GPU, heads and dim."""
    (dtype, gpu_id, heads, dim), (*_, kv_heads, k_dim), (*_, v_heads, v_dim) = q, k, v
    check_floating("q", dtype)
    for name, (its_dtype, its_gpu, _, _) in (("k", k), ("v", v)):
        check_like(name, dtype if quantized else its_dtype, its_gpu, "q", dtype, gpu_id)
    if kv_heads != v_heads:
        raise _WrongShapes("k and v must have the same heads and length")
    if heads % kv_heads if kv_heads else heads:
        raise _WrongShapes(f"the {heads} heads of q must be a multiple of the {kv_heads} heads of k and v")
    if dim != k_dim:
        raise _WrongShapes("q and k must have the same dim")
    if not (1 <= dim <= MAX_DIM and 1 <= v_dim <= MAX_V_DIM):
        raise _WrongShapes(f"dim must be from 1 to {MAX_DIM}, and v_dim from 1 to {MAX_V_DIM}")
    if scale is not None and not abs(scale) <= float(np.finfo(acc_dtype(dtype)).max):
        raise ValueError(f"scale must be finite in {acc_dtype(dtype)}, got {scale}")
    return Problem(
        gpu_id=gpu_id,
        dtype=dtype,
        out_dtype=dtype,
        heads=heads,
        kv_heads=kv_heads,
        dim=dim,
        v_dim=v_dim,
        scale=dim**-0.5 if scale is None else scale,
        causal=causal,
        deterministic=deterministic,
        quantized=quantized,
    )


def _in_pages(kind: Problem, pages: int, v_pages: int, page_size: int, max_pages: int) -> tuple[Problem, int]:
    """The problem with its pages, and the number of keys that a row of the page table can reach."""
    if pages != v_pages or pages > MAX_LENGTH:
        raise _WrongShapes(f"k and v must have the same number of pages, at most {MAX_LENGTH}")
    if not page_size or page_size * max_pages > MAX_LENGTH:
        raise _WrongShapes(
            f"a page must have a row, and the {max_pages} pages of a row of page_table at most {MAX_LENGTH} in all"
        )
    return replace(kind, pages=pages, page_size=page_size), page_size * max_pages if pages else 0
