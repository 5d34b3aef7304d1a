"""ldmatrix, stmatrix, mma.sync and wgmma. An instruction's products are summed in float64, and then rounded.

In every fragment, lane 4g + t holds parts of rows g and g + 8, and of the columns from 2t in each group of eight.
"""

import functools
import re
from collections.abc import Sequence

import numpy as np

from attnkit.emulator import faults
from attnkit.emulator.instructions import shared
from attnkit.emulator.instructions.shared import PIECE
from attnkit.emulator.instructions.table import instruction
from attnkit.emulator.linker import Linked, Slot
from attnkit.emulator.native import addresses
from attnkit.emulator.native.state import IS_MATRIX, READS, SHARED_WINDOW, WRITES
from attnkit.emulator.warp import Warp

_EVERY_PATTERN = np.arange(2**16, dtype=np.uint32)
_AS_FLOAT32 = {
    "f16": _EVERY_PATTERN.astype(np.uint16).view(np.float16).astype(np.float32),
    "bf16": (_EVERY_PATTERN << 16).view(np.float32),
}
_TF32_BITS = 0xFFFFE000
WARP_ROWS, _DEPTH = 16, 16


@functools.lru_cache(maxsize=2**16)
def rows_of(operand: tuple[Slot, ...]) -> np.ndarray:
    return np.array([slot.row for slot in operand])


@functools.cache
def _input_type(opcode: str) -> str:
    return re.findall(r"\.f32\.(\w+)", opcode)[0]


@instruction(r"(ld|st)matrix\.sync\.aligned(\.m8n8|\.x[124]|\.trans)*(\.shared(::cta)?)?\.b16")
def _move_matrices(warp: Warp, step: Linked) -> None:
    """Lane 8m + r gives the address of row r of matrix m."""
    loads, transposes = step.opcode[0] == "l", ".trans" in step.opcode
    rows, address = rows_of(step.operands[not loads]), step.operands[loads][0]
    mask, mode = 256 ** len(rows) - 1, IS_MATRIX | (READS if loads else WRITES)
    warp.addresses[:] = warp.read(address) % np.int64(2**32) + (SHARED_WINDOW + step.offsets[loads])
    warp.tick()  # its lanes run it together
    addresses.record.compiled(warp.address, mask, PIECE, mode)
    faults.check(warp, addresses.locate.compiled(warp.address, mask, PIECE, mode, warp.stamp()))
    warp.tick()
    pieces = warp.launch.shared.view(np.uint16).reshape(-1, 8)
    chosen = (warp.pointers[: 8 * len(rows)] - warp.launch.grid.shared) // PIECE
    matrices = (pieces[chosen] if loads else warp.registers[rows].view(np.uint16)).reshape(-1, 8, 8)
    matrices = matrices.swapaxes(1, 2) if transposes else matrices
    if loads:
        warp.registers[rows] = matrices.reshape(len(rows), -1).view(np.uint32)
    else:
        pieces[chosen] = matrices.reshape(-1, 8)


def elements(warp: Warp, operand: tuple[Slot, ...], type_name: str) -> np.ndarray:
    """The numbers in some registers, as float32s of shape (registers, g, t, numbers in a register)."""
    bits = warp.registers[rows_of(operand)]
    values = (
        (bits & _TF32_BITS).view(np.float32) if type_name == "tf32" else _AS_FLOAT32[type_name][bits.view(np.uint16)]
    )
    return values.reshape(len(operand), 8, 4, -1)


def left_matrix(values: np.ndarray) -> np.ndarray:
    """Its registers alternate between the upper and the lower eight rows."""
    return values.reshape(-1, 2, *values.shape[1:]).transpose(1, 2, 0, 3, 4).reshape(WARP_ROWS, -1)


def _product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """In float32, BLAS would round by an element's place, but a backward pass needs the forward pass's very scores."""
    return left.astype(np.float64).dot(right.astype(np.float64)).astype(np.float32)


def as_accumulator(product: np.ndarray) -> np.ndarray:
    return product.reshape(2, 8, -1, 4, 2).transpose(2, 0, 4, 1, 3).reshape(-1, 32)


@instruction(r"mma\.sync\.aligned\.m16n8k(4|8|16)\.row\.col\.f32\.(f16\.f16|bf16\.bf16|tf32\.tf32)\.f32")
def _multiply(warp: Warp, step: Linked) -> None:
    (d, a, b, c), type_name = step.operands, _input_type(step.opcode)
    right = elements(warp, b, type_name).transpose(0, 2, 3, 1).reshape(-1, 8)
    product = _product(left_matrix(elements(warp, a, type_name)), right)
    warp.floats[rows_of(d)] = as_accumulator(product) + warp.floats[rows_of(c)]


@instruction(r"wgmma\.mma_async\.sync\.aligned\.m64n\d+k16\.f32\.(f16\.f16|bf16\.bf16)")
def _multiply_async(warp: Warp, step: Linked) -> None:
    """Each warp of the warpgroup computes its own 16 rows, at once. Its reads count as unfinished until a wait."""
    (d, a, b, *flags), type_name = step.operands, _input_type(step.opcode)
    accumulates, a_sign, b_sign, *transposes = (warp.value(flag) for flag in flags)
    warp.tick()
    if len(a) == 1:
        left = _described(warp, warp.value(a), warp.in_block % 4 * WARP_ROWS, WARP_ROWS, transposes[0], type_name)
    else:
        left = left_matrix(elements(warp, a, type_name))
    right = _described(warp, warp.value(b), 0, 2 * len(d), transposes[-1], type_name).T
    product = as_accumulator(_product(left, right))
    product = product if a_sign == b_sign else -product
    warp.floats[rows_of(d)] = product + warp.floats[rows_of(d)] if accumulates else product


def _described(warp: Warp, descriptor: int, first: int, count: int, is_transposed: int, type_name: str) -> np.ndarray:
    """Some rows of the operand that a matrix descriptor points to, as (rows, 16)."""
    if descriptor >> 62 != 1:
        raise faults.unsupported(warp, " with another layout than the 128-byte swizzle")
    offsets = _pieces_of(descriptor, first, count, is_transposed)
    shared.check(warp, warp.rank, offsets, READS, warp.stamp(warp.products))
    values = _AS_FLOAT32[type_name].take(shared.pieces(warp, warp.rank)[offsets // PIECE])
    return values.reshape(_DEPTH, count).T if is_transposed else values.reshape(count, _DEPTH)


@functools.lru_cache(maxsize=2**12)
def _pieces_of(descriptor: int, first: int, count: int, is_transposed: int) -> np.ndarray:
    """Rows in shared memory have 128 bytes. `stride` parts groups of eight rows, and `leading` slabs of 64 columns."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) * PIECE for shift in (0, 16, 32))
    across: Sequence[int] = range(first, first + count, 8) if is_transposed else range(0, _DEPTH, 8)
    row, column = np.ix_(range(_DEPTH) if is_transposed else range(first, first + count), across)
    return shared.swizzled(start + row // 8 * stride + row % 8 * 128 + column // 64 * leading + column % 64 * 2)


@instruction(r"wgmma\.(commit|wait)_group\.sync\.aligned")
def _product_group(warp: Warp, step: Linked) -> None:
    warp.commit_or_wait(warp.products, step)
