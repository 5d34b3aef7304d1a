"""The passes as PyTorch operators, with what autograd, `vmap` and `torch.compile` need to know of them."""

from collections.abc import Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.autograd import forward_ad

from attnkit.arguments.call import check_call
from attnkit.arguments.inputs import four_axes
from attnkit.arguments.tracing import traced
from attnkit.dispatch import plans
from attnkit.interop import passes
from attnkit.interop.torch import tensors

_PLAIN_TENSORS = {Tensor, torch.nn.Parameter}


def attend(inputs: Sequence[Tensor], constants: tuple[Any, ...], wants_lse: bool) -> tuple[Tensor, Tensor | None]:
    """Gives the result, and the `rows` that passes.py describes. `inputs` are q, k, v and the recipe's arrays.

    `constants` are the recipe's text, integers and floats, and the layout.
    """
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    row_count = passes.FOR_BACKWARD if trains else passes.LSE_ALONE
    if not _needs_dispatcher(inputs):  # PyTorch's dispatcher would take longer than the rest of a small call
        if trains:
            return _PlainAttention.apply((*constants, row_count), *inputs)
        if wants_lse:
            return _run_forward(inputs, *constants, row_count)  # type: ignore[call-arg]
        out = inputs[0].new_empty(passes.result_shapes(inputs[0].shape, inputs[2].shape, constants[3])[0])
        _fill([out], inputs, passes.Constants(*constants[:3]))
        return out, None
    if torch.compiler.is_compiling() and forward_ad._current_level >= 0:  # compiled code would drop the tangents
        raise NotImplementedError("attnkit's attention has no jvp under torch.compile")
    if _may_have_tangents():
        primals, tangents = zip(*map(forward_ad.unpack_dual, inputs), strict=True)
        if any(x is not None for x in tangents):  # one pass gives both, where autograd would ask for each in turn
            out, rows, t_out, t_rows = _with_tangents(constants, tangents, primals)
            return forward_ad.make_dual(out, t_out), forward_ad.make_dual(rows, t_rows)
    if torch.compiler.is_compiling() and not torch._C._are_functorch_transforms_active():
        return forward_op(inputs, *constants, row_count)
    return _attend_under_a_transform(inputs, *constants, row_count)


def is_inference(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether a call on these alone needs no operator, and no backward pass."""
    trains = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    return not (trains or _needs_dispatcher((q, k, v)))


def infer(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
    """Such a call, if its options hold no array or function. Nothing outlives it, so it needs no recipe."""
    as_array = tensors.as_array
    with tensors.running_beside(q):
        call = traced(check_call(as_array(q), as_array(k), as_array(v), **options))
        out = q.new_empty(call.out_shape)
        operands = replace(call.operands, out=four_axes(as_array(out), call.layout))
        plans.find(None, call.problem).forward(call.problem, operands)
    return out


def _needs_dispatcher(given: Sequence[Tensor]) -> bool:
    """Whether anything traces or transforms this call, or stands in for its tensors, and so must see an operator."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
        or not _PLAIN_TENSORS.issuperset(map(type, given))
        or given[0].is_meta
    )


def _may_have_tangents() -> bool:
    """Whether forward mode is the innermost transform, so that the inputs' tangents can be read."""
    if forward_ad._current_level < 0:
        return False
    innermost = torch._C._functorch.peek_interpreter_stack()
    return innermost is None or innermost.key() == torch._C._functorch.TransformType.Jvp


def _new_results(q: Tensor, v: Tensor, layout: str, row_count: int) -> tuple[Tensor, Tensor]:
    out_shape, lse_shape = passes.result_shapes(q.shape, v.shape, layout)
    acc_dtype = torch.float64 if q.dtype == torch.float64 else torch.float32
    return q.new_empty(out_shape), q.new_empty((row_count, *lse_shape), dtype=acc_dtype)


def _run_forward(
    inputs: Sequence[Tensor], text: str, integers: Sequence[int], floats: Sequence[float], layout: str, row_count: int
) -> tuple[Tensor, Tensor]:
    results = _new_results(inputs[0], inputs[2], layout, row_count)
    _fill(results, inputs, passes.Constants(text, integers, floats))
    return results


