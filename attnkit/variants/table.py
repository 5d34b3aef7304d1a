"""`attnkit.table`: an array that a score_mod or mask_mod may index."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

from attnkit.device import arrays, cuda_runtime
from attnkit.device.arrays import Array
from attnkit.utils import locks
from attnkit.variants import extents, promotion, rows, tracer
from attnkit.variants.tape import BOOL, FLOAT32, FLOAT64, INT32, INT64, Lookup, Step, Tape, is_extreme

MAX_ELEMENTS = 2**28
_STORED_DTYPES = map(np.dtype, ("bool", "int32", "int64", "float32", "float64"))
_TYPES = dict(zip(_STORED_DTYPES, (BOOL, INT32, INT64, FLOAT32, FLOAT64), strict=True))
_NEEDS_INTEGERS = "a table's indices must be integers; use // or astype(int)"

Watcher = Callable[["Table", tuple[Any, ...]], Any]
# While it is set, a table that is indexed by plain integers gives `watcher(table, indices)`.
watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


def table(values: Any) -> "Table":
    """Copies an array into a lookup table that a `score_mod` or `mask_mod` may index, on the CPU or the GPU.

    With fewer indices than axes, a read gives a row. Indices from `-len` to -1 wrap. Past either end, a bare `b`, `h`
    or position raises ValueError, and an index that was computed is clamped.

    Args:
        values: A list, or an array on either device, of up to `2**28` booleans, integers or floats.

    Returns:
        The `Table`. If it holds floats and a `score_mod` reads it, `attention_vjp` can give its gradient.

    Examples:
        With equal scores, each query gets the mean of the values in its own document:

        >>> import numpy as np, attnkit
        >>> document = attnkit.table([0, 0, 1, 1])
        >>> def same_document(b, h, q_pos, kv_pos):
        ...     return document[q_pos] == document[kv_pos]
        >>> q = k = np.zeros((4, 1), np.float32)
        >>> v = np.float32([[0], [2], [4], [6]])
        >>> attnkit.attention(q, k, v, mask_mod=same_document).ravel()
        array([1., 1., 5., 5.], dtype=float32)
    """
    return Table(values)


class Table:
    """A lookup table that a `score_mod` or `mask_mod` may index, as in `table[h, q_pos]`. `attnkit.table` makes one.

    Args:
        values: The array to copy, as for `attnkit.table`.

    Attributes:
        shape: The shape of its contents.
        dtype: Their dtype, which a read has too.
        copies: Its contents on each device, which kernels read.

    Examples:
        >>> import attnkit
        >>> gains = attnkit.table([1.0, 2.0])
        >>> gains.update([0.5, 1.5, 2.5])
        >>> print(gains.shape, gains[-1])
        (3,) 2.5
    """

    shape: tuple[int, ...] = ()
    dtype: Any = None  # as given, which is what a read has
    _stored: Any = None  # the dtype that kernels read, which holds the same numbers

    def __init__(self, values: Any) -> None:
        self.copies, self._ranges = DeviceCopies(np.ravel), DeviceCopies(ranges_of)
        self.update(values)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"attnkit.table({self._array.astype(self.dtype)!r})"

    def update(self, values: Any) -> None:
        """Replaces the contents, for all later calls.

        Args:
            values: The new contents, of any shape. With the same shape and dtype they are written in place on the GPU,
                so that a captured CUDA graph reads them.
        """
        given = arrays.to_numpy(check_values(values))
        dtype = promotion.check_dtype(given.dtype, "a table")
        limits = (int(given.min()), int(given.max())) if dtype.kind in "iu" else None
        stored = stored_dtype(dtype, limits)
        if (given.shape, dtype) == (self.shape, self.dtype):  # then the copies on the GPU must be written in place
            stored = max(stored, self._stored)
            if stored != self._stored and self.copies.is_captured:
                raise ValueError(
                    "a captured graph reads this table as 32-bit integers, and these values need 64. Make a new table, "
                    "and capture again"
                )
        array = given.astype(stored, order="C")
        self._array, self.shape, self.dtype, self._stored = array, given.shape, dtype, stored
        self._is_extreme = stored == np.float64 and bool(is_extreme(array).any())
        self.copies.follow(array, limits)
        self._ranges.follow(array)

    def __iter__(self) -> Any:
        raise TypeError("a table can only be indexed, as in table[q_pos]")

    def __getitem__(self, index: Any) -> Any:
        indices = index if isinstance(index, tuple) else (index,)
        while indices and (indices[-1] is ... or (type(indices[-1]) is slice and indices[-1] == slice(None))):
            indices = indices[:-1]
        if not 1 <= len(indices) <= len(self.shape) or any(x is None or x is ... or type(x) is slice for x in indices):
            raise TypeError(f"a table of shape {self.shape} takes an integer for each of its first axes, and no slice")
        if recorded := [x for x in indices if hasattr(x, "read_table")]:  # an adapter's stand-in
            return recorded[0].read_table(self, indices)
        if any(type(x) is rows.TracedRow for x in indices):
            if len(indices) < len(self.shape):
                raise TypeError("a table that is indexed by a row needs an index for each of its axes")
            return rows.elementwise(lambda *each: self[each], *indices)
        self._check_extents(indices)
        if traced := [x for x in indices if type(x) is tracer.Traced]:
            return self.traced_load([tracer.lift(traced[0].tape, x) for x in indices])
        if any(np.asarray(x).dtype.kind not in "iu" for x in indices):
            raise TypeError(_NEEDS_INTEGERS)
        places = tuple(_clamped(np.asarray(x), size) for x, size in zip(indices, self.shape, strict=False))
        return watch(self, places) if (watch := watcher.get()) else self.values_at(places)

    def values_at(self, places: tuple[Any, ...]) -> np.ndarray:
        """The elements that a function reads when it runs on NumPy arrays. Indexing calls this.

        Args:
            places: Integers that are in range, or arrays of them, one for each leading axis.
        """
        return self._array[places].astype(self.dtype)

    def _check_extents(self, indices: tuple[Any, ...]) -> None:
        """An axis of length 1 holds one value for all."""
        for axis, (index, length) in enumerate(zip(indices, self.shape, strict=False)):
            if length > 1 and (extent := extents.of(index)) and not -length <= extent.low <= extent.high < length:
                raise ValueError(
                    f"{extent.name} runs from {extent.low} to {extent.high} in this call, which is past the end of "
                    f"axis {axis} of a table of shape {self.shape}. Give the table more entries; or to repeat its "
                    f"outermost, index it by np.clip({extent.name}, 0, {length - 1})"
                )

    def traced_load(self, indices: list[Any]) -> Any:
        """Records a read while a function is traced: of an element, or of a row if axes remain. Indexing calls this.

        Args:
            indices: Traced integers, one for each leading axis.
        """
        tape, flat, further = indices[0].tape, None, self.shape[len(indices) :]
        lookup, sizes = self._arguments(tape, tape.in_mask and any(index.uses for index in indices))
        for index, size in zip(indices, sizes, strict=False):
            if index.dtype.kind not in "iu":
                raise TypeError(_NEEDS_INTEGERS)
            place = tracer.record("place", index, size)
            flat = place if flat is None else tracer.record("add", tracer.record("multiply", flat, size), place)
        assert flat is not None
        if not further:
            return self._load(lookup, flat)
        rows.check_size(further)
        first = tracer.record("multiply", flat, flat.constant(length := math.prod(further)))
        places = (tracer.record("add", first, flat.constant(offset)) for offset in range(length))
        return rows.TracedRow.of([self._load(lookup, place) for place in places], further)

    def _arguments(self, tape: Tape, needs_bounds: bool) -> tuple[Lookup, list[Any]]:
        """What its loads read, and its traced shape. They join the tape at the first read."""
        if (key := (self.copies, needs_bounds)) not in tape.tables:
            sizes = [tracer.lift(tape, length) for length in self.shape]
            lookup = Lookup(self._stored, tape.add_argument(self.copies))
            if needs_bounds:
                leaves = tracer.lift(tape, leaf_count(math.prod(self.shape)))
                lookup = Lookup(self._stored, lookup.word, tape.add_argument(self._ranges), leaves.index)
            tape.tables[key] = lookup, sizes
        return tape.tables[key]

    def _load(self, lookup: Lookup, flat: Any) -> Any:
        step = Step("load", _TYPES[self._stored], flat.uses, (flat.index,), lookup)
        size = 2 ** (8 * self.dtype.itemsize) if self.dtype.kind in "iu" and self.dtype.itemsize < 4 else None
        value = tracer.new(flat.tape, step, size, self.dtype)
        return tracer.record("extreme", value) if self._is_extreme else value


def check_values(values: Any) -> Array:
    """A table's values as an array, on the device where they lie."""
    array = np.array(values) if isinstance(values, (list, tuple, range)) else arrays.as_array("a table", values)
    if not 1 <= array.size <= MAX_ELEMENTS or array.ndim == 0:
        raise ValueError(f"a table must have an axis, and 1 to {MAX_ELEMENTS} elements; got shape {array.shape}")
    return array


