"""Whether to decode on the GPU, and how to split the keys. All of it is a pure function of the problem and the card."""

import math
from typing import Any, NamedTuple

from attnkit.core.kernel import Decoded
from attnkit.core.problem import MAX_DECODED_QUERIES, MAX_OFFSET, MAX_SPLIT_QUERIES, Operands, Problem
from attnkit.device import cuda_runtime, structs
from attnkit.device.cuda_runtime import Gpu
from attnkit.gpu import dequantize
from attnkit.utils.sizes import ceil_div, round_up

Plan = structs.struct("decode/plan.cuh", "Plan")
WARPS, MAX_MERGE_WARPS = 4, 8
_MIN_KEYS = 64  # up to these there is nothing to split, and a forward kernel needs only one launch
_MIN_SPLIT_KEYS = 256
_MIN_KEYS_FOR_DOZENS = 2048  # of queries. With fewer keys, the launch that merges would cost what splitting saves.
# With `deterministic`, nothing may depend on the batch or the card.
_INVARIANT_ITEMS, _INVARIANT_MIN_SPLIT_KEYS, _INVARIANT_MERGE_WARPS = 256, 1024, 4


class Tiles(NamedTuple):
    dim: int  # padded
    v_dim: int
    tile_rows: int
    block_kv: int
    stages: int
    resident_blocks: int


def decoded(problem: Problem, operands: Operands) -> Decoded:
    if problem.quantized and not dequantize.is_worthwhile(problem):
        return Decoded.ALL
    if problem.index_block:  # the splits would follow the lists' padding, and so would the bits
        return Decoded.ALL if problem.few_queries and not problem.deterministic else Decoded.NONE
    if not (problem.few_queries or problem.packed or operands.q_lengths is not None):
        return Decoded.NONE
    # Looking for short sequences among long ones costs launches, so it takes keys to spare, which suggest a cache.
    is_worthwhile = problem.kv_len > _MIN_KEYS and (problem.few_queries or problem.kv_len >= 2 * problem.q_len)
    if not (is_worthwhile or problem.deterministic or problem.page_size):
        return Decoded.NONE
    return Decoded.ALL if problem.few_queries else Decoded.SHORT


def beats_forward(problem: Problem, tile_rows: int, row_cost: float) -> bool:
    """Whether to decode a few dozen queries. They would leave a forward kernel's tiles, or the card, partly empty."""
    if problem.few_queries or problem.q_len > MAX_SPLIT_QUERIES or problem.kv_len < _MIN_KEYS_FOR_DOZENS:
        return False
    if problem.deterministic or problem.index_block or problem.packed:
        return False
    gpu = cuda_runtime.current_gpu()
    forward_rows = round_up(problem.batch * problem.heads, gpu.multiprocessors) * MAX_SPLIT_QUERIES
    tiles = problem.batch * problem.kv_heads * ceil_div(problem.q_len * problem.group, tile_rows)
    if 2 * tiles > gpu.multiprocessors:  # too many to split, so they too run in whole waves
        tiles = round_up(tiles, gpu.multiprocessors)
    return row_cost * tiles * tile_rows < forward_rows


def needs_plan_kernel(problem: Problem) -> bool:
    """Whether sequences may differ in their keys, so that a kernel must size their splits. It is IS_PLANNED there."""
    return bool(problem.ragged or (problem.variant and problem.variant.hooks.visible and not problem.index_block))


def merged_heads(problem: Problem, gpu: Gpu) -> int:
    """For each block. On wide heads few blocks fit a multiprocessor, and many would take long even to find no work."""
    return math.gcd(problem.heads, 8) if problem.v_dim > 256 and problem.rows > 16 * gpu.multiprocessors else 1


def merge_warps(problem: Problem, gpu: Gpu) -> int:
    """One row may have all the splits, but many warps for each of many rows would stand in each other's way."""
    if problem.deterministic:
        return _INVARIANT_MERGE_WARPS
    return min(MAX_MERGE_WARPS, 16 * gpu.multiprocessors * merged_heads(problem, gpu) // problem.rows or 1)


def _rows_and_tiles(problem: Problem, tile_rows: int) -> tuple[int, int]:
    """The most rows that read the same keys, and the most tiles in the call. `Sequence` in plan.cuh counts them."""
    longest = problem.few_queries or MAX_DECODED_QUERIES
    together = min(problem.index_block[0], longest) if problem.index_block else longest
    heads = problem.heads_per_list if problem.index_block else problem.group

    def tiles(queries: int) -> int:
        return ceil_div(queries * heads, tile_rows)

    each = longest // together * tiles(together) + tiles(longest % together)
    rows = problem.batch * problem.q_len
    in_all = rows * heads // tile_rows + problem.sequences + (rows // together if problem.index_block else 0)
    return together * heads, problem.heads // heads * min(problem.sequences * each, in_all)


def splits(problem: Problem, gpu: Gpu, tiles: Tiles) -> tuple[int, Any]:
    """The blocks, and the `Plan`. The host may not know the lengths, so it allows for any that they could be."""
    resident, is_planned = gpu.multiprocessors * tiles.resident_blocks, needs_plan_kernel(problem)
    rows, tile_count = _rows_and_tiles(problem, tiles.tile_rows)
    keys = problem.index_count * problem.index_block[1] if problem.index_block else problem.kv_len
    if problem.deterministic:
        target = if_uniform = _INVARIANT_ITEMS
        min_split_keys, by_splitting = _INVARIANT_MIN_SPLIT_KEYS, target * problem.sequences
        if problem.index_block:
            min_split_keys = MAX_OFFSET
    else:
        # Memory is fastest with the fewest streams that keep it busy. One for each multiprocessor will do, if there
        # is little to compute and hardly any is left out.
        is_light = tiles.stages > 2 and rows <= tiles.tile_rows // WARPS
        fills_the_card = gpu.multiprocessors % tile_count <= gpu.multiprocessors // 10
        target, if_uniform = resident, gpu.multiprocessors if is_light and fills_the_card else resident
        min_split_keys, by_splitting = _MIN_SPLIT_KEYS, target if is_planned else if_uniform

    max_splits = keys // min_split_keys
    if not is_planned:  # all tiles are alike
        max_splits = min(max_splits, by_splitting // tile_count)
    max_items = min(tile_count + by_splitting, tile_count * (max_splits or 1))
    # Given spare blocks, the card may put two busy ones on one multiprocessor. A lone sequence is sure to need none.
    is_one_each = problem.sequences == 1 and if_uniform < target
    return min(max_items, if_uniform if is_one_each else 8 * resident), Plan(
        max_items=max_items,
        slot_rows=min(rows, tiles.tile_rows),
        target_items=target,
        target_items_if_uniform=if_uniform,
        min_split_keys=min_split_keys,
        batch_invariant=problem.deterministic,
        merges=is_planned or max_splits > 1,
    )
