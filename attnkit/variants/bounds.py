"""Interval arithmetic on a trace: whether a mask hides a whole tile, keeps it whole, or may do neither.

The bounds are more steps on the same tape, so each back end compiles them like any others.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from attnkit.variants import tracer
from attnkit.variants.tape import BOOL, COMPARISONS, FLOAT32, INPUTS, WRAPPING, Lookup, Step, Tape


class Range(NamedTuple):
    """The bounds of a step over a tile. For a boolean, `low` is "always true" and `high` "may be". NaN is unknown."""

    low: Any
    high: Any

    @property
    def is_point(self) -> bool:
        return self.low is self.high


def over_tile(tape: Tape, last: int) -> Range:
    """The range of the boolean step `last`, from `q_pos` to `q_last` and from `kv_pos` to `kv_last`."""
    ranges: list[Range | None] = []  # None where nothing is known
    for index, step in enumerate(tape.steps[: last + 1]):
        itself = tracer.value_of(tape, index)
        if not step.uses:
            ranges.append(Range(itself, itself))
        elif step.op in ("q_pos", "kv_pos"):
            name = step.op.replace("pos", "last")
            ranges.append(Range(itself, tracer.new(tape, Step(name, *INPUTS[name]))))
        elif step.op == "mask":  # kernels look at the array itself, and a key must pass that too
            ranges.append(Range(*[tracer.lift(tape, True)] * 2))
        else:
            found = _bound(step, [ranges[i] for i in step.operands], tape)
            ranges.append(_settle(found, step.type, tape))
    found = ranges[last]
    assert found is not None  # a boolean always has a range
    return found


def _settle(found: Range | None, kind: int, tape: Tape) -> Range | None:
    if found is None:
        return Range(tracer.lift(tape, False), tracer.lift(tape, True)) if kind == BOOL else None
    low, high = (tracer.cast(end, kind) for end in found)
    if kind < FLOAT32:
        return Range(low, high)
    poison = (high - low) * 0.0  # a range that reaches infinity might hold a NaN
    return Range(low + poison, high + poison)


def _bound(step: Step, operands: list[Any], tape: Tape) -> Range | None:
    if step.type == WRAPPING or None in operands:
        return None
    if step.op == "load":
        return _load(step, *operands)
    if step.op == "round":
        return Range(*(tracer.new(tape, step._replace(operands=(end.index,))) for end in operands[0]))
    if step.op == "wrap":
        return _wrap(operands[0], *step.detail)
    if step.op in COMPARISONS or (step.type == BOOL and step.op.startswith("bitwise")):
        return _LOGIC[step.op](*operands)
    if step.op == "multiply" and step.operands[0] == step.operands[1]:
        size = _absolute(operands[0])
        return Range(size.low * size.low, size.high * size.high)
    if step.op in _RISING:
        return Range(*(_RISING[step.op](*ends) for ends in zip(*operands, strict=True)))
    if step.op in ("floor_divide", "left_shift", "right_shift") and operands[1].is_point:
        return _hull(*(tracer.record(step.op, end, operands[1].low) for end in operands[0]))
    return _ARITHMETIC[step.op](*operands) if step.op in _ARITHMETIC else None


def _hull(*values: Any) -> Range:
    return Range(functools.reduce(np.minimum, values), functools.reduce(np.maximum, values))


def _absolute(a: Range) -> Range:
    return Range(np.maximum(np.maximum(a.low, 0 - a.high), 0), np.maximum(0 - a.low, a.high))


def _ends(a: Range) -> tuple[Any, ...]:
    return (a.low,) if a.is_point else a


def _divide(a: Range, b: Range) -> Range:
    low, high = _hull(*(x / y for x in _ends(a) for y in _ends(b)))
    return Range(np.where((b.low > 0) | (b.high < 0), low, math.nan), high)


def _remainder(a: Range, b: Range) -> Range | None:
    if not b.is_point:
        return None
    divisor = b.low
    one_lap = a.low // divisor == a.high // divisor
    return Range(
        np.where(one_lap, a.low % divisor, np.minimum(divisor + 1, 0)),
        np.where(one_lap, a.high % divisor, np.maximum(divisor - 1, 0)),
    )


def _where(test: Range, chosen: Range, otherwise: Range) -> Range:
    def end(a: Any, b: Any, outer: Any) -> Any:
        return np.where(test.low, a, np.where(test.high, outer(a, b), b))

    return Range(end(chosen.low, otherwise.low, np.minimum), end(chosen.high, otherwise.high, np.maximum))


def _wrap(a: Range, smallest: int, largest: int) -> Range:
    fits = (a.low >= smallest) & (a.high <= largest)
    return Range(np.where(fits, a.low, smallest), np.where(fits, a.high, largest))


def _place(index: Range, length: Range) -> Range:
    wraps = (index.low < 0) & (index.high >= 0)
    low, high = (tracer.record("place", end, length.low) for end in index)
    return Range(np.where(wraps, 0, low), np.where(wraps, length.low - 1, high))


def _load(step: Step, index: Range) -> Range | None:
    """The range of a table lookup, from the level of its tree at which three nodes cover the indices."""
    if step.detail.ranges_word is None:
        return None
    tape, tree = index.low.tape, Lookup(step.detail.dtype, step.detail.ranges_word)
    level = np.maximum(tracer.record("bit_length", index.high - index.low) - 1, 0)
    first, last = (
        tracer.record("right_shift", tracer.value_of(tape, step.detail.leaves) + end, level) for end in index
    )
    nodes = first, np.minimum(first + 1, last), last

    def ends(side: int) -> list[Any]:
        return [tracer.new(tape, Step("load", step.type, step.uses, ((2 * n + side).index,), tree)) for n in nodes]

    return Range(functools.reduce(np.minimum, ends(0)), functools.reduce(np.maximum, ends(1)))


# Each `high` is written as a negation, so that NaN leaves it true.
_LOGIC: dict[str, Callable[[Range, Range], Range]] = {
    "less": lambda a, b: Range(a.high < b.low, ~(a.low >= b.high)),
    "less_equal": lambda a, b: Range(a.high <= b.low, ~(a.low > b.high)),
    "equal": lambda a, b: Range((a.low == b.high) & (a.high == b.low), ~((a.high < b.low) | (b.high < a.low))),
    "bitwise_and": lambda a, b: Range(a.low & b.low, a.high & b.high),
    "bitwise_or": lambda a, b: Range(a.low | b.low, a.high | b.high),
    "bitwise_xor": lambda a, b: Range((a.low & ~b.high) | (b.low & ~a.high), (a.high & ~b.low) | (b.high & ~a.low)),
}
# These never fall as an operand grows.
_RISING: dict[str, Any] = {
    **dict.fromkeys(("cast", "extreme"), lambda x: x),
    **{op: getattr(np, op) for op in ("add", "minimum", "maximum", "floor", "ceil", "trunc", "rint")},
    **{op: getattr(np, op) for op in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "tanh")},
    "erf": lambda x: x.step("erf"),
}
_ARITHMETIC: dict[str, Callable[..., Range | None]] = {
    "subtract": lambda a, b: Range(a.low - b.high, a.high - b.low),
    "multiply": lambda a, b: _hull(*(x * y for x in _ends(a) for y in _ends(b))),
    "absolute": _absolute,
    "divide": _divide,
    "remainder": _remainder,
    "place": _place,
    "where": _where,
}
