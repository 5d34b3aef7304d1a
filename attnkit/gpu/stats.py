"""The host halves of the kernels in cuda_src/stats."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from msgspec.structs import replace

from attnkit.core.problem import Operands, Problem, StatsOperands
from attnkit.device import launch, structs
from attnkit.device.cuda_runtime import WARP, Gpu
from attnkit.device.formats import FLOAT32, TENSOR_CORE_DTYPES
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
_MERGING_THREADS, _MERGING_ROW_LANES = 256, 16
_BLOCKS_PER_MULTIPROCESSOR = 6  # that the splits aim for. These are whole waves, whether 1, 2 or 3 are resident
_MIN_SPLIT_KEYS = 512
_FEW_QUERIES = 64
# (block_kv, resident_blocks) by dim. The parts of a warp's 16 queries take 3 registers for every 4 columns.
_FLOAT32_TILES = {64: (64, 3), 128: (32, 3), 192: (32, 2), 256: (32, 2)}


class _StatsArguments(Arguments):
    def set_arrays(self, problem: Problem, operands: Operands, backward: Any) -> bool:
        return super().set_arrays(problem, replace(operands, out=operands.q), None)  # there is no `out` to write


class _Grid(NamedTuple):
    work: order.Work
    splits: int
    one: float
    sums_integers: bool


class _Summarise(GpuKernel):
    op = "stats"
    arguments_type: ClassVar[type[Arguments]] = _StatsArguments

    @abstractmethod
    def pass_function(self, problem: Problem, gpu: Gpu, alignment: Alignment, finds_key_mass: bool) -> Function: ...

    @abstractmethod
    def work(self, function: Function, gpu: Gpu, problem: Problem) -> order.Work: ...

    def folds_scale(self, problem: Problem) -> bool:
        return False

    def stores_mass(self, function: Function, problem: Problem) -> bool:
        """Whether pass 2 stores `key_mass` itself, which it can if it has only one sum for each key of a head."""
        return False

    def functions(self, problem: Problem, gpu: Gpu, alignment: Alignment) -> list[Function]:
        plain = replace(problem.without_options(), ragged=False, page_size=0)
        converting = program_for(plain, "stats/key_mass.cu", gpu.architecture, threads=_CONVERTING_THREADS)
        first, second = (self.pass_function(_unpacked(problem), gpu, alignment, each) for each in (False, True))
        sizes = {"threads": _MERGING_THREADS, "row_lanes": _MERGING_ROW_LANES}
        merging = program_for(
            problem, "stats/merge.cu", gpu.architecture, **sizes, fold_scale=self.folds_scale(problem)
        )
        merge = Function(merging, "merge_row_sums", _MERGING_THREADS)
        return [first, second, merge, Function(converting, "convert_key_mass", _CONVERTING_THREADS)]

    def grid(self, functions: list[Function], gpu: Gpu, problem: Problem) -> _Grid:
        work = self.work(functions[0], gpu, _unpacked(problem))
        wanted = min(_BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors // work.items, problem.kv_len // _MIN_SPLIT_KEYS)
        splits = 1 if problem.index_block or problem.deterministic else max(1, wanted)
        return _Grid(work, splits, 2.0**problem.mass_bits, not self.stores_mass(functions[1], problem))

    def launch(self, functions: list[Function], grid: _Grid, arguments: Arguments, backward: StatsOperands) -> None:
        (first, second, merge, convert), (row_max, entropy, key_mass) = functions, backward
        partials = launch.scratch(3 * grid.splits * row_max.size, row_max.dtype)
        stats = _Stats(partials=partials.data.ptr, row_max=row_max.data.ptr, entropy=entropy.data.ptr)
        stats.key_mass, stats.one, stats.splits = key_mass.data.ptr, grid.one, grid.splits
        if grid.sums_integers:
            limbs = launch.zeroed_scratch(key_mass.nbytes // 4, np.uint64)
            stats.limbs = limbs.data.ptr
        else:
            key_mass.data.memset_async(0, key_mass.nbytes)  # for the keys that are skipped
        blocks, further = grid.work.items * grid.splits, self.further_arguments(grid)
        first(blocks, p=arguments.p, stats=stats, **further)
        if grid.splits > 1:
            rows = row_max.size
            merge(ceil_div(rows * _MERGING_ROW_LANES, _MERGING_THREADS), p=arguments.p, stats=stats, rows=rows)
        second(blocks, p=arguments.p, stats=stats, **further)
        if grid.sums_integers:
            convert(ceil_div(key_mass.size, _CONVERTING_THREADS), stats=stats, count=key_mass.size)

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

    uses_wgmma: bool = False

    def usual_tiles(self, problem: Problem) -> tuple[int, int, int]:
        """`warp_tiles`, `block_kv` and `resident_blocks`. Up to dim 256, a warp keeps 64 registers of queries."""
        return (2, 64, 3) if problem.dim <= 128 else (1, 64, 3) if problem.dim <= 256 else (1, 32, 1)

    def tiles(self, problem: Problem) -> Tiles:
        (warp_tiles, block_kv, resident_blocks), block_heads = self.usual_tiles(problem), 1
        if problem.index_block:
            warp_tiles = max(1, tiling.fitted(problem, 16 * _WARPS * warp_tiles) // (16 * _WARPS))
        elif problem.deterministic:
            pass  # the bits follow the tiles, so neither the lengths nor the padding may choose those
        elif problem.q_len <= _FEW_QUERIES:
            warp_tiles = 1 if problem.few_queries else warp_tiles
            block_heads = min(_WARPS, 1 << (problem.group - 1).bit_length())
        elif problem.dim <= 64 and problem.dtype != FLOAT32 and problem.has_plain_main_loop:
            block_kv = 128
        return Tiles(warp_tiles, block_heads, block_kv, resident_blocks)

    def folds_scale(self, problem: Problem) -> bool:
        return problem.has_ordinary_scale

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
            is_float32=problem.dtype == FLOAT32,
            copy_bytes=min(alignment.q, alignment.k),
            fold_scale=self.folds_scale(problem),
            finds_key_mass=finds_key_mass,
            # A list may have a key twice. And the integers round, so that the bits would follow the padded length.
            may_store_mass=problem.q_len <= _FEW_QUERIES and not (problem.index_block or problem.deterministic),
        )
        return Function(program, "summarise", _WARPS * WARP)

    def work(self, function: Function, gpu: Gpu, problem: Problem) -> order.Work:
        heads, work = function.macros["BLOCK_HEADS"], order.work_items(problem, gpu, _block_q(function))
        return work._replace(items=work.items // problem.group * ceil_div(problem.group, heads))

    def stores_mass(self, function: Function, problem: Problem) -> bool:
        return function.macros["MAY_STORE_MASS"] and problem.q_len <= _block_q(function)

    def further_arguments(self, grid: _Grid) -> dict[str, Any]:
        return {"order": grid.work.order}


def _block_q(function: Function) -> int:
    return 16 * function.macros["WARP_TILES"] * _WARPS // function.macros["BLOCK_HEADS"]


class TensorCoresFloat32(TensorCores):
    """Each number reaches the tensor cores as three bfloat16 parts. See cuda_src/stats/dots_float32.cuh."""

    dtypes = (FLOAT32,)
    max_dim = 256

    def usual_tiles(self, problem: Problem) -> tuple[int, int, int]:
        return 1, *_FLOAT32_TILES[round_up(problem.dim, 64)]

    def folds_scale(self, problem: Problem) -> bool:
        return False
