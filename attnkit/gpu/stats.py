"""The host halves of the kernels in cuda_src/stats."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from msgspec.structs import replace

from attnkit.core.problem import Operands, Problem, StatsOperands
from attnkit.device import launch, structs
from attnkit.device.cuda_runtime import WARP, Gpu
from attnkit.device.formats import TENSOR_CORE_DTYPES
from attnkit.device.launch import Function
from attnkit.gpu import flash, order, tiling
from attnkit.gpu.abi.params import Arguments
from attnkit.gpu.abi.tensors import Alignment
from attnkit.gpu.codegen import wgmma
from attnkit.gpu.kernel import GpuKernel
from attnkit.gpu.programs import program_for
from attnkit.utils.sizes import ceil_div, round_up

_Stats = structs.struct("stats/sums.cuh", "Stats")
_CONVERTING_THREADS, _WARPS = 256, 4
_BLOCKS_PER_MULTIPROCESSOR = 8  # that the splits aim for
_MIN_SPLIT_KEYS = 512


class _StatsArguments(Arguments):
    def set_arrays(self, problem: Problem, operands: Operands, backward: Any) -> bool:
        return super().set_arrays(problem, replace(operands, out=operands.q), None)  # there is no `out` to write


class _Grid(NamedTuple):
    work: order.Work
    splits: int
    one: float


class _Summarise(GpuKernel):
    op = "stats"
    arguments_type: ClassVar[type[Arguments]] = _StatsArguments

    @abstractmethod
    def pass_function(self, problem: Problem, gpu: Gpu, alignment: Alignment, finds_key_mass: bool) -> Function: ...

    @abstractmethod
    def work(self, function: Function, gpu: Gpu, problem: Problem) -> order.Work: ...

    def functions(self, problem: Problem, gpu: Gpu, alignment: Alignment) -> list[Function]:
        plain = replace(problem.without_options(), ragged=False, page_size=0)
        converting = program_for(plain, "stats/key_mass.cu", gpu.architecture, threads=_CONVERTING_THREADS)
        passes = (self.pass_function(_unpacked(problem), gpu, alignment, second) for second in (False, True))
        return [*passes, Function(converting, "convert_key_mass", _CONVERTING_THREADS)]

    def grid(self, functions: list[Function], gpu: Gpu, problem: Problem) -> _Grid:
        work = self.work(functions[0], gpu, _unpacked(problem))
        wanted = min(_BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors // work.items, problem.kv_len // _MIN_SPLIT_KEYS)
        splits = 1 if problem.index_block or problem.deterministic else max(1, wanted)
        return _Grid(work, splits, 2.0**problem.mass_bits)

    def launch(self, functions: list[Function], grid: _Grid, arguments: Arguments, backward: StatsOperands) -> None:
        (*passes, convert), (row_max, entropy, key_mass) = functions, backward
        partials = launch.scratch(3 * grid.splits * row_max.size, row_max.dtype)
        limbs = launch.zeroed_scratch(key_mass.nbytes // 4, np.uint64)
        stats = _Stats(partials=partials.data.ptr, row_max=row_max.data.ptr, entropy=entropy.data.ptr)
        stats.limbs, stats.one, stats.splits = limbs.data.ptr, grid.one, grid.splits
        for each in passes:
            each(grid.work.items * grid.splits, p=arguments.p, stats=stats, **self.further_arguments(grid))
        convert(
            ceil_div(key_mass.size, _CONVERTING_THREADS), stats=stats, key_mass=key_mass.data.ptr, count=key_mass.size
        )

    def further_arguments(self, grid: _Grid) -> dict[str, Any]:
        return {}


def _unpacked(problem: Problem) -> Problem:
    """Each head has a `key_mass` of its own, so heads that share a list of `indices` do not share a tile here."""
    return replace(problem, index_heads=problem.heads) if problem.index_block else problem


class Simt(_Summarise):
    def pass_function(self, problem: Problem, gpu: Gpu, alignment: Alignment, finds_key_mass: bool) -> Function:
        block_q = flash.SIDE if problem.few_queries else tiling.fitted(problem, 64)
        sizes = {"block_q": block_q, "block_kv": flash.streamed_rows(problem)}
        program = program_for(problem, "stats/simt.cu", gpu.architecture, **sizes, finds_key_mass=finds_key_mass)
        return Function(program, "summarise", (flash.SIDE, flash.SIDE))

    def work(self, function: Function, gpu: Gpu, problem: Problem) -> order.Work:
        return order.work_items(problem, gpu, function.macros["BLOCK_Q"])


class Tiles(NamedTuple):
    warp_tiles: int
    block_heads: int
    block_kv: int
    resident_blocks: int


@dataclass(frozen=True)
class TensorCores(_Summarise):
    dtypes = TENSOR_CORE_DTYPES

    uses_wgmma: bool

    def tiles(self, problem: Problem) -> Tiles:
        warp_tiles, block_heads = 2 if problem.dim <= 128 else 1, 1  # a warp keeps up to 64 registers of queries
        block_kv = 64 if problem.dim <= 256 else 32
        if problem.index_block:
            warp_tiles = max(1, tiling.fitted(problem, 16 * _WARPS * warp_tiles) // (16 * _WARPS))
        elif problem.deterministic:
            pass  # the bits follow the tiles, so neither the lengths nor the padding may choose those
        elif problem.q_len <= 64:
            warp_tiles = 1 if problem.few_queries else warp_tiles
            block_heads = min(_WARPS, 1 << (problem.group - 1).bit_length())
        elif problem.dim <= 64 and problem.has_plain_main_loop:
            block_kv = 128
        return Tiles(warp_tiles, block_heads, block_kv, 3 if problem.dim <= 256 else 1)

    def pass_function(self, problem: Problem, gpu: Gpu, alignment: Alignment, finds_key_mass: bool) -> Function:
        tiles = self.tiles(problem)
        program = program_for(
            problem,
            "stats/tensor_cores.cu",
            gpu.own_architecture,
            *([wgmma.header(problem.dtype, tiles.block_kv)] if self.uses_wgmma else []),
            **tiles._asdict(),
            dim=round_up(problem.dim, 16),
            threads=_WARPS * WARP,
            uses_wgmma=self.uses_wgmma,
            copy_bytes=min(alignment.q, alignment.k),
            fold_scale=problem.has_ordinary_scale,
            finds_key_mass=finds_key_mass,
        )
        return Function(program, "summarise", _WARPS * WARP)

    def work(self, function: Function, gpu: Gpu, problem: Problem) -> order.Work:
        heads = function.macros["BLOCK_HEADS"]
        work = order.work_items(problem, gpu, 16 * function.macros["WARP_TILES"] * _WARPS // heads)
        return work._replace(items=work.items // problem.group * ceil_div(problem.group, heads))

    def further_arguments(self, grid: _Grid) -> dict[str, Any]:
        return {"order": grid.work.order}
