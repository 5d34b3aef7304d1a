"""The host half of `gpu.fp8`: a kernel that quantizes q, k and v into scratch memory, and one that attends to those."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from attnkit.core.problem import Problem
from attnkit.device import launch, structs
from attnkit.device.cuda_runtime import Gpu
from attnkit.device.formats import TENSOR_CORE_DTYPES
from attnkit.device.launch import Function
from attnkit.gpu import hopper, order, tiling
from attnkit.gpu.abi import params
from attnkit.gpu.abi.params import Arguments
from attnkit.gpu.abi.tensors import WIDEST, Alignment
from attnkit.gpu.codegen import expressions, wgmma
from attnkit.gpu.kernel import GpuKernel
from attnkit.gpu.programs import program_for
from attnkit.gpu.scheduler import Scheduler
from attnkit.utils.sizes import ceil_div, round_up

_BLOCKS = "fp8/blocks.cuh"
_Quantized = structs.struct(_BLOCKS, "Quantized")
_QUERY_ROWS, _SUM_ROWS = (structs.constant(_BLOCKS, name) for name in ("QUERY_BLOCK_ROWS", "SUM_ROWS"))
_QUANTIZING_THREADS = 128
_MAX_SLICE_COLUMNS = 128


class Tiles(NamedTuple):
    dim: int  # padded with zeros to what the instructions take
    v_dim: int
    block_q: int
    block_kv: int
    slice_columns: int  # of one product with v. A wide result has no registers for a second copy of all its columns.

    def block_bytes(self) -> tuple[int, int, int]:
        """The sizes of a QueryBlock, a KeyBlock and a ValueBlock."""
        keys = self.block_kv * (self.dim + 4) + 16
        values = (self.v_dim + _SUM_ROWS) * self.block_kv + 4
        return _QUERY_ROWS * (self.dim + 8), round_up(keys, 128), round_up(values, 128)


class _Grid(NamedTuple):
    scheduler: Scheduler
    quantized: Any  # a `Quantized`, whose addresses each call fills in
    quantizing_blocks: int
    scratch_bytes: tuple[int, int, int]  # for q, k and v


@dataclass(frozen=True)
class Forward(GpuKernel):
    dtypes = TENSOR_CORE_DTYPES
    max_dim = 256

    def why_unsupported(self, problem: Problem) -> str | None:
        return super().why_unsupported(problem) or hopper.why_not_listed(problem)

    def tiles(self, problem: Problem) -> Tiles:
        dim, v_dim = round_up(problem.dim, 32), round_up(problem.v_dim, 32)
        bias = problem.variant.bias if problem.variant else None
        has_large_bias = bias is not None and (bias.itemsize > 2 or v_dim > 128)  # it waits in registers
        block_q, block_kv = 128, 64 if has_large_bias or "score" in expressions.long_hooks(problem.variant) else 128
        # A long block spreads the cost of its maximum and its flush. With `deterministic`, padding may not choose it.
        if problem.has_plain_main_loop and max(dim, v_dim) <= 128 and not problem.deterministic:
            block_q = 192 if max(dim, v_dim) <= 64 else 128
            block_kv = 192
        slice_columns = v_dim if v_dim <= _MAX_SLICE_COLUMNS else v_dim // 2
        return Tiles(dim, v_dim, block_q, tiling.fitted(problem, block_kv, of_keys=True), slice_columns)

    def functions(self, problem: Problem, gpu: Gpu, alignment: Alignment) -> list[Function]:
        tiles = self.tiles(problem)
        widths = tiles.block_kv, tiles.slice_columns, tiles.slice_columns + _SUM_ROWS, _SUM_ROWS
        attending = program_for(
            problem,
            "forward/6_fp8.cu",
            gpu.own_architecture,
            wgmma.header_of_8_bits(*widths),
            **tiles._asdict(),
            wide_stores=alignment.out == WIDEST,
            fold_scale=True,
        )
        quantizing = program_for(
            problem.without_options(),
            "fp8/quantize.cu",
            gpu.own_architecture,
            words=params.word_count(problem),
            dim=tiles.dim,
            v_dim=tiles.v_dim,
            block_kv=tiles.block_kv,
            shares_scales=not (problem.variant and problem.variant.hooks.score),  # a score function scales each anyway
            threads=_QUANTIZING_THREADS,
            copy_bytes=alignment.inputs,
        )
        return [
            self.function(attending, "fp8_forward", hopper.block_threads(tiles.block_q), hopper.has_pdl(problem)),
            Function(quantizing, "quantize", _QUANTIZING_THREADS),
        ]

    def grid(self, functions: list[Function], gpu: Gpu, problem: Problem) -> _Grid:
        tiles = self.tiles(problem)
        q_blocks = tiling.block_count(problem, _QUERY_ROWS)
        if problem.page_size:
            kv_blocks = ceil_div(problem.kv_len, tiles.block_kv)
        else:
            kv_blocks = tiling.block_count(problem, tiles.block_kv, of_keys=True)
        queries, keys = problem.batch * problem.heads * q_blocks, problem.kv_batch * problem.kv_heads * kv_blocks
        q_bytes, k_bytes, v_bytes = tiles.block_bytes()
        return _Grid(
            Scheduler(order.work_items(problem, gpu, tiles.block_q), gpu),
            _Quantized(q_blocks=q_blocks, kv_blocks=kv_blocks),
            queries + 2 * keys,
            (queries * q_bytes, keys * k_bytes, keys * v_bytes),
        )

    def launch(self, functions: list[Function], grid: _Grid, arguments: Arguments, backward: Any) -> None:
        (attend, quantize), quantized, (q_bytes, k_bytes, v_bytes) = functions, grid.quantized, grid.scratch_bytes
        scratch = launch.scratch(q_bytes + k_bytes + v_bytes, np.uint8)
        start = scratch.data.ptr
        quantized.q, quantized.k, quantized.v = start, start + q_bytes, start + q_bytes + k_bytes
        quantize(grid.quantizing_blocks, p=arguments.p, quantized=quantized)
        grid.scheduler.launch(attend, p=arguments.p, quantized=quantized)
