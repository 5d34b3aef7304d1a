"""A finished trace, lowered to the hooks that each device compiles."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from attnkit.utils.once import once
from attnkit.variants import bounds, dropout, precision, tracer
from attnkit.variants.lowering import Code, lower
from attnkit.variants.tape import Step, Tape


class Hooks(NamedTuple):
    """A variant's code. Each is None where there is nothing to do."""

    score: Code | None
    visible: Code | None
    coverage: Code | None  # whether all of a tile is visible, and whether any of it may be, but for a mask array
    kept: Code | None


@dataclass(frozen=True, eq=False)
class Variant:
    """What a call's options do to its scores. Like traces get the very same object, which then keys their plans."""

    hooks: Hooks
    words: int  # of arguments
    bias: np.dtype | None
    has_mask: bool
    has_sinks: bool
    steps: tuple[Step, ...]  # the trace, for its derivative
    score: int | None  # the step that gives the final score
    recipe: tuple[Any, ...]  # the arguments of `build_variant`

    def __reduce__(self) -> tuple[Any, ...]:
        return build_variant, self.recipe  # in another process too, so that it is compiled once


@once
def build_variant(
    acc_dtype: np.dtype,
    steps: tuple[Step, ...],
    score: int | None,
    visible: int | None,
    dropout_word: int | None,
    reads_seed: bool,  # from device memory
    words: int,
    bias: np.dtype | None,
    has_mask: bool,
    has_sinks: bool,
) -> Variant:
    recipe = acc_dtype, steps, score, visible, dropout_word, reads_seed, words, bias, has_mask, has_sinks
    if score is not None:
        steps = precision.relax(steps, score, tracer.float_type(acc_dtype))
    tape = Tape(steps)
    coverage = () if visible is None else [end.index for end in bounds.over_tile(tape, visible)]
    kept = None if dropout_word is None else dropout.kept(tape, dropout_word, reads_seed).index
    wanted = [tuple(i for i in results if i is not None) for results in ([score], [visible], coverage, [kept])]
    hooks = Hooks(*(lower(tape.steps, results) if results else None for results in wanted))
    return Variant(hooks, words, bias, has_mask, has_sinks, steps, score, recipe)
