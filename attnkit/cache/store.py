"""A cache's ledger and pools, and how each device changes them. The arguments have been checked."""

import contextlib
from collections.abc import Iterator

import numpy as np

from attnkit import cuda_runtime, launch
from attnkit.arrays import Array, to_numpy
from attnkit.cache import gpu
from attnkit.cache.ledger import FREE_COUNT, Change, Ledger, Limits
from attnkit.cache.pool import Pool
from attnkit.cache.tokens import Tokens
from attnkit.gpu import staging


class HostStore:
    def __init__(self, ledger: Ledger, limits: Limits, pools: list[Pool]) -> None:
        self.ledger, self.limits, self.pools = ledger, limits, pools

    def is_capturing(self) -> bool:
        return False

    def download(self, array: Array) -> np.ndarray:
        return array

    def known(self) -> Ledger:
        """On the host. Only its `starts` and `lengths` can be relied on."""
        return self.ledger

    @contextlib.contextmanager
    def editing(self) -> Iterator[Ledger]:
        yield self.ledger

    def select(self, targets: np.ndarray, *per_sequence: Array) -> list[Array]:
        return [array[targets] for array in per_sequence]

    def append(self, targets: np.ndarray | None, tokens: Tokens) -> None:
        ledger, counts = self.ledger, tokens.counts()
        targets = np.arange(tokens.sequences) if targets is None else targets
        change, entry = ledger.change_for(targets, counts, self.limits), np.arange(counts.size).repeat(counts)
        token, sequence = np.arange(entry.size) - (counts.cumsum() - counts)[entry], targets[entry]
        batch, row = (entry, token) if tokens.cuts is None else (0, token + tokens.cuts.astype(np.int64)[entry])
        # All that could run out of memory comes before the first change.
        encoded = [pool.encode(source[batch, :, row]) for pool, source in zip(self.pools, tokens[:2], strict=True)]
        ledger.claim(change, self.limits)
        column, slot = np.divmod(ledger.lengths[sequence] - counts[entry] + token, self.limits.page_size)
        for pool, values in zip(self.pools, encoded, strict=True):
            pool.write(ledger.table[sequence, column], slot, *values)


class GpuStore(HostStore):
    """The ledger lies on the GPU. The host follows the lengths, so that it can refuse an append without waiting."""

    def __init__(self, ledger: Ledger, limits: Limits, pools: list[Pool]) -> None:
        super().__init__(Ledger(*map(cuda_runtime.cupy().asarray, ledger)), limits, pools)
        self._was_captured = False  # then a replay may append at any time
        self._remember(ledger)

    def is_capturing(self) -> bool:
        return cuda_runtime.is_capturing()

    def clear(self, empty: Ledger) -> None:
        """Back to a copy of its first ledger, on the GPU. A graph can capture this."""
        for array, values in zip(self.ledger, empty, strict=True):
            array[...] = values
        self._remember(Ledger.empty(empty.starts.size, empty.holders.size, self.limits))
        self._was_captured = False

    def known(self) -> Ledger:
        if self._was_captured:
            self._known = Ledger(*map(self.download, self.ledger[:3]))
        return self._known

    def download(self, array: Array) -> np.ndarray:
        if self.is_capturing():
            raise ValueError("only the append and attend of a KVCache can be captured in a graph")
        return to_numpy(array)

    @contextlib.contextmanager
    def editing(self) -> Iterator[Ledger]:
        copy = Ledger(*map(self.download, self.ledger))
        yield copy
        self._replace(copy)

    def select(self, targets: np.ndarray, *per_sequence: Array) -> list[Array]:
        indices = staging.contiguous(targets, np.int64)
        return [launch.kept_for_graphs(array.take(indices, 0)) for array in per_sequence]

    def append(self, targets: np.ndarray | None, tokens: Tokens) -> None:
        if self.is_capturing():
            self._was_captured = True
            return gpu.append(self.ledger, self.limits, self.pools, targets, tokens)
        after = self.known()
        change = after.change_for(
            np.arange(tokens.sequences) if targets is None else targets, tokens.counts(), self.limits
        )
        if (taken := self._most_pages_taken(change)) <= after.status[FREE_COUNT]:
            gpu.append(self.ledger, self.limits, self.pools, targets, tokens)
            after.advance(change, self.limits)
            after.status[FREE_COUNT] -= taken
        else:
            after = Ledger(*map(self.download, self.ledger))
            after.claim(change, self.limits)  # a rehearsal, which raises if the cache is full
            gpu.append(self.ledger, self.limits, self.pools, targets, tokens)
            self._remember(after)

    def _replace(self, ledger: Ledger) -> None:
        for array, values in zip(self.ledger, ledger, strict=True):
            array.set(values)
        self._remember(ledger)

    def _remember(self, ledger: Ledger) -> None:
        """From here on, the count of free pages that the host keeps may be too low."""
        self._known = Ledger(*ledger[:3])
        self._shares_pages = bool((ledger.holders > 1).any())

    def _most_pages_taken(self, change: Change) -> int:
        return int(change.added.sum() - (0 if self._shares_pages else change.dropped.sum()))
