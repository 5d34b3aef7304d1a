"""The host half of `gpu.hopper`: warpgroup tensor cores fed by TMA, on compute capability 9.0."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from attnkit.core.problem import SHORT_QUERIES, Problem
from attnkit.device.cuda_runtime import Gpu
from attnkit.device.formats import TENSOR_CORE_DTYPES
from attnkit.device.launch import Function
from attnkit.gpu import hopper_backward_tiles, mma_backward, order, tiling
from attnkit.gpu.abi.params import Arguments
from attnkit.gpu.abi.tensors import NO_TENSOR_MAP, WIDEST, Alignment
from attnkit.gpu.backward import Pass, TensorCoreBackward
from attnkit.gpu.codegen import expressions, wgmma
from attnkit.gpu.kernel import GpuKernel
from attnkit.gpu.programs import program_for
from attnkit.gpu.scheduler import Scheduler
from attnkit.utils.sizes import round_up

CAPABILITY = wgmma.CAPABILITY
ONE_PASS_LENGTH = {False: 4096, True: 8192}  # by `causal`. The float32 copy of d_q weighs more on short calls.
_CONSUMER_ROWS = 64
_WARPGROUP = 128
TILE_BYTES = 226 * 1024
_SWIZZLE_ROWS = 8  # a TMA box must start on a multiple of these
# Per consumer thread, by block_q: what is left for tiles after indices and softmax state.
_TILE_REGISTERS = {128: 208, 192: 132}


class Tiles(NamedTuple):
    dim: int  # padded with zeros to what the instructions take
    v_dim: int
    block_q: int
    block_kv: int


@dataclass(frozen=True)
class Forward(GpuKernel):
    dtypes = TENSOR_CORE_DTYPES
    max_dim = 256

    block_q: int | None = None
    block_kv: int | None = None

    def why_unsupported(self, problem: Problem) -> str | None:
        reason = super().why_unsupported(problem) or why_not_listed(problem)
        if reason or not (self.block_q or self.block_kv):
            return reason or _why_too_short(self, problem)
        tiles = self.tiles(problem)
        needed, held = tiles.v_dim // 2 + 3 * tiles.block_kv // 4, _TILE_REGISTERS[tiles.block_q]
        if needed > held:
            return f"these tiles need {needed} registers per thread, and {held} are free"
        if problem.variant and problem.variant.has_mask and tiles.block_kv > 128:
            return "with a mask, block_kv must be at most 128"
        return self.why_not_set_tiles(problem)

    def tiles(self, problem: Problem, gathers: bool = False) -> Tiles:
        widest = max(problem.dim, problem.v_dim)
        if widest <= 64 and not gathers and problem.has_plain_main_loop:
            # Bound by exp, so a third consumer helps, unless the queries are so few that it would only add padding.
            is_short = round_up(problem.q_len, 128) < round_up(problem.q_len, 192) <= SHORT_QUERIES
            block_q, block_kv = 128 if is_short else 192, 128
        elif round_up(problem.dim, 64) <= 192 and problem.v_dim <= 128:
            block_q, block_kv = 128, 128
        else:
            block_q, block_kv = 128, 96 if widest <= 192 else 80  # the most that shared memory holds
        bias = problem.variant.bias if problem.variant else None
        if bias is not None and (bias.itemsize > 2 or problem.v_dim > 128):  # it waits in registers
            block_kv = 32 if bias.itemsize == 8 or problem.v_dim > 192 else 64
        if not (gathers or self.block_q or self.block_kv) and (keys := _keys_for_three_consumers(problem)):
            block_q, block_kv = 192, keys
        if "score" in expressions.long_hooks(problem.variant):  # each round of its loop moves the whole fragment
            block_kv = min(block_kv, 64)
        dim, v_dim = round_up(problem.dim, 16), round_up(problem.v_dim, 32)
        return Tiles(
            dim, v_dim, self.block_q or block_q, self.block_kv or tiling.fitted(problem, block_kv, of_keys=True)
        )

    def functions(self, problem: Problem, gpu: Gpu, alignment: Alignment) -> list[Function]:
        tiles = self.tiles(problem, gathers=not can_use_tma(problem, alignment))
        program = program_for(
            problem,
            "forward/5_hopper.cu",
            gpu.own_architecture,
            wgmma.header(problem.dtype, tiles.block_kv, tiles.v_dim),
            **tiles._asdict(),
            loader=loader(problem, alignment, tiles.block_kv),
            prefetches_bias=_prefetches_bias(problem, tiles),
            wide_stores=alignment.out == WIDEST,
            fold_scale=problem.has_ordinary_scale,
        )
        return [self.function(program, "hopper_forward", block_threads(tiles.block_q), has_pdl(problem))]

    def grid(self, functions: list[Function], gpu: Gpu, problem: Problem) -> Any:
        macros = functions[0].macros
        return Scheduler(order.work_items(problem, gpu, macros["BLOCK_Q"]), gpu), box_rows(problem, macros["BLOCK_KV"])

    def launch(self, functions: list[Function], grid: Any, arguments: Arguments, backward: Any) -> None:
        (forward,), (scheduler, kv_rows) = functions, grid
        q_map = arguments.q.tensor_map(_CONSUMER_ROWS) if _uses_tma(forward) else NO_TENSOR_MAP
        scheduler.launch(forward, p=arguments.p, q_map=q_map, **kv_maps(forward, arguments, kv_rows))


@dataclass(frozen=True)
class Backward(TensorCoreBackward):
    statistics_kernel = mma_backward.Backward.statistics_kernel  # the same tensor cores, so the same scores
    dq_pass_can_preprocess = True

    atomics: bool = False

    def why_unsupported(self, problem: Problem) -> str | None:
        reason = super().why_unsupported(problem) or why_not_listed(problem, with_keys_resident=True)
        return reason or _why_too_short(self, problem)

    def passes(self, problem: Problem, gpu: Gpu, alignment: Alignment) -> list[Pass]:
        is_long = min(problem.q_len, problem.kv_len) >= ONE_PASS_LENGTH[problem.causal]
        fits = problem.dim <= 128 and problem.v_dim <= round_up(problem.dim, 64) and alignment.suits_tma
        if (
            self.atomics
            and is_long
            and fits
            and problem.has_plain_main_loop
            and not (problem.deterministic or self.edit)
        ):
            return [Pass(makes_d_k=True, makes_d_v=True, atomic_dq=True)]
        return super().passes(problem, gpu, alignment)

    def pass_function(self, problem: Problem, gpu: Gpu, alignment: Alignment, gradients: Pass) -> Function:
        tiles = hopper_backward_tiles.choose(problem, gradients, gathers=not alignment.suits_tma)
        widths = tiles["block_streamed"], tiles["dim"], tiles["v_dim"], *([64] if gradients.atomic_dq else [])
        program = program_for(
            problem,
            "backward/5_hopper.cu",
            gpu.own_architecture,
            wgmma.header(problem.dtype, *widths),
            **self.choices(problem, gradients),
            **self.preprocessing(problem, alignment, gradients),
            **tiles,
            loader="TmaLoader" if alignment.suits_tma else f"WarpLoader<{alignment.inputs}>",
        )
        return self.function(program, "hopper_backward", block_threads(tiles["block_resident"]), has_pdl(problem))

    def work_of(self, function: Function, gpu: Gpu, problem: Problem) -> Any:
        return Scheduler(super().work_of(function, gpu, problem), gpu)

    def launch_pass(self, function: Function, work: Any, arguments: Arguments, b: Any) -> None:
        q_map = k_map = v_map = d_out_map = NO_TENSOR_MAP
        if function.macros["LOADER"] == "TmaLoader":
            resident, streamed = _CONSUMER_ROWS, function.macros["BLOCK_STREAMED"]
            q_rows, kv_rows = (resident, streamed) if function.macros["MAKES_D_Q"] else (streamed, resident)
            q_map, d_out_map = arguments.q.tensor_map(q_rows), arguments.d_out.tensor_map(q_rows)
            k_map, v_map = arguments.k.tensor_map(kv_rows), arguments.v.tensor_map(kv_rows)
        work.launch(function, p=arguments.p, b=b, q_map=q_map, k_map=k_map, v_map=v_map, d_out_map=d_out_map)


def why_not_listed(problem: Problem, with_keys_resident: bool = False) -> str | None:
    """The two consumers share one list, so a block of `indices` must have the rows of both."""
    queries, keys = problem.index_block or (0, 0)
    if tiling.gathers_keys(problem) or queries % 128 or (with_keys_resident and keys % 128):
        return "its tiles do not divide index_block"
    return None


def _keys_for_three_consumers(problem: Problem) -> int | None:
    """Where a third consumer is worth smaller blocks of keys. Those change the bits, so not with `deterministic`."""
    widest, variant = max(problem.dim, problem.v_dim), problem.variant
    if 96 < widest <= 128 and problem.has_plain_main_loop and problem.has_many_long_heads:
        return 80  # each key that comes from the L2 cache serves more queries
    # The producer then has too few registers to follow lengths or to skip blocks.
    if problem.deterministic or problem.ragged or problem.index_block or (variant and variant.hooks.visible):
        return None
    return 64 if widest <= 32 and hopper_backward_tiles.can_prefetch_bias(problem) else None  # bound by the softmax


def _why_too_short(kernel: GpuKernel, problem: Problem) -> str | None:
    """The stage has `gpu.mma`'s kernels for those. A user's copy of it has not."""
    is_left = problem.has_many_small_heads and not kernel.edit
    return "its tiles would be mostly empty" if is_left else None


def can_use_tma(problem: Problem, alignment: Alignment) -> bool:
    return alignment.suits_tma and problem.page_size % _SWIZZLE_ROWS == 0


def has_pdl(problem: Problem) -> bool:
    """With PDL the compiler may move a read of a variant's tables ahead of the wait for the kernel that wrote them."""
    return problem.variant is None and not problem.index_block


