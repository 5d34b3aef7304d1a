"""One launch of a kernel: its sizes, and the memory that its warps share. `cluster.run` runs it."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from attnkit.emulator import memory
from attnkit.emulator.counters import Counters
from attnkit.emulator.linker import SHARED_GAP, Kernel
from attnkit.emulator.native import races, state
from attnkit.emulator.native.jit import LANES
from attnkit.utils.errors import KernelError, UnsupportedError
from attnkit.utils.sizes import ceil_div, round_up

MAX_THREADS, MAX_MBARRIERS = 1024, 256


class Sizes(NamedTuple):
    blocks: int
    threads: tuple[int, int]
    shared_bytes: int  # dynamic


class Launch:
    def __init__(self, kernel: Kernel, sizes: Sizes, arguments: Sequence[bytes], counters: Counters | None) -> None:
        self.kernel, self.sizes, self.counters = kernel, sizes, counters
        self.threads, self.cluster_size = math.prod(sizes.threads), math.prod(kernel.directive("reqnctapercluster"))
        if self.threads > min(math.prod(kernel.directive("maxntid") or [MAX_THREADS]), MAX_THREADS):
            raise KernelError(f"{kernel.name} cannot be launched with {self.threads} threads in a block")
        if sizes.blocks % self.cluster_size:
            raise KernelError(f"the {sizes.blocks} blocks of {kernel.name} are not whole clusters")
        for parameter, argument in zip(kernel.parameters.values(), arguments, strict=True):
            parameter.bytes[:] = np.frombuffer(argument, np.uint8)
        self.block_warps = ceil_div(self.threads, LANES)
        self.warps = self.block_warps * self.cluster_size
        self.agents = 4 * self.warps + (MAX_MBARRIERS if kernel.uses("mbarrier") else 0)
        assert self.agents <= races.MAX_AGENTS
        self.allocations = memory.allocations()  # which keeps them alive
        self._ranges = np.array([(0, 0), *((x.ptr, x.ptr + x.size) for x in self.allocations)], np.int64)
        self.code = kernel.code.copy()
        self._make_shared_memory()
        self.grid = state.Grid(
            code=self.code.ctypes.data,
            allocations=self._ranges.ctypes.data,
            allocation_count=len(self._ranges),
            shared=self.shared.ctypes.data,
            shared_size=self.shared.shape[1],
            cluster_size=self.cluster_size,
            local_size=kernel.local_size,
            granule_shift=self._granule.bit_length() - 1,
            granules=self._writes.size,
            readers=len(self._reads),
            writes=self._writes.ctypes.data,
            reads=self._reads.ctypes.data,
            trace=counters.trace.ctypes.data if counters else 0,
        )
        self.address = ctypes.addressof(self.grid)

    def _make_shared_memory(self) -> None:
        kernel, self._granule = self.kernel, self.kernel.granule()
        size = round_up(kernel.dynamic_shared_start + self.sizes.shared_bytes, SHARED_GAP)
        self.shared = np.empty((self.cluster_size, size), np.uint8)
        self._blank = np.full(size // self._granule, races.NO_VARIABLE, np.int64)
        for variable, start in kernel.shared.items():
            end = start + (variable.size or self.sizes.shared_bytes)
            self._blank[start // self._granule : ceil_div(end, self._granule)] = races.NEVER_WRITTEN
        self._writes = np.empty((self.cluster_size, self._blank.size), np.int64)
        queues = 3 if kernel.uses("cp.async.bulk.commit") else 2 if kernel.uses("wgmma") else 1
        self._reads = np.zeros((queues * self.warps, self._writes.size), np.int64)
        self._is_clear = True

    def clear_shared_memory(self) -> None:
        self.shared[...], self._writes[...] = 0xFF, self._blank
        if not self._is_clear:
            self._reads[...] = 0
        self._is_clear = False

    def last_reads(self, rank: int, start: int, end: int) -> np.ndarray:
        """For each warp, the stamp of its threads' latest read of those bytes of a block's shared memory."""
        first = rank * self._blank.size
        return self._reads[: self.warps, first + start // self._granule : first + ceil_div(end, self._granule)].max(1)

    def global_bytes(self, address: int) -> np.ndarray:
        """The bytes from an address to the end of its allocation. There are none if it is in none."""
        index = int(np.searchsorted(self._ranges[:, 0], address, "right")) - 2
        return (
            self.allocations[index].bytes[address - self.allocations[index].ptr :] if index >= 0 else self.shared[0, :0]
        )

    def special_register(self, name: str, block: int) -> int | np.ndarray:
        """Its value in a block: one number, or one for each thread."""
        (width, height), size = self.sizes.threads, self.cluster_size
        thread = np.arange(self.block_warps * LANES).reshape(-1, LANES)
        lane, base, axis = thread % LANES, *name.partition(".")[::2]
        indices: dict[str, tuple[Any, ...]] = {
            "%tid": (thread % width, thread // width, 0),
            "%ntid": (width, height, 1),
            "%ctaid": (block, 0, 0),
            "%nctaid": (self.sizes.blocks, 1, 1),
            "%clusterid": (block // size, 0, 0),
            "%nclusterid": (self.sizes.blocks // size, 1, 1),
            "%cluster_ctaid": (block % size, 0, 0),
            "%cluster_nctaid": (size, 1, 1),
        }
        if base in indices:
            return indices[base]["xyz".index(axis)]
        others: dict[str, Any] = {
            "%laneid": lane,
            "%warpid": thread // LANES,
            "%smid": 0,
            "%cluster_ctarank": block % size,
            "%cluster_nctarank": size,
            "%dynamic_smem_size": self.sizes.shared_bytes,
            "%lanemask_eq": 1 << lane,
            "%lanemask_lt": (1 << lane) - 1,
            "%lanemask_le": (2 << lane) - 1,
            "%lanemask_ge": -(1 << lane),
            "%lanemask_gt": -(2 << lane),
        }
        if name not in others:
            raise UnsupportedError(f"the emulator cannot run {self.kernel.name}, which reads {name}")
        return others[name]
