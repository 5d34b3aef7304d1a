"""A cache's block manager and pools, and how each device changes them. The arguments have been checked.

An interrupted change is made whole or not at all. On the host it is undone, and on a GPU it is finished.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from attnkit.cache import gpu
from attnkit.cache.block_manager import FAILED, FREE_COUNT, BlockManager, Change, Limits, Moves
from attnkit.cache.pool import Pool
from attnkit.cache.shared_prefix import Forks
from attnkit.cache.tokens import Batch, Tokens
from attnkit.cache.undo import Save, all_or_nothing
from attnkit.device import cuda_runtime, launch, streams
from attnkit.device.arrays import Array, to_numpy
from attnkit.gpu.abi import staging

Edit = Callable[[BlockManager], Moves | None]


class HostStore:
    forks: Forks | None = None  # on a GPU, if some sequences share pages

    def __init__(self, manager: BlockManager, limits: Limits, pools: list[Pool]) -> None:
        self.manager, self.limits, self.pools = manager, limits, pools

    def enter(self) -> bool:
        """Orders this use after the last, which may have been on another stream. Gives whether a graph is capturing."""
        return False

    def download(self, array: Array) -> np.ndarray:
        return array

    def known(self) -> BlockManager:
        """The host's copy of the block manager. Only `starts`, `lengths` and the FAILED status can be relied on."""
        return self.manager

    def set_failed(self, value: bool) -> None:
        self.manager.status[FAILED] = int(value)

    def edit(self, sequences: list[int], edit: Edit, taken: int = 1) -> None:
        """Applies an edit to the block manager. It may change those sequences, and take that many pages."""

        def change(save: Save) -> None:
            self.manager.save(save, np.array(sequences), taken, self.limits)
            if moves := edit(self.manager):
                for pool in self.pools:
                    pool.save(save, np.unique(moves.targets // self.limits.page_size))  # perhaps let go just now
                    pool.scatter(moves.targets, pool.gather(moves.sources))

        all_or_nothing(change)

    def select(self, targets: np.ndarray, *per_sequence: Array) -> list[Array]:
        return [array[targets] for array in per_sequence]

    def append(self, targets: np.ndarray | None, tokens: Tokens) -> None:
        batch, (entry, token) = tokens.batch, _each_token(tokens.batch)
        index, row = (
            (entry, token) if batch.cu_seqlens is None else (0, token + batch.cu_seqlens.astype(np.int64)[entry])
        )
        encoded = [pool.encode(source[index, :, row]) for pool, source in zip(self.pools, tokens.stored, strict=True)]

        def allocate_and_write(save: Save) -> None:
            _, slots = self._allocate(save, targets, batch, entry, token)
            for pool, values in zip(self.pools, encoded, strict=True):
                pool.write(*np.divmod(slots, self.limits.page_size), *values)

        all_or_nothing(allocate_and_write)

    def reserve(self, targets: np.ndarray | None, batch: Batch) -> list[Array]:
        """An append whose tokens are written later. It gives each row's position and slot, as (batch, rows).

        Slots count through the whole pool. Only on the GPU may there be padding, whose slots are -1.
        """
        found: list[Array] = []
        all_or_nothing(lambda save: found.extend(self._allocate(save, targets, batch, *_each_token(batch))))
        return [x.reshape(-1, batch.rows) for x in found]

    def write_reserved(self, pools: list[Pool], targets: np.ndarray | None, tokens: Tokens, slots: Array) -> None:
        """Stores the tokens of the last `reserve` in those pools."""
        pages, rows = np.divmod(slots, self.limits.page_size)
        for pool, source in zip(pools, tokens.stored, strict=True):
            pool.write(pages, rows, *pool.encode(source.swapaxes(1, 2)))

    def _allocate(
        self, save: Save, targets: np.ndarray | None, batch: Batch, entry: np.ndarray, token: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        manager, counts = self.manager, batch.counts()
        targets = np.arange(batch.sequences) if targets is None else targets
        change, sequence = manager.change_for(targets, counts, self.limits), targets[entry]
        if change.added.any() or change.dropped.any():
            manager.save(save, change.targets, int(change.added.sum()), self.limits)
            for pool in self.pools if change.dropped.any() else ():
                pool.save(save, manager.stale_pages(change))  # they may be handed out again at once
        else:
            save(manager.lengths, change.targets)
        manager.allocate(change, self.limits)
        index = manager.lengths[sequence] - counts[entry] + token
        return manager.starts[sequence] + index, manager.slots(sequence, index, self.limits)


def _each_token(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """For each new token, its entry in the batch and its index in that."""
    counts = batch.counts()
    entry = np.arange(counts.size).repeat(counts)
    return entry, np.arange(entry.size) - (counts.cumsum() - counts)[entry]


class GpuStore(HostStore):
    """The block manager lies on the GPU. The host follows the lengths, so it can refuse an append without waiting."""

    def __init__(self, manager: BlockManager, limits: Limits, pools: list[Pool]) -> None:
        super().__init__(BlockManager(*map(cuda_runtime.cupy().asarray, manager)), limits, pools)
        self._was_captured = False  # then a replay may append at any time
        self._stream: Any = cuda_runtime.cupy().cuda.get_current_stream()  # the last to use the cache
        self._remember(manager)

    def __getstate__(self) -> dict[str, Any]:
        self.enter()
        return vars(self) | {"_stream": None}

    def enter(self) -> bool:
        stream, last = cuda_runtime.cupy().cuda.get_current_stream(), self._stream
        is_capturing = stream.is_capturing()
        if last is not None and last.ptr != stream.ptr and not (is_capturing or last.is_capturing()):
            streams.wait_for(last, stream)
        self._stream = stream
        return is_capturing

    def clear(self, empty: BlockManager) -> None:
        """Back to a copy of its first block manager, on the GPU. A graph can capture this."""
        self.enter()
        for array, values in zip(self.manager, empty, strict=True):
            array[...] = values
        self._remember(BlockManager.empty(empty.starts.size, empty.ref_counts.size, self.limits))
        self._was_captured = False

    def known(self) -> BlockManager:
        if self._was_captured:
            self._known = BlockManager(
                *map(self.download, (self.manager.status, self.manager.starts, self.manager.lengths))
            )
        return self._known

    def set_failed(self, value: bool) -> None:
        super().set_failed(value)
        self._known.status[FAILED] = value

    def download(self, array: Array) -> np.ndarray:
        if cuda_runtime.is_capturing():
            raise ValueError("only the append and attend of a KVCache can be captured in a graph")
        return to_numpy(array)

    def edit(self, sequences: list[int], edit: Edit, taken: int = 1) -> None:
        edited = BlockManager(*map(self.download, self.manager))
        moves = edit(edited)
        writes = (
            [partial(pool.scatter, moves.targets, pool.gather(moves.sources)) for pool in self.pools] if moves else []
        )

        def commit() -> None:
            for write in writes:
                write()
            for array, values in zip(self.manager, edited, strict=True):
                array.set(values)
            self._remember(edited)

        try:
            commit()
        except BaseException:
            commit()
            raise

    def select(self, targets: np.ndarray, *per_sequence: Array) -> list[Array]:
        indices = staging.contiguous(targets, np.int64)
        return [launch.kept_for_graphs(array.take(indices, 0)) for array in per_sequence]

    def append(self, targets: np.ndarray | None, tokens: Tokens) -> None:
        self._grow(targets, tokens.batch, lambda append: append.write(self.pools, tokens.stored))

    def reserve(self, targets: np.ndarray | None, batch: Batch) -> list[Array]:
        found = list(launch.scratch((2, batch.sequences if batch.cu_seqlens is None else 1, batch.rows), np.int64))
        self._grow(targets, batch, lambda append: append.find_slots(*found))
        return found

    def write_reserved(self, pools: list[Pool], targets: np.ndarray | None, tokens: Tokens, slots: Array) -> None:
        gpu.Append(self.manager, self.limits, targets, tokens.batch).write(pools, tokens.stored)

    def _grow(self, targets: np.ndarray | None, batch: Batch, finish: Callable[[gpu.Append], None]) -> None:
        append = gpu.Append(self.manager, self.limits, targets, batch)
        if cuda_runtime.is_capturing():
            self._was_captured = True
            append.allocate()
            return finish(append)
        before, chosen = self.known(), np.arange(batch.sequences) if targets is None else targets
        change = before.change_for(chosen, batch.counts(), self.limits)
        if (taken := self._max_pages_taken(change)) <= before.status[FREE_COUNT]:
            after = BlockManager(before.status.copy(), before.starts.copy(), before.lengths.copy())
            after.advance(change, self.limits)
            after.status[FREE_COUNT] -= taken
        else:
            after = BlockManager(*map(self.download, self.manager))
            after.allocate(change, self.limits)  # a rehearsal, which raises if the cache is full
        try:
            append.allocate()
            finish(append)
            self._remember(after)
        except BaseException:
            found = BlockManager(*map(self.download, self.manager))
            if (found.starts + found.lengths != before.starts + before.lengths).any():
                finish(append)
            self._remember(found)
            raise

    def _remember(self, manager: BlockManager) -> None:
        """Keeps the host's copy of the lengths. From here on, its count of free pages may be too low."""
        if manager.ref_counts is not None:
            self._shares_pages = bool((manager.ref_counts > 1).any())
            # Under a window, an append may let go of shared pages.
            self.forks = Forks(manager) if self._shares_pages and self.limits.window is None else None
        self._known = BlockManager(manager.status, manager.starts, manager.lengths)

    def _max_pages_taken(self, change: Change) -> int:
        return int(change.added.sum() - (0 if self._shares_pages else change.dropped.sum()))
