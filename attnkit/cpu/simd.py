"""cpu.simd: packed layouts and register-blocked vectors.

Removes: the loads and stores around each multiply-add, and the calls to exp. Queries sit on the lanes of a
vector, a *panel* of them at a time. Scores (one vector per key) and the output (one per column) are then
both sums of scalar * vector, and six such sums stay in registers while each loaded vector is used six times.
The softmax works lane by lane, with no sum across a vector. Blocks of keys and values are first copied into
compact buffers, which is also where 16-bit inputs are widened.
Next limit: one core.
"""

import functools
from typing import Any

import numpy as np

from attnkit.cpu import jit, pointers
from attnkit.cpu.panels import OUT, ROW_MAX, ROW_SUM, copy_rows, finish_panel, panel_at, set_aside, start_panel
from attnkit.cpu.pointers import address_of, advance, at_address, call, fetch_and_add
from attnkit.cpu.record import JOB_TYPE, TAKEN_AT
from attnkit.cpu.vector import add_outer_product, as_vectors, exp, filled, lane_count, maximum, multiply_add

_BLOCKS_PER_SUM = 32
_LEAST_QUERIES = 64  # in a task


@jit.inline
def _multiply_block(sums: Any, result: Any, keep: Any, a: Any, across: int, along: int, b: Any, depth: int) -> int:
    for four in range(depth >> 2):  # unrolled, so that less of the time goes on counting
        t = 4 * four
        sums = add_outer_product(sums, advance(a, t * along), across, b[t])
        sums = add_outer_product(sums, advance(a, (t + 1) * along), across, b[t + 1])
        sums = add_outer_product(sums, advance(a, (t + 2) * along), across, b[t + 2])
        sums = add_outer_product(sums, advance(a, (t + 3) * along), across, b[t + 3])
    for t in range(depth & ~3, depth):
        sums = add_outer_product(sums, advance(a, t * along), across, b[t])
    # The block is summed apart from `result`: one running sum would drift over very many keys.
    for i in range(len(sums)):
        result[i] = sums[i] if keep is None else multiply_add(result[i], keep, sums[i])
    return len(sums)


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
def online_softmax(scores: Any, keys: int, totals: Any) -> Any:
    """Turns scores into weights. Returns the factor by which the output so far must shrink."""
    new_max = totals[ROW_MAX]
    for key in range(keys):
        new_max = maximum(scores[key], new_max)
    # Two keys at a time, because each exp is one long chain of dependent instructions.
    scores[keys], from_block = filled(scores, -np.inf), filled(scores, 0)
    for key in range(0, keys, 2):
        first, second = exp(scores[key] - new_max), exp(scores[key + 1] - new_max)
        scores[key], scores[key + 1] = first, second
        from_block = from_block + (first + second)
    correction = exp(totals[ROW_MAX] - new_max)
    totals[ROW_MAX] = new_max
    totals[ROW_SUM] = multiply_add(totals[ROW_SUM], correction, from_block)
    return correction


@jit.inline
def attend(job: Any, scratch: int, batch: int, head: int, q_begin: int, queries: int, scalar: Any) -> None:
    """Up to `block_q` queries of one head, against all of their keys."""
    scores, panels = as_vectors(at_address(scratch, scalar)), as_vectors(at_address(scratch + job.panels_at, scalar))
    k, v = at_address(scratch + job.keys_at, scalar), at_address(scratch + job.values_at, scalar)
    lanes, kv_head = lane_count(scores), head // job.group
    b, h = job.batch_origin + batch, job.head_origin + head
    positions = at_address(job.first_positions, np.int64)
    q_pos, kv_pos = positions[batch] + q_begin, positions[job.batch + batch]

    for i in range(0, queries, lanes):
        panel = panel_at(job, panels, i // lanes)
        start_panel(job, panel, batch, head, q_begin + i, min(lanes, queries - i), k)

    for j in range(0, job.kv_len, job.block_kv):
        if j > 0 and j // job.block_kv % _BLOCKS_PER_SUM == 0:
            for i in range(0, queries, lanes):
                set_aside(job, panel_at(job, panels, i // lanes))
        block_keys = call(job.keys_seen, (b, h, q_pos, queries, kv_pos + j, min(job.block_kv, job.kv_len - j)))
        if block_keys == 0:
            continue
        copy_rows(job.read_rows, job.k, batch, kv_head, j, block_keys, job.dim, k, job.pitch)
        copy_rows(job.read_rows, job.v, batch, kv_head, j, block_keys, job.v_dim, v, job.pitch)
        for i in range(0, queries, lanes):
            rows = min(lanes, queries - i)
            keys = call(job.keys_seen, (b, h, q_pos + i, rows, kv_pos + j, block_keys))
            if keys == 0:
                continue
            q, _, totals = panel_at(job, panels, i // lanes)
            multiply(scores, None, keys, k, job.pitch, 1, q, job.dim)
            if job.score_scale != 1:
                for key in range(keys):
                    scores[key] = scores[key] * filled(scores, job.score_scale)
            call(job.edit_scores, (address_of(scores), b, h, q_pos + i, rows, kv_pos + j, keys))
            correction = online_softmax(scores, keys, totals)
            multiply(advance(totals, OUT), correction, job.v_dim, v, 1, job.pitch, scores, keys)

    for i in range(0, queries, lanes):
        panel = panel_at(job, panels, i // lanes)
        finish_panel(job, panel, batch, head, q_begin + i, min(lanes, queries - i), k, scalar)


@functools.cache
def worker(sums: np.dtype) -> Any:
    """`work(job_address, thread)`, which takes tasks until none is left. Any number may run at once."""
    scalar = sums.type

    def work(job_address: int, thread: int) -> int:
        job = pointers.record_at(job_address, JOB_TYPE)
        taken, per_head = at_address(job_address + TAKEN_AT, np.int64), (job.q_len + job.lanes - 1) // job.lanes
        total, scratch = job.batch * job.heads * per_head, job.scratch + thread * job.scratch_per_thread
        for i in range(job.panels_at // 8):  # the spare rows are read, and stale subnormal numbers are slow
            at_address(scratch, np.int64)[i] = 0
        while True:
            # Long tasks spread the cost of packing. They shrink towards the end, so that threads finish together.
            size = job.block_q // job.lanes
            if job.threads > 1:
                share = (total - fetch_and_add(taken, 0)) // (3 * job.threads)
                size = min(size, max(share, _LEAST_QUERIES // job.lanes, 1))
            first = fetch_and_add(taken, size)
            end = min(first + size, total)
            if first >= total:
                return 0
            while first < end:
                # A head's panels are counted from its last: under a causal mask those see the most keys.
                head, done = divmod(first, per_head)
                count = min(end - first, per_head - done)
                q_begin = (per_head - done - count) * job.lanes
                queries = min(count * job.lanes, job.q_len - q_begin)
                attend(job, scratch, head // job.heads, head % job.heads, q_begin, queries, scalar)
                first += count

    return jit.c_function(work, pointers.signature(2), sums.name)
