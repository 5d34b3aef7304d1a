"""The instructions on floats, and conversions. An `.approx` instruction is as exact as the host's function."""

import operator
from collections.abc import Callable

from attnkit.emulator.native.integers import COMPARISONS, INTEGER, set_predicates
from attnkit.emulator.native.jit import Value, intrinsic, maximum, minimum, where
from attnkit.emulator.native.operation import Operation, from_bits, operation, to_16_bits
from attnkit.emulator.ptx import bits_of

_SCALAR = "(?:f32|f64|f16|bf16)"
_ANY = rf"(\.ftz)?(\.sat)?\.{_SCALAR}(x2)?"
_DIRECTIONS = "rz", "rm", "rp"  # towards zero, minus infinity and plus infinity
_TO_INTEGER = {"rni": "nearbyint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "fma": lambda a, b, c: intrinsic("fma", a, b, c),
    "mad": lambda a, b, c: intrinsic("fma", a, b, c),
    "abs": lambda x: intrinsic("fabs", x),
    "copysign": lambda sign, x: intrinsic("copysign", x, sign),
    "min": lambda a, b: where((a < b) | ~(b == b), a, b),  # NaN loses
    "max": lambda a, b: where((a > b) | ~(b == b), a, b),
    "rcp": lambda x: x.like(1) / x,
    "sqrt": lambda x: intrinsic("sqrt", x),
    "rsqrt": lambda x: x.like(1) / intrinsic("sqrt", x),
    "ex2": lambda x: intrinsic("exp2", x),
    "lg2": lambda x: intrinsic("log2", x),
    "sin": lambda x: intrinsic("sin", x),
    "cos": lambda x: intrinsic("cos", x),
    "tanh": lambda x: (-(x.like(2).to("f64") / (intrinsic("exp", x.to("f64") * 2) + 1)) + 1).to(x.type),
}


@operation(rf"({'|'.join(_FUNCTIONS)})(\.rn|\.approx|\.full)?{_ANY}")
def _arithmetic(op: Operation) -> Value:
    def compute() -> Value:
        return _stored(op, _FUNCTIONS[op.name](*(_flushed(op, x) for x in op.sources())), op.type)

    if not op.type.endswith("x2"):
        return compute()
    low, op.half = compute(), 1
    return low | (compute() << 16)


@operation(r"(add|sub|mul|div|fma|rcp|sqrt)\.r[zmp](\.ftz)?\.f32")
def _arithmetic_in_a_direction(op: Operation) -> Value:
    exact = _FUNCTIONS[op.name](*(_flushed(op, x).to("f64") for x in op.sources()))
    return _flushed(op, _narrowed(op, exact))


@operation(r"add\.r[zmp]\.f64")
def _add_in_a_direction(op: Operation) -> Value:
    a, b = op.sources()
    b_part = (total := a + b) - a
    return _nudged(op, total, (a - (total - b_part)) + (b - b_part))  # Knuth's two-sum gives the exact error


def _narrowed(op: Operation, exact: Value) -> Value:
    nearest = exact.to("f32")
    return _nudged(op, nearest, exact - nearest) if op.which(*_DIRECTIONS) else nearest


def _nudged(op: Operation, nearest: Value, error: Value) -> Value:
    """Moves the nearest float to its neighbour if it was rounded the wrong way. `error` is the exact value less it."""
    bits = nearest.view(f"s{nearest.bits}")
    rises = {"rz": bits < 0, "rm": bits != bits, "rp": bits == bits}[op.which(*_DIRECTIONS)]
    neighbour = where(rises ^ (bits < 0), bits + 1, bits - 1)
    return where(where(rises, error > 0, error < 0), neighbour, bits).view(nearest.type)


def _flushed(op: Operation, x: Value) -> Value:
    """With `.ftz`, a subnormal float32 becomes 0."""
    return where(intrinsic("fabs", x) < 2.0**-126, x * 0, x) if op.has("ftz") and x.type == "f32" else x


def _stored(op: Operation, x: Value, type_name: str) -> Value:
    if op.has("sat"):
        x = minimum(maximum(x, 0), 1)
    return to_16_bits(x, type_name) if "16" in type_name else _flushed(op, x.to(type_name))


