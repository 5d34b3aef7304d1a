"""What the benchmark runs on: a shape with its options, and random arrays or those of a file."""

import copy
import math
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from attnkit.arguments.call import Call, check_call
from attnkit.arguments.tracing import traced
from attnkit.cache.kv_cache import KVCache
from attnkit.core.kernel import Op
from attnkit.core.problem import Operands, Problem
from attnkit.device import arrays, cuda_runtime
from attnkit.device.arrays import Array
from attnkit.device.formats import BFLOAT16, acc_dtype
from attnkit.lab.results.records import Result
from attnkit.lab.workloads.cached import Cached
from attnkit.lab.workloads.extras import NO_EXTRAS, Extras
from attnkit.verify.cases import Shape

MAX_INPUT_BYTES = 2**34
_ROTATED_BYTES = 2**29


class Task(NamedTuple):
    """A call of `attention`: its arguments, and what it makes of them."""

    inputs: list[Array]
    options: dict[str, Any]
    call: Call
    problem: Problem
    operands: Operands
    d_out: Array | None  # given if the backward pass is timed
    cache: KVCache | None = None  # given if the timed call is its `attend`. It holds the same keys and values.
    wrt: tuple[Any, ...] = ()

    @property
    def op(self) -> Op:
        return "forward" if self.d_out is None else "backward"

    def corner(self, length: int) -> list[Array]:
        """The first rows of q, k and v in their first head."""
        return [array[:1, :1, :length] for array in (self.operands.q, self.operands.k, self.operands.v)]


def task(inputs: list[Array], backward: bool = False, **options: Any) -> Task:
    call = check_call(*inputs, **options)
    d_out = normal(call.problem.device, call.problem.dtype, 2, call.out_shape)[0] if backward else None
    whole = traced(call)
    return Task(inputs, options, call, whole.problem, whole.operands, d_out)


def normal(device: str, dtype: np.dtype, seed: int, *shapes: tuple[int, ...]) -> list[Array]:
    generator, drawn = arrays.library(device).random.default_rng(seed), acc_dtype(dtype).type
    return [generator.standard_normal(shape, dtype=drawn).astype(dtype, copy=False) for shape in shapes]


