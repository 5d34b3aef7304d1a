"""A warp, as the instructions that run in Python see it."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from attnkit.emulator.launch import Launch
from attnkit.emulator.linker import Linked, Slot
from attnkit.emulator.native import state
from attnkit.emulator.native.jit import LANES
from attnkit.emulator.native.races import SEVERAL_LANES, Stamp
from attnkit.emulator.native.state import RANK_SHIFT

FUEL = 2**14  # the backward branches in a warp's turn


class Wait(NamedTuple):
    """Lanes that cannot go on until another warp does something."""

    mask: int
    pc: int
    what: object  # as text, it goes into the message of a deadlock


class Queue:
    """A warp's asynchronous operations of one kind. They finish in the order of their groups."""

    def __init__(self, agent: int) -> None:
        self.agent, self.clock = agent, 1  # of the operations that are started now
        self._groups: list[tuple[int, int]] = []  # the lanes that committed each, and its clock

    def advance(self) -> int:
        """Gives the clock of the operations so far. Later ones get a higher one."""
        self.clock += 1
        return self.clock - 1

    def commit(self, mask: int) -> None:
        self._groups.append((mask, self.advance()))

    def wait(self, mask: int, pending: int, seen: np.ndarray) -> None:
        """Sees all but the newest `pending` groups finish."""
        own = [group for group in self._groups if group[0] & mask]
        for group in own[: max(len(own) - pending, 0)]:
            seen[self.agent] = max(seen[self.agent], group[1])
            self._groups.remove(group)


@dataclass
class Cluster:
    """The blocks that are running. Without `__cluster_dims__` that is one."""

    first_block: int
    warps: list["Warp"]
    barriers: dict[tuple[int, int], Any] = field(default_factory=dict)  # by the block's rank and their number
    mbarriers: dict[tuple[int, int], Any] = field(default_factory=dict)  # by the block's rank and their offset


class Warp:
    cluster: Cluster

    def __init__(self, launch: Launch, number: int, registers: np.ndarray) -> None:
        """It has that number in its cluster, and is used again for each cluster."""
        self.launch, self.number, self.registers, self.floats = launch, number, registers, registers.view(np.float32)
        self.rank, self.in_block = divmod(number, launch.block_warps)
        self.all_lanes = 2 ** min(LANES, launch.threads - LANES * self.in_block) - 1
        self.local = np.full(LANES * launch.kernel.local_size, 0xFF, np.uint8)
        self.seen = np.zeros(launch.agents + launch.warps, np.int64)
        # For each warp, the clock up to which a proxy fence has followed its accesses. Barriers pass this on too.
        self.fenced = self.seen[launch.agents :]
        arrays = {"registers": registers, "local": self.local, "seen": self.seen}
        self.state = state.Warp(
            grid=launch.address, rank=self.rank, agent=number, **{name: x.ctypes.data for name, x in arrays.items()}
        )
        self.address = ctypes.addressof(self.state)
        self.pcs, self.last_stores, self.addresses, self.pointers = (
            np.ctypeslib.as_array(getattr(self.state, name)) for name in ("pcs", "last_stores", "addresses", "pointers")
        )

    def start(self, cluster: Cluster) -> None:
        own, self.cluster = self.state, cluster
        own.alive = own.runnable = self.all_lanes
        own.parked, own.fuel, self.pcs[:], self.last_stores[:], self.seen[:] = 0, FUEL, 0, -1, 0
        # The agents that read shared memory come first, since each of those needs a table of its reads.
        self.products, self.stores, self.copies = (Queue(self.number + n * self.launch.warps) for n in (1, 2, 3))
        own.copy_agent, own.copy_clock = self.copies.agent, self.copies.clock
        self.waits: list[Wait] = []
        self.cluster_barrier: Any = None  # the one at which it last arrived
        self.at_last_pause: dict[int, tuple[int, bytes]] = {}  # the pc and registers, by the lanes that paused

    @property
    def block(self) -> list["Warp"]:
        count = self.launch.block_warps
        return self.cluster.warps[self.rank * count :][:count]

    @property
    def pc(self) -> int:
        return self.state.pc

    @property
    def active(self) -> int:
        return self.state.active

    @property
    def lanes(self) -> list[int]:
        return lanes_of(self.state.active)

    def read(self, slot: Slot) -> np.ndarray:
        """A register of every lane, as a view."""
        return (
            self.registers[slot.row : slot.row + 2].reshape(-1).view(np.int64)
            if slot.is_wide
            else self.registers[slot.row]
        )

    def value(self, operand: Sequence[Slot]) -> int:
        """An operand in which all the active lanes agree."""
        active = self.state.active
        (row, is_wide), lane = operand[0], (active & -active).bit_length() - 1
        return self.read(operand[0]).item(lane) if is_wide else self.registers.item(row, lane)

    def write(self, operand: Sequence[Slot], values: Any, mask: int | None = None) -> None:
        self.read(operand[0])[lanes_of(self.active if mask is None else mask)] = values

    def tick(self) -> None:
        """Orders its lanes' accesses so far before their later ones."""
        self.seen[self.number] += 1

    def acquire(self, seen: np.ndarray) -> None:
        np.maximum(self.seen, seen, out=self.seen)

    def release(self, into: np.ndarray) -> None:
        self.tick()
        np.maximum(into, self.seen, out=into)

    def commit_or_wait(self, queue: Queue, step: Linked) -> None:
        """Runs a commit_group, or a wait_group, whose operand says how many groups may stay unfinished."""
        if step.operands:
            queue.wait(self.active, self.value(step.operands[0]), self.seen)
        else:
            queue.commit(self.active)

    def stamp(self, queue: Queue | None = None) -> int:
        """For an access by the whole warp, or by one of its queues."""
        agent, clock = (queue.agent, queue.clock) if queue else (self.number, int(self.seen[self.number]) + 1)
        return Stamp(agent, SEVERAL_LANES, self.pc, clock).packed()

    def in_cluster(self, address: int) -> tuple[int, int]:
        """The rank of the block that a shared or generic address lies in, and the offset there."""
        named, offset = divmod(address % 2**32, 2**RANK_SHIFT)
        return named - 1 if named else self.rank, offset

    def sleep(self, mask: int, what: object) -> Wait:
        self.state.runnable &= ~mask
        self.waits.append(wait := Wait(mask, self.state.pc, what))
        return wait

    def wake(self, wait: Wait) -> None:
        self.waits.remove(wait)
        self.state.runnable |= wait.mask


_ALL = list(range(LANES))


def lanes_of(mask: int) -> list[int]:
    return _ALL if mask == state.ALL_LANES else [lane for lane in _ALL if mask >> lane & 1]
