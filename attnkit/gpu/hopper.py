"""`gpu.hopper`: warpgroup tensor cores fed by the copy engine, for 16-bit inputs on compute capability 9.0."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from attnkit import cuda_runtime, launch
from attnkit.arrays import BFLOAT16, Array
from attnkit.cuda_compiler import Program
from attnkit.cuda_runtime import Gpu
from attnkit.gpu import params, tensor_map, wgmma
from attnkit.gpu.base import GpuStage, macros, why_tiles_overflow
from attnkit.gpu.params import Placement
from attnkit.problem import Problem
from attnkit.sizes import ceil_div, round_up
from attnkit.stage_base import setting

MAX_DIM = 256
_CONSUMER_ROWS = 64
_WARPGROUP = 128
# Per consumer thread, by block_q: what is left for tiles after indices and softmax state.
_TILE_REGISTERS = {128: 208, 192: 132}
SCHEDULE = np.dtype([("counter", params.POINTER), ("q_tiles", np.int32), ("section_heads", np.int32)])
_PARAMETERS = (params.PARAMS, SCHEDULE, *[tensor_map.TENSOR_MAP] * 3)


class Tiles(NamedTuple):
    dim: int  # padded with zeros to what the instructions take
    v_dim: int
    block_q: int
    block_kv: int


@dataclass(frozen=True)
class GpuHopper(GpuStage):
    name = "gpu.hopper"
    idea = "wgmma, TMA, warp specialisation and persistent scheduling"

    block_q: int | None = setting((128, 192))
    block_kv: int | None = setting(range(32, 257, 16))

    def why_not_on(self, capability: int) -> str | None:
        return None if capability == 90 else "it needs compute capability 9.0"

    def why_unsupported(self, problem: Problem) -> str | None:
        if problem.dtype.itemsize != 2:
            return f"it takes float16 and bfloat16, not {problem.dtype}"
        if max(problem.dim, problem.v_dim) > MAX_DIM:
            return f"it takes dim and v_dim up to {MAX_DIM}, not {problem.dim} and {problem.v_dim}"
        if self.block_q or self.block_kv:
            tiles, gpu = self.tiles(problem), cuda_runtime.current_gpu()
            needed, held = tiles.v_dim // 2 + 3 * tiles.block_kv // 4, _TILE_REGISTERS[tiles.block_q]
            if needed > held:
                return f"these tiles need {needed} registers per thread, and {held} are free"
            if reason := why_tiles_overflow(self.program(problem, gpu), gpu):
                return reason
        return super().why_unsupported(problem)

    def tiles(self, problem: Problem, gathers: bool = False) -> Tiles:
        widest = max(problem.dim, problem.v_dim)
        if widest <= 64 and not gathers:
            block_q, block_kv = 192, 128  # bound by exp, so a third consumer helps
        elif round_up(problem.dim, 64) <= 192 and problem.v_dim <= 128:
            block_q, block_kv = 128, 128
        else:
            block_q, block_kv = 128, 96 if widest <= 192 else 80  # the most that shared memory holds
        dim, v_dim = round_up(problem.dim, 16), round_up(problem.v_dim, 32)
        return Tiles(dim, v_dim, self.block_q or block_q, self.block_kv or block_kv)

    def program(self, problem: Problem, gpu: Gpu, at: Placement | None = None) -> Program:
        q, k, v, out = _views(problem, at)
        gathers = not (q.suits_tma and k.suits_tma and v.suits_tma)
        copy_bytes = min(q.row_alignment, k.row_alignment, v.row_alignment)
        tiles = self.tiles(problem, gathers)
        choices = macros(
            problem,
            **tiles._asdict(),
            loader=f"GatherLoader<{copy_bytes}>" if gathers else "TmaLoader",
            wide_stores=problem.out_dtype == problem.dtype and out.row_alignment == 16,
            # Scaling after the maximum needs an order-preserving factor that is safe to multiply by.
            fold_scale=2.0**-60 < problem.scale < 2.0**60,
        )
        shapes = wgmma.header("bf16" if problem.dtype == BFLOAT16 else "f16", tiles.block_kv, tiles.v_dim)
        return Program("forward/5_hopper.cu", "sm_90a", choices, (shapes,))

    def scratch(self, problem: Problem) -> Array:
        return launch.zeroed_counter()

    def launches(self, problem: Problem, gpu: Gpu, at: Placement, scratch_address: int) -> list[launch.Launch]:
        program = self.program(problem, gpu, at)
        block_q, block_kv = program.macro("BLOCK_Q"), program.macro("BLOCK_KV")
        maps = [tensor_map.UNUSED] * 3
        if program.macro("LOADER") == "TmaLoader":
            maps = list(map(tensor_map.encode, _views(problem, at), (_CONSUMER_ROWS, block_kv, block_kv)))
        q_tiles = ceil_div(problem.q_len, block_q)
        schedule = scratch_address, q_tiles, _section_heads(problem, gpu)
        blocks = min(gpu.multiprocessors, problem.batch * problem.heads * q_tiles)
        threads = _WARPGROUP * (1 + block_q // _CONSUMER_ROWS)
        kernel = launch.Kernel(program, "hopper_forward", _PARAMETERS)
        return [kernel.bind(blocks, (threads,), params.fields(problem, at), schedule, *maps)]


def _views(problem: Problem, at: Placement | None) -> list[tensor_map.View]:
    """q, k, v and out. Those not placed yet are taken to be aligned, as new arrays are."""
    queries, keys = (problem.batch, problem.heads, problem.q_len), (problem.batch, problem.kv_heads, problem.kv_len)
    shapes = (*queries, problem.dim), (*keys, problem.dim), (*keys, problem.v_dim), (*queries, problem.v_dim)
    placed = zip(at.addresses, at.strides, strict=False) if at else ()
    places = itertools.chain(placed, itertools.repeat((0, (16, 16, 16, 2))))
    return [tensor_map.View(address, shape, strides) for shape, (address, strides) in zip(shapes, places, strict=False)]


def _section_heads(problem: Problem, gpu: Gpu) -> int:
    """How many heads the scheduler sorts by length at a time: as many as keep their keys in the L2 cache."""
    if not problem.causal:
        return 1
    heads = problem.batch * problem.heads
    kv_head_bytes = 2 * problem.kv_len * (problem.dim + problem.v_dim)
    fitting = max(1, gpu.l2_bytes // 3 // kv_head_bytes) * problem.group
    return ceil_div(heads, ceil_div(heads, fitting))
