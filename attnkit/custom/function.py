"""A Python callable as a stage. It is called as `attention` was, with the options that the call uses."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from msgspec.structs import asdict

from attnkit.core.kernel import Kernel, Run
from attnkit.core.options import NO_WINDOW
from attnkit.core.problem import BackwardOperands, Operands, Problem
from attnkit.core.stage import Stage
from attnkit.custom.base import CustomStage
from attnkit.device import arrays, cuda_runtime, streams
from attnkit.device.arrays import Array
from attnkit.utils.errors import UnsupportedError

_PER_SEQUENCE = "cu_seqlens_q", "cu_seqlens_k", "q_lengths", "kv_lengths", "page_table"


class Callee:
    """A function, and the keywords that it takes."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self._parameters = function, inspect.signature(function).parameters

    def takes(self, name: str) -> bool:
        return name in self._parameters or any(x.kind is x.VAR_KEYWORD for x in self._parameters.values())

    def bind(self, stage: Stage, problem: Problem, used: dict[str, Any]) -> Callable[..., Any]:
        if missing := [name for name in used if not self.takes(name)]:
            raise UnsupportedError(f"{stage} cannot run: its function has no parameter {missing[0]}")
        always = {"scale": problem.scale, "causal": problem.causal}
        return functools.partial(self.function, **{name: x for name, x in always.items() if self.takes(name)} | used)


@dataclass(frozen=True)
class Function(CustomStage):
    idea = "your function"
    takes_indices = True
    attend: ClassVar[Callee]
    differentiate: ClassVar[Callee | None]

    def why_unavailable(self) -> str | None:
        return cuda_runtime.what_is_missing() if self.device == "gpu" else None

    def gives_lse(self) -> bool:
        return super().gives_lse() and self.attend.takes("return_lse")

    def own_kernels(self) -> list[Kernel]:
        return [_Forward(self, self.attend), *([_Backward(self, self.differentiate)] if self.differentiate else [])]


@dataclass(frozen=True)
class _Forward(Kernel):
    stage: Function
    callee: Callee

    def why_unsupported(self, problem: Problem) -> str | None:
        return "an 8-bit cache is read only by the built-in kernels" if problem.quantized else None

    def configuration(self, problem: Problem, operands: Operands) -> Mapping[str, object]:
        self.callee.bind(self.stage, problem, _used_options(problem, operands))
        return self.stage.values

    def plan(self, problem: Problem) -> Run:
        return self._attend

    def _attend(self, problem: Problem, operands: Operands) -> None:
        used = _used_options(problem, operands) | self.stage.values
        if operands.lse is not None:
            used["return_lse"] = True
        result = self.callee.bind(self.stage, problem, used)(*_inputs(problem, operands))
        if operands.lse is None:
            _store(self.stage, problem, result[:1] if isinstance(result, tuple) else (result,), out=operands.out)
        else:
            _store(self.stage, problem, result, out=operands.out, lse=operands.lse)


class _Backward(_Forward):
    op = "backward"

    def plan(self, problem: Problem) -> Run:
        return self._differentiate

    def _differentiate(self, problem: Problem, operands: Operands, backward: BackwardOperands) -> None:
        if backward.param_grads or backward.d_sinks is not None:
            raise UnsupportedError(f"{self.stage} cannot run: it gives the gradients of q, k and v only")
        if problem.is_empty:
            return
        used = _used_options(problem, operands)
        if backward.d_lse is not None:
            used["d_lse"] = _as_held(problem, backward.d_lse)
        d_out, out, lse = (_as_held(problem, x) for x in (backward.d_out, operands.out, operands.lse))
        result = self.callee.bind(self.stage, problem, used)(d_out, *_inputs(problem, operands), out, lse)
        _store(self.stage, problem, result, d_q=backward.d_q, d_k=backward.d_k, d_v=backward.d_v)


def _store(stage: Stage, problem: Problem, results: Any, **targets: Array) -> None:
    """Checks what a function returned, and only then copies it into the call's arrays."""
    if not isinstance(results, (tuple, list)) or len(results) != len(targets):
        raise TypeError(f"{stage} must return ({', '.join(targets)}) here, got a {type(results).__name__}")
    with streams.borrowing(*results):
        checked = []
        for (name, target), result in zip(targets.items(), results, strict=True):
            result, shape = arrays.as_array(f"the {name} of {stage}", result), _as_held(problem, target).shape
            if result.shape != shape or arrays.gpu_of(result) != problem.gpu_id:
                found = f"{result.shape} on the {arrays.device_of(result).upper()}"
                raise ValueError(f"the {name} of {stage} must be {shape} on the {stage.device.upper()}, got {found}")
            checked.append(result)
        for target, result in zip(targets.values(), checked, strict=True):
            target[...] = result.astype(target.dtype, copy=False)


def _as_held(problem: Problem, array: Array) -> Array:
    return array[0] if problem.packed else array


def _inputs(problem: Problem, operands: Operands) -> list[Array]:
    q, k, v = operands.q, operands.k, operands.v
    return [_as_held(problem, q), *(x if problem.page_size else _as_held(problem, x) for x in (k, v))]


def _used_options(problem: Problem, operands: Operands) -> dict[str, Any]:
    used = {name: getattr(operands, name) for name in _PER_SEQUENCE}
    if options := operands.options:
        used |= asdict(options)
        if options.window == NO_WINDOW:
            del used["window"]
        if not options.dropout:
            del used["dropout"], used["seed"]
    if operands.indices is not None:
        used["indices"] = arrays.library(arrays.device_of(operands.indices)).broadcast_to(
            operands.indices, (problem.sequences, *operands.indices.shape[1:])
        )
        used["index_block"] = None if problem.index_block == (1, 1) else problem.index_block
    if problem.scale != problem.dim**-0.5:
        used["scale"] = problem.scale
    if problem.causal:
        used["causal"] = True
    if problem.causal or options:
        found = problem.locate(operands)
        if (found.q_pos != found.kv_pos + found.kv_length - found.q_length).any():
            used["q_offset"] = _per_sequence(found.q_pos)
        if found.kv_pos.any() and (options or "q_offset" in used):
            used["kv_offset"] = _per_sequence(found.kv_pos)
    return {name: value for name, value in used.items() if value is not None}


def _per_sequence(positions: np.ndarray) -> int | list[int]:
    return positions.tolist() if np.ptp(positions) else int(positions[0])
