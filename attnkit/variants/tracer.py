"""A stand-in for an array, which records what is done to it. The rules are NumPy's, dtypes included."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple

from attnkit.device.arrays import as_scalar
from attnkit.variants import numpy_names, promotion, rows
from attnkit.variants.functions import FUNCTIONS
from attnkit.variants.promotion import OperandType, is_float
from attnkit.variants.tape import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INPUTS,
    INT32,
    INT64,
    RELAXED,
    UINT32,
    WRAPPING,
    Step,
    Tape,
    is_extreme,
)

LARGEST = {BOOL: 1, INT32: 2**31 - 1, INT64: 2**63 - 1, WRAPPING: 2**63, UINT32: 2**32, FLOAT32: 2**63, FLOAT64: 2**63}
# The NumPy dtype that each type of step stands for, unless a value says that it has a narrower one.
_DTYPES = tuple(map(np.dtype, (bool, np.int64, np.int64, np.int64, np.int64, np.float32, np.float64)))
_ALL_COMPARISONS = tuple(numpy_names.COMPARISONS.values())
# Their results need neither rounding nor wrapping: each is an operand, or fits wherever the operands do.
_CHOICES = ("where", "minimum", "maximum", "clip", "positive", "sign", "floor", "ceil", "trunc", "rint")
_CLOSED_ON_INTEGERS = (*_CHOICES, "bitwise_and", "bitwise_or", "bitwise_xor", "right_shift", "remainder")
_MAX_RECORDINGS, _MAX_RECORDED_STEPS = 1024, 256
_USE_A_TABLE = "wrap an array as `t = attnkit.table(array)` outside the function, and index `t`"
_USE_INT64 = "uint64 can only be compared, chosen and divided in a traced function; write x.astype(np.int64)"

# The most that an integer result can be in size, given the same for its operands.
_SIZES: dict[str, Callable[..., int]] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a + b,
    "multiply": lambda a, b: a * b,
    "power": lambda a, b: 2**63,
    "floor_divide": lambda a, b: a,
    "remainder": lambda a, b: b,
    "left_shift": lambda a, b: a << min(b, 63),
    "right_shift": lambda a, b: a,
    "bit_length": lambda a: 64,
    "place": lambda index, length: length,
    **dict.fromkeys(("absolute", "minimum", "maximum", "where"), lambda *sizes: max(sizes)),
    **dict.fromkeys(("bitwise_and", "bitwise_or", "bitwise_xor"), lambda a, b: 2 * max(a, b)),
}


class Traced(Struct, eq=False):
    """One step of a tape, with the dtype that NumPy would give it. An integer also has a bound on its size."""

    tape: Tape
    index: int
    type: int
    uses: int
    size: int
    dtype: np.dtype

    @property
    def extent(self) -> Any:
        """Its `LazyExtent`, if it is a bare `b`, `h` or position."""
        return self.tape.extent_of(self.index)

    @property
    def follows_inputs(self) -> bool:
        """Whether it stands for an array. If not it is one number, as `table[0]` is."""
        steps, sources = self.tape.steps, {self.index}
        for index in range(self.index, -1, -1):
            if index in sources:
                sources.update(steps[index].operands)
        return any(steps[index].op in INPUTS for index in sources)

    def __getitem__(self, index: Any) -> Any:
        return rows.TracedRow([self], np.array(0))[index]

    def step(self, op: str, *others: "Traced", kind: int | None = None) -> "Traced":
        return record(op, self, *others, kind=kind)

    def constant(self, value: Any) -> "Traced":
        """A constant of the type that goes with this value."""
        if self.type >= FLOAT32:
            return lift(self.tape, float(value), constant=True, floats=self.type)
        return lift(self.tape, value, constant=True)

    def astype(self, dtype: Any) -> "Traced":
        dtype = promotion.check_dtype(np.dtype(dtype), "the dtype of a traced value")
        converted = _convert(self, dtype)
        return value_of(self.tape, converted.index, converted.size, dtype)

    def __pow__(self, exponent: Any) -> "Traced":
        # As in NumPy. They are quick and easy to bound, and a square root is exact where `pow` may not be.
        if type(exponent) is int and exponent == 2:
            return apply("square", self)
        if type(exponent) is float and exponent == 0.5:
            return apply("sqrt", self if is_float(self.dtype) else self.astype(float))
        return apply("power", self, exponent)

    def __rpow__(self, base: Any) -> "Traced":
        return apply("power", base, self)

    def clip(self, min: Any = None, max: Any = None) -> "Traced":
        return _clip(self, min, max)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> "Traced":
        if method != "__call__" or keywords:
            raise TypeError(f"np.{ufunc.__name__} can be traced only as a plain call, with no keywords")
        return apply(ufunc.__name__, *inputs)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> "Traced":
        if function is np.clip:
            return _clip(*arguments, **keywords)
        if function is np.where and len(arguments) != 3:
            raise TypeError("np.where can be traced only as np.where(test, a, b)")
        return apply(function.__name__, *arguments)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a traced value stands for a whole array, so Python cannot branch on it. Write np.where(test, a, b) for "
            "`if`; &, | and ~ for `and`, `or` and `not`, with brackets round each comparison; (a < x) & (x < b) for "
            "a < x < b; (x == a) | (x == b) for `x in [a, b]`; and np.minimum and np.maximum for min and max"
        )

    def __hash__(self) -> NoReturn:
        raise TypeError(
            "a traced value stands for a whole array, so it cannot be looked up in a set or a dict. Write "
            f"(x == a) | (x == b) for `x in {{a, b}}`; or {_USE_A_TABLE}"
        )

    def __float__(self) -> NoReturn:
        raise TypeError("a traced value is not one number. Write np.exp(x) for math.exp(x), and x.astype(float)")

    def __index__(self) -> NoReturn:
        raise TypeError(f"a traced value is not one number. Write x.astype(int) for int(x); to index, {_USE_A_TABLE}")

    def __array__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError(f"a traced value cannot become an array or index one; {_USE_A_TABLE}. To convert, use astype")


def value_of(tape: Tape, index: int, size: int | None = None, dtype: np.dtype | None = None) -> Traced:
    """That of a step that is on the tape. By default it has the widest size and dtype of the step's type."""
    _, kind, uses, _, _ = tape.steps[index]
    return Traced(
        tape, index, kind, uses, LARGEST[kind] if size is None else size, _DTYPES[kind] if dtype is None else dtype
    )


