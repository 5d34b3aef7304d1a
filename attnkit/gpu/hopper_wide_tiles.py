"""The pipeline depths of Hopper's kernels for wide heads: the most that shared memory holds.

cuda_src/wide/pipelines.cuh describes the macros.
"""

from attnkit.core.problem import MAX_V_DIM, Problem
from attnkit.gpu.backward import Pass
from attnkit.utils.sizes import ceil_div, round_up

BLOCK, CHUNK, _SLAB = 64, 128, 64
_COLUMNS = 224 * 1024 // (2 * BLOCK)  # of 64 rows, in shared memory. That leaves 3 KB for barriers and messages.
_MAX_STAGES = 6


def forward_tiles(problem: Problem, v_in_k: bool) -> dict[str, int]:
    dim, value_chunks = round_up(problem.dim, _SLAB), _value_chunks(problem.v_dim)
    variant = problem.variant
    needs_registers = variant and (variant.hooks.score or variant.hooks.kept or variant.has_mask)
    held = min(128 if needs_registers else 384 if v_in_k else 256, dim - _SLAB)
    key_columns = dim - (value_chunks * CHUNK if v_in_k else 0)
    stages = _stages(dim - held, key_columns, value_chunks, weight_stages=2)
    # If v lies in k, a late accumulator holds one block's chunks while the scorer reads the next's, and a third loads.
    has_room = not v_in_k or stages["value_stages"] > 2 * ceil_div(value_chunks, 2)
    return {"dim": dim, "held": held, **stages, "late_accumulators": 2 if has_room else 0, "prefetch_blocks": 0}


def backward_tiles(problem: Problem, gradients: Pass, v_in_k: bool) -> dict[str, int]:
    dim, v_dim = round_up(problem.dim, _SLAB), round_up(problem.v_dim, _SLAB)
    held = min(128, dim - _SLAB)
    resident = dim - held + (0 if gradients.makes_d_q else _SLAB)  # a slab's room is kept for the queries' terms
    if gradients.makes_d_v:
        stages = _stages(resident, dim, _value_chunks(v_dim), weight_stages=2)
    else:
        key_columns = max(dim - MAX_V_DIM, 0) + (0 if v_in_k else v_dim)
        stages = _stages(resident + v_dim, key_columns, _value_chunks(dim), weight_stages=1)
    return {"dim": dim, "v_dim": v_dim, "held": held, **stages}


def _value_chunks(columns: int) -> int:
    """Each of the two accumulators has one or two."""
    return max(2, ceil_div(min(columns, MAX_V_DIM), CHUNK))


def _stages(resident_columns: int, key_columns: int, value_chunks: int, weight_stages: int) -> dict[str, int]:
    """`key_columns` are those of a block that pass through the pipeline of keys."""
    key_chunk = CHUNK if key_columns > _SLAB else _SLAB
    # The columns of a stage, and the stages that a block takes.
    widths = {"key_stages": key_chunk, "value_stages": 2 * CHUNK}
    per_block = {"key_stages": max(ceil_div(key_columns, key_chunk), 0), "value_stages": ceil_div(value_chunks, 2)}
    stages = {name: min(max(count, 1), 2) for name, count in per_block.items()}
    free = _COLUMNS - resident_columns - weight_stages * BLOCK - sum(stages[name] * widths[name] for name in stages)
    # What is left goes, a stage at a time, to the pipeline that holds the fewest blocks.
    while growing := [x for x in stages if per_block[x] and widths[x] <= free and stages[x] < _MAX_STAGES]:
        name = min(growing, key=lambda x: stages[x] / per_block[x])
        stages[name] += 1
        free -= widths[name]
    return {**stages, "weight_stages": weight_stages, "key_chunk": key_chunk, "value_chunks": value_chunks}
