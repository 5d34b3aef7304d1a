"""Check `indices`. As with pages, values on a GPU are never read back, and are checked there."""

from typing import Any

import numpy as np
from msgspec.structs import replace

from attnkit.core.checks import check_array_option, is_integer
from attnkit.core.problem import MAX_LENGTH, Operands, Problem
from attnkit.device.arrays import Array, to_numpy
from attnkit.utils.sizes import ceil_div

_SHAPE = "(batch, 1 or kv_heads or heads, ceil(q_len / queries), count)"
_ALWAYS_KEPT = 4096  # a block up to this size is never cut down, so that short lengths share one build


def check_block(value: Any, name: str = "index_block") -> tuple[int, int]:
    wanted = f"{name} must be (queries, keys), two integers from 1 up; got {value!r}"
    if not isinstance(value, (tuple, list)) or len(value) != 2 or not all(map(is_integer, value)):
        raise TypeError(wanted)
    if min(block := (int(value[0]), int(value[1]))) < 1:
        raise ValueError(wanted)
    return block


def with_indices(problem: Problem, operands: Operands, value: Any, block: Any) -> tuple[Problem, Operands]:
    queries, keys = (1, 1) if block is None else check_block(block)
    block = _no_longer_than(queries, problem.q_len), _no_longer_than(keys, problem.kv_len)
    indices = check_array_option("indices", value, problem.gpu_id)
    if indices.size and indices.dtype.kind not in "iu":
        raise TypeError(f"indices must hold integers, got dtype {indices.dtype}")
    indices = _with_four_axes(indices, problem, operands, block[0])
    if indices.shape[3] * block[1] > MAX_LENGTH:
        raise ValueError(f"a list of indices may stand for at most {MAX_LENGTH} keys; got {indices.shape[3]} of {keys}")
    problem = replace(
        problem,
        index_block=block,
        index_heads=indices.shape[1],
        index_count=indices.shape[3],
        unchecked=problem.unchecked or not isinstance(indices, np.ndarray),
    )
    operands = replace(operands, indices=indices)
    if not problem.unchecked:
        check_entries(problem, operands, indices)
    return problem, operands


def _no_longer_than(size: int, length: int) -> int:
    """Any block that has all the rows means the same, and kernels should not spend time on the rest of it."""
    return min(size, max(_ALWAYS_KEPT, 1 << (length - 1).bit_length()))


def _with_four_axes(indices: Array, problem: Problem, operands: Operands, queries: int) -> Array:
    longest = problem.q_len
    if problem.packed:  # if the host cannot know the longest, the GPU checks that there are enough lists
        given = operands.cu_seqlens_q if operands.q_lengths is None else operands.q_lengths
        lengths = np.zeros(0) if not isinstance(given, np.ndarray) else given
        longest = int((np.diff(lengths) if operands.q_lengths is None else lengths).max(initial=0))
    shape, lists = (1,) * (4 - indices.ndim) + indices.shape, ceil_div(longest, queries)
    if not (
        2 <= indices.ndim <= 4
        and shape[0] in (1, problem.sequences)
        and shape[1] in (1, problem.kv_heads, problem.heads)
        and (shape[2] >= lists if problem.packed else shape[2] == lists)
    ):
        wanted = f"({problem.sequences}, 1 or {problem.kv_heads} or {problem.heads}, {lists}, count)"
        raise ValueError(f"indices must be {_SHAPE} = {wanted} in either layout; got shape {indices.shape}")
    if not indices.size:
        return np.full((1, 1, max(shape[2], 1), 1), -1, np.int32)
    indices = indices[(None,) * (4 - indices.ndim)]
    return indices[tuple([slice(None) if stride else slice(1) for stride in indices.strides[:2]])]


def check_entries(problem: Problem, operands: Operands, indices: np.ndarray) -> None:
    """The lists of padding are not in use, so they may hold anything."""
    assert problem.index_block
    queries, keys = problem.index_block
    if not problem.packed and indices.min() >= -1 and indices.max() < ceil_div(problem.kv_len, keys):
        return
    rows = np.full(problem.sequences, problem.kv_len)
    if operands.cu_seqlens_k is not None:
        rows = np.diff(to_numpy(operands.cu_seqlens_k)).astype(np.int64)
    limits = ceil_div(rows, keys)[:, None, None, None]
    in_use = np.arange(indices.shape[2])[:, None] * queries < problem.locate(operands).q_length[:, None, None, None]
    if (bad := in_use & ((indices < -1) | (indices >= limits))).any():
        where = np.argwhere(bad)[0].tolist()
        found = np.broadcast_to(indices, bad.shape)[*where]
        raise ValueError(f"indices{where} must be from 0 to {limits[where[0]].item() - 1}, or -1 for none; got {found}")
