"""cpu.simd: packed layouts and register-blocked vectors.

Removes: the loads and stores around each multiply-add, and the calls to exp. Queries sit on the lanes of a
vector, a *panel* of them at a time. Scores (one vector per key) and the output (one per column) are then
both sums of scalar * vector, and six accumulators stay in registers while each loaded vector is used six times.
The softmax works lane by lane, with no sum across a vector. Blocks of keys and values are first copied into
compact buffers, which is also where 16-bit inputs are widened.
Next limit: one core.
"""

from typing import Any

import numpy as np

from attnkit.cpu.common.masks import mask_hides_all, mask_keeps_all
from attnkit.cpu.common.pages import copy_keys
from attnkit.cpu.common.panels import (
    OUT,
    ROW_MAX,
    ROW_SUM,
    copy_pairs,
    finish_panel,
    kahan_flush,
    panel_at,
    start_panel,
)
from attnkit.cpu.common.record import JOB_TYPE
from attnkit.cpu.common.tasks import clear, is_cancelled, next_rows, sequence_at
from attnkit.cpu.intrinsics import jit, pointers
from attnkit.cpu.intrinsics.pointers import advance, at_address, call
from attnkit.cpu.intrinsics.vector import add_outer_product, exp, filled, lane_count, maximum, multiply_add, vectors_at
from attnkit.utils.once import once

BLOCKS_PER_FLUSH = 32
_LOW_HALF = 2**32 - 1


@jit.inline
def _multiply_block(acc: Any, result: Any, keep: Any, a: Any, across: int, along: int, b: Any, depth: int) -> int:
    for four in range(depth >> 2):  # unrolled, so that less of the time goes on counting
        t = 4 * four
        acc = add_outer_product(acc, advance(a, t * along), across, b[t])
        acc = add_outer_product(acc, advance(a, (t + 1) * along), across, b[t + 1])
        acc = add_outer_product(acc, advance(a, (t + 2) * along), across, b[t + 2])
        acc = add_outer_product(acc, advance(a, (t + 3) * along), across, b[t + 3])
    for t in range(depth & ~3, depth):
        acc = add_outer_product(acc, advance(a, t * along), across, b[t])
    # The block is summed apart from `result`: one running sum would drift over very many keys.
    for i in range(len(acc)):
        result[i] = acc[i] if keep is None else multiply_add(result[i], keep, acc[i])
    return len(acc)


@jit.inline
def multiply(result: Any, keep: Any, rows: int, a: Any, across: int, along: int, b: Any, depth: int) -> None:
    """result[i] = result[i] * keep + sum over t of a[i * across + t * along] * b[t]. None keeps nothing."""
    zero = filled(b, 0)
    i = 0
    while i < rows:
        target, scalars = advance(result, i), advance(a, i * across)
        if rows - i in (1, 2, 3, 4, 7, 8):  # blocks of four finish these with less waste
            i += _multiply_block((zero, zero, zero, zero), target, keep, scalars, across, along, b, depth)
        else:
            i += _multiply_block((zero, zero, zero, zero, zero, zero), target, keep, scalars, across, along, b, depth)


@jit.inline
def running_max(scores: Any, keys: int, state: Any) -> Any:
    new_max = state[ROW_MAX]
    for key in range(keys):
        new_max = maximum(scores[key], new_max)
    return new_max


@jit.inline
def update_state(state: Any, new_max: Any, from_block: Any) -> Any:
    """Updates the running maximum and sum. Returns the factor by which the output so far must shrink."""
    correction = exp(state[ROW_MAX] - new_max)
    state[ROW_MAX] = new_max
    state[ROW_SUM] = multiply_add(state[ROW_SUM], correction, from_block)
    return correction


@jit.inline
def online_softmax(scores: Any, keys: int, state: Any) -> Any:
    """Turns scores into weights. Returns the factor by which the output so far must shrink."""
    new_max = running_max(scores, keys, state)
    # Two keys at a time, because each exp is one long chain of dependent instructions.
    scores[keys], from_block = filled(scores, -np.inf), filled(scores, 0)
    for key in range(0, keys, 2):
        first, second = exp(scores[key] - new_max), exp(scores[key + 1] - new_max)
        scores[key], scores[key + 1] = first, second
        from_block = from_block + (first + second)
    return update_state(state, new_max, from_block)


@jit.inline
def prepare_scores(job: Any, scratch: int, batch: int, head: int, pairs: Any, scalar: Any) -> None:
    """Scales the dot products, and lays the bias and the mask beside them. The backward pass must get the same bits."""
    scores, (_, _, _, keys) = vectors_at(scratch, scalar), pairs
    if job.score_scale != 1:
        for key in range(keys):
            scores[key] = scores[key] * filled(scores, job.score_scale)
    if job.read_bias:
        copy_pairs(job.read_bias, job.bias, batch, head, pairs, scratch + job.bias_at, job.lanes)
    if job.read_mask and mask_keeps_all(job, batch, head, pairs):
        for key in range(keys):
            vectors_at(scratch + job.mask_at, scalar)[key] = filled(scores, 1)
    elif job.read_mask:
        copy_pairs(job.read_mask, job.mask, batch, head, pairs, scratch + job.mask_at, job.lanes)


