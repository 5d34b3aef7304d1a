"""The Jacobian-vector product on the vector kernel of `simd.py`. With t for a tangent, and p for the weights:

    t_score = scale * (t_q . k + q . t_k), times the derivative of any variant's score
    t_lse   = sum of p * t_score
    t_out   = sum of (p * t_score) * v + p * t_v, less t_lse * out

So there is a second softmax state, whose sum is that of `p * t_score`. It is rescaled with the first.
"""

from typing import Any

import numpy as np

from attnkit.cpu.common.pages import copy_keys
from attnkit.cpu.common.panels import OUT, ROW_MAX, ROW_SUM, end_row, kahan_flush, panel_at, start_panel, write_results
from attnkit.cpu.common.record import JVP_JOB_TYPE
from attnkit.cpu.common.tasks import clear, next_rows, sequence_at
from attnkit.cpu.intrinsics import jit, pointers
from attnkit.cpu.intrinsics.pointers import address_of, advance, at_address, call
from attnkit.cpu.intrinsics.vector import as_scalars, filled, multiply_add, times_unless_zero, vectors_at
from attnkit.cpu.simd import BLOCKS_PER_FLUSH, multiply, online_softmax, prepare_scores
from attnkit.cpu.walk import next_block, rows_of_one_list, trimmed
from attnkit.utils.once import once


