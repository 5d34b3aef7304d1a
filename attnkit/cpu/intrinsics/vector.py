"""Explicit SIMD for Numba: a vector type as wide as suits the host, and the few operations on it.

A vector spans several registers. LLVM splits it, so the same code serves AVX-512, AVX2 and NEON.
"""

import math
import operator
import platform
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import llvmlite.binding
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numpy.polynomial import Chebyshev, Polynomial

from attnkit.cpu.intrinsics.pointers import emit_call, from_integer, reinterpret


class InstructionSet(NamedTuple):
    name: str
    vector_bytes: int  # six accumulators and one operand must fit the register file
    registers: int  # to a vector

    @property
    def register_bytes(self) -> int:
        return self.vector_bytes // self.registers


def instruction_set(machine: str, features: str) -> InstructionSet:
    if machine.lower() in ("arm64", "aarch64"):
        return InstructionSet("NEON", 4 * 16, 4)  # 32 registers of 16 bytes
    if "+avx512f" in features.split(","):
        return InstructionSet("AVX-512", 4 * 64, 4)  # 32 of 64
    if "+avx2" in features.split(","):
        return InstructionSet("AVX2", 2 * 32, 2)  # 16 of 32
    return InstructionSet("generic", 2 * 16, 2)  # 16 of 16


_chosen = numba.config.CPU_FEATURES  # set where the user has chosen Numba's target
FEATURES = llvmlite.binding.get_host_cpu_features().flatten() if _chosen is None else _chosen
HOST = instruction_set(platform.machine(), FEATURES)


class Vector(types.Type):
    def __init__(self, scalar: Any) -> None:
        self.scalar, self.lanes = scalar, 8 * HOST.vector_bytes // scalar.bitwidth
        super().__init__(f"Vector({self.lanes} x {scalar})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        scalar = manager.lookup(vector.scalar).get_value_type()
        super().__init__(manager, vector, ir.VectorType(scalar, vector.lanes))


def _define_operator(symbol: Callable[..., Any], instruction: Callable[..., Any]) -> None:
    def result_type(left: Any, right: Any) -> Any:
        return left if isinstance(left, Vector) and left == right else None

    type_callable(symbol)(lambda context: result_type)
    lower_builtin(symbol, Vector, Vector)(lambda context, builder, _, pair: instruction(builder, *pair))


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)


def shuffle(builder: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    """A vector of those lanes, counted through `first` and then `second`."""
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(lanes))(list(lanes)))


def broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, ir.IntType(32)(0))
    return shuffle(builder, first, first, [0] * lanes)


def emit_multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    # Unlike llvm.fma, this never becomes a library call on a CPU that lacks the instruction.
    return emit_call(builder, f"llvm.fmuladd.v{a.type.count}{a.type.element.intrinsic_name}", a.type, a, b, c)


def _maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@intrinsic
def as_vectors(typing: Any, scalars: Any) -> Any:
    """A pointer to scalars as one to vectors. It must be aligned to `HOST.vector_bytes`."""
    return types.CPointer(Vector(scalars.dtype))(scalars), reinterpret


@intrinsic
def vectors_at(typing: Any, address: Any, scalar_type: Any) -> Any:
    """An aligned `address` as a pointer to vectors of `scalar_type`."""
    return types.CPointer(Vector(scalar_type.instance_type))(types.int64, scalar_type), from_integer


@intrinsic
def as_scalars(typing: Any, vectors: Any) -> Any:
    return types.CPointer(vectors.dtype.scalar)(vectors), reinterpret


@intrinsic
def lane_count(typing: Any, vectors: Any) -> Any:
    return types.intp(vectors), lambda context, *_: context.get_constant(types.intp, vectors.dtype.lanes)


@intrinsic
def filled(typing: Any, vectors: Any, value: Any) -> Any:
    """A vector of the type that `vectors` points to, with `value` in every lane."""
    vector = vectors.dtype
    return vector(vectors, vector.scalar), lambda _, builder, __, x: broadcast(builder, x[1], vector.lanes)


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    return a(a, a, a), lambda _, builder, __, arguments: emit_multiply_add(builder, *arguments)


