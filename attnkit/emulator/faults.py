"""Put a fault into words: what happened, in which threads, and at which lines of source."""

import itertools
import re
from pathlib import PurePath

from attnkit.emulator import memory
from attnkit.emulator.native.jit import LANES
from attnkit.emulator.native.races import Stamp
from attnkit.emulator.native.state import LOCAL_WINDOW, RANK_SHIFT, SHARED_WINDOW, WRITES, Status
from attnkit.emulator.warp import Cluster, Warp, lanes_of
from attnkit.utils.errors import KernelError, UnsupportedError

_NEARBY_BYTES = 2**20


def error(warp: Warp, title: str, *details: str) -> KernelError:
    where = f"in block {warp.cluster.first_block + warp.rank} of {warp.launch.kernel.name}"
    return KernelError("\n  ".join([f"{title}, {where}:", *details]))


def unsupported(warp: Warp, detail: str = "") -> UnsupportedError:
    opcode = warp.launch.kernel.instructions[warp.pc].opcode
    return UnsupportedError(f"the emulator cannot run `{opcode}`{detail}, {place(warp, warp.pc)}")


def place(warp: Warp, pc: int) -> str:
    """An instruction's line in the kernel's own file, with its text. If it was inlined, also where it came from."""
    kernel = warp.launch.kernel
    own = kernel.own_line(lines := kernel.instructions[pc].lines)
    inner = [f"{PurePath(line.file).name}:{line.number}" for line in lines[: lines.index(own) if lines else 0]]
    text = "".join(kernel.source_of(own.file)[own.number - 1 : own.number]).strip()
    through = f" (by way of {', '.join(reversed(inner))})" if inner else ""
    return f"at {kernel.short_name(own.file)}:{own.number}{through}" + (f"\n      {text}" if text else "")


