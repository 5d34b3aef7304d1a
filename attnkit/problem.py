"""What a stage is given: a frozen description of the work, and the arrays to read and write."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from attnkit.arrays import DTYPES, Array, to_numpy

MAX_DIM = 512
# Together these two keep every position, and a tile's overhang, within 32 bits.
MAX_LENGTH = 2**29
MAX_OFFSET = 2**30


class Operands(NamedTuple):
    """The arrays of a call. The first four are views shaped (batch, heads, length, dim), with any strides."""

    q: Array
    k: Array
    v: Array
    out: Array = None
    # Optional statistics of each row: contiguous, (batch, heads, q_len), of the problem's `sum_dtype`.
    # `lse` is `row_max + log(row_sum)`, whose rounding loses the second beside a huge first.
    lse: Array | None = None
    row_max: Array | None = None  # finite; it may lie a little under the row's largest score
    row_sum: Array | None = None
    # Optional integers, (batch,), added to the problem's offsets.
    q_offsets: Array | None = None
    kv_offsets: Array | None = None


@dataclass(frozen=True, eq=False)
class Problem:
    """It holds no array, and like calls get the very same object, so that plans can be cached by it."""

    gpu_id: int | None  # None on the CPU
    dtype: np.dtype
    out_dtype: np.dtype  # `dtype`, or `sum_dtype` for a partial result that will be merged
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    dim: int
    v_dim: int
    scale: float
    causal: bool
    # Where this problem starts within a larger one. A variant's hooks see indices counted from there.
    q_offset: int
    kv_offset: int
    batch_origin: int = 0
    head_origin: int = 0

    @property
    def device(self) -> str:
        return "cpu" if self.gpu_id is None else "gpu"

    @property
    def sum_dtype(self) -> np.dtype:
        return sum_dtype(self.dtype)

    @property
    def group(self) -> int:
        """Query heads per key head."""
        return self.heads // max(self.kv_heads, 1)

    @property
    def rows(self) -> int:
        return self.batch * self.heads * self.q_len

    @property
    def scale_factors(self) -> tuple[float, float]:
        """`scale` as (factor on q, factor on q.k): shrink early and grow late, so that nothing overflows."""
        return (self.scale, 1.0) if abs(self.scale) <= 1 else (1.0, self.scale)

    def first_positions(self, operands: Operands) -> np.ndarray:
        """On the host, (2, batch): the position of each sequence's first query, and of its first key."""
        positions = np.empty((2, self.batch), np.int64)
        positions[0], positions[1] = self.q_offset, self.kv_offset
        for row, added in zip(positions, (operands.q_offsets, operands.kv_offsets), strict=True):
            if added is not None:
                row += to_numpy(added).astype(np.int64).clip(-MAX_OFFSET, MAX_OFFSET)
        return positions

    def diagonals(self, operands: Operands) -> list[int]:
        """Per sequence, the `d` for which query `i` sees the keys `j <= i + d`."""
        q_pos, kv_pos = self.first_positions(operands)
        return (q_pos - kv_pos).tolist() if self.causal else [self.kv_len] * self.batch

    def flops(self, operands: Operands) -> int:
        """Two operations per multiply-add of the two products, over the visible query-key pairs."""

        def pairs_in_rows_seeing_up_to(keys: int) -> int:
            ramp = min(max(keys, 0), self.kv_len)
            return ramp * (ramp + 1) // 2 + max(keys - self.kv_len, 0) * self.kv_len

        pairs = sum(
            pairs_in_rows_seeing_up_to(diagonal + self.q_len) - pairs_in_rows_seeing_up_to(diagonal)
            for diagonal in self.diagonals(operands)
        )
        return 2 * (self.dim + self.v_dim) * self.heads * pairs

    def least_bytes(self) -> int:
        """Memory traffic if each input were read once and the result written once."""
        inputs = self.rows * self.dim + self.batch * self.kv_heads * self.kv_len * (self.dim + self.v_dim)
        return inputs * self.dtype.itemsize + self.rows * self.v_dim * self.out_dtype.itemsize


def sum_dtype(dtype: np.dtype) -> np.dtype:
    return DTYPES["float64" if dtype.itemsize == 8 else "float32"]