class Workload(NamedTuple):
    device: str
    dtype: np.dtype
    shape: Shape
    causal: bool
    extras: Extras = NO_EXTRAS
    saved: list[np.ndarray] | None = None  # q, k and v, where they are not random
    backward: bool = False
    rotates: bool = False  # calls go round copies of k and v, so that each reads them from main memory
    cached: Cached | None = None
    sustained: bool = False
    latent: bool = False  # v is a view of the first columns of k

    def blank_result(self, flops: int = 0, min_bytes: int = 0) -> Result:
        """A result that describes this workload, and has no name or measurements yet."""
        labels = [*self.extras.labels, *(["latent"] if self.latent else [])]
        labels += self.cached.labels() if self.cached else []
        labels += ["sustained"] if self.sustained else []
        what = self.device, self.dtype.name, self.shape, self.causal, labels
        return Result("", "", *what, flops, min_bytes, self.backward)

    def min_bytes(self, problem: Problem) -> int:
        """With each input read once and the result written once."""
        arrays = self.cached.min_bytes(self.shape, self.dtype) if self.cached else problem.least_bytes()
        if self.latent and not self.cached:
            arrays -= math.prod(self.shape.arrays()[2]) * self.dtype.itemsize
        # A backward pass reads the forward pass's arrays, and writes their gradients.
        return arrays * (2 if self.backward else 1) + self.extras.pair_bytes(self.shape, self.dtype)

    def __str__(self) -> str:
        return ", ".join(self.blank_result().facts)

    def problem(self) -> Problem:
        """The problem that a stage would be given, found without allocating: so it lacks any random bias or mask."""
        problem = self._task(self._stand_ins(), False, self.extras.options("cpu")).problem
        return replace(problem, gpu_id=cuda_runtime.current_gpu_id()) if self.device == "gpu" else problem

    def _stand_ins(self) -> list[np.ndarray]:
        shapes = [array.shape for array in self.saved] if self.saved else self.shape.arrays()
        return [np.broadcast_to(np.zeros((), self.dtype), shape) for shape in shapes]

    def check(self) -> None:
        """Raises what `attention` would, before anything is allocated."""
        self.problem()
        stand_ins = self._stand_ins()
        size = self.cached.min_bytes(self.shape, self.dtype) if self.cached else sum(x.nbytes for x in stand_ins)
        if (size := size + self.extras.pair_bytes(self.shape, self.dtype)) > MAX_INPUT_BYTES:
            raise ValueError(f"the inputs would take {size:,} bytes; the benchmark's limit is {MAX_INPUT_BYTES:,}")

    def task(self) -> Task:
        options = self.extras.options(self.device) | self.extras.pair_options(
            self.shape, self.dtype, self.causal, self.device
        )
        q, k, v = self._inputs()
        if options.get("layout") == "blhd":
            q, k, v = (x.swapaxes(1, 2).copy().swapaxes(1, 2) for x in (q, k, v))
        if not self.cached:
            return self._task([q, k, v], self.backward, options)._replace(wrt=self.extras.wrt if self.backward else ())
        for each in (k, v) if self.cached.shared_keys else ():
            each[1:, :, : self.cached.shared_keys] = each[:1, :, : self.cached.shared_keys].copy()
        cache = self.cached.fill(self.shape, k, v)
        if self.cached.lengths:
            options["kv_lengths"] = self.cached.lengths
        elif self.cached.quantized:  # the reference must see the rounded keys and values
            for b in range(self.shape.batch):
                k[b], v[b] = cache.read(b)
        return self._task([q, k, v], False, options)._replace(cache=cache)

    def rotation(self, first: Task) -> list[Task]:
        """The tasks that calls take in turn: `first` and, if the workload rotates, copies of its keys and values."""
        q, k, v = first.inputs
        copies = max(1, _ROTATED_BYTES // self.min_bytes(first.problem)) if self.rotates else 0
        if self.cached:
            return [first, *(first._replace(cache=copy.deepcopy(first.cache)) for _ in range(copies))]
        keys = [k.copy() for _ in range(copies)]
        inputs = [[q, each, each[..., : v.shape[-1]] if self.latent else v.copy()] for each in keys]
        return [first, *(task(each, self.backward, **first.options) for each in inputs)]

    def _task(self, inputs: list[Array], backward: bool, options: dict[str, Any]) -> Task:
        q, k, v = (x.swapaxes(1, 2) if options.get("layout") == "blhd" else x for x in inputs)
        if "cu_seqlens_q" in options:
            if self.shape.batch > 1:
                raise ValueError("packed sequences need a batch size of 1, with the length as their total")
            q, k, v = (q[0], k, v) if "page_table" in options else (q[0], k[0], v[0])
        return task([q, k, v], backward, causal=self.causal, **options)

    def _inputs(self) -> list[Array]:
        library = arrays.library(self.device)
        if self.saved:
            return [library.asarray(array.astype(self.dtype, order="C")) for array in self.saved]
        shapes = self.shape.arrays()
        if self.cached and self.cached.lengths:
            q, k, v = normal(self.device, self.dtype, 0, shapes[0], shapes[1][1:], shapes[2][1:])
            return [q, library.broadcast_to(k, shapes[1]), library.broadcast_to(v, shapes[2])]
        if self.latent:
            q, k = normal(self.device, self.dtype, 0, *shapes[:2])
            return [q, k, k[..., : self.shape.v_dim]]
        return normal(self.device, self.dtype, 0, *shapes)


def load(path: Path) -> tuple[Shape, list[np.ndarray]]:
    """The arrays `q`, `k` and `v` of an .npz file, with four axes each. Nothing is unpickled."""
    if not path.is_file():
        raise ValueError(f"{path} is not a file")
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not an .npz file; write one with numpy.savez(path, q=q, k=k, v=v)")
    try:
        with zipfile.ZipFile(path) as archive:
            sizes = {item.filename.removesuffix(".npy"): item.file_size for item in archive.infolist()}
        if not sizes.keys() >= set("qkv"):
            raise ValueError(f"it must hold arrays named q, k and v, but has: {', '.join(sizes) or 'none'}")
        if sum(sizes[name] for name in "qkv") > MAX_INPUT_BYTES:
            raise ValueError(f"its arrays are past the benchmark's limit of {MAX_INPUT_BYTES:,} bytes")
        with np.load(path, allow_pickle=False) as saved:
            q, k, v = (_restore_dtype(np.asarray(saved[name])) for name in "qkv")
        return from_arrays(q, k, v)
    except (ValueError, TypeError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"cannot use {path}: {error}") from error


def from_arrays(q: Array, k: Array, v: Array, **options: Any) -> tuple[Shape, list[np.ndarray]]:
    """A user's arrays on the host, with four axes each, and their shape."""
    call = check_call(q, k, v, **options)
    inputs = list(map(arrays.to_numpy, (call.operands.q, call.operands.k, call.operands.v)))
    for name, array in zip("qkv", inputs, strict=True):
        if array.size == 0 or not np.isfinite(array).all():
            raise ValueError(f"{name} is empty or holds NaN or infinity")
    return Shape(*(getattr(call.problem, name) for name in Shape._fields)), inputs


def _restore_dtype(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.dtype("V2"):  # how NumPy reloads bfloat16
        return array.view(BFLOAT16)
    return array.astype(array.dtype.newbyteorder("="), copy=False)
