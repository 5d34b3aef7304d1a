"""Split-KV decoding: a few queries against many keys, at the speed of memory.

`simd.py` puts queries on a vector's lanes, and one query would leave them empty. Here the lanes run along what is long.
Products have a lane per column, so keys and values are read in place, and the softmax has a lane per key.

The queries of all the heads that share a key head are a task's *rows*, so each key is read once. There are too few
heads to keep every core busy, so the keys are split as well, and a second phase merges the splits. Their size is fixed:
a result does not depend on the number of threads, or on the other sequences.
"""

import math
from typing import Any

import numpy as np

from attnkit.cpu.common.decode_products import BLOCK_KV, TILE, add_values, find_scores
from attnkit.cpu.common.masks import mask_hides_all
from attnkit.cpu.common.pages import copy_keys, list_addresses
from attnkit.cpu.common.panels import OUT, ROW_MAX, ROW_SUM, copy_rows, end_row, row_address
from attnkit.cpu.common.record import DECODE_JOB_TYPE
from attnkit.cpu.common.tasks import clear, sequence_at, sequence_of, take_tasks, task_count
from attnkit.cpu.intrinsics import jit, pointers
from attnkit.cpu.intrinsics.pointers import address_of, advance, at_address, call
from attnkit.cpu.intrinsics.vector import (
    as_scalars,
    as_vectors,
    exp,
    filled,
    max_lane,
    maximum,
    multiply_add,
    sum_of_lanes,
    vectors_at,
)
from attnkit.cpu.simd import key_range
from attnkit.utils.once import once

SPLIT_KEYS, MAX_ROWS = 2048, 64
ATTEND, MERGE = range(2)


