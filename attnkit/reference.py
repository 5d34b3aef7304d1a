"""Attention in float64 with NumPy and SciPy: the truth for every stage. It shares no arithmetic with them.

A user's functions are called on plain NumPy arrays here, not traced.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy

from attnkit.arguments import coordinates
from attnkit.arguments.call import Call, check_call
from attnkit.arguments.indices import check_entries
from attnkit.arguments.inputs import four_axes
from attnkit.core.checks import check_flag
from attnkit.core.options import Options
from attnkit.core.problem import Sequences
from attnkit.device.arrays import Array, as_scalar, to_numpy
from attnkit.variants import extents

__all__ = ["attention"]

_SCORES_AT_ONCE = 2**22
Rounding = Callable[[np.ndarray], np.ndarray]


def attention(q: Array, k: Array, v: Array, *, return_lse: bool = False, **options: Any) -> Any:
    """Attention in float64 with plain NumPy, to check a kernel against. It is slow.

    Args:
        q, k, v: The queries, keys and values, as for `attnkit.attention`, on either device.
        return_lse: Also return each query's log-sum-exp.
        **options: Every other option of `attnkit.attention`, except `stage` and `out`.

    Returns:
        The result, or `(result, lse)`, as float64 NumPy arrays.

    Examples:
        >>> import numpy as np, attnkit
        >>> q, k, v = np.random.default_rng(0).standard_normal((3, 2, 32, 16), np.float32)
        >>> exact = attnkit.reference.attention(q, k, v, causal=True)
        >>> exact.dtype, np.allclose(attnkit.attention(q, k, v, causal=True), exact, atol=1e-5)
        (dtype('float64'), True)
    """
    call = check_call(q, k, v, **options)
    if call.problem.unchecked and call.operands.indices is not None:
        check_entries(call.problem, call.operands, to_numpy(call.operands.indices))
    return_lse = check_flag("return_lse", return_lse)
    out, lse = np.zeros(call.out_shape), np.full(call.rows_shape, -np.inf)
    if call.options.sinks is not None:
        lse[...] = to_numpy(call.options.sinks)[:, None]
    for piece in pieces(call):
        four_axes(out, call.layout)[piece.rows], lse[piece.rows] = piece.attend()
    return (out, lse.reshape(call.lse_shape)) if return_lse else out


class Pairs(NamedTuple):
    """Some queries of some heads, against all of their keys. The arrays broadcast to (batch, heads, queries, keys)."""

    call: Call
    rows: tuple[slice, slice, slice]  # into (batch, heads, q_len)
    keys: slice
    queries: np.ndarray  # their rows within the sequence
    at: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # b, h, q_pos and kv_pos

    def share_of(self, array: Array) -> np.ndarray:
        """The part of a mask or a bias that these pairs read."""
        parts = zip((*self.rows, self.keys), array.shape, strict=True)
        return to_numpy(array[tuple(part if size > 1 else slice(None) for part, size in parts)])

    def coordinates(self) -> list[np.ndarray]:
        """`at` for a user's function: copies, which it may change, and which tables can check against their shapes."""
        find = functools.partial(coordinates.extent, self.call.problem, self.call.operands)
        return [
            extents.Coordinate.of(x, functools.partial(find, name))
            for name, x in zip(extents.NAMES, self.at, strict=True)
        ]

    def counts(self) -> np.ndarray | int:
        """How many times `indices` lists each pair."""
        problem, (b, h, _, kv_pos) = self.call.problem, self.at
        if not problem.index_block:
            return 1
        (queries, keys), given = problem.index_block, self.call.operands.indices
        assert given is not None
        lists = self.queries // queries
        if lists.size and lists[-1] >= given.shape[2]:
            raise ValueError(f"indices has {given.shape[2]} lists for each head, and a sequence needs {lists[-1] + 1}")
        sequences = b.ravel() if len(given) > 1 else np.zeros(1, int)
        heads = np.unique(h // (problem.heads // problem.index_heads))
        entries = to_numpy(given[sequences[:, None, None], heads[:, None], lists])
        blocks = -(-kv_pos.shape[-1] // keys)
        counts = np.zeros((*entries.shape[:3], blocks + 1), np.int32)  # the last column takes what is hidden
        np.add.at(
            counts,
            (
                *np.indices(entries.shape, sparse=True)[:3],
                np.where((entries < 0) | (entries >= blocks), blocks, entries).astype(int),
            ),
            1,
        )
        if len(heads) > 1:
            counts = counts[:, h.ravel() // (problem.heads // problem.index_heads) - heads[0]]
        return counts[..., np.arange(kv_pos.shape[-1]) // keys]

    def visible(self) -> np.ndarray:
        options, (_, _, q_pos, kv_pos) = self.call.options, self.at
        visible = (kv_pos <= q_pos) | (not self.call.problem.causal)
        left, right = options.window
        if left is not None:
            visible = visible & (q_pos - left <= kv_pos)
        if right is not None:
            visible = visible & (kv_pos <= q_pos + right)
        if options.mask is not None:
            visible = visible & self.share_of(options.mask)
        if options.mask_mod is not None:
            with np.errstate(all="ignore"):
                visible = np.logical_and(visible, np.asarray(options.mask_mod(*self.coordinates())))
        return visible & (self.counts() > 0)


def pairs(call: Call, sequences: Sequences, among: slice, heads: slice, queries: slice) -> Pairs:
    """The sequences `among` must have the same lengths. `queries` counts within each."""
    first = among.start
    start, keys = sequences.q_start[first], np.arange(sequences.kv_length[first])
    taken = range(sequences.q_length[first])[queries]
    rows = np.arange(taken.start, taken.stop, taken.step)
    at = (
        np.arange(among.start, among.stop)[:, None, None, None],
        np.arange(heads.start, heads.stop)[None, :, None, None],
        sequences.q_pos[among, None, None, None] + rows[:, None],
        sequences.kv_pos[among, None, None, None] + keys,
    )
    batches = slice(0, 1) if call.problem.packed else among
    index = batches, heads, slice(start + taken.start, start + taken.stop, taken.step)
    return Pairs(call, index, slice(sequences.kv_start[first], sequences.kv_start[first] + keys.size), rows, at)


class Piece:
    """The inputs of some `Pairs` whose heads share a key head, in float64."""

    def __init__(self, pairs: Pairs) -> None:
        self.pairs, self.rows, self.options = pairs, pairs.rows, pairs.call.options
        problem, operands = pairs.call.problem, pairs.call.operands
        q, k, v = operands.q, operands.k, operands.v
        kv_head = self.rows[1].start // problem.group
        self.keys = keys = self.rows[0], slice(kv_head, kv_head + 1), pairs.keys
        k, v = (self._from_pages(x[:, keys[1]]) if problem.page_size else x[keys] for x in (k, v))
        self.q, self.k, self.v = (to_numpy(x).astype(np.float64) for x in (q[self.rows], k, v))
        self.visible, self.bias = pairs.visible(), None
        self.alibi_slopes, self.sinks = map(self._per_head, (self.options.alibi_slopes, self.options.sinks))
        if self.options.bias is not None:
            with np.errstate(over="ignore"):
                self.bias = pairs.share_of(self.options.bias).astype(problem.acc_dtype).astype(np.float64)
            self.visible = self.visible & (self.bias != -np.inf)

    def _from_pages(self, pages: Array) -> np.ndarray:
        call, sequence = self.pairs.call, self.pairs.at[0].item()
        entries, rows = np.divmod(np.arange(self.pairs.keys.stop), call.problem.page_size)
        numbers = to_numpy(call.operands.page_table)[sequence, entries].astype(np.int64)
        if not ((numbers >= 0) & (numbers < call.problem.pages)).all():
            raise ValueError(
                f"the pages in use in row {sequence} of page_table must be from 0 to {call.problem.pages - 1}"
            )
        return to_numpy(pages)[numbers, 0, rows][None, None]

    def _per_head(self, values: Array | None) -> np.ndarray | None:
        return None if values is None else to_numpy(values)[self.rows[1], None, None].astype(np.float64)

    def scores(self, rounded: Rounding = np.asarray) -> np.ndarray:
        """The scores, -inf where hidden. `rounded` is applied after each step, to imitate a narrower dtype."""
        scores = rounded(self.pairs.call.problem.scale * rounded(rounded(self.q) @ rounded(self.k).mT))
        edited = np.broadcast_to(self.edit(scores, self.bias, self.alibi_slopes, rounded), scores.shape)
        scores = rounded(edited.astype(float))
        if self.pairs.call.problem.index_block:  # a key that is listed twice has twice the weight
            scores = scores + np.log(np.maximum(self.pairs.counts(), 1), dtype=scores.dtype)
        return np.where(self.visible, scores, -np.inf)

    def edit(self, scores: Any, bias: Any, alibi_slopes: Any, rounded: Rounding = lambda x: x) -> Any:
        options, (_, _, q_pos, kv_pos) = self.options, self.pairs.at
        if options.softcap is not None:
            scores = rounded(options.softcap * np.tanh(scores / options.softcap))
        if bias is not None:
            scores = rounded(scores + bias)
        if alibi_slopes is not None:
            scores = rounded(scores - alibi_slopes * abs(q_pos - kv_pos))
        return scores if options.score_mod is None else options.score_mod(scores, *self.pairs.coordinates())

    def softmax(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weights, with the sink's last, and `lse`. A row with no visible key has weights of 0."""
        sinks = np.broadcast_to(-np.inf if self.sinks is None else self.sinks, (*scores.shape[:-1], 1))
        scores = np.concatenate([scores, sinks], -1, dtype=scores.dtype)
        empty = (scores == -np.inf).all(-1, keepdims=True)
        return np.where(empty, 0, scipy.special.softmax(scores, -1)), scipy.special.logsumexp(scores, -1)

    def dropout_factors(self) -> np.ndarray | float:
        return kept(self.options, *self.pairs.at) / (1 - self.options.dropout) if self.options.dropout else 1.0

    def attend(self, rounded: Rounding = np.asarray) -> tuple[np.ndarray, np.ndarray]:
        with np.errstate(all="ignore"):
            weights, lse = self.softmax(self.scores(rounded))
            out = rounded(rounded(weights[..., :-1] * self.dropout_factors()) @ rounded(self.v))
        return np.where(self.visible.any(-1, keepdims=True), out, 0), lse


def sequence_groups(call: Call) -> tuple[Sequences, list[slice]]:
    """Ragged sequences go one by one, so that their padding is never read."""
    count = call.problem.sequences
    groups = [slice(b, b + 1) for b in range(count)] if call.problem.ragged else [slice(0, count)][:count]
    return call.problem.locate(call.operands), groups


def pieces(call: Call) -> Iterator[Piece]:
    """Cuts a call up so that the scores of a piece are small, whatever the lengths."""
    (sequences, groups), group = sequence_groups(call), call.problem.group
    for among in groups:
        scores_per_query = (among.stop - among.start) * group * sequences.kv_length[among.start]
        step = max(1, _SCORES_AT_ONCE // max(1, scores_per_query))
        for head in range(0, call.problem.heads, max(1, group)):
            for first in range(0, sequences.q_length[among.start], step):
                yield Piece(pairs(call, sequences, among, slice(head, head + group), slice(first, first + step)))


def kept(options: Options, *at: np.ndarray) -> np.ndarray:
    """Dropout's kept set. Stored seeds depend on it, so it must never change."""
    golden, root_2, root_3 = np.array([0x9E3779B9, 0x6A09E667, 0xBB67AE85], np.uint32)
    seed = int(as_scalar(options.seed)) % 2**64
    seed_low, seed_high = np.array([[seed % 2**32], [seed >> 32]], np.uint32)
    b, h, q_pos, kv_pos = (x.astype(np.uint32) for x in at)

    def stir(x: np.ndarray) -> np.ndarray:
        x = x + golden
        x = (x ^ x >> 16) * root_2
        x = (x ^ x >> 15) * root_3
        return x ^ x >> 16

    first = stir(stir(stir(seed_low) ^ b) ^ h)
    second = stir(stir(stir(seed_high ^ first) ^ h) ^ b)
    x = kv_pos * golden + stir(first ^ stir(second ^ q_pos))
    x = (x ^ x >> 16) * root_2 + stir(second + q_pos)
    return (x ^ x >> 15) * root_3 >= min(round(options.dropout * 2**32), 2**32 - 1)
