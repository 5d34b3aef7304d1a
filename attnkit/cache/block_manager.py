"""Which pages each sequence holds.

The arrays lie with the cache, so that a replayed graph can append without the host. The methods need them on the host.
A sequence's last page is its own unless it is full, so an append never has to copy one.
"""

from typing import NamedTuple

import numpy as np

from attnkit.cache.undo import Save
from attnkit.core.problem import MAX_OFFSET
from attnkit.device.arrays import Array
from attnkit.utils.sizes import ceil_div

FREE_COUNT, REFUSED, FAILED = range(3)  # in `status`: the GPU refused its last append, or any so far


class Moves(NamedTuple):
    """Tokens that an edit moves. Slots count through the whole pool, as `page * page_size + row`."""

    sources: np.ndarray  # (1 or kv_heads, tokens)
    targets: np.ndarray  # (1, tokens)


class Limits(NamedTuple):
    page_size: int
    max_length: int
    window: int | None  # the keys before a query that it may see
    recycles_late: bool = False  # it keeps all that `max_length` has room for, so that appends can be undone

    @property
    def max_pages(self) -> int:
        """The most pages of one sequence. Under a window, the first may be partly stale."""
        return ceil_div(self.max_length, self.page_size) + (self.window is not None)


class Change(NamedTuple):
    """What an append does to each sequence that gets tokens. The last three count pages."""

    targets: np.ndarray
    tokens: np.ndarray
    held: np.ndarray
    dropped: np.ndarray
    added: np.ndarray