@jit.inline
def split_count(kv_length: Any) -> Any:
    return np.maximum(1, (kv_length + SPLIT_KEYS - 1) // SPLIT_KEYS)


@jit.inline
def _partial(job: Any, task: int, row: int, scalar: Any) -> Any:
    """A row's partial result over one split: a vector each for its maximum and its sum, and then its output."""
    vectors = vectors_at(job.partials, scalar)
    return advance(vectors, (task * job.block_q + row) * (OUT + (job.v_dim + job.lanes - 1) // job.lanes))


@jit.inline
def _list_rows(job: Any, tensor: Any, scales: int, block: Any, columns: int, buffer: Any, rows: Any) -> None:
    """Lists the addresses of a block's rows. Those that are not whole vectors of `acc_dtype` are copied first."""
    size, (_, _, _, count) = job.acc_bytes, block
    if job.input_bytes == size == tensor.column_stride and columns % job.lanes == 0:
        list_addresses(job, tensor, block, rows, BLOCK_KV)
    else:
        copy_keys(job, tensor, scales, block, columns, buffer)
        for row in range(BLOCK_KV):
            rows[row] = address_of(buffer) + min(row, count - 1) * job.pitch * size


@jit.inline
def _online_softmax(
    job: Any, scratch: int, weights: Any, partial: Any, row_tile: Any, coords: Any, scalar: Any
) -> None:
    """Turns one row's dot products into weights, and rescales its partial result if its maximum has grown."""
    (_, _, _, q_pos, _, kv_pos, keys), scores = row_tile, as_vectors(weights)
    vectors, bias, mask = (keys + job.lanes - 1) // job.lanes, scratch + job.bias_at, scratch + job.mask_at
    if job.score_scale != 1:
        for i in range(vectors):
            scores[i] = scores[i] * filled(scores, job.score_scale)
    for read, tensor, buffer in ((job.read_bias, job.bias, bias), (job.read_mask, job.mask, mask)):
        if read:
            batch, head, row, column = coords
            start = row_address(tensor, batch, head, row) + column * tensor.column_stride
            call(read, (start, 0, tensor.column_stride, 1, keys, buffer, 0))
    if job.edit_scores:
        call(job.edit_scores, (address_of(weights), bias, mask, *row_tile))
    visible = max(0, min(keys, q_pos + 1 - kv_pos)) if job.causal else keys
    for key in range(visible, vectors * job.lanes):
        weights[key] = -np.inf

    new_max = partial[ROW_MAX]
    for i in range(vectors):
        new_max = maximum(scores[i], new_max)
    new_max, from_block = filled(scores, max_lane(new_max)), filled(scores, 0)
    for i in range(vectors):
        scores[i] = exp(scores[i] - new_max)
        from_block = from_block + scores[i]
    correction = exp(partial[ROW_MAX] - new_max)
    partial[ROW_MAX], partial[ROW_SUM] = new_max, multiply_add(partial[ROW_SUM], correction, from_block)
    for i in range(OUT, OUT + (job.v_dim + job.lanes - 1) // job.lanes):
        partial[i] = partial[i] * correction
    if job.drop_weights:
        call(job.drop_weights, (address_of(weights), *row_tile))


@jit.inline
def attend(job: Any, scratch: int, task: int, seq: int, kv_head: int, rows: Any, split: int, scalar: Any) -> None:
    """The first phase: some rows of one key head against one split of its keys.

    Row `r` of a key head is query `r % q_length` of its `r // q_length`th query head.
    """
    sequence, batch, (first_row, row_count) = sequence_at(job, seq), 0 if job.packed else seq, rows
    queries, first_head = sequence.q_length, kv_head * job.group
    weights, q = at_address(scratch, scalar), at_address(scratch + job.panels_at, scalar)
    columns = (job.v_dim + job.lanes - 1) // job.lanes
    for row in range(row_count):
        head, query = divmod(first_row + row, queries)
        q_row, partial = advance(q, row * job.pitch), _partial(job, task, row, scalar)
        copy_rows(job.read_rows, job.q, batch, first_head + head, sequence.q_start + query, 1, job.dim, q_row, 0)
        for d in range(job.dim):
            q_row[d] *= scalar(job.q_scale)
        for i in range(OUT + columns):
            partial[i] = filled(partial, job.lowest if i == ROW_MAX else 0)

    k, zero = at_address(scratch + job.lists_at, np.int64), np.int64(0)
    v, next_k, next_v = advance(k, 0 if job.v_in_k else BLOCK_KV), advance(k, 2 * BLOCK_KV), advance(k, 3 * BLOCK_KV)
    kv_end = min(sequence.kv_length, (split + 1) * SPLIT_KEYS)
    for j in range(split * SPLIT_KEYS, kv_end, BLOCK_KV):
        first, end = BLOCK_KV, 0
        for head in range(first_row // queries, (first_row + row_count - 1) // queries + 1):
            context = job.args, job.batch_origin + seq, job.head_origin + first_head + head
            tile = sequence.q_pos, queries, sequence.kv_pos + j, min(BLOCK_KV, kv_end - j)
            start, count = key_range(call(job.keys_seen, context + tile))
            pairs = sequence.q_start, queries, sequence.kv_start + j + start, count
            if count and not mask_hides_all(job, batch, first_head + head, pairs):
                first, end = min(first, start), max(end, start + count)
        if end == 0:
            continue
        keys, kv_row = end - first, sequence.kv_start + j + first
        block = seq, kv_head, kv_row, keys
        _list_rows(job, job.k, job.k_scales, block, job.dim, at_address(scratch + job.keys_at, scalar), k)
        if not job.v_in_k:
            _list_rows(job, job.v, job.v_scales, block, job.v_dim, at_address(scratch + job.values_at, scalar), v)
        left = sequence.kv_length - j - BLOCK_KV
        if left > 0:
            block = seq, kv_head, sequence.kv_start + j + BLOCK_KV, min(left, BLOCK_KV)
        list_addresses(job, job.k, block, next_k, BLOCK_KV)
        list_addresses(job, job.v, block, next_v, BLOCK_KV)
        ahead = (next_k, job.dim * job.input_bytes, zero, zero), (next_v, job.v_dim * job.input_bytes, zero, zero)

        for top in range(0, row_count, TILE):
            ahead = find_scores(weights, advance(q, top * job.pitch), job.pitch, k, keys, job.dim, ahead)
            for row in range(top, min(top + TILE, row_count)):
                head, query = divmod(first_row + row, queries)
                context = job.args, job.batch_origin + seq, job.head_origin + first_head + head
                row_tile = (*context, sequence.q_pos + query, 1, sequence.kv_pos + j + first, keys)
                coords = batch, first_head + head, sequence.q_start + query, kv_row
                partial = _partial(job, task, row, scalar)
                _online_softmax(
                    job, scratch, advance(weights, (row - top) * BLOCK_KV), partial, row_tile, coords, scalar
                )
            out = advance(_partial(job, task, top, scalar), OUT)
            ahead = add_values(out, OUT + columns, min(TILE, row_count - top), weights, v, keys, columns, ahead)


@jit.inline
def merge(job: Any, scratch: int, task: int, seq: int, kv_head: int, rows: Any, scalar: Any) -> None:
    """The second phase: merges the splits from `task` on, in float64, and writes the rows and their padding."""
    sequence, batch, (first_row, row_count) = sequence_at(job, seq), 0 if job.packed else seq, rows
    result, acc = at_address(scratch + job.keys_at, scalar), at_address(scratch + job.values_at, np.float64)
    splits = range(task, task + split_count(sequence.kv_length))
    for row in range(row_count):
        head, query = divmod(first_row + row, sequence.q_length)
        head, row_max, total = kv_head * job.group + head, scalar(job.lowest), 0.0
        for split in splits:
            row_max = max(row_max, max_lane(_partial(job, split, row, scalar)[ROW_MAX]))
        for d in range(job.v_dim):
            acc[d] = 0
        for split in splits:
            partial = _partial(job, split, row, scalar)
            rescale = math.exp(np.float64(max_lane(partial[ROW_MAX])) - row_max)
            total += rescale * sum_of_lanes(partial[ROW_SUM])
            out = as_scalars(advance(partial, OUT))
            for d in range(job.v_dim):
                acc[d] += rescale * out[d]
        factor = end_row(job, batch, head, sequence.q_start + query, row_max, total, scalar)
        for d in range(job.v_dim):
            result[d] = acc[d] * factor
        copy_rows(job.write_rows, job.out, batch, head, sequence.q_start + query, 1, job.v_dim, result, 0)

        if query == 0 and sequence.q_padded_length > sequence.q_length:
            start, count = sequence.q_start + sequence.q_length, sequence.q_padded_length - sequence.q_length
            for padding in range(start, start + count):
                end_row(job, batch, head, padding, scalar(job.lowest), 0.0, scalar)
            for d in range(job.v_dim):
                result[d] = 0
            copy_rows(job.write_rows, job.out, batch, head, start, count, job.v_dim, result, 0)


@once
def worker(acc_dtype: np.dtype) -> Any:
    """`work(job_address, thread)`, which takes tasks of one phase until none is left."""
    scalar = acc_dtype.type

    def work(job_address: int, thread: int) -> int:
        job = pointers.record_at(job_address, DECODE_JOB_TYPE)
        seq, total, scratch = 0, task_count(job), job.scratch + thread * job.scratch_per_thread
        if job.phase == ATTEND:
            clear(scratch, job.scratch_per_thread)  # rows are padded with these zeros
        while True:
            task = take_tasks(job, 1)
            if task >= total:
                return 0
            seq = sequence_of(job, task, seq)
            sequence = sequence_at(job, seq)
            row_block, split = divmod(task - sequence.first_task, split_count(sequence.kv_length))
            all_rows = job.group * sequence.q_length
            kv_head, row_block = divmod(row_block, (all_rows + MAX_ROWS - 1) // MAX_ROWS)
            rows = row_block * MAX_ROWS, min(MAX_ROWS, all_rows - row_block * MAX_ROWS)
            if job.phase == ATTEND:
                attend(job, scratch, task, seq, kv_head, rows, split, scalar)
            elif split == 0:
                merge(job, scratch, task, seq, kv_head, rows, scalar)

    return jit.c_function(work, pointers.signature(2), f"decode_{acc_dtype}")
