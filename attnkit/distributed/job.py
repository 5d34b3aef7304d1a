"""One call on Dask arrays: checked and traced as a whole, with its arrays cut to fit its blocks."""

import copy
import dataclasses
import math
from typing import Any

import dask.array as da
import numpy as np
from msgspec.structs import replace

from attnkit.arguments.call import check_call
from attnkit.arguments.inputs import four_axes
from attnkit.arguments.tracing import traced
from attnkit.core.checks import check_like
from attnkit.custom.base import CustomStage
from attnkit.custom.function import Function
from attnkit.device import arrays, cuda_runtime
from attnkit.device.arrays import Array
from attnkit.dispatch import plans, registry
from attnkit.distributed.blocks import Cuts, Pair, visible_pairs
from attnkit.distributed.tasks import Block, Settings
from attnkit.utils.errors import UnsupportedError
from attnkit.variants.table import Table

QUERY_AXES, KEY_AXES, PAIR_AXES = (
    ("batch", "head", "query"),
    ("batch", "kv_head", "key"),
    ("batch", "head", "query", "key"),
)
_CANNOT_SPLIT = {
    **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), "pad the sequences and pass their lengths, or use a mask_mod"),
    "page_table": "pass the keys and values as plain arrays",
    "indices": "call attnkit.attention on each chunk of queries, with all the keys",
    "out": "write the result with dask.array.store",
}
_SMALL_ARRAYS = ("q_offset", "kv_offset", "q_lengths", "kv_lengths", "alibi_slopes", "sinks")