def _fill(results: Sequence[Tensor], inputs: Sequence[Tensor], constants: passes.Constants) -> None:
    with tensors.running_beside(inputs[0]):
        passes.forward(constants, [*map(tensors.as_array, inputs)], [*map(tensors.as_array, results)])


def _new_gradients(inputs: Sequence[Tensor], wanted: Sequence[int]) -> list[Tensor]:
    parameters = [inputs[3 + number] for number in wanted]
    return [*map(_laid_out_like, inputs[:3]), *[x.new_empty(x.shape) for x in parameters]]


def _laid_out_like(x: Tensor) -> Tensor:
    """PyTorch's elementwise kernels are fastest if a gradient's axes lie as its input's do. Ours need whole rows."""
    alike = torch.empty_like(x)
    return alike if alike.stride(-1) == 1 else x.new_empty(x.shape)


def _run_backward(
    given: Sequence[Tensor],
    d_lse: Tensor | None,
    text: str,
    integers: Sequence[int],
    floats: Sequence[float],
    wanted: Sequence[int],
) -> list[Tensor]:
    """`given` are d_out, the forward pass's two results, and its inputs."""
    gradients = _new_gradients(given[3:], wanted)
    with tensors.running_beside(given[3]):
        inputs = [None if x is None else tensors.as_array(x) for x in (given[0], d_lse, *given[1:])]
        passes.backward(passes.Constants(text, integers, floats), inputs, wanted, [*map(tensors.as_array, gradients)])
    return gradients


def _run_jvp(
    inputs: Sequence[Tensor],
    t_q: Tensor | None,
    t_k: Tensor | None,
    t_v: Tensor | None,
    text: str,
    integers: Sequence[int],
    floats: Sequence[float],
    layout: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    results = _new_dual_results(inputs, layout)
    with tensors.running_beside(inputs[0]):
        given = [None if x is None else tensors.as_array(x) for x in (t_q, t_k, t_v, *inputs)]
        passes.tangents(passes.Constants(text, integers, floats), given, [*map(tensors.as_array, results)])
    return results


def _new_dual_results(inputs: Sequence[Tensor], layout: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    results, tangents = (_new_results(inputs[0], inputs[2], layout, passes.LSE_ALONE) for _ in range(2))
    return *results, *tangents


forward_op = torch.library.custom_op("attnkit::forward", _run_forward, mutates_args=())
backward_op = torch.library.custom_op("attnkit::backward", _run_backward, mutates_args=())
jvp_op = torch.library.custom_op("attnkit::jvp", _run_jvp, mutates_args=())
jvp_op.register_fake(lambda inputs, *others: _new_dual_results(inputs, others[-1]))
forward_op.register_fake(lambda inputs, _, __, ___, layout, count: _new_results(inputs[0], inputs[2], layout, count))
backward_op.register_fake(lambda given, d_lse, text, integers, floats, wanted: _new_gradients(given[3:], wanted))


def _save(ctx: Any, constants: Sequence[Any], inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*results, *inputs)
    ctx.constants = constants


def _gradients(ctx: Any, needed: Sequence[bool], d_out: Tensor | None, d_rows: Tensor | None) -> list[Tensor | None]:
    saved, wanted = ctx.saved_tensors, [number for number, flag in enumerate(needed[3:]) if flag]
    d_out, d_lse = torch.zeros_like(saved[0]) if d_out is None else d_out, None if d_rows is None else d_rows[0]
    if torch.is_grad_enabled() or _needs_dispatcher([d_out, *saved]):
        found = _Backward.apply((*ctx.constants, wanted), d_lse, d_out, *saved)
    else:
        found = _run_backward([d_out, *saved], d_lse, *ctx.constants, wanted)  # type: ignore[call-arg]
    return [*found[:3], *[found[3 + wanted.index(i)] if i in wanted else None for i in range(len(needed) - 3)]]


@torch.compiler.allow_in_graph  # if Dynamo traced the class, a second derivative would come out as 0
def _attend_under_a_transform(inputs: Sequence[Tensor], *constants: Any) -> tuple[Tensor, Tensor]:
    return _Attention.apply(_Opaque(constants), *inputs)


class _Opaque(tuple[Any, ...]):
    """PyTorch would flatten a plain tuple, and its rule for forward mode over `vmap` would then miscount the inputs."""


class _Attention(torch.autograd.Function):
    """An operator's own rule for autograd does not serve `torch.func`, as this does."""

    generate_vmap_rule = True

    @staticmethod
    def forward(constants: tuple[Any, ...], *inputs: Tensor) -> tuple[Tensor, Tensor]:
        return forward_op(list(inputs), *constants)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _save(ctx, inputs[0][:3], inputs[1:], output)
        ctx.set_materialize_grads(False)
        if forward_ad._current_level >= 0:
            ctx.save_for_forward(*output, *inputs[1:])
            ctx.layout = inputs[0][3]

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, Tensor]:
        _out, rows, *inputs = ctx.saved_tensors
        *_, t_out, t_rows = _with_tangents((*ctx.constants, ctx.layout), tangents, inputs)
        return t_out, t_rows.expand_as(rows)  # only `lse` is ever read

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_rows: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, ctx.needs_input_grad[1:], d_out, d_rows)


