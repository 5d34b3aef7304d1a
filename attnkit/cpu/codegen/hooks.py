"""The one way for a mask, a change of scores or dropout to enter the vector kernel: functions called by address.

A variant therefore compiles in a moment, and the kernel only once. Each function ends with the same arguments, a tile
of queries and keys: `(args, b, h, first_q_pos, queries, first_kv_pos, keys)`, where `args` are the variant's.

- `keys_seen(*tile)` gives the range of keys that any of the queries might see, as `first << 32 | end`.
- `edit_scores(scores, bias, mask, *tile)` changes the scores in place.
- `drop_weights(weights, *tile)` does the same after the softmax.
- `find_derivatives(scores, bias, planes, plane_bytes, *tile)` fills planes that are laid out like the scores: two with
  the score and its derivative, and then for each parameter the element that was read and the derivative by that.

The lanes of a vector run `along` one position. For "q_pos" a tile has a vector per key, with a lane per query. For
"kv_pos", in decoding, it has one query, with a lane per key.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from attnkit.cpu.codegen import expressions
from attnkit.cpu.codegen.expressions import HIDDEN, PARTIAL, WHOLE
from attnkit.cpu.intrinsics import jit, pointers
from attnkit.cpu.intrinsics.pointers import call
from attnkit.cpu.intrinsics.vector import HOST, hide_first_lanes, vectors_at
from attnkit.utils.once import once
from attnkit.variants.derivative import Derivative
from attnkit.variants.lowering import Code
from attnkit.variants.variant import Variant

_TRIM_STEP = 8  # keys


class Hooks(NamedTuple):
    keys_seen: Any
    edit_scores: Any
    drop_weights: Any = None


@once
def compile_hooks(causal: bool, variant: Variant | None, acc_dtype: np.dtype, along: str) -> Hooks:
    """The hooks of a call. One with nothing to do may be None."""
    plain = _plain_hooks(causal, acc_dtype)
    if along == "kv_pos":  # the decoding kernel applies a causal mask itself
        plain = plain._replace(edit_scores=None)
    if variant is None:
        return plain
    code = variant.hooks
    keys_seen, edit_scores = plain.keys_seen, plain.edit_scores
    if code.coverage:
        keys_seen = _keys_seen(plain.keys_seen.address, variant)
    if code.score or code.visible:
        edit_scores = _edit_scores(edit_scores.address if edit_scores else 0, variant, acc_dtype, along)
    return Hooks(keys_seen, edit_scores, _drop_weights(code.kept, acc_dtype, along) if code.kept else None)


@once
def _plain_hooks(causal: bool, acc_dtype: np.dtype) -> Hooks:
    """The hooks of attention with no variant: they apply a causal mask, or nothing."""
    scalar = acc_dtype.type

    def keys_seen(args: int, b: int, h: int, q_pos: int, queries: int, kv_pos: int, keys: int) -> int:
        return max(0, min(keys, q_pos + queries - kv_pos)) if causal else keys

    def edit_scores(
        address: int, bias: int, mask: int, args: int, b: int, h: int, q_pos: int, queries: int, kv_pos: int, keys: int
    ) -> int:
        if causal:
            scores = vectors_at(address, scalar)
            for key in range(max(0, q_pos + 1 - kv_pos), keys):
                scores[key] = hide_first_lanes(scores[key], kv_pos + key - q_pos)
        return 0

    build = f"{'causal' if causal else 'dense'}_{acc_dtype}"
    return Hooks(
        jit.c_function(keys_seen, pointers.signature(7), build),
        jit.c_function(edit_scores, pointers.signature(10), build),
    )


@once
def _keys_seen(plain_hook: int, variant: Variant) -> Any:
    """Trims the hidden keys off both ends of the range that the plain hook gives."""
    assert variant.hooks.coverage
    classify = expressions.on_tile(variant.hooks.coverage)

    def keys_seen(args: int, b: int, h: int, q_pos: int, queries: int, kv_pos: int, keys: int) -> int:
        end, q_last = call(plain_hook, (args, b, h, q_pos, queries, kv_pos, keys)), q_pos + queries - 1
        verdict = HIDDEN if end == 0 else classify(args, (b, h, q_pos, q_last, kv_pos, kv_pos + end - 1))
        if verdict != PARTIAL:
            return end if verdict == WHOLE else 0
        first = 0
        while first < end:
            last = min(first + _TRIM_STEP, end) - 1
            if classify(args, (b, h, q_pos, q_last, kv_pos + first, kv_pos + last)) != HIDDEN:
                break
            first = last + 1
        while first < end:
            start = (end - 1) // _TRIM_STEP * _TRIM_STEP
            if classify(args, (b, h, q_pos, q_last, kv_pos + start, kv_pos + end - 1)) != HIDDEN:
                break
            end = start
        return first << 32 | end

    return jit.c_function(keys_seen, pointers.signature(7), cache=False)


def _keys_per_vector(acc_dtype: np.dtype, along: str) -> int:
    return HOST.vector_bytes // acc_dtype.itemsize if along == "kv_pos" else 1


def _edit_scores(plain_hook: int, variant: Variant, acc_dtype: np.dtype, along: str) -> Any:
    code, scalar, step = variant.hooks, acc_dtype.type, _keys_per_vector(acc_dtype, along)
    # Numba leaves out a branch on a constant, so it never meets a function that is None.
    changes, hides = bool(code.score), bool(code.visible)
    # `classify` does not look at a mask array, and one query has too few vectors to be worth it.
    always_hides = variant.has_mask or along == "kv_pos"
    change: Any = code.score and expressions.on_vector(code.score, along)
    hide: Any = code.visible and expressions.on_vector(code.visible, along, -math.inf)
    classify: Any = code.coverage and expressions.on_tile(code.coverage)

    def edit_scores(
        address: int, bias: int, mask: int, args: int, b: int, h: int, q_pos: int, queries: int, kv_pos: int, keys: int
    ) -> int:
        scores, vectors = vectors_at(address, scalar), (keys + step - 1) // step
        biases, masks = vectors_at(bias, scalar), vectors_at(mask, scalar)
        if changes:
            for i in range(vectors):
                scores[i] = change(args, (b, h, q_pos, kv_pos + i * step), scores[i], biases, masks, i)
        if hides:  # noqa: SIM102
            if always_hides or classify(args, (b, h, q_pos, q_pos + queries - 1, kv_pos, kv_pos + keys - 1)) != WHOLE:
                for i in range(vectors):
                    scores[i] = hide(args, (b, h, q_pos, kv_pos + i * step), scores[i], biases, masks, i)
        if plain_hook:
            call(plain_hook, (address, bias, mask, args, b, h, q_pos, queries, kv_pos, keys))
        return 0

    return jit.c_function(edit_scores, pointers.signature(10), cache=False)


def _drop_weights(kept: Code, acc_dtype: np.dtype, along: str) -> Any:
    drop, scalar, step = expressions.on_vector(kept, along), acc_dtype.type, _keys_per_vector(acc_dtype, along)

    def drop_weights(address: int, args: int, b: int, h: int, q_pos: int, queries: int, kv_pos: int, keys: int) -> int:
        weights = vectors_at(address, scalar)
        for i in range((keys + step - 1) // step):
            weights[i] = drop(args, (b, h, q_pos, kv_pos + i * step), weights[i], weights, weights, i)
        return 0

    return jit.c_function(drop_weights, pointers.signature(8), cache=False)


@once
def find_derivatives(derivative: Derivative, acc_dtype: np.dtype) -> Any:
    scalar, vector_bytes = acc_dtype.type, HOST.vector_bytes
    has_derivative, has_params = bool(derivative.slope), bool(derivative.partials)
    by_score: Any = derivative.slope and expressions.into_planes(derivative.slope)
    by_params: Any = derivative.partials and expressions.into_planes(derivative.partials)

    def find(
        dots: int,
        bias: int,
        planes: int,
        step: int,
        args: int,
        b: int,
        h: int,
        q_pos: int,
        _: int,
        kv_pos: int,
        keys: int,
    ) -> int:
        scores, biases = vectors_at(dots, scalar), vectors_at(bias, scalar)
        for key in range(keys):
            coords, target = (b, h, q_pos, kv_pos + key), planes + key * vector_bytes
            if has_derivative:
                by_score(args, coords, scores[key], biases, key, target, step)
            if has_params:
                by_params(args, coords, scores[key], biases, key, target + 2 * step, step)
        return 0

    return jit.c_function(find, pointers.signature(11), cache=False)
