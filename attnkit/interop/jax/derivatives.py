"""The rules that give JAX both modes of differentiation.

`custom_vjp` would exclude forward mode. So attention has a JVP rule, whose tangents come from a linear primitive. To
go forward JAX runs it, which is our JVP kernel. To go backward it transposes it, which is our backward pass.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from attnkit.interop import passes
from attnkit.interop.jax import callbacks
from attnkit.interop.jax.callbacks import Settings

# Its operands are the result, `lse`, `rows`, the forward pass's inputs, and then the tangents of those inputs whose
# numbers are `perturbed`. It gives the tangents of the result and of `lse`. For each `vmap`, from the inside out,
# `mapped` has the operands' axes: 0 or None, and always 0 for the first two and for the tangents.
_tangents = Primitive("attnkit_tangents")
# It stands for the tangents of `_tangents`, and raises if they are used. MeanFlow's gradient makes and drops them.
_second_derivative = Primitive("attnkit_second_derivative")
_tangents.multiple_results = _second_derivative.multiple_results = True


def attend(settings: Settings, *inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`inputs` are q, k, v and the recipe's arrays. It gives the result and `lse`."""
    return _attend(settings, passes.LSE_ALONE, *inputs)[:2]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _attend(settings: Settings, row_count: int, *inputs: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    out, rows = callbacks.forward(settings, row_count, *inputs)
    return out, rows[0], rows


@functools.partial(_attend.defjvp, symbolic_zeros=True)
def _attend_with_tangents(settings: Settings, row_count: int, inputs: Any, tangents: Any) -> Any:
    out, lse, rows = _attend(settings, passes.FOR_BACKWARD, *inputs)
    given = {number: x for number, x in enumerate(tangents) if not isinstance(x, SymbolicZero)}
    operands = out, lse, rows, *inputs, *given.values()
    found = _tangents.bind(*operands, settings=settings, perturbed=tuple(given), mapped=())
    return (out, lse, rows[:row_count]), (*found, jnp.zeros_like(rows[:row_count]))


def _under_vmaps(function: Callable[..., Any], mapped: Sequence[Sequence[int | None]]) -> Callable[..., Any]:
    return functools.reduce(lambda inner, axes: jax.vmap(inner, tuple(axes)), mapped, function)


def _run(*operands: jax.Array, settings: Settings, perturbed: tuple[int, ...], mapped: Any) -> Any:
    if max(perturbed) >= 3:
        raise NotImplementedError(passes.ONLY_QKV_HAVE_TANGENTS)

    def run(out: jax.Array, lse: jax.Array, _: jax.Array, *others: jax.Array) -> Any:
        tangents = dict(zip(perturbed, others[-len(perturbed) :], strict=True))
        return callbacks.jvp(settings, [*map(tangents.get, range(3))], out, lse, *others[: -len(perturbed)])

    return _under_vmaps(run, mapped)(*operands)


def _transpose(cotangents: Any, *operands: Any, settings: Settings, perturbed: tuple[int, ...], mapped: Any) -> Any:
    known, wanted = operands[: -len(perturbed)], tuple(number - 3 for number in perturbed if number >= 3)
    d_out, d_lse = (None if isinstance(x, ad.Zero) else x for x in cotangents)

    def run(d_out: jax.Array, d_lse: jax.Array | None, out: jax.Array, _: jax.Array, *others: jax.Array) -> Any:
        found = callbacks.backward(settings, wanted, d_lse, d_out, out, *others)
        return [*(found[number] for number in perturbed if number < 3), *found[3:]]

    if d_out is None and d_lse is None:
        return [None] * len(operands)
    its_axes = [(0, 0, *axes[: len(known)]) for axes in mapped]
    gradients = _under_vmaps(run, its_axes)(jnp.zeros_like(known[0]) if d_out is None else d_out, d_lse, *known)
    linear = zip(operands[len(known) :], gradients, strict=True)
    return [None] * len(known) + [gradient if ad.is_undefined_primal(x) else None for x, gradient in linear]


def _map_tangents(operands: Any, axes: Any, *, perturbed: tuple[int, ...], mapped: Any, **parameters: Any) -> Any:
    always = {0, 1, *range(len(operands) - len(perturbed), len(operands))}
    operands, its_axes = _axes_in_front(operands, axes, always)
    return _tangents.bind(*operands, perturbed=perturbed, mapped=(*mapped, its_axes), **parameters), (0, 0)


def _map_second_derivative(operands: Any, axes: Any) -> Any:
    return _second_derivative.bind(*_axes_in_front(operands, axes, {0, 1})[0]), (0, 0)


def _axes_in_front(operands: Any, axes: Any, always: set[int]) -> tuple[list[jax.Array], tuple[int | None, ...]]:
    """The operands with their mapped axis first, and those axes. Any in `always` that lacks the axis is broadcast."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    moved = tuple(None if axis is None and number not in always else 0 for number, axis in enumerate(axes))
    triples = zip(operands, axes, moved, strict=True)
    return [x if to is None else batching.bdim_at_front(x, axis, size) for x, axis, to in triples], moved


def _differentiate_again(operands: Any, tangents: Any, **parameters: Any) -> Any:
    found = _tangents.bind(*operands, **parameters)
    return found, _second_derivative.bind(*found, *(x for x in tangents if not isinstance(x, ad.Zero)))


def _refuse(*_: Any, **__: Any) -> Any:
    raise NotImplementedError(passes.NO_SECOND_DERIVATIVE)


def _transpose_second_derivative(cotangents: Any, *operands: Any) -> Any:
    return [None] * len(operands) if all(isinstance(x, ad.Zero) for x in cotangents) else _refuse()


for _primitive, _implementation in ((_tangents, _run), (_second_derivative, _refuse)):
    _primitive.def_impl(_implementation)
    _primitive.def_abstract_eval(lambda out, lse, *_, **__: [out, lse])
    mlir.register_lowering(_primitive, mlir.lower_fun(_implementation, multiple_results=True))
ad.primitive_jvps[_tangents] = _differentiate_again
ad.primitive_transposes[_tangents], ad.primitive_transposes[_second_derivative] = (
    _transpose,
    _transpose_second_derivative,
)
batching.primitive_batchers[_tangents] = _map_tangents
batching.primitive_batchers[_second_derivative] = _map_second_derivative
