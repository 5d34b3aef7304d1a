"""The blocks of keys that some queries must visit, with or without `indices`, for the JVP and for the statistics.

A call without `indices` counts as one list for all queries, whose only entry has all the keys. A *place* is
(sequence, head, first query, queries), and those queries share a list.
"""

from typing import Any

import numpy as np

from attnkit.cpu.common.masks import mask_hides_all
from attnkit.cpu.common.panels import row_address
from attnkit.cpu.common.tasks import is_cancelled, sequence_at
from attnkit.cpu.intrinsics import jit
from attnkit.cpu.intrinsics.pointers import at_address, call
from attnkit.cpu.simd import key_range


@jit.inline
def rows_of_one_list(job: Any, first: int, rows: int) -> int:
    return min(rows, job.index_queries - first % job.index_queries)


@jit.inline
def trimmed(job: Any, place: Any, first_key: int, keys: int) -> tuple[int, Any, Any]:
    """Those of the keys that the queries might see: the first, and all as the hooks' `tile` and as `pairs`."""
    (seq, head, first, queries), sequence = place, sequence_at(job, place[0])
    context = job.args, job.batch_origin + seq, job.head_origin + head, sequence.q_pos + first, queries
    skipped, keys = key_range(call(job.keys_seen, (*context, sequence.kv_pos + first_key, keys)))
    first_key += skipped
    rows = sequence.q_start + first, queries, sequence.kv_start + first_key
    if keys and mask_hides_all(job, 0 if job.packed else seq, head, (*rows, keys)):
        keys = 0
    return first_key, (*context, sequence.kv_pos + first_key, keys), (*rows, keys)


@jit.inline
def next_block(job: Any, place: Any, cursor: Any) -> tuple[tuple[int, int], int, int]:
    """The new cursor, which is (entry, key within that), and the next block's first key and keys; 0 at the end."""
    (seq, head, first, queries), (position, done) = place, cursor
    entries = row_address(job.indices, seq, head // job.heads_per_index, first // job.index_queries)
    while queries > 0 and position < job.index_count and not is_cancelled(job):
        entry = at_address(entries, np.int32)[position] if job.indices.data else 0
        start = entry * job.index_keys + done
        count = min(job.block_kv, job.index_keys - done, sequence_at(job, seq).kv_length - start)
        if entry < 0 or count <= 0:
            position, done = position + 1, 0
            continue
        done += count
        start, tile, _ = trimmed(job, place, start, count)
        if tile[-1]:
            return (position, done), start, tile[-1]
    return (position, done), 0, 0
