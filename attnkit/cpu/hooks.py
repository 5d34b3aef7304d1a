"""The one way for a mask or a change of scores to enter the vector kernel: two functions, called by address.

A variant therefore compiles in a moment, and the kernel only once. Both take a tile of queries and keys as
`(batch, head, first_q_pos, queries, first_kv_pos, keys)`.

- `keys_seen(*tile)` says how many of the tile's leading keys any of its queries might see. 0 skips the tile.
- `edit_scores(scores, *tile)` changes the scores in place: one vector per key, with a lane per query.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from attnkit.cpu import jit, pointers
from attnkit.cpu.pointers import at_address
from attnkit.cpu.vector import as_vectors, hide_first_lanes


class Hooks(NamedTuple):
    keys_seen: Any
    edit_scores: Any


@functools.cache
def diagonal(causal: bool, sums: np.dtype) -> Hooks:
    """For plain attention, and for a causal mask."""
    scalar = sums.type

    def keys_seen(batch: int, head: int, q_pos: int, queries: int, kv_pos: int, keys: int) -> int:
        return max(0, min(keys, q_pos + queries - kv_pos)) if causal else keys

    def edit_scores(address: int, batch: int, head: int, q_pos: int, queries: int, kv_pos: int, keys: int) -> int:
        if causal:
            scores = as_vectors(at_address(address, scalar))
            for key in range(max(0, q_pos + 1 - kv_pos), keys):
                scores[key] = hide_first_lanes(scores[key], kv_pos + key - q_pos)
        return 0

    build = f"{'causal' if causal else 'dense'}_{sums}"
    return Hooks(
        jit.c_function(keys_seen, pointers.signature(6), build),
        jit.c_function(edit_scores, pointers.signature(7), build),
    )
