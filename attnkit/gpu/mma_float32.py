"""The host half of cuda_src/backward/4_mma_float32.cu."""

from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from attnkit.core.kernel import Run
from attnkit.core.problem import BackwardOperands, Operands, Problem
from attnkit.device import launch, structs
from attnkit.device.cuda_compiler import Program
from attnkit.device.cuda_runtime import WARP, Gpu
from attnkit.device.formats import FLOAT32
from attnkit.device.launch import Function
from attnkit.gpu import flash
from attnkit.gpu.abi.tensors import Alignment, pointer
from attnkit.gpu.backward import Pass
from attnkit.gpu.programs import program_for
from attnkit.utils.sizes import round_up

_HEAD_ARRAYS = structs.constant("backward/range_check.cuh", "HEAD_ARRAYS")
_MAX_JOINED_COLUMNS = 256
_OTHER_SHARED_BYTES = 2048
_REPAIR = flash.Backward(edit=lambda program: program.defining("ONLY_INACCURATE_HEADS"))


class Backward(flash.Backward):
    """Its passes on the tensor cores go first. Those of `gpu.flash` follow, for any head that they got too roughly."""

    dtypes = (FLOAT32,)
    max_dim = 256

    def functions(self, problem: Problem, gpu: Gpu, alignment: Alignment) -> list[Function]:
        # A parameter's gradient is summed with atomics, so a head that is done again would count twice.
        has_params = problem.derivative and problem.derivative.sources
        if problem.is_empty or has_params or problem.index_block or not (tiles := _tiles(problem, gpu)):
            return flash.Backward().functions(problem, gpu, alignment)
        preprocess, *repairs = _REPAIR.functions(problem, gpu, alignment)
        is_joined = round_up(problem.dim, 16) + round_up(problem.v_dim, 16) <= _MAX_JOINED_COLUMNS * tiles.slices
        of_keys = [Pass(makes_d_k=True, makes_d_v=True)] if is_joined else [Pass(makes_d_k=True), Pass(makes_d_v=True)]
        programs = [_program(problem, gpu, alignment, each, tiles) for each in (Pass(makes_d_q=True), *of_keys)]
        passes = [self.function(each, "mma_backward", tiles.threads) for each in programs]
        return [preprocess, *passes, *repairs]

    def plan(self, problem: Problem) -> Run:
        run_passes = super().plan(problem)

        def run(problem: Problem, operands: Operands, backward: BackwardOperands) -> None:
            # The forward kernel's statistics will not do, since `gpu.flash` rounds the scores otherwise.
            run_passes(problem, replace(operands, row_max=None, row_sum=None), backward)

        return run

    def further_scratch(self, problem: Problem, first_pass: Function, b: Any) -> Any:
        amax = launch.zeroed_scratch(problem.sequences * problem.kv_heads * _HEAD_ARRAYS, np.uint32)
        b.head_amax = pointer(amax)
        return amax


class Tiles(NamedTuple):
    resident: int
    streamed: int
    slices: int = 1  # the warps that share a tile of 16 rows

    @property
    def threads(self) -> int:
        return self.resident // 16 * self.slices * WARP


def _tiles(problem: Problem, gpu: Gpu) -> Tiles | None:
    """The most resident rows and warps that shared memory holds; and then the most streamed rows."""
    row_bytes = FLOAT32.itemsize * (round_up(problem.dim, 64) + round_up(problem.v_dim, 64))
    narrow = [Tiles(128, 64)] if row_bytes <= 512 else []  # the registers hold no more beside wider gradients
    for tiles in (*narrow, Tiles(128, 32), Tiles(128, 16), Tiles(64, 16, slices=2), Tiles(64, 16)):
        partial_dots = FLOAT32.itemsize * tiles.streamed * tiles.threads * (tiles.slices > 1)
        if (tiles.resident + 2 * tiles.streamed) * row_bytes + partial_dots + _OTHER_SHARED_BYTES <= gpu.shared_bytes:
            return tiles
    return None


def _program(problem: Problem, gpu: Gpu, alignment: Alignment, gradients: Pass, tiles: Tiles) -> Program:
    return program_for(
        problem,
        "backward/4_mma_float32.cu",
        gpu.architecture,
        **gradients._asdict(),
        dim=round_up(problem.dim, 16 * tiles.slices),
        v_dim=round_up(problem.v_dim, 16 * tiles.slices),
        block_resident=tiles.resident,
        block_streamed=tiles.streamed,
        threads=tiles.threads,
        copy_bytes=alignment.inputs,
        wide_stores=False,
        fold_scale=False,
    )