def stored_dtype(dtype: np.dtype, limits: tuple[int, int] | None = None) -> np.dtype:
    """The narrowest of the types that kernels read. `limits` are the smallest and largest integer, if known."""
    if dtype.kind not in "iu":
        return dtype if dtype.kind == "b" or dtype.itemsize == 8 else np.dtype(np.float32)
    if limits is None:
        return np.dtype(np.int32 if np.can_cast(dtype, np.int32) else np.int64)
    if (size := max(-limits[0], limits[1])) >= 2**63:
        raise ValueError(f"a table's integers must be under 2**63 in size, got {size}")
    return np.dtype(np.int32 if size < 2**31 else np.int64)


def _clamped(index: np.ndarray, length: int) -> Any:
    return np.clip(index.astype(np.int64), -length, length - 1)


def leaf_count(size: int) -> int:
    return 1 << (size - 1).bit_length()


def ranges_of(array: np.ndarray) -> np.ndarray:
    """A binary tree of (min, max). Node n covers nodes 2n and 2n + 1, and the elements are its leaves."""
    level = leaf_count(array.size)
    tree = np.zeros((2 * level, 2), array.dtype)
    tree[level:] = np.pad(array.ravel(), (0, level - array.size), "edge")[:, None]
    while level > 1:
        left, right = tree[level : 2 * level : 2], tree[level + 1 : 2 * level : 2]
        level //= 2
        tree[level : 2 * level, 0] = np.minimum(left[:, 0], right[:, 0])
        tree[level : 2 * level, 1] = np.maximum(left[:, 1], right[:, 1])
    return tree


