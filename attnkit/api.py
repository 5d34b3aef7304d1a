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
    """Scaled dot-product attention, `softmax(scale * q @ k.T) @ v`.

    NumPy arrays run on the CPU, and CuPy arrays on their GPU. The options combine freely. One that is an array may be a
    list, and may lie on the host when the inputs are on a GPU.

    Args:
        q: The queries, (batch, heads, q_len, dim), in float64, float32, float16 or bfloat16. Leading axes may be left
            out, from all three arrays alike. `dim` may be up to 576.
        k: The keys, (batch, kv_heads, kv_len, dim), with the dtype and device of `q`. With fewer heads than `q` (GQA),
            query head `h` reads key head `h // (heads // kv_heads)`.
        v: The values, (batch, kv_heads, kv_len, v_dim), likewise. `v_dim` may be up to 512.
        layout: "bhld" is the order of axes above. "blhd" swaps the head and length axes of `q`, `k`, `v` and the
            result, as FlashAttention stores them.
        scale: The factor on the scores; `dim ** -0.5` by default.
        causal: Hide the keys whose position is after the query's.
        q_offset: The position of the first query, as one integer or one per sequence. The default aligns the last query
            with the last key, as FlashAttention does; 0 aligns the first with the first, as PyTorch does.
        kv_offset: The position of the first key, likewise.
        window: A sliding window. `(left, right)` keeps the keys from `left` positions before the query to `right`
            after it, both included. None leaves a side open.
        q_lengths: The queries in use in a right-padded batch, one integer per sequence. The padding has no effect, even
            if it is NaN.
        kv_lengths: The keys in use, likewise. If the queries are padded too, give `q_lengths` as well.
        mask: Booleans that broadcast to (batch, heads, q_len, kv_len). True keeps a key.
        bias: Floats that broadcast likewise, added to the scores. -inf hides a key.
        softcap: Turns each score `s` into `softcap * tanh(s / softcap)`, before any bias.
        alibi_slopes: ALiBi's slopes, (heads,). Each score loses `slope * abs(q_pos - kv_pos)`.
        sinks: Attention sinks, (heads,). Each is the score of an extra key whose value is 0.
        dropout: The share of the weights to drop, under 1. The rest are divided by `1 - dropout`. It needs a `seed`.
        seed: An integer from 0 to `2**64 - 1` that decides which weights are dropped, alike on the CPU and the GPU. A
            0-d 64-bit array on the GPU is read when the kernel runs, so each replay of a CUDA graph can have a new one.
        score_mod: A function `f(score, b, h, q_pos, kv_pos)` that gives each score anew, after `softcap`, `bias` and
            `alibi_slopes`. `b` is the sequence, `h` the query head, and the positions include the offsets. Write it
            with NumPy's elementwise operations, and read arrays through `attnkit.table`. It is compiled into the
            kernel.
        mask_mod: A function `f(b, h, q_pos, kv_pos)`, written likewise, that is True to keep a key. Tiles that it hides
            are skipped. `attnkit.gallery` has some.
        cu_seqlens_q: The cumulative lengths of packed sequences, (sequences + 1,), starting at 0. The arrays are then
            (heads, total, dim), and sequence `b` has the queries from `cu_seqlens_q[b]` up to `cu_seqlens_q[b + 1]`.
        cu_seqlens_k: The same for the keys and values.
        page_table: For paged attention, (sequences, max_pages) integers that list each sequence's pages in `k` and `v`,
            which are then (pages, kv_heads, page_size, dim). It needs `kv_lengths`.
        indices: For sparse attention, (batch, 1 or kv_heads or heads, ceil(q_len / queries), count) integers. For each
            block of queries they list the blocks of keys to attend to, with -1 for none. Time and memory follow the
            pairs that are listed. `top_blocks` can choose them.
        index_block: `(queries, keys)`, the sizes of those blocks.
        deterministic: Give a sequence the same bits in any batch, and make every gradient repeat bit for bit.
        stage: The implementation to run: a name such as "gpu.flash", or a `Stage`. By default it is the fastest that
            fits and is not approximate.
        return_lse: Also return each query's log-sum-exp of its scores, as (batch, heads, q_len) in either layout. It is
            float32, or float64 for float64 inputs.
        out: An array to write the result into. It may not overlap an input.

    Returns:
        The result, (batch, heads, q_len, v_dim) in the dtype of `q`, or `(result, lse)`. A query that sees no key gets
        0, with an `lse` of -inf, or of its sink.

    Raises:
        TypeError: An argument has the wrong type or dtype. Nothing has been written.
        ValueError: An argument has the wrong shape or value. Nothing has been written.
        UnsupportedError: The named stage cannot run this call. The message says which can.

    Examples:
        Eight query heads on two key heads:

        >>> import numpy as np, attnkit
        >>> rng = np.random.default_rng(0)
        >>> q = rng.standard_normal((1, 8, 32, 64), np.float32)
        >>> k, v = rng.standard_normal((2, 1, 2, 32, 64), np.float32)
        >>> out, lse = attnkit.attention(q, k, v, causal=True, return_lse=True)
        >>> out.shape, lse.shape
        ((1, 8, 32, 64), (1, 8, 32))

        With equal scores, each query gets the mean of the values that it sees:

        >>> q = k = np.zeros((4, 1), np.float32)
        >>> v = np.float32([[0], [2], [4], [6]])
        >>> attnkit.attention(q, k, v, causal=True).ravel()
        array([0., 1., 2., 3.], dtype=float32)
        >>> attnkit.attention(q, k, v, window=(1, 0)).ravel()
        array([0., 1., 3., 5.], dtype=float32)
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
    """The stage that `attention` would run, and why, as `explain` returns it. Print it, or read its fields.

    Attributes:
        stage: The stage's name.
        reason: Why it was chosen.
        configuration: The kernel's source file, tile sizes and the like. The keys may change between releases.
        passed_over: For the name of each faster stage that does not fit, the reason.

    Examples:
        >>> import numpy as np, attnkit
        >>> q = k = v = np.zeros((1, 2, 256, 64), np.float32)
        >>> found = attnkit.explain(q, k, v, stage="cpu.blocked:block_q=32")
        >>> found.stage, found.configuration["block_q"]
        ('cpu.blocked', 32)
    """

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
    """Says which stage and configuration `attention` would run for the same arguments, and why.

    It raises what `attention` would raise, and computes nothing.

    Args:
        q, k, v: The queries, keys and values, as for `attention`.
        stage, return_lse, out: As for `attention`. Nothing is written to `out`.
        **options: Every other option of `attention`.

    Returns:
        An `Explanation`.

    Examples:
        >>> import numpy as np, attnkit
        >>> q = k = v = np.zeros((1, 2, 256, 64), np.float32)
        >>> attnkit.explain(q, k, v, causal=True).stage
        'cpu.parallel'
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
