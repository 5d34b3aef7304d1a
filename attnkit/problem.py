"""What a stage is given: a frozen description of the work, and the arrays to read and write."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from attnkit.arrays import DTYPES, Array, to_numpy

MAX_DIM = 512
# Together these two keep every position, and a tile's overhang, within 32 bits.
MAX_LENGTH = 2**29
MAX_OFFSET = 2**30


class Offset(NamedTuple):
    """The position of each sequence's first row: `shared`, plus `per_sequence[b]` if there is one."""

    shared: int
    per_sequence: Array | None = None

    def on_host(self, batch: int) -> np.ndarray:
        if self.per_sequence is None:
            return np.full(batch, self.shared, np.int64)
        return self.shared + to_numpy(self.per_sequence).astype(np.int64).clip(-MAX_OFFSET, MAX_OFFSET)


@dataclass(frozen=True, eq=False)
class Problem:
    device: str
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
    q_offset: Offset
    kv_offset: Offset
    batch_origin: int = 0
    head_origin: int = 0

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

    def diagonals(self) -> np.ndarray:
        """Per sequence, the `d` for which query `i` sees the keys `j <= i + d`."""
        if not self.causal:
            return np.full(self.batch, self.kv_len, np.int64)
        return self.q_offset.on_host(self.batch) - self.kv_offset.on_host(self.batch)

    def flops(self) -> int:
        """Two operations per multiply-add of the two products, over the visible query-key pairs."""

        def pairs_in_rows_seeing_up_to(keys: int) -> int:
            ramp = min(max(keys, 0), self.kv_len)
            return ramp * (ramp + 1) // 2 + max(keys - self.kv_len, 0) * self.kv_len

        pairs = sum(
            pairs_in_rows_seeing_up_to(diagonal + self.q_len) - pairs_in_rows_seeing_up_to(diagonal)
            for diagonal in self.diagonals().tolist()
        )
        return 2 * (self.dim + self.v_dim) * self.heads * pairs

    def least_bytes(self) -> int:
        """Memory traffic if each input were read once and the result written once."""
        inputs = self.rows * self.dim + self.batch * self.kv_heads * self.kv_len * (self.dim + self.v_dim)
        return inputs * self.dtype.itemsize + self.rows * self.v_dim * self.out_dtype.itemsize


class Operands(NamedTuple):
    """Views shaped (batch, heads, length, dim), with any strides.

    The row statistics are optional, contiguous, shaped (batch, heads, q_len) and of `sum_dtype`.
    `lse = row_max + log(row_sum)`; the parts are offered too because rounding that sum loses the second
    beside a huge first. `row_max` is finite, and may lie a little under the row's largest score.
    """

    q: Array
    k: Array
    v: Array
    out: Array
    lse: Array | None = None
    row_max: Array | None = None
    row_sum: Array | None = None


def sum_dtype(dtype: np.dtype) -> np.dtype:
    return DTYPES["float64" if dtype.itemsize == 8 else "float32"]
