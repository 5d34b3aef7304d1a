"""The host half of `gpu.flash`: one fused kernel on the CUDA cores, for every dtype, dim and GPU."""

from dataclasses import dataclass
from typing import Any

from attnkit.core.problem import Problem
from attnkit.device.cuda_runtime import Gpu
from attnkit.device.launch import Function
from attnkit.gpu import order, tiling
from attnkit.gpu.abi.params import Arguments
from attnkit.gpu.abi.tensors import Alignment
from attnkit.gpu.backward import GpuBackward, Pass, only_large_lse_tiles
from attnkit.gpu.kernel import GpuKernel
from attnkit.gpu.programs import program_for
from attnkit.utils.sizes import round_up

SIDE = 16  # a block is a square of threads
_OUTPUT_TILE_BYTES = 64 * 1024  # the output tile lives in registers: this is 64 of them per thread


@dataclass(frozen=True)
class Forward(GpuKernel):
    block_q: int | None = None
    block_kv: int | None = None

    def why_unsupported(self, problem: Problem) -> str | None:
        is_tiled = self.block_q or self.block_kv
        return super().why_unsupported(problem) or (self.why_not_set_tiles(problem) if is_tiled else None)

    def functions(self, problem: Problem, gpu: Gpu, alignment: Alignment) -> list[Function]:
        v_dim = round_up(problem.v_dim, 64)
        program = program_for(
            problem,
            "forward/3_flash.cu",
            gpu.architecture,
            block_q=self.block_q or tiling.fitted(problem, resident_rows(problem, v_dim)),
            block_kv=self.block_kv or streamed_rows(problem),
            v_dim=v_dim,
            max_shared_bytes=gpu.shared_bytes,
        )
        return [self.function(program, "flash_forward", (SIDE, SIDE))]

    def grid(self, functions: list[Function], gpu: Gpu, problem: Problem) -> Any:
        return order.work_items(problem, gpu, functions[0].macros["BLOCK_Q"]).items

    def launch(self, functions: list[Function], grid: Any, arguments: Arguments, backward: Any) -> None:
        functions[0](grid, p=arguments.p)


class Backward(GpuBackward):
    statistics_kernel = Forward(edit=only_large_lse_tiles)

    def joins_dk_and_dv(self, problem: Problem) -> bool:
        columns = round_up(problem.dim, 64) + round_up(problem.v_dim, 64)
        return SIDE * columns * problem.acc_dtype.itemsize <= _OUTPUT_TILE_BYTES

    def pass_function(self, problem: Problem, gpu: Gpu, alignment: Alignment, gradients: Pass) -> Function:
        dim, v_dim = round_up(problem.dim, 64), round_up(problem.v_dim, 64)
        program = program_for(
            problem,
            "backward/3_flash.cu",
            gpu.architecture,
            **gradients._asdict(),
            dim=dim,
            v_dim=v_dim,
            block_resident=tiling.fitted(
                problem, resident_rows(problem, gradients.columns(dim, v_dim)), not gradients.makes_d_q
            ),
            block_streamed=streamed_rows(problem),
        )
        return self.function(program, "flash_backward", (SIDE, SIDE))


def resident_rows(problem: Problem, columns: int) -> int:
    row_bytes = columns * problem.acc_dtype.itemsize
    return next((rows for rows in (64, 32) if rows * row_bytes <= _OUTPUT_TILE_BYTES), SIDE)


def streamed_rows(problem: Problem) -> int:
    return 256 // problem.acc_dtype.itemsize
