"""Choose `indices` from the data."""

from typing import Any

import numpy as np

from attnkit.arguments.call import check_without_values
from attnkit.arguments.indices import check_block
from attnkit.core.checks import check_integer
from attnkit.core.problem import MAX_LENGTH, Problem
from attnkit.device import arrays, cuda_runtime, streams
from attnkit.device.arrays import Array

_SCORES_AT_ONCE = 2**26


@streams.borrows_arguments
def top_blocks(
    q: Array,
    k: Array,
    count: int,
    *,
    index_block: tuple[int, int] = (1, 1),
    causal: bool = False,
    scale: float | None = None,
    layout: str = "bhld",
) -> Array:
    """Chooses the blocks of keys that each block of queries is likely to attend to most, for sparse attention.

    It takes attention between the blocks' mean queries and mean keys, and adds up the weights of the heads that share
    a key head. It takes no packed or padded sequences.

    Args:
        q, k: The queries and keys, as for `attention`.
        count: How many blocks of keys to choose for each block of queries.
        index_block: `(queries, keys)`, the sizes of the blocks. Pass the same to `attention`.
        causal: List the blocks on the diagonal first, and never those after it. Next comes block 0, since language
            models rest much of their weight on the first token, which a mean would not show.
        scale, layout: As for `attention`.

    Returns:
        The `indices` for `attention`, as int32 of (batch, kv_heads, ceil(q_len / queries), count). Each list has the
        best block first, and -1 where there are too few.

    Examples:
        >>> import numpy as np, attnkit
        >>> q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 64, 16), np.float32)
        >>> chosen = attnkit.top_blocks(q, k, 2, index_block=(16, 16), causal=True)
        >>> chosen[0, 0].tolist()
        [[0, -1], [1, 0], [2, 0], [3, 0]]
        >>> attnkit.attention(q, k, v, indices=chosen, index_block=(16, 16), causal=True).shape
        (1, 2, 64, 16)
    """
    call = check_without_values(q, k, causal=causal, scale=scale, layout=layout)
    problem, count = call.problem, check_integer("count", count, 0, MAX_LENGTH)
    queries, keys = (min(size, MAX_LENGTH) for size in check_block(index_block))
    library = arrays.library(problem.device)
    with cuda_runtime.using(problem.gpu_id), np.errstate(all="ignore"):
        lists = -(-problem.q_len // queries)
        chosen = library.full((problem.batch, problem.kv_heads, lists, count), -1, np.int32)
        if problem.is_empty:
            return chosen
        mean_q, mean_k = _means(call.operands.q, queries, problem), _means(call.operands.k, keys, problem)
        mean_q = mean_q.reshape(problem.batch, problem.kv_heads, problem.group, lists, problem.dim)
        step = max(1, _SCORES_AT_ONCE // (problem.batch * problem.heads * mean_k.shape[2]))
        for first in range(0, lists, step):
            scores = problem.scale * mean_q[..., first : first + step, :] @ mean_k[:, :, None].swapaxes(-1, -2)
            merit = _merit(scores, first, (queries, keys), problem)
            best = library.argsort(-merit, axis=-1, kind="stable")[..., :count]
            is_hidden = library.take_along_axis(merit, best, -1) < 0
            chosen[:, :, first : first + step, : best.shape[-1]] = library.where(is_hidden, -1, best)
    return chosen


def _means(rows: Array, size: int, problem: Problem) -> Array:
    """The mean of each block of rows. The last block may be short."""
    (batch, heads, length, dim), rows = rows.shape, rows.astype(problem.acc_dtype, copy=False)
    whole = length // size * size
    parts = [rows[:, :, :whole].reshape(batch, heads, length // size, size, dim).mean(3)] if whole else []
    parts += [rows[:, :, whole:].mean(2, keepdims=True)] if whole < length else []
    return arrays.library(problem.device).concatenate(parts, 2)


def _merit(scores: Any, first_list: int, block: tuple[int, int], problem: Problem) -> Array:
    """The weights, summed over each group of heads. They are infinite on the diagonal, and -1 past it."""
    library, (queries, keys) = arrays.library(problem.device), block
    if problem.causal:
        first_query = (first_list + library.arange(scores.shape[-2]))[:, None] * queries
        last_query = library.minimum(first_query + queries, problem.q_len) - 1
        first_key = library.arange(scores.shape[-1]) * keys - problem.q_offset
        # A block on the diagonal is left out of the softmax, since its mean has keys from the future.
        is_past = first_key + keys <= first_query
        scores = library.where(is_past, scores, np.finfo(problem.acc_dtype).min)
    weights = library.exp(scores - scores.max(-1, keepdims=True))
    merit = (weights / weights.sum(-1, keepdims=True)).sum(2)
    if not problem.causal:
        return merit
    merit[..., 0] += problem.group  # more than any other block's weights can add up to
    return library.where(is_past, merit, library.where(first_key <= last_query, np.inf, -1).astype(merit.dtype))
