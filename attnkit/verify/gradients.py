"""Gradients in float64, and the accuracy rule for them.

A gradient may be off by three times as much as plain attention's in the input dtype, plus
`(4 * eps + eps_acc * S) * M`. `S` bounds the scores and `lse`, and `M` is the size of the terms that it sums.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from attnkit import reference
from attnkit.arguments.call import Call, check_call
from attnkit.arguments.inputs import four_axes
from attnkit.autodiff.param_grads import Target, check_wrt
from attnkit.device.arrays import Array, to_numpy
from attnkit.reference import Piece, Rounding
from attnkit.utils.context import setting
from attnkit.variants.promotion import is_float
from attnkit.variants.table import Table, watcher
from attnkit.verify import accuracy
from attnkit.verify.accuracy import Expected
from attnkit.verify.dual import Dual


class Terms(NamedTuple):
    """What every gradient of a piece is summed from."""

    weights: np.ndarray  # after dropout
    d_scores: np.ndarray
    d_sinks: np.ndarray  # per row


def expect(
    d_out: Array, q: Array, k: Array, v: Array, d_lse: Array | None = None, wrt: Any = (), **options: Any
) -> dict[Any, Expected]:
    """What the gradients of "q", "k", "v" and of each entry of `wrt` must be, and how nearly."""
    call = check_call(q, k, v, **options)
    return expect_from(reference.pieces(call), call, d_out, d_lse, check_wrt(wrt, options, call.problem.gpu_id))


def expect_from(
    pieces: Iterable[Piece],
    call: Call,
    d_out: Array,
    d_lse: Array | None = None,
    learned: Iterable[Target] = (),
    regions: Mapping[Any, tuple[slice, ...]] | None = None,
) -> dict[Any, Expected]:
    """The same where `d_out` and `d_lse` are 0 outside those pieces. `regions` index the four axes of each gradient."""
    problem, rounded = call.problem, accuracy.rounding_to(call.problem.dtype)
    targets = [*(Target(name, shape, problem.dtype) for name, shape in zip("qkv", call.shapes, strict=True)), *learned]
    truth, plain, sizes = ({target.key: np.zeros(target.shape) for target in targets} for _ in range(3))
    d_lse = np.zeros(call.rows_shape) if d_lse is None else to_numpy(d_lse).reshape(call.rows_shape)
    score_size = 0.0
    with np.errstate(all="ignore"):
        for piece in pieces:
            cotangents = to_numpy(four_axes(d_out, call.layout)[piece.rows]).astype(float), d_lse[piece.rows]
            slopes = slopes_of_scores(piece)
            terms, term_sizes, lse = _terms(piece, *cotangents, np.asarray)
            _add(truth, piece, cotangents[0], terms, slopes, np.asarray)
            _add(plain, piece, cotangents[0], _terms(piece, *cotangents, rounded)[0], slopes, rounded)
            _add(sizes, piece, cotangents[0], term_sizes, slopes, np.abs)
            score_size = max(score_size, accuracy.score_size(piece, lse), accuracy.largest_finite(np.abs(lse)))
        expected = {}
        for key, _, dtype in targets:
            values, plain_values, size = (
                four_axes(x[key], call.layout)[regions[key]] if regions else x[key] for x in (truth, plain, sizes)
            )
            plain_error = accuracy.largest_finite(accuracy.errors(plain_values.astype(dtype), values))
            slack = accuracy.slack(problem, score_size, accuracy.largest_finite(size))
            expected[key] = Expected(values, 3 * plain_error + slack)
    return expected


def _terms(piece: Piece, d_out: np.ndarray, d_lse: np.ndarray, rounded: Rounding) -> tuple[Terms, Terms, np.ndarray]:
    """The terms, the sizes of what they are differences of, and `lse`."""
    weights, lse = piece.softmax(piece.scores(rounded))
    weights, sink_weight, factors = rounded(weights[..., :-1]), weights[..., -1], piece.dropout_factors()
    d_weights = np.where(weights == 0, 0, rounded(rounded(d_out) @ rounded(piece.v).mT) * factors)
    delta = (weights * d_weights).sum(-1) - d_lse
    d_scores = np.where(weights == 0, 0, rounded(weights * (d_weights - delta[..., None])))
    kept = rounded(weights * factors)
    # Kernels find delta as dot(d_out, out), from an `out` that was rounded.
    delta_size = np.maximum(np.abs(weights * d_weights).sum(-1), np.linalg.norm(d_out * (kept @ piece.v), axis=-1))
    delta_size += np.abs(d_lse)
    sizes = Terms(kept, weights * np.maximum(np.abs(d_weights), delta_size[..., None]), sink_weight * delta_size)
    return Terms(kept, d_scores, np.where(sink_weight == 0, 0, -sink_weight * delta)), sizes, lse


class _Read:
    """One place where a function reads a table."""

    def __init__(self, table: Table, indices: tuple[Any, ...]) -> None:
        self.table, self.indices = table, indices


def slopes_of_scores(piece: Piece) -> dict[Hashable, Any]:
    """The derivatives of the final scores by "scores", "bias", "alibi_slopes" and each `_Read`."""

    def source(name: Hashable, values: Any) -> Any:
        return None if values is None else Dual(values, {name: 1})

    def read(table: Table, indices: tuple[Any, ...]) -> Any:
        values = table.values_at(indices)
        is_one_element = len(indices) == len(table.shape)  # the rule has no gradient for a table that is read by rows
        return source(_Read(table, indices), values) if is_float(table.dtype) and is_one_element else values

    scores = source("scores", piece.pairs.call.problem.scale * (piece.q @ piece.k.mT))
    with setting(watcher, read):
        final = piece.edit(scores, source("bias", piece.bias), source("alibi_slopes", piece.alibi_slopes))
    return final.slopes if isinstance(final, Dual) else {}


def _add(
    totals: dict[Any, np.ndarray],
    piece: Piece,
    d_out: np.ndarray,
    terms: Terms,
    slopes: dict[Hashable, Any],
    f: Rounding,
) -> None:
    """Adds a piece's share to each gradient. `f` is applied to every factor."""
    call = piece.pairs.call

    def through(source: Hashable) -> np.ndarray:
        return f(np.where(terms.d_scores == 0, 0, terms.d_scores * slopes.get(source, 0)))

    d_dots = f(call.problem.scale * through("scores"))
    d_q, d_k, d_v = (four_axes(totals[name], call.layout) for name in "qkv")
    d_q[piece.rows] += d_dots @ f(piece.k)
    d_k[piece.keys] += (d_dots.mT @ f(piece.q)).sum(1, keepdims=True)
    d_v[piece.keys] += (terms.weights.mT @ f(d_out)).sum(1, keepdims=True)
    for name, per_row in (("sinks", terms.d_sinks), ("alibi_slopes", through("alibi_slopes").sum(-1))):
        if name in totals:
            totals[name][piece.rows[1]] += per_row.sum((0, 2))
    if "bias" in totals:
        bias = totals["bias"][(None,) * (4 - totals["bias"].ndim) or ...]
        summed = tuple(axis for axis in range(4) if bias.shape[axis] == 1)
        piece.pairs.share_of(bias)[...] += through("bias").sum(summed, keepdims=True)
    for read in slopes:
        if isinstance(read, _Read) and read.table in totals:
            *indices, values = np.broadcast_arrays(*read.indices, through(read))
            np.add.at(totals[read.table], tuple(indices), values)