@intrinsic
def maximum(typing: Any, a: Any, b: Any) -> Any:
    """The larger of two vectors, lane by lane. Where either is NaN, it gives `b`."""
    return a(a, a), lambda _, builder, __, arguments: _maximum(builder, *arguments)


@intrinsic
def times_unless_zero(typing: Any, a: Any, b: Any) -> Any:
    """`a * b`, but 0 where `a` is, whatever `b` may be."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        x, y = arguments
        return builder.select(builder.fcmp_ordered("==", x, x.type(None)), x, builder.fmul(x, y))

    return a(a, a), emit


@intrinsic
def paired(typing: Any, low: Any, high: Any) -> Any:
    """Two vectors of float32 rounded to bfloat16, in the two halves of each lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        integers = ir.VectorType(ir.IntType(32), low.lanes)
        half, sixteen, upper = (integers([value] * low.lanes) for value in (0x8000, 16, -0x10000))
        first, second = (builder.add(builder.bitcast(x, integers), half) for x in arguments)
        pairs = builder.or_(builder.lshr(first, sixteen), builder.and_(second, upper))
        return builder.bitcast(pairs, arguments[0].type)

    return low(low, low), emit


@intrinsic
def add_outer_product(typing: Any, acc: Any, scalars: Any, stride: Any, vector: Any) -> Any:
    """The tuple of `acc[i] + scalars[i * stride] * vector`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result, pointer, step, factor = arguments
        for i in range(len(acc)):
            scalar = builder.load(builder.gep(pointer, [builder.mul(step, step.type(i))]))
            old = builder.extract_value(result, i)
            new = emit_multiply_add(builder, broadcast(builder, scalar, vector.lanes), factor, old)
            result = builder.insert_value(result, new, i)
        return result

    return acc(acc, scalars, types.intp, vector), emit


@intrinsic
def add_unaligned(typing: Any, scalars: Any, vector: Any) -> Any:
    """Adds a vector to the scalars that start anywhere in memory."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target = builder.bitcast(arguments[0], arguments[1].type.as_pointer())
        builder.store(builder.fadd(builder.load(target, align=1), arguments[1]), target, align=1)

    return types.void(scalars, vector), emit