class Job:
    def __init__(self, q: Array, k: Array, v: Array, given: dict[str, Any], backward: bool = False) -> None:
        self.inputs = [_lazy(name, x) for name, x in zip("qkv", (q, k, v), strict=True)]
        self._gpu_id = _gpu_of(self.inputs[0])
        for name, array in zip("kv", self.inputs[1:], strict=True):
            self.check_device(name, array)
        options, stage = self._on_host(given), given.get("stage")
        self.options = options | {x: _stand_in(x, options[x]) for x in ("mask", "bias") if options.get(x) is not None}
        self.call = check_call(*map(_stand_in, "qkv", self.inputs), **self.options)
        whole = traced(self.call)
        problem, operands = whole.problem, whole.operands
        self.problem, self._sequences = problem, problem.locate(operands)

        q, k, v = (four_axes(x, self.call.layout) for x in self.inputs)
        self.cuts = Cuts.common_to(q.chunks, k.chunks, v.chunks, problem.group)
        self.pairs = visible_pairs(self.cuts, problem, self._sequences, self.call.options.window)
        self.q, self.k, self.v = self.cut(q, QUERY_AXES), self.cut(k, KEY_AXES), self.cut(v, KEY_AXES)
        self.mask, self.bias = (self._per_pair(name, options.get(name)) for name in ("mask", "bias"))

        # Workers get the trace, not the functions. What it reads is copied, since it may change before they run.
        self._copies: dict[int, Any] = {}
        read = copy.deepcopy((operands.arguments, self.call.options.alibi_slopes), self._copies)
        fixed = problem.scale, problem.causal, problem.deterministic, problem.variant, operands.dropout_rescale
        self.settings = Settings(*fixed, *read, self._check_stage(stage, backward), backward)

    def check_device(self, name: str, array: da.Array) -> None:
        check_like(name, array.dtype, _gpu_of(array), "q", array.dtype, self._gpu_id)

    def like(self, name: str, value: Any, shape: tuple[int, ...], dtype: np.dtype) -> da.Array:
        self.check_device(name, array := _lazy(name, value))
        if array.dtype != dtype:
            raise TypeError(f"{name} must be {dtype}, got {array.dtype}")
        if array.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
        return array

    def cut(self, array: da.Array, axes: tuple[str, ...]) -> da.Array:
        """An axis that broadcasts, and any beyond those named, is left whole."""
        chunks = [
            x if sum(x) == size else (size,) for x, size in zip(self.cuts.chunks(*axes), array.shape, strict=False)
        ]
        return array.rechunk((*chunks, *((size,) for size in array.shape[len(axes) :])), method="tasks")

    def settings_for(self, wrt: list[str | Table]) -> Settings:
        """The settings of a backward pass. Their tables are the very copies that the trace reads."""
        return dataclasses.replace(self.settings, wrt=copy.deepcopy(tuple(wrt), self._copies))

    def block(self, pair: Pair, has_sinks: bool) -> Block:
        batch, heads, queries = (self.cuts.span(axis, getattr(pair, axis)) for axis in QUERY_AXES)
        keys, at = slice(0, 0) if pair.key is None else self.cuts.span("key", pair.key), self._sequences
        sinks = self.call.options.sinks
        return Block(
            batch.start,
            heads,
            at.q_pos[batch] + queries.start,
            at.kv_pos[batch] + keys.start,
            (at.q_length[batch] - queries.start).clip(0, queries.stop - queries.start),
            (at.kv_length[batch] - keys.start).clip(0, keys.stop - keys.start),
            None if sinks is None else np.where(has_sinks, sinks[heads], -np.inf),
        )

    @staticmethod
    def _on_host(given: dict[str, Any]) -> dict[str, Any]:
        """The options, less the stage. Those that decide which blocks there are must be known now."""
        for name, advice in _CANNOT_SPLIT.items():
            if given.get(name) is not None:
                raise UnsupportedError(f"{name} cannot be split over chunks; {advice}")
        options = {name: value for name, value in given.items() if name not in ("stage", *_CANNOT_SPLIT)}
        for name in options.keys() & _SMALL_ARRAYS:
            value = options[name].compute() if isinstance(options[name], da.Array) else options[name]
            options[name] = arrays.to_numpy(arrays.as_array(name, value)) if arrays.is_array(value) else value
        return options

    def _per_pair(self, name: str, value: Any) -> da.Array | None:
        if value is None:
            return None
        if not isinstance(value, da.Array):
            value = np.asarray(value) if isinstance(value, (list, tuple, range)) else arrays.as_array(name, value)
            value = arrays.unbroadcast(value).astype(getattr(self.call.options, name).dtype, copy=False)
        if _gpu_of(lazy := _lazy(name, value)) is not None:
            self.check_device(name, lazy)
        return self.cut(lazy[(None,) * (4 - lazy.ndim)], PAIR_AXES)

    def _check_stage(self, given: Any, backward: bool) -> Any:
        if given is None:
            return None
        stage = registry.stage(given)
        if isinstance(stage, Function) and self.problem.variant:
            raise UnsupportedError(f"{stage} cannot run: a Python function cannot be told where a block lies")
        q_len, kv_len = map(max, self.cuts.chunks("query", "key"))
        batch, heads, kv_heads = map(max, self.cuts.chunks("batch", "head", "kv_head"))
        sizes = {"batch": batch, "heads": heads, "kv_heads": kv_heads, "q_len": q_len, "kv_len": kv_len}
        plans.find(stage, replace(self.problem, gpu_id=self._gpu_id, **sizes), "backward" if backward else "forward")
        return stage.pinned() if isinstance(stage, CustomStage) else stage  # workers may not have its file


def _lazy(name: str, value: Any) -> da.Array:
    if not isinstance(value, da.Array):
        array = arrays.as_array(name, value)
        return da.from_array(array, [(size,) for size in array.shape], name=False, asarray=False)
    _known_shape(name, value)
    arrays.as_array(f"each chunk of {name}", value._meta)
    return value


def _gpu_of(array: da.Array) -> int | None:
    return None if isinstance(array._meta, np.ndarray) else cuda_runtime.current_gpu_id()


def _stand_in(name: str, value: Any) -> Any:
    """A host array with the same shape and dtype and no memory, for the checks."""
    if isinstance(value, (list, tuple, range)):
        return value
    array = value if isinstance(value, da.Array) else arrays.as_array(name, value)
    return np.broadcast_to(np.zeros((), array.dtype), _known_shape(name, array))


def _known_shape(name: str, array: Any) -> tuple[int, ...]:
    if any(map(math.isnan, array.shape)):
        raise ValueError(f"{name} has chunks of unknown size; call {name}.compute_chunk_sizes() first")
    return array.shape
