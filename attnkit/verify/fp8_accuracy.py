"""The accuracy rule of `gpu.fp8`. The usual rule bounds the worst case, which at 8 bits would pass nearly anything.

This one takes each rounding as independent noise, and works out the standard deviation that they give each element of
the result. The RMS error may be a little over the RMS of those, and no element may be off by more than six of its own.
"""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from attnkit import reference
from attnkit.arguments.call import check_call
from attnkit.arguments.inputs import four_axes
from attnkit.device.arrays import Array, to_numpy
from attnkit.verify.accuracy import Verdict, errors, largest_finite

# Relative RMS errors.
_DOT_NOISE = 0.008  # of a typical product of a query with a centred key
_WEIGHT_NOISE, _VALUE_NOISE = 0.031, 0.03
_SUM_NOISE = 0.005  # of the result, from the tensor cores' truncation and the rounding to 16 bits
_UNDERFLOW = 2.0**-11  # of the largest value, for the weights and values that are too small for e4m3
_LSE_BIAS = 0.045  # half a step between weights. If those are nearly equal, they all round the same way.
_DEVIATIONS = 6


class Expected(NamedTuple):
    values: np.ndarray
    deviations: np.ndarray

    @property
    def allowed(self) -> np.ndarray:
        """For each element."""
        return _DEVIATIONS * self.deviations

    def judge(self, result: Array) -> Verdict:
        """The relative RMS error. If some element is too far off, what is allowed shrinks in proportion."""
        if result.shape != self.values.shape:
            raise ValueError(f"expected a result of shape {self.values.shape}, got {result.shape}")
        found = errors(to_numpy(result), self.values)
        rows = int(self.deviations.any(-1).sum()) or 1
        error, allowed = _norm(found), (1.25 + 4 / rows**0.5) * _norm(self.deviations)  # few rows give a rough RMS
        with np.errstate(divide="ignore", invalid="ignore"):
            if (worst := np.where(found == 0, 0, found / self.allowed).max(initial=0)) > 1:
                allowed = min(allowed, error / worst)
        size = _norm(self.values[np.isfinite(self.values)]) or 1.0
        return Verdict(error / size, float(allowed / size))


def expect(q: Array, k: Array, v: Array, **options: Any) -> tuple[Expected, Expected]:
    """What the result and the `lse` of `attention(q, k, v, stage="gpu.fp8", **options)` must be, and how nearly."""
    call = check_call(q, k, v, **options)
    out, lse = reference.attention(q, k, v, return_lse=True, **options)
    of_out, of_lse = np.zeros(call.out_shape), np.full(call.rows_shape, _LSE_BIAS / _DEVIATIONS)
    for piece in reference.pieces(call):
        four_axes(of_out, call.layout)[piece.rows], of_lse[piece.rows] = _deviations(
            piece, four_axes(out, call.layout)[piece.rows]
        )
    return Expected(out, of_out), _EachElement(lse, of_lse.reshape(call.lse_shape))


def expect_piece(piece: reference.Piece) -> tuple[Expected, Expected]:
    """The same for a few rows, shaped (batch, heads, rows, ...)."""
    out, lse = piece.attend()
    of_out, of_lse = _deviations(piece, out)
    return Expected(out, of_out), _EachElement(lse, of_lse)


class _EachElement(Expected):
    """For `lse`, whose error is partly a bias. It gives the largest error in deviations."""

    def judge(self, result: Array) -> Verdict:
        return Verdict(float((errors(to_numpy(result), self.values) / self.deviations).max(initial=0)), _DEVIATIONS)


def _deviations(piece: reference.Piece, out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Those of the result and of `lse`. An error `e` in a score moves the result by `e * weight * (v - out)`."""
    with np.errstate(all="ignore"):
        scores, noise = piece.scores(), _score_noise(piece)
        lse = piece.softmax(scores)[1][..., None]
        # Where scores are so large that their noise could change the leader, any key within reach may get the weight.
        reach = np.maximum(2 * _DEVIATIONS * noise.max(-1, keepdims=True, initial=0) - 1, 0)
        squares = np.where(scores > -np.inf, np.exp(2 * np.minimum(scores - lse + reach, 0)), 0)
        kept, v = piece.dropout_factors(), np.where(np.isfinite(piece.v), piece.v, 0)
        moves = squares * (np.minimum(noise, 1) ** 2 + _WEIGHT_NOISE**2)
        of_weights = (moves * kept**2) @ v**2 - 2 * out * ((moves * kept) @ v) + out**2 * moves.sum(-1, keepdims=True)
        of_values = (squares * kept**2) @ ((_VALUE_NOISE * v) ** 2 + (_UNDERFLOW * largest_finite(np.abs(v))) ** 2)
        of_out = np.sqrt(np.maximum(of_weights, 0) + of_values + (_SUM_NOISE * out) ** 2)
        of_lse = np.sqrt((squares * (noise**2 + _WEIGHT_NOISE**2)).sum(-1))
    underflow = float(ml_dtypes.finfo(piece.pairs.call.problem.dtype).smallest_subnormal)  # of the result itself
    return np.where(out == 0, of_out, of_out + underflow), of_lse + _LSE_BIAS / _DEVIATIONS


def _score_noise(piece: reference.Piece) -> np.ndarray:
    """The standard deviation of each visible score, through any function of the scores."""
    scale, k = piece.pairs.call.problem.scale, np.where(np.isfinite(piece.k), piece.k, 0)
    spreads = ((k - k.sum(-2, keepdims=True) / k.shape[-2]) ** 2).mean(-1)[..., None, :]
    spreads = spreads + spreads.sum(-1, keepdims=True) / k.shape[-2]  # the kernel's centre is not quite the mean
    dots = scale * piece.q @ k.mT
    noise = _DOT_NOISE * abs(scale) * np.sqrt((piece.q**2).sum(-1, keepdims=True) * spreads)
    above, below = (
        np.asarray(piece.edit(dots + side * noise, piece.bias, piece.alibi_slopes), float) for side in (4, -4)
    )
    noise = np.abs(above - below) / 8 + np.finfo(np.float32).eps * (np.abs(dots) + np.abs(above))
    return np.where(piece.visible & np.isfinite(noise), noise, 0)


def _norm(values: np.ndarray) -> float:
    return float(np.linalg.norm(values.ravel()))