@jit.inline
def panel_of(job: Any, scratch: int, row: int, scalar: Any) -> Any:
    return panel_at(job, vectors_at(scratch + job.panels_at, scalar), row // job.lanes)


@jit.inline
def block_of(job: Any, scratch: int, first_key: int, scalar: Any) -> Any:
    """The buffers of keys and of values, from that one on."""
    k, v = at_address(scratch + job.keys_at, scalar), at_address(scratch + job.values_at, scalar)
    return advance(k, first_key * job.pitch), advance(v, first_key * job.pitch)


@jit.inline
def attend_tile(job: Any, t_job: Any, scratch: int, row: int, first_key: int, coords: Any, scalar: Any) -> None:
    """Adds some keys to a panel's two states, in six products. `row` and `first_key` count within the buffers."""
    (q, _, state), (t_q, _, t_state) = panel_of(job, scratch, row, scalar), panel_of(t_job, scratch, row, scalar)
    (k, v), (t_k, t_v) = block_of(job, scratch, first_key, scalar), block_of(t_job, scratch, first_key, scalar)
    scores, t_scores = vectors_at(scratch, scalar), vectors_at(scratch + job.t_scores_at, scalar)
    (batch, head, pairs, tile), one = coords, filled(scores, 1)
    bias, planes, keys = scratch + job.bias_at, scratch + job.planes_at, tile[-1]

    multiply(scores, None, keys, k, job.pitch, 1, q, job.dim)
    multiply(t_scores, None, keys, k, job.pitch, 1, t_q, job.dim)
    multiply(t_scores, one, keys, t_k, job.pitch, 1, q, job.dim)
    prepare_scores(job, scratch, batch, head, pairs, scalar)
    if job.find_derivatives:
        call(job.find_derivatives, (scratch, bias, planes, job.plane_bytes, *tile))
        for key in range(keys):
            t_scores[key] = t_scores[key] * vectors_at(planes + job.plane_bytes, scalar)[key]
    call(job.edit_scores, (scratch, bias, scratch + job.mask_at, *tile))

    correction, from_block = online_softmax(scores, keys, state), filled(scores, 0)
    for key in range(keys):  # a hidden pair's derivative may be NaN
        t_scores[key] = times_unless_zero(scores[key], t_scores[key] * filled(scores, job.score_scale))
        from_block = from_block + t_scores[key]
    t_state[ROW_MAX], t_state[ROW_SUM] = state[ROW_MAX], multiply_add(t_state[ROW_SUM], correction, from_block)
    if job.drop_weights:
        call(job.drop_weights, (scratch, *tile))
        call(job.drop_weights, (address_of(t_scores), *tile))

    multiply(advance(state, OUT), correction, job.v_dim, v, 1, job.pitch, scores, keys)
    multiply(advance(t_state, OUT), correction, job.v_dim, v, 1, job.pitch, t_scores, keys)
    multiply(advance(t_state, OUT), one, job.v_dim, t_v, 1, job.pitch, scores, keys)


@jit.inline
def finish(job: Any, t_job: Any, scratch: int, row: int, target: Any, unpadded: int, scalar: Any) -> None:
    """Writes a panel's results and their tangents. `target` is (batch, head, first row, rows)."""
    panel, t_panel = panel_of(job, scratch, row, scalar), panel_of(t_job, scratch, row, scalar)
    kahan_flush(job, panel)
    kahan_flush(t_job, t_panel)
    (batch, head, first, rows), state, t_state = target, panel[1], t_panel[1]
    maxima, sums = as_scalars(advance(state, ROW_MAX)), as_scalars(advance(state, ROW_SUM))
    t_lse = as_scalars(advance(t_state, ROW_SUM))
    for lane in range(rows):
        factor = end_row(t_job, batch, head, first + lane, maxima[lane], sums[lane], scalar) / job.dropout_rescale
        t_lse[lane] = t_lse[lane] * factor if lane < unpadded else 0
        if job.t_lse:
            at_address(job.t_lse, scalar)[(batch * job.heads + head) * job.q_len + first + lane] = t_lse[lane]
    for column in range(OUT, OUT + job.v_dim):
        t_state[column] = t_state[column] - t_state[ROW_SUM] * state[column]
    t_state[ROW_SUM] = state[ROW_SUM]  # by which both are normalised
    buffer = at_address(scratch + job.keys_at, scalar)
    write_results(job, state, target, unpadded, buffer, 0, scalar)
    write_results(t_job, t_state, target, unpadded, buffer, 0, scalar)


@jit.inline
def attend(job: Any, t_job: Any, scratch: int, seq: int, head: int, q_begin: int, rows: int, scalar: Any) -> None:
    """Up to `block_q` rows of one head, which share a list, against all of their keys."""
    sequence, batch, lanes = sequence_at(job, seq), 0 if job.packed else seq, job.lanes
    queries, q_row = max(0, min(rows, sequence.q_length - q_begin)), sequence.q_start + q_begin
    buffer = at_address(scratch + job.keys_at, scalar)
    for i in range(0, rows, lanes):
        for each in (job, t_job):
            count = max(0, min(lanes, queries - i))
            start_panel(each, panel_of(each, scratch, i, scalar), batch, head, q_row + i, count, buffer)

    cursor, blocks_done = (0, 0), 0
    while True:
        cursor, start, keys = next_block(job, (seq, head, q_begin, queries), cursor)
        if keys == 0:
            break
        blocks_done += 1
        for each in (job, t_job):
            (k, v), block = (
                block_of(each, scratch, 0, scalar),
                (seq, head // job.group, sequence.kv_start + start, keys),
            )
            copy_keys(each, each.k, 0, block, job.dim, k)
            copy_keys(each, each.v, 0, block, job.v_dim, v)
            for i in range(0, queries if blocks_done % BLOCKS_PER_FLUSH == 0 else 0, lanes):
                kahan_flush(each, panel_of(each, scratch, i, scalar))
        for i in range(0, queries, lanes):
            first, tile, pairs = trimmed(job, (seq, head, q_begin + i, min(lanes, queries - i)), start, keys)
            if tile[-1]:
                attend_tile(job, t_job, scratch, i, first - start, (batch, head, pairs, tile), scalar)

    for i in range(0, rows, lanes):
        finish(job, t_job, scratch, i, (batch, head, q_row + i, min(lanes, rows - i)), queries - i, scalar)


@once
def worker(acc_dtype: np.dtype) -> Any:
    """`work(job_address, thread)`, which takes tasks until none is left."""
    scalar = acc_dtype.type

    def work(job_address: int, thread: int) -> int:
        job = pointers.record_at(job_address, JVP_JOB_TYPE)
        t_job = pointers.record_at(job.tangent_job, JVP_JOB_TYPE)
        scratch, claim = job.scratch + thread * job.scratch_per_thread, (0, 0, 0)
        clear(scratch, job.panels_at)
        while True:
            claim, head, q_begin, rows = next_rows(job, claim)
            if rows == 0:
                return 0
            while rows:
                count = rows_of_one_list(job, q_begin, rows)
                attend(job, t_job, scratch, claim[0], head, q_begin, count, scalar)
                q_begin, rows = q_begin + count, rows - count

    return jit.c_function(work, pointers.signature(2), f"jvp_{acc_dtype}")
