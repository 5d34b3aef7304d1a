"""What a backward pass with `indices` needs beyond its passes: the host half of cuda_src/sparse/, less lists.cu."""

from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec.structs import replace

from attnkit.core.problem import Problem
from attnkit.device import cuda_runtime, launch
from attnkit.device.arrays import Array
from attnkit.device.cuda_runtime import WARP, Gpu
from attnkit.device.formats import FLOAT32, FLOAT64
from attnkit.device.launch import Function
from attnkit.gpu import tiling
from attnkit.gpu.abi import params
from attnkit.gpu.abi.tensors import Alignment
from attnkit.gpu.programs import program_for
from attnkit.utils.sizes import ceil_div, round_up

_THREADS, _WARPS = 256, 256 // WARP
_SLICE_COLUMNS, _SCATTERED_SLICE_COLUMNS = 128, 192  # a wide slice reads the factors fewer times
_MAX_ENTRIES = 2**31 - 1  # that are transposed at once
_FACTOR_BYTES = 2**31  # for a batch of lists, or else a sixteenth of the card's memory
_MAX_SCATTERED_ROWS = 128
# Atomics write a float for each key of a list, where the other kernel reads 16 bits for each row and block of keys.
_SCATTERS_FROM_ROWS_PER_KEY = 8


def why_not_these_sizes(problem: Problem) -> str | None:
    entries = _all_lists(problem) * problem.index_count
    if not tiling.gathers_keys(problem) and entries > _MAX_ENTRIES:
        return f"indices may have at most {_MAX_ENTRIES} entries over all query heads on the GPU, got {entries}"
    return None


def _all_lists(problem: Problem) -> int:
    return problem.batch * problem.heads // tiling.packed_heads(problem) * tiling.list_count(problem)


def _segment_count(problem: Problem) -> int:
    assert problem.index_block
    return problem.batch * problem.kv_heads * tiling.block_count(problem, problem.index_block[1], of_keys=True)


def _scatters(problem: Problem, on_tensor_cores: bool) -> bool:
    assert problem.index_block
    has_many_rows = tiling.rows_per_list(problem) >= max(16, _SCATTERS_FROM_ROWS_PER_KEY * problem.index_block[1])
    return on_tensor_cores and has_many_rows and not problem.deterministic


def functions(problem: Problem, gpu: Gpu, alignment: Alignment, on_tensor_cores: bool) -> list[Function]:
    """Those that transpose the lists, and for gathered keys those that make d_k and d_v."""
    assert problem.index_block
    options, words = replace(problem.without_options(), index_block=problem.index_block), params.word_count(problem)

    def function(file: str, name: str, block: int, **macros: object) -> Function:
        program = program_for(options, file, gpu.architecture, words=words, gathers_keys=False, **macros)
        return Function(program, name, block)

    names = "add_to_segments", "place_segments", "sort_segments"
    transposing = [function("sparse/transpose.cu", name, _THREADS, threads=_THREADS) for name in names]
    if not tiling.gathers_keys(problem):
        return transposing
    sums: dict[str, object] = {"dim": round_up(problem.dim, 32), "v_dim": round_up(problem.v_dim, 32)}
    sums["accumulator"] = "float" if on_tensor_cores else "double"
    rows, keys, columns = tiling.rows_per_list(problem), problem.index_block[1], _SLICE_COLUMNS
    loads: dict[str, object] = {"copy_bytes": min(alignment.q, alignment.d_out), "wide_stores": False}
    if _scatters(problem, on_tensor_cores):
        file, transposing = "sparse/scatter_mma.cu", []
        columns = min(_SCATTERED_SLICE_COLUMNS, round_up(max(problem.dim, problem.v_dim), 64))
        tiles = {"tile_rows": min(round_up(rows, 16), _MAX_SCATTERED_ROWS), **loads}
    elif on_tensor_cores:
        # If each list starts a product of its own, a sequence's bits cannot depend on where a batch of lists ends.
        file, rows = "sparse/by_key_mma.cu", round_up(rows, 16) if problem.deterministic else rows
        tiles = {"tile_keys": min(round_up(keys, 16), 64), "rows_per_entry": f"{rows}ull", **loads}
    else:
        file, tiles = "sparse/by_key_simt.cu", {"tile_keys": min(keys, 8)}
    adding = function(file, "add_key_gradients", columns, **sums, **tiles, slice_columns=columns)
    return [
        *transposing,
        adding,
        function("sparse/convert.cu", "convert_sums", _THREADS, **sums, slice_columns=_THREADS),
    ]


