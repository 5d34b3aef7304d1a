"""The host halves of the kernels in cuda_src/jvp."""

from typing import Any, ClassVar

from msgspec.structs import replace

from attnkit.core.kernel import Run
from attnkit.core.problem import Operands, Problem, Tangents
from attnkit.device import structs
from attnkit.device.arrays import is_misaligned
from attnkit.device.cuda_runtime import WARP, Gpu
from attnkit.device.formats import TENSOR_CORE_DTYPES
from attnkit.device.launch import Function
from attnkit.gpu import flash, hopper, order, tiling
from attnkit.gpu.abi import staging
from attnkit.gpu.abi.params import Arguments
from attnkit.gpu.abi.tensors import WIDEST, Alignment, TensorArgument, pointer
from attnkit.gpu.codegen import expressions, wgmma
from attnkit.gpu.kernel import GpuKernel
from attnkit.gpu.programs import program_for
from attnkit.gpu.scheduler import Scheduler
from attnkit.utils.sizes import round_up

_INPUTS = "q", "k", "v"
_MMA_TILES = (128, 64), (128, 32), (64, 32), (64, 16), (32, 16), (16, 16)  # block_q and block_kv, best first
_CONSUMER_ROWS = 64


class DualArguments(Arguments):
    """`Params`, and beside it `Tangents`. An array counts as no better aligned than its tangent."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        kind = structs.struct(
            "jvp/tangents.cuh", "Tangents", KeyTensor="PagedTensor" if problem.page_size else "Tensor"
        )
        self.t = t = kind()
        k, v = (t.k.pool, t.v.pool) if problem.page_size else (t.k, t.v)
        self.t_q, self.t_k, self.t_v, self.t_out = map(TensorArgument, (t.q, k, v, t.out))

    def set_sizes(self, problem: Problem) -> None:
        super().set_sizes(problem)
        self._share_the_page_table(problem)

    def set_arrays(self, problem: Problem, operands: Operands, backward: Any) -> bool:
        changed, tangents = super().set_arrays(problem, operands, None), backward
        self._share_the_page_table(problem)
        self.t.lse = pointer(tangents.lse)
        changed |= self.t_q.point_at(tangents.q) | self.t_k.point_at(tangents.k) | self.t_v.point_at(tangents.v)
        return changed | self.t_out.point_at(tangents.out)

    def alignment(self) -> tuple[Any, ...]:
        of_primals, inputs = Alignment(*super().alignment()), (self.t_q, self.t_k, self.t_v)
        return of_primals._replace(
            d_out=min(each.alignment for each in inputs),  # which only `Alignment.inputs` reads
            out=min(of_primals.out, self.t_out.alignment),
            suits_tma=of_primals.suits_tma and all(each.suits_tma for each in inputs),
        )

    def _share_the_page_table(self, problem: Problem) -> None:
        if problem.page_size:
            self.t.k.table = self.t.v.table = self.p.k.table


class _Jvp(GpuKernel):
    op = "jvp"
    arguments_type: ClassVar[type[Arguments]] = DualArguments

    def max_columns(self, problem: Problem) -> int:
        """Of `v`, for one launch. The registers must hold that many of both results."""
        return 128

    def plan(self, problem: Problem) -> Run:
        """Wider values go a slice at a time, and each slice computes the scores again."""
        step, plan = self.max_columns(problem), super().plan
        widths = {first: min(step, problem.v_dim - first) for first in range(0, problem.v_dim, step)}
        runs = {first: plan(replace(problem, v_dim=width)) for first, width in widths.items()}

        def run(problem: Problem, operands: Operands, tangents: Tangents) -> None:
            if copies := {
                x: staging.plain_copy(getattr(tangents, x)) for x in _INPUTS if is_misaligned(getattr(tangents, x))
            }:
                tangents = tangents._replace(**copies)
            if len(runs) == 1:
                return runs[0](problem, operands, tangents)
            for first, width in widths.items():
                part = ..., slice(first, first + width)
                its_tangents = tangents._replace(v=tangents.v[part], out=tangents.out[part])
                its_operands = replace(operands, v=operands.v[part], out=operands.out[part])
                runs[first](replace(problem, v_dim=width), its_operands, its_tangents)

        return run

    def grid(self, functions: list[Function], gpu: Gpu, problem: Problem) -> Any:
        return order.work_items(problem, gpu, functions[0].macros["BLOCK_Q"])


class Flash(_Jvp):
    def max_columns(self, problem: Problem) -> int:
        return 512 // problem.acc_dtype.itemsize

    def functions(self, problem: Problem, gpu: Gpu, alignment: Alignment) -> list[Function]:
        v_dim = round_up(problem.v_dim, 64)
        block_q = tiling.fitted(problem, flash.resident_rows(problem, 4 * v_dim))  # two results, each with its carry
        sizes = {"block_q": block_q, "block_kv": flash.streamed_rows(problem), "v_dim": v_dim}
        program = program_for(problem, "jvp/3_flash.cu", gpu.architecture, **sizes)
        return [self.function(program, "jvp", (flash.SIDE, flash.SIDE))]

    def launch(self, functions: list[Function], grid: Any, arguments: Any, backward: Any) -> None:
        functions[0](grid.items, p=arguments.p, t=arguments.t)


class Mma(_Jvp):
    dtypes = TENSOR_CORE_DTYPES
    max_dim = 256

    def functions(self, problem: Problem, gpu: Gpu, alignment: Alignment) -> list[Function]:
        dim, v_dim = round_up(problem.dim, 16), round_up(problem.v_dim, 32)
        block_q, block_kv = next(x for x in _MMA_TILES if _tile_bytes(problem, *x) <= gpu.shared_bytes)
        block_q = tiling.fitted(problem, block_q)
        block_kv = tiling.fitted(problem, min(block_kv, _most_keys(problem)), of_keys=True)
        sizes = {"dim": dim, "v_dim": v_dim, "block_q": block_q, "block_kv": block_kv, "threads": block_q // 16 * WARP}
        program = program_for(
            problem,
            "jvp/4_mma.cu",
            gpu.architecture,
            **sizes,
            copy_bytes=alignment.inputs,
            **_flags(problem, alignment),
        )
        return [self.function(program, "jvp", sizes["threads"])]

    def launch(self, functions: list[Function], grid: Any, arguments: Any, backward: Any) -> None:
        functions[0](grid.items, p=arguments.p, t=arguments.t, order=grid.order)


class Hopper(Mma):
    """It leaves to its base what TMA cannot load as whole tiles."""

    def block_kv(self, problem: Problem) -> int:
        keys = next(x for x in (128, 80, 64, 32) if _tile_bytes(problem, 2 * _CONSUMER_ROWS, x) <= hopper.TILE_BYTES)
        return tiling.fitted(problem, min(keys, _most_keys(problem)), of_keys=True)

    def functions(self, problem: Problem, gpu: Gpu, alignment: Alignment) -> list[Function]:
        if not alignment.suits_tma or problem.page_size or hopper.why_not_listed(problem):
            return super().functions(problem, gpu, alignment)
        dim, v_dim, block_kv = round_up(problem.dim, 16), round_up(problem.v_dim, 32), self.block_kv(problem)
        sizes = {"dim": dim, "v_dim": v_dim, "block_q": 2 * _CONSUMER_ROWS, "block_kv": block_kv}
        header = wgmma.header(problem.dtype, block_kv, v_dim)
        program = program_for(
            problem, "jvp/5_hopper.cu", gpu.own_architecture, header, **sizes, **_flags(problem, alignment)
        )
        return [self.function(program, "jvp", hopper.block_threads(sizes["block_q"]))]

    def grid(self, functions: list[Function], gpu: Gpu, problem: Problem) -> Any:
        work = super().grid(functions, gpu, problem)
        return Scheduler(work, gpu) if functions[0].program.file == "jvp/5_hopper.cu" else work

    def launch(self, functions: list[Function], grid: Any, arguments: Any, backward: Any) -> None:
        if not isinstance(grid, Scheduler):
            return super().launch(functions, grid, arguments, backward)
        keys = functions[0].macros["BLOCK_KV"]
        rows = {"q": _CONSUMER_ROWS, "t_q": _CONSUMER_ROWS, "k": keys, "t_k": keys, "v": keys, "t_v": keys}
        maps = {f"{name}_map": getattr(arguments, name).tensor_map(count) for name, count in rows.items()}
        return grid.launch(functions[0], p=arguments.p, t=arguments.t, **maps)


def _tile_bytes(problem: Problem, block_q: int, block_kv: int) -> int:
    """The queries, and two stages of keys and values, each with its tangent."""
    dim, v_dim = round_up(problem.dim, 64), round_up(problem.v_dim, 64)
    return 2 * problem.dtype.itemsize * (block_q * dim + 2 * block_kv * (dim + v_dim))


def _most_keys(problem: Problem) -> int:
    """In a block. A variant's bias, derivatives and masks need registers beside the two sets of scores."""
    if problem.has_plain_main_loop:
        return 128 if problem.v_dim <= 64 else 80
    changes_scores = bool(problem.variant and problem.variant.hooks.score)
    return 32 if expressions.long_hooks(problem.variant) or (changes_scores and problem.v_dim > 64) else 64


def _flags(problem: Problem, alignment: Alignment) -> dict[str, bool]:
    return {"wide_stores": alignment.out == WIDEST, "fold_scale": problem.has_ordinary_scale}
