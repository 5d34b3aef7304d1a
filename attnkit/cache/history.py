"""What each sequence was last given. It tells when the queries of an `attend` are padded, though it does not say so."""

import numpy as np

from attnkit.cache.tokens import Batch

Chosen = np.ndarray | slice  # some sequences' numbers, or ALL
ALL = slice(None)


class History:
    def __init__(self, sequences: int) -> None:
        self.rows = np.zeros(sequences, np.int64)  # of the arrays of its last append, padding included
        self._tokens = np.zeros(sequences, np.int64)  # that it took from them; 0 if only the GPU knows
        self._unattended = np.zeros(sequences, np.int64)  # its tokens since the attend before that append
        self._is_attended = np.zeros(sequences, bool)

    def append(self, chosen: Chosen, batch: Batch) -> None:
        counts = batch.counts() if batch.are_counted_on_host else 0
        self._unattended[chosen] = np.where(self._is_attended[chosen], 0, self._unattended[chosen]) + counts
        self._tokens[chosen], self._is_attended[chosen] = counts, False
        self.rows[chosen] = batch.rows

    def attend(self, chosen: Chosen) -> None:
        self._is_attended[chosen] = True

    def truncate(self, sequence: int, removed: int) -> None:
        for counts in (self._tokens, self._unattended):
            counts[sequence] = max(0, counts[sequence] - removed)

    def fork(self, source: int, target: int) -> None:
        for array in (self.rows, self._tokens, self._unattended, self._is_attended):
            array[target] = array[source]

    def fills(self, chosen: Chosen, queries: int) -> bool:
        """Whether each sequence's last append had a token for each query."""
        return queries <= 1 or bool((self._tokens[chosen] >= queries).all())

    def looks_padded(self, chosen: Chosen, queries: int, totals: np.ndarray | None) -> bool:
        """Whether `q` seems padded. `totals` are the sequences' lengths, if known; empty ones do not count."""
        used = slice(None) if totals is None else totals > 0
        rows, tokens, unattended = (x[chosen][used] for x in (self.rows, self._tokens, self._unattended))
        if totals is not None and (totals[used] < queries).any():
            return True
        if (tokens >= queries).all() or (unattended == queries).all():
            return False
        is_uneven = any(counts.min() < counts.max() <= queries for counts in (tokens, unattended))
        return is_uneven or bool(((rows >= queries) & (tokens < queries)).any())
