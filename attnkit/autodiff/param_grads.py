"""The gradients of a variant's own arrays: the bias, the sinks, ALiBi's slopes and tables.

Any pair of query and key may add to any element of these, so kernels add atomically, in whatever order they come.
To get the same bits every time they run twice instead. The first run finds each element's largest term. The second adds
each term as a whole number of 2^-52ths of that, in two limbs, and sums of integers do not depend on their order.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from attnkit.arguments.call import Call
from attnkit.arguments.options import check_floats
from attnkit.core.options import Options
from attnkit.core.problem import LIMB_BITS, ParamGrads, Problem
from attnkit.device import arrays, cuda_runtime, launch
from attnkit.device.arrays import Array
from attnkit.device.formats import DTYPES, TENSOR_CORE_DTYPES
from attnkit.gpu import rounding
from attnkit.variants import derivative, tape
from attnkit.variants.table import Table

DIFFERENTIABLE = ("bias", "sinks", "alibi_slopes")  # the options that `wrt` can name


class Target(NamedTuple):
    """An array whose gradient is wanted, as the caller gave it."""

    key: str | Table
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def check_wrt(wrt: Any, given: Mapping[str, Any], gpu_id: int | None) -> list[Target]:
    """The arrays whose gradients `wrt` asks for. `given` are the call's options."""
    wanted = f"wrt takes {', '.join(map(repr, DIFFERENTIABLE))} and tables"
    if isinstance(wrt, (str, Table)):
        wrt = (wrt,)
    if not isinstance(wrt, Iterable) or hasattr(wrt, "dtype"):
        raise TypeError(f"{wanted}, in a tuple or list; got {type(wrt).__name__}")
    targets: dict[str | Table, Target] = {}
    for key in wrt:
        if isinstance(key, Table):
            if key.dtype not in DTYPES.values():
                raise TypeError(f"only a table of floats has a gradient; wrt names one of {key.dtype}")
            targets[key] = Target(key, key.shape, key.dtype)
        elif not isinstance(key, str):
            raise TypeError(f"{wanted}; got {type(key).__name__}")
        elif key not in ("q", "k", "v"):  # those always come
            if key not in DIFFERENTIABLE:
                raise ValueError(f"{wanted}; got {key!r}")
            if given.get(key) is None:
                raise ValueError(f"wrt names {key!r}, but the call has no {key}")
            array = check_floats(key, given[key], gpu_id)
            targets[key] = Target(key, array.shape, array.dtype)
    return list(targets.values())


class ParamGradients:
    """The accumulators of one backward pass's parameter gradients, and the problem with its derivative.

    One pass differentiates at most MAX_SOURCES reads of parameters, starting at read number `first`. A score_mod that
    makes more needs more passes, and `first_reads_of_later_passes` holds the `first` of each.
    """

    def __init__(self, targets: list[Target], call: Call, first: int = 0) -> None:
        problem, operands, options = call.problem, call.operands, call.options
        self._targets, self._device = targets, problem.device
        self._starts: dict[str | Table, int] = {}
        starts_by_word: dict[int, int] = {}
        arguments, size = tape.by_word(operands.arguments), 0
        for target in targets:
            if target.key != "sinks":
                starts_by_word |= dict.fromkeys(_words(target.key, arguments, options), size)
                self._starts[target.key], size = size, size + target.size
        self.problem = _with_derivative(problem, words := frozenset(starts_by_word), first)
        read = [word for _, word in derivative.sources_of(problem.variant, words)]
        self.first_reads_of_later_passes = range(derivative.MAX_SOURCES, len(read), derivative.MAX_SOURCES)
        sources = self.problem.derivative.sources if self.problem.derivative else ()
        for key in self._starts:
            if isinstance(key, Table) and set(read).isdisjoint(_words(key, arguments, options)):
                raise ValueError(f"wrt names a table of shape {key.shape} that score_mod does not read")

        self.d_sinks = self.param_grads = None
        if any(target.key == "sinks" for target in targets):
            self.d_sinks = self._zeros((problem.batch, problem.heads, problem.q_len), problem.acc_dtype)
        if sources:
            bias = next((target for target in targets if target.key == "bias"), Target("bias", (), problem.dtype))
            # The sum of two terms does not depend on their order, and loses little if they are rounded first.
            is_bias_alone = read == [derivative.BIAS] and not problem.index_block
            has_few_terms = is_bias_alone and problem.rows * problem.kv_len <= 2 * bias.size
            limbs = self._zeros((size, 2), np.int64) if problem.deterministic and not has_few_terms else None
            if has_few_terms and bias.dtype == problem.dtype and _has_16_bit_atomics(problem):
                self.problem = replace(self.problem, rounds_param_sums=True)
            sums = self._zeros(size, problem.dtype if self.problem.rounds_param_sums else problem.acc_dtype)
            starts = tuple(starts_by_word[word] for word in sources)
            self.param_grads = ParamGrads(sums, limbs, starts, _summing_strides(bias.shape))

    def gradients(self, others: Iterable["ParamGradients"] = ()) -> dict[str | Table, Array]:
        """The finished gradients, with the shares of any further passes. Call it once the kernels are queued."""
        found: dict[str | Table, Array] = {}
        sums = self._sums()
        for other in others:
            sums += other._sums()
        for key, shape, dtype in self._targets:
            if key == "sinks":
                assert self.d_sinks is not None
                found[key] = self._kept(self.d_sinks.sum((0, 2), np.float64)).astype(dtype)
            else:
                part = sums[self._starts[key] :][: math.prod(shape)].reshape(shape)
                if self._device == "gpu" and rounding.suits(part, dtype):
                    found[key] = rounding.rounded(part, dtype)
                else:
                    found[key] = part.astype(dtype, copy=len(self._starts) > 1)
        return found

    def _sums(self) -> Any:
        if (param_grads := self.param_grads) is None:
            return None
        if param_grads.limbs is None:
            return param_grads.sums
        exact = self._kept(param_grads.limbs[:, 1].astype(np.float64))
        exact *= 2.0**-LIMB_BITS
        exact += param_grads.limbs[:, 0]
        exact *= 2.0**-LIMB_BITS
        exact *= param_grads.sums
        return exact

    def _zeros(self, shape: Any, dtype: Any) -> Array:
        return self._kept(arrays.library(self._device).zeros(shape, dtype))

    def _kept(self, array: Array) -> Array:
        return launch.kept_for_graphs(array) if self._device == "gpu" else array


def _has_16_bit_atomics(problem: Problem) -> bool:
    is_16_bit = problem.device == "gpu" and problem.dtype in TENSOR_CORE_DTYPES
    return is_16_bit and cuda_runtime.current_gpu().capability >= 90


def _words(key: str | Table, arguments: list[Any], options: Options) -> list[int]:
    if key == "bias":
        return [derivative.BIAS]
    array = key.copies if isinstance(key, Table) else options.alibi_slopes
    return [word for word, value in enumerate(arguments) if value is array]


def _summing_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    shape = (1,) * (4 - len(shape)) + shape
    return tuple(math.prod(shape[axis + 1 :]) if shape[axis] > 1 else 0 for axis in range(4))


def _with_derivative(problem: Problem, words: frozenset[int], first: int) -> Problem:
    if problem.variant is None:
        return problem
    return replace(problem, derivative=derivative.derive(problem.variant, words, problem.acc_dtype, first))
