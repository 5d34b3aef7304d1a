"""Random runs of a `KVCache` against plain lists."""

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from support.asserts import assert_meets, assert_same_bits
from support.inputs import host, on
from support.params import F16, both_devices

import attnkit
from attnkit.cache import gpu
from attnkit.cache.tokens import Batch
from attnkit.verify import accuracy

COUNT, MAX_LENGTH, ROWS, DIM = 3, 24, 9, 32
AMPLE_PAGES = COUNT * (MAX_LENGTH + 1)
numbers = st.integers(0, COUNT - 1)


class Runs(RuleBasedStateMachine):
    """Each list holds (k, v, page) for all of a sequence's tokens. A page is an object, or None once recycled."""

    device = "cpu"

    @initialize(
        page_size=st.sampled_from([1, 3, 4]),
        pages=st.integers(4, 16) | st.just(AMPLE_PAGES),
        window=st.sampled_from([None, 0, 5]),
    )
    def start(self, page_size, pages, window):
        self.page_size, self.pages, self.left = page_size, pages, window
        self.window = None if window is None else (window, 0)
        sizes = {"pages": pages, "page_size": page_size, "window": self.window}
        self.cache = attnkit.KVCache(COUNT, 1, DIM, MAX_LENGTH, dtype=F16, device=self.device, **sizes)
        for pool in self.cache._store.pools:
            pool.pages.fill(np.nan)
        self.lists, self.generator = [[] for _ in range(COUNT)], np.random.default_rng(0)

    def pages_in(self, lists):
        return len({page for tokens in lists for _, _, page in tokens} - {None})

    def with_own_last_page(self, tokens):
        whole, page = len(tokens) - len(tokens) % self.page_size, object()
        return tokens[:whole] + [(k, v, page) for k, v, _ in tokens[whole:]]

    def attempt(self, action, changed, allowed=True):
        lists = [changed.get(number, tokens) for number, tokens in enumerate(self.lists)]
        if allowed and self.pages_in(lists) <= self.pages:
            action()
            self.lists = lists
            return True
        with pytest.raises(ValueError, match="is full" if allowed else "max_length|must be|must keep"):
            action()
        return False

    @rule(counts=st.dictionaries(numbers, st.integers(0, ROWS), min_size=1))
    def append_and_attend(self, counts):
        q, k, v = self.generator.standard_normal((3, len(counts), 1, ROWS, DIM)).astype(F16)
        changed, allowed = {}, True
        for b, (number, count) in enumerate(counts.items()):
            tokens = self.lists[number]
            unseen = 0 if self.left is None or not count else max(0, len(tokens) - self.left)
            allowed &= not count or len(tokens) - unseen + count <= MAX_LENGTH
            if self.pages == AMPLE_PAGES:  # then a window recycles only what it has no room for
                unseen = min(unseen, max(0, len(tokens) + count - MAX_LENGTH))
            stale = unseen - unseen % self.page_size
            changed[number] = tokens = [(*token[:2], None) for token in tokens[:stale]] + tokens[stale:]
            for row in range(count):
                tokens.append((k[b, 0, row], v[b, 0, row], tokens[-1][2] if len(tokens) % self.page_size else object()))
        which, lengths = list(counts), list(counts.values())
        if not self.attempt(lambda: self.append(*on(self.device, k, v), which, lengths), changed, allowed):
            return
        out = host(self.cache.attend(*on(self.device, q), sequences=which, q_lengths=lengths))
        for b, (number, count) in enumerate(counts.items()):
            expected = accuracy.expect(
                q[b, 0, :count], *self.arrays(self.lists[number]), causal=True, window=self.window
            )
            assert_meets(expected, [out[b, 0, :count]])
            assert (out[b, 0, count:] == 0).all()

    def append(self, k, v, which, lengths):
        self.cache.append(k, v, sequences=which, lengths=lengths)

    @rule(number=numbers, fewer=st.integers(-1, 12))
    def truncate(self, number, fewer):
        tokens = self.lists[number]
        length, recycled = len(tokens) - fewer, sum(page is None for _, _, page in tokens)
        allowed = 0 <= length <= len(tokens) and (not length or not recycled or length >= recycled + self.left)
        self.attempt(
            lambda: self.cache.truncate(number, length), {number: self.with_own_last_page(tokens[:length])}, allowed
        )

    @rule(number=numbers, dropped=st.sets(st.integers(0, MAX_LENGTH), min_size=1))
    def keep(self, number, dropped):
        tokens = self.lists[number]
        start = sum(page is None for _, _, page in tokens)
        kept = [i for i in range(len(tokens) - start) if i not in dropped]
        first_moved = next((i for i, source in enumerate(kept) if source != i), len(kept))
        left = tokens[: start + first_moved - first_moved % self.page_size] if kept else []
        for i in kept[len(left) - start :] if kept else ():
            left.append((*tokens[start + i][:2], left[-1][2] if len(left) % self.page_size else object()))
        allowed = not (start and kept) or len(kept) >= self.left
        self.attempt(lambda: self.cache.keep(number, kept), {number: left}, allowed)

    @rule(number=numbers)
    def free(self, number):
        self.attempt(lambda: self.cache.free(number), {number: []})

    @rule(source=numbers, copy=numbers)
    def fork(self, source, copy):
        tokens = self.with_own_last_page(self.lists[source])
        self.attempt(lambda: self.cache.fork(source, copy), {copy: tokens}, not self.lists[copy])

    def arrays(self, tokens):
        return [np.array([token[i] for token in tokens], F16).reshape(-1, DIM) for i in range(2)]

    @invariant()
    def holds_what_the_lists_do(self):
        assert self.cache.lengths.tolist() == list(map(len, self.lists))
        assert self.cache.free_pages == self.pages - self.pages_in(self.lists)
        assert not self.cache.append_failed
        for number, tokens in enumerate(self.lists):
            wanted = self.arrays([token for token in tokens if token[2]])
            for found, values in zip(self.cache.read(number), wanted, strict=True):
                assert_same_bits(found[0], values)


class RunsAsIfReplayed(Runs):
    """The GPU alone decides whether an append fits, as it must in a graph."""

    device = "gpu"

    def append(self, k, v, which, lengths):
        store = self.cache._store
        store._was_captured = True
        append = gpu.Append(
            store.manager, store.limits, np.array(which), Batch(len(which), k.shape[2], np.array(lengths))
        )
        append.allocate()
        append.write(store.pools, [k, v])
        if self.cache.append_failed:
            self.cache.append_failed = False
            raise ValueError("it is full, or past max_length")


QUICK = settings(max_examples=40, stateful_step_count=30)


@both_devices
def test_against_plain_lists(device):
    run_state_machine_as_test(type("Runs", (Runs,), {"device": device}), settings=QUICK)


@pytest.mark.gpu
def test_the_gpus_own_bookkeeping_against_plain_lists():
    run_state_machine_as_test(RunsAsIfReplayed, settings=QUICK)