class DeviceCopies:
    """Something that follows from a table's contents, made on each device when it is first needed there."""

    def __init__(self, derive: Callable[[np.ndarray], np.ndarray]) -> None:
        self._derive, self._lock = derive, locks.Lock()
        self._copies: dict[int | None, Array] = {}
        self.version = 0
        self.limits: tuple[int, int] | None = None  # of integers
        self.is_captured = False  # a CUDA graph reads one of the copies

    def follow(self, source: np.ndarray, limits: tuple[int, int] | None = None) -> None:
        with self._lock:
            self._source, self.limits, old, self._copies = source, limits, self._copies, {}
            self.version += 1
            for gpu_id, copy in old.items():
                # In place where it fits, so that a captured graph reads the new contents.
                if gpu_id is not None and (copy.shape, copy.dtype) == (self._host().shape, self._host().dtype):
                    with cuda_runtime.using(gpu_id):
                        copy.set(self._host())
                    self._copies[gpu_id] = copy
            self.is_captured &= bool(self._copies.keys() - {None})

    def on(self, gpu_id: int | None) -> Array:
        with self._lock:
            if gpu_id is None:
                return self._host()
            if gpu_id not in self._copies:
                self._copies[gpu_id] = self._copy_to(gpu_id)
            self.is_captured |= cuda_runtime.is_capturing()
            return self._copies[gpu_id]

    def snapshot(self) -> None:
        """Stops following a caller's array. Only a table that borrows one has anything to do."""

    def _contents(self) -> np.ndarray:
        return self._source

    def _copy_to(self, gpu_id: int) -> Array:
        return cuda_runtime.cupy().asarray(self._host(), blocking=True)

    def _host(self) -> np.ndarray:
        if None not in self._copies:
            self._copies[None] = self._derive(self._contents())
        return self._copies[None]

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceCopies, (self._derive,), (self._contents(), self.limits)

    def __setstate__(self, state: Any) -> None:
        self.follow(*state)