def new(tape: Tape, step: Step, size: int | None = None, dtype: np.dtype | None = None) -> Any:
    return value_of(tape, tape.add_step(step), size, dtype)


def integer_type(size: int) -> int:
    return INT32 if size <= LARGEST[INT32] else INT64 if size <= LARGEST[INT64] else WRAPPING


def float_type(dtype: np.dtype) -> int:
    return FLOAT64 if dtype.itemsize == 8 else FLOAT32


def lift(tape: Tape, value: Any, constant: bool = False, floats: int = FLOAT64) -> Any:
    """`value` on the tape. A number is an argument, so that a new one needs no new code, unless it is `constant`."""
    if type(value) not in (int, float, Traced):
        value = _operand(value)
    if type(value) is Traced:
        if value.tape is not tape:
            raise TypeError("a traced value was kept from an earlier call; compute it anew inside the function")
        return value
    dtype = None
    if type(value) is not int and type(value) is not float:  # a NumPy scalar
        dtype, value, floats = value.dtype, value.item(), float_type(value.dtype)
    if type(value) is float:
        kind, size = floats, None
    elif type(value) is bool:
        kind, size = BOOL, 1
    elif -(2**63) <= value < 2**63:
        kind, size = integer_type(abs(value)), abs(value)
    else:
        raise ValueError(f"integers in a traced function must fit in 64 bits, got {value}")
    if constant or tape.is_extension:
        return new(tape, Step("constant", kind, 0, (), value), size, dtype)
    number = new(tape, Step("number", kind, 0, (), tape.add_argument(value)), size, dtype)
    return record("extreme", number) if kind == FLOAT64 and is_extreme(value) else number


