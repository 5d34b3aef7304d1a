"""What a call costs: its operations, and a model of the bytes that each kind of stage moves through main memory."""

import numpy as np

from attnkit.core.problem import Problem
from attnkit.cpu.stages import CpuNaive
from attnkit.device import cuda_runtime
from attnkit.device.arrays import to_numpy
from attnkit.gpu.stages import GpuFp8, GpuNaive, GpuTiled
from attnkit.lab.timing.implementations import BASELINE_SCORE_ARRAYS, Implementation
from attnkit.lab.workloads.specs import Task
from attnkit.reference import pairs, sequence_groups
from attnkit.utils.sizes import ceil_div

_PAIRS_AT_ONCE = 2**26
_CPU_CACHE_BYTES = 2**24  # taken as the share of the last level that a call can count on
_RESIDENT_THREADS = 2048  # on a multiprocessor. gpu.naive gives a row a thread, and gpu.tiled a warp


def flops(task: Task) -> int:
    """The operations on the visible pairs."""
    problem = task.problem
    if problem.is_plain:
        forward = problem.flops(task.operands)
    else:
        has_only_indices = not (problem.variant or problem.has_per_sequence_arrays)
        forward = _listed_flops(task) if has_only_indices else _visible_flops(task)
    return forward if task.d_out is None else 5 * forward // 2  # five matrix products against two


def _listed_flops(task: Task) -> int:
    """It takes time for the entries, where `_visible_flops` looks at every pair."""
    problem, entries, count = task.problem, to_numpy(task.operands.indices).astype(np.int64), 0
    assert problem.index_block
    queries, keys = problem.index_block
    for offset in range(min(queries, problem.q_len)):
        rows = np.arange(offset, problem.q_len, queries)[:, None]
        end = (
            np.minimum(rows + problem.q_offset - problem.kv_offset + 1, problem.kv_len)
            if problem.causal
            else problem.kv_len
        )
        listed = entries[:, :, : len(rows)]
        count += int((end - listed * keys).clip(0, keys).sum(where=listed >= 0))
    sharing = problem.batch * problem.heads // (len(entries) * problem.index_heads)
    return 2 * (problem.dim + problem.v_dim) * count * sharing


def _visible_flops(task: Task) -> int:
    call, problem = task.call, task.problem
    (sequences, groups), heads, count = sequence_groups(call), slice(0, problem.heads), 0
    for among in groups:
        rows, keys = (among.stop - among.start) * problem.heads, int(sequences.kv_length[among.start])
        step = max(1, _PAIRS_AT_ONCE // max(1, rows * keys))
        for first in range(0, sequences.q_length[among.start], step):
            some = pairs(call, sequences, among, heads, slice(first, first + step))
            visible = some.visible()  # it has only the axes that it depends on
            count += int(np.count_nonzero(visible)) * (rows * some.at[2].shape[2] * keys // max(1, visible.size))
    return 2 * (problem.dim + problem.v_dim) * count


def excess_bytes(impl: Implementation, task: Task, block_q: int | None, workers: int) -> int:
    """The traffic beyond one pass over the arrays, when `workers` tiles of `block_q` queries are in flight."""
    problem, stage = task.problem, impl.stage
    cache = _cache_bytes(problem.device)
    head_scores = problem.q_len * problem.kv_len * problem.acc_dtype.itemsize
    scores = problem.batch * problem.heads * head_scores
    if isinstance(stage, CpuNaive):  # one head at a time: written, changed in place, and read
        head_arrays = (problem.q_len + problem.kv_len) * (problem.dim + problem.v_dim) * problem.acc_dtype.itemsize
        return 4 * scores if head_scores + head_arrays > cache else 0
    if impl.kind == "baseline":  # a pass to read or write for each of six steps, and two more to mask
        return (10 if problem.causal else 8) * scores if BASELINE_SCORE_ARRAYS * scores > cache else 0
    if isinstance(stage, (GpuNaive, GpuTiled)):  # likewise, but the softmax's three loops may each miss the cache
        rows_in_flight = workers * _RESIDENT_THREADS // (1 if isinstance(stage, GpuNaive) else cuda_runtime.WARP)
        misses = rows_in_flight * problem.kv_len * problem.acc_dtype.itemsize > cache
        return of_passes([(6 if misses else 4, scores)], problem.device)
    if isinstance(stage, GpuFp8) and not problem.few_queries:  # the 8-bit copies are written and read back
        codes = (problem.least_bytes() - problem.rows * problem.v_dim * problem.out_dtype.itemsize) // 2
        return of_passes([(2, codes)], problem.device)
    if task.d_out is not None:  # a GPU stage's second kernel reads q, k, v and d_out again
        return problem.least_bytes() if problem.device == "gpu" and stage is not None else 0
    return _rereading(problem, block_q, workers, cache) if block_q else 0


def of_passes(passes: list[tuple[int, int]], device: str) -> int:
    """The traffic of temporary arrays, each given as (passes over it, bytes). One that fits in the cache has none."""
    return sum(count * size for count, size in passes if size > _cache_bytes(device))


def _cache_bytes(device: str) -> int:
    """The usable last-level cache. On a GPU it is half of L2, since both partitions hold a line that both read."""
    return cuda_runtime.current_gpu().l2_bytes // 2 if device == "gpu" else _CPU_CACHE_BYTES


def _rereading(problem: Problem, block_q: int, workers: int, cache: int) -> int:
    """The bytes of K and V that are read again: once for each wave of tiles, if one head's outgrow the cache."""
    head_bytes = problem.kv_len * (problem.dim + problem.v_dim) * problem.stored_dtype.itemsize
    if head_bytes <= cache or problem.ragged or problem.index_block:
        return 0
    waves = ceil_div(problem.group * ceil_div(problem.q_len, block_q), workers)
    return (waves - 1) * problem.batch * problem.kv_heads * head_bytes // (2 if problem.causal else 1)
