"""The host half of `gpu.naive` and `gpu.tiled`: three kernels that pass the whole score matrix through memory."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from attnkit.core.problem import Problem
from attnkit.device import cuda_runtime, launch
from attnkit.device.cuda_runtime import WARP, Gpu
from attnkit.device.launch import Function
from attnkit.gpu.abi.params import Arguments
from attnkit.gpu.abi.tensors import Alignment
from attnkit.gpu.kernel import GpuKernel
from attnkit.gpu.programs import program_for
from attnkit.utils.errors import UnsupportedError
from attnkit.utils.sizes import ceil_div

_THREADS = 256


class _ThreePass(GpuKernel):
    takes_variants = False

    @abstractmethod
    def blocks(self, problem: Problem) -> tuple[int, int, int]:
        """The grids of the scores, the softmax and the output."""

    def why_not_these_sizes(self, problem: Problem) -> str | None:
        gpu = cuda_runtime.current_gpu()
        if _score_bytes(problem) > gpu.memory_bytes:
            return f"its scores need {_score_bytes(problem):,} bytes, and the GPU has {gpu.memory_bytes:,}"
        return super().why_not_these_sizes(problem)

    def grid(self, functions: list[Function], gpu: Gpu, problem: Problem) -> Any:
        return _score_bytes(problem), *self.blocks(problem)

    def launch(self, functions: list[Function], grid: Any, arguments: Arguments, backward: Any) -> None:
        (scores, softmax, output), (score_bytes, *blocks) = functions, grid
        try:
            matrix = launch.scratch(score_bytes, np.uint8)
        except MemoryError as error:
            raise UnsupportedError(
                f"this stage cannot run: its scores need {score_bytes:,} bytes, more than the GPU has free. "
                "gpu.flash needs none"
            ) from error
        scores(blocks[0], p=arguments.p, scores=matrix.data.ptr)
        softmax(blocks[1], p=arguments.p, scores=matrix.data.ptr)
        output(blocks[2], p=arguments.p, weights=matrix.data.ptr)


def _score_bytes(problem: Problem) -> int:
    return problem.rows * problem.kv_len * problem.acc_dtype.itemsize


class Naive(_ThreePass):
    def functions(self, problem: Problem, gpu: Gpu, alignment: Alignment) -> list[Function]:
        program = program_for(problem, "forward/1_naive.cu", gpu.architecture)
        return [self.function(program, f"naive_{step}", _THREADS) for step in ("scores", "softmax", "output")]

    def blocks(self, problem: Problem) -> tuple[int, int, int]:
        rows = problem.rows
        return (
            ceil_div(rows * problem.kv_len, _THREADS),
            ceil_div(rows, _THREADS),
            ceil_div(rows * problem.v_dim, _THREADS),
        )


@dataclass(frozen=True)
class Tiled(_ThreePass):
    tile: int

    def functions(self, problem: Problem, gpu: Gpu, alignment: Alignment) -> list[Function]:
        program = program_for(problem, "forward/2_tiled.cu", gpu.architecture, tile=self.tile)
        return [
            self.function(program, "tiled_scores", (self.tile, self.tile)),
            self.function(program, "tiled_softmax", (WARP, _THREADS // WARP)),
            self.function(program, "tiled_output", (self.tile, self.tile)),
        ]

    def blocks(self, problem: Problem) -> tuple[int, int, int]:
        row_tiles = problem.batch * problem.heads * ceil_div(problem.q_len, self.tile)
        return (
            row_tiles * ceil_div(problem.kv_len, self.tile),
            ceil_div(problem.rows, _THREADS // WARP),
            row_tiles * ceil_div(problem.v_dim, self.tile),
        )
