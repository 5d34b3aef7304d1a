"""The groups of cp.async, and TMA's copies. A copy is made at once, but counts as unfinished until a wait."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from attnkit.emulator import faults
from attnkit.emulator.instructions import mbarriers, shared
from attnkit.emulator.instructions.shared import PIECE
from attnkit.emulator.instructions.table import instruction
from attnkit.emulator.linker import Linked
from attnkit.emulator.native.races import SEVERAL_LANES, Stamp
from attnkit.emulator.native.state import READS, WRITES
from attnkit.emulator.warp import Warp

_ROW_BYTES = 128
_MAP = struct.Struct("8s13q")
_MAP_MARK = b"emulated"


class TensorMap(NamedTuple):
    """The emulator's CUtensorMap, for four axes, innermost first, and the 128-byte swizzle."""

    address: int
    item_size: int
    sizes: Sequence[int]
    strides: Sequence[int]  # of the outer three, in bytes
    box: Sequence[int]

    def packed(self) -> bytes:
        if self.address % PIECE or any(stride % PIECE for stride in self.strides):
            raise ValueError(f"a tensor map's address and strides must be multiples of {PIECE}")
        return _MAP.pack(_MAP_MARK, self.address, self.item_size, *self.sizes, *self.strides, *self.box)


@instruction(r"cp\.async\.(commit_group|wait_group|wait_all)")
def _copy_group(warp: Warp, step: Linked) -> None:
    if "wait_group" not in step.opcode:
        warp.copies.commit(warp.active)
        warp.state.copy_clock = warp.copies.clock
    if "wait" in step.opcode:
        warp.copies.wait(warp.active, warp.value(step.operands[0]) if step.operands else 0, warp.seen)


@instruction(r"cp\.async\.bulk\.(commit_group|wait_group(\.read)?)")
def _store_group(warp: Warp, step: Linked) -> None:
    warp.commit_or_wait(warp.stores, step)


@instruction(
    r"cp\.async\.bulk\.tensor\.4d\.shared::(cluster|cta)\.global(\.tile)?\.mbarrier::complete_tx::bytes"
    r"(\.multicast::cluster)?(\.L2::cache_hint)?"
)
def _load_box(warp: Warp, step: Linked) -> None:
    for lane in warp.lanes:
        box, inside, source = _box(warp, step, 1, lane)
        box[inside] = source
        (rank, start), (_, signal) = (warp.in_cluster(_address(warp, step, operand, lane)) for operand in (0, 2))
        offsets = _offsets(warp, start, box.size)
        blocks = int(warp.read(step.operands[3][0])[lane]) & 0xFFFF if ".multicast" in step.opcode else 1 << rank
        for rank in (each for each in range(16) if blocks >> each & 1):
            _deliver(warp, rank, offsets, box, signal)


@instruction(r"cp\.async\.bulk\.shared::(cluster|cta)\.global\.mbarrier::complete_tx::bytes")
def _load_bytes(warp: Warp, step: Linked) -> None:
    for lane in warp.lanes:
        (rank, start), (_, signal) = (warp.in_cluster(_address(warp, step, operand, lane)) for operand in (0, 3))
        source, size = _address(warp, step, 1, lane), _address(warp, step, 2, lane)
        if (start | source | size) % PIECE:
            detail = f"a bulk copy needs multiples of {PIECE} bytes, {faults.place(warp, warp.pc)}"
            raise faults.error(warp, "a misaligned access", detail)
        if (data := warp.launch.global_bytes(source)[:size]).size < size:
            raise faults.error(warp, "an access out of bounds", f"by a bulk copy {faults.place(warp, warp.pc)}")
        if counters := warp.launch.counters:
            counters.count_rows(warp.pc, source, [size, 1, 1, 1], [1, 0, 0, 0])
        _deliver(warp, rank, np.arange(start, start + size, PIECE), data, signal)


@instruction(r"fence\.proxy\.async(\.shared::(cta|cluster))?")
def _fence_shared_memory(warp: Warp, _: Linked) -> None:
    """TMA takes another path than ordinary loads, and a barrier alone does not keep it from overtaking them."""
    warp.fenced[:] = warp.seen[: warp.fenced.size]
    warp.fenced[warp.number] += 1  # its own accesses since its last barrier


