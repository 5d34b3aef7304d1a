"""The statistics of the weights, on the vector kernel of `simd.py`. A task goes through its keys twice.

The first pass finds each row's maximum m, the sum of exp(s - m), and the *moment*, the sum of exp(s - m) * (s - m).
The entropy is then log(sum) - moment / sum. The second pass knows the weights, and adds them up for each key. Many
tasks add to one key, so they add integers, whose sum does not depend on the order.
"""

import math
from typing import Any

import numpy as np

from attnkit.cpu.common.pages import copy_keys
from attnkit.cpu.common.panels import OUT, ROW_MAX, ROW_SUM, end_row, panel_at, start_panel
from attnkit.cpu.common.record import STATS_JOB_TYPE
from attnkit.cpu.common.tasks import clear, next_rows, sequence_at
from attnkit.cpu.intrinsics import jit, pointers
from attnkit.cpu.intrinsics.pointers import advance, at_address, call, fetch_and_add
from attnkit.cpu.intrinsics.vector import as_scalars, exp, filled, sum_of_lanes, times_unless_zero, vectors_at
from attnkit.cpu.simd import multiply, prepare_scores, running_max
from attnkit.cpu.walk import next_block, rows_of_one_list, trimmed
from attnkit.utils.once import once

MOMENT = OUT  # in a panel's state
FACTOR = ROW_SUM  # after the first pass: it turns exp(s - m) into a weight


@jit.inline
def add_to_rows(scores: Any, keys: int, state: Any) -> None:
    new_max, total, moment = running_max(scores, keys, state), filled(scores, 0), filled(scores, 0)
    for key in range(keys):
        below = scores[key] - new_max
        weight = exp(below)
        total, moment = total + weight, moment + times_unless_zero(weight, below)
    shift = state[ROW_MAX] - new_max
    correction = exp(shift)
    earlier = state[ROW_SUM] * correction
    state[MOMENT] = state[MOMENT] * correction + times_unless_zero(earlier, shift) + moment
    state[ROW_MAX], state[ROW_SUM] = new_max, earlier + total


@jit.inline
def finish_rows(job: Any, state: Any, target: Any, unpadded: int, scalar: Any) -> None:
    """Writes a panel's rows, and leaves its factors. `target` is (batch, head, first row, rows)."""
    batch, head, first, rows = target
    maxima, sums = as_scalars(advance(state, ROW_MAX)), as_scalars(advance(state, ROW_SUM))
    for lane in range(rows):
        has_keys = lane < unpadded and sums[lane] != 0
        row_max, row_sum = (maxima[lane], sums[lane]) if has_keys else (scalar(job.lowest), scalar(0))
        factor = end_row(job, batch, head, first + lane, row_max, row_sum, scalar)
        entropy, share = 0.0, row_sum * factor  # of the weight, that the keys have
        if has_keys and share != 0:
            entropy = -share * math.log(factor) - as_scalars(advance(state, MOMENT))[lane] * factor
            if job.sinks and share < 1:
                entropy -= (1 - share) * math.log1p(-share)
        index = (batch * job.heads + head) * job.q_len + first + lane
        at_address(job.entropy, scalar)[index] = 0 if entropy < 0 else entropy
        at_address(job.max_scores, scalar)[index] = row_max + 0 * row_sum if has_keys else -np.inf  # NaN if that is
        sums[lane] = factor if has_keys else 0
    for lane in range(rows, job.lanes):
        sums[lane] = 0


@jit.inline
def add_to_keys(job: Any, scores: Any, keys: int, state: Any, limbs: Any, key_mass: Any) -> None:
    for key in range(keys):
        rest = job.one * sum_of_lanes(times_unless_zero(state[FACTOR], exp(scores[key] - state[ROW_MAX])))
        if rest != rest:
            key_mass[key] = np.nan
            continue
        for limb in range(job.limb_count):
            whole = np.rint(rest)
            limbs[key * job.limb_count + limb] += np.int64(whole)
            rest = (rest - whole) * job.one


@jit.inline
def summarise(job: Any, scratch: int, seq: int, head: int, q_begin: int, rows: int, scalar: Any) -> None:
    """Up to `block_q` rows of one head, which share a list, against all of their keys."""
    sequence, batch, lanes = sequence_at(job, seq), 0 if job.packed else seq, job.lanes
    queries, q_row = max(0, min(rows, sequence.q_length - q_begin)), sequence.q_start + q_begin
    scores, panels = vectors_at(scratch, scalar), vectors_at(scratch + job.panels_at, scalar)
    k, limbs = at_address(scratch + job.keys_at, scalar), at_address(scratch + job.limbs_at, np.int64)
    first_mass = ((seq if job.page_size else batch) * job.heads + head) * job.kv_len + sequence.kv_start
    for i in range(0, rows, lanes):
        start_panel(job, panel_at(job, panels, i // lanes), batch, head, q_row + i, max(0, min(lanes, queries - i)), k)

    for knows_weights in (False, True):
        cursor = 0, 0
        while True:
            cursor, start, keys = next_block(job, (seq, head, q_begin, queries), cursor)
            if keys == 0:
                break
            copy_keys(job, job.k, job.k_scales, (seq, head // job.group, sequence.kv_start + start, keys), job.dim, k)
            for i in range(0, queries, lanes):
                first, tile, pairs = trimmed(job, (seq, head, q_begin + i, min(lanes, queries - i)), start, keys)
                if tile[-1] == 0:
                    continue
                q, _, state = panel_at(job, panels, i // lanes)
                multiply(scores, None, tile[-1], advance(k, (first - start) * job.pitch), job.pitch, 1, q, job.dim)
                prepare_scores(job, scratch, batch, head, pairs, scalar)
                call(job.edit_scores, (scratch, scratch + job.bias_at, scratch + job.mask_at, *tile))
                if knows_weights:
                    key_mass = advance(at_address(job.key_mass, scalar), first_mass + first)
                    add_to_keys(
                        job, scores, tile[-1], state, advance(limbs, (first - start) * job.limb_count), key_mass
                    )
                else:
                    add_to_rows(scores, tile[-1], state)
            for i in range(keys * job.limb_count if knows_weights else 0):
                fetch_and_add(
                    advance(at_address(job.limbs, np.int64), (first_mass + start) * job.limb_count + i), limbs[i]
                )
                limbs[i] = 0
        for i in range(0, 0 if knows_weights else rows, lanes):
            target = batch, head, q_row + i, min(lanes, rows - i)
            finish_rows(job, panel_at(job, panels, i // lanes)[2], target, queries - i, scalar)


@once
def worker(acc_dtype: np.dtype) -> Any:
    """`work(job_address, thread)`, which takes tasks until none is left."""
    scalar = acc_dtype.type

    def work(job_address: int, thread: int) -> int:
        job = pointers.record_at(job_address, STATS_JOB_TYPE)
        scratch, claim = job.scratch + thread * job.scratch_per_thread, (0, 0, 0)
        clear(scratch, job.panels_at)
        while True:
            claim, head, q_begin, rows = next_rows(job, claim)
            if rows == 0:
                return 0
            while rows:
                count = rows_of_one_list(job, q_begin, rows)
                summarise(job, scratch, claim[0], head, q_begin, count, scalar)
                q_begin, rows = q_begin + count, rows - count

    return jit.c_function(work, pointers.signature(2), f"stats_{acc_dtype}")
