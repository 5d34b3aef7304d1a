"""The small kernels that run before an attention kernel, and leave what they find in its `Params`."""

import math
from typing import Any

import numpy as np

from attnkit.core.problem import Operands, Problem
from attnkit.device import launch, structs
from attnkit.device.arrays import Array, broadcast_strides
from attnkit.device.cuda_runtime import WARP, Gpu
from attnkit.device.launch import Function
from attnkit.gpu import tiling
from attnkit.gpu.abi import params
from attnkit.gpu.abi.tensors import Tensor, pointer
from attnkit.gpu.programs import program_for
from attnkit.utils.sizes import ceil_div

_THREADS, _WARPS = 256, 256 // WARP
_GivenIndices = structs.struct("sparse/lists.cu", "GivenIndices")
_HEADER_INTS = structs.constant("common/index_lists.cuh", "HEADER_INTS")
_MaskShape = structs.struct("tools/mask_tiles.cu", "MaskShape")
_MASK_SQUARE = structs.constant("common/mask_tiles.cuh", "MASK_SQUARE")
_MIN_SUMMARISED_KEYS = 256  # with no more, another launch would cost more than it saves


class CleanLists:
    """The host half of cuda_src/sparse/lists.cu."""

    def __init__(self, problem: Problem, gpu: Gpu) -> None:
        program = program_for(problem, "sparse/lists.cu", gpu.architecture, gathers_keys=False, threads=_THREADS)
        self.function = Function(program, "clean_lists", _THREADS)

    def launch(self, problem: Problem, operands: Operands, p: Any) -> Array | None:
        """Gives the memory that must be held until the attention kernel is queued."""
        indices, lists = operands.indices, problem.batch * problem.index_heads * tiling.list_count(problem)
        assert indices is not None
        memory = launch.scratch(lists * (_HEADER_INTS + problem.index_count), np.int32)
        p.indices.lists, p.indices.heads, p.indices.capacity = memory.data.ptr, problem.index_heads, problem.index_count
        given = _GivenIndices(
            sequence_stride=math.prod(indices.shape[1:]) if len(indices) > 1 else 0,
            lists=indices.shape[2],
            bad_sequences=pointer(operands.bad_indices),
        )
        params.set_integers(given.values, indices)
        self.function(ceil_div(lists, _WARPS), p=p, given=given)
        return memory


class SummariseMask:
    """The host half of cuda_src/tools/mask_tiles.cu."""

    def __init__(self, problem: Problem, gpu: Gpu) -> None:
        program = program_for(problem.without_options(), "tools/mask_tiles.cu", gpu.architecture, threads=_THREADS)
        self.function = Function(program, "summarise_mask", _THREADS)

    def launch(self, problem: Problem, operands: Operands, p: Any) -> Array | None:
        if problem.kv_len <= _MIN_SUMMARISED_KEYS:
            p.mask_tiles.data = 0
            return None
        assert operands.mask is not None
        batch, heads, rows, columns = operands.mask.shape
        squares = launch.scratch(
            (batch, heads, ceil_div(rows, _MASK_SQUARE), ceil_div(columns, _MASK_SQUARE)), np.uint8
        )
        p.mask_tiles = Tensor(squares.data.ptr, *broadcast_strides(squares))
        shape, count = _MaskShape(heads=heads, rows=rows, columns=columns), squares.size
        self.function(ceil_div(count, _WARPS), mask=p.mask, shape=shape, squares=squares.data.ptr, count=count)
        return squares


def prelude_for(problem: Problem, gpu: Gpu) -> CleanLists | SummariseMask | None:
    """With `indices` a mask gets no summary, which would read all of its pairs."""
    if problem.index_block:
        return CleanLists(problem, gpu)
    return SummariseMask(problem, gpu) if problem.variant and problem.variant.has_mask else None
