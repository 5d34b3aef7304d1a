"""The host half of cuda_src/decode/2_hopper.cu."""

from typing import Any

from attnkit.core.kernel import Decoded
from attnkit.core.problem import MANY_DECODED_ROWS, MAX_SPLIT_QUERIES, Operands, Problem
from attnkit.device.cuda_compiler import Program
from attnkit.device.cuda_runtime import Gpu
from attnkit.device.formats import TENSOR_CORE_DTYPES
from attnkit.device.launch import Function
from attnkit.gpu import decode, hopper, split_kv
from attnkit.gpu.abi.params import Arguments
from attnkit.gpu.abi.tensors import WIDEST, Alignment
from attnkit.gpu.codegen import wgmma
from attnkit.gpu.programs import program_for
from attnkit.utils.sizes import round_up

_TILE_ROWS, _MAX_STAGES = 128, 4
_ROW_COST = 1.3  # in time, over that of a row in a tile of the forward kernel


class Decode(decode.Decode):
    file = "decode/2_hopper.cu"
    dtypes = TENSOR_CORE_DTYPES
    max_dim = 256
    takes_int8_cache = False
    threads = hopper.block_threads(_TILE_ROWS)

    def why_unsupported(self, problem: Problem) -> str | None:
        if problem.few_queries:
            has_many_rows = problem.few_queries * problem.group > MANY_DECODED_ROWS
        else:
            has_many_rows = problem.q_len <= MAX_SPLIT_QUERIES and not problem.packed
        if not has_many_rows or problem.deterministic or problem.index_block:
            return "it is for dozens of rows on each key head"
        return super().why_unsupported(problem)

    def decodes(self, problem: Problem, operands: Operands) -> Decoded:
        if split_kv.beats_forward(problem, _TILE_ROWS, _ROW_COST):
            return Decoded.ALL
        return split_kv.decoded(problem, operands)

    def tiles(self, problem: Problem, gpu: Gpu) -> split_kv.Tiles:
        dim, v_dim = round_up(problem.dim, 16), round_up(problem.v_dim, 32)
        block_kv, k_bytes, v_bytes = 128 if max(dim, v_dim) <= 128 else 64, *(2 * round_up(x, 64) for x in (dim, v_dim))
        stages = (hopper.TILE_BYTES - _TILE_ROWS * k_bytes) // (block_kv * (k_bytes + v_bytes))
        return split_kv.Tiles(dim, v_dim, _TILE_ROWS, block_kv, min(stages, _MAX_STAGES), resident_blocks=1)

    def program(self, problem: Problem, gpu: Gpu, alignment: Alignment, **macros: Any) -> Program:
        tiles = self.tiles(problem, gpu)
        return program_for(
            problem,
            self.file,
            gpu.own_architecture,
            wgmma.header(problem.dtype, tiles.block_kv, tiles.v_dim),
            **macros,
            dim=tiles.dim,
            v_dim=tiles.v_dim,
            stages=tiles.stages,
            threads=self.threads,
            loader=hopper.loader(problem, alignment, tiles.block_kv),
            copy_bytes=alignment.q,
            wide_stores=alignment.out == WIDEST,
            fold_scale=problem.has_ordinary_scale,
        )

    def further_arguments(self, function: Function, problem: Problem, arguments: Arguments) -> dict[str, Any]:
        return hopper.kv_maps(function, arguments, hopper.box_rows(problem, function.macros["BLOCK_KV"]))
