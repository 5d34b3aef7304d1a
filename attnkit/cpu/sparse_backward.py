"""The backward pass on the keys that `indices` list. Read `simd_backward.py` and `sparse.py` first.

Any list may add to any key, so the lists of a key head are dealt out to a few *shards*. Each shard is one task, and has
a copy of d_k and d_v to itself. The host adds those up, so each sum has the same order for any number of threads.
"""

from typing import Any

import numpy as np

from attnkit.core.problem import FIND_LARGEST
from attnkit.cpu.common.backward_panels import add_to_keys, clear_key_sums, finish_panel, panel_at, start_panel
from attnkit.cpu.common.panels import copy_rows
from attnkit.cpu.common.record import SPARSE_BACKWARD_JOB_TYPE
from attnkit.cpu.common.tasks import clear, is_cancelled, sequence_at, take_tasks
from attnkit.cpu.index_lists import VECTOR_BYTES, copy_lanes, next_block, panel_count, panel_rows, run_as_tile, run_at
from attnkit.cpu.intrinsics import jit, pointers
from attnkit.cpu.intrinsics.pointers import advance, at_address
from attnkit.cpu.intrinsics.vector import as_scalars, filled, vectors_at
from attnkit.cpu.simd import multiply
from attnkit.cpu.simd_backward import differentiate_scores
from attnkit.utils.once import once

ROW_STATS = 3  # vectors, which lie just before the planes for one head


@jit.inline
def differentiate_block(job: Any, scratch: int, seq: int, rows: Any, row: Any, block: Any, scalar: Any) -> None:
    """`differentiate_scores` for each head of a panel and each run of a block, if the hooks must see those."""
    (first_head, heads, first, queries), (runs, keys, needs_hooks) = rows, block
    moves = needs_hooks and heads > 1
    base, batch = scratch + job.one_head_at if moves else scratch, 0 if job.packed else seq
    its_row = vectors_at(base - ROW_STATS * VECTOR_BYTES, scalar) if moves else row
    for h in range(heads if needs_hooks else 1):
        if moves:
            copy_lanes(its_row, 0, row, h * queries, queries, ROW_STATS)
            for plane in (0, job.d_scores_at):
                copy_lanes(
                    vectors_at(base + plane, scalar), 0, vectors_at(scratch + plane, scalar), h * queries, queries, keys
                )
        for run in range(runs if needs_hooks else 1):
            offset, tile, pairs = run_as_tile(job, scratch, run, seq, first_head + h, first, queries)
            if not needs_hooks:  # then all the keys go as one run, placed before the queries
                context, q_pos = tile[:3], tile[3]
                tile, pairs = (*context, q_pos, queries, q_pos - keys, keys), (pairs[0], queries, 0, keys)
            differentiate_scores(job, base + offset, its_row, tile, (batch, first_head + h, pairs), scalar)
        if moves:
            for plane in (0, job.d_scores_at):
                copy_lanes(
                    vectors_at(scratch + plane, scalar), h * queries, vectors_at(base + plane, scalar), 0, queries, keys
                )


@jit.inline
def differentiate(job: Any, scratch: int, place: Any, first_panel: int, shard: int, scalar: Any) -> None:
    """Up to `task_panels` panels of one list, against all of its keys."""
    (seq, head, first), sequence = place, sequence_at(job, place[0])
    batch, kv_head, queries = (
        0 if job.packed else seq,
        head // job.group,
        min(job.index_queries, sequence.q_length - first),
    )
    scores, d_scores = vectors_at(scratch, scalar), vectors_at(scratch + job.d_scores_at, scalar)
    k, v = at_address(scratch + job.keys_at, scalar), at_address(scratch + job.values_at, scalar)
    count, one = min(job.task_panels, panel_count(job, queries) - first_panel), filled(scores, 1)
    for i in range(count):
        its_head, heads, top, rows = panel_rows(job, place, queries, first_panel + i)
        start_panel(job, scratch, i * job.lanes, (batch, its_head, sequence.q_start + top, rows), heads, scalar)

    cursor = 0, 0
    while not is_cancelled(job):
        cursor, runs, keys, needs_hooks = next_block(job, scratch, place, queries, cursor)
        if keys == 0:
            break
        for run in range(runs):
            offset, start, length = run_at(job, scratch, run)
            row, skipped = sequence.kv_start + start, offset * job.pitch
            copy_rows(job.read_rows, job.k, batch, kv_head, row, length, job.dim, advance(k, skipped), job.pitch)
            copy_rows(job.read_rows, job.v, batch, kv_head, row, length, job.v_dim, advance(v, skipped), job.pitch)
        for i in range(count):
            (q, d_out, d_q, stats), its_rows = (
                panel_at(job, scratch, i * job.lanes, scalar),
                panel_rows(job, place, queries, first_panel + i),
            )
            multiply(scores, None, keys, k, job.pitch, 1, q, job.dim)
            multiply(d_scores, None, keys, v, job.pitch, 1, d_out, job.v_dim)
            differentiate_block(job, scratch, seq, its_rows, stats, (runs, keys, needs_hooks), scalar)
            multiply(d_q, one, job.dim, k, 1, job.pitch, d_scores, keys)
            for column in range(job.dim_vectors + job.v_dim_vectors):
                factors = as_scalars(d_scores if column < job.dim_vectors else scores)
                source = advance(vectors_at(scratch + job.rows_at, scalar), column * job.block_q + i * job.lanes)
                acc = advance(vectors_at(scratch + job.dkv_acc_at, scalar), column * job.padded_keys)
                multiply(acc, one, keys, factors, job.lanes, 1, source, its_rows[1] * its_rows[3])
        for run in range(runs):
            offset, start, length = run_at(job, scratch, run)
            copy = kv_head * job.shards + shard
            add_to_keys(job, scratch + offset * VECTOR_BYTES, batch, copy, sequence.kv_start + start, length, scalar)
        clear_key_sums(job, scratch, keys, scalar)

    for i in range(count if job.phase != FIND_LARGEST else 0):
        its_head, heads, top, rows = panel_rows(job, place, queries, first_panel + i)
        finish_panel(job, scratch, i * job.lanes, (batch, its_head, sequence.q_start + top, rows), heads, scalar)


@once
def worker(acc_dtype: np.dtype) -> Any:
    """`work(job_address, thread)`. Tasks are numbered by sequence, by key head and by shard."""
    scalar = acc_dtype.type

    def work(job_address: int, thread: int) -> int:
        job = pointers.record_at(job_address, SPARSE_BACKWARD_JOB_TYPE)
        scratch, kv_heads = job.scratch + thread * job.scratch_per_thread, job.heads // job.group
        clear(scratch, job.rows_at)
        while True:
            heads, shard = divmod(take_tasks(job, 1), job.shards)
            seq, kv_head = divmod(heads, kv_heads)
            if seq >= job.sequences:
                return 0
            length, turn = sequence_at(job, seq).q_length, 0
            for head in range(kv_head * job.group, (kv_head + 1) * job.group, job.packed_heads):
                for first in range(0, length, job.index_queries):
                    for panel in range(0, panel_count(job, min(job.index_queries, length - first)), job.task_panels):
                        if turn % job.shards == shard and not is_cancelled(job):
                            differentiate(job, scratch, (seq, head, first), panel, shard, scalar)
                        turn += 1

    return jit.c_function(work, pointers.signature(2), f"sparse_backward_{acc_dtype}")
