"""The backward pass on vectors and on every core. `naive_backward.py` has the formulas.

All five products are `simd.multiply`. Scores, `d_weights` and `d_q` have a lane per query, as in the forward pass.
`d_k` and `d_v` sum over queries, so they have a lane per column instead.

A task takes a chunk of queries against a chunk of keys, and adds to the gradients of both. Tasks go in rounds, within
which no two share a chunk. So nothing is locked, and each sum has the same order for any number of threads.
"""

from typing import Any

import numpy as np

from attnkit.core.problem import FIND_LARGEST
from attnkit.cpu.common.backward_panels import (
    DELTA,
    LSE_HI,
    LSE_LO,
    add_to_keys,
    clear_key_sums,
    finish_panel,
    panel_at,
    start_chunk,
)
from attnkit.cpu.common.masks import mask_hides_all
from attnkit.cpu.common.panels import SPARE_ROWS, copy_rows
from attnkit.cpu.common.record import BACKWARD_JOB_TYPE
from attnkit.cpu.common.tasks import clear, sequence_at, sequence_of, take_tasks, task_count
from attnkit.cpu.intrinsics import jit, pointers
from attnkit.cpu.intrinsics.pointers import address_of, advance, at_address, call
from attnkit.cpu.intrinsics.vector import as_scalars, exp, filled, lane_count, times_unless_zero, vectors_at
from attnkit.cpu.simd import key_range, multiply, prepare_scores
from attnkit.utils.once import once

GROUP = 64  # queries that go into `d_k` and `d_v` together; a multiple of any vector's lanes


@jit.inline
def chunk_rows(length: int) -> int:
    """The rows in a chunk. Long chunks spread the cost of packing, but a short sequence needs several to share out."""
    return 512 if length > 1024 else 256


@jit.inline
def differentiate_scores(job: Any, scratch: int, row: Any, tile: Any, coords: Any, scalar: Any) -> None:
    """Turns dot products into weights, and the weights' gradients into those of the dot products."""
    scores, d_scores = vectors_at(scratch, scalar), vectors_at(scratch + job.d_scores_at, scalar)
    factors, planes = vectors_at(scratch + job.factors_at, scalar), scratch + job.planes_at
    bias, mask, keys, (batch, head, pairs) = scratch + job.bias_at, scratch + job.mask_at, tile[-1], coords
    prepare_scores(job, scratch, batch, head, pairs, scalar)
    if job.find_derivatives:
        call(job.find_derivatives, (scratch, bias, planes, job.plane_bytes, *tile))
    call(job.edit_scores, (scratch, bias, mask, *tile))
    if job.drop_weights:
        for key in range(keys):
            factors[key] = filled(scores, job.dropout_rescale)
        call(job.drop_weights, (address_of(factors), *tile))
        for key in range(keys):
            d_scores[key] = d_scores[key] * factors[key]

    lse_hi, lse_lo, delta = row[LSE_HI], row[LSE_LO], row[DELTA]
    for key in range(keys):
        scores[key] = exp(scores[key] - lse_hi - lse_lo)
        d_scores[key] = scores[key] * (d_scores[key] - delta)

    if job.add_param_grads:
        call(job.add_param_grads, (address_of(job), planes, address_of(d_scores), batch, head, *pairs))
    if job.has_derivative:
        derivatives = vectors_at(planes + job.plane_bytes, scalar)
        for key in range(keys):
            d_scores[key] = times_unless_zero(d_scores[key], derivatives[key])  # a hidden pair's may be NaN
    if job.drop_weights:
        for key in range(keys):
            scores[key] = scores[key] * factors[key]


@jit.inline
def differentiate_group(job: Any, scratch: int, group: int, tile: Any, coords: Any, first: int, scalar: Any) -> None:
    """The products for the queries from `group` on in their chunk, and the keys from `first` on in their block."""
    scores, d_scores = vectors_at(scratch, scalar), vectors_at(scratch + job.d_scores_at, scalar)
    # Those two again for the whole group, with each key's panels side by side.
    weights, d_dots = vectors_at(scratch + job.weights_at, scalar), vectors_at(scratch + job.d_dots_at, scalar)
    context, (q_pos, queries, kv_pos, group_keys), (batch, head, q_row, kv_row) = tile[:3], tile[3:], coords
    lanes, one = lane_count(scores), filled(scores, 1)
    panels = GROUP // lanes

    for i in range(0, queries, lanes):
        count = min(lanes, queries - i)
        start, keys = key_range(call(job.keys_seen, (*context, q_pos + i, count, kv_pos, group_keys)))
        if keys:
            q, d_out, d_q, row = panel_at(job, scratch, group + i, scalar)
            k = advance(at_address(scratch + job.keys_at, scalar), (first + start) * job.pitch)
            v = advance(at_address(scratch + job.values_at, scalar), (first + start) * job.pitch)
            multiply(scores, None, keys, k, job.pitch, 1, q, job.dim)
            multiply(d_scores, None, keys, v, job.pitch, 1, d_out, job.v_dim)
            pairs = q_row + i, count, kv_row + start, keys
            panel_tile = *context, q_pos + i, count, kv_pos + start, keys
            differentiate_scores(job, scratch, row, panel_tile, (batch, head, pairs), scalar)
            multiply(d_q, one, job.dim, k, 1, job.pitch, d_scores, keys)
        for key in range(group_keys + SPARE_ROWS):
            index, seen = key * panels + i // lanes, start <= key < start + keys
            weights[index] = scores[key - start] if seen else filled(scores, 0)
            d_dots[index] = d_scores[key - start] if seen else filled(scores, 0)

    # The columns of q and then those of d_out, a vector's worth at a time, give those of d_k and then d_v.
    for column in range(job.dim_vectors + job.v_dim_vectors):
        factors = as_scalars(d_dots if column < job.dim_vectors else weights)
        rows = advance(vectors_at(scratch + job.rows_at, scalar), column * job.block_q + group)
        acc = advance(vectors_at(scratch + job.dkv_acc_at, scalar), column * job.padded_keys + first)
        multiply(acc, one, group_keys, factors, GROUP, 1, rows, queries)


