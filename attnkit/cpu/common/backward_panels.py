"""What a backward task packs before its products, and adds to the gradients after them."""

from typing import Any

import numpy as np

from attnkit.core.problem import FIND_LARGEST
from attnkit.cpu.common.panels import SPARE_ROWS, row_address
from attnkit.cpu.intrinsics import jit
from attnkit.cpu.intrinsics.pointers import address_of, advance, at_address, call
from attnkit.cpu.intrinsics.vector import add_unaligned, as_scalars, filled, lane_count, transpose, vectors_at

LSE_HI, LSE_LO, DELTA = range(3)  # a panel's row statistics, a vector each


@jit.inline
def panel_vectors(lanes: int, dim_vectors: int, v_dim_vectors: int) -> int:
    return lanes * (2 * dim_vectors + v_dim_vectors) + SPARE_ROWS + 3


@jit.inline
def panel_at(job: Any, scratch: int, query: int, scalar: Any) -> Any:
    """The panel that starts at `query` in its chunk: q, d_out and d_q, a vector per column, and the row statistics."""
    panels = vectors_at(scratch + job.panels_at, scalar)
    lanes = lane_count(panels)
    row = advance(panels, query // lanes * panel_vectors(lanes, job.dim_vectors, job.v_dim_vectors))
    q = advance(row, 3)
    return q, advance(q, lanes * job.dim_vectors), advance(q, lanes * (job.dim_vectors + job.v_dim_vectors)), row


@jit.inline
def start_chunk(job: Any, scratch: int, batch: int, head: int, first: int, queries: int, scalar: Any) -> None:
    for i in range(0, queries, job.lanes):
        start_panel(job, scratch, i, (batch, head, first + i, min(job.lanes, queries - i)), 1, scalar)


@jit.inline
def start_panel(job: Any, scratch: int, query: int, source: Any, heads: int, scalar: Any) -> None:
    """Packs q and d_out both ways: as rows, cut into vectors, and as a panel.

    `source` is (batch, head, first row, rows). If there are several `heads`, their rows follow each other on the lanes.
    """
    (batch, head, first, count), rows = source, vectors_at(scratch + job.rows_at, scalar)
    lanes, zero, (q, _, d_q, row) = lane_count(rows), filled(rows, 0), panel_at(job, scratch, query, scalar)
    for column in range(job.dim_vectors + job.v_dim_vectors):
        of_q, square = column < job.dim_vectors, advance(rows, column * job.block_q + query)
        tensor, left = (job.q, column * lanes) if of_q else (job.d_out, (column - job.dim_vectors) * lanes)
        width, strides = min(lanes, (job.dim if of_q else job.v_dim) - left), (tensor.row_stride, tensor.column_stride)
        for lane in range(0 if width < lanes else heads * count, lanes):
            square[lane] = zero
        for h in range(heads):
            start = row_address(tensor, batch, head + h, first) + left * tensor.column_stride
            call(job.read_rows, (start, *strides, count, width, address_of(advance(square, h * count)), lanes))
        if of_q:
            for lane in range(heads * count):
                square[lane] = square[lane] * filled(rows, job.q_scale)
        transpose(square, advance(q, column * lanes))
    for d in range(job.dim_vectors * lanes + SPARE_ROWS):
        d_q[d] = zero

    row[LSE_HI], row[LSE_LO], row[DELTA] = zero, filled(rows, np.inf), zero  # lanes with no query get weights of 0
    for h in range(heads):
        stats = advance(at_address(job.row_stats, scalar), (batch * job.heads + head + h) * job.q_len + first)
        for stat in range(3):
            for lane in range(count):
                as_scalars(advance(row, stat))[h * count + lane] = stats[stat * job.rows + lane]


@jit.inline
def add_rows(tensor: Any, start: int, rows: int, width: int, source: Any, factor: float, scalar: Any) -> None:
    """Adds the first `width` lanes of each vector to a row of a gradient, which is in `acc_dtype`."""
    lanes, times = lane_count(source), scalar(factor)
    for row in range(rows):
        target, values = at_address(start + row * tensor.row_stride, scalar), as_scalars(advance(source, row))
        if width == lanes:
            add_unaligned(target, source[row] * filled(source, times))
        else:
            for lane in range(width):
                target[lane] += values[lane] * times


@jit.inline
def add_to_keys(job: Any, scratch: int, batch: int, head: int, first: int, keys: int, scalar: Any) -> None:
    """Adds a block's accumulators to d_k and d_v. Given `scratch` some vectors further on, it adds later keys."""
    for column in range(job.dim_vectors + job.v_dim_vectors):
        acc = advance(vectors_at(scratch + job.dkv_acc_at, scalar), column * job.padded_keys)
        of_k, lanes = column < job.dim_vectors, lane_count(acc)
        tensor, left = (job.d_k, column * lanes) if of_k else (job.d_v, (column - job.dim_vectors) * lanes)
        width, factor = min(lanes, (job.dim if of_k else job.v_dim) - left), job.score_scale if of_k else 1.0
        if job.phase != FIND_LARGEST:
            start = row_address(tensor, batch, head, first) + left * tensor.column_stride
            add_rows(tensor, start, keys, width, acc, factor, scalar)


@jit.inline
def clear_key_sums(job: Any, scratch: int, keys: int, scalar: Any) -> None:
    for column in range(job.dim_vectors + job.v_dim_vectors):
        acc = advance(vectors_at(scratch + job.dkv_acc_at, scalar), column * job.padded_keys)
        for key in range(keys + SPARE_ROWS):
            acc[key] = filled(acc, 0)


@jit.inline
def finish_panel(job: Any, scratch: int, query: int, target: Any, heads: int, scalar: Any) -> None:
    """Adds a panel's accumulator to d_q. The last three are as for `start_panel`."""
    (batch, head, first, rows), (square, _, d_q, _) = target, panel_at(job, scratch, query, scalar)  # q is done with
    for left in range(0, job.dim, job.lanes):
        transpose(advance(d_q, left), square)
        for h in range(heads):
            start = row_address(job.d_q, batch, head + h, first) + left * job.d_q.column_stride
            width, factor = min(job.lanes, job.dim - left), job.q_scale * job.score_scale
            add_rows(job.d_q, start, rows, width, advance(square, h * rows), factor, scalar)