def transpose(named: dict[str, Function], problem: Problem, p: Any, lists: range | None = None) -> list[Array]:
    """Fills in `p.indices` for those lists, or for all. Gives the memory that must be held while that is used."""
    lists, count = lists or range(_all_lists(problem)), _segment_count(problem)
    segments = launch.zeroed_scratch((count + 1, 2), np.int32)
    listed_in = launch.scratch(len(lists) * problem.index_count, np.int64)
    p.indices.segments, p.indices.listed_in = segments.data.ptr, listed_in.data.ptr
    blocks, which = ceil_div(len(lists), _WARPS), {"first_list": lists.start, "lists": len(lists)}
    named["add_to_segments"](blocks, p=p, **which, fills=0)
    named["place_segments"](ceil_div(count, _THREADS), p=p, count=count)
    named["add_to_segments"](blocks, p=p, **which, fills=1)
    named["sort_segments"](count, p=p)
    return [segments, listed_in]


def run_gathered(
    named: dict[str, Function], problem: Problem, p: Any, b: Any, dq_pass: Callable[[range], None]
) -> None:
    """Makes all three gradients, as cuda_src/sparse/factors.cuh describes. `dq_pass` launches that for some lists."""
    assert problem.index_block
    adding, keys = named["add_key_gradients"], problem.index_block[1]
    macros, on_tensor_cores = adding.macros, adding.macros["ACCUMULATOR"] == "float"
    key_rows = problem.batch * problem.kv_heads * problem.kv_len
    sums = launch.zeroed_scratch((key_rows, macros["DIM"] + macros["V_DIM"]), FLOAT32 if on_tensor_cores else FLOAT64)
    slices = sum(ceil_div(macros[name], macros["SLICE_COLUMNS"]) for name in ("DIM", "V_DIM"))

    # Each batch takes time for every key, so it is given at least as much memory as the keys' sums.
    rows, pitch = tiling.rows_per_list(problem, problem.q_len), round_up(problem.index_count * keys, 64)
    dtype, all_lists = problem.dtype if on_tensor_cores else problem.acc_dtype, _all_lists(problem)
    list_bytes = 2 * rows * pitch * dtype.itemsize + 8 * problem.index_count
    gpu = cuda_runtime.current_gpu()
    batch_bytes = max(min(_FACTOR_BYTES, gpu.memory_bytes // 16), sums.nbytes)
    most = max(1, min(batch_bytes // list_bytes, _MAX_ENTRIES // problem.index_count))
    step = min(all_lists, most - most % gpu.multiprocessors or most)  # so that none stands idle at a batch's end
    weights, d_scores = (launch.scratch((step, rows, pitch), dtype) for _ in range(2))
    b.factors.weights, b.factors.d_scores, b.factors.pitch = weights.data.ptr, d_scores.data.ptr, pitch

    for first in range(0, all_lists, step):
        lists = range(first, min(first + step, all_lists))
        b.factors.first_list, b.factors.lists = first, len(lists)
        dq_pass(lists)
        if "TILE_ROWS" in macros:
            blocks = len(lists) * ceil_div(rows, macros["TILE_ROWS"])
        else:
            _held = transpose(named, problem, p, lists)
            blocks = _segment_count(problem) * ceil_div(keys, macros["TILE_KEYS"])
        adding(blocks * slices, p=p, b=b, all=sums.data.ptr)
    k_factor = problem.scale if on_tensor_cores else problem.scale_factors[1]
    named["convert_sums"](ceil_div(key_rows, _WARPS), p=p, b=b, all=sums.data.ptr, k_factor=k_factor)