@operation(rf"setp\.((eq|ne|lt|le|gt|ge)u?|num|nan)(\.and|\.or|\.xor)?(\.ftz)?\.{_SCALAR}")
def _compare(op: Operation) -> None:
    """A comparison that ends in "u", for unordered, also holds if either number is NaN."""
    a, b, name = _flushed(op, op.read(1)), _flushed(op, op.read(2)), op.opcode.split(".")[1]
    are_numbers = (a == a) & (b == b)
    if name in ("num", "nan"):
        return set_predicates(op, are_numbers ^ int(name == "nan"))
    holds = COMPARISONS[name[:2]](a, b)
    return set_predicates(op, holds | ~are_numbers if name.endswith("u") else holds)


@operation(rf"cvt\.{INTEGER}\.{INTEGER}")
def _convert_integer(op: Operation) -> Value:
    return op.read(1).to(op.types[0])


@operation(rf"cvt\.r[nzmp]i(\.ftz)?(\.sat)?\.({INTEGER}|{_SCALAR})\.{_SCALAR}")
def _round_to_integer(op: Operation) -> Value:
    whole = intrinsic(_TO_INTEGER[op.which(*_TO_INTEGER)], _flushed(op, op.read(1)))
    return _stored(op, whole, op.types[0]) if "f" in op.types[0] else whole.to(op.types[0])


@operation(rf"cvt(\.rn)?(\.ftz)?(\.sat)?\.{_SCALAR}\.({INTEGER}|{_SCALAR})")
def _convert_to_float(op: Operation) -> Value:
    return _stored(op, _flushed(op, op.read(1)), op.types[0])


@operation(r"cvt\.r[zmp](\.ftz)?\.f32\.(f64|[su]32)")
def _convert_in_a_direction(op: Operation) -> Value:
    return _flushed(op, _narrowed(op, op.read(1).to("f64")))


@operation(r"cvt\.rn\.b?f16x2\.f32")
def _convert_pair(op: Operation) -> Value:
    high, low = (to_16_bits(x, op.types[0]) for x in op.sources())
    return low | (high << (bits_of(op.types[0]) // 2))


@operation(r"max\.NaN\.f32")
def _max_unless_nan(op: Operation) -> Value:
    a, b = op.sources()
    return where((a > b) | ~(a == a), a, b)


@operation(r"cvt\.rn\.satfinite\.e4m3x2\.f32")
def _convert_to_e4m3(op: Operation) -> Value:
    def code(x: Value) -> Value:
        size = minimum(intrinsic("fabs", x), 448)
        bits = size.view("u32")
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)  # ties go to even
        magnitude = where(size < 2.0**-6, intrinsic("nearbyint", size * 2.0**9).to("u32"), normal)
        return where(x == x, magnitude | ((x.view("u32") >> 24) & 0x80), 0x7F)

    high, low = map(code, op.sources())
    return low | (high << 8)


@operation(r"cvt\.rn\.f16x2\.e4m3x2")
def _convert_from_e4m3(op: Operation) -> Value:
    def half(code: Value) -> Value:
        """Its bits make a float16 that is 2^8 times too small."""
        value = from_bits(((code & 0x7F) << 7) | ((code & 0x80) << 8), "f16") * 256
        return where((code & 0x7F) == 0x7F, 0x7FFF, to_16_bits(value, "f16"))

    codes = op.read(1, "u32")
    return half(codes) | (half(codes >> 8) << 16)


@operation(r"cvt\.pack\.sat\.[su]8\.s32\.b32")
def _pack_bytes(op: Operation) -> Value:
    least = -128 if op.has("s8") else 0
    high, low = (minimum(maximum(op.read(operand, "s32"), least), least + 255) & 0xFF for operand in (1, 2))
    return (op.read(3, "u32") << 16) | (high << 8) | low


@operation(r"cvt\.rna\.tf32\.f32")
def _convert_to_tf32(op: Operation) -> Value:
    x = op.read(1)
    return where(x == x, ((x.view("u32") + 0x1000) & -0x2000).view("f32"), x)
