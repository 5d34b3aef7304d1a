"""The host half of split-KV decoding, which cuda_src/decode/plan.cuh describes."""

import ctypes
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, ClassVar

import numpy as np

from attnkit.core.kernel import Decoded
from attnkit.core.problem import Operands, Problem
from attnkit.device import cuda_runtime, launch, structs
from attnkit.device.cuda_compiler import Program
from attnkit.device.cuda_runtime import WARP, Gpu
from attnkit.device.formats import FLOAT32, TENSOR_CORE_DTYPES
from attnkit.device.launch import Function
from attnkit.gpu import split_kv
from attnkit.gpu.abi.params import Arguments
from attnkit.gpu.abi.tensors import WIDEST, Alignment
from attnkit.gpu.kernel import GpuKernel
from attnkit.gpu.programs import program_for
from attnkit.gpu.split_kv import MAX_MERGE_WARPS, WARPS, Tiles
from attnkit.utils.context import setting
from attnkit.utils.sizes import ceil_div, round_up

_SHARE_BYTES = ctypes.sizeof(structs.struct("decode/plan.cuh", "SplitKv"))
_PLAN_THREADS, _MAX_MERGE_BLOCKS_PER_HEAD = 256, 16
_MMA_ROW_COST = 4.4  # in time, over that of a row in a tile of `gpu.hopper`
_STAGE_BYTES, _BLOCK_BYTES = 32 * 1024, 110 * 1024  # of shared memory
_scratch_of_plans: ContextVar[dict[Function, Any]] = ContextVar("scratch_of_plans")


def sharing_plans() -> AbstractContextManager[None]:
    """A context for calls on one stream that differ only in their arrays' contents, as a model's layers do in a step.

    They have the same splits, so only the first call of each kernel plans those.
    """
    return setting(_scratch_of_plans, {})


class Decode(GpuKernel):
    """It launches up to three functions: to plan the splits, to attend to each, and to merge them."""

    op = "decode"
    file: ClassVar[str]
    threads: ClassVar[int] = WARPS * WARP
    takes_int8_cache = True

    @abstractmethod
    def tiles(self, problem: Problem, gpu: Gpu) -> Tiles: ...

    def choices(self, problem: Problem, tiles: Tiles, alignment: Alignment) -> dict[str, object]:
        """The macros of its own file, beyond the tiles."""
        return {}

    def program(self, problem: Problem, gpu: Gpu, alignment: Alignment, **macros: Any) -> Program:
        """That of its own file."""
        tiles = self.tiles(problem, gpu)
        macros |= {"dim": tiles.dim, "v_dim": tiles.v_dim, "threads": self.threads}
        return program_for(problem, self.file, gpu.architecture, **macros, **self.choices(problem, tiles, alignment))

    def further_arguments(self, function: Function, problem: Problem, arguments: Arguments) -> dict[str, Any]:
        """What its own function takes beyond `p` and `plan`."""
        return {}

    def decodes(self, problem: Problem, operands: Operands) -> Decoded:
        return split_kv.decoded(problem, operands)

    def functions(self, problem: Problem, gpu: Gpu, alignment: Alignment) -> list[Function]:
        tiles, is_planned = self.tiles(problem, gpu), split_kv.needs_plan_kernel(problem)
        shared = {"tile_rows": tiles.tile_rows, "block_kv": tiles.block_kv}
        if problem.index_block:  # whatever their blocks, a few queries gather their keys
            shared |= {"packed_heads": problem.heads_per_list, "gathers_keys": False}
        planning = program_for(problem, "decode/1_plan.cu", gpu.architecture, **shared, threads=_PLAN_THREADS)
        attending = self.program(
            problem, gpu, alignment, **shared | ({"gathers_keys": True} if problem.index_block else {})
        )
        merge_sizes = {"v_dim": tiles.v_dim, "max_warps": MAX_MERGE_WARPS}
        merging = program_for(problem, "decode/3_merge.cu", gpu.architecture, **shared, **merge_sizes)
        # With PDL the compiler may move a read of a variant's tables ahead of the wait for the kernel that wrote them.
        first_has_pdl = problem.variant is None and not problem.index_block
        return [
            *([Function(planning, "plan_splits", _PLAN_THREADS, pdl=first_has_pdl)] if is_planned else []),
            Function(attending, "decode", self.threads, pdl=is_planned or first_has_pdl),
            Function(merging, "merge_splits", MAX_MERGE_WARPS * WARP, pdl=True),
        ]

    def grid(self, functions: list[Function], gpu: Gpu, problem: Problem) -> Any:
        blocks, plan = split_kv.splits(problem, gpu, self.tiles(problem, gpu))
        shares_bytes = _SHARE_BYTES * (problem.sequences + 1)
        partials = plan.max_items * plan.slot_rows * (problem.v_dim + 2) if plan.merges else 0
        # Beside long sequences, most of those that are decoded have one query. Even a block with no work takes time.
        queries = ceil_div(problem.batch * problem.q_len, problem.sequences) if problem.few_queries else 1
        per_head = min(queries, _MAX_MERGE_BLOCKS_PER_HEAD)
        heads = split_kv.merged_heads(problem, gpu)
        merge_blocks, warps = problem.sequences * problem.heads // heads * per_head, split_kv.merge_warps(problem, gpu)
        merging = merge_blocks, warps * WARP, per_head, heads
        blocks = round_up(blocks, functions[-2].macros.get("CLUSTER", 1))
        return problem, blocks, plan, shares_bytes, shares_bytes + partials * problem.acc_dtype.itemsize, merging

    def launch(self, functions: list[Function], grid: Any, arguments: Arguments, backward: Any) -> None:
        (*planning, decode, merge), (problem, blocks, plan, shares_bytes, scratch_bytes, merging) = functions, grid
        earlier = {} if problem.variant else _scratch_of_plans.get({})  # the splits follow a mask, too
        plan.is_reused = decode in earlier
        scratch = earlier[decode] = earlier[decode] if plan.is_reused else launch.scratch(scratch_bytes, np.uint8)
        plan.shares, plan.partials = scratch.data.ptr, scratch.data.ptr + shares_bytes
        for plan_splits in () if plan.is_reused else planning:
            plan_splits(1, p=arguments.p, plan=plan)
        decode(blocks, p=arguments.p, plan=plan, **self.further_arguments(decode, problem, arguments))
        if plan.merges:
            merge_blocks, threads, per_head, heads = merging
            merge(merge_blocks, threads, p=arguments.p, plan=plan, blocks_per_head=per_head, heads_per_block=heads)

    def configuration(self, problem: Problem, operands: Operands) -> Mapping[str, object]:
        gpu = cuda_runtime.current_gpu()
        tiles = self.tiles(problem, gpu)
        return {
            "source": f"cuda_src/{self.file}",
            **tiles._asdict(),
            "blocks": split_kv.splits(problem, gpu, tiles)[0],
        }