def threads(*masks: tuple[Warp, int]) -> str:
    """Such as "threads 0-31, 64". A thread's number is threadIdx.y * blockDim.x + threadIdx.x."""
    numbers = sorted(LANES * warp.in_block + lane for warp, mask in masks for lane in lanes_of(mask))
    runs = ([n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    if len(numbers) > 1:
        return f"threads {', '.join(spans[:8])}{', ...' if len(spans) > 8 else ''}"
    width, height = masks[0][0].launch.sizes.threads
    return f"thread {spans[0]}" + (f" (x {numbers[0] % width}, y {numbers[0] // width})" if height > 1 else "")


def check(warp: Warp, status: int) -> None:
    """Raises the fault that a native function has found in an access to memory, if it found one."""
    if not status:
        return
    state = warp.state
    who = threads((warp, 1 << state.fault_lane if state.fault_lane < LANES else state.active))
    verb, target = "write" if state.fault_mode & WRITES else "read", _describe(warp, state.fault_address)
    access = f"a {verb} of {state.fault_size} bytes at {target}, by {who} {place(warp, warp.pc)}"
    if status in (Status.MISALIGNED, Status.OUT_OF_BOUNDS):
        check_initialised(warp.cluster)  # a bad address may have come from there
    if status == Status.MISALIGNED:
        raise error(warp, "a misaligned access", access, f"Its address must be a multiple of {state.fault_size}.")
    if status == Status.OUT_OF_BOUNDS:
        raise error(warp, "an access out of bounds", access)
    raise _race(warp, access, Stamp.unpack(state.fault_stamp), "write" if status == Status.RACE_WITH_WRITE else "read")


def check_initialised(cluster: Cluster) -> None:
    """Raises if a read of uninitialised shared memory has been noted."""
    if (grid := cluster.warps[0].launch.grid).uninitialised_stamp:
        stamp = Stamp.unpack(grid.uninitialised_stamp)
        warp = cluster.warps[stamp.agent % len(cluster.warps)]
        access = f"a read of {grid.uninitialised_size} bytes at {_describe(warp, grid.uninitialised_address)}"
        details = f"{access}, by {_who(warp, stamp)} {place(warp, stamp.pc)}", "Nothing has written there."
        raise error(warp, "a read of uninitialised shared memory", *details)


def _who(warp: Warp, stamp: Stamp) -> str:
    return threads((warp, 1 << stamp.lane)) if stamp.lane < LANES else f"threads of warp {warp.in_block}"


def _race(warp: Warp, access: str, earlier: Stamp, verb: str) -> KernelError:
    queue, number = divmod(earlier.agent, warp.launch.warps)
    other = warp.cluster.warps[number]
    who = _who(other, earlier)
    who += "" if other.rank == warp.rank else f" of block {warp.cluster.first_block + other.rank}"
    title, barrier = "a race on shared memory", "__syncthreads()" + (" or __syncwarp()" if other is warp else "")
    advice = f"No barrier, such as {barrier}, lies between the two."
    if queue:
        kind = ("wgmma", "TMA store", "cp.async", "TMA load")[min(queue - 1, 3)]
        wait = ("wgmma.wait_group", "cp.async.bulk.wait_group", "cp.async.wait_group", "")[min(queue - 1, 3)]
        title = f"a race with an asynchronous {'product' if kind == 'wgmma' else 'copy'} that was not waited for"
        advice = f"That needs a {wait} in the thread that started it, and then a barrier for any other thread."
        who, advice = (f"the {kind} of {who}", advice) if wait else ("a TMA load", "That needs a wait on its mbarrier.")
    return error(warp, title, access, f"and an earlier {verb} there, by {who} {place(warp, earlier.pc)}", advice)


def missing_proxy_fence(warp: Warp, read: Stamp) -> KernelError:
    reader = warp.cluster.warps[read.agent]
    return error(
        warp,
        "a TMA load that may overtake an earlier read",
        f"a load by {threads((warp, warp.active))} {place(warp, warp.pc)}",
        f"overwrites what was read by {_who(reader, read)} {place(warp, read.pc)}",
        "A barrier is not enough. It needs a fence.proxy.async too, after the read and before the load.",
    )


def _describe(warp: Warp, address: int) -> str:
    launch = warp.launch
    if 0 <= address - LOCAL_WINDOW < 2**32 or -(2**32) < address - LOCAL_WINDOW < 0:
        return f"byte {address - LOCAL_WINDOW} of the thread's {launch.kernel.local_size} bytes of local memory"
    if abs(address - SHARED_WINDOW) <= 2**32:
        offset = (address + 2 ** (RANK_SHIFT - 1)) % 2**RANK_SHIFT - 2 ** (RANK_SHIFT - 1)
        spans = [
            (
                start,
                x.size or launch.sizes.shared_bytes,
                f"`{_demangled(x.name)}`" if x.size else "dynamic shared memory",
            )
            for x, start in launch.kernel.shared.items()
        ]
        return _within_nearest(offset, spans) or f"byte {offset} of shared memory"
    spans = [(each.ptr, each.size, "an array in global memory") for each in memory.allocations()]
    return _within_nearest(address, spans) or f"address {address % 2**64:#x}, which is near no array"


def _within_nearest(address: int, spans: list[tuple[int, int, str]]) -> str | None:
    def distance(span: tuple[int, int, str]) -> int:
        return max(span[0] - address, address - span[0] - span[1], 0)

    if not spans or distance(nearest := min(spans, key=distance)) > _NEARBY_BYTES:
        return None
    start, size, name = nearest
    return f"byte {address - start} of {name}, which has {size}"


def _demangled(name: str) -> str:
    """The variable's own name from one such as _ZZ12tiled_scoresE6q_tile."""
    name = name.partition("@")[0]
    starts = ((found.end(), int(found[1])) for found in re.finditer(r"(?<!\d)(\d+)(?=\D)", name))
    endings = (name[start:][:length] for start, length in starts if re.fullmatch(r"(_\d+)?", name[start + length :]))
    return next(endings, name) if name.startswith("_Z") else name
