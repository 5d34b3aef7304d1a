"""Run a launch. Clusters run one after another, and within one the warps take turns until each must wait."""

import math
from collections.abc import Iterator

import numpy as np

# Importing these fills the table of instructions.
import attnkit.emulator.instructions.copies
import attnkit.emulator.instructions.system
import attnkit.emulator.instructions.tensor_cores
import attnkit.emulator.instructions.tensor_cores_8_bit
import attnkit.emulator.instructions.wmma  # noqa: F401
from attnkit.emulator import faults, memory
from attnkit.emulator.instructions import barriers
from attnkit.emulator.instructions.table import handler_of
from attnkit.emulator.launch import Launch
from attnkit.emulator.native import control
from attnkit.emulator.native.jit import LANES
from attnkit.emulator.native.state import TRACE_CAPACITY, Status
from attnkit.emulator.warp import FUEL, Cluster, Wait, Warp, lanes_of
from attnkit.utils.errors import KernelError

_WAITING, _NEEDS_PYTHON = int(Status.WAITING), int(Status.NEEDS_PYTHON)
_MAX_WAITS_SHOWN = 6


def run(launch: Launch) -> None:
    kernel = launch.kernel
    shape = launch.cluster_size, launch.block_warps, kernel.register_rows, LANES
    registers = memory.aligned_bytes(4 * math.prod(shape)).view(np.uint32).reshape(shape)
    registers[...] = kernel.new_registers()
    warps = [Warp(launch, number, own) for number, own in enumerate(registers.reshape(-1, *registers.shape[2:]))]
    with np.errstate(all="ignore"):
        for first_block in range(0, launch.sizes.blocks, launch.cluster_size):
            for rank in range(launch.cluster_size):
                for name, slot in kernel.special_registers.items():
                    registers[rank, :, slot.row] = launch.special_register(name, first_block + rank)
            launch.clear_shared_memory()
            cluster = Cluster(first_block, warps)
            for warp in warps:
                warp.start(cluster)
            _finish(cluster)
            faults.check_initialised(cluster)
    if launch.counters:
        launch.counters.finish(launch.grid, launch.code)


def _finish(cluster: Cluster) -> None:
    spinning: list[tuple[Warp, Wait]] = []
    may_have_changed = False  # whether anything has run since the spinning lanes were last tried
    while any(warp.state.alive for warp in cluster.warps):
        ready = [warp for warp in cluster.warps if warp.state.runnable & ~warp.state.parked]
        for warp in ready:
            if spin := _take_turn(warp):
                spinning.append((warp, spin))
            may_have_changed |= not spin
            if not warp.state.alive:
                barriers.after_exit(warp)
        if ready or any(map(_meet_at_different_syncwarps, cluster.warps)):
            continue
        if not (spinning and may_have_changed):
            raise _stuck(cluster)
        for warp, wait in spinning:
            warp.wake(wait)
        spinning, may_have_changed = [], False


def _take_turn(warp: Warp) -> Wait | None:
    """Runs a warp until it waits or pauses. Lanes that loop without changing a register are put to sleep."""
    launch, state, native_run = warp.launch, warp.state, control.run.compiled
    instructions, counters = launch.kernel.instructions, launch.counters
    while (status := native_run(warp.address)) != _WAITING:
        if counters and launch.grid.trace_length >= TRACE_CAPACITY:
            counters.count_trace(launch.grid)
        if status == _NEEDS_PYTHON:
            step = instructions[state.pc]
            handler_of(step.opcode)(warp, step)
        elif status == Status.PAUSED:
            state.fuel, before = FUEL, warp.at_last_pause.get(warp.active)
            warp.at_last_pause[warp.active] = now = (state.pc, warp.registers.tobytes())
            return warp.sleep(warp.active, "memory to change, in a loop") if now == before else None
        elif status != Status.TRACE_IS_FULL:
            faults.check(warp, status)
    return None


def _meet_at_different_syncwarps(warp: Warp) -> bool:
    """The branches of an `if` may each have a __syncwarp() of their own."""
    lanes, instructions = lanes_of(warp.state.parked), warp.launch.kernel.instructions
    if not lanes or warp.waits or any(instructions[warp.pcs[x] + 1].opcode != "bar.warp.sync" for x in lanes):
        return False
    warp.pcs[lanes] += 2
    warp.state.parked = 0
    warp.tick()
    return True


def _stuck(cluster: Cluster) -> KernelError:
    """No lane can run. If the lanes of one warp only wait for each other, they have diverged."""
    diverged = [warp for warp in cluster.warps if warp.state.parked and not warp.waits][:1]
    groups: dict[tuple[int, int, str], list[tuple[Warp, int]]] = {}
    for warp in diverged or cluster.warps:
        for mask, pc, what in _waits(warp):
            groups.setdefault((warp.rank, pc, what), []).append((warp, mask))
    details = [
        f"{faults.threads(*masks)}{f' of block {cluster.first_block + rank}' if rank else ''}, "
        f"waiting for {what}, {faults.place(masks[0][0], pc)}"
        for (rank, pc, what), masks in groups.items()
    ]
    title = "a divergent barrier or warp-wide instruction" if diverged else "a deadlock"
    return faults.error((diverged or cluster.warps)[0], title, *details[:_MAX_WAITS_SHOWN])


def _waits(warp: Warp) -> Iterator[tuple[int, int, str]]:
    for wait in warp.waits:
        yield wait.mask, wait.pc, str(wait.what)
    for lane in lanes_of(warp.state.parked):
        yield 1 << lane, int(warp.pcs[lane]), "the rest of the warp"
