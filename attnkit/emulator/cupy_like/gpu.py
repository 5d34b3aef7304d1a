"""An emulated GPU, which stands for the module `cupy`."""

import contextlib
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from attnkit.emulator.cupy_like import streams
from attnkit.emulator.cupy_like.arrays import Array, MemoryPointer
from attnkit.emulator.memory import Allocation
from attnkit.utils.sizes import ceil_div, round_up


class Card(NamedTuple):
    name: str
    multiprocessors: int
    shared_kb: int  # the most that one block may ask for
    l2_mb: int
    memory_gb: int
    max_threads: int  # on a multiprocessor
    max_blocks: int
    reserved_kb: int = 1  # of shared memory, for each block

    def resident_blocks(self, threads: int, registers: int, shared_bytes: int) -> int:
        """The blocks that fit on a multiprocessor. Each quarter of it has 16,384 registers, given out in 256s."""
        warps, reserved = ceil_div(threads, 32), self.reserved_kb * 1024
        by_registers = 4 * (16384 // round_up(32 * registers, 256)) // warps
        by_memory = (self.shared_kb * 1024 + reserved) // max(round_up(shared_bytes + reserved, 128), 1)
        return min(self.max_blocks, self.max_threads // 32 // warps, by_registers, by_memory)


CARDS = {
    70: Card("V100", 80, 96, 6, 32, 2048, 32, 0),
    75: Card("T4", 40, 64, 4, 16, 1024, 16, 0),
    80: Card("A100", 108, 163, 40, 80, 2048, 32),
    86: Card("RTX 3090", 82, 99, 6, 24, 1536, 16),
    89: Card("RTX 4090", 128, 99, 72, 24, 1536, 24),
    90: Card("H100", 132, 227, 50, 80, 2048, 32),
    100: Card("B200", 148, 227, 126, 180, 2048, 32),
    120: Card("RTX 5090", 170, 99, 96, 32, 1536, 24),
}


@functools.cache
def emulated(capability: int) -> "Gpu":
    return Gpu(capability)


class Gpu:
    """Its id is minus its compute capability, so that plans and arrays are never taken for those of a real GPU."""

    queue = staticmethod(streams.queue)

    def __init__(self, capability: int) -> None:
        self.id, self.card = -capability, CARDS[capability]
        self.ndarray: type[Array] = type("ndarray", (Array,), {"gpu": self})
        self.random = SimpleNamespace(default_rng=lambda seed: _Forwarding(np.random.default_rng(seed), self.ndarray))
        self.cuda = SimpleNamespace(
            runtime=SimpleNamespace(getDevice=lambda: self.id),
            pinned_memory=SimpleNamespace(is_memory_pinned=lambda address: False),
            Device=streams.current,  # for its `synchronize`
            Stream=streams.Stream,
            Event=streams.Event,
            get_current_stream=streams.current,
            MemoryPool=lambda: SimpleNamespace(malloc=self.allocate),
            get_allocator=lambda: self.allocate,
            using_allocator=lambda allocate: contextlib.nullcontext(),  # a graph keeps its own memory
        )

    def allocate(self, size: int) -> MemoryPointer:
        memory = Allocation(size)
        if graph := streams.current().graph:
            graph.memory.append(memory)
        return MemoryPointer(self, memory, memory.ptr)

    def is_capturing(self) -> bool:
        return streams.current().is_capturing()

    def asarray(self, values: Any, dtype: Any = None, blocking: bool = False) -> Array:
        if isinstance(values, self.ndarray):
            return values if dtype is None else values.astype(dtype, copy=False)
        return self.ndarray.copy_of(np.asarray(values.get() if isinstance(values, Array) else values, dtype))

    def empty(self, shape: Any, dtype: Any = float) -> Array:
        return self.ndarray(shape, dtype)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return getattr(_Forwarding(np, self.ndarray), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return emulated, (-self.id,)


class _Forwarding:
    """The functions of a NumPy object, on and to the GPU's arrays."""

    def __init__(self, target: Any, array_type: type[Array]) -> None:
        self._target, self._array_type = target, array_type

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(self._array_type.apply, getattr(self._target, name))
