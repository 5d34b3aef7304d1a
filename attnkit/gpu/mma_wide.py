"""The host half of `gpu.mma` for heads wider than 256, which cuda_src/wide/slices.cuh describes."""

from dataclasses import dataclass
from typing import ClassVar

from attnkit.core.problem import MAX_DIM, Problem
from attnkit.device.cuda_runtime import WARP, Gpu
from attnkit.device.formats import TENSOR_CORE_DTYPES
from attnkit.device.launch import Function
from attnkit.gpu import decode, mma, split_kv
from attnkit.gpu.abi.tensors import WIDEST, Alignment
from attnkit.gpu.backward import Pass, TensorCoreBackward, only_large_lse_tiles
from attnkit.gpu.kernel import GpuKernel
from attnkit.gpu.programs import program_for
from attnkit.utils.sizes import round_up

_ROWS, _SLICES = 32, 4
_THREADS = _ROWS // 16 * _SLICES * WARP


def _dims(problem: Problem) -> dict[str, int]:
    """Padded so that a slice is a multiple of 32 wide."""
    return {"dim": round_up(problem.dim, 32 * _SLICES), "v_dim": round_up(problem.v_dim, 32 * _SLICES)}


def _streamed_rows(problem: Problem, gpu: Gpu, products: int = 1) -> int:
    """A streamed row has two stages, and a float for each warp's part of each of its dot products."""
    row_bytes = 2 * problem.dtype.itemsize * sum(_dims(problem).values()) + products * 4 * _ROWS * _SLICES
    return 32 if 32 * row_bytes + 1024 <= gpu.shared_bytes else 16


def reads_v_from_k(problem: Problem, alignment: Alignment) -> bool:
    """Whether v is the first columns of k, so that one load of a row serves both."""
    return alignment.v_in_k and problem.v_dim <= problem.dim


def forward_macros(problem: Problem, alignment: Alignment) -> dict[str, object]:
    """Those of every wide kernel that computes a result."""
    return {
        "v_in_k": reads_v_from_k(problem, alignment),
        "copy_bytes": alignment.q if problem.quantized else alignment.inputs,
        "wide_stores": alignment.out == WIDEST,
        "fold_scale": problem.has_ordinary_scale,
    }


@dataclass(frozen=True)
class Forward(mma.Forward):
    max_dim = MAX_DIM

    def functions(self, problem: Problem, gpu: Gpu, alignment: Alignment) -> list[Function]:
        tiles = {**_dims(problem), "block_q": _ROWS, "block_kv": _streamed_rows(problem, gpu), "threads": _THREADS}
        macros = forward_macros(problem, alignment)
        program = program_for(problem, "forward/4_mma_wide.cu", gpu.architecture, **tiles, **macros)
        return [self.function(program, "mma_wide_forward", _THREADS)]


class Decode(decode.Decode):
    file = "decode/2_mma_wide.cu"
    dtypes = TENSOR_CORE_DTYPES
    threads = _THREADS

    def tiles(self, problem: Problem, gpu: Gpu) -> split_kv.Tiles:
        blocks = {"tile_rows": _ROWS, "block_kv": _streamed_rows(problem, gpu)}
        return split_kv.Tiles(**_dims(problem), **blocks, stages=2, resident_blocks=1)

    def choices(self, problem: Problem, tiles: split_kv.Tiles, alignment: Alignment) -> dict[str, object]:
        return forward_macros(problem, alignment)


class Backward(TensorCoreBackward):
    max_dim = MAX_DIM
    statistics_kernel: ClassVar[GpuKernel] = Forward(edit=only_large_lse_tiles)

    def joins_dk_and_dv(self, problem: Problem) -> bool:
        return False

    def pass_function(self, problem: Problem, gpu: Gpu, alignment: Alignment, gradients: Pass) -> Function:
        program = program_for(
            problem,
            "backward/4_mma_wide.cu",
            gpu.architecture,
            **self.choices(problem, gradients),
            **_dims(problem),
            block_resident=_ROWS,
            block_streamed=_streamed_rows(problem, gpu, products=2),
            threads=_THREADS,
            copy_bytes=alignment.inputs,
        )
        return self.function(program, "mma_wide_backward", _THREADS)
