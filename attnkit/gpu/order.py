"""The order in which work items start, which cuda_src/common/order.cuh describes."""

from typing import Any, NamedTuple

from attnkit.core.problem import Problem
from attnkit.device import structs
from attnkit.device.cuda_runtime import Gpu
from attnkit.gpu import tiling
from attnkit.utils.sizes import ceil_div

Order = structs.struct("common/order.cuh", "Order")


class Work(NamedTuple):
    items: int
    order: Any  # an `Order`


def work_items(problem: Problem, gpu: Gpu, size: int, of_keys: bool = False) -> Work:
    tiles = tiling.tile_count(problem, size, of_keys)
    heads = problem.batch * (problem.kv_heads if of_keys else problem.heads // tiling.packed_heads(problem))
    if not (problem.causal or (problem.variant and problem.variant.has_mask)):  # a mask array is often causal
        return Work(heads * tiles, Order(tiles=tiles, section_heads=1))
    # Heads are sorted by length in sections: as many at a time as keep the rows that they stream in the L2 cache.
    rows = ceil_div((problem.q_len if of_keys else problem.kv_len) * problem.batch, problem.sequences)
    fitting = gpu.l2_bytes // 3 // (problem.dtype.itemsize * rows * (problem.dim + problem.v_dim))
    fitting = (fitting // problem.group or 1) if of_keys else (fitting or 1) * problem.group
    return Work(heads * tiles, Order(tiles=tiles, section_heads=ceil_div(heads, ceil_div(heads, fitting))))