class _PlainAttention(torch.autograd.Function):
    """The same where nothing watches. Without `setup_context` and the operator, it takes half the time."""

    backward = staticmethod(_Attention.backward)

    @staticmethod
    def forward(ctx: Any, constants: tuple[Any, ...], *inputs: Tensor) -> tuple[Tensor, Tensor]:
        results = _run_forward(inputs, *constants)
        _Attention.setup_context(ctx, (constants, *inputs), results)
        return results


def _with_tangents(constants: tuple[Any, ...], tangents: Sequence[Tensor | None], inputs: Sequence[Tensor]) -> Any:
    """The result and `rows`, and their tangents."""
    if any(x is not None for x in tangents[3:]):
        raise NotImplementedError(passes.ONLY_QKV_HAVE_TANGENTS)
    alike = [t if t is None else t.to(x.dtype) for t, x in zip(tangents[:3], inputs[:3], strict=True)]
    return _Jvp.apply(constants, *alike, *inputs)


class _Jvp(torch.autograd.Function):
    """The result can go backward, as MeanFlow needs. Its tangent cannot."""

    generate_vmap_rule = True

    @staticmethod
    def forward(constants: tuple[Any, ...], *given: Tensor) -> tuple[Tensor, ...]:
        return jvp_op(list(given[3:]), *given[:3], *constants)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _save(ctx, inputs[0][:3], inputs[4:], output[:2])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_rows: Tensor | None, *of_tangents: Any) -> tuple[Tensor | None, ...]:
        if any(x is not None for x in of_tangents):
            raise NotImplementedError(f"{passes.NO_SECOND_DERIVATIVE}, so detach the tangent before the loss")
        return None, None, None, None, *_gradients(ctx, ctx.needs_input_grad[4:], d_out, d_rows)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(passes.NO_SECOND_DERIVATIVE)


class _Backward(torch.autograd.Function):
    """It takes q, k and v, so that a second derivative meets this error even where `d_out` is a constant."""

    generate_vmap_rule = True
    jvp = staticmethod(_Jvp.jvp)

    @staticmethod
    def forward(constants: tuple[Any, ...], d_lse: Tensor | None, *given: Tensor) -> tuple[Tensor, ...]:
        return tuple(backward_op(list(given), d_lse, *constants))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        """A compiler traces this even if it will never run, so the error must wait until it does."""
        failure = _fail_op(gradients[0].detach().sum())
        return None, *[x if x is None else failure.to(x).expand_as(x) for x in ctx.saved_tensors]


@torch.library.custom_op("attnkit::second_derivative", mutates_args=())
def _fail_op(number: Tensor) -> Tensor:
    raise NotImplementedError(passes.NO_SECOND_DERIVATIVE)


_fail_op.register_fake(torch.empty_like)
_fail_op.register_vmap(lambda info, axes, number: (_fail_op(number), 0))


def _operators_gradients(ctx: Any, d_out: Tensor, d_rows: Tensor) -> tuple[Any, ...]:
    """PyTorch takes an empty list of numbers for a list of tensors, and wants a list back."""
    needed, *constants = ctx.needs_input_grad
    return _gradients(ctx, needed, d_out, d_rows), *[[] if isinstance(each, list) else None for each in constants]


# For a graph that holds the bare operator, as those of `torch.compile` and `torch.export` do.
forward_op.register_autograd(
    _operators_gradients, setup_context=lambda ctx, inputs, output: _save(ctx, inputs[1:4], inputs[0], output)
)
