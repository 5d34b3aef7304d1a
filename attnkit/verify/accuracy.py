"""The accuracy rule.

Against float64 attention on the same inputs, the largest error may be twice that of plain attention computed
in the input dtype, plus `(4 * eps + eps_sums * S) * M`. `S` bounds the scores, whose rounding exp turns
into relative error. `M` is the size of the terms that are summed, which the result can be far below.
"""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from attnkit import reference
from attnkit.arguments import check_call, four_axes
from attnkit.arrays import Array, to_numpy
from attnkit.problem import sum_dtype


class Verdict(NamedTuple):
    error: float
    allowed: float

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed  # false for NaN


class Expected(NamedTuple):
    values: np.ndarray
    allowed: float

    def judge(self, result: Array) -> Verdict:
        if result.shape != self.values.shape:
            raise ValueError(f"expected a result of shape {self.values.shape}, got {result.shape}")
        return Verdict(float(_errors(to_numpy(result), self.values).max(initial=0)), self.allowed)


def expect(q: Array, k: Array, v: Array, **options: Any) -> tuple[Expected, Expected]:
    """What the result and the `lse` of `attention(q, k, v, **options)` must be, and how nearly."""
    call = check_call(q, k, v, **options)
    scale, dtype, sums = call.problem.scale, call.problem.dtype, call.problem.sum_dtype
    out, lse = reference.attention(q, k, v, return_lse=True, **options)
    out_rows, lse_rows = four_axes(out, call.layout), lse.reshape(call.rows_shape)

    plain_error = plain_lse_error = score_size = term_size = 0.0
    for piece in reference.pieces(call):
        plain, _ = _plain_attention(piece, scale, dtype)
        _, plain_lse = _plain_attention(piece, scale, sums)
        # Where plain attention overflows, it earns a kernel no allowance.
        plain_error = max(plain_error, _largest_finite(_errors(plain, out_rows[piece.rows])))
        plain_lse_error = max(plain_lse_error, _largest_finite(_errors(plain_lse, lse_rows[piece.rows])))
        bounds = abs(scale) * (np.abs(piece.q) @ np.abs(piece.k).mT)
        score_size = max(score_size, _largest_finite(bounds * piece.visible))
        weights, _ = reference.softmax(scale * (piece.q @ piece.k.mT), piece.visible)
        term_size = max(term_size, _largest_finite(weights @ np.abs(piece.v)))

    eps, eps_sums = float(ml_dtypes.finfo(dtype).eps), float(np.finfo(sums).eps)
    # `lse` is a sum, so it is held to the precision of the sums. An error in a score passes into it as is.
    lse_allowance = 4 * eps_sums * (1 + _largest_finite(np.abs(lse)) + score_size)
    return (
        Expected(out, 2 * plain_error + (4 * eps + eps_sums * score_size) * term_size),
        Expected(lse, 2 * plain_lse_error + lse_allowance),
    )


def _plain_attention(piece: reference.Piece, scale: float, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """As an array library computes it: each step sums in at least float32 and rounds its result to `dtype`."""

    def rounded(array: np.ndarray) -> np.ndarray:
        return array.astype(dtype).astype(sum_dtype(dtype))

    with np.errstate(over="ignore", invalid="ignore"):
        scores = rounded(scale * rounded(rounded(piece.q) @ rounded(piece.k).mT))
        weights, lse = reference.softmax(scores, piece.visible)
        return rounded(rounded(weights) @ rounded(piece.v)), lse


def _errors(result: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Equal infinities are no error; NaN on either side is NaN."""
    result = result.astype(np.float64)
    with np.errstate(invalid="ignore"):
        return np.where(result == truth, 0, np.abs(result - truth))


def _largest_finite(values: np.ndarray) -> float:
    return float(values.max(initial=0, where=np.isfinite(values)))
