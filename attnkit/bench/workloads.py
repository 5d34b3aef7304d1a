"""What the benchmark runs on: shapes from the flags, the named grids, or arrays from a file."""

import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from attnkit import arrays
from attnkit.arguments import check_call
from attnkit.arrays import BFLOAT16, DTYPES, Array
from attnkit.verify.cases import Shape

MAX_INPUT_BYTES = 2**34


class Workload(NamedTuple):
    device: str
    dtype: np.dtype
    shape: Shape
    causal: bool
    saved: list[np.ndarray] | None = None  # q, k and v, where they are not random

    def check(self) -> None:
        """Raises what `attention` would, before anything is allocated."""
        stand_ins = [np.broadcast_to(np.zeros((), self.dtype), shape) for shape in self.shape.arrays()]
        check_call(*stand_ins)
        if (size := sum(array.nbytes for array in stand_ins)) > MAX_INPUT_BYTES:
            raise ValueError(f"the inputs would take {size:,} bytes; the benchmark's limit is {MAX_INPUT_BYTES:,}")

    def inputs(self) -> list[Array]:
        library = arrays.library(self.device)
        if self.saved:
            return [library.asarray(array.astype(self.dtype, order="C")) for array in self.saved]
        if self.device == "cpu":
            return self.shape.random_inputs(self.dtype)
        generator = library.random.default_rng(0)
        drawn = np.float64 if self.dtype == np.float64 else np.float32
        return [generator.standard_normal(shape, dtype=drawn).astype(self.dtype) for shape in self.shape.arrays()]


def _square(batch: int, heads: int, length: int, dim: int) -> Shape:
    return Shape(batch, heads, heads, length, length, dim, dim)


GRIDS = {
    "cpu": [
        Workload("cpu", DTYPES["float32"], _square(1, heads, length, dim), causal)
        for heads, length, dim in ((8, 512, 64), (8, 2048, 64), (8, 2048, 128), (4, 4096, 128))
        for causal in (False, True)
    ],
    "gpu": [
        Workload("gpu", BFLOAT16, _square(16384 // length, 2048 // dim, length, dim), causal)
        for dim in (64, 128, 256)
        for causal in (False, True)
        for length in (1024, 4096, 16384)
    ],
}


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
            call = check_call(*(_restore_dtype(np.asarray(saved[name])) for name in "qkv"))
    except (ValueError, TypeError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"cannot use {path}: {error}") from error
    inputs = list(call.operands[:3])
    for name, array in zip("qkv", inputs, strict=True):
        if array.size == 0 or not np.isfinite(array).all():
            raise ValueError(f"cannot use {path}: {name} is empty or holds NaN or infinity")
    return Shape(*(getattr(call.problem, name) for name in Shape._fields)), inputs


def _restore_dtype(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.dtype("V2"):  # how NumPy reloads bfloat16
        return array.view(BFLOAT16)
    return array.astype(array.dtype.newbyteorder("="), copy=False)
