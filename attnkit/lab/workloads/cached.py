"""A workload's keys and values, put into a `KVCache`."""

from typing import NamedTuple

import numpy as np

from attnkit.cache.kv_cache import KVCache
from attnkit.device import arrays
from attnkit.device.arrays import Array
from attnkit.utils.sizes import ceil_div
from attnkit.verify.cases import Shape


class Cached(NamedTuple):
    quantized: bool = False
    lengths: tuple[int, ...] | None = None  # of ragged sequences, which start with the same keys in pages of their own
    is_latent: bool = False

    @property
    def page_size(self) -> int:
        return 64 if self.is_latent else 16  # as each kind is usually served

    def labels(self) -> list[str]:
        labels = [f"pages of {self.page_size}", *(["8 bits"] if self.quantized else [])]
        if self.lengths:
            counts = zip(*np.unique(self.lengths, return_counts=True), strict=True)
            labels.append(" and ".join(f"{count} of {length} keys" for length, count in counts))
        return labels

    def min_bytes(self, shape: Shape, dtype: np.dtype) -> int:
        columns, tokens = shape.dim + shape.v_dim, sum(self._lengths(shape))
        stored = [shape.dim] if self.is_latent else [shape.dim, shape.v_dim]
        token_bytes = sum(each + 4 if self.quantized else each * dtype.itemsize for each in stored)
        q_and_out = shape.batch * shape.heads * shape.q_len * columns * dtype.itemsize
        return tokens * shape.kv_heads * token_bytes + q_and_out

    def fill(self, shape: Shape, k: Array, v: Array) -> KVCache:
        pages = sum(ceil_div(length, self.page_size) for length in self._lengths(shape))
        settings = {"dtype": k.dtype, "device": arrays.device_of(k), "quantized": self.quantized}
        settings |= {"v_dim": shape.v_dim, "latent": self.is_latent}
        cache = KVCache(
            shape.batch, shape.kv_heads, shape.dim, shape.kv_len, pages=pages, page_size=self.page_size, **settings
        )
        # The pages are shuffled, as they would be after long use.
        cache._store.edit([0], lambda manager: np.random.default_rng(0).shuffle(manager.free_pages))
        cache.append(k, None if self.is_latent else v, lengths=self.lengths)
        return cache

    def _lengths(self, shape: Shape) -> tuple[int, ...]:
        return self.lengths or (shape.kv_len,) * shape.batch
