"""What the two kernels for `indices` share: the panels of a list's queries, and the blocks of its keys.

A list serves `index_queries` queries in each of `packed_heads` heads. If those queries would leave most of a vector's
lanes empty, a panel has `panel_heads` heads side by side. A *place* is where a list lies: (sequence, first head, first
query).

The listed keys are gathered into blocks. A *run* is some neighbouring keys in a block, which come from one entry.
"""

from typing import Any

import numpy as np

from attnkit.cpu.common.panels import row_address
from attnkit.cpu.common.tasks import sequence_at
from attnkit.cpu.intrinsics import jit
from attnkit.cpu.intrinsics.pointers import advance, at_address, call
from attnkit.cpu.intrinsics.vector import HOST, as_scalars
from attnkit.cpu.simd import key_range

VECTOR_BYTES = HOST.vector_bytes


@jit.inline
def panel_count(job: Any, queries: int) -> int:
    """For a list with that many queries."""
    return -(-job.packed_heads // job.panel_heads) * -(-queries // job.panel_queries)


@jit.inline
def panel_rows(job: Any, place: Any, queries: int, panel: int) -> tuple[int, int, int, int]:
    """A panel's first head, its heads, its first query, and its queries in each head."""
    (_, head, first), (across, down) = place, divmod(panel, -(-queries // job.panel_queries))
    heads = min(job.panel_heads, job.packed_heads - across * job.panel_heads)
    top = down * job.panel_queries
    return head + across * job.panel_heads, heads, first + top, min(job.panel_queries, queries - top)


@jit.inline
def _is_seen(job: Any, place: Any, queries: int, first_key: int, keys: int) -> bool:
    (seq, first_head, first), sequence = place, sequence_at(job, place[0])
    for head in range(first_head, first_head + job.packed_heads):
        context = job.args, job.batch_origin + seq, job.head_origin + head
        if key_range(
            call(job.keys_seen, (*context, sequence.q_pos + first, queries, sequence.kv_pos + first_key, keys))
        )[1]:
            return True
    return False


@jit.inline
def next_block(job: Any, scratch: int, place: Any, queries: int, cursor: Any) -> tuple[tuple[int, int], int, int, bool]:
    """Lists the runs of the next block, leaving out those that are hidden. `cursor` is (entry, key within that).

    It gives the new cursor, the runs, their keys, and whether the hooks must look at them. The last block has no keys.
    """
    (seq, head, first), (position, done), sequence = place, cursor, sequence_at(job, place[0])
    entries = at_address(
        row_address(job.indices, seq, head // job.heads_per_index, first // job.index_queries), np.int32
    )
    table, runs, keys, needs_hooks = at_address(scratch + job.runs_at, np.int64), 0, 0, job.has_variant != 0
    end = sequence.kv_length
    if job.causal:
        end = min(end, sequence.q_pos + first + queries - sequence.kv_pos)
    while position < job.index_count and keys < job.block_kv:
        start = entries[position] * job.index_keys + done
        left = min(job.index_keys - done, end - start) if entries[position] >= 0 else 0
        count = min(left, job.block_kv - keys)
        position, done = (position, done + count) if count < left else (position + 1, 0)
        if count > 0 and (not job.has_variant or _is_seen(job, place, queries, start, count)):
            table[3 * runs], table[3 * runs + 1], table[3 * runs + 2] = keys, start, count
            runs, keys = runs + 1, keys + count
            needs_hooks |= job.causal != 0 and sequence.kv_pos + start + count - 1 > sequence.q_pos + first
    return (position, done), runs, keys, needs_hooks


@jit.inline
def run_at(job: Any, scratch: int, run: int) -> tuple[int, int, int]:
    """Where it starts in the block, where it starts in the sequence, and its keys."""
    table = advance(at_address(scratch + job.runs_at, np.int64), 3 * run)
    return table[0], table[1], table[2]


@jit.inline
def run_as_tile(job: Any, scratch: int, run: int, seq: int, head: int, first: int, queries: int) -> Any:
    """The bytes by which a run's scores lie after the block's, and the run as the hooks' `tile` and as `pairs`."""
    (offset, start, keys), sequence = run_at(job, scratch, run), sequence_at(job, seq)
    context = job.args, job.batch_origin + seq, job.head_origin + head
    tile = *context, sequence.q_pos + first, queries, sequence.kv_pos + start, keys
    return offset * VECTOR_BYTES, tile, (sequence.q_start + first, queries, sequence.kv_start + start, keys)


@jit.inline
def copy_lanes(target: Any, to_lane: int, source: Any, from_lane: int, lanes: int, vectors: int) -> None:
    """The hooks take one head, with its first query on lane 0. So each of a panel's heads is moved there, and back."""
    for i in range(vectors):
        for lane in range(lanes):
            as_scalars(advance(target, i))[to_lane + lane] = as_scalars(advance(source, i))[from_lane + lane]
