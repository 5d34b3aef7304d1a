"""The host half of decoding, which cuda_src/decode/plan.cuh describes."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from attnkit import cuda_compiler, cuda_runtime, launch
from attnkit.cuda_compiler import Program
from attnkit.cuda_runtime import Gpu
from attnkit.gpu import params
from attnkit.gpu.base import GpuStage, program_for
from attnkit.gpu.params import POINTER, Placement
from attnkit.gpu.views import views
from attnkit.problem import MAX_DECODED_QUERIES, Operands, Problem
from attnkit.sizes import ceil_div, round_up

_SIZES = ("most_items", "slot_rows", "wanted_items", "least_keys", "each_alone")
PLAN = np.dtype([("shares", POINTER), ("partials", POINTER), *((name, np.int32) for name in _SIZES)], align=True)
_SHARE_BYTES = 16
_WARP, _WARPS, _PLAN_THREADS, _MOST_MERGE_WARPS = 32, 4, 256, 16
_FEWEST_KEYS = 64  # up to these, one forward kernel is quicker than the three
_WAVES = 2  # the items that each resident block gets, so that those which finish early find more
_LEAST_SPLIT_KEYS = 256
# With `deterministic`, nothing may depend on the batch or the card.
_ITEMS_ALONE, _LEAST_SPLIT_KEYS_ALONE, _MERGE_WARPS_ALONE = 256, 1024, 4


class Tiles(NamedTuple):
    on_tensor_cores: bool
    dim: int  # padded
    v_dim: int
    tile_rows: int
    block_kv: int
    resident_blocks: int


class Plan(NamedTuple):
    tiles: Tiles
    sizes: tuple[int, ...]  # the values of `_SIZES`
    blocks: int
    merge_warps: int
    shares_bytes: int
    scratch_bytes: int


@dataclass(frozen=True)
class Decoding(GpuStage):
    """A stage that gives sequences with few queries to the decoding kernels, unless its tiles are set."""

    takes_variants = True
    has_tensor_cores: ClassVar[bool] = False

    def why_unsupported(self, problem: Problem) -> str | None:
        if problem.quantized and self.has_settings:
            return "an 8-bit cache is read by the decoding kernels, which have no settings"
        return super().why_unsupported(problem)

    def configuration(self, problem: Problem, operands: Operands) -> Mapping[str, object]:
        if not (plan := _plan(self, problem)):
            return super().configuration(problem, operands)
        if not _decodes_all(problem):
            return {**super().configuration(_the_rest(problem), operands), "short_sequences": _source(plan.tiles)}
        return {"source": _source(plan.tiles), **plan.tiles._asdict(), "blocks": plan.blocks}

    def queue(self, problem: Problem, at: Placement) -> None:
        # Row statistics are for a backward pass, which must meet the very scores of its own kernel.
        if at.addresses[_ROW_MAX] or not (plan := _plan(self, problem)):
            return super().queue(problem, at)
        scratch = launch.scratch(plan.scratch_bytes, np.uint8)
        for each in _launches(plan, problem, at, scratch.data.ptr):
            each()
        if not _decodes_all(problem):
            super().queue(_the_rest(problem), at)


_ROW_MAX = Operands._fields.index("row_max")


def _decodes_all(problem: Problem) -> bool:
    return problem.quantized or problem.few_queries is not None


def _the_rest(problem: Problem) -> Problem:
    return problem.but(leaves_decoded=True)


def _is_worthwhile(problem: Problem) -> bool:
    if not (_decodes_all(problem) or problem.ragged):
        return False
    if problem.deterministic or problem.page_size:
        return True
    # Where only the GPU knows which sequences are short, finding out costs launches. Keys to spare suggest a cache.
    return problem.kv_len > _FEWEST_KEYS and (_decodes_all(problem) or problem.kv_len >= 2 * problem.q_len)


def tiles_for(problem: Problem, gpu: Gpu, has_tensor_cores: bool) -> Tiles:
    dim, v_dim = round_up(problem.dim, 32), round_up(problem.v_dim, 32)
    if not (has_tensor_cores and problem.dtype.itemsize == 2):
        registers = (dim + 2 * v_dim) // _WARP * problem.sum_dtype.itemsize // 4  # for each row
        strip_rows = 4 if registers <= 24 else 2 if registers <= 48 else 1
        return Tiles(False, dim, v_dim, _WARPS * strip_rows, 128, 4)
    key_bytes = sum(round_up(size * problem.stored_dtype.itemsize, 128) for size in (dim, v_dim))
    block_kv = next(keys for keys in (128, 64, 32) if keys * key_bytes <= 32 * 1024)
    resident_blocks = min(3 if dim + 2 * v_dim <= 384 else 2, gpu.shared_bytes // (70 * 1024))
    return Tiles(True, dim, v_dim, _WARPS * 16, block_kv, resident_blocks)


@functools.lru_cache(maxsize=1024)
def _plan(stage: Decoding, problem: Problem) -> Plan | None:
    """The host may not know the lengths, so it makes room for the most items that they could give."""
    if stage.has_settings or not _is_worthwhile(problem):
        return None
    gpu = cuda_runtime.current_gpu()
    tiles = tiles_for(problem, gpu, stage.has_tensor_cores)
    rows = problem.group * (problem.few_queries or (problem.q_len if problem.quantized else MAX_DECODED_QUERIES))
    all_rows = problem.group * problem.batch * problem.q_len
    tile_count = problem.kv_heads * min(
        problem.sequences * ceil_div(rows, tiles.tile_rows), all_rows // tiles.tile_rows + problem.sequences
    )
    resident = gpu.multiprocessors * tiles.resident_blocks
    if problem.deterministic:
        wanted, least_keys, by_splitting = _ITEMS_ALONE, _LEAST_SPLIT_KEYS_ALONE, _ITEMS_ALONE * problem.sequences
    else:
        wanted, least_keys, by_splitting = _WAVES * resident, _LEAST_SPLIT_KEYS, _WAVES * resident
    most_items = min(tile_count + by_splitting, tile_count * max(1, problem.kv_len // least_keys))

    # A row may have all the splits, but many warps for each of many rows would only stand in each other's way.
    merge_warps = min(_MOST_MERGE_WARPS, max(1, 32 * gpu.multiprocessors // (all_rows * problem.kv_heads)))
    slot_rows, shares_bytes = min(rows, tiles.tile_rows), _SHARE_BYTES * (problem.sequences + 1)
    return Plan(
        tiles,
        (most_items, slot_rows, wanted, least_keys, problem.deterministic),
        min(most_items, 8 * resident),
        _MERGE_WARPS_ALONE if problem.deterministic else merge_warps,
        shares_bytes,
        shares_bytes + most_items * slot_rows * (problem.v_dim + 2) * problem.sum_dtype.itemsize,
    )


def _source(tiles: Tiles) -> str:
    return f"cuda_src/decode/2_{'mma' if tiles.on_tensor_cores else 'cores'}.cu"


def programs(problem: Problem, gpu: Gpu, tiles: Tiles, at: Placement | None = None) -> list[Program]:
    """To plan, to attend and to merge."""

    def program(file: str, **choices: object) -> Program:
        shared = {"tile_rows": tiles.tile_rows, "block_kv": tiles.block_kv}
        return program_for(problem, file.removeprefix("cuda_src/"), f"sm_{gpu.capability}", **shared, **choices)

    choices: dict[str, object] = {"dim": tiles.dim, "v_dim": tiles.v_dim, "threads": _WARPS * _WARP}
    if tiles.on_tensor_cores:
        _, k, v, _ = views(problem, at)
        choices["copy_bytes"] = 16 if problem.quantized else min(k.row_alignment, v.row_alignment)
        choices |= {"key_tile": "Tile8" if problem.quantized else "Tile16", "resident_blocks": tiles.resident_blocks}
    return [
        program("decode/1_plan.cu", threads=_PLAN_THREADS),
        program(_source(tiles), **choices),
        program("decode/3_merge.cu", v_dim=tiles.v_dim, most_warps=_MOST_MERGE_WARPS),
    ]


@functools.lru_cache(maxsize=1024)
def _launches(plan: Plan, problem: Problem, at: Placement, scratch_address: int) -> list[launch.Launch]:
    planning, attending, merging = programs(problem, cuda_runtime.current_gpu(), plan.tiles, at)
    types = params.dtype(problem), PLAN
    values = params.fields(problem, at), (scratch_address, scratch_address + plan.shares_bytes, *plan.sizes)
    per_head = min(ceil_div(problem.batch * problem.q_len, problem.sequences), 256 if problem.quantized else 16)
    merge_blocks = problem.sequences * problem.heads * per_head
    steps = [
        (launch.Kernel(planning, "plan_splits", types), 1, _PLAN_THREADS, values),
        (launch.Kernel(attending, "decode", types), plan.blocks, _WARPS * _WARP, values),
        (
            launch.Kernel(merging, "merge_splits", (*types, np.dtype(np.uint32))),
            merge_blocks,
            plan.merge_warps * _WARP,
            (*values, per_head),
        ),
    ]
    if not (problem.ragged or (problem.variant and problem.variant.hooks.visible)):  # see IS_PLANNED
        del steps[0]
    cuda_compiler.build_together(*(kernel.program for kernel, *_ in steps))
    return [kernel.bind(blocks, (threads,), *arguments) for kernel, blocks, threads, arguments in steps]
