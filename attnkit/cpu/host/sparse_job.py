"""The host half of the two kernels for `indices`: choose the panels, lay out scratch memory, and run the job."""

import ctypes
from typing import Any

import numpy as np

from attnkit.core.problem import ADD, BackwardOperands, Operands, Problem
from attnkit.cpu import parallel, sparse, sparse_backward
from attnkit.cpu.common import interrupts
from attnkit.cpu.common.panels import SPARE_ROWS, panel_vectors
from attnkit.cpu.common.record import SPARSE_BACKWARD_JOB, SPARSE_JOB, address
from attnkit.cpu.host import backward_job, fields, scratch, sequence_table
from attnkit.cpu.intrinsics.vector import HOST
from attnkit.utils.sizes import ceil_div, round_up

_BLOCK_KV = backward_job.BLOCK_KV
_TASK_ROWS = 256  # the more rows, the less gathering their keys costs
_MIN_COST_PER_THREAD = 1_000_000  # about what waking a thread costs
_MIN_BACKWARD_TASKS = 16  # for a sequence
_RUN_BYTES = round_up(3 * 8 * _BLOCK_KV, HOST.vector_bytes)


def _panels(problem: Problem) -> tuple[dict[str, int], int]:
    """The fields that cpu/index_lists.py describes, and the most panels in a list."""
    assert problem.index_block
    (queries, keys), lanes = problem.index_block, HOST.vector_bytes // problem.acc_dtype.itemsize
    panel_queries = min(queries, lanes)
    panel_heads = min(problem.heads_per_list, lanes // panel_queries)
    panels = ceil_div(problem.heads_per_list, panel_heads) * ceil_div(min(queries, problem.q_len), panel_queries)
    return {
        "lanes": lanes,
        "index_queries": queries,
        "index_keys": keys,
        "index_count": problem.index_count,
        "heads_per_index": problem.heads // problem.index_heads,
        "packed_heads": problem.heads_per_list,
        "panel_heads": panel_heads,
        "panel_queries": panel_queries,
        "task_panels": min(panels, _TASK_ROWS // lanes),
        "causal": problem.causal,
        "has_variant": bool(problem.variant and any(problem.variant.hooks)),
    }, panels


def _cost(problem: Problem, rows_per_list: int) -> int:
    assert problem.index_block
    (queries, keys), heads = problem.index_block, problem.batch * problem.heads // problem.heads_per_list
    pairs = heads * ceil_div(problem.q_len, queries) * rows_per_list * problem.index_count * min(keys, problem.kv_len)
    return pairs * interrupts.pair_cost(problem)


def _with_indices(values: dict[str, Any], operands: Operands) -> dict[str, Any]:
    indices = np.require(operands.indices, np.int32, ["C", "A"])  # those in use have been checked, and fit
    values["keep_alive"].append(indices)
    return values | {"indices": fields.broadcast_tensor(indices)}


def run(problem: Problem, operands: Operands, max_threads: int) -> None:
    (sizes, panels), sequences, vector = _panels(problem), problem.locate(operands), HOST.vector_bytes
    lists = problem.heads // problem.heads_per_list * ceil_div(sequences.q_padded_length, sizes["index_queries"])
    cost = _cost(problem, panels * sizes["lanes"])
    threads = max(1, min(max_threads, cost // _MIN_COST_PER_THREAD))
    sizes["task_panels"] = min(sizes["task_panels"], ceil_div(panels * max(int(lists.sum()), 1), threads))
    table = sequence_table.build(sequences, lists * ceil_div(panels, sizes["task_panels"]))

    pitch = fields.row_pitch(max(problem.dim, problem.v_dim), problem.acc_dtype.itemsize)
    plane = (_BLOCK_KV + SPARE_ROWS) * vector
    block = round_up((_BLOCK_KV + SPARE_ROWS) * pitch * problem.acc_dtype.itemsize, vector)
    layout = scratch.lay_out(
        scores=plane,
        bias=plane,
        mask=plane,
        one_head=3 * plane,  # those three again
        runs=_RUN_BYTES,
        keys=block,
        values=block,
        panels=sizes["task_panels"] * panel_vectors.py_func(problem.dim, problem.v_dim) * vector,
    )
    buffer = scratch.take(threads * layout["scratch_per_thread"])
    values = _with_indices(fields.forward(problem, operands, table, buffer), operands)
    job = SPARSE_JOB.fill({**values, **sizes, **layout, "pitch": pitch, "block_q": 0, "block_kv": _BLOCK_KV})
    parallel.run(sparse.worker(problem.acc_dtype), ctypes.addressof(job), threads, cost)
    scratch.give_back(buffer)


def run_backward(
    problem: Problem, operands: Operands, backward: BackwardOperands, row_stats: np.ndarray, max_threads: int
) -> None:
    (sizes, panels), sequences = _panels(problem), problem.locate(operands)
    table = sequence_table.build(sequences, np.zeros(problem.sequences, np.int64))
    turns = problem.group // problem.heads_per_list * ceil_div(problem.q_len, sizes["index_queries"])
    shards = min(ceil_div(_MIN_BACKWARD_TASKS, problem.kv_heads), turns * ceil_div(panels, sizes["task_panels"]))
    cost = backward_job.COST_OVER_FORWARD * _cost(problem, panels * sizes["lanes"])
    threads = max(1, min(max_threads, problem.sequences * problem.kv_heads * shards, cost // _MIN_COST_PER_THREAD))

    layout = backward_job.layout(problem, sizes["task_panels"] * sizes["lanes"], _BLOCK_KV)
    # After that come the runs, and then the row statistics and the planes for one head.
    runs_at = layout["scratch_per_thread"]
    one_head_at = runs_at + _RUN_BYTES + sparse_backward.ROW_STATS * HOST.vector_bytes
    layout |= {"runs_at": runs_at, "one_head_at": one_head_at, "scratch_per_thread": one_head_at + layout["weights_at"]}
    buffer = scratch.take(threads * layout["scratch_per_thread"])

    d_q = backward_job.zeroed_accumulator(backward.d_q, problem.acc_dtype)
    d_k, d_v = (
        np.zeros((problem.batch, problem.kv_heads * shards, problem.kv_len, columns), problem.acc_dtype)
        for columns in (problem.dim, problem.v_dim)
    )
    values = _with_indices(fields.common(problem, operands, table, buffer), operands)
    values |= backward_job.derivative_fields(problem, backward.param_grads, values["keep_alive"])
    values.update(d_q=fields.tensor(d_q), d_k=fields.tensor(d_k), d_v=fields.tensor(d_v))
    values.update(d_out=fields.tensor(backward.d_out))
    values.update(layout, **sizes, row_stats=address(row_stats), rows=problem.rows, shards=shards, round=0)
    for phase in backward.param_grads.phases if backward.param_grads else [ADD]:
        job = SPARSE_BACKWARD_JOB.fill({**values, "phase": phase})
        parallel.run(sparse_backward.worker(problem.acc_dtype), ctypes.addressof(job), threads, cost)
    scratch.give_back(buffer)

    if d_q is not backward.d_q:
        backward.d_q[...] = d_q
    for result, copies in ((backward.d_k, d_k), (backward.d_v, d_v)):
        total = copies[:, ::shards]
        for shard in range(1, shards):
            total += copies[:, shard::shards]
        result[...] = total
