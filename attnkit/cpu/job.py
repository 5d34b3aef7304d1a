"""The host half of the vector kernel: choose tiles and threads, lay out scratch memory, fill in the job."""

from typing import NamedTuple

import numpy as np

from attnkit.cpu import hooks, rows, simd
from attnkit.cpu.vector import HOST
from attnkit.problem import Operands, Problem

_CACHE_LINE = 64
_LEAST_FLOPS_PER_THREAD = 1_000_000  # about what waking a thread costs
_TASKS_PER_THREAD = 8  # enough to even out the finish


class Plan(NamedTuple):
    lanes: int
    block_q: int
    block_kv: int
    threads: int


def plan(problem: Problem, block_q: int | None, block_kv: int | None, most_threads: int) -> Plan:
    lanes, heads = HOST.vector_bytes // problem.sum_dtype.itemsize, problem.batch * problem.heads
    flops = 2 * heads * max(problem.q_len, lanes) * problem.kv_len * (problem.dim + problem.v_dim)
    threads = max(1, min(most_threads, flops // _LEAST_FLOPS_PER_THREAD))
    if block_q is None:
        block_q = 256  # the more queries share a packed block of keys, the less the packing costs
        while threads > 1 and block_q > max(lanes, 64) and heads * problem.q_len < _TASKS_PER_THREAD * threads * block_q:
            block_q //= 2
    return Plan(lanes, block_q, block_kv or 96, min(threads, heads * -(-problem.q_len // block_q)))


class Job:
    """A `simd.JOB` record. It holds on to the memory that the record points into."""

    def __init__(self, problem: Problem, operands: Operands, plan: Plan) -> None:
        sums = problem.sum_dtype
        layout = _scratch_layout(problem, plan)
        self._scratch = np.zeros(plan.threads * layout["scratch_per_thread"] + HOST.vector_bytes, np.uint8)
        self._positions = problem.first_positions(operands)
        self._next_task = np.zeros(1, np.int64)
        variant = hooks.diagonal(problem.causal, sums)
        values = {
            **vars(problem),
            **layout,
            **{name: (_address(x), *x.strides) for name, x in zip(("q", "k", "v", "out"), operands, strict=False)},
            **{name: _address(getattr(operands, name)) for name in ("lse", "row_max", "row_sum")},
            "q_positions": _address(self._positions[0]),
            "kv_positions": _address(self._positions[1]),
            "next_task": _address(self._next_task),
            "scratch": _round_up(_address(self._scratch), HOST.vector_bytes),
            "read_rows": rows.reader(problem.dtype).address,
            "write_rows": rows.writer(problem.out_dtype).address,
            "keys_seen": variant.keys_seen.address,
            "edit_scores": variant.edit_scores.address,
            "group": problem.group,
            "block_q": plan.block_q,
            "block_kv": plan.block_kv,
            "q_scale": problem.scale_factors[0],
            "score_scale": problem.scale_factors[1],
            "lowest": np.finfo(sums).min,
        }
        self._record = np.array(tuple(values[name] for name in simd.JOB.names or ()), simd.JOB)
        self.address = _address(self._record)
        self.worker = simd.worker(sums)


def _scratch_layout(problem: Problem, plan: Plan) -> dict[str, int]:
    """One thread's scores, keys, values and panels. Queries and results pass through the keys' buffer too."""
    size, keys = problem.sum_dtype.itemsize, min(plan.block_kv, problem.kv_len) + simd.SPARE_ROWS
    # An odd number of cache lines, so that the elements of a column fall into different cache sets.
    row_bytes = _round_up((max(problem.dim, problem.v_dim) + simd.SPARE_ROWS) * size, _CACHE_LINE) | _CACHE_LINE
    buffer_bytes = _round_up(max(keys, plan.lanes) * row_bytes, HOST.vector_bytes)
    panels = -(-min(plan.block_q, problem.q_len) // plan.lanes)
    keys_at = keys * HOST.vector_bytes
    panels_at = keys_at + 2 * buffer_bytes
    panel_bytes = simd.panel_vectors.py_func(problem.dim, problem.v_dim) * HOST.vector_bytes
    return {
        "pitch": row_bytes // size,
        "keys_at": keys_at,
        "values_at": keys_at + buffer_bytes,
        "panels_at": panels_at,
        "scratch_per_thread": panels_at + panels * panel_bytes,
    }


def _address(array: np.ndarray | None) -> int:
    return 0 if array is None else array.ctypes.data


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step
