"""The order in which work items start, which cuda_src/common/order.cuh describes."""

from typing import Any, NamedTuple

from attnkit.core.problem import Problem
from attnkit.device import structs
from attnkit.device.cuda_runtime import Gpu
from attnkit.gpu import tiling
from attnkit.utils.sizes import ceil_div

Order = structs.struct("common/order.cuh", "Order")
_SEQUENCES_TOGETHER = 4


class Work(NamedTuple):
    items: int
    order: Any  # an `Order`


def usable_l2_bytes(gpu: Gpu) -> int:
    """What one array can count on keeping there."""
    return gpu.l2_bytes // 3


def work_items(problem: Problem, gpu: Gpu, size: int, of_keys: bool = False) -> Work:
    tiles = tiling.tile_count(problem, size, of_keys)
    heads = problem.batch * (problem.kv_heads if of_keys else problem.heads // tiling.packed_heads(problem))
    section_heads, variant = 1, problem.variant
    if problem.causal or (variant and variant.has_mask):  # a mask array is often causal
        section_heads = _fitting_heads(problem, gpu, heads, of_keys)
    # A bias is usually the same for every sequence. If the L2 cache cannot keep it, a few read each tile together.
    bias_bytes = variant.bias.itemsize if variant and variant.bias is not None else 0
    if batch_first := bias_bytes * problem.heads * problem.q_len * problem.kv_len > usable_l2_bytes(gpu):
        section_heads = max(section_heads, min(problem.batch, _SEQUENCES_TOGETHER))
    return Work(heads * tiles, Order(tiles=tiles, section_heads=section_heads, batch_first=batch_first))


def _fitting_heads(problem: Problem, gpu: Gpu, heads: int, of_keys: bool) -> int:
    """Heads are sorted by length in sections: as many at a time as keep the rows that they stream in the L2 cache."""
    rows = ceil_div((problem.q_len if of_keys else problem.kv_len) * problem.batch, problem.sequences)
    fitting = usable_l2_bytes(gpu) // (problem.dtype.itemsize * rows * (problem.dim + problem.v_dim))
    fitting = (fitting // problem.group or 1) if of_keys else (fitting or 1) * problem.group
    return ceil_div(heads, ceil_div(heads, fitting))
