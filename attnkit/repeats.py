"""The short way for a plain call on the GPU that is like an earlier one.

A small kernel takes less time than checking its arguments does, and the checks depend only on what is in the key.
"""

import sys
from typing import Any

from attnkit import registry
from attnkit.arguments import Call, four_axes
from attnkit.arrays import Array
from attnkit.gpu import staging
from attnkit.gpu.params import Placement, placement
from attnkit.problem import Problem

_MOST_KEPT = 1024
_known: dict[Any, tuple[Problem, tuple[int, ...], tuple[int, ...], tuple[tuple[int, ...], ...]]] = {}


def key_for(q: Any, k: Any, v: Any, layout: Any, scale: Any, causal: Any) -> Any:
    """None unless the types are the usual ones: 1 would find the entry of True."""
    cupy = sys.modules.get("cupy")
    if not (cupy and type(q) is type(k) is type(v) is cupy.ndarray):
        return None
    if type(layout) is not str or type(causal) is not bool or not (scale is None or type(scale) is float):
        return None
    arrays = [(x.shape, x.strides, x.dtype, x.data.device_id, x.data.ptr % 16) for x in (q, k, v)]
    return *arrays, layout, scale, causal, cupy.cuda.runtime.getDevice()


def remember(key: Any, call: Call, out: Array) -> None:
    problem, operands = call.problem, call.operands._replace(out=four_axes(out, call.layout))
    if problem.is_empty or problem.gpu_id != key[-1] or staging.readable(problem, operands) is not operands:
        return
    if len(_known) >= _MOST_KEPT:
        _known.clear()
    at = placement(operands)
    _known[key] = problem, call.out_shape, at.addresses[4:], at.strides


def run(key: Any, q: Array, k: Array, v: Array) -> Array | None:
    if not (known := _known.get(key)):
        return None
    problem, out_shape, unused, strides = known
    stage: Any = registry.choose(None, problem)
    out = type(q)(out_shape, problem.dtype)
    stage.queue(problem, Placement((q.data.ptr, k.data.ptr, v.data.ptr, out.data.ptr, *unused), strides))
    return out
