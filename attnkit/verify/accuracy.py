"""The accuracy rule.

Against float64 attention on the same inputs, the largest error may be twice that of plain attention computed
in the input dtype, plus `(4 * eps + eps_acc * S) * M`. `S` bounds the scores, whose rounding exp turns
into relative error. `M` is the size of the terms that are summed, which the result can be far below.
"""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from attnkit import reference
from attnkit.arguments.call import check_call
from attnkit.arguments.inputs import four_axes
from attnkit.core.options import PLAIN
from attnkit.core.problem import Problem
from attnkit.device.arrays import Array, to_numpy
from attnkit.device.formats import acc_dtype

_NEGLIGIBLE_GAP = 40  # e**-40 is under the precision of float64


class Verdict(NamedTuple):
    error: float
    allowed: float

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed  # false for NaN


class Expected(NamedTuple):
    values: np.ndarray
    allowed: float  # for each element

    def judge(self, result: Array) -> Verdict:
        if result.shape != self.values.shape:
            raise ValueError(f"expected a result of shape {self.values.shape}, got {result.shape}")
        return Verdict(float(errors(to_numpy(result), self.values).max(initial=0)), self.allowed)


def expect(q: Array, k: Array, v: Array, **options: Any) -> tuple[Expected, Expected]:
    """What the result and the `lse` of `attention(q, k, v, **options)` must be, and how nearly."""
    call = check_call(q, k, v, **options)
    out, lse = reference.attention(q, k, v, return_lse=True, **options)
    out_rows, lse_rows = four_axes(out, call.layout), lse.reshape(call.rows_shape)
    sizes = [_measure(piece, out_rows[piece.rows], lse_rows[piece.rows]) for piece in reference.pieces(call)]
    return _allow(call.problem, out, lse, *np.max([(0.0,) * 4, *sizes], axis=0))


def expect_piece(piece: reference.Piece) -> tuple[Expected, Expected]:
    """The same for a few rows, shaped (batch, heads, rows, ...)."""
    out, lse = piece.attend()
    return _allow(piece.pairs.call.problem, out, lse, *_measure(piece, out, lse))


def _allow(problem: Problem, out: np.ndarray, lse: np.ndarray, *sizes: float) -> tuple[Expected, Expected]:
    plain_error, plain_lse_error, score_size, term_size = map(float, sizes)
    eps_acc = float(np.finfo(problem.acc_dtype).eps)
    # `lse` is a sum, so it is held to the precision of the accumulator. An error in a score passes into it as is.
    lse_allowance = 4 * eps_acc * (1 + largest_finite(np.abs(lse)) + score_size)
    return (
        Expected(out, 2 * plain_error + slack(problem, score_size, term_size)),
        Expected(lse, 2 * plain_lse_error + lse_allowance),
    )


def slack(problem: Problem, score_size: float, term_size: float) -> float:
    eps, eps_acc = float(ml_dtypes.finfo(problem.dtype).eps), float(np.finfo(problem.acc_dtype).eps)
    return (4 * eps + eps_acc * score_size) * term_size


def score_size(piece: reference.Piece, lse: np.ndarray) -> float:
    bounds = abs(piece.pairs.call.problem.scale) * (np.abs(piece.q) @ np.abs(piece.k).mT) * piece.visible
    if piece.options is not PLAIN:
        # A score that a bias has pushed far below its row's largest cannot excuse an error.
        scores = piece.scores()
        bounds = np.maximum(bounds, np.where(scores > lse[..., None] - _NEGLIGIBLE_GAP, np.abs(scores), 0))
    return largest_finite(bounds)


def _measure(piece: reference.Piece, out: np.ndarray, lse: np.ndarray) -> tuple[float, float, float, float]:
    """The errors of plain attention's result and `lse`, then `S` and `M`."""
    problem = piece.pairs.call.problem
    plain, _ = piece.attend(rounding_to(problem.dtype))
    _, plain_lse = piece.attend(rounding_to(problem.acc_dtype))
    with np.errstate(all="ignore"):
        weights, _ = piece.softmax(piece.scores())
        sizes = score_size(piece, lse), largest_finite(weights[..., :-1] * piece.dropout_factors() @ np.abs(piece.v))
    # Where plain attention overflows, it earns a kernel no allowance.
    plain_error, plain_lse_error = largest_finite(errors(plain, out)), largest_finite(errors(plain_lse, lse))
    return plain_error, plain_lse_error, *sizes


def rounding_to(dtype: np.dtype) -> reference.Rounding:
    """Rounds as an array library does: each step sums in at least float32, and rounds its result to `dtype`."""
    return lambda array: array.astype(dtype).astype(acc_dtype(dtype))


def errors(result: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Equal infinities are no error; NaN on either side is NaN."""
    result = result.astype(np.float64)
    with np.errstate(invalid="ignore"):
        return np.where(result == truth, 0, np.abs(result - truth))


def largest_finite(values: np.ndarray) -> float:
    return float(values.max(initial=0, where=np.isfinite(values)))
