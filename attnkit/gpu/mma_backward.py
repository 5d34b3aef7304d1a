"""The host half of cuda_src/backward/4_mma.cu."""

from typing import Any, NamedTuple

import numpy as np

from attnkit.core.problem import LONG_LENGTH, SHORT_QUERIES, SMALL_HEAD, Problem
from attnkit.device import launch
from attnkit.device.cuda_runtime import Gpu
from attnkit.device.launch import Function
from attnkit.gpu import mma, tiling
from attnkit.gpu.abi.tensors import Alignment, pointer
from attnkit.gpu.backward import Pass, TensorCoreBackward, only_large_lse_tiles
from attnkit.gpu.order import Work
from attnkit.gpu.programs import program_for
from attnkit.utils.sizes import ceil_div, round_up

ONE_PASS_LENGTH = LONG_LENGTH
_OTHER_SHARED_BYTES = 3072


class Tiles(NamedTuple):
    block_resident: int
    block_streamed: int
    threads: int
    resident_blocks: int = 1  # on a multiprocessor, for which the compiler must leave registers


# With `ordered_dq`, by the dim. Fewer resident keys would make so many atomics that two passes are faster.
_ONE_PASS_TILES = {64: Tiles(128, 32, 128), 128: Tiles(128, 64, 256), 256: Tiles(128, 32, 256)}


class Backward(TensorCoreBackward):
    statistics_kernel = mma.Forward(edit=only_large_lse_tiles)
    dq_pass_can_preprocess = True

    def passes(self, problem: Problem, gpu: Gpu, alignment: Alignment) -> list[Pass]:
        joins = self.joins_dk_and_dv(problem)  # if not, it saves one pass in three, which pays sooner
        is_long = min(problem.q_len, problem.kv_len) >= ONE_PASS_LENGTH or (problem.q_len > SHORT_QUERIES and not joins)
        if not (is_long and problem.has_plain_main_loop and _one_pass_tiles(problem, gpu)):
            return super().passes(problem, gpu, alignment)
        if joins:
            return [Pass(makes_d_k=True, makes_d_v=True, ordered_dq=True)]
        return [Pass(makes_d_k=True, ordered_dq=True), Pass(makes_d_v=True)]

    def pass_function(self, problem: Problem, gpu: Gpu, alignment: Alignment, gradients: Pass) -> Function:
        tiles = (gradients.ordered_dq and _one_pass_tiles(problem, gpu)) or _tiles(problem, gpu, gradients)
        program = program_for(
            problem,
            "backward/4_mma.cu",
            gpu.architecture,
            **self.choices(problem, gradients),
            **self.preprocessing(problem, alignment, gradients),
            **tiles._asdict(),
            dim=round_up(problem.dim, 32),
            v_dim=round_up(problem.v_dim, 32),
            copy_bytes=alignment.inputs,
        )
        return self.function(program, "mma_backward", tiles.threads)

    def work_of(self, function: Function, gpu: Gpu, problem: Problem) -> Work:
        work = super().work_of(function, gpu, problem)
        # A tile of keys follows the one before by two steps. Other heads go between them, so that it seldom waits.
        # Under a causal mask more do, which puts the short tiles last.
        if function.macros["ORDERED_DQ"]:
            heads = gpu.multiprocessors // (2 if problem.causal else 8)
            work.order.section_heads = max(work.order.section_heads, heads)
        return work

    def further_scratch(self, problem: Problem, first_pass: Function, b: Any) -> Any:
        if not (macros := first_pass.macros)["ORDERED_DQ"]:
            return None
        blocks = problem.batch * problem.heads * ceil_div(problem.q_len, macros["BLOCK_STREAMED"])
        sums = launch.scratch(blocks * macros["BLOCK_STREAMED"] * macros["DIM"], np.float32)
        turns = launch.zeroed_scratch(blocks, np.uint32)
        b.dq_acc, b.dq_turns = pointer(sums), pointer(turns)
        return sums, turns


def _fits(problem: Problem, gpu: Gpu, gradients: Pass, resident: int, streamed: int) -> bool:
    d_scores_bytes = 256 if gradients.ordered_dq else 0  # two stages, each 64 columns wide
    resident_row = gradients.resident_row_bytes(problem.dim, problem.v_dim) + d_scores_bytes
    streamed_row = 2 * (round_up(problem.dim, 64) + round_up(problem.v_dim, 64))
    return resident * resident_row + 2 * streamed * streamed_row + _OTHER_SHARED_BYTES <= gpu.shared_bytes


def _one_pass_tiles(problem: Problem, gpu: Gpu) -> Tiles | None:
    dim = round_up(problem.dim, 32)
    tiles = _ONE_PASS_TILES.get(dim) if problem.v_dim <= dim else None
    return tiles if tiles and _fits(problem, gpu, Pass(makes_d_k=True, ordered_dq=True), *tiles[:2]) else None


def _tiles(problem: Problem, gpu: Gpu, gradients: Pass) -> Tiles:
    """The largest that registers and shared memory hold."""
    dim, v_dim = round_up(problem.dim, 32), round_up(problem.v_dim, 32)
    columns, is_wide = gradients.columns(dim, v_dim), round_up(dim, 64) + round_up(v_dim, 64) > 256
    if problem.has_many_small_heads:
        # A block does little but wait for its first loads, so it takes many to keep memory busy.
        return Tiles(SMALL_HEAD, 32, 128, resident_blocks=5 if max(dim, v_dim) <= 32 else 4)
    warp_tiles = 2 if columns <= 128 and problem.has_plain_main_loop else 1  # of 16 rows each
    # A thread has half a register for each column of a warp tile's gradients and scores.
    tile_registers = 192 if problem.has_plain_main_loop else 176
    spare = tile_registers // warp_tiles - columns // 2
    # With four warps each, two blocks share a multiprocessor and hide each other's waits. The widest heads allow one.
    for resident in (128, 64) if warp_tiles == 2 or is_wide else (64,):
        for streamed in (64, 48, 32, 16):
            if streamed <= max(spare, 16) and _fits(problem, gpu, gradients, resident, streamed):
                resident = tiling.fitted(problem, resident, of_keys=not gradients.makes_d_q)
                streamed = tiling.fitted(problem, streamed, of_keys=gradients.makes_d_q)
                if resident < 64:
                    streamed = min(streamed, mma.FEW_ROWS_BLOCK_KV)
                return Tiles(resident, streamed, 2 * resident // (warp_tiles if resident == 128 else 1))
    raise AssertionError("the smallest tiles fit every card")