def record(op: str, *operands: Traced, kind: int | None = None) -> Any:
    """One step that the back ends know. Unless `kind` is given, its type follows from the operands."""
    uses, widest, size, tape, indices, sizes = 0, BOOL, None, operands[0].tape, [], []
    for x in operands:
        uses |= x.uses
        widest = x.type if x.type > widest else widest
        indices.append(x.index)
        sizes.append(x.size)
    if kind is None and (widest >= UINT32 or (widest == BOOL and op in ("where", "minimum", "maximum"))):
        kind = widest
    elif kind is None:
        size = min(_SIZES[op](*sizes), LARGEST[WRAPPING])
        kind = integer_type(size)
    detail = RELAXED if tape.is_relaxed and kind >= FLOAT32 else None
    return value_of(tape, tape.add_step(Step(op, kind, uses, tuple(indices), detail)), size)


def cast(x: Traced, kind: int) -> Any:
    if kind == x.type:
        return x if x.dtype is _DTYPES[kind] else value_of(x.tape, x.index, x.size)
    return new(x.tape, Step("cast", kind, x.uses, (x.index,)), min(x.size, LARGEST[kind]))


class _Rule(NamedTuple):
    """What `apply` does for one function and the types of its operands."""

    function: Callable[..., Any]
    dtypes: tuple[np.dtype, ...]  # to convert each operand to
    result: np.dtype
    narrows: bool  # whether the result must be rounded or wrapped to its dtype


def apply(name: str, *given: Any) -> Traced:
    """NumPy's function of that name. The operands go to the dtypes that NumPy would use, and so does the result."""
    operands: list[Any] = []
    types: list[OperandType] = []
    for x in given:
        if type(x) is Traced:
            tape = x.tape
            types.append(x.dtype)
        elif type(x) is int or type(x) is float:
            types.append(type(x))
        elif type(x) is rows.TracedRow:
            return rows.elementwise(functools.partial(apply, name), *given)
        else:
            types.append((x := _operand(x)).dtype)
        operands.append(x)
    function, dtypes, result, narrows = _rule(name, *types)
    first_new = len(tape.steps)
    value = function(*map(_converted, (tape, tape, tape), operands, dtypes))
    value = _convert(value, result) if narrows else value
    if value.index < first_new:  # it is an operand, and `+=` on the result must not change that
        return value_of(tape, value.index, value.size, result)
    value.dtype = result
    return value


class _Recording(NamedTuple):
    """What `apply` did to a tape, and the value that it gave."""

    steps: list[Step]
    value: tuple[Any, ...]  # its fields, less the tape


def _operator(name: str, is_reflected: bool = False) -> Callable[[Traced, Any], Traced]:
    """A binary operator. A function is traced at every call, so the steps of each kind of operation are kept."""
    recordings: dict[tuple[Any, ...], _Recording] = {}

    def operator(x: Traced, other: Any) -> Traced:
        tape, kind = x.tape, type(other)
        if kind is Traced and other.tape is tape:
            second: Any = astuple(other)[1:]
        elif kind is int or kind is float:
            second = other if kind is int else ("float", is_extreme(other))  # a float's value is only an argument
        else:
            second = None
        first_new = len(tape.steps)
        key = first_new, tape.words, astuple(x)[1:], second
        if recording := None if tape.is_extension else recordings.get(key):
            tape.steps += recording.steps
            if kind is not Traced:
                tape.add_argument(other)
            return Traced(tape, *recording.value)
        value = apply(name, other, x) if is_reflected else apply(name, x, other)
        if second is not None and not tape.is_extension and first_new < _MAX_RECORDED_STEPS:
            if len(recordings) >= _MAX_RECORDINGS:
                recordings.clear()
            recordings[key] = _Recording(tape.steps[first_new:], astuple(value)[1:])
        return value

    return operator


@functools.cache
def _rule(name: str, *types: OperandType) -> _Rule:
    if name not in FUNCTIONS:
        raise TypeError(f"{name} cannot be traced. Write it with NumPy's and SciPy's {', '.join(sorted(FUNCTIONS))}")
    *dtypes, result = promotion.resolve(name, *types)
    if name in _ALL_COMPARISONS and dtypes[0].kind in "iu":  # NumPy compares integers by value
        dtypes = [_DTYPES[INT64]] * 2
    if result == np.uint64 and name not in (*_CLOSED_ON_INTEGERS, "floor_divide", "absolute"):
        raise TypeError(_USE_INT64)
    is_closed = result == np.uint64 or name in (_CHOICES if is_float(result) else _CLOSED_ON_INTEGERS)
    return _Rule(FUNCTIONS[name], tuple(dtypes), result, not (is_closed or result in _DTYPES))


