"""The public calls."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Unpack, overload

import numpy as np
from msgspec.structs import replace

from attnkit.arguments import emulated
from attnkit.arguments.call import Call, Keywords, check_call, check_out
from attnkit.arguments.inputs import four_axes
from attnkit.arguments.tracing import traced
from attnkit.core.checks import check_flag
from attnkit.core.stage import Stage
from attnkit.device import cuda_runtime, streams
from attnkit.device.arrays import Array
from attnkit.dispatch import plans, registry
from attnkit.utils.printing import printable


class _Running(Keywords, total=False):
    stage: str | Stage | None
    out: Array | None


@overload
def attention(
    q: np.ndarray, k: Array, v: Array, *, return_lse: Literal[False] = ..., **options: Unpack[_Running]
) -> np.ndarray: ...
@overload
def attention(
    q: np.ndarray, k: Array, v: Array, *, return_lse: Literal[True], **options: Unpack[_Running]
) -> tuple[np.ndarray, np.ndarray]: ...
@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: Literal[False] = ..., **options: Unpack[_Running]
) -> Array: ...
@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: Literal[True], **options: Unpack[_Running]
) -> tuple[Array, Array]: ...
@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: bool, **options: Unpack[_Running]
) -> Array | tuple[Array, Array]: ...
def attention(
    q: Array, k: Array, v: Array, *, stage: Any = None, return_lse: bool = False, out: Any = None, **options: Any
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
        window: `(left, right)` keeps the keys from `left` before the query to `right` after; None opens a side.
        q_lengths, kv_lengths: the rows in use, one integer per sequence. What lies beyond has no effect.
        mask: booleans that broadcast to (batch, heads, q_len, kv_len). True keeps a key.
        bias: floats that broadcast likewise, added to the scores. -inf hides a key.
        softcap: turns each score `s` into `softcap * tanh(s / softcap)`, before any bias.
        alibi_slopes: (heads,). Takes `slope * distance` off each score.
        sinks: (heads,). The score of an extra key whose value is 0.
        dropout, seed: the share of the weights to drop, and the integer that decides which. A seed that is a 0-d
            64-bit array on the GPU is read when the kernel runs, so a captured graph sees each new value.
        score_mod: `f(score, b, h, q_pos, kv_pos)`, written with NumPy, gives each score anew.
        mask_mod: `f(b, h, q_pos, kv_pos)`, likewise, is True to keep a key.
        cu_seqlens_q, cu_seqlens_k: (sequences + 1,). They cut arrays of (heads, total, dim) into sequences.
        page_table: (sequences, max_pages). It lists each sequence's pages in `k` and `v`, which are then
            (pages, kv_heads, page_size, dim). It needs `kv_lengths`.
        indices: (batch, 1 or kv_heads or heads, ceil(q_len / queries), count). For each block of queries, it lists the
            blocks of keys to attend to, with -1 for none. Time and memory follow the pairs that are listed.
        index_block: `(queries, keys)`, the sizes of those blocks.
        deterministic: give a sequence the same bits in any batch, and make gradients repeat bit for bit.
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
    if stage is not None and needs_copies(stage, q):
        return emulated.with_copies(attention, q, k, v, stage=stage, return_lse=return_lse, out=out, **options)
    with streams.borrowing(q, k, v, *options.values(), out=out):
        return run(check_call(q, k, v, **options), stage, return_lse, out)


def needs_copies(stage: str | Stage | None, q: Array) -> bool:
    """Whether the emulator is to run a GPU stage on the host's arrays."""
    is_named = stage is not None and cuda_runtime.is_emulating()
    return is_named and registry.stage(stage).device == "gpu" and emulated.is_on_host(q)  # type: ignore[arg-type]


def run(call: Call, stage: str | Stage | None, return_lse: Any, out: Array | None) -> Any:
    """The forward pass of a checked call."""
    call, return_lse = traced(call), return_lse is not False and check_flag("return_lse", return_lse)
    with cuda_runtime.using(call.problem.gpu_id):
        plan = plans.find(stage, call.problem)
        out = call.new_out() if out is None else check_out(out, call)
        lse = call.new_rows() if return_lse else None
        plan.forward(call.problem, replace(call.operands, out=four_axes(out, call.layout), lse=lse))
    return out if lse is None else (out, call.as_lse(lse))


def _list_options() -> None:
    """Puts each option into the signature that `help` and Jupyter show."""
    *named, _ = inspect.signature(attention).parameters.values()
    defaults = {"layout": "bhld", "causal": False, "kv_offset": 0, "dropout": 0.0, "deterministic": False}
    defaults["index_block"] = 1, 1
    options = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=defaults.get(name))
        for name in Keywords.__annotations__
    ]
    attention.__signature__ = inspect.Signature([*named[:3], *options, *named[3:]])  # type: ignore[attr-defined]


_list_options()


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
        return printable("\n".join(lines))


def explain(
    q: Array,
    k: Array,
    v: Array,
    *,
    stage: str | Stage | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    **options: Unpack[Keywords],
) -> Explanation:
    """Which stage and configuration `attention` would run for the same arguments, and why.

    It raises what `attention` would raise, and computes nothing.
    """
    if needs_copies(stage, q):
        return emulated.with_copies(explain, q, k, v, stage=stage, return_lse=return_lse, out=out, **options)
    call = traced(check_call(q, k, v, **options))
    problem, _ = call.problem, check_flag("return_lse", return_lse)
    result = None if out is None else four_axes(check_out(out, call), call.layout)
    with cuda_runtime.using(problem.gpu_id):
        plan = plans.find(stage, problem)
        chosen, configuration = plan.stage, dict(plan.configuration(problem, replace(call.operands, out=result)))
        untuned = registry.stage(chosen.name if stage is None else stage)
        about = f"({chosen.idea})" if chosen == untuned else f"({chosen.idea}), with saved tuning"
        if stage is not None:
            return Explanation(chosen.name, f"named by the caller {about}", configuration, {})
        ladder = registry.fastest_first(problem.device)
        faster = {rung.name: str(registry.refusal(rung, problem)) for rung in ladder[: ladder.index(untuned)]}
    reason = f"the fastest {problem.device.upper()} stage that fits {about}"
    return Explanation(chosen.name, reason, configuration, faster)
