"""Load compiled kernels through `cupy.RawModule` and launch them. Nothing here knows of attention."""

import contextlib
import ctypes
import functools
import re
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from operator import itemgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from attnkit.device import cuda_compiler, cuda_runtime, driver, structs
from attnkit.device.arrays import Array
from attnkit.device.cuda_compiler import Program
from attnkit.utils.context import setting
from attnkit.utils.errors import CompileError

_MAX_BLOCKS = 2**31 - 1
_PTX_TYPES = {"u32": ctypes.c_int32, "u64": ctypes.c_int64, "f32": ctypes.c_float, "f64": ctypes.c_double}
_held_by_users_graphs: list[Array] = []
_held_by_graph: ContextVar[list[Array]] = ContextVar("held_by_graph")
_watcher: ContextVar["Callable[[Launch], object] | None"] = ContextVar("watcher", default=None)
# It takes a size. It gives an address that is aligned to 256 bytes, and an object that is dropped when the memory's
# last use has been queued.
Allocate = Callable[[int], tuple[int, object]]


class Function:
    """A `__global__` function. It is compiled, and loaded on the current GPU, when it is first launched there.

    `pdl` asks for programmatic dependent launch: see cuda_src/ptx/pdl.cuh. The names of the parameters are read from
    the program's file, or for a user's program from ours that it is `declared_in`.
    """

    def __init__(
        self, program: Program, name: str, threads: int | tuple[int, int], pdl: bool = False, declared_in: str = ""
    ) -> None:
        self.program, self.name, self.macros = program, name, dict[str, Any](program.macros)
        self.threads = (threads, 1) if isinstance(threads, int) else threads
        self._pdl, self._declared_in = pdl, declared_in or program.file
        self._loaded: dict[int, tuple[driver.Launcher, Callable[[dict[str, Any]], Sequence[Any]]]] = {}  # by GPU

    def __call__(self, blocks: int, threads_x: int = 0, /, **arguments: Any) -> None:
        """Queues it on the current stream. A pointer is given as an address, and a struct as a ctypes object.

        Grids have one axis here, since the other two stop at 65535. `threads_x` replaces the function's own number.
        """
        if not 1 <= blocks <= _MAX_BLOCKS:
            raise ValueError(f"{self.name} would need {blocks} blocks; a grid holds 1 to {_MAX_BLOCKS}")
        cuda = cuda_runtime.cupy().cuda
        launcher, in_order = self._loaded.get(cuda.runtime.getDevice()) or self._load(arguments)
        values = blocks, threads_x or self.threads[0], cuda.get_current_stream().ptr, in_order(arguments)
        if watcher := _watcher.get():
            watcher(Launch(self, blocks, values[1] * self.threads[1], functools.partial(launcher.launch, *values)))
        else:
            launcher.launch(*values)

    def handle(self) -> int:
        """The CUfunction on the current GPU."""
        return _load(self.program, self.name, cuda_runtime.current_gpu_id()).kernel.ptr

    def _load(self, arguments: dict[str, Any]) -> tuple[driver.Launcher, Any]:
        binary, names = cuda_compiler.build(self.program), structs.parameter_names(self._declared_in, self.name)
        types = parameter_types(binary.ptx, self.name)
        # The driver neither counts nor measures what it is given. Later calls come from the same code as this one.
        if arguments.keys() != set(names) or len(types) != len(names):
            raise TypeError(
                f"{self.name} takes {len(types)} arguments ({', '.join(names)}), got {', '.join(arguments)}"
            )
        parameters = dict(zip(names, types, strict=True))
        for name, size in parameters.items():
            if isinstance(size, int) and ctypes.sizeof(arguments[name]) != size:
                raise TypeError(f"{name} of {self.name} has {size} bytes, got {ctypes.sizeof(arguments[name])}")

        def converted(given: dict[str, Any]) -> list[Any]:
            return [given[name] if type(kind) is int else kind(given[name]) for name, kind in parameters.items()]

        has_only_structs = len(names) > 1 and all(isinstance(kind, int) for kind in types)
        in_order = itemgetter(*names) if has_only_structs else converted
        launcher = self._launcher(len(names), binary.shared_bytes)
        return self._loaded.setdefault(cuda_runtime.current_gpu_id(), (launcher, in_order))

    def _launcher(self, parameters: int, shared_bytes: int) -> Any:
        if cuda_runtime.is_emulating():
            return _emulated_driver().Launcher(self.program, self.name, self.threads[1], shared_bytes)
        pdl = self._pdl and cuda_runtime.current_gpu().capability >= 90
        return driver.Launcher(self.handle(), parameters, self.threads[1], shared_bytes, pdl)


def new_tensor_map() -> driver.TensorMap:
    return (_emulated_driver() if cuda_runtime.is_emulating() else driver).TensorMap()


def _emulated_driver() -> Any:
    from attnkit.device import emulated_driver

    return emulated_driver


