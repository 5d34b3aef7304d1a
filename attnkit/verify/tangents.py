"""The Jacobian-vector product in float64, under the accuracy rule of the gradients."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from attnkit import reference
from attnkit.arguments.call import Call, check_call
from attnkit.arguments.inputs import four_axes
from attnkit.device.arrays import Array
from attnkit.reference import Piece, Rounding
from attnkit.verify import accuracy, gradients
from attnkit.verify.accuracy import Expected


def expect(primals: Sequence[Array], tangents: Sequence[Array | None], **options: Any) -> tuple[Expected, Expected]:
    """What `t_out` and `t_lse` must be, and how nearly."""
    call = check_call(*primals, **options)
    of_tangents, t_out, t_lse = along(call, tangents), np.zeros(call.out_shape), np.zeros(call.rows_shape)
    allowed = np.zeros(2)
    for piece in reference.pieces(call):
        expected = expect_piece(piece, of_tangents)
        four_axes(t_out, call.layout)[piece.rows], t_lse[piece.rows] = (each.values for each in expected)
        allowed = np.maximum(allowed, [each.allowed for each in expected])
    return Expected(t_out, float(allowed[0])), Expected(t_lse.reshape(call.lse_shape), float(allowed[1]))


def along(call: Call, tangents: Sequence[Array | None]) -> Call:
    """The call with the tangents as its q, k and v."""
    replaced = {
        name: np.zeros(getattr(call.operands, name).shape) if x is None else four_axes(x, call.layout)
        for name, x in zip("qkv", tangents, strict=True)
    }
    return replace(call, operands=replace(call.operands, **replaced))


def expect_piece(piece: Piece, of_tangents: Call) -> tuple[Expected, Expected]:
    problem, t = piece.pairs.call.problem, Piece(piece.pairs._replace(call=of_tangents))
    with np.errstate(all="ignore"):
        slopes = gradients.slopes_of_scores(piece).get("scores", 0)
        weights, lse = piece.softmax(piece.scores())
        kept, score_size = weights[..., :-1] * piece.dropout_factors(), accuracy.score_size(piece, lse)
        # The sizes of the terms. Those of `t_lse` are sums of products in the accumulator, with no rounding between.
        dots = abs(problem.scale) * (np.abs(t.q) @ np.abs(piece.k).mT + np.abs(piece.q) @ np.abs(t.k).mT)
        of_lse = _weighted(weights[..., :-1], np.abs(slopes) * dots).sum(-1)
        t_scores = np.abs(_t_scores(piece, t, slopes, np.asarray))
        t_scores += _weighted(weights[..., :-1], t_scores).sum(-1, keepdims=True)
        of_out = _weighted(kept, t_scores) @ np.abs(piece.v) + kept @ np.abs(t.v)
        truth = _tangents(piece, t, slopes, np.asarray)
        expected = []
        for which, (dtype, size) in enumerate(((problem.dtype, of_out), (problem.acc_dtype, of_lse))):
            plain = _tangents(piece, t, slopes, accuracy.rounding_to(dtype))[which]
            slack = accuracy.slack(replace(problem, dtype=dtype), score_size, accuracy.largest_finite(size))
            plain_error = accuracy.largest_finite(accuracy.errors(plain, truth[which]))
            expected.append(Expected(truth[which], 3 * plain_error + slack))
    return expected[0], expected[1]


def _weighted(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.where(weights == 0, 0, weights * values)


def _t_scores(piece: Piece, t: Piece, slopes: Any, rounded: Rounding) -> np.ndarray:
    dots = rounded(rounded(t.q) @ rounded(piece.k).mT + rounded(piece.q) @ rounded(t.k).mT)
    return rounded(piece.pairs.call.problem.scale * dots * slopes)


def _tangents(piece: Piece, t: Piece, slopes: Any, rounded: Rounding) -> tuple[np.ndarray, np.ndarray]:
    """The tangent of a weight is `weight * (t_score - t_lse)`."""
    weights, t_scores = rounded(piece.softmax(piece.scores(rounded))[0][..., :-1]), _t_scores(piece, t, slopes, rounded)
    t_lse, factors = _weighted(weights, t_scores).sum(-1), piece.dropout_factors()
    t_weights = rounded(_weighted(weights, t_scores - t_lse[..., None]) * factors)
    return rounded(t_weights @ piece.v + rounded(weights * factors) @ t.v), t_lse