@jit.inline
def key_range(seen: int) -> tuple[int, int]:
    """The first key and the number of keys, from what `keys_seen` gives."""
    return seen >> 32, (seen & _LOW_HALF) - (seen >> 32)


@jit.inline
def attend_tile(job: Any, scratch: int, panel: Any, k: Any, v: Any, coords: Any, scalar: Any) -> None:
    """One step of the algorithm: adds some keys to a panel's softmax state. The two calls are a variant's hooks."""
    (q, _, state), (batch, head, pairs, tile) = panel, coords
    scores, (_, _, _, keys) = vectors_at(scratch, scalar), pairs
    multiply(scores, None, keys, k, job.pitch, 1, q, job.dim)
    prepare_scores(job, scratch, batch, head, pairs, scalar)
    call(job.edit_scores, (scratch, scratch + job.bias_at, scratch + job.mask_at, *tile))
    correction = online_softmax(scores, keys, state)
    if job.drop_weights:
        call(job.drop_weights, (scratch, *tile))
    multiply(advance(state, OUT), correction, job.v_dim, v, 1, job.pitch, scores, keys)


@jit.inline
def attend(job: Any, scratch: int, seq: int, head: int, q_begin: int, rows: int, scalar: Any) -> None:
    """Up to `block_q` rows of one head of sequence `seq`, against all of their keys."""
    panels = vectors_at(scratch + job.panels_at, scalar)
    k, v = at_address(scratch + job.keys_at, scalar), at_address(scratch + job.values_at, scalar)
    sequence, batch = sequence_at(job, seq), 0 if job.packed else seq
    lanes, kv_head = lane_count(panels), head // job.group
    queries = max(0, min(rows, sequence.q_length - q_begin))  # the other rows are padding
    context = job.args, job.batch_origin + seq, job.head_origin + head
    q_row, q_pos = sequence.q_start + q_begin, sequence.q_pos + q_begin

    for i in range(0, rows, lanes):
        panel = panel_at(job, panels, i // lanes)
        start_panel(job, panel, batch, head, q_row + i, max(0, min(lanes, queries - i)), k)

    blocks_done = 0
    for j in range(0, sequence.kv_length if queries else 0, job.block_kv):
        if is_cancelled(job):
            return
        kv_row, kv_pos = sequence.kv_start + j, sequence.kv_pos + j
        seen = call(job.keys_seen, (*context, q_pos, queries, kv_pos, min(job.block_kv, sequence.kv_length - j)))
        first, block_keys = key_range(seen)
        kv_row, kv_pos = kv_row + first, kv_pos + first
        if block_keys == 0 or mask_hides_all(job, batch, head, (q_row, queries, kv_row, block_keys)):
            continue
        if blocks_done > 0 and blocks_done % BLOCKS_PER_FLUSH == 0:
            for i in range(0, queries, lanes):
                kahan_flush(job, panel_at(job, panels, i // lanes))
        blocks_done += 1
        copy_keys(job, job.k, job.k_scales, (seq, kv_head, kv_row, block_keys), job.dim, k)
        copy_keys(job, job.v, job.v_scales, (seq, kv_head, kv_row, block_keys), job.v_dim, v)
        for i in range(0, queries, lanes):
            count = min(lanes, queries - i)
            first, keys = key_range(call(job.keys_seen, (*context, q_pos + i, count, kv_pos, block_keys)))
            tile, pairs = (*context, q_pos + i, count, kv_pos + first, keys), (q_row + i, count, kv_row + first, keys)
            if keys == 0 or mask_hides_all(job, batch, head, pairs):
                continue
            panel, skipped = panel_at(job, panels, i // lanes), first * job.pitch
            coords = batch, head, pairs, tile
            attend_tile(job, scratch, panel, advance(k, skipped), advance(v, skipped), coords, scalar)

    for i in range(0, rows, lanes):
        panel = panel_at(job, panels, i // lanes)
        finish_panel(job, panel, batch, head, q_row + i, min(lanes, rows - i), queries - i, k, scalar)


@once
def worker(acc_dtype: np.dtype) -> Any:
    """`work(job_address, thread)`, which takes tasks until none is left. Any number may run at once."""
    scalar = acc_dtype.type

    def work(job_address: int, thread: int) -> int:
        job = pointers.record_at(job_address, JOB_TYPE)
        scratch, claim = job.scratch + thread * job.scratch_per_thread, (0, 0, 0)
        clear(scratch, job.panels_at)  # the spare rows are read, and stale subnormal numbers are slow
        while True:
            claim, head, q_begin, rows = next_rows(job, claim)
            if rows == 0:
                return 0
            attend(job, scratch, claim[0], head, q_begin, rows, scalar)

    return jit.c_function(work, pointers.signature(2), acc_dtype.name)