def parameter_types(ptx: str, name: str) -> list[Any]:
    """For each parameter of a compiled function, its ctypes type, or for a struct its size."""
    if not (entry := re.search(rf"\.entry {name}\(([^)]*)\)", ptx)):
        raise CompileError(f"the program defines no kernel {name}")
    declared = re.findall(r"\.param [^,]*?\.([ubf]\d+)[^,\[]*(?:\[(\d+)\])?", entry[1])
    return [int(size) if size else _PTX_TYPES.get(kind.replace("b", "u")) for kind, size in declared]


@functools.cache
def _load(program: Program, name: str, gpu_id: int) -> Any:
    binary = cuda_compiler.build(program)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{name}.cubin")
        path.write_bytes(binary.cubin)
        function = cuda_runtime.cupy().RawModule(path=str(path)).get_function(name)
        function.max_dynamic_shared_size_bytes = binary.shared_bytes
    return function


class Launch(NamedTuple):
    """One launch as a watcher sees it. It is queued only if the watcher calls `start`."""

    function: Function
    blocks: int
    threads: int
    start: Callable[[], None]


def watching(watcher: Callable[[Launch], object]) -> contextlib.AbstractContextManager[None]:
    """Hands each launch to `watcher`."""
    return setting(_watcher, watcher)


class _CallersAllocator(NamedTuple):
    allocate: Allocate

    def __call__(self, size: int) -> Any:
        cuda, (address, owner) = cuda_runtime.cupy().cuda, self.allocate(size)
        return cuda.MemoryPointer(cuda.UnownedMemory(address, size, owner, cuda.runtime.getDevice()), 0)


def using(stream: int | None, allocate: Allocate | None) -> contextlib.AbstractContextManager[object]:
    """Launches go to the stream with that handle, and scratch memory comes from `allocate`, where those are given."""
    cuda = cuda_runtime.cupy().cuda
    allocating = cuda.using_allocator(_CallersAllocator(allocate)) if allocate else contextlib.nullcontext()
    return allocating if stream is None or stream == cuda.get_current_stream().ptr else _on_stream(stream, allocating)


@contextlib.contextmanager
def _on_stream(handle: int, inner: contextlib.AbstractContextManager[object]) -> Iterator[None]:
    cuda = cuda_runtime.cupy().cuda
    before = cuda.get_current_stream()
    try:
        with cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle))), inner:
            yield
    finally:
        before.use()  # leaving a `with` forgets a stream that was chosen by `use`


def scratch(shape: int | Sequence[int], dtype: DTypeLike) -> Array:
    """Uninitialised device memory for the launches that follow on the current stream.

    CuPy's pool reuses memory only within a stream, so it may be dropped as soon as they are queued. A
    user's captured graph can replay at any later time, so what it uses is never given back.
    """
    return kept_for_graphs(cuda_runtime.cupy().ndarray(shape, dtype))


def zeroed_scratch(shape: int | Sequence[int], dtype: DTypeLike) -> Array:
    array = scratch(shape, dtype)
    array.data.memset_async(0, array.nbytes)
    return array


def kept_for_graphs(array: Array) -> Array:
    """Holds the array if a graph is being captured, unless its memory is a framework's, which does so itself."""
    cuda = cuda_runtime.cupy().cuda
    if cuda.get_current_stream().is_capturing() and type(cuda.get_allocator()) is not _CallersAllocator:
        _held_by_graph.get(_held_by_users_graphs).append(array)
    return array


class Graph:
    """All that `queue` launches, as a CUDA graph. Its memory is given back when it is dropped."""

    def __init__(self, queue: Callable[[], object]) -> None:
        cuda = cuda_runtime.cupy().cuda
        # In a pool of its own, even what CuPy's functions allocate and free is safe from other users.
        self._pool, self._held = cuda.MemoryPool(), list[Array]()
        with cuda.Stream(non_blocking=True) as stream, cuda.using_allocator(self._pool.malloc):
            stream.begin_capture()
            try:
                with setting(_held_by_graph, self._held):
                    queue()
            finally:
                self._graph = stream.end_capture()

    def replay(self) -> None:
        self._graph.launch()


class _PerThread(threading.local):
    """Each thread's counters, since one stream handle stands for every thread's own default stream."""

    def __init__(self) -> None:
        self.counters: dict[tuple[int, int], Array] = {}  # by GPU and stream


_per_thread = _PerThread()


def zeroed_counter() -> Array:
    """A uint32 that is 0 when the next kernel starts. That kernel must leave it at 0, to spare a memset."""
    cuda = cuda_runtime.cupy().cuda
    stream = cuda.get_current_stream()
    # An emulated kernel can stop halfway, at a fault or Ctrl-C, and leave any value.
    is_private = stream.is_capturing() or cuda_runtime.is_emulating()
    counters = {} if is_private else _per_thread.counters
    if (counter := counters.get(key := (cuda.runtime.getDevice(), stream.ptr))) is None:
        with contextlib.nullcontext() if is_private else cuda.using_allocator(_counter_pool().malloc):
            counter = scratch(1, np.uint32)
        counter.data.memset_async(0, 4, stream)
        counters[key] = counter
    return counter


@functools.cache
def _counter_pool() -> Any:
    """A counter that lasts cannot come from a caller's allocator, which may take all its memory back after the call."""
    return cuda_runtime.cupy().cuda.MemoryPool()
