"""How a head's rows are cut into tiles, as cuda_src/common/work.cuh does it, and the tiles that `indices` allow."""

import math

from attnkit.core.problem import Problem
from attnkit.utils.sizes import ceil_div

_SMALLEST_LISTED_TILE = 64
_WARP_ROWS = 16


def gathers_keys(problem: Problem) -> bool:
    """Whether the blocks of its `indices` are not made of whole tiles. See cuda_src/common/index_lists.cuh."""
    return any(size % _SMALLEST_LISTED_TILE for size in problem.index_block or ())


def packed_heads(problem: Problem) -> int:
    return problem.heads_per_list if gathers_keys(problem) else 1


def rows_per_list(problem: Problem, queries: int | None = None) -> int:
    """The most rows that share a list, if a sequence has up to that many queries. By default it has any number."""
    assert problem.index_block
    return min(problem.index_block[0], queries or problem.index_block[0]) * packed_heads(problem)


def fitted(problem: Problem, rows: int, of_keys: bool = False) -> int:
    """The largest tile of up to that many queries or keys that suits the problem's `indices`."""
    if not problem.index_block:
        return rows
    power_of_two = 1 << rows.bit_length() - 1
    if not gathers_keys(problem):
        return math.gcd(power_of_two, problem.index_block[of_keys])
    needed = power_of_two if of_keys else 1 << (rows_per_list(problem) - 1).bit_length()
    return min(power_of_two, max(needed, _WARP_ROWS))


def block_count(problem: Problem, size: int, of_keys: bool = False) -> int:
    """The blocks of `size` rows in a head. Every packed sequence starts a new one."""
    rows = problem.kv_len if of_keys else problem.q_len
    return rows // size + problem.sequences if problem.packed else ceil_div(rows, size)


def list_count(problem: Problem) -> int:
    """For each head."""
    assert problem.index_block
    return block_count(problem, problem.index_block[0])


def tile_count(problem: Problem, size: int, of_keys: bool = False) -> int:
    """For each head, or for each group of heads that are packed."""
    if not gathers_keys(problem):
        return block_count(problem, size, of_keys)
    return list_count(problem) * ceil_div(rows_per_list(problem, problem.q_len), size)
