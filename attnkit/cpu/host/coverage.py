"""Classify every tile of one head as the kernels would, for a picture."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from attnkit.core.problem import Operands, Problem
from attnkit.cpu.codegen import expressions
from attnkit.cpu.codegen.expressions import HIDDEN, PARTIAL, WHOLE
from attnkit.cpu.host.fields import pack_arguments
from attnkit.cpu.intrinsics import jit
from attnkit.device.arrays import to_numpy
from attnkit.utils.once import once
from attnkit.utils.sizes import ceil_div
from attnkit.variants.lowering import Code


def of_tiles(problem: Problem, operands: Operands, sequence: int, head: int, block_q: int, block_kv: int) -> np.ndarray:
    """HIDDEN, PARTIAL or WHOLE, shaped (tiles of queries, tiles of keys)."""
    found = problem.locate(operands)
    queries = _ends(found.q_pos[sequence], found.q_length[sequence], block_q)
    keys = _ends(found.kv_pos[sequence], found.kv_length[sequence], block_kv)
    tiles = np.full((len(queries), len(keys)), WHOLE, np.int8)
    if problem.variant and problem.variant.hooks.coverage:
        args, _keep_alive = pack_arguments(operands)
        _classifier(problem.variant.hooks.coverage)(args, sequence, head, queries, keys, tiles)
    if operands.mask is not None and tiles.size:
        whole = np.broadcast_to(to_numpy(operands.mask), (problem.batch, problem.heads, problem.q_len, problem.kv_len))
        mask = whole[0 if problem.packed else sequence, head, found.q_start[sequence] :, found.kv_start[sequence] :]
        mask, cuts = mask[: found.q_length[sequence], : found.kv_length[sequence]], (block_q, block_kv)
        tiles[~_over_tiles(np.logical_and, mask, cuts) & (tiles == WHOLE)] = PARTIAL
        tiles[~_over_tiles(np.logical_or, mask, cuts)] = HIDDEN
    if problem.index_block and tiles.size:
        lengths = int(found.q_length[sequence]), int(found.kv_length[sequence])
        for row, (every, some) in zip(tiles, _listed(problem, operands, sequence, head, lengths, block_q), strict=True):
            row[~_over_tiles(np.logical_and, every, (block_kv,)) & (row == WHOLE)] = PARTIAL
            row[~_over_tiles(np.logical_or, some, (block_kv,))] = HIDDEN
    if problem.causal:
        tiles[(keys[:, 1] > queries[:, :1]) & (tiles == WHOLE)] = PARTIAL
        tiles[keys[:, 0] > queries[:, 1:]] = HIDDEN
    return tiles


def _over_tiles(join: np.ufunc, mask: np.ndarray, tile: tuple[int, ...]) -> np.ndarray:
    for axis, size in enumerate(tile):
        mask = join.reduceat(mask, np.arange(0, mask.shape[axis], size), axis)
    return mask


def _listed(
    problem: Problem, operands: Operands, sequence: int, head: int, lengths: tuple[int, int], block_q: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each tile of queries, the keys that `indices` list for all of them, and for any."""
    assert problem.index_block
    (queries, keys), (q_len, kv_len), given = problem.index_block, lengths, to_numpy(operands.indices)
    lists, blocks = given[sequence % len(given), head // (problem.heads // problem.index_heads)], ceil_div(kv_len, keys)
    for first in range(0, q_len, block_q):
        entries = lists[first // queries : ceil_div(min(first + block_q, q_len), queries)].astype(np.int64)
        chosen = np.zeros((len(entries), blocks + 1), bool)  # the last column takes what is hidden
        np.put_along_axis(chosen, entries.clip(max=blocks), True, 1)
        of_keys = np.arange(kv_len) // keys
        yield np.take(chosen.all(0), of_keys), np.take(chosen.any(0), of_keys)


def _ends(position: int, length: int, block: int) -> np.ndarray:
    """The first and last position of each tile."""
    firsts = np.arange(0, length, block)
    return position + np.stack([firsts, np.minimum(firsts + block, length) - 1], 1)


@once
def _classifier(coverage: Code) -> Any:
    classify = expressions.on_tile(coverage)

    def fill(args: int, b: int, h: int, queries: np.ndarray, keys: np.ndarray, tiles: np.ndarray) -> None:
        for i in range(len(queries)):
            for j in range(len(keys)):
                tiles[i, j] = classify(args, (b, h, queries[i, 0], queries[i, 1], keys[j, 0], keys[j, 1]))

    return jit.uncached(fill)
