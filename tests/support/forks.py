"""A cache whose sequences share prefixes."""

import numpy as np

import attnkit
from attnkit.verify import accuracy
from support.asserts import assert_meets
from support.inputs import host, on

KV_HEADS = 2


def forked_cache(dtype, device, forks=3, dim=32, size=1.0, **settings):
    """A group of forks, a lone sequence, and a second group whose last two have nothing of their own. Also a query."""
    rng, count = np.random.default_rng(0), forks + 4
    cache = attnkit.KVCache(count, KV_HEADS, dim, 400, dtype=dtype, device=device, **settings)

    def append(sequence, tokens):
        k, v = rng.standard_normal((2, 1, KV_HEADS, tokens, dim)).astype(dtype)
        cache.append(*on(device, k, v), sequences=[sequence])

    for first, end, tokens in ((0, forks, 150), (forks, forks + 1, 70), (forks + 1, count, 96)):
        append(first, tokens)
        for sequence in range(first + 1, end):
            cache.fork(first, sequence)
    for sequence in range(count - 2):
        append(sequence, 1 + 7 * sequence % 40)
    return cache, (size * rng.standard_normal((count, 4, 1, dim))).astype(dtype)


def assert_attends_to_what_it_holds(cache, q, sequences=None, **options):
    chosen = list(range(len(q))) if sequences is None else sequences
    results = [host(x) for x in cache.attend(*on("gpu", q[chosen]), sequences=sequences, return_lse=True, **options)]
    for i, sequence in enumerate(chosen):
        k, v = map(host, cache.read(sequence))
        assert_meets(accuracy.expect(q[sequence], k, v, **options), [x[i] for x in results])
