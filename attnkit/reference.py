"""Attention in float64 with NumPy and SciPy: the truth for every stage. It shares no arithmetic with them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy

from attnkit.arguments import Call, check_call, check_flag, four_axes
from attnkit.arrays import Array, to_numpy

__all__ = ["attention"]

_SCORES_AT_ONCE = 2**22


def attention(q: Array, k: Array, v: Array, *, return_lse: bool = False, **options: Any) -> Any:
    """`attnkit.attention`, less `stage` and `out`, computed slowly and returned as float64 NumPy arrays."""
    call = check_call(q, k, v, **options)
    return_lse = check_flag("return_lse", return_lse)
    out, lse = np.empty(call.out_shape), np.empty(call.rows_shape)
    for piece in pieces(call):
        weights, lse[piece.rows] = softmax(call.problem.scale * (piece.q @ piece.k.mT), piece.visible)
        with np.errstate(invalid="ignore"):
            rows = np.where(piece.visible.any(-1, keepdims=True), weights @ piece.v, 0)
        four_axes(out, call.layout)[piece.rows] = rows
    return (out, lse.reshape(call.lse_shape)) if return_lse else out


class Piece(NamedTuple):
    """Some query rows of the heads that share a key head, with all of their keys, in float64."""

    rows: tuple[slice, slice, slice]  # into (batch, heads, q_len)
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    visible: np.ndarray  # broadcasts against the scores


def pieces(call: Call) -> Iterator[Piece]:
    """Cuts a call up so that the scores of a piece are small, whatever the lengths."""
    problem = call.problem
    q, k, v = map(to_numpy, call.operands[:3])
    q_first, kv_first = problem.first_positions(call.operands)
    q_pos = q_first[:, None] + np.arange(problem.q_len)
    kv_pos = kv_first[:, None] + np.arange(problem.kv_len)
    step = max(1, _SCORES_AT_ONCE // max(1, problem.batch * problem.group * problem.kv_len))
    for kv_head in range(problem.kv_heads):
        heads = slice(kv_head * problem.group, (kv_head + 1) * problem.group)
        keys, values = k[:, kv_head, None].astype(np.float64), v[:, kv_head, None].astype(np.float64)
        for first in range(0, problem.q_len, step):
            index = np.s_[:, heads, first : first + step]
            visible = (kv_pos[:, None, None, :] <= q_pos[:, None, index[2], None]) | (not problem.causal)
            yield Piece(index, q[index].astype(np.float64), keys, values, visible)


def softmax(scores: np.ndarray, visible: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weights and `lse` over the visible keys; 0 and -inf where there are none."""
    if scores.shape[-1] == 0:
        return scores, np.full(scores.shape[:-1], -np.inf, scores.dtype)
    scores = np.where(visible, scores, -np.inf)
    empty = (scores == -np.inf).all(-1, keepdims=True)
    with np.errstate(invalid="ignore", over="ignore"):
        return np.where(empty, 0, scipy.special.softmax(scores, -1)), scipy.special.logsumexp(scores, -1)
