"""The host half of the vector kernel: choose tiles and threads, lay out scratch memory, run the job."""

import functools
from typing import NamedTuple

import numpy as np

from attnkit.cpu import hooks, parallel, record, rows, scratch, simd
from attnkit.cpu.panels import SPARE_ROWS, panel_vectors
from attnkit.cpu.vector import HOST
from attnkit.problem import Operands, Problem
from attnkit.sizes import ceil_div, round_up

_CACHE_LINE = 64
_LEAST_FLOPS_PER_THREAD = 1_000_000  # about what waking a thread costs
_PANEL_BYTES = 2**20  # for a task's queries and recent output. The more queries, the less packing the keys costs.


class Plan(NamedTuple):
    lanes: int
    block_q: int
    block_kv: int
    threads: int


@functools.lru_cache(maxsize=1024)
def plan(problem: Problem, block_q: int | None, block_kv: int | None, most_threads: int) -> Plan:
    size, columns = problem.sum_dtype.itemsize, problem.dim + problem.v_dim
    lanes = HOST.vector_bytes // size
    panels = problem.batch * problem.heads * ceil_div(problem.q_len, lanes)
    flops = 2 * panels * lanes * problem.kv_len * columns
    return Plan(
        lanes,
        block_q=round_up(block_q or min(1024, _PANEL_BYTES // (columns * size)), lanes),
        block_kv=block_kv or (96 if HOST.vector_bytes > 64 else 144),  # a block's scores stay in the L1 cache
        threads=max(1, min(most_threads, panels, flops // _LEAST_FLOPS_PER_THREAD)),
    )


def run(problem: Problem, operands: Operands, plan: Plan) -> None:
    fixed, scratch_bytes = _fixed_fields(problem, plan)
    buffer, positions = scratch.take(scratch_bytes + HOST.vector_bytes), problem.first_positions(operands)
    addresses = (
        *[(_address(array), *array.strides) for array in operands[:4]],
        *map(_address, (operands.lse, operands.row_max, operands.row_sum, positions)),
        round_up(_address(buffer), HOST.vector_bytes),
    )
    job = np.array(addresses + fixed, record.JOB)
    parallel.run(simd.worker(problem.sum_dtype), _address(job), plan.threads)
    scratch.give_back(buffer)


@functools.lru_cache(maxsize=1024)
def _fixed_fields(problem: Problem, plan: Plan) -> tuple[tuple[float, ...], int]:
    """The values of `record.FIXED_FIELDS`, and the size of all threads' scratch."""
    variant, layout = hooks.diagonal(problem.causal, problem.sum_dtype), _scratch_layout(problem, plan)
    values = {
        **vars(problem),
        **plan._asdict(),
        **layout,
        "group": problem.group,
        "taken": 0,
        "read_rows": rows.reader(problem.dtype).address,
        "write_rows": rows.writer(problem.out_dtype).address,
        "keys_seen": variant.keys_seen.address,
        "edit_scores": variant.edit_scores.address,
        "q_scale": problem.scale_factors[0],
        "score_scale": problem.scale_factors[1],
        "lowest": np.finfo(problem.sum_dtype).min,
    }
    return tuple(values[name] for name, _ in record.FIXED_FIELDS), plan.threads * layout["scratch_per_thread"]


def _scratch_layout(problem: Problem, plan: Plan) -> dict[str, int]:
    """One thread's scores, keys, values and panels. Queries and results pass through the keys' buffer too."""
    size, keys = problem.sum_dtype.itemsize, min(plan.block_kv, problem.kv_len) + SPARE_ROWS
    # An odd number of cache lines, so that the elements of a column fall into different cache sets.
    row_bytes = round_up((max(problem.dim, problem.v_dim) + SPARE_ROWS) * size, _CACHE_LINE) | _CACHE_LINE
    buffer_bytes = round_up(max(keys, plan.lanes) * row_bytes, HOST.vector_bytes)
    panels = ceil_div(min(plan.block_q, problem.q_len), plan.lanes)
    keys_at = keys * HOST.vector_bytes
    panels_at = keys_at + 2 * buffer_bytes
    panel_bytes = panel_vectors.py_func(problem.dim, problem.v_dim) * HOST.vector_bytes
    return {
        "pitch": row_bytes // size,
        "keys_at": keys_at,
        "values_at": keys_at + buffer_bytes,
        "panels_at": panels_at,
        "scratch_per_thread": panels_at + panels * panel_bytes,
    }


def _address(array: np.ndarray | None) -> int:
    return 0 if array is None else array.ctypes.data
