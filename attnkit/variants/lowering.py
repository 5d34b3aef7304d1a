"""From a trace to straight-line code in machine types, which is all that a back end has to translate."""

from typing import Any, NamedTuple

from attnkit.variants.tape import (
    BOOL,
    COMPARISONS,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    RELAXED,
    SCORE,
    UINT32,
    WRAPPING,
    Step,
)

_NAMES = {BOOL: "bool", INT32: "int32", INT64: "int64", WRAPPING: "int64", UINT32: "uint32"}
_NAMES |= {FLOAT32: "float32", FLOAT64: "float64"}
_WIDTHS = ("bool", "int32", "int64", "uint32", "float32", "float64")
# In float32 these can be a few units off in the last place, so that floor(log10(1000)) might be 2.
_APPROXIMATE = ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "tanh", "sin", "cos", "erf", "power")


class Instruction(NamedTuple):
    """A typed operation. Its operands have its type, except in a cast, a load, a comparison and a `where`'s test."""

    op: str
    type: str  # a NumPy dtype's name. Only a cast gives a 16-bit float, or takes one.
    operands: tuple[int, ...] = ()
    detail: Any = None  # a constant's value, the word of a number or of a load's address, or RELAXED


class Code(NamedTuple):
    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]


def lower(steps: list[Step], results: tuple[int, ...]) -> Code:
    """The steps that `results` come from."""
    needed = set(results)
    for index in range(max(results), -1, -1):
        if index in needed:
            needed.update(steps[index].operands)

    code: list[Instruction] = []
    places: dict[int, int] = {}

    def emit(*fields: Any) -> int:
        code.append(Instruction(*fields))
        return len(code) - 1

    def as_type(place: int, name: str) -> int:
        return place if code[place].type == name else emit("cast", name, (place,))

    def wrap_and_clamp(index: int, length: int) -> int:
        name = code[index].type
        length, zero, one = as_type(length, name), emit("constant", name, (), 0), emit("constant", name, (), 1)
        shift = emit("where", name, (emit("less", "bool", (index, zero)), length, zero))
        from_zero = emit("maximum", name, (emit("add", name, (index, shift)), zero))
        return emit("minimum", name, (from_zero, emit("subtract", name, (length, one))))

    def wrap(value: int, smallest: int, largest: int) -> int:
        """Converts an integer to a narrower dtype, by keeping its low bits."""
        if largest == 2**31 - 1:
            return as_type(value, "int32")
        low, bits = (emit("constant", "int64", (), x) for x in (smallest, largest - smallest))
        above_smallest = emit("subtract", "int64", (as_type(value, "int64"), low))
        return emit("add", "int64", (emit("bitwise_and", "int64", (above_smallest, bits)), low))

    def compute(step: Step, name: str, inputs: list[int]) -> int:
        op, is_relaxed = step.op, step.detail == RELAXED
        test, values = (inputs[:1], inputs[1:]) if op == "where" else ([], inputs)
        working = name if step.type >= FLOAT32 else max(name, *(code[i].type for i in values), key=_WIDTHS.index)
        if op.endswith("shift") and working != "uint32":
            working = "int64"
        if op in _APPROXIMATE and working == "float32" and not (is_relaxed or step.uses & SCORE):
            working = "float64"
        values = [as_type(i, working) for i in values]
        if op == "divide" and is_relaxed and step.uses and not steps[step.operands[1]].uses:
            one = emit("constant", working, (), 1.0)  # one division serves all the scores
            op, values[1] = "multiply", emit("divide", working, (one, values[1]), RELAXED)
        return emit(op, "bool" if op in COMPARISONS else working, (*test, *values), step.detail)

    for index in sorted(needed):
        op, kind, _, operands, detail = step = steps[index]
        name, inputs = _NAMES[kind], [places[i] for i in operands]
        if op == "load":
            place = emit(op, detail.dtype.name, tuple(inputs), detail.word)
        elif op == "place":
            place = wrap_and_clamp(*inputs)
        elif op == "wrap":
            place = wrap(inputs[0], *detail)
        elif op == "round":
            place = as_type(inputs[0], detail)
        elif op in ("cast", "extreme"):
            place = inputs[0]
        elif not inputs:
            place = emit(op, name, (), detail + 1 if op == "number" and name == "float32" else detail)
        else:
            place = compute(step, name, inputs)
        places[index] = as_type(place, name)
    return Code(tuple(code), tuple(places[i] for i in results))
