"""The public calls of the backward pass."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Unpack

import numpy as np
from msgspec.structs import replace

from attnkit import api
from attnkit.arguments import emulated
from attnkit.arguments.call import Call, Keywords, check_call, check_like_lse, check_like_out, check_out
from attnkit.arguments.inputs import four_axes
from attnkit.arguments.tracing import traced
from attnkit.autodiff.param_grads import ParamGradients, Target, check_wrt
from attnkit.core.checks import check_flag
from attnkit.core.options import PLAIN
from attnkit.core.problem import PER_SEQUENCE, BackwardOperands, Problem
from attnkit.core.stage import Stage
from attnkit.device import arrays, cuda_runtime, streams
from attnkit.device.arrays import Array
from attnkit.dispatch import plans, registry
from attnkit.gpu.abi import staging
from attnkit.variants.table import DeviceCopies, Table


@dataclass(frozen=True, eq=False)
class Gradients:
    """The result of a backward pass. Each gradient has the shape and dtype of its input, and the device of `q`.

    Attributes:
        q: The gradient of the queries.
        k: The gradient of the keys.
        v: The gradient of the values.
        bias: The gradient of `bias`, summed over the axes along which that broadcasts. None unless it is in `wrt`.
        sinks: The gradient of `sinks`. None unless it is in `wrt`.
        alibi_slopes: The gradient of `alibi_slopes`. None unless it is in `wrt`.
        tables: For each `Table` in `wrt`, its gradient.

    Examples:
        >>> import numpy as np, attnkit
        >>> q, k, v, d_out = np.random.default_rng(0).standard_normal((4, 2, 32, 16), np.float32)
        >>> out, backward = attnkit.attention_vjp(q, k, v, sinks=np.zeros(2, np.float32))
        >>> grads = backward(d_out, wrt=["sinks"])
        >>> grads.q.shape, grads.sinks.shape, grads.bias
        ((2, 32, 16), (2,), None)
    """

    q: Array
    k: Array
    v: Array
    bias: Array | None = None
    sinks: Array | None = None
    alibi_slopes: Array | None = None
    tables: Mapping[Table, Array] = field(default_factory=dict)


@streams.borrows_arguments
def attention_vjp(
    q: Array,
    k: Array,
    v: Array,
    *,
    stage: str | Stage | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    **options: Unpack[Keywords],
) -> tuple[Any, Callable[..., Gradients]]:
    """Attention, and a function for its backward pass (the vector-Jacobian product).

    `backward(d_out, d_lse=None, wrt=())` takes the gradients of a loss with respect to the result and to `lse`, and
    returns `Gradients`. Those of `q`, `k` and `v` always come. `wrt` lists any others: "bias", "sinks", "alibi_slopes"
    and the tables that a `score_mod` reads.

    It can be called again and again, as long as `q`, `k`, `v`, the result and the tables are unchanged. It has its own
    copy of every other array, except a mask, a bias or indices that are larger than `q` and than `k`.

    Args:
        q, k, v: The queries, keys and values, as for `attention`.
        stage: The stage for both passes. By default each takes the fastest that fits.
        return_lse, out: As for `attention`.
        **options: Every other option of `attention`, except `page_table`.

    Returns:
        `(result, backward)`, where `result` is what `attention` returns for the same arguments.

    Raises:
        UnsupportedError: The named stage has no backward pass for this call, or the keys are in pages.

    Examples:
        Each query's weights sum to 1, so the gradient of `out.sum()` with respect to `v` sums to `out.size`:

        >>> import numpy as np, attnkit
        >>> q, k, v = np.random.default_rng(0).standard_normal((3, 2, 32, 16), np.float32)
        >>> out, backward = attnkit.attention_vjp(q, k, v, causal=True)
        >>> grads = backward(np.ones_like(out))
        >>> round(grads.v.sum()), out.size
        (1024, 1024)
    """
    if api.needs_copies(stage, q):
        return emulated.with_copies(attention_vjp, q, k, v, stage=stage, return_lse=return_lse, out=out, **options)
    call, return_lse = traced(_with_own_copies(check_call(q, k, v, **options))), check_flag("return_lse", return_lse)
    problem, tables = call.problem, {x: x.version for x in call.operands.arguments if isinstance(x, DeviceCopies)}
    for table in tables:
        table.snapshot()
    with cuda_runtime.using(problem.gpu_id):
        backward_stage = plans.find(stage, problem, "backward").stage
        result, lse = call.new_out() if out is None else check_out(out, call), call.new_rows()
        operands = replace(call.operands, out=four_axes(result, call.layout), lse=lse)
        if plan := statistics_plan(stage, backward_stage, problem):
            operands = replace(operands, row_max=call.new_rows(), row_sum=call.new_rows())
        (plan or plans.find(stage, problem)).forward(problem, operands)
        returned, call = (result, call.as_lse(lse).copy()) if return_lse else result, replace(call, operands=operands)

    def backward(d_out: Array, d_lse: Array | None = None, wrt: Any = ()) -> Gradients:
        if any(table.version != version for table, version in tables.items()):
            raise ValueError("a table was updated after the forward pass; call backward first, or attention_vjp again")
        with streams.borrowing(q, k, v, out, d_out, d_lse, *map(options.get, ("mask", "bias", "indices"))):
            return _backward(backward_stage, call, options, d_out, d_lse, wrt)

    return returned, backward


def statistics_plan(stage: str | Stage | None, backward_stage: Stage, problem: Problem) -> plans.Plan | None:
    """The forward plan that also gives `row_max` and `row_sum`, if the backward pass can use those."""
    if problem.is_empty or plans.find(stage, problem).stage != backward_stage:  # another stage rounds scores otherwise
        return None
    return plans.find_for(backward_stage, replace(problem, wants_statistics=True), "forward")


def _with_own_copies(call: Call) -> Call:
    """The call with copies of its small arrays, which a training loop often refills before it goes backward.

    A bias of every pair is left alone: copies for each layer could take more memory than the model does.
    """

    def copies(holder: Any, names: tuple[str, ...], max_elements: float = math.inf) -> Any:
        given = {name: x for name in names if arrays.is_array(x := getattr(holder, name)) and x.size <= max_elements}
        copy = {name: x.copy() if isinstance(x, np.ndarray) else staging.plain_copy(x) for name, x in given.items()}
        return replace(holder, **copy) if copy else holder

    if call.options is PLAIN and not (call.problem.has_per_sequence_arrays or call.problem.index_block):
        return call
    largest = max(call.operands.q.size, call.operands.k.size)
    with cuda_runtime.using(call.problem.gpu_id):
        options = copies(copies(call.options, ("alibi_slopes", "sinks", "seed")), ("mask", "bias"), largest)
        return replace(
            call, operands=copies(copies(call.operands, PER_SEQUENCE), ("indices",), largest), options=options
        )


@streams.borrows_arguments
def attention_backward(
    d_out: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    *,
    d_lse: Array | None = None,
    wrt: Any = (),
    stage: str | Stage | None = None,
    **options: Unpack[Keywords],
) -> Gradients:
    """The backward pass of attention, from a saved `out` and `lse`. Unlike `attention_vjp`, it needs no closure.

    For ring attention, `out` and `lse` may be those of `merge`, with `k` and `v` one part of the keys. The gradient of
    `q` is then that part's share.

    Args:
        d_out: The gradient of the loss with respect to `out`, in its shape and dtype.
        q, k, v: The inputs of the forward pass.
        out, lse: What `attention(q, k, v, return_lse=True, **options)` returned.
        d_lse: The gradient with respect to `lse`, if the loss uses that.
        wrt: What else to differentiate: any of "bias", "sinks", "alibi_slopes" and the tables that a `score_mod` reads.
        stage: The stage to run; by default the fastest that fits.
        **options: Those of the forward pass: every other option of `attention`, except `return_lse` and `page_table`.

    Returns:
        The `Gradients`.

    Examples:
        >>> import numpy as np, attnkit
        >>> q, k, v, d_out = np.random.default_rng(0).standard_normal((4, 2, 32, 16), np.float32)
        >>> out, lse = attnkit.attention(q, k, v, causal=True, return_lse=True)
        >>> grads = attnkit.attention_backward(d_out, q, k, v, out, lse, causal=True)
        >>> _, backward = attnkit.attention_vjp(q, k, v, causal=True)
        >>> np.allclose(grads.q, backward(d_out).q, atol=1e-5)
        True
    """
    if api.needs_copies(stage, q):
        given = d_out, q, k, v, out, lse
        return emulated.with_copies(attention_backward, *given, d_lse=d_lse, wrt=wrt, stage=stage, **options)
    call = traced(check_call(q, k, v, **options))
    out, lse = check_like_out("out", out, call), check_like_lse("lse", lse, call)
    call = replace(call, operands=replace(call.operands, out=four_axes(out, call.layout), lse=_three_axes(lse)))
    return _backward(None if stage is None else registry.stage(stage), call, options, d_out, d_lse, wrt)


def _backward(
    stage: Stage | None, call: Call, options: Mapping[str, Any], d_out: Any, d_lse: Any, wrt: Any
) -> Gradients:
    d_out = four_axes(check_like_out("d_out", d_out, call), call.layout)
    d_lse = None if d_lse is None else _three_axes(check_like_lse("d_lse", d_lse, call))
    return by_key(run(stage, call, check_wrt(wrt, options, call.problem.gpu_id), d_out, d_lse))


def run(
    stage: Stage | None, call: Call, targets: list[Target], d_out: Array, d_lse: Array, into: Sequence[Array] = ()
) -> dict[str | Table, Array]:
    """The backward pass of a call whose operands have its results. `d_out` has four axes, and any `d_lse` three.

    The gradients of q, k and v go `into` new arrays with contiguous rows, if those are given.
    """
    problem, layout = call.problem, call.layout
    with cuda_runtime.using(problem.gpu_id), np.errstate(all="ignore"):
        q, k, v = into or [arrays.empty(problem.gpu_id, shape, problem.dtype) for shape in call.shapes]
        of_inputs = d_out, d_lse, four_axes(q, layout), four_axes(k, layout), four_axes(v, layout)
        if problem.variant is None and not targets:  # the usual case, which has no time to spare
            plans.find_for(stage, problem, "backward").backward(problem, call.operands, BackwardOperands(*of_inputs))
            return {"q": q, "k": k, "v": v}

        def one_pass(first: int) -> ParamGradients:
            parameters = ParamGradients(targets, call, first)
            backward = BackwardOperands(*of_inputs, parameters.d_sinks, parameters.param_grads)
            plans.find_for(stage, parameters.problem, "backward").backward(parameters.problem, call.operands, backward)
            return parameters

        parameters = one_pass(0)
        later_passes = map(one_pass, parameters.first_reads_of_later_passes)
        return {"q": q, "k": k, "v": v, **parameters.gradients(later_passes)}


def by_key(found: Mapping[str | Table, Array]) -> Gradients:
    named = {key: value for key, value in found.items() if isinstance(key, str)}
    return Gradients(**named, tables={key: value for key, value in found.items() if isinstance(key, Table)})


def _three_axes(per_row: Array) -> Array:
    return per_row[(None,) * (3 - per_row.ndim)] if per_row.ndim < 3 else per_row
