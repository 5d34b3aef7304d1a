"""Check an implementation against the reference: all of its result if that is quick, and otherwise samples."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from attnkit.arguments.inputs import four_axes
from attnkit.device import arrays
from attnkit.device.arrays import Array
from attnkit.lab.timing import loop, meters
from attnkit.lab.workloads.specs import Task
from attnkit.reference import Piece, pairs, pieces
from attnkit.verify import gradients, rules
from attnkit.verify.accuracy import Verdict

_SAMPLE_ROWS, _MANY_KEYS = 32, 2**17
_CHECK_ALL_UP_TO = 2**23  # scores, each of which costs about as much as four elements of k
# The arguments of one call; and for each sample of its results, which result, where in it, and what it must be.
_Trial = tuple[tuple[Array, ...], list[tuple[int, Any, rules.Expected]]]


def for_task(task: Task, is_approximate: bool = False) -> loop.Check:
    """A check for any implementation of the task, or for any 8-bit one. The reference is computed once, here."""
    trials = [_of_result(task, is_approximate)] if task.d_out is None else _of_gradients(task)

    def check(call: meters.Call) -> Verdict:
        verdicts = []
        for arguments, samples in trials:
            results = [_as_array(task, x) for x in meters.as_tuple(call(*arguments))]
            verdicts += [expected.judge(results[which][region]) for which, region, expected in samples]
        whole = results if task.d_out is None else [_as_array(task, x) for x in call()]
        is_finite = all(arrays.library(arrays.device_of(x)).isfinite(x).all() for x in whole)
        return worst(verdicts) if is_finite else Verdict(np.nan, verdicts[0].allowed)

    return check


def sampled_heads(task: Task) -> list[list[Piece]]:
    """The rows to check: the first, middle and last of the first and last heads. Empty if all can be checked."""
    call, problem = task.call, task.problem
    work = max(problem.rows * problem.kv_len, task.operands.k.size // 4)
    if work <= _CHECK_ALL_UP_TO // (1 if task.d_out is None else 4):
        return []
    sequences, heads = problem.locate(call.operands), []
    for b, h in ((0, 0), (problem.sequences - 1, problem.heads - 1)):
        firsts = np.linspace(0, max(0, sequences.q_length[b] - _SAMPLE_ROWS), 3).astype(int)
        ends = (np.unique(firsts) + _SAMPLE_ROWS).tolist()
        # No row may come twice, or it would count twice in the gradients of k and v.
        rows = [slice(max(end - _SAMPLE_ROWS, before), end) for before, end in itertools.pairwise([0, *ends])]
        if problem.kv_len > _MANY_KEYS:  # each piece copies k and v to float64, so use one, with rows spread evenly
            step = max(1, sequences.q_length[b] // _SAMPLE_ROWS)
            rows = [slice((sequences.q_length[b] - 1) % step, None, step)]
        heads.append([Piece(pairs(call, sequences, slice(b, b + 1), slice(h, h + 1), x)) for x in rows])
    return heads


def _of_result(task: Task, is_approximate: bool) -> _Trial:
    rule = rules.rule(is_approximate)
    if heads := sampled_heads(task):
        return (), [(0, piece.rows, rule.expect_piece(piece)[0]) for head in heads for piece in head]
    whole, _ = rule.expect(*task.inputs, **task.options)
    return (), [(0, ..., whole._make(four_axes(x, task.call.layout) if np.ndim(x) else x for x in whole))]


def _of_gradients(task: Task) -> list[_Trial]:
    """A trial for each sampled head. The gradients of k and v sum over all queries, so `d_out` is 0 in other rows."""

    def trial(some: Iterable[Piece], d_out: Array, of_q: Any, of_keys: Any) -> _Trial:
        regions = {"q": of_q, "k": of_keys, "v": of_keys}
        expected = gradients.expect_from(some, task.call, d_out, regions=regions)
        return (d_out,), [(which, regions[name], expected[name]) for which, name in enumerate("qkv")]

    trials = []
    for head in sampled_heads(task):
        d_out = arrays.library(task.problem.device).empty_like(task.d_out)
        arrays.fill_with_zeros(d_out)
        for piece in head:
            _as_array(task, d_out)[piece.rows] = _as_array(task, task.d_out)[piece.rows]
        trials.append(trial(head, d_out, head[0].rows[:2], head[0].keys[:2]))
    return trials or [trial(pieces(task.call), task.d_out, np.s_[:, :], np.s_[:, :])]


def _as_array(task: Task, result: Any) -> Array:
    return four_axes(arrays.as_array("the result", result), task.call.layout)


def worst(verdicts: list[Verdict]) -> Verdict:
    """The largest error among those that fail, or among all if none does."""
    return max(verdicts, key=lambda verdict: (not verdict.passed, verdict.error))