def loader(problem: Problem, alignment: Alignment, block_kv: int) -> str:
    """One of cuda_src/hopper/loaders.cuh, for keys and values."""
    if not can_use_tma(problem, alignment):
        return f"GatherLoader<{alignment.inputs},{problem.page_size}>"
    return f"PagedTmaLoader<{problem.page_size},{box_rows(problem, block_kv)}>" if problem.page_size else "TmaLoader"


def _uses_tma(function: Function) -> bool:
    return "TmaLoader" in function.macros["LOADER"]


def kv_maps(function: Function, arguments: Arguments, rows: int) -> dict[str, Any]:
    """The tensor maps that its `loader` takes, for boxes of that many rows."""
    if not _uses_tma(function):
        return {"k_map": NO_TENSOR_MAP, "v_map": NO_TENSOR_MAP}
    return {"k_map": arguments.k.tensor_map(rows), "v_map": arguments.v.tensor_map(rows)}


def _prefetches_bias(problem: Problem, tiles: Tiles) -> bool:
    """If shared memory has room. See cuda_src/hopper/bias_prefetcher.cuh."""
    dim, v_dim = round_up(tiles.dim, 64), round_up(tiles.v_dim, 64)
    elements = tiles.block_q * (dim + tiles.block_kv + 8) + 2 * tiles.block_kv * (dim + v_dim)
    return hopper_backward_tiles.can_prefetch_bias(problem) and 2 * elements <= TILE_BYTES


def box_rows(problem: Problem, block_kv: int) -> int:
    """Of a TMA copy of keys. A box may not cross a page, so there it is the largest power of two that divides both."""
    either = problem.page_size | block_kv
    return either & -either if problem.page_size else block_kv


def block_threads(resident_rows: int) -> int:
    """A producer warpgroup, and a consumer for each 64 rows."""
    return _WARPGROUP * (1 + resident_rows // _CONSUMER_ROWS)
