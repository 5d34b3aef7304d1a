"""Check the options that change scores, hide keys or drop weights."""

from collections.abc import Callable
from typing import Any

import numpy as np

from attnkit.core.checks import check_array_option, check_number, is_integer
from attnkit.core.options import NO_WINDOW, PLAIN, Options
from attnkit.core.problem import Problem
from attnkit.device import arrays
from attnkit.device.arrays import Array, unbroadcast
from attnkit.device.formats import DTYPES, FLOAT32, FLOAT64, FORMATS

_WIDEST_WINDOW = 2**32  # no two positions are further apart
_WINDOW = "window must be (left, right), each an integer from 0 up, or None for an open side"
_SMALLEST_NORMAL = {FLOAT32: 2.0**-126, FLOAT64: 2.0**-1022}


def check_options(problem: Problem, given: dict[str, Any]) -> Options:
    """The options that make a variant. It gives `PLAIN` itself if none of them has an effect."""
    checked = {}
    for name, value in given.items():
        if name not in _CHECKS:
            raise TypeError(f"attention has no option {name!r}")
        if value is not None:
            checked[name] = _CHECKS[name](name, value, problem)
    if not checked.get("dropout"):
        checked.pop("dropout", None)
        checked.pop("seed", None)
    elif "seed" not in checked:
        raise ValueError("dropout needs a seed, such as seed=0. Pass a new one at each step of training")
    if checked.get("window") == NO_WINDOW:
        del checked["window"]
    return Options(**checked) if checked else PLAIN


def check_window(value: Any) -> tuple[int | None, int | None]:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise TypeError(f"{_WINDOW}; got {value!r}. For a query and the n keys before it, pass window=(n, 0)")
    return _window_side(value[0], value), _window_side(value[1], value)


def _window_side(side: Any, window: Any) -> int | None:
    if side is None or (type(side) is int and 0 <= side <= _WIDEST_WINDOW):
        return side
    if not is_integer(side):
        raise TypeError(f"{_WINDOW}; got {window!r}")
    if (side := int(side)) < 0:
        raise ValueError(f"{_WINDOW}; got {window!r}. Where FlashAttention takes -1, pass None")
    return min(side, _WIDEST_WINDOW)


def _per_pair(name: str, array: Array, problem: Problem) -> Array:
    whole, shape = (problem.batch, problem.heads, problem.q_len, problem.kv_len), array.shape
    matched = whole[(missing := 4 - len(shape)) :]
    if missing < 0 or (shape != matched and any(x not in (1, full) for x, full in zip(shape, matched, strict=True))):
        raise ValueError(f"{name} must broadcast to (batch, heads, q_len, kv_len) = {whole}; got shape {shape}")
    array = unbroadcast(array)
    return array.reshape((1,) * missing + array.shape) if missing else array


def _mask(name: str, value: Any, problem: Problem) -> Array:
    mask = check_array_option(name, value, problem.gpu_id)
    if mask.dtype != bool:
        raise TypeError(
            f"mask must be boolean, True to keep a key; got {mask.dtype}. For ones and zeros pass mask=(mask != 0), "
            "and for numbers to add to the scores pass bias=mask"
        )
    return _per_pair(name, mask, problem)


def check_floats(name: str, value: Any, gpu_id: int | None) -> Array:
    array = check_array_option(name, value, gpu_id)
    if array.dtype.kind == "i" and isinstance(value, (list, tuple, range)):
        return array.astype(np.float64)
    if array.dtype not in FORMATS:
        advice = ". Pass a boolean array as mask=" if name == "bias" and array.dtype == bool else ""
        raise TypeError(f"{name} must be one of {', '.join(DTYPES)}; got {array.dtype}{advice}")
    return array


def _bias(name: str, value: Any, problem: Problem) -> Array:
    return _per_pair(name, check_floats(name, value, problem.gpu_id), problem)


def check_per_head(name: str, value: Any, heads: int, acc_dtype: np.dtype, gpu_id: int | None) -> Array:
    array = check_floats(name, value, gpu_id)
    if array.shape != (heads,):
        raise ValueError(f"{name} must have one number per query head, shape ({heads},); got shape {array.shape}")
    if not isinstance(array, np.ndarray):
        return array
    with np.errstate(over="ignore"):
        array = array.astype(acc_dtype, order="C")
    if not (np.isfinite(array) | ((array < 0) & (name == "sinks"))).all():
        raise ValueError(f"{name} must be finite in {acc_dtype}{', or -inf' if name == 'sinks' else ''}; got {array}")
    return array


def _per_head(name: str, value: Any, problem: Problem) -> Array:
    return check_per_head(name, value, problem.heads, problem.acc_dtype, problem.gpu_id)


def _softcap(name: str, value: Any, problem: Problem) -> float:
    softcap, smallest = check_number(name, value), _SMALLEST_NORMAL[problem.acc_dtype]
    if not smallest <= softcap <= 1 / smallest:
        raise ValueError(
            f"softcap must be above 0 and finite in {problem.acc_dtype}, got {value}. For no cap, pass None"
        )
    return softcap


def _dropout(name: str, value: Any, problem: Problem) -> float:
    if not 0 <= (dropout := check_number(name, value)) < 1:
        raise ValueError(f"dropout must be at least 0 and under 1, got {value}")
    return dropout


def _seed(name: str, value: Any, problem: Problem) -> int | Array:
    if type(value) is not int and problem.gpu_id is not None and arrays.is_array(value):
        array = arrays.as_array(name, value)
        if arrays.gpu_of(array) == problem.gpu_id and array.shape == () and array.dtype in (np.int64, np.uint64):
            return array.view(np.int64)  # it is never read back
    if not is_integer(value):
        raise TypeError(f"seed must be an integer, got {value!r}")
    if not 0 <= int(value) < 2**64:
        raise ValueError(f"seed must be from 0 to 2**64 - 1, got {value}")
    return int(value)


def _function(name: str, value: Any, problem: Problem) -> Any:
    if not callable(value):
        arguments = ("score, " if name == "score_mod" else "") + "b, h, q_pos, kv_pos"
        raise TypeError(f"{name} must be a function of ({arguments}), got {type(value).__name__}")
    return value


_CHECKS: dict[str, Callable[[str, Any, Problem], Any]] = {
    "window": lambda name, value, problem: check_window(value),
    "mask": _mask,
    "bias": _bias,
    "softcap": _softcap,
    "alibi_slopes": _per_head,
    "sinks": _per_head,
    "dropout": _dropout,
    "seed": _seed,
    "score_mod": _function,
    "mask_mod": _function,
}