class Simt(Decode):
    """On the CUDA cores, for every dtype, dim and GPU."""

    file = "decode/2_simt.cu"

    def tiles(self, problem: Problem, gpu: Gpu) -> Tiles:
        dim, v_dim = round_up(problem.dim, 32), round_up(problem.v_dim, 32)
        registers = (dim + 2 * v_dim) // WARP * problem.acc_dtype.itemsize // 4  # for each row
        warp_rows = 4 if registers <= 24 else 2 if registers <= 48 else 1
        return Tiles(dim, v_dim, WARPS * warp_rows, block_kv=128, stages=1, resident_blocks=4)


class SimtFloat32(Simt):
    """For `gpu.mma`, whose tensor cores would gain float32 nothing at the speed of memory."""

    dtypes = (FLOAT32,)
    max_dim = 256


class Mma(Decode):
    file = "decode/2_mma.cu"
    dtypes = TENSOR_CORE_DTYPES
    max_dim = 256

    def decodes(self, problem: Problem, operands: Operands) -> Decoded:
        if split_kv.beats_forward(problem, WARPS * 16, _MMA_ROW_COST):
            return Decoded.ALL
        return split_kv.decoded(problem, operands)

    def tiles(self, problem: Problem, gpu: Gpu) -> Tiles:
        dim, v_dim, size = round_up(problem.dim, 32), round_up(problem.v_dim, 32), problem.stored_dtype.itemsize
        fitting_keys = _STAGE_BYTES // (round_up(dim * size, 128) + round_up(v_dim * size, 128))
        block_kv = 128 if fitting_keys >= 128 else 64 if fitting_keys >= 64 else 32
        stages = 3 if gpu.shared_bytes > _BLOCK_BYTES and not problem.quantized else 2
        return Tiles(dim, v_dim, WARPS * 16, block_kv, stages, gpu.shared_bytes // _BLOCK_BYTES or 1)

    def choices(self, problem: Problem, tiles: Tiles, alignment: Alignment) -> dict[str, object]:
        return {
            "copy_bytes": WIDEST if problem.quantized else min(alignment.k, alignment.v),
            "key_tile": "Tile8" if problem.quantized else "Tile16",
            "stages": tiles.stages,
            "resident_blocks": tiles.resident_blocks,
        }
