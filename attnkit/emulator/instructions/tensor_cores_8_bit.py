"""wgmma on int8 and e4m3. The second has the card's narrow accumulator, so a kernel that trusts it fails here too."""

import ml_dtypes
import numpy as np

from attnkit.emulator import faults
from attnkit.emulator.instructions import shared
from attnkit.emulator.instructions.shared import PIECE
from attnkit.emulator.instructions.table import instruction
from attnkit.emulator.instructions.tensor_cores import WARP_ROWS, as_accumulator, left_matrix, rows_of
from attnkit.emulator.linker import Linked
from attnkit.emulator.native.state import READS
from attnkit.emulator.warp import Warp

_EVERY_BYTE = np.arange(256, dtype=np.uint8)
_VALUES = {
    "s8": _EVERY_BYTE.view(np.int8).astype(np.float32),  # float32 holds their sums of 32 products exactly
    "e4m3": _EVERY_BYTE.view(ml_dtypes.float8_e4m3fn).astype(np.float32),
}
_KEPT_BITS = 14


@instruction(r"wgmma\.mma_async\.sync\.aligned\.m64n\d+k32\.(s32\.s8\.s8|f32\.e4m3\.e4m3)")
def _multiply_async(warp: Warp, step: Linked) -> None:
    (d, a, b, *flags), values = step.operands, _VALUES[step.opcode.rpartition(".")[2]]
    accumulates, *signs = (warp.value(flag) for flag in flags)
    warp.tick()
    if len(a) == 1:
        left = values[_described(warp, warp.value(a), warp.in_block % 4 * WARP_ROWS, WARP_ROWS)]
    else:
        left = left_matrix(values[warp.registers[rows_of(a)].view(np.uint8)].reshape(len(a), 8, 4, -1))
    right, rows = values[_described(warp, warp.value(b), 0, 2 * len(d))], rows_of(d)
    if not signs:
        product = as_accumulator(left @ right.T).astype(np.int32).view(np.uint32)
        warp.registers[rows] = product + warp.registers[rows] if accumulates else product
        return
    left = left if signs[0] == signs[1] else -left
    terms = np.stack([*map(as_accumulator, left.T[:, :, None] * right.T[:, None, :]), warp.floats[rows]])
    warp.floats[rows] = narrow_sum(terms if accumulates else terms[:-1])


def narrow_sum(terms: np.ndarray) -> np.ndarray:
    """Each term is cut off at the last bit that the largest keeps. The sum is then cut off in its turn."""

    def truncated(x: np.ndarray, largest: np.ndarray) -> np.ndarray:
        step = np.ldexp(np.float32(1), np.frexp(largest)[1] - _KEPT_BITS)
        return np.trunc(x / step) * step

    total = truncated(terms, np.abs(terms).max(0)).sum(0)
    return truncated(total, total)


def _described(warp: Warp, descriptor: int, first: int, count: int) -> np.ndarray:
    """Some rows of the operand that a descriptor points to, as (rows, 32) bytes. Core matrices have 8 rows of 16."""
    if descriptor >> 62:
        raise faults.unsupported(warp, " with a swizzled layout")
    start, leading, stride = ((descriptor >> shift & 0x3FFF) * PIECE for shift in (0, 16, 32))
    row, column = np.ix_(range(first, first + count), range(2))
    offsets = start + row // 8 * stride + row % 8 * PIECE + column * leading
    shared.check(warp, warp.rank, offsets, READS, warp.stamp(warp.products))
    return shared.pieces(warp, warp.rank)[offsets // PIECE].view(np.uint8).reshape(count, -1)
