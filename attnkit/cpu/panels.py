"""A panel is one vector's worth of queries. Here they are turned onto the lanes, and their results back."""

import math
from typing import Any

from attnkit.cpu import jit
from attnkit.cpu.pointers import address_of, advance, at_address, call
from attnkit.cpu.vector import as_scalars, filled

SPARE_ROWS = 3  # `simd.multiply` may run this far past the rows that it is asked for


@jit.inline
def panel_vectors(dim: int, v_dim: int) -> int:
    return 2 + dim + v_dim + SPARE_ROWS


@jit.inline
def panel_at(job: Any, panels: Any, number: int) -> Any:
    """What a panel keeps between blocks of keys: row_max, row_sum, q and the output, all transposed."""
    first = advance(panels, number * panel_vectors(job.dim, job.v_dim))
    return first, advance(first, 1), advance(first, 2), advance(first, 2 + job.dim)


@jit.inline
def copy_rows(
    function: int, tensor: Any, batch: int, head: int, first: int, rows: int, columns: int, buffer: Any, pitch: int
) -> None:
    start = tensor.data + batch * tensor.batch_stride + head * tensor.head_stride + first * tensor.row_stride
    call(function, (start, tensor.row_stride, tensor.column_stride, rows, columns, address_of(buffer), pitch))


@jit.inline
def start_panel(job: Any, panel: Any, batch: int, head: int, first: int, queries: int, buffer: Any) -> None:
    row_max, _, q, _ = panel
    row_max[0] = filled(q, job.lowest)  # finite, so that a row with no visible key never meets inf - inf
    for i in range(1, panel_vectors(job.dim, job.v_dim)):  # all the rest starts at 0
        row_max[i] = filled(q, 0)
    copy_rows(job.read_rows, job.q, batch, head, first, queries, job.dim, buffer, job.pitch)
    pitch = job.pitch
    for d in range(job.dim):
        lanes = as_scalars(advance(q, d))
        for lane in range(queries):
            lanes[lane] = buffer[lane * pitch + d]
    for d in range(job.dim):
        q[d] = q[d] * filled(q, job.q_scale)


@jit.inline
def finish_panel(
    job: Any, panel: Any, batch: int, head: int, first: int, queries: int, buffer: Any, scalar: Any
) -> None:
    row_max, row_sum, _, out = panel
    for lane in range(queries):
        largest, total = as_scalars(row_max)[lane], as_scalars(row_sum)[lane]
        factor, row = scalar(0 if total == 0 else 1 / total), advance(buffer, lane * job.pitch)
        for d in range(job.v_dim):
            row[d] = as_scalars(advance(out, d))[lane] * factor
        index = (batch * job.heads + head) * job.q_len + first + lane
        if job.lse:
            at_address(job.lse, scalar)[index] = largest + math.log(total)
        if job.row_max:
            at_address(job.row_max, scalar)[index] = largest
        if job.row_sum:
            at_address(job.row_sum, scalar)[index] = total
    copy_rows(job.write_rows, job.out, batch, head, first, queries, job.v_dim, buffer, job.pitch)
