"""Check the arguments that have a value per sequence: offsets, lengths, and the cu_seqlens of packed arrays.

Values on the host are checked here. Those on a GPU are never read back; gpu/invalid.py checks them there.
"""

from typing import Any, NoReturn

import numpy as np

from attnkit.core.checks import check_array_option, check_range, is_integer
from attnkit.core.problem import MAX_DECODED_QUERIES, MAX_OFFSET, Problem
from attnkit.device import arrays
from attnkit.device.arrays import Array


def check_offset(name: str, value: Any, count: int, gpu_id: int | None) -> tuple[int, Array | None]:
    """The part that all sequences share, and the part that is each one's own."""
    if type(value) is int or isinstance(value, np.integer):  # a 0-d array may lie on a GPU, and stays there
        if abs(value := int(value)) > MAX_OFFSET:
            check_range(name, value, -MAX_OFFSET, MAX_OFFSET)
        return value, None
    wanted = f"an integer or one integer per sequence, shape ({count},)"
    values = _integers(name, value, wanted, gpu_id, -MAX_OFFSET, MAX_OFFSET)
    if values.shape == (count,):
        return 0, values
    if values.shape:
        raise ValueError(f"{name} must be {wanted}; got shape {values.shape}")
    return 0, arrays.library(arrays.device_of(values)).broadcast_to(values, (count,))


def check_lengths(
    name: str, value: Any, count: int, gpu_id: int | None, rows: int, cu_seqlens: Array | None
) -> Array | None:
    if value is None:
        return None
    wanted = f"one integer per sequence, shape ({count},)"
    values = _integers(name, value, wanted, gpu_id, 0, rows)
    if values.shape != (count,):
        raise ValueError(f"{name} must be {wanted}; got shape {values.shape}")
    if isinstance(values, np.ndarray) and isinstance(cu_seqlens, np.ndarray) and (values > np.diff(cu_seqlens)).any():
        raise ValueError(f"{name} must fit the packed sequences, of lengths {np.diff(cu_seqlens)}; got {values}")
    return values


def check_cu_seqlens(name: str, value: Any, rows: int, gpu_id: int | None) -> Array:
    wanted = "integers that start at 0 and never fall, one more than there are sequences"
    cu_seqlens = _integers(name, value, wanted, gpu_id, 0, rows, " (the rows of the packed array; see layout)")
    if cu_seqlens.ndim != 1 or cu_seqlens.size == 0:
        raise ValueError(f"{name} must be {wanted}; got shape {cu_seqlens.shape}")
    if isinstance(cu_seqlens, np.ndarray) and (cu_seqlens[0] != 0 or (cu_seqlens[1:] < cu_seqlens[:-1]).any()):
        raise ValueError(f"{name} must be {wanted}; got {cu_seqlens}")
    return cu_seqlens


def check_packing(cu_seqlens_q: Any, cu_seqlens_k: Any, q: Array, problem: Problem) -> tuple[Array, Array | None]:
    if not problem.page_size and (cu_seqlens_q is None or cu_seqlens_k is None):
        raise ValueError("packed sequences need both cu_seqlens_q and cu_seqlens_k")
    if q.ndim == 4:
        raise ValueError(f"packed arrays have no batch axis: q must be (heads, total, dim), got shape {q.shape}")
    cu_seqlens_q = check_cu_seqlens("cu_seqlens_q", cu_seqlens_q, problem.q_len, problem.gpu_id)
    if cu_seqlens_k is not None:
        cu_seqlens_k = check_cu_seqlens("cu_seqlens_k", cu_seqlens_k, problem.kv_len, problem.gpu_id)
        if cu_seqlens_q.size != cu_seqlens_k.size:
            raise ValueError(
                f"cu_seqlens_q has {cu_seqlens_q.size} entries and cu_seqlens_k {cu_seqlens_k.size}; they must agree"
            )
    return cu_seqlens_q, cu_seqlens_k


def few_queries(rows: int, lengths: Array | None = None, cu_seqlens: Array | None = None) -> int | None:
    """The value of `Problem.few_queries`."""
    if isinstance(lengths, np.ndarray):
        rows = max(lengths.tolist() or [0])  # for a usual batch this is quicker than NumPy's `max`
    elif isinstance(cu_seqlens, np.ndarray):
        rows = int(np.diff(cu_seqlens).max(initial=0))
    return (rows or 1) if rows <= MAX_DECODED_QUERIES else None


def refuse_right_padding() -> NoReturn:
    raise ValueError(
        "with kv_lengths alone, the last row of q would be aligned with each sequence's last key, which shifts a "
        "right-padded batch. For one of those pass q_lengths=kv_lengths; otherwise place the queries with q_offset"
    )


def _integers(name: str, value: Any, wanted: str, gpu_id: int | None, low: int, high: int, why: str = "") -> Array:
    if isinstance(value, (list, tuple, range)) and all(map(is_integer, value)):
        if (listed := [*map(int, value)]) and not low <= min(listed) <= max(listed) <= high:
            check_range(name, min(listed) if min(listed) < low else max(listed), low, high, why)
        return np.array(listed, np.int64)
    if not arrays.is_array(value):
        raise TypeError(f"{name} must be {wanted}; got {value!r}")
    values = check_array_option(name, value, gpu_id)
    if values.dtype.kind not in "iu":
        raise TypeError(f"{name} must be {wanted}; got dtype {values.dtype}")
    if isinstance(values, np.ndarray):
        for extreme in (values.min(initial=0), values.max(initial=0)):
            check_range(name, int(extreme), low, high, why)
    return values
