"""Statistics of the attention weights, without the matrix."""

from dataclasses import dataclass
from typing import Any, Unpack

from msgspec.structs import replace

from attnkit import api
from attnkit.arguments import emulated
from attnkit.arguments.call import Call, Keywords, check_without_values
from attnkit.arguments.tracing import traced
from attnkit.core.options import PLAIN
from attnkit.core.problem import StatsOperands
from attnkit.core.stage import Stage
from attnkit.device import arrays, cuda_runtime, streams
from attnkit.device.arrays import Array
from attnkit.dispatch import plans


@dataclass(frozen=True, eq=False)
class Stats:
    """Statistics of the attention weights, as `attention_stats` and `KVCache.stats` return them.

    The arrays lie on the device of `q`, and are float32, or float64 for float64 inputs.

    Attributes:
        row_max: Each query's largest score over its visible keys, or -inf if it has none; (batch, heads, q_len).
        lse: Each query's log-sum-exp, as `attention` gives it, in the same shape.
        entropy: The entropy of each query's weights, in nats, in the same shape. A sink counts as one weight.
        key_mass: The sum of the weights that each key received; (batch, heads, kv_len).

    Examples:
        >>> import numpy as np, attnkit
        >>> q = k = np.zeros((2, 16), np.float32)
        >>> stats = attnkit.attention_stats(q, k, causal=True)  # the weights are [1, 0] and [0.5, 0.5]
        >>> print(stats.key_mass.round(3), stats.entropy[1].round(3))
        [1.5 0.5] 0.693
    """

    row_max: Array
    lse: Array
    entropy: Array
    key_mass: Array


@streams.borrows_arguments
def attention_stats(q: Array, k: Array, *, stage: str | Stage | None = None, **options: Unpack[Keywords]) -> Stats:
    """Statistics of the weights that `attention(q, k, v, **options)` would use, in linear memory.

    The weights are those before dropout. `KVCache.stats` is the same for a cache.

    Args:
        q, k: The queries and keys, as for `attention`.
        stage: As for `attention`.
        **options: Every other option of `attention`, except `return_lse` and `out`.

    Returns:
        `Stats`, with each query's largest score, log-sum-exp and entropy, and each key's total weight.

    Examples:
        Find the key that receives most attention:

        >>> import numpy as np, attnkit
        >>> q, k = np.random.default_rng(0).random((2, 32, 16), np.float32)
        >>> k[7] += 1
        >>> print(attnkit.attention_stats(q, k).key_mass.argmax())
        7
    """
    if api.needs_copies(stage, q):
        return emulated.with_copies(attention_stats, q, k, stage=stage, **options)
    return run(check_without_values(q, k, **options), stage)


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
