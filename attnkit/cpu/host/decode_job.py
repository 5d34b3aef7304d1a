"""The host half of the split-KV decoding kernel: lay out scratch memory and partial results, and run both phases."""

import ctypes
import functools
from typing import NamedTuple

import numpy as np

from attnkit.core.problem import MAX_DECODED_QUERIES, Operands, Problem, Sequences
from attnkit.cpu import decode, parallel
from attnkit.cpu.common import interrupts
from attnkit.cpu.common.decode_products import BLOCK_KV, TILE
from attnkit.cpu.common.panels import OUT
from attnkit.cpu.common.record import DECODE_JOB, address
from attnkit.cpu.decode import MAX_ROWS, SPLIT_KEYS, split_count
from attnkit.cpu.host import fields, scratch, sequence_table
from attnkit.cpu.intrinsics.vector import HOST
from attnkit.utils.sizes import ceil_div, round_up

_MIN_BYTES_PER_THREAD = 2**17  # about what waking a thread costs
_COST_OF_A_BYTE = 4  # from memory, in the units of interrupts.py


class SplitKV(NamedTuple):
    table: sequence_table.SequenceTable
    block_q: int  # the most rows in a task
    threads: int
    cost: int
    the_rest: Sequences | None  # the sequences for the forward kernel, if any is long; the decoded ones have no rows

    def configuration(self) -> dict[str, int]:
        return {"block_kv": BLOCK_KV, "split_keys": SPLIT_KEYS, "threads": self.threads}


def plan(problem: Problem, operands: Operands, max_threads: int) -> SplitKV | None:
    """The plan for the sequences with few queries, or None if there is none.

    Each sequence is judged alone, so its bits do not depend on the batch.
    """
    key_bytes = (problem.dim + problem.v_dim) * problem.acc_dtype.itemsize
    key_cost = _COST_OF_A_BYTE * key_bytes + TILE * interrupts.pair_cost(problem)
    return _plan(problem, operands, problem.kv_heads, problem.group, key_bytes, key_cost, max_threads)


@sequence_table.cached_by_placement
def _plan(
    sequences: Sequences, kv_heads: int, group: int, key_bytes: int, key_cost: int, max_threads: int
) -> SplitKV | None:
    rows = np.where(sequences.q_length <= MAX_DECODED_QUERIES, group * sequences.q_length, 0)
    if not rows.any():
        return None
    tasks = kv_heads * ceil_div(rows, MAX_ROWS) * split_count.py_func(sequences.kv_length)
    table = sequence_table.build(sequences, tasks)
    key_reads = kv_heads * int(sequences.kv_length @ ceil_div(rows, TILE))  # each tile of rows reads all its keys
    threads = max(1, min(max_threads, table.tasks, key_reads * key_bytes // _MIN_BYTES_PER_THREAD))
    rows_left = np.where(rows == 0, sequences.q_padded_length, 0)
    the_rest = sequences._replace(q_padded_length=rows_left) if rows_left.any() else None
    return SplitKV(table, min(MAX_ROWS, int(rows.max())), threads, key_reads * key_cost, the_rest)


def run(problem: Problem, operands: Operands, plan: SplitKV) -> None:
    layout = _layout(max(problem.dim, problem.v_dim), problem.acc_dtype.itemsize)
    scratch_bytes = plan.threads * layout["scratch_per_thread"]
    partial_bytes = (OUT + ceil_div(problem.v_dim, layout["lanes"])) * HOST.vector_bytes
    buffer = scratch.take(scratch_bytes + plan.table.tasks * plan.block_q * partial_bytes)

    values = fields.forward(problem, operands, plan.table, buffer, along="kv_pos")
    values.update(layout, partials=buffer.start + scratch_bytes, block_q=plan.block_q, phase=decode.ATTEND)
    values.update(causal=problem.causal, input_bytes=problem.stored_dtype.itemsize, v_in_k=_v_in_k(operands))
    job, worker = DECODE_JOB.fill(values), decode.worker(problem.acc_dtype)
    parallel.run(worker, ctypes.addressof(job), plan.threads, plan.cost)
    job.phase, job.next_task = decode.MERGE, 0
    parallel.run(worker, ctypes.addressof(job), plan.threads)
    scratch.give_back(buffer)


def _v_in_k(operands: Operands) -> bool:
    """Whether the values are the first columns of the keys, as in latent attention."""
    k, v = operands.k, operands.v
    return k.strides == v.strides and v.shape[3] <= k.shape[3] and address(k) == address(v)


@functools.cache
def _layout(columns: int, itemsize: int) -> dict[str, int]:
    """The fields for one thread's scratch."""
    lanes = HOST.vector_bytes // itemsize
    pitch = round_up(columns, lanes)
    offsets = scratch.lay_out(
        scores=TILE * BLOCK_KV * itemsize,
        bias=BLOCK_KV * itemsize,
        mask=BLOCK_KV * itemsize,
        keys=BLOCK_KV * pitch * itemsize,
        values=BLOCK_KV * pitch * itemsize,
        panels=MAX_ROWS * pitch * itemsize,
        lists=4 * BLOCK_KV * 8,  # the rows' addresses in this block and the next, of keys and of values
    )
    return {**offsets, "lanes": lanes, "pitch": pitch, "acc_bytes": itemsize}
