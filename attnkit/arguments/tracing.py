"""Turn a call's options and functions into a `Variant`, which decides the code, and the arguments that it reads.

A user's function is traced at every call, so that a closure is never stale. The built-in options are traced once for
each structure, and from then on only their values are collected.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec.structs import replace

from attnkit.arguments import coordinates
from attnkit.arguments.call import Call
from attnkit.arguments.sequences import refuse_right_padding
from attnkit.core.options import NO_WINDOW, PLAIN, Options
from attnkit.core.problem import Problem
from attnkit.device.arrays import Array
from attnkit.variants import dropout, extents, rows, table, tracer
from attnkit.variants.tape import BOOL, INPUTS, INT32, KEY, QUERY, SCORE, Lookup, Step, Tape, is_extreme
from attnkit.variants.tracer import Traced
from attnkit.variants.variant import Variant, build_variant

_TILE_OVERHANG = 4096  # kernels also evaluate some positions past the last
_INT32_MAX, _INT64 = tracer.LARGEST[INT32], np.dtype(np.int64)
_COORDINATES = [Step(name, *INPUTS[name]) for name in extents.NAMES]  # a tape's first steps
_Q_POS = extents.NAMES.index("q_pos")
_built_in_variants: dict[tuple[Any, ...], Variant] = {}  # by structure, of which there are few


def traced(call: Call) -> Call:
    """The call as a kernel takes it: its problem has the variant, and its operands what that reads."""
    if (options := call.options) is PLAIN:
        return call
    if options.has_functions:
        variant, arguments = trace(call)
    else:
        structure, arguments = _built_in(call)
        variant = _built_in_variants.get(structure) or _built_in_variants.setdefault(structure, trace(call)[0])
    operands = replace(
        call.operands,
        mask=options.mask,
        bias=options.bias,
        sinks=options.sinks,
        arguments=tuple(arguments),
        dropout_rescale=1 / (1 - options.dropout),
        options=options,
    )
    return replace(call, problem=replace(call.problem, variant=variant), operands=operands)


def _built_in(call: Call) -> tuple[tuple[Any, ...], list[Any]]:
    """All that the built-in options' steps follow from, and the arguments that `trace` would give, in its order."""
    options = call.options
    structure: tuple[Any, ...] = call.problem.dtype, options.mask is None, options.sinks is None
    arguments: list[Any] = []
    if options.alibi_slopes is not None or options.window is not NO_WINDOW:  # distances may need 64 bits
        structure += (2 * _position_bound(call) > _INT32_MAX,)
    if (softcap := options.softcap) is not None:
        structure += "softcap", is_extreme(1 / softcap), is_extreme(softcap)
        arguments += 1 / softcap, softcap
    if options.bias is not None:
        structure += "bias", options.bias.dtype
    if options.alibi_slopes is not None:
        structure += "alibi_slopes", options.alibi_slopes.dtype
        arguments.append(options.alibi_slopes)
    if options.window is not NO_WINDOW:
        for side in options.window:
            structure += "window", None if side is None else side > _INT32_MAX
            arguments += () if side is None else (side,)
    if options.dropout:
        structure += "dropout", type(options.seed)
        arguments += dropout.arguments(options.dropout, options.seed)
    return structure, arguments


