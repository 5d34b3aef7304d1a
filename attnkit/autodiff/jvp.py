"""The public call of forward-mode differentiation."""

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
from msgspec.structs import replace

from attnkit import api
from attnkit.arguments import emulated
from attnkit.arguments.call import Call, Keywords, check_call
from attnkit.arguments.inputs import four_axes
from attnkit.arguments.tracing import traced
from attnkit.core.checks import check_flag, check_like
from attnkit.core.problem import Tangents
from attnkit.core.stage import Stage
from attnkit.device import arrays, cuda_runtime, launch, streams
from attnkit.device.arrays import Array
from attnkit.dispatch import plans
from attnkit.variants import derivative


def attention_jvp(
    primals: Sequence[Array],
    tangents: Sequence[Array | None],
    *,
    stage: str | Stage | None = None,
    return_lse: bool = False,
    **options: Unpack[Keywords],
) -> tuple[Any, Any]:
    """Attention and its Jacobian-vector product (forward-mode derivative), in one pass and in linear memory.

    Args:
        primals: `(q, k, v)`, as for `attention`.
        tangents: `(t_q, t_k, t_v)`, each with the shape, dtype and device of its primal, or None for zeros.
        stage: As for `attention`.
        return_lse: Also return `lse` and its tangent.
        **options: Every other option of `attention`, except `out`.

    Returns:
        `(out, t_out)`, where `t_out` is the derivative of `out` along the tangents. With `return_lse` it is
        `((out, lse), (t_out, t_lse))`.

    Examples:
        The tangent agrees with a finite difference:

        >>> import numpy as np, attnkit
        >>> q, k, v, t_q = np.random.default_rng(0).standard_normal((4, 2, 32, 16), np.float32)
        >>> out, t_out = attnkit.attention_jvp((q, k, v), (t_q, None, None))
        >>> after, before = (attnkit.attention(q + step * t_q, k, v) for step in (0.01, -0.01))
        >>> np.allclose(t_out, (after - before) / 0.02, atol=1e-3)
        True
    """
    for name, given in (("primals", primals), ("tangents", tangents)):
        if not isinstance(given, (tuple, list)) or len(given) != 3:
            raise TypeError(f"{name} must be a tuple of three, for q, k and v")
    if api.needs_copies(stage, primals[0]):
        return emulated.with_copies(_of_six, *primals, *tangents, stage=stage, return_lse=return_lse, **options)
    return _of_six(*primals, *tangents, stage=stage, return_lse=return_lse, **options)


@streams.borrows_arguments
def _of_six(q: Any, k: Any, v: Any, *tangents: Any, stage: Any, return_lse: Any, **options: Any) -> tuple[Any, Any]:
    call, return_lse = traced(check_call(q, k, v, **options)), check_flag("return_lse", return_lse)
    with cuda_runtime.using(call.problem.gpu_id):
        out, t_out = call.new_out(), call.new_out()
        lse, t_lse = (call.new_rows(), call.new_rows()) if return_lse else (None, None)
        run(stage, call, tangents, (out, lse), (t_out, t_lse))
    return ((out, call.as_lse(lse)), (t_out, call.as_lse(t_lse))) if return_lse else (out, t_out)


def run(stage: Any, call: Call, tangents: Sequence[Any], results: Sequence[Any], t_results: Sequence[Any]) -> None:
    """Fills both pairs. Each is a result, and an `lse` of three axes or None."""
    problem, layout = call.problem, call.layout
    t_q, t_k, t_v = (_checked(call, name, tangent) for name, tangent in zip("qkv", tangents, strict=True))
    if problem.variant:
        problem = replace(problem, derivative=derivative.derive(problem.variant, frozenset(), problem.acc_dtype, 0))
    operands = replace(call.operands, out=four_axes(results[0], layout), lse=results[1])
    of_all = Tangents(t_q, t_k, t_v, four_axes(t_results[0], layout), t_results[1])
    plans.find(stage, problem, "jvp").jvp(problem, operands, of_all)


def _checked(call: Call, name: str, given: Any) -> Array:
    """A tangent with four axes. For None it is one row of zeros, repeated."""
    problem, primal = call.problem, getattr(call.operands, name)
    if given is None:
        zeros = np.zeros if problem.gpu_id is None else launch.zeroed_scratch
        return arrays.library(problem.device).broadcast_to(zeros(primal.shape[3], problem.dtype), primal.shape)
    tangent = arrays.as_array(f"t_{name}", given)
    check_like(f"t_{name}", tangent.dtype, arrays.gpu_of(tangent), name, problem.dtype, problem.gpu_id)
    if not 2 <= tangent.ndim <= 4 or four_axes(tangent, call.layout).shape != primal.shape:
        raise ValueError(f"t_{name} must have the shape of {name}, got {tangent.shape}")
    return four_axes(tangent, call.layout)
