"""cpu.parallel in bfloat16 on AMX: the loop of simd.py, with both products on the matrix unit.

Queries stay on the lanes, so the softmax and every variant's hooks are the same. The unit's right operand has two
bfloat16 in each lane, so q and the weights are rounded into pairs. It reads its left one by rows, so v is transposed.
Next limit: exp, which takes longer than the products.
"""

from typing import Any

import numpy as np

from attnkit.cpu.common.masks import mask_hides_all
from attnkit.cpu.common.pages import copy_keys
from attnkit.cpu.common.panels import OUT, finish_panel, kahan_flush, panel_at, start_panel
from attnkit.cpu.common.record import JOB_TYPE
from attnkit.cpu.common.tasks import clear, is_cancelled, next_rows, sequence_at
from attnkit.cpu.intrinsics import jit, pointers
from attnkit.cpu.intrinsics.amx_tiles import DEPTH
from attnkit.cpu.intrinsics.pointers import address_of, advance, at_address, call
from attnkit.cpu.intrinsics.vector import HOST, exp, filled, load_vector, paired, transpose, vectors_at
from attnkit.cpu.simd import BLOCKS_PER_FLUSH, key_range, prepare_scores, running_max, update_state
from attnkit.utils.once import once

LANES = HOST.vector_bytes // 4
BLOCK_KV = 2 * LANES  # as pairs, a block of keys fills a square of LANES vectors


@jit.inline
def _whole_steps(count: int) -> int:
    return (count + DEPTH - 1) // DEPTH * DEPTH


@jit.inline
def _pair_queries(q: Any, dim: int) -> None:
    for d in range(0, _whole_steps(dim), 2):
        q[d // 2] = paired(q[d], q[d + 1]) if d < dim else filled(q, 0)


@jit.inline
def _narrow_keys(job: Any, wide: Any, keys: int, narrow: int) -> None:
    for key in range(keys):
        bits = at_address(address_of(advance(wide, key * job.pitch)), np.uint32)
        target = at_address(narrow + key * job.narrow_pitch, np.uint16)
        for d in range(job.dim):
            target[d] = bits[d] >> 16


@jit.inline
def _transpose_values(job: Any, wide: Any, keys: int, square: Any, transposed: Any) -> None:
    """Lays v out as a vector per column, padded with zeros: a weight of 0 times a stale NaN would be NaN."""
    for left in range(0, job.v_dim, LANES):
        for key in range(0, BLOCK_KV, 2):
            start, zero = address_of(advance(wide, key * job.pitch + left)), filled(square, 0)
            first = load_vector(square, start) if key < keys else zero
            square[key // 2] = paired(first, load_vector(square, start + 4 * job.pitch) if key + 1 < keys else zero)
        transpose(square, advance(transposed, left))


@jit.inline
def _softmax_into_pairs(scores: Any, keys: int, state: Any) -> Any:
    """As `simd.online_softmax`, but the weights are rounded, and padded with zeros to whole steps."""
    new_max = running_max(scores, keys, state)
    scores[keys], from_block = filled(scores, -np.inf), filled(scores, 0)
    for pair in range((keys + 1) // 2):
        first, second = exp(scores[2 * pair] - new_max), exp(scores[2 * pair + 1] - new_max)
        scores[pair], from_block = paired(first, second), from_block + (first + second)
    for pair in range((keys + 1) // 2, _whole_steps(keys) // 2):
        scores[pair] = filled(scores, 0)
    return update_state(state, new_max, from_block)


@jit.inline
def _attend(job: Any, scratch: int, seq: int, head: int, q_begin: int, rows: int) -> None:
    scores = vectors_at(scratch, np.float32)
    panels = vectors_at(scratch + job.panels_at, np.float32)
    wide, k, v = at_address(scratch + job.keys_at, np.float32), scratch + job.narrow_at, scratch + job.transposed_at
    sequence, batch, kv_head = sequence_at(job, seq), 0 if job.packed else seq, head // job.group
    queries = max(0, min(rows, sequence.q_length - q_begin))
    context = job.args, job.batch_origin + seq, job.head_origin + head
    q_row, q_pos = sequence.q_start + q_begin, sequence.q_pos + q_begin

    for i in range(0, rows, LANES):
        panel = panel_at(job, panels, i // LANES)
        start_panel(job, panel, batch, head, q_row + i, max(0, min(LANES, queries - i)), wide)
        _pair_queries(panel[0], job.dim)

    for j in range(0, sequence.kv_length if queries else 0, BLOCK_KV):
        if is_cancelled(job):
            return
        kv_row, kv_pos, block_keys = sequence.kv_start + j, sequence.kv_pos + j, min(BLOCK_KV, sequence.kv_length - j)
        if key_range(call(job.keys_seen, (*context, q_pos, queries, kv_pos, block_keys)))[1] == 0:
            continue
        if mask_hides_all(job, batch, head, (q_row, queries, kv_row, block_keys)):
            continue
        copy_keys(job, job.k, job.k_scales, (seq, kv_head, kv_row, block_keys), job.dim, wide)
        _narrow_keys(job, wide, block_keys, k)
        copy_keys(job, job.v, job.v_scales, (seq, kv_head, kv_row, block_keys), job.v_dim, wide)
        _transpose_values(job, wide, block_keys, scores, vectors_at(v, np.float32))
        for i in range(0, queries, LANES):
            count, panel = min(LANES, queries - i), panel_at(job, panels, i // LANES)
            first, keys = key_range(call(job.keys_seen, (*context, q_pos + i, count, kv_pos, block_keys)))
            if keys == 0 or mask_hides_all(job, batch, head, (q_row + i, count, kv_row + first, keys)):
                continue
            if j // BLOCK_KV % BLOCKS_PER_FLUSH == BLOCKS_PER_FLUSH - 1:
                kahan_flush(job, panel)
            q, _, state = panel
            first, keys = first - first % DEPTH, keys + first % DEPTH  # start on a whole step
            seen_keys, out, steps = k + first * job.narrow_pitch, advance(state, OUT), _whole_steps(keys)
            call(job.multiply, (scratch, 0, steps, seen_keys, job.narrow_pitch, address_of(q), _whole_steps(job.dim)))
            prepare_scores(job, scratch, batch, head, (q_row + i, count, kv_row + first, keys), np.float32)
            tile = *context, q_pos + i, count, kv_pos + first, keys
            call(job.edit_scores, (scratch, scratch + job.bias_at, scratch + job.mask_at, *tile))
            correction = _softmax_into_pairs(scores, keys, state)
            for column in range(job.v_dim):
                out[column] = out[column] * correction
            call(job.multiply, (address_of(out), 1, job.v_dim, v + 2 * first, 4 * LANES, scratch, steps))

    for i in range(0, rows, LANES):
        panel = panel_at(job, panels, i // LANES)
        finish_panel(job, panel, batch, head, q_row + i, min(LANES, rows - i), queries - i, wide, np.float32)


@once
def worker(acc_dtype: np.dtype) -> Any:
    def work(job_address: int, thread: int) -> int:
        job = pointers.record_at(job_address, JOB_TYPE)
        scratch, claim = job.scratch + thread * job.scratch_per_thread, (0, 0, 0)
        clear(scratch, job.panels_at)
        while True:
            claim, head, q_begin, rows = next_rows(job, claim)
            if rows == 0:
                return 0
            _attend(job, scratch, claim[0], head, q_begin, rows)

    return jit.c_function(work, pointers.signature(2))
