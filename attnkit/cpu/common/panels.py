"""A panel is one vector's worth of queries. Here they are transposed onto the lanes, and their results back."""

import math
from typing import Any

from attnkit.cpu.intrinsics import jit
from attnkit.cpu.intrinsics.pointers import address_of, advance, at_address, call
from attnkit.cpu.intrinsics.vector import as_scalars, exp, filled, maximum

ROW_MAX, ROW_SUM, OUT = range(3)  # a softmax state: two vectors, then one per column of the output
SPARE_ROWS = 3  # `simd.multiply` may run this far past the rows that it is asked for


@jit.inline
def panel_vectors(dim: int, v_dim: int) -> int:
    return dim + 2 * (OUT + v_dim) + SPARE_ROWS


@jit.inline
def panel_at(job: Any, panels: Any, index: int) -> Any:
    """What a panel keeps between blocks of keys: q, the softmax state of earlier keys, and that of recent ones."""
    q = advance(panels, index * panel_vectors(job.dim, job.v_dim))
    return q, advance(q, job.dim), advance(q, job.dim + OUT + job.v_dim)


@jit.inline
def kahan_flush(job: Any, panel: Any) -> None:
    """Adds the recent state to the earlier one, with compensation. A plain sum of thousands of terms would drift."""
    _, earlier, recent = panel
    correction = exp(earlier[ROW_MAX] - recent[ROW_MAX])
    earlier[ROW_MAX] = recent[ROW_MAX]
    for i in range(ROW_SUM, OUT + job.v_dim):
        before = earlier[i] * correction
        earlier[i] = before + recent[i]
        # What that sum rounded off stays for the next (Kahan). An infinite sum leaves NaN, which `maximum` drops.
        recent[i] = maximum(recent[i] - (earlier[i] - before), filled(recent, job.lowest))


@jit.inline
def row_address(tensor: Any, batch: int, head: int, row: int) -> int:
    return tensor.data + batch * tensor.batch_stride + head * tensor.head_stride + row * tensor.row_stride


@jit.inline
def copy_rows(
    function: int, tensor: Any, batch: int, head: int, first: int, rows: int, columns: int, buffer: Any, pitch: int
) -> None:
    start = row_address(tensor, batch, head, first)
    call(function, (start, tensor.row_stride, tensor.column_stride, rows, columns, address_of(buffer), pitch))


@jit.inline
def copy_pairs(function: int, tensor: Any, batch: int, head: int, pairs: Any, buffer: int, lanes: int) -> None:
    """Copies a tile of a bias or a mask, transposed to lie as the scores do."""
    row, queries, column, keys = pairs
    start = row_address(tensor, batch, head, row) + column * tensor.column_stride
    call(function, (start, tensor.column_stride, tensor.row_stride, keys, queries, buffer, lanes))


@jit.inline
def start_panel(job: Any, panel: Any, batch: int, head: int, first: int, queries: int, buffer: Any) -> None:
    """Loads a panel's scaled queries, by way of `buffer`, and resets its state."""
    reset_panel(job, panel)
    put_queries(job, panel[0], (batch, head, first, queries), buffer, 0)
    scale_queries(job, panel[0])


@jit.inline
def reset_panel(job: Any, panel: Any) -> None:
    q, earlier, recent = panel
    for i in range(panel_vectors(job.dim, job.v_dim)):
        q[i] = filled(q, 0)
    # Finite, so that a row with no visible key never meets inf - inf.
    earlier[ROW_MAX] = recent[ROW_MAX] = filled(q, job.lowest)


@jit.inline
def put_queries(job: Any, q: Any, rows: Any, buffer: Any, first_lane: int) -> None:
    """Transposes `rows`, which are (batch, head, first, count), onto the lanes from `first_lane` on."""
    (batch, head, first, queries), pitch = rows, job.pitch
    copy_rows(job.read_rows, job.q, batch, head, first, queries, job.dim, buffer, pitch)
    for d in range(job.dim):
        lanes = advance(as_scalars(advance(q, d)), first_lane)
        for lane in range(queries):
            lanes[lane] = buffer[lane * pitch + d]


@jit.inline
def scale_queries(job: Any, q: Any) -> None:
    for d in range(job.dim):
        q[d] = q[d] * filled(q, job.q_scale)


@jit.inline
def end_row(job: Any, batch: int, head: int, row: int, row_max: Any, row_sum: Any, scalar: Any) -> float:
    """Writes a row's statistics, and gives the factor that turns its accumulator into its result."""
    rescale = job.dropout_rescale
    if job.sinks:  # one more key, whose value is 0
        sink = at_address(job.sinks, scalar)[head]
        shrink, row_max = math.exp(min(row_max - sink, 0)), max(row_max, sink)
        row_sum, rescale = scalar(row_sum * shrink + math.exp(sink - row_max)), rescale * shrink
    index = (batch * job.heads + head) * job.q_len + row
    if job.lse:
        at_address(job.lse, scalar)[index] = row_max + math.log(row_sum)
    if job.row_max:
        at_address(job.row_max, scalar)[index] = row_max
    if job.row_sum:
        at_address(job.row_sum, scalar)[index] = row_sum
    return 0 if row_sum == 0 else rescale / row_sum


@jit.inline
def finish_panel(
    job: Any, panel: Any, batch: int, head: int, first: int, queries: int, unpadded: int, buffer: Any, scalar: Any
) -> None:
    """Normalises a panel's rows and writes them. Those from `unpadded` on are padding."""
    kahan_flush(job, panel)
    write_results(job, panel[1], (batch, head, first, queries), unpadded, buffer, 0, scalar)


@jit.inline
def write_results(job: Any, state: Any, rows: Any, unpadded: int, buffer: Any, first_lane: int, scalar: Any) -> None:
    """The reverse of `put_queries`."""
    batch, head, first, queries = rows
    maxima, row_sums, out = advance(state, ROW_MAX), advance(state, ROW_SUM), advance(state, OUT)
    for query in range(queries):
        lane = first_lane + query
        row_max, row_sum = as_scalars(maxima)[lane], as_scalars(row_sums)[lane]
        if query >= unpadded:
            row_max, row_sum = scalar(job.lowest), scalar(0)
        factor = scalar(end_row(job, batch, head, first + query, row_max, row_sum, scalar))
        row = advance(buffer, query * job.pitch)
        for d in range(job.v_dim):
            row[d] = as_scalars(advance(out, d))[lane] * factor if query < unpadded else 0
    copy_rows(job.write_rows, job.out, batch, head, first, queries, job.v_dim, buffer, job.pitch)
