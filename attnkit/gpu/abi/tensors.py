"""An array of four axes as a kernel's argument: its `struct Tensor`, its alignment and its tensor maps."""

import math
from typing import Any, NamedTuple

from attnkit.core.problem import Problem
from attnkit.device import launch, structs
from attnkit.device.arrays import Array, broadcast_strides
from attnkit.device.driver import TensorMap
from attnkit.device.formats import FORMATS

Tensor = structs.struct("common/tensors.cuh", "Tensor")
WIDEST = 16  # bytes of a load
NO_TENSOR_MAP = TensorMap().data
_MAX_TMA_STRIDE = 2**40 - WIDEST
_SWIZZLE_BYTES = 128


class Alignment(NamedTuple):
    """How the arrays lie in memory. For each, the widest aligned access into which every row divides, in bytes."""

    q: int
    k: int
    v: int
    out: int
    d_out: int
    suits_tma: bool  # q, k, v and d_out all do
    v_in_k: bool = False  # each row of v starts where that of k does, so a kernel can read it once for both

    @property
    def inputs(self) -> int:
        return min(self.q, self.k, self.v, self.d_out)

    @staticmethod
    def of_new_arrays(problem: Problem) -> "Alignment":
        """Contiguous arrays from the allocator are as aligned as the lengths of their rows allow."""
        q, out = (math.gcd(WIDEST, size * problem.dtype.itemsize) for size in (problem.dim, problem.v_dim))
        return Alignment(q=q, k=q, v=out, out=out, d_out=out, suits_tma=q == out == WIDEST)


class TensorArgument:
    """It follows one operand from call to call. An array that is laid out like the last costs only its address."""

    def __init__(self, field: Any = None, broadcasts: bool = False) -> None:
        self.field, self._broadcasts = Tensor() if field is None else field, broadcasts
        self.alignment, self.suits_tma = WIDEST, True  # an alignment of 0 means that not even the elements are aligned
        self._layout: tuple[Any, ...] = ()
        # Both by the box's rows: the maps that describe the present layout, and all that have been made.
        self._encoded: dict[int, TensorMap] = {}
        self._maps: dict[int, TensorMap] = {}

    def point_at(self, array: Array) -> bool:
        """Gives whether the layout has changed. The dtype must be the same each time."""
        self.field.data = address = array.data.ptr
        if (layout := (array.shape, array.strides, address % WIDEST)) == self._layout:
            return False
        self._layout, self._encoded = (), {}  # so that an interrupted change is made again
        field, size = self.field, array.itemsize
        (batch, heads, rows, columns), (batch_stride, head_stride, row_stride, column_stride), _ = layout
        if self._broadcasts:
            batch_stride, head_stride, row_stride, column_stride = broadcast_strides(array)
        field.batch_stride, field.head_stride = batch_stride // size, head_stride // size
        field.row_stride, field.column_stride = row_stride // size, column_stride // size
        # An axis of length 1 is never stepped along, so its stride need not suit anything.
        steps = (
            row_stride if rows > 1 else WIDEST,
            head_stride if heads > 1 else WIDEST,
            batch_stride if batch > 1 else WIDEST,
        )
        if (address | batch_stride | head_stride | row_stride | column_stride) % size:
            self.alignment = 0
        else:
            self.alignment = math.gcd(WIDEST, address, size * columns, *steps) if column_stride == size else size
        self.suits_tma = self.alignment == WIDEST and min(steps) >= 0 and max(steps) <= _MAX_TMA_STRIDE
        self._dtype, self._sizes, self._steps, self._layout = array.dtype, (columns, rows, heads, batch), steps, layout
        return True

    def has_the_rows_of(self, other: "TensorArgument") -> bool:
        """Whether each row starts at the same address as the other's, and goes on by the same stride."""
        if not (self.field.data and self.field.data == other.field.data):
            return False
        return self._steps == other._steps and self.field.column_stride == other.field.column_stride

    def tensor_map(self, box_rows: int) -> Any:
        """A map for copies of `box_rows` rows of 128 bytes. What lies outside the array reads as 0."""
        if found := self._encoded.get(box_rows):
            found.replace_address(self.field.data)
            return found.data
        found = self._maps.get(box_rows) or self._maps.setdefault(box_rows, launch.new_tensor_map())
        box = _SWIZZLE_BYTES // self._dtype.itemsize, box_rows, 1, 1
        found.encode(FORMATS[self._dtype].tma_type, self.field.data, self._sizes, self._steps, box)
        self._encoded[box_rows] = found
        return found.data


def tensor(array: Array) -> Any:
    """The `Tensor` alone."""
    (batch, head, row, column), size = array.strides, array.itemsize
    return Tensor(
        data=array.data.ptr,
        batch_stride=batch // size,
        head_stride=head // size,
        row_stride=row // size,
        column_stride=column // size,
    )


def pointer(array: Array | None) -> int:
    return 0 if array is None else array.data.ptr