@intrinsic
def load_vector(typing: Any, vectors: Any, address: Any) -> Any:
    """A vector of the type that `vectors` points to, from any address."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[1], arguments[0].type), align=1)

    return vectors.dtype(vectors, types.int64), emit


# Numba has no 16-bit floats, so a pointer to one of these integers stands for a pointer to those.
BFLOAT16_BITS, FLOAT16_BITS = np.int16, np.uint16
WIDENS_FLOAT16 = HOST.name == "NEON" or "+f16c" in FEATURES.split(",")


@intrinsic
def load_widened(typing: Any, vectors: Any, stored: Any, index: Any) -> Any:
    """Vector `index` of aligned numbers that may have 16 bits, as one of the type that `vectors` points to."""
    lanes = vectors.dtype.lanes

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        wide, narrow = arguments[0].type.pointee, ir.VectorType(context.get_value_type(stored.dtype), lanes)
        address = builder.gep(builder.bitcast(arguments[1], narrow.as_pointer()), [arguments[2]])
        values, words = builder.load(address, align=HOST.register_bytes // 2), ir.VectorType(ir.IntType(32), lanes)
        if stored.dtype == numba.from_dtype(np.dtype(BFLOAT16_BITS)):
            return builder.bitcast(builder.shl(builder.zext(values, words), words([16] * lanes)), wide)
        if stored.dtype == numba.from_dtype(np.dtype(FLOAT16_BITS)):
            return builder.fpext(builder.bitcast(values, ir.VectorType(ir.HalfType(), lanes)), wide)
        return values

    return vectors.dtype(vectors, stored, types.intp), emit


def _fold_lanes(combine: Callable[..., Any]) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (x,) = arguments
        while (half := x.type.count // 2) > 0:
            x = combine(builder, shuffle(builder, x, x, range(half)), shuffle(builder, x, x, range(half, 2 * half)))
        return builder.extract_element(x, ir.IntType(32)(0))

    return emit


@intrinsic
def max_lane(typing: Any, vector: Any) -> Any:
    return vector.scalar(vector), _fold_lanes(_maximum)


@intrinsic
def sum_of_lanes(typing: Any, vector: Any) -> Any:
    return vector.scalar(vector), _fold_lanes(ir.IRBuilder.fadd)


@intrinsic
def transpose(typing: Any, source: Any, target: Any) -> Any:
    """Transposes a square of as many vectors as one has lanes, in tiles of 4 x 4."""
    lanes = source.dtype.lanes

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        four, intp = ir.VectorType(context.get_value_type(source.dtype.scalar), 4), context.get_value_type(types.intp)
        fours_in, fours_out = (builder.bitcast(x, four.as_pointer()) for x in arguments)
        across = intp(lanes // 4)

        def tile_address(fours: Any, tile_row: Any, row: int, tile_column: Any) -> Any:
            above = builder.add(builder.mul(tile_row, intp(4)), intp(row))
            return builder.gep(fours, [builder.add(builder.mul(above, across), tile_column)])

        with cgutils.loop_nest(builder, (across, across), intp) as (i, j):
            rows = [builder.load(tile_address(fours_in, i, row, j)) for row in range(4)]
            for _ in range(2):  # interleaving the two halves twice transposes
                orders = [0, 4, 1, 5], [2, 6, 3, 7]
                rows = [shuffle(builder, rows[n], rows[n + 2], order) for n in range(2) for order in orders]
            for row in range(4):
                builder.store(rows[row], tile_address(fours_out, j, row, i))

    return types.void(source, target), emit


@intrinsic
def hide_first_lanes(typing: Any, vector: Any, count: Any) -> Any:
    """-inf in the lanes before `count`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values, bound = arguments
        lane_ids = values.type([float(lane) for lane in range(vector.lanes)])
        hidden = builder.fcmp_ordered("<", lane_ids, broadcast(builder, bound, vector.lanes))
        return builder.select(hidden, values.type([-math.inf] * vector.lanes), values)

    return vector(vector, vector.scalar), emit


def _exp2_polynomial(degree: int) -> list[float]:
    """The coefficients of 2**f for |f| <= 1/2. Truncating in Chebyshev's basis spreads the error evenly."""
    after_the_one = Polynomial([math.log(2) ** n / math.factorial(n) for n in range(1, 20)])
    shortened = after_the_one.convert([-0.5, 0.5], Chebyshev).truncate(degree)
    return [1.0, *shortened.convert(kind=Polynomial).coef]


@intrinsic
def exp(typing: Any, vector: Any) -> Any:
    """e**x for x <= 0. It is exactly 1 at 0, exactly 0 from underflow down to -inf, and NaN for NaN."""
    return vector(vector), lambda _, builder, __, arguments: emit_exp(builder, arguments[0])


def emit_exp(builder: Any, argument: Any) -> Any:
    """With x * log2(e) = n + f for a whole n and |f| <= 1/2, e**x is 2**n times 2**f.

    The first is written straight into a float's exponent bits, and a short series gives the second.
    """
    floats, lanes = argument.type, argument.type.count
    bits = 32 if floats.element == ir.FloatType() else 64
    info, integers = np.finfo(f"float{bits}"), ir.VectorType(ir.IntType(bits), lanes)
    bias, coefficients = info.maxexp - 1, _exp2_polynomial(5 if bits == 32 else 12)

    def constant(value: float) -> Any:
        return floats([float(info.dtype.type(value))] * lanes)

    x = _maximum(builder, constant(-bias * math.log(2)), argument)
    # A number this large has no fraction bits left, so adding it rounds, and leaves n + bias in the low bits.
    rounder, log2_e = constant(1.5 * 2**info.nmant + bias), constant(math.log2(math.e))
    rounded = emit_multiply_add(builder, x, log2_e, rounder)
    fraction = emit_multiply_add(builder, x, log2_e, builder.fsub(rounder, rounded))
    series = constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        series = emit_multiply_add(builder, series, fraction, constant(coefficient))
    two_to_n = builder.shl(builder.bitcast(rounded, integers), integers([info.nmant] * lanes))
    return builder.fmul(series, builder.bitcast(two_to_n, floats))
