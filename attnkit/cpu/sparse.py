"""The vector kernel of `simd.py` on the keys that `indices` list. Read index_lists.py first.

That kernel copies each block of keys into a buffer anyway, so gathering them costs it little more. The products and
the softmax then run on the whole block. Only the hooks, which need positions, go run by run.
"""

from typing import Any

import numpy as np

from attnkit.cpu.common.pages import copy_keys
from attnkit.cpu.common.panels import OUT, kahan_flush, panel_at, put_queries, reset_panel, scale_queries, write_results
from attnkit.cpu.common.record import SPARSE_JOB_TYPE
from attnkit.cpu.common.tasks import clear, is_cancelled, sequence_at, sequence_of, take_tasks, task_count
from attnkit.cpu.index_lists import copy_lanes, next_block, panel_count, panel_rows, run_as_tile, run_at
from attnkit.cpu.intrinsics import jit, pointers
from attnkit.cpu.intrinsics.pointers import advance, at_address, call
from attnkit.cpu.intrinsics.vector import vectors_at
from attnkit.cpu.simd import BLOCKS_PER_FLUSH, multiply, online_softmax, prepare_scores
from attnkit.utils.once import once


@jit.inline
def apply_hooks(job: Any, scratch: int, seq: int, rows: Any, block: Any, drops: bool, scalar: Any) -> None:
    """Turns a panel's dot products into scores, or if it `drops`, applies dropout to its weights."""
    (first_head, heads, first, pitch), (runs, keys) = rows, block
    queries, batch = min(pitch, sequence_at(job, seq).q_length - first), 0 if job.packed else seq
    base = scratch + job.one_head_at if heads > 1 else scratch
    for h in range(heads):
        if heads > 1:
            copy_lanes(vectors_at(base, scalar), 0, vectors_at(scratch, scalar), h * pitch, queries, keys)
        for run in range(runs):
            offset, tile, pairs = run_as_tile(job, scratch, run, seq, first_head + h, first, queries)
            scores = base + offset
            if drops:
                call(job.drop_weights, (scores, *tile))
            else:
                prepare_scores(job, scores, batch, first_head + h, pairs, scalar)
                call(job.edit_scores, (scores, scores + job.bias_at, scores + job.mask_at, *tile))
        if heads > 1:
            copy_lanes(vectors_at(scratch, scalar), h * pitch, vectors_at(base, scalar), 0, queries, keys)


@jit.inline
def attend(job: Any, scratch: int, place: Any, first_panel: int, scalar: Any) -> None:
    """Up to `task_panels` panels of one list, against all of its keys."""
    (seq, head, first), sequence = place, sequence_at(job, place[0])
    scores, panels, batch = (
        vectors_at(scratch, scalar),
        vectors_at(scratch + job.panels_at, scalar),
        0 if job.packed else seq,
    )
    k, v = at_address(scratch + job.keys_at, scalar), at_address(scratch + job.values_at, scalar)
    padded = min(job.index_queries, sequence.q_padded_length - first)
    queries = min(padded, sequence.q_length - first)  # the other rows are padding
    count = min(job.task_panels, panel_count(job, padded) - first_panel)

    for i in range(count):
        panel, (its_head, heads, top, rows) = panel_at(job, panels, i), panel_rows(job, place, padded, first_panel + i)
        reset_panel(job, panel)
        for h in range(heads):
            source = batch, its_head + h, sequence.q_start + top, max(0, min(rows, sequence.q_length - top))
            put_queries(job, panel[0], source, k, h * rows)
        scale_queries(job, panel[0])

    cursor, blocks_done = (0, 0), 0
    while queries > 0 and count > 0 and not is_cancelled(job):
        cursor, runs, keys, needs_hooks = next_block(job, scratch, place, queries, cursor)
        if keys == 0:
            break
        for run in range(runs):
            offset, start, length = run_at(job, scratch, run)
            block = seq, head // job.group, sequence.kv_start + start, length
            copy_keys(job, job.k, job.k_scales, block, job.dim, advance(k, offset * job.pitch))
            copy_keys(job, job.v, job.v_scales, block, job.v_dim, advance(v, offset * job.pitch))
        for i in range(count):
            panel, its_rows = panel_at(job, panels, i), panel_rows(job, place, padded, first_panel + i)
            if its_rows[2] >= sequence.q_length:
                continue
            if blocks_done > 0 and blocks_done % BLOCKS_PER_FLUSH == 0:
                kahan_flush(job, panel)
            q, _, state = panel
            multiply(scores, None, keys, k, job.pitch, 1, q, job.dim)
            if needs_hooks:
                apply_hooks(job, scratch, seq, its_rows, (runs, keys), False, scalar)
            else:
                prepare_scores(job, scratch, batch, head, (0, 0, 0, keys), scalar)
            correction = online_softmax(scores, keys, state)
            if job.drop_weights:
                apply_hooks(job, scratch, seq, its_rows, (runs, keys), True, scalar)
            multiply(advance(state, OUT), correction, job.v_dim, v, 1, job.pitch, scores, keys)
        blocks_done += 1

    for i in range(count):
        panel, (its_head, heads, top, rows) = panel_at(job, panels, i), panel_rows(job, place, padded, first_panel + i)
        kahan_flush(job, panel)
        for h in range(heads):
            target = batch, its_head + h, sequence.q_start + top, rows
            write_results(job, panel[1], target, sequence.q_length - top, k, h * rows, scalar)


@once
def worker(acc_dtype: np.dtype) -> Any:
    """`work(job_address, thread)`. A sequence's tasks are numbered by head, by list, and by part of the list."""
    scalar = acc_dtype.type

    def work(job_address: int, thread: int) -> int:
        job = pointers.record_at(job_address, SPARSE_JOB_TYPE)
        seq, total, scratch = 0, task_count(job), job.scratch + thread * job.scratch_per_thread
        parts = -(-panel_count(job, min(job.index_queries, job.q_len)) // job.task_panels)
        clear(scratch, job.panels_at)
        while True:
            task = take_tasks(job, 1)
            if task >= total:
                return 0
            seq = sequence_of(job, task, seq)
            sequence = sequence_at(job, seq)
            number, part = divmod(task - sequence.first_task, parts)
            heads, block = divmod(number, -(-sequence.q_padded_length // job.index_queries))
            place = seq, heads * job.packed_heads, block * job.index_queries
            attend(job, scratch, place, part * job.task_panels, scalar)

    return jit.c_function(work, pointers.signature(2), f"sparse_{acc_dtype}")
