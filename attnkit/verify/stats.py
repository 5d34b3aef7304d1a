"""The statistics of the weights in float64, and how near `attention_stats` must come.

All four are sums in the accumulator's dtype, so each is held to what `lse` is allowed, in proportion.
"""

from typing import Any

import numpy as np
import scipy

from attnkit import reference
from attnkit.arguments.call import check_without_values
from attnkit.device.arrays import Array
from attnkit.verify import accuracy
from attnkit.verify.accuracy import Expected


def expect(q: Array, k: Array, **options: Any) -> dict[str, Expected]:
    """By the names of the fields of `Stats`."""
    call = check_without_values(q, k, **options)
    problem, (_, of_lse) = call.problem, accuracy.expect(q, k, k[..., :1], **options)
    row_max, entropy = np.full(call.rows_shape, -np.inf), np.zeros(call.rows_shape)
    key_mass = np.zeros((problem.kv_batch, problem.heads, problem.kv_len))
    for piece in reference.pieces(call):
        row_max[piece.rows], entropy[piece.rows], mass = of_piece(piece)
        sequences = piece.pairs.at[0].ravel() if problem.page_size else piece.rows[0]
        key_mass[sequences, piece.rows[1], piece.pairs.keys] += mass
    if not (problem.packed and problem.page_size):
        key_mass = key_mass.reshape(*call.lse_shape[:-1], problem.kv_len)
    # An error in a score passes into its weight as a relative one, and so does that of `lse`.
    of_keys = Expected(key_mass, 2 * of_lse.allowed * accuracy.largest_finite(key_mass))
    return of_rows(row_max.reshape(call.lse_shape), entropy.reshape(call.lse_shape), of_lse) | {"key_mass": of_keys}


def of_rows(row_max: np.ndarray, entropy: np.ndarray, of_lse: Expected) -> dict[str, Expected]:
    of_entropy = Expected(entropy, of_lse.allowed * (1 + accuracy.largest_finite(entropy)))
    return {"row_max": of_lse._replace(values=row_max), "lse": of_lse, "entropy": of_entropy}


def of_piece(piece: reference.Piece) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`row_max`, `entropy`, and what its rows add to `key_mass`. A key that `indices` list twice is two keys."""
    with np.errstate(all="ignore"):
        scores, repeats = piece.scores(), np.log(np.maximum(piece.pairs.counts(), 1))
        weights, _ = piece.softmax(scores)
        entropy = scipy.special.entr(weights).sum(-1) + (weights[..., :-1] * repeats).sum(-1)
    return (scores - repeats).max(-1, initial=-np.inf), entropy, weights[..., :-1].sum(-2)
