"""The pages of a cache's keys, or of its values."""

import math
from typing import NamedTuple

import numpy as np

from attnkit.cache.undo import Save
from attnkit.device import arrays
from attnkit.device.arrays import Array
from attnkit.utils.sizes import round_up

_LARGEST_CODE = 127


class Pool(NamedTuple):
    storage: Array  # (pages, kv_heads, page_size, columns). Slots that are not in use may hold anything.
    scales: Array | None  # if that holds 8-bit codes, a float32 for each row
    columns: int  # less the padding of codes, which a GPU copies 16 at a time

    @staticmethod
    def empty(device: str, rows: tuple[int, int, int], columns: int, dtype: np.dtype, quantized: bool) -> "Pool":
        library = arrays.library(device)
        if not quantized:
            return Pool(library.empty((*rows, columns), dtype), None, columns)
        return Pool(library.empty((*rows, round_up(columns, 16)), np.int8), library.empty(rows, np.float32), columns)

    @property
    def pages(self) -> Array:
        return self.storage if self.storage.shape[3] == self.columns else self.storage[..., : self.columns]

    def encode(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """What the host stores for some values, and any scales. cuda_src/cache/write.cu gives the same bits."""
        if self.scales is None:
            return tokens, None
        with np.errstate(all="ignore"):
            tokens = tokens.astype(np.float32)
            scales = np.abs(tokens).max(-1) / _LARGEST_CODE
            steps = np.nan_to_num(tokens / scales[..., None], posinf=0, neginf=0)
        return np.rint(steps).clip(-_LARGEST_CODE, _LARGEST_CODE), scales

    def write(self, pages: np.ndarray, rows: np.ndarray, values: np.ndarray, scales: np.ndarray | None) -> None:
        """Stores `values`, which is (tokens, kv_heads, columns), in those pages and slots."""
        self.pages[pages, :, rows] = values
        if self.scales is not None:
            self.scales[pages, :, rows] = scales

    def read(self, pages: Array, length: int, dtype: np.dtype) -> Array:
        """The tokens in each sequence's row of pages, as (sequences, kv_heads, length, columns)."""
        found = self.pages[pages]
        if self.scales is not None:
            with np.errstate(invalid="ignore", over="ignore"):
                found = (found.astype(np.float32) * self.scales[pages][..., None]).astype(dtype)
        sequences, count, heads, page_size, columns = found.shape
        return found.swapaxes(1, 2).reshape(sequences, heads, count * page_size, columns)[:, :, :length]

    def save(self, save: Save, pages: np.ndarray | int) -> None:
        for array in (self.storage, self.scales):
            if array is not None:
                save(array, pages)

    def gather(self, slots: np.ndarray) -> list[Array]:
        """Copies of what it stores in those slots, which are as in `Moves`."""
        return [rows[self._row_numbers(slots)] for rows in self._as_rows()]

    def scatter(self, slots: np.ndarray, gathered: list[Array]) -> None:
        for rows, values in zip(self._as_rows(), gathered, strict=True):
            rows[self._row_numbers(slots)] = values

    def _as_rows(self) -> list[Array]:
        """Its arrays as bits, with a row for each token of each head."""
        count = math.prod(self.storage.shape[:3])
        return [x.reshape(count, -1).view(f"u{x.itemsize}") for x in (self.storage, self.scales) if x is not None]

    def _row_numbers(self, slots: np.ndarray) -> Array:
        (_, heads, page_size, _), device = self.storage.shape, arrays.device_of(self.storage)
        pages, rows = np.divmod(slots, page_size)
        return arrays.library(device).asarray((pages * heads + np.arange(heads)[:, None]) * page_size + rows)
