"""The two passes and the JVP as a framework's operators need them: into arrays that the framework has allocated.

Beside the result, the forward pass fills `rows`, which is up to three arrays like `lse`, stacked: `lse` itself, and
the rows' maxima and sums, which spare the backward pass a kernel. On a GPU, the caller chooses the device and stream.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from attnkit import api
from attnkit.arguments import emulated
from attnkit.arguments.call import Call, check_call
from attnkit.arguments.inputs import four_axes
from attnkit.arguments.tracing import traced
from attnkit.autodiff import jvp, vjp
from attnkit.autodiff.param_grads import DIFFERENTIABLE, check_wrt
from attnkit.device import cuda_runtime
from attnkit.device.arrays import Array
from attnkit.dispatch import plans, registry
from attnkit.interop import restore
from attnkit.utils.errors import UnsupportedError

LSE_ALONE, FOR_BACKWARD = 1, 3  # the lengths that `rows` can have

ONLY_QKV_HAVE_TANGENTS = "attnkit's jvp takes tangents of q, k and v only, not of a bias or another option's array"
NO_SECOND_DERIVATIVE = "attnkit's attention has no second derivative"


class Constants(NamedTuple):
    """The parts of a `Recipe` that are not arrays."""

    text: str
    integers: Sequence[int]
    floats: Sequence[float]


def result_shapes(q: Sequence[int], v: Sequence[int], layout: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Those of the result and of `lse`. Shapes that are wrong are refused later."""
    lse = (*q[:-3], q[-2], q[-3]) if layout == "blhd" and len(q) > 2 else tuple(q[:-1])
    return (*q[:-1], *v[-1:]), lse


def forward(constants: Constants, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
    """`inputs` are q, k, v and the recipe's arrays. `outputs` are the result, and `rows` if those are wanted."""
    with _where_the_stage_runs(constants, inputs, outputs) as (inputs, (out, *rows)):
        call, stage, _ = _checked(constants, inputs)
        statistics = _statistics(call, rows[0]) if rows else {}
        plan = _statistics_plan(stage, call) if "row_max" in statistics else None
        if "row_max" in statistics and not plan:
            rows[0][1:].fill(-np.inf)  # never read. NaN would trip the frameworks' checks
            statistics = {"lse": statistics["lse"]}
        operands = replace(call.operands, out=four_axes(out, call.layout), **statistics)
        (plan or plans.find(stage, call.problem)).forward(call.problem, operands)


def backward(constants: Constants, inputs: Sequence[Array], wanted: Sequence[int], outputs: Sequence[Array]) -> None:
    """`inputs` are d_out, d_lse or None, the forward pass's two outputs, and then its inputs.

    `outputs` are the gradients of q, k and v, and then of those of the recipe's arrays whose numbers are `wanted`.
    """
    with _where_the_stage_runs(constants, inputs, outputs) as ((d_out, d_lse, out, rows, *inputs), outputs):
        call, stage, restored = _checked(constants, inputs)
        rows = rows if len(rows) == FOR_BACKWARD and _statistics_plan(stage, call) else rows[:1]
        statistics = _statistics(call, rows if rows.flags.c_contiguous else rows.copy())
        call = replace(call, operands=replace(call.operands, out=four_axes(out, call.layout), **statistics))
        keys = [restored.names[number] for number in wanted]
        for key in keys:
            if isinstance(key, str) and key not in DIFFERENTIABLE:
                raise TypeError(f"{key} has no gradient. To learn it, read it in a score_mod; otherwise detach it")
        found = vjp.run(
            None if stage is None else registry.stage(stage),
            call,
            check_wrt(keys, restored.options, call.problem.gpu_id) if keys else [],
            four_axes(d_out, call.layout),
            None if d_lse is None else d_lse.reshape(call.rows_shape),
            outputs[:3],
        )
        for key, gradient in zip(keys, outputs[3:], strict=True):
            gradient[...] = found[key]


def tangents(constants: Constants, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
    """`inputs` are the tangents of q, k and v, each of which may be None, and then the forward pass's inputs.

    `outputs` are the result, `rows` with `lse` alone, and the tangents of those two.
    """
    with _where_the_stage_runs(constants, [*inputs[3:], *inputs[:3]], outputs) as (given, (out, rows, t_out, t_rows)):
        call, stage, _ = _checked(constants, given[:-3])
        lse, t_lse = (_statistics(call, each)["lse"] for each in (rows, t_rows))
        jvp.run(stage, call, given[-3:], (out, lse), (t_out, t_lse))


def _checked(constants: Constants, inputs: Sequence[Array]) -> tuple[Call, Any, restore.Restored]:
    restored = restore.Restored(constants.text, inputs[3:], constants.integers, constants.floats)
    stage = restored.options.pop("stage", None)
    return traced(check_call(*inputs[:3], **restored.options)), stage, restored


def _statistics(call: Call, rows: Array) -> dict[str, Any]:
    rows = rows if rows.ndim == 4 else rows.reshape(len(rows), *call.rows_shape)
    return {"lse": rows[0]} if len(rows) == LSE_ALONE else {"lse": rows[0], "row_max": rows[1], "row_sum": rows[2]}


def _statistics_plan(stage: Any, call: Call) -> plans.Plan | None:
    """A call that cannot go backward is refused only if it is asked to."""
    with contextlib.suppress(UnsupportedError):
        return vjp.statistics_plan(stage, plans.find(stage, call.problem, "backward").stage, call.problem)
    return None


def _where_the_stage_runs(constants: Constants, inputs: Sequence[Array], outputs: Sequence[Array]) -> Any:
    """A context that gives both. In the emulator, a GPU stage runs on copies of the host's arrays."""
    needs_copies = cuda_runtime.is_emulating() and api.needs_copies(restore.stage_of(constants.text), inputs[0])
    return _copies(inputs, outputs) if needs_copies else contextlib.nullcontext((inputs, outputs))


@contextlib.contextmanager
def _copies(inputs: Sequence[Array], outputs: Sequence[Array]) -> Iterator[Any]:
    copies = [*map(emulated.moved_in, outputs)]
    yield [*map(emulated.moved_in, inputs)], copies
    for output, copy in zip(outputs, copies, strict=True):
        output[...] = copy.get()
