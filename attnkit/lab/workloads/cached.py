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
    page_size: int = 16
    shared_keys: int = 0  # all the sequences are forks of these first keys, which fill whole pages

    def labels(self) -> list[str]:
        labels = [f"pages of {self.page_size}", *(["8 bits"] if self.quantized else [])]
        if self.shared_keys:
            labels.append(f"forks of {self.shared_keys} keys")
        if self.lengths:
            counts = zip(*np.unique(self.lengths, return_counts=True), strict=True)
            labels.append(" and ".join(f"{count} of {length} keys" for length, count in counts))
        return labels

    def min_bytes(self, shape: Shape, dtype: np.dtype) -> int:
        columns, tokens = shape.dim + shape.v_dim, sum(self._lengths(shape)) - (shape.batch - 1) * self.shared_keys
        stored = [shape.dim] if self.is_latent else [shape.dim, shape.v_dim]
        token_bytes = sum(each + 4 if self.quantized else each * dtype.itemsize for each in stored)
        q_and_out = shape.batch * shape.heads * shape.q_len * columns * dtype.itemsize
        return tokens * shape.kv_heads * token_bytes + q_and_out

    def fill(self, shape: Shape, k: Array, v: Array) -> KVCache:
        pages = sum(ceil_div(length, self.page_size) for length in self._lengths(shape))
        pages -= (shape.batch - 1) * self.shared_keys // self.page_size
        settings = {"dtype": k.dtype, "device": arrays.device_of(k), "quantized": self.quantized}
        settings |= {"v_dim": shape.v_dim, "latent": self.is_latent}
        cache = KVCache(
            shape.batch, shape.kv_heads, shape.dim, shape.kv_len, pages=pages, page_size=self.page_size, **settings
        )
        # The pages are shuffled, as they would be after long use.
        cache._store.edit([0], lambda manager: np.random.default_rng(0).shuffle(manager.free_pages))
        if shared := self.shared_keys:
            cache.append(k[:1, :, :shared], v[:1, :, :shared], sequences=[0])
            for sequence in range(1, shape.batch):
                cache.fork(0, sequence)
        cache.append(k[:, :, shared:], None if self.is_latent else v[:, :, shared:], lengths=self.lengths)
        return cache

    def _lengths(self, shape: Shape) -> tuple[int, ...]:
        return self.lengths or (shape.kv_len,) * shape.batch
