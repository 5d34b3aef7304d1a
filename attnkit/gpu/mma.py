"""The host half of `gpu.mma`: the tensor cores of every card from compute capability 8.0."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from attnkit.core.problem import SMALL_HEAD, Problem
from attnkit.device.cuda_runtime import WARP, Gpu
from attnkit.device.formats import FLOAT32, TENSOR_CORE_DTYPES
from attnkit.device.launch import Function
from attnkit.gpu import flash, order, tiling
from attnkit.gpu.abi.params import Arguments
from attnkit.gpu.abi.tensors import WIDEST, Alignment
from attnkit.gpu.kernel import GpuKernel
from attnkit.gpu.programs import program_for
from attnkit.utils.sizes import round_up

_MEMORY_CLASSES = (227 * 1024, 163 * 1024)  # shared memory per block on 9.0 and 10.0, and on 8.0; the rest have 99 KB
FEW_ROWS_BLOCK_KV = 32
_Blocks = dict[int, tuple[tuple[int, int], ...]]  # (block_q, block_kv) by the wider dim, for each of those three
_BLOCKS_16_BIT: _Blocks = {
    64: ((128, 128), (128, 128), (128, 64)),
    128: ((128, 64), (128, 32), (64, 32)),
    192: ((128, 64), (128, 64), (128, 32)),
    256: ((128, 64), (128, 32), (64, 32)),
}
_BLOCKS_FLOAT32: _Blocks = {
    64: ((128, 32), (128, 32), (128, 32)),
    128: ((128, 64), (128, 64), (128, 32)),
    192: ((128, 32), (128, 32), (64, 32)),
    256: ((128, 32), (128, 16), (64, 16)),
}


class Tiles(NamedTuple):
    dim: int  # padded with zeros to what the instructions take
    v_dim: int
    block_q: int
    block_kv: int
    threads: int


@dataclass(frozen=True)
class Forward(GpuKernel):
    dtypes = TENSOR_CORE_DTYPES
    max_dim = 256
    file: ClassVar[str] = "forward/4_mma.cu"
    blocks: ClassVar[_Blocks] = _BLOCKS_16_BIT
    max_warp_rows: ClassVar[int] = 32
    folds_scale: ClassVar[bool] = True

    block_q: int | None = None
    block_kv: int | None = None

    def why_unsupported(self, problem: Problem) -> str | None:
        is_tiled = self.block_q or self.block_kv
        return super().why_unsupported(problem) or (self.why_not_set_tiles(problem) if is_tiled else None)

    def tiles(self, problem: Problem, gpu: Gpu) -> Tiles:
        width = round_up(max(problem.dim, problem.v_dim), 64)
        memory_class = sum(gpu.shared_bytes < needed for needed in _MEMORY_CLASSES)
        block_q, block_kv = self.blocks[width][memory_class]
        if problem.variant and block_q == 128 and width <= 128:  # a variant needs some of the scores' registers
            block_kv = min(block_kv, 64 if width == 64 else 32)
        if problem.has_many_small_heads:
            block_q, block_kv = SMALL_HEAD, min(block_kv, SMALL_HEAD)
        block_q = self.block_q or tiling.fitted(problem, block_q)
        if (
            block_q < 64
        ):  # a block has few warps, so it takes several on a multiprocessor to keep enough loads in flight
            block_kv = min(block_kv, FEW_ROWS_BLOCK_KV)
        block_kv = self.block_kv or tiling.fitted(problem, block_kv, of_keys=True)
        # A warp takes 32 queries where its registers hold their results, and a block keeps at least four warps.
        warp_rows = self.max_warp_rows if width <= 128 and block_q == 128 else 16
        threads = block_q // warp_rows * WARP
        return Tiles(round_up(problem.dim, 16), round_up(problem.v_dim, 32), block_q, block_kv, threads)

    def functions(self, problem: Problem, gpu: Gpu, alignment: Alignment) -> list[Function]:
        tiles = self.tiles(problem, gpu)
        program = program_for(
            problem,
            self.file,
            gpu.architecture,
            **tiles._asdict(),
            copy_bytes=alignment.inputs,
            wide_stores=alignment.out == WIDEST,
            fold_scale=self.folds_scale and problem.has_ordinary_scale,
        )
        return [self.function(program, "mma_forward", tiles.threads)]

    def grid(self, functions: list[Function], gpu: Gpu, problem: Problem) -> Any:
        return order.work_items(problem, gpu, functions[0].macros["BLOCK_Q"])

    def launch(self, functions: list[Function], grid: Any, arguments: Arguments, backward: Any) -> None:
        items, item_order = grid
        functions[0](items, p=arguments.p, order=item_order)


class ForwardFloat32(Forward):
    """Each number reaches the tensor cores as two float16 parts. Where that might show, the kernel writes NaN."""

    dtypes = (FLOAT32,)
    file = "forward/4_mma_float32.cu"
    blocks = _BLOCKS_FLOAT32
    max_warp_rows = 16
    folds_scale = False
    # Then this redoes each tile of the result in which some row starts with NaN.
    repair = flash.Forward(edit=lambda program: program.defining("ONLY_NAN_TILES"))

    def functions(self, problem: Problem, gpu: Gpu, alignment: Alignment) -> list[Function]:
        return [*super().functions(problem, gpu, alignment), *self.repair.functions(problem, gpu, alignment)]

    def grid(self, functions: list[Function], gpu: Gpu, problem: Problem) -> Any:
        return super().grid(functions, gpu, problem), self.repair.grid(functions[1:], gpu, problem)

    def launch(self, functions: list[Function], grid: Any, arguments: Arguments, backward: Any) -> None:
        super().launch(functions, grid[0], arguments, backward)
        self.repair.launch(functions[1:], grid[1], arguments, backward)
