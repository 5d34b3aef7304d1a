"""Statistics of the attention weights, without the matrix."""

from dataclasses import dataclass
from typing import Any, Unpack

from msgspec.structs import replace

from attnkit import api
from attnkit.arguments import emulated
from attnkit.arguments.call import Call, Keywords, check_call
from attnkit.arguments.tracing import traced
from attnkit.core.options import PLAIN
from attnkit.core.problem import StatsOperands
from attnkit.core.stage import Stage
from attnkit.device import arrays, cuda_runtime, streams
from attnkit.device.arrays import Array
from attnkit.dispatch import plans


@dataclass(frozen=True, eq=False)
class Stats:
    """What `attention_stats` found. The arrays lie with `q`, and are float32, or float64 for float64 inputs.

    Attributes:
        row_max: (batch, heads, q_len). Each query's largest score over its visible keys, or -inf if it has none.
        lse: the same shape, as `attention` gives it.
        entropy: the same shape. That of each query's weights, in nats. A sink counts as one of them.
        key_mass: (batch, heads, kv_len). The sum of the weights that each key received.
    """

    row_max: Array
    lse: Array
    entropy: Array
    key_mass: Array


@streams.borrows_arguments
def attention_stats(q: Array, k: Array, *, stage: str | Stage | None = None, **options: Unpack[Keywords]) -> Stats:
    """Summaries of the weights that `attention(q, k, v, **options)` would use, in linear memory.

    They are those before dropout. `KVCache.stats` is the same for a cache.
    """
    if api.needs_copies(stage, q):
        return emulated.with_copies(attention_stats, q, k, stage=stage, **options)
    k = arrays.as_array("k", k)
    return run(check_call(q, k, k[..., :1] if k.ndim else k, **options), stage)


def run(call: Call, stage: Any) -> Stats:
    """The statistics of a checked call, whose `v` is not looked at."""
    options = call.options if call.options is PLAIN else replace(call.options, dropout=0.0)
    operands = replace(call.operands, v=call.operands.k[..., :1], v_scales=call.operands.k_scales)
    call = traced(replace(call, problem=replace(call.problem, v_dim=1), operands=operands, options=options))
    problem = call.problem
    with cuda_runtime.using(problem.gpu_id):
        plan, (row_max, lse, entropy) = plans.find(stage, problem, "stats"), (call.new_rows() for _ in range(3))
        key_mass = arrays.empty(problem.gpu_id, (problem.kv_batch, problem.heads, problem.kv_len), problem.acc_dtype)
        plan.stats(problem, replace(call.operands, lse=lse), StatsOperands(row_max, entropy, key_mass))
    if not (problem.packed and problem.page_size):
        key_mass = key_mass.reshape(*call.lse_shape[:-1], problem.kv_len)
    return Stats(call.as_lse(row_max), call.as_lse(lse), call.as_lse(entropy), key_mass)