def _position_bound(call: Call) -> int:
    """A bound on the size of any position. It is rounded up, so that traces of nearby lengths are the same."""
    return (call.problem.largest_position(call.operands) // _TILE_OVERHANG + 2) * _TILE_OVERHANG


def trace(call: Call) -> tuple[Variant, list[Any]]:
    problem, options, largest, tape = call.problem, call.options, _position_bound(call), Tape()
    tape.steps += _COORDINATES
    sizes = problem.batch_origin + problem.sequences, problem.head_origin + problem.heads, largest, largest
    tape.find_extent = functools.partial(coordinates.extent, problem, call.known or call.operands)
    score, visible = _score(tape, problem, options, sizes), _visible(tape, options, sizes)
    if problem.may_be_right_padded and any(_Q_POS in step.operands for step in tape.steps):
        refuse_right_padding()
    dropout_word = dropout.add_arguments(tape, options.dropout, options.seed) if options.dropout else None
    variant = build_variant(
        problem.acc_dtype,
        tuple(tape.steps),
        None if score is None else score.index,
        None if visible is None else visible.index,
        dropout_word,
        type(options.seed) is not int,
        tape.words,
        None if options.bias is None else options.bias.dtype,
        options.mask is not None,
        options.sinks is not None,
    )
    return variant, tape.arguments


def _coordinates(tape: Tape, sizes: tuple[int, ...]) -> list[Any]:
    """`b`, `h`, `q_pos` and `kv_pos`. They are new each time, since a function may change them with `+=`."""
    batch, heads, positions, _ = sizes
    return [
        Traced(tape, 0, INT32, 0, batch, _INT64),
        Traced(tape, 1, INT32, 0, heads, _INT64),
        Traced(tape, 2, INT32, QUERY, positions, _INT64),
        Traced(tape, 3, INT32, KEY, positions, _INT64),
    ]


def _traced_call(name: str, function: Callable[..., Any], tape: Tape, *arguments: Any) -> Any:
    # Even a read such as t[0] goes on the tape, so that it has a gradient and a captured graph sees an update.
    token = table.watcher.set(lambda read, places: read.traced_load([tracer.lift(tape, x) for x in places]))
    try:
        result = function(*arguments)
    except IndexError as error:  # how NumPy reports an index that it cannot use
        error.add_note(f"In {name}, only an attnkit.table(array) can be indexed by a position.")
        raise
    except AttributeError as error:
        if type(error.obj) is not Traced:
            raise
        advice = "use NumPy's functions, such as np.abs(x), or x.astype"
        raise AttributeError(f"a traced value has no .{error.name}; {advice}") from error
    finally:
        table.watcher.reset(token)
        tape.tables.clear()  # they refer to the tape, which would then wait for the garbage collector
    if result is None:
        raise TypeError(f"{name} returned None; it must return its result")
    if type(result) is rows.TracedRow:
        raise TypeError(f"{name} returned a row; reduce it to one value, as row.sum(-1) or row[..., 0] does")
    return tracer.lift(tape, result)


def _per_head(tape: Tape, values: Array, dtype: np.dtype, h: Any) -> Any:
    lookup = Lookup(values.dtype, tape.add_argument(values))
    return tracer.new(tape, Step("load", tracer.float_type(dtype), 0, (h.index,), lookup))


def _score(tape: Tape, problem: Problem, options: Options, sizes: tuple[int, ...]) -> Any:
    kind = tracer.float_type(problem.acc_dtype)
    score = tracer.new(tape, Step("score", kind, SCORE))
    unchanged = score.index
    if options.softcap is not None:
        score = options.softcap * np.tanh(score * (1 / options.softcap))
    if options.bias is not None:
        bias = tracer.new(tape, Step("bias", kind, SCORE))
        score = score + bias
    if options.alibi_slopes is not None:
        _, h, q_pos, kv_pos = _coordinates(tape, sizes)
        distance = tracer.cast(abs(q_pos - kv_pos), kind)
        score = score - _per_head(tape, options.alibi_slopes, problem.acc_dtype, h) * distance
    if options.score_mod is not None:
        score = _traced_call("score_mod", options.score_mod, tape, score, *_coordinates(tape, sizes))
        if score.type == BOOL:
            raise TypeError("score_mod must return a score, not a boolean; pass a mask as mask_mod")
        if options.bias is not None:
            hidden = tracer.lift(tape, -math.inf, constant=True, floats=kind)
            score = np.where(bias == hidden, hidden, tracer.cast(score, kind))
    return None if score.index == unchanged else tracer.cast(score, kind)


def _visible(tape: Tape, options: Options, sizes: tuple[int, ...]) -> Any:
    tests = [] if options.mask is None else [tracer.new(tape, Step("mask", *INPUTS["mask"]))]
    if options.window != NO_WINDOW:
        (_, _, q_pos, kv_pos), (left, right) = _coordinates(tape, sizes), options.window
        if left is not None:
            tests.append(q_pos - kv_pos <= left)
        if right is not None:
            tests.append(kv_pos - q_pos <= right)
    if options.mask_mod is not None:
        tape.in_mask = True
        tests.append(_traced_call("mask_mod", options.mask_mod, tape, *_coordinates(tape, sizes)))
        if tests[-1].type != BOOL:
            raise TypeError("mask_mod must return a boolean, True to keep a key, as `kv_pos <= q_pos` does")
    return functools.reduce(operator.and_, tests) if tests else None