@jit.inline
def differentiate(job: Any, scratch: int, seq: int, head: int, q_begin: int, kv_begin: int, scalar: Any) -> None:
    """One chunk of queries of one head of sequence `seq`, against one chunk of its keys."""
    sequence, batch, kv_head = sequence_at(job, seq), 0 if job.packed else seq, head // job.group
    queries = min(chunk_rows(sequence.q_length), sequence.q_length - q_begin)
    kv_end = min(kv_begin + chunk_rows(sequence.kv_length), sequence.kv_length)
    context = job.args, job.batch_origin + seq, job.head_origin + head
    q_row, q_pos = sequence.q_start + q_begin, sequence.q_pos + q_begin
    k, v = at_address(scratch + job.keys_at, scalar), at_address(scratch + job.values_at, scalar)

    started = False
    for j in range(kv_begin, kv_end, job.block_kv):
        seen = call(job.keys_seen, (*context, q_pos, queries, sequence.kv_pos + j, min(job.block_kv, kv_end - j)))
        first, block_keys = key_range(seen)
        kv_row, kv_pos = sequence.kv_start + j + first, sequence.kv_pos + j + first
        if block_keys == 0 or mask_hides_all(job, batch, head, (q_row, queries, kv_row, block_keys)):
            continue
        if not started:
            start_chunk(job, scratch, batch, head, q_row, queries, scalar)
            started = True
        copy_rows(job.read_rows, job.k, batch, kv_head, kv_row, block_keys, job.dim, k, job.pitch)
        copy_rows(job.read_rows, job.v, batch, kv_head, kv_row, block_keys, job.v_dim, v, job.pitch)
        for i in range(0, queries, GROUP):
            count = min(GROUP, queries - i)
            first, keys = key_range(call(job.keys_seen, (*context, q_pos + i, count, kv_pos, block_keys)))
            if keys and not mask_hides_all(job, batch, head, (q_row + i, count, kv_row + first, keys)):
                tile = *context, q_pos + i, count, kv_pos + first, keys
                coords = batch, head, q_row + i, kv_row + first
                differentiate_group(job, scratch, i, tile, coords, first, scalar)
        add_to_keys(job, scratch, batch, kv_head, kv_row, block_keys, scalar)
        clear_key_sums(job, scratch, block_keys, scalar)

    if started and job.phase != FIND_LARGEST:
        for i in range(0, queries, job.lanes):
            finish_panel(job, scratch, i, (batch, head, q_row + i, min(job.lanes, queries - i)), 1, scalar)


@once
def worker(acc_dtype: np.dtype) -> Any:
    """`work(job_address, thread)`, which takes tasks of one round until none is left."""
    scalar = acc_dtype.type

    def work(job_address: int, thread: int) -> int:
        job = pointers.record_at(job_address, BACKWARD_JOB_TYPE)
        seq, total, scratch = 0, task_count(job), job.scratch + thread * job.scratch_per_thread
        clear(scratch, job.rows_at)  # accumulators start at 0, and stale subnormal numbers in spare rows are slow
        while True:
            task = take_tasks(job, 1)
            if task >= total:
                return 0
            seq = sequence_of(job, task, seq)
            sequence = sequence_at(job, seq)
            q_rows, kv_rows = chunk_rows(sequence.q_length), chunk_rows(sequence.kv_length)
            per_head, kv_chunks = -(-sequence.q_length // q_rows), -(-sequence.kv_length // kv_rows)
            q_chunks = job.group * per_head  # that share these keys
            if job.round < max(q_chunks, kv_chunks):
                # Each chunk of the side with fewer has a task, and in every round its partner is the next one.
                kv_head, fixed = divmod(task - sequence.first_task, min(q_chunks, kv_chunks))
                moving = (fixed + job.round) % max(q_chunks, kv_chunks)
                q_chunk, kv_chunk = (moving, fixed) if q_chunks >= kv_chunks else (fixed, moving)
                head = kv_head * job.group + q_chunk // per_head
                differentiate(job, scratch, seq, head, q_chunk % per_head * q_rows, kv_chunk * kv_rows, scalar)

    return jit.c_function(work, pointers.signature(2), f"backward_{acc_dtype}")
