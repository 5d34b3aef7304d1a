"""The public calls."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from attnkit import arrays, cuda_runtime, registry
from attnkit.arguments import check_call, check_flag, check_out, four_axes
from attnkit.arrays import Array
from attnkit.stage_base import Stage


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    layout: str = "bhld",
    scale: float | None = None,
    causal: bool = False,
    q_offset: int | Array | None = None,
    kv_offset: int | Array = 0,
    stage: str | Stage | None = None,
    return_lse: bool = False,
    out: Array | None = None,
) -> Any:
    """`softmax(scale * q @ k.T) @ v`, on the CPU for NumPy arrays and on the GPU for CuPy arrays.

    Args:
        q: (batch, heads, q_len, dim). Leading axes may be left out, from all three arrays alike.
        k: (batch, kv_heads, kv_len, dim). Query head `h` reads key head `h // (heads // kv_heads)`.
        v: (batch, kv_heads, kv_len, v_dim).
        layout: "blhd" swaps the head and length axes of `q`, `k`, `v` and the result.
        scale: the factor on the scores; `dim ** -0.5` by default.
        causal: hide the keys whose position is after the query's.
        q_offset: the position of the first query, as one integer or one per sequence. The default aligns
            the last query with the last key; 0 aligns the first with the first, as PyTorch does.
        kv_offset: the position of the first key, likewise.
        stage: a name or an `attnkit.stage(...)`; by default the fastest that fits.
        return_lse: also return each row's `log(sum(exp(scores)))`, shaped (batch, heads, q_len).
        out: an array to write the result into. It may not overlap an input.

    Returns:
        The result, (batch, heads, q_len, v_dim) in the dtype of `q`, or `(result, lse)`.
        A row that sees no key is 0, with an `lse` of -inf.

    Raises:
        TypeError, ValueError: a bad argument. Nothing has been written.
        attnkit.UnsupportedError: the named stage cannot do this job. The message says which can.
    """
    call = check_call(q, k, v, layout=layout, scale=scale, causal=causal, q_offset=q_offset, kv_offset=kv_offset)
    problem, library = call.problem, arrays.library(call.problem.device)
    return_lse = check_flag("return_lse", return_lse)
    result = None if out is None else check_out(out, call)
    with cuda_runtime.using(problem.gpu_id):
        chosen = registry.choose(stage, problem)
        if result is None:
            result = library.empty(call.out_shape, problem.dtype)
        lse = library.empty(call.rows_shape, problem.sum_dtype) if return_lse else None
        if problem.rows and problem.kv_len:
            chosen.forward(problem, call.operands._replace(out=four_axes(result, layout), lse=lse))
        else:
            result.view(f"u{result.itemsize}").fill(0)
            if lse is not None:
                lse.fill(-np.inf)
    return result if lse is None else (result, lse.reshape(call.lse_shape))


@dataclass(frozen=True)
class Explanation:
    """What `attention` would run. Print it, or read its fields."""

    stage: str
    reason: str
    configuration: Mapping[str, object]
    passed_over: Mapping[str, str]  # each faster stage that does not fit, and why

    def __repr__(self) -> str:
        lines = [f"{self.stage}: {self.reason}"]
        lines += [f"  {name} = {value}" for name, value in self.configuration.items()]
        lines += [f"not {name}: {reason}" for name, reason in self.passed_over.items()]
        return "\n".join(lines)


def explain(
    q: Array,
    k: Array,
    v: Array,
    *,
    stage: str | Stage | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    **options: Any,
) -> Explanation:
    """Which stage and configuration `attention` would run for the same arguments, and why.

    It raises what `attention` would raise, and computes nothing.
    """
    call = check_call(q, k, v, **options)
    problem = call.problem
    check_flag("return_lse", return_lse)
    result = None if out is None else four_axes(check_out(out, call), call.layout)
    with cuda_runtime.using(problem.gpu_id):
        chosen = registry.choose(stage, problem)
        configuration = {}
        if problem.rows and problem.kv_len:
            configuration = dict(chosen.configuration(problem, call.operands._replace(out=result)))
        if stage is not None:
            return Explanation(chosen.name, f"named by the caller ({chosen.idea})", configuration, {})
        ladder = registry.fastest_first(problem.device)
        faster = {rung.name: str(registry.refusal(rung, problem)) for rung in ladder[: ladder.index(chosen)]}
    reason = f"the fastest {problem.device.upper()} stage that fits ({chosen.idea})"
    return Explanation(chosen.name, reason, configuration, faster)
