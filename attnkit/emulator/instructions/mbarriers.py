"""mbarrier: a barrier in shared memory that counts arrivals and bytes, in phases."""

from collections.abc import Iterator

import numpy as np

from attnkit.emulator import faults
from attnkit.emulator.instructions import shared
from attnkit.emulator.instructions.table import instruction
from attnkit.emulator.launch import MAX_MBARRIERS
from attnkit.emulator.linker import Linked
from attnkit.emulator.native.state import MAY_BE_UNINITIALISED, RANK_SHIFT, READS
from attnkit.emulator.warp import Wait, Warp

_QUALIFIERS = r"(\.(release|acquire|relaxed|cta|cluster|shared(::cta|::cluster)?))*\.b64"


class Mbarrier:
    def __init__(self, count: int, agent: int, agents: int) -> None:
        self.count, self.arrivals_left, self.bytes_left, self.phase = count, count, 0, 0
        self.agent = agent  # of the TMA loads that signal it. Their clock is the number of their phase, from 1
        self.released = np.zeros(agents, np.int64)  # what all that have arrived had seen
        self.completed = self.released.copy()  # the same, up to the last complete phase
        self.waits: list[tuple[Warp, Wait]] = []

    def update(self, arrivals: int = 0, more_bytes: int = 0) -> None:
        self.arrivals_left -= arrivals
        self.bytes_left += more_bytes
        if self.arrivals_left == 0 and self.bytes_left == 0:
            self.phase, self.arrivals_left = self.phase + 1, self.count
            self.released[self.agent] = self.phase
            self.completed, waits, self.waits = self.released.copy(), self.waits, []
            for warp, wait in waits:
                warp.acquire(self.completed)
                warp.wake(wait)

    def __str__(self) -> str:
        return (
            f"phase {self.phase} of an mbarrier, which lacks {self.arrivals_left} arrivals and {self.bytes_left} bytes"
        )


def find(warp: Warp, rank: int, offset: int) -> Mbarrier:
    if not (found := warp.cluster.mbarriers.get((rank, offset))):
        who = f"used by {faults.threads((warp, warp.active))} {faults.place(warp, warp.pc)}"
        raise faults.error(warp, "an mbarrier that has not been initialised", who)
    return found


def _groups(warp: Warp, step: Linked, operand: int) -> Iterator[tuple[tuple[int, int], int, list[int]]]:
    """The active lanes, by the mbarrier that they name: its place, their mask, and the next operand of each."""
    addresses, masks = warp.read(step.operands[operand][0]).tolist(), dict[int, list[int]]()
    values = warp.read(step.operands[operand + 1][0]).tolist() if len(step.operands) > operand + 1 else None
    for lane in warp.lanes:
        masks.setdefault(addresses[lane], []).append(lane)
    for address, lanes in masks.items():
        mask = warp.active if len(masks) == 1 else sum(1 << lane for lane in lanes)
        yield warp.in_cluster(address + step.offsets[operand]), mask, [values[x] if values else 1 for x in lanes]


@instruction(rf"mbarrier\.init{_QUALIFIERS}")
def _initialise(warp: Warp, step: Linked) -> None:
    launch, mbarriers = warp.launch, warp.cluster.mbarriers
    for place, _, counts in _groups(warp, step, 0):
        shared.check(warp, place[0], np.array([place[1]]), READS | MAY_BE_UNINITIALISED, warp.stamp(), 8)
        if len(mbarriers) == MAX_MBARRIERS:
            raise faults.unsupported(warp, f" for more than {MAX_MBARRIERS} mbarriers")
        mbarriers[place] = Mbarrier(counts[0], 4 * launch.warps + len(mbarriers), warp.seen.size)


@instruction(rf"mbarrier\.arrive(\.expect_tx)?{_QUALIFIERS}")
def _arrive(warp: Warp, step: Linked) -> None:
    expects = ".expect_tx" in step.opcode
    for place, mask, values in _groups(warp, step, 1):
        mbarrier = find(warp, *place)
        warp.write(step.operands[0], mbarrier.phase, mask)
        for value in values:
            _count_arrival(warp, mbarrier, 1 if expects else value, value if expects else 0)


def _count_arrival(warp: Warp, mbarrier: Mbarrier, arrivals: int, more_bytes: int = 0) -> None:
    if arrivals > mbarrier.arrivals_left:
        who = f"by {faults.threads((warp, warp.active))} {faults.place(warp, warp.pc)}"
        raise faults.error(warp, f"an arrival too many at {mbarrier}", who)
    warp.release(mbarrier.released)
    mbarrier.update(arrivals, more_bytes)


@instruction(rf"mbarrier\.expect_tx{_QUALIFIERS}")
def _expect_bytes(warp: Warp, step: Linked) -> None:
    for place, _, sizes in _groups(warp, step, 0):
        find(warp, *place).update(0, sum(sizes))


@instruction(rf"cp\.async\.mbarrier\.arrive(\.noinc)?{_QUALIFIERS}")
def _arrive_after_copies(warp: Warp, step: Linked) -> None:
    clock = warp.copies.advance()
    warp.state.copy_clock = warp.copies.clock
    for place, _, ones in _groups(warp, step, 0):
        mbarrier = find(warp, *place)
        mbarrier.released[warp.copies.agent] = clock
        _count_arrival(warp, mbarrier, len(ones) if ".noinc" in step.opcode else 0)


@instruction(rf"mbarrier\.(try|test)_wait(\.parity)?{_QUALIFIERS}")
def _wait(warp: Warp, step: Linked) -> None:
    """`try_wait` may suspend a thread for some time. Here that is until the phase is complete."""
    for place, mask, phases in _groups(warp, step, 1):
        mbarrier = find(warp, *place)
        is_complete, suspends = (mbarrier.phase ^ phases[0]) & 1, ".try_wait" in step.opcode
        warp.write(step.operands[0], is_complete or suspends, mask)
        if is_complete:
            warp.acquire(mbarrier.completed)
        elif suspends:
            mbarrier.waits.append((warp, warp.sleep(mask, mbarrier)))


@instruction(rf"mbarrier\.inval{_QUALIFIERS}")
def _invalidate(warp: Warp, step: Linked) -> None:
    for place, _, _ in _groups(warp, step, 0):
        find(warp, *place)


@instruction(r"mapa(\.shared::cluster)?\.u(32|64)")
def _map_to_block(warp: Warp, step: Linked) -> None:
    address, rank = (warp.read(operand[0])[warp.lanes].astype(np.int64) for operand in step.operands[1:])
    warp.write(step.operands[0], address & ~(0xFF << RANK_SHIFT) | (rank + 1) << RANK_SHIFT)
