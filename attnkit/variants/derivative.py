"""Differentiate a traced score: by the score that went in, by the bias, and by each value read from an array.

It works forwards, one input at a time. So a branch of `np.where` that is not chosen cannot leak its NaN.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from attnkit.device.structs import constant
from attnkit.utils.once import once
from attnkit.variants import tracer
from attnkit.variants.lowering import Code, lower
from attnkit.variants.tape import FLOAT32, INT32, SCORE, Tape
from attnkit.variants.variant import Variant

MAX_SOURCES = constant("backward/arguments.cuh", "MAX_SOURCES")
BIAS = -1  # stands for the bias among the words that hold arrays' addresses
_ONE = 1.0  # a slope that is known to be 1 takes no step. One that is known to be 0 is None.


class _Quotient(NamedTuple):
    """A slope whose denominator may be subnormal. It would then overflow, where its product with the next does not."""

    numerator: Any
    denominator: Any


# The slope of y = op(a, b) by each operand.
_SLOPES: dict[str, tuple[Callable[..., Any], ...]] = {
    **dict.fromkeys(("cast", "round", "extreme"), (lambda y, a: _ONE,)),
    "add": (lambda y, a, b: _ONE, lambda y, a, b: _ONE),
    "subtract": (lambda y, a, b: _ONE, lambda y, a, b: tracer.lift(y.tape, -1.0, floats=y.type)),
    "multiply": (lambda y, a, b: b, lambda y, a, b: a),
    "divide": (lambda y, a, b: _Quotient(_ONE, b), lambda y, a, b: _Quotient(-y, b)),
    "fmod": (lambda y, a, b: _ONE, lambda y, a, b: (y - a) / b),
    "power": (
        lambda y, a, b: np.where(b == 0, 0.0, b * a ** (b - 1.0)),
        lambda y, a, b: np.where(y == 0, 0.0, y * np.log(a)),
    ),
    "absolute": (lambda y, a: np.sign(a),),
    "exp": (lambda y, a: y,),
    "exp2": (lambda y, a: math.log(2) * y,),
    "expm1": (lambda y, a: y + 1.0,),
    "log": (lambda y, a: _Quotient(_ONE, a),),
    "log2": (lambda y, a: _Quotient(math.log2(math.e), a),),
    "log10": (lambda y, a: _Quotient(math.log10(math.e), a),),
    "log1p": (lambda y, a: 1.0 / (a + 1.0),),
    "sqrt": (lambda y, a: 0.5 / y,),
    "tanh": (lambda y, a: 1.0 - y * y,),
    "erf": (lambda y, a: 2 / math.sqrt(math.pi) * np.exp(-(a * a)),),
    "sin": (lambda y, a: np.cos(a),),
    "cos": (lambda y, a: -np.sin(a),),
}
# Their slope can be infinite where their value is not, as in sqrt(maximum(x, 0)). Times 0, that must be 0.
_STEEP = ("divide", "power", "log", "log2", "log10", "log1p", "sqrt")


@dataclass(frozen=True, eq=False)
class Derivative:
    """The derivatives of a score. A *source* is the bias, or one place in the function that reads a floating array."""

    slope: Code | None  # gives the score and its slope by the score that went in; None if that is 1
    partials: Code | None  # gives, for each source, the element that it read and the score's slope by that
    sources: tuple[int, ...]  # the word of each one's array, or BIAS, which comes first and leaves its element at 0


def sources_of(variant: Variant | None, words: frozenset[int]) -> list[tuple[int, int]]:
    """The step and the word of each source whose word is among `words`."""
    steps = variant.steps[: variant.score + 1] if words and variant and variant.score is not None else ()
    read = (BIAS if step.op == "bias" else step.detail.word if step.op == "load" else None for step in steps)
    return [(index, word) for index, word in enumerate(read) if word is not None and word in words]


@once
def derive(variant: Variant, words: frozenset[int], acc_dtype: np.dtype, first: int = 0) -> Derivative:
    """Its sources are up to MAX_SOURCES of `sources_of(variant, words)`, from that place on."""
    steps, score = variant.steps, variant.score
    if score is None:
        return Derivative(None, None, ())
    tape, score_type = Tape(steps, is_relaxed=True), tracer.float_type(acc_dtype)

    def as_step(slope: Any) -> int:
        return _as_value(tape, slope, score_type).index

    slope = _slope(tape, score, next(i for i, step in enumerate(steps) if step.op == "score"))
    sources, results = [], []
    for index, word in sources_of(variant, words)[first:][:MAX_SOURCES]:
        element = tracer.value_of(tape, steps[index].operands[0]) if steps[index].operands else tracer.lift(tape, 0)
        sources.append(word)
        results += [tracer.cast(element, INT32).index, as_step(_slope(tape, score, index))]
    return Derivative(
        None if slope is _ONE else lower(tape.steps, (score, as_step(slope))),
        lower(tape.steps, tuple(results)) if results else None,
        tuple(sources),
    )


def _as_value(tape: Tape, slope: Any, kind: int) -> Any:
    return tracer.cast(tracer.lift(tape, 0.0 if slope is None else slope, floats=kind), kind)


def _slope(tape: Tape, result: int, source: int) -> Any:
    slopes: dict[int, Any] = {source: _ONE}
    for index in range(source + 1, result + 1):
        step = tape.steps[index]
        if step.type >= FLOAT32 and any(slopes.get(i) is not None for i in step.operands):
            kind = max(step.type, tape.steps[result].type)
            values = [tracer.value_of(tape, i) for i in (index, *step.operands)]
            values = [tracer.cast(x, kind) if x.type >= FLOAT32 else x for x in values]
            slopes[index] = _chain(step.op, values, [slopes.get(i) for i in step.operands])
    return slopes.get(result)


def _chain(op: str, values: list[Any], inner: list[Any]) -> Any:
    """The slope of a step, from its value, its operands' values and their slopes."""
    tape, kind = values[0].tape, values[0].type
    if op in ("where", "minimum", "maximum"):
        if inner[-2] is inner[-1]:
            return inner[-1]
        (a, b), (of_a, of_b) = values[-2:], (_as_value(tape, slope, kind) for slope in inner[-2:])
        if op == "where":
            return np.where(values[1], of_a, of_b)
        return np.where(a == b, 0.5 * (of_a + of_b), np.where(a < b if op == "minimum" else a > b, of_a, of_b))
    terms = []
    for rule, slope in zip(_SLOPES.get(op, ()), inner, strict=False):  # floor and its like have no slope
        if slope is not None:
            term = _product(rule(*values), slope)
            terms.append(np.where(slope == 0, 0.0, term) if op in _STEEP and slope is not _ONE else term)
    if len(terms) == 2:
        return _as_value(tape, terms[0], kind) + terms[1]
    return terms[0] if terms else None


def _product(outer: Any, inner: Any) -> Any:
    if isinstance(outer, _Quotient):
        numerator, denominator = outer
        if inner is not _ONE and denominator.uses & SCORE:
            outer, inner = numerator, inner / denominator
        else:  # a quotient that no score enters is computed once for many
            outer = numerator / denominator
    return outer if inner is _ONE else inner if outer is _ONE else outer * inner