class BlockManager(NamedTuple):
    status: Array
    starts: Array  # the position of each sequence's first token that has not been recycled
    lengths: Array  # counted from there
    table: Array = None
    ref_counts: Array = None  # for each page, the number of sequences that have it
    free_pages: Array = None  # a stack

    @staticmethod
    def empty(sequences: int, pages: int, limits: Limits) -> "BlockManager":
        return BlockManager(
            np.array([pages, 0, 0], np.int32),
            np.zeros(sequences, np.int64),
            np.zeros(sequences, np.int64),
            np.zeros((sequences, limits.max_pages), np.int32),
            np.zeros(pages, np.int32),
            np.arange(pages - 1, -1, -1, dtype=np.int32),
        )

    def pages_of(self, sequence: int, limits: Limits) -> np.ndarray:
        return self.table[sequence, : ceil_div(self.lengths[sequence], limits.page_size)]

    def save(self, save: Save, sequences: np.ndarray, taken: int, limits: Limits) -> None:
        """Saves all that can change as those sequences let go of pages, and take up to `taken` free ones."""
        top, rows = (
            self.status[FREE_COUNT],
            (sequences, slice(ceil_div(self.lengths[sequences].max(), limits.page_size))),
        )
        save(self.status, slice(None))
        save(self.starts, sequences)
        save(self.lengths, sequences)
        save(self.table, rows)
        save(self.ref_counts, np.append(self.table[rows], self.free_pages[max(0, top - taken) : top]))

    def stale_pages(self, change: Change) -> np.ndarray:
        """The pages that a window leaves behind in this change."""
        sequences, count = change.targets, int(change.dropped.max(initial=0))
        return self.table[sequences, :count][np.arange(count) < change.dropped[:, None]]

    def change_for(self, targets: np.ndarray, tokens: np.ndarray, limits: Limits) -> Change:
        """Raises if a sequence would grow too long. This and `advance` use only `starts` and `lengths`."""
        targets, tokens, page_size = targets[tokens > 0], tokens[tokens > 0], limits.page_size
        lengths = self.lengths[targets]
        needed = lengths if limits.window is None else np.minimum(lengths, limits.window)
        for before, limit, name in (
            (needed, limits.max_length, "max_length"),
            (self.starts[targets] + lengths, MAX_OFFSET, "the limit on positions"),
        ):
            for i in (before + tokens > limit).nonzero()[0]:
                raise ValueError(
                    f"sequence {targets[i]} has {before[i]} tokens, and {tokens[i]} more would pass {name}, {limit}"
                )
        kept = np.minimum(lengths, limits.max_length - tokens) if limits.recycles_late else needed
        held, dropped = ceil_div(lengths, page_size), (lengths - kept) // page_size
        return Change(targets, tokens, held, dropped, ceil_div(lengths + tokens, page_size) - held)

    def advance(self, change: Change, limits: Limits) -> None:
        self.starts[change.targets] += change.dropped * limits.page_size
        self.lengths[change.targets] += change.tokens - change.dropped * limits.page_size

    def allocate(self, change: Change, limits: Limits) -> None:
        """Makes room for an append, or raises and changes nothing. allocate.cu is the same on the GPU."""
        targets, _, held, dropped, added = change
        if changing := np.flatnonzero(dropped + added).tolist():
            self._release(self.stale_pages(change), wanted=int(added.sum()))
        for i in changing:
            pages, kept = self.table[targets[i]], held[i] - dropped[i]
            pages[:kept] = pages[dropped[i] : held[i]]
            pages[kept : kept + added[i]] = self._take(added[i])
        self.advance(change, limits)

    def truncate(self, sequence: int, length: int, limits: Limits) -> Moves | None:
        start, pages = int(self.starts[sequence]), self.pages_of(sequence, limits)
        if length not in range((end := start + self.lengths[sequence]) + 1):
            raise ValueError(f"length must be from 0 to {end}, which sequence {sequence} has; got {length}")
        if length and start and length < (shortest := start + (limits.window or 0)):
            raise ValueError(
                f"sequence {sequence} has recycled its first {start} tokens, so to keep a whole window length must be "
                f"0 or at least {shortest}; got {length}"
            )
        start = min(start, length)
        whole, part = divmod(length - start, limits.page_size)
        copies = bool(part and self.ref_counts[pages[whole]] > 1)
        self._release(pages[whole + (part > 0 and not copies) :], wanted=copies)
        self.starts[sequence], self.lengths[sequence] = start, length - start
        return self._own_copy(sequence, whole, part, limits) if copies else None

    def keep(self, sequence: int, kept: np.ndarray, limits: Limits) -> Moves | None:
        """`kept` are rising indices of the tokens that it holds, (1 or kv_heads, count). Only the pages from the first
        gap on are written again, so any before that stay shared with forks."""
        start, length, count = int(self.starts[sequence]), int(self.lengths[sequence]), kept.shape[1]
        if count and (kept.min() < 0 or kept.max() >= length):
            raise ValueError(f"tokens must be from 0 to {length - 1}: sequence {sequence} holds {length} of them")
        if not (is_moved := (kept != np.arange(count)).any(0)).any():
            return self.truncate(sequence, count and start + count, limits)
        if start and count < (limits.window or 0):
            raise ValueError(f"sequence {sequence} must keep a whole window of {limits.window} tokens, got {count}")
        whole, end = int(is_moved.argmax()) // limits.page_size, ceil_div(count, limits.page_size)
        sources = self.slots(sequence, kept[:, whole * limits.page_size :], limits)
        self._release(self.pages_of(sequence, limits)[whole:], wanted=end - whole)
        self.table[sequence, whole:end], self.lengths[sequence] = self._take(end - whole), count
        return Moves(sources, self.slots(sequence, np.arange(whole * limits.page_size, count)[None], limits))

    def fork(self, source: int, target: int, limits: Limits) -> Moves | None:
        if end := self.starts[target] + self.lengths[target]:
            raise ValueError(f"the target of a fork must be empty, but sequence {target} has {end} tokens; free it")
        pages, (whole, part) = self.pages_of(source, limits), divmod(self.lengths[source], limits.page_size)
        self._release(pages[:0], wanted=int(part > 0))
        self.table[target, : pages.size] = pages
        self.ref_counts[pages[:whole]] += 1
        self.starts[target], self.lengths[target] = self.starts[source], self.lengths[source]
        return self._own_copy(target, whole, part, limits) if part else None

    def _release(self, pages: np.ndarray, wanted: int) -> None:
        """Lets go of `pages`, provided that `wanted` ones are then free."""
        pages, counts = np.unique(pages, return_counts=True)
        freed, top = pages[self.ref_counts[pages] == counts], int(self.status[FREE_COUNT])
        if wanted > top + freed.size:
            raise ValueError(
                f"the cache is full: this needs {wanted:d} more of its {self.ref_counts.size} pages, and "
                f"{top + freed.size} are free. Free a sequence, or make the cache with more pages"
            )
        self.ref_counts[pages] -= counts
        self.free_pages[top : top + freed.size] = freed[::-1]
        self.status[FREE_COUNT] += freed.size

    def _take(self, count: int) -> np.ndarray:
        self.status[FREE_COUNT] -= count
        pages = self.free_pages[self.status[FREE_COUNT] :][:count][::-1]
        self.ref_counts[pages] = 1
        return pages

    def slots(self, sequence: int | np.ndarray, tokens: np.ndarray, limits: Limits) -> np.ndarray:
        """Where those tokens lie, counted as in `Moves`."""
        entries, rows = np.divmod(tokens, limits.page_size)
        return self.table[sequence, entries].astype(np.int64) * limits.page_size + rows

    def _own_copy(self, sequence: int, entry: int, rows: int, limits: Limits) -> Moves:
        """Replaces a shared page by a new one, which is to get its first rows."""
        tokens = entry * limits.page_size + np.arange(rows)[None]
        sources = self.slots(sequence, tokens, limits)
        self.table[sequence, entry] = self._take(1)[0]
        return Moves(sources, self.slots(sequence, tokens, limits))