def _operand(value: Any) -> Any:
    """A traced value, a NumPy scalar, or a plain Python int or float."""
    if type(value) in (Traced, int, float):
        return value
    value = as_scalar(value)
    if isinstance(value, (bool, np.generic)):
        return promotion.check_dtype(np.asarray(value).dtype, "a number in a traced function").type(value)
    if isinstance(value, (int, float)):  # a subclass, such as an IntEnum, counts as an array of one
        return np.asarray(value)[()]
    raise TypeError(f"a traced function can use only numbers, got {type(value).__name__}; {_USE_A_TABLE}")


def _converted(tape: Tape, operand: Any, dtype: np.dtype) -> Traced:
    if type(operand) is Traced and operand.dtype is dtype is _DTYPES[operand.type] and operand.tape is tape:
        return operand
    if type(operand) is float and dtype == np.float32:
        return lift(tape, operand, floats=FLOAT32)
    if type(operand) is int and dtype.kind in "iu":
        if dtype is not _DTYPES[INT64] and not np.iinfo(dtype).min <= operand <= np.iinfo(dtype).max:
            raise OverflowError(f"{operand} does not fit the {dtype} that it meets; write x.astype(np.int64) first")
        return lift(tape, operand)
    return _convert(lift(tape, operand), dtype)


def _convert(x: Traced, dtype: np.dtype) -> Traced:
    """The value of `x.astype(dtype)`, held in the nearest type that steps have."""
    if x.dtype == dtype:
        return cast(x, x.type)
    if dtype.kind == "b":
        return ~(cast(x, x.type) == x.constant(0))
    if is_float(dtype):
        if dtype.itemsize > 2 or x.dtype.itemsize == 1:
            return cast(x, float_type(dtype))
        wide = cast(x, x.type if x.type >= FLOAT32 else FLOAT64)
        return new(x.tape, Step("round", FLOAT32, x.uses, (wide.index,), dtype.name))
    if dtype == np.uint64 and x.dtype.kind not in "bu":
        raise TypeError(_USE_INT64)
    whole = cast(x, INT32 if x.type == BOOL else WRAPPING if x.type >= FLOAT32 else x.type)
    if dtype.itemsize == 8 or np.can_cast(x.dtype, dtype) or (dtype == np.int32 and whole.type == INT32):
        return whole
    limits = np.iinfo(dtype).min, np.iinfo(dtype).max
    size = max(-limits[0], limits[1])
    return new(x.tape, Step("wrap", integer_type(size), x.uses, (whole.index,), limits), size)


def _clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if type(x) is not Traced:  # np.clip makes an array of it
        x = np.asarray(_operand(x))[()]
    if low is None:
        return apply("positive", x) if high is None else apply("minimum", x, high)
    return apply("maximum", x, low) if high is None else apply("clip", x, low, high)


def _in_place(x: Traced, result: Traced) -> Traced:
    """`x += ...`. An array keeps its dtype, and all its names see the change. A scalar like `table[0]` is replaced."""
    if not x.follows_inputs:
        return result
    if not np.can_cast(result.dtype, x.dtype, "same_kind"):
        raise TypeError(f"{result.dtype} cannot be stored into {x.dtype} in place; write x = x / y for x /= y")
    stored = result.astype(x.dtype)
    x.index, x.size, x.type, x.uses = stored.index, stored.size, stored.type, stored.uses
    return x


def _add_operators() -> None:
    def define(name: str, method: Callable[..., Any]) -> None:
        setattr(Traced, f"__{name}__", method)

    for name, function in numpy_names.BINARY.items():
        if name != "pow":
            define(name, _operator(function))
            define(f"r{name}", _operator(function, is_reflected=True))
        define(f"i{name}", lambda x, other, plain=f"__{name}__": _in_place(x, getattr(x, plain)(other)))
    for name, function in numpy_names.COMPARISONS.items():
        define(name, _operator(function))
    for name, function in numpy_names.UNARY.items():
        define(name, lambda x, function=function: apply(function, x))


_add_operators()
