"""The host half of the forward vector kernel: choose tiles and threads, lay out scratch memory, run the job."""

import ctypes
import functools
import math
from types import ModuleType
from typing import NamedTuple

from attnkit.core.problem import Operands, Problem, Sequences
from attnkit.cpu import parallel
from attnkit.cpu.common import interrupts
from attnkit.cpu.common.panels import SPARE_ROWS, panel_vectors
from attnkit.cpu.common.record import JOB
from attnkit.cpu.host import fields, scratch, sequence_table
from attnkit.cpu.intrinsics import amx_tiles
from attnkit.cpu.intrinsics.pointers import CACHE_LINE
from attnkit.cpu.intrinsics.vector import HOST
from attnkit.device.formats import BFLOAT16
from attnkit.utils.sizes import ceil_div, round_up

_MIN_FLOPS_PER_THREAD = 1_000_000  # about what waking a thread costs
_PANEL_BYTES = 2**20  # for a task's queries and recent output. The more queries, the less packing the keys costs.


class Tiling(NamedTuple):
    lanes: int
    block_q: int
    block_kv: int
    threads: int
    on_amx: bool = False


def plan(problem: Problem, block_q: int | None, block_kv: int | None, max_threads: int) -> Tiling:
    size, columns = problem.acc_dtype.itemsize, problem.dim + problem.v_dim
    lanes = HOST.vector_bytes // size
    panels = problem.batch * problem.heads * ceil_div(problem.q_len, lanes)
    flops = 2 * panels * lanes * problem.kv_len * columns
    return Tiling(
        lanes,
        block_q=round_up(block_q or min(1024, _PANEL_BYTES // (columns * size)), lanes),
        block_kv=block_kv or (96 if HOST.vector_bytes > 64 else 144),  # a block's scores stay in the L1 cache
        threads=max(1, min(max_threads, panels, flops // _MIN_FLOPS_PER_THREAD)),
    )


def suits_amx(problem: Problem) -> bool:
    if problem.dtype != BFLOAT16 or (problem.variant and problem.variant.hooks.kept):  # amx.py has no dropout
        return False
    fits_tiles = problem.dim >= 16 and problem.dim % 2 == 0 and problem.v_dim % amx_tiles.ROWS == 0
    return fits_tiles and amx_tiles.are_usable()


def run(
    simd: ModuleType, problem: Problem, operands: Operands, plan: Tiling, sequences: Sequences | None = None
) -> None:
    """Runs the kernel of `simd`: cpu/simd.py, a user's copy, or amx.py. `sequences` replaces the problem's own."""
    if sequences is None:
        table = cached_table(problem, operands, problem.heads, plan.lanes)
    else:
        table = _table(sequences, problem.heads, plan.lanes)
    keys = plan.block_kv if plan.on_amx else min(plan.block_kv, problem.kv_len)
    panels = ceil_div(min(plan.block_q, problem.q_len), plan.lanes)
    layout = _layout(plan, keys, panels, problem.dim, problem.v_dim, problem.variant is not None)
    buffer = scratch.take(plan.threads * layout["scratch_per_thread"])

    values = fields.forward(problem, operands, table, buffer)
    values.update(layout, multiply=0)
    if plan.on_amx:
        values["multiply"] = amx_tiles.multiplier().address
        values["q_scale"], values["score_scale"] = _amx_scale_factors(*problem.scale_factors)
    job = JOB.fill(values)
    cost = table.tasks * plan.lanes * problem.kv_len * interrupts.pair_cost(problem)
    parallel.run(simd.worker(problem.acc_dtype), ctypes.addressof(job), plan.threads, cost)
    scratch.give_back(buffer)


def _table(sequences: Sequences, heads: int, lanes: int) -> sequence_table.SequenceTable:
    """The sequence table, in which a task is one panel of one head."""
    return sequence_table.build(sequences, heads * ceil_div(sequences.q_padded_length, lanes))


cached_table = sequence_table.cached_by_placement(_table)


def _amx_scale_factors(q_scale: float, score_scale: float) -> tuple[float, float]:
    """Moves all but a power of two from q's factor to the scores', since q must stay exact in bfloat16."""
    if q_scale == 0:
        return 0.0, 0.0
    fraction, exponent = math.frexp(q_scale)
    return 2.0 ** (exponent - 1), 2 * fraction * score_scale


@functools.lru_cache(maxsize=1024)
def _layout(plan: Tiling, keys: int, panels: int, dim: int, v_dim: int, has_variant: bool) -> dict[str, int]:
    """The fields for tile sizes and one thread's scratch. Queries and results pass through the keys' buffer too."""
    vector, itemsize = HOST.vector_bytes, HOST.vector_bytes // plan.lanes
    pitch = fields.row_pitch(max(dim, v_dim), itemsize)
    narrow_pitch = 2 * round_up(dim, amx_tiles.DEPTH) | CACHE_LINE
    score_bytes = (keys + SPARE_ROWS) * vector
    block_bytes = round_up(max(keys + SPARE_ROWS, plan.lanes) * pitch * itemsize, vector)
    offsets = scratch.lay_out(
        scores=score_bytes,
        bias=score_bytes if has_variant else 0,
        mask=score_bytes if has_variant else 0,
        keys=block_bytes,
        values=block_bytes,
        narrow=plan.block_kv * narrow_pitch if plan.on_amx else 0,
        transposed=round_up(v_dim, plan.lanes) * vector if plan.on_amx else 0,
        panels=panels * panel_vectors.py_func(dim, v_dim) * vector,
        overread=amx_tiles.ROWS * vector if plan.on_amx else 0,
    )
    return {**plan._asdict(), **offsets, "pitch": pitch, "narrow_pitch": narrow_pitch}