def _deliver(warp: Warp, rank: int, offsets: np.ndarray, data: np.ndarray, signal: int) -> None:
    """Writes bytes to the pieces at those offsets, and counts them towards the mbarrier at `signal`."""
    mbarrier = mbarriers.find(warp, rank, signal)
    stamp = Stamp(mbarrier.agent, SEVERAL_LANES, warp.pc, mbarrier.phase + 1).packed()
    shared.check(warp, rank, offsets, WRITES, stamp)
    reads = warp.launch.last_reads(rank, int(offsets.min()), int(offsets.max()) + PIECE)
    if (unfenced := reads[Stamp.unpack(reads).clock > warp.fenced]).size:
        raise faults.missing_proxy_fence(warp, Stamp.unpack(int(unfenced[0])))
    shared.pieces(warp, rank)[offsets // PIECE] = data.view(np.uint16).reshape(offsets.size, -1)
    mbarrier.update(0, -data.size)


@instruction(r"cp\.async\.bulk\.tensor\.4d\.global\.shared::cta(\.tile)?\.bulk_group(\.L2::cache_hint)?")
def _store_box(warp: Warp, step: Linked) -> None:
    for lane in warp.lanes:
        box, inside, target = _box(warp, step, 0, lane)
        rank, start = warp.in_cluster(_address(warp, step, 1, lane))
        shared.check(warp, rank, offsets := _offsets(warp, start, box.size), READS, warp.stamp(warp.stores))
        target[...] = shared.pieces(warp, rank)[offsets // PIECE].view(np.uint8).reshape(box.shape)[inside]


def _address(warp: Warp, step: Linked, operand: int, lane: int) -> int:
    return int(warp.read(step.operands[operand][0])[lane]) + step.offsets[operand]


def _offsets(warp: Warp, start: int, size: int) -> np.ndarray:
    if start % _ROW_BYTES:
        detail = f"TMA needs an address in shared memory that is a multiple of 128, {faults.place(warp, warp.pc)}"
        raise faults.error(warp, "a misaligned access", detail)
    return shared.swizzled(np.arange(start, start + size, PIECE))


def _box(warp: Warp, step: Linked, operand: int, lane: int) -> tuple[np.ndarray, tuple[slice, ...], np.ndarray]:
    """A box of zero bytes, the slices of it that lie inside the array, and the array's bytes there."""
    address, *corner = (int(warp.read(slot)[lane]) for slot in step.operands[operand])
    packed = warp.launch.global_bytes(address + step.offsets[operand])[: _MAP.size].tobytes()
    if not packed.startswith(_MAP_MARK):
        raise faults.error(warp, "a TMA copy with no valid tensor map", faults.place(warp, warp.pc))
    _, address, item_size, *fields = _MAP.unpack(packed)
    corner = [(x + 2**31) % 2**32 - 2**31 for x in corner]
    sizes, strides, extents = fields[:4], [1, *fields[4:7]], fields[7:]
    for values in (corner, sizes, extents):
        values[0] *= item_size
    starts = [min(max(-at, 0), extent) for at, extent in zip(corner, extents, strict=True)]
    stops = [max(min(size - at, extent), start) for at, size, extent, start in zip(corner, sizes, extents, starts)]  # noqa: B905
    lengths = [stop - start for start, stop in zip(starts, stops, strict=True)]
    first = address + sum((at + start) * stride for at, start, stride in zip(corner, starts, strides, strict=True))
    memory = warp.launch.global_bytes(first)
    if not all(lengths):
        array = np.empty(lengths[::-1], np.uint8)
    elif sum((length - 1) * stride for length, stride in zip(lengths, strides, strict=True)) < memory.size:
        array = np.ndarray(lengths[::-1], np.uint8, memory, 0, strides[::-1])
    else:
        raise faults.error(warp, "an access out of bounds", f"by a TMA copy {faults.place(warp, warp.pc)}")
    if counters := warp.launch.counters:
        counters.count_rows(warp.pc, first, lengths, strides)
    return np.zeros(extents[::-1], np.uint8), tuple(map(slice, starts[::-1], stops[::-1])), array
