"""`attention` for tensors."""

import ctypes
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnkit.core.checks import check_flag
from attnkit.core.stage import Stage
from attnkit.device import cuda_runtime
from attnkit.device.formats import BFLOAT16
from attnkit.interop import recipe
from attnkit.interop.torch import operators, recording, tensors
from attnkit.variants.table import Table

_SIMPLE_TYPES = {type(None), bool, int, float, str}


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool = False, out: Tensor | None = None, **options: Any
) -> Any:
    """`attnkit.attention` on PyTorch tensors, with autograd, autocast and `torch.compile`.

    Gradients flow from the result and from `lse` to `q`, `k`, `v`, `bias`, `sinks`, `alibi_slopes` and the tensors that
    a `score_mod` captures. A second derivative raises.

    Args:
        q, k, v: Dense tensors on the CPU or a GPU, shaped as for `attnkit.attention`.
        return_lse: Also return each query's log-sum-exp.
        out: A tensor to copy the result into.
        **options: Every other option of `attnkit.attention`, with tensors for arrays. A `score_mod` or `mask_mod` may
            be written with PyTorch, as for FlexAttention. With `dropout` and no `seed`, one is drawn from PyTorch's
            generator.

    Returns:
        The result, or `(result, lse)`, as tensors.

    Examples:
        >>> import torch
        >>> from attnkit.interop.torch import attention
        >>> q, k, v = torch.randn(3, 1, 2, 32, 16)
        >>> gains = torch.ones(2, requires_grad=True)
        >>> out = attention(q, k, v, causal=True, score_mod=lambda score, b, h, q_idx, kv_idx: gains[h] * score)
        >>> out.sum().backward()
        >>> out.shape, gains.grad.shape
        (torch.Size([1, 2, 32, 16]), torch.Size([2]))
    """
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor) or x.is_nested:
            raise TypeError(f"{name} must be a dense torch.Tensor, got {type(x).__name__}")
    if torch.is_autocast_enabled(device := "cuda" if q.is_cuda else "cpu"):
        q, k, v = [x if x.dtype == torch.float64 else x.to(torch.get_autocast_dtype(device)) for x in (q, k, v)]
    if options.get("dropout") and options.get("seed") is None:
        options["seed"] = torch.randint(2**63 - 1, (), device=q.device)
    if torch.are_deterministic_algorithms_enabled():
        options.setdefault("deterministic", True)
    if operators.is_inference(q, k, v) and return_lse is False and out is None and _are_simple(options):
        return operators.infer(q, k, v, options)
    parts = _Recipe(q)
    text, inputs = parts.text(options), [q, k, v, *parts.arrays]
    wants_lse = return_lse if type(return_lse) is bool else check_flag("return_lse", return_lse)
    constants = text, parts.integers, parts.floats, "blhd" if options.get("layout") == "blhd" else "bhld"
    result, rows = operators.attend(inputs, constants, wants_lse)
    if out is not None:
        if (out.shape, out.dtype, out.device) != (result.shape, result.dtype, result.device):
            raise ValueError(f"out must be a {result.dtype} tensor of shape {tuple(result.shape)} on {result.device}")
        result = out.copy_(result)
    return (result, rows[0]) if wants_lse and rows is not None else result


def _are_simple(options: dict[str, Any]) -> bool:
    return "stage" not in options and _SIMPLE_TYPES.issuperset(map(type, options.values()))


@torch.compiler.assume_constant_result
def _stage_number(identity: int) -> int:
    """It takes the stage's `id`, which compiled code checks at each call. Dynamo cannot always pass the stage."""
    return recipe.stage_number(ctypes.cast(identity, ctypes.py_object).value)


class _Recipe(recipe.Recipe):
    def __init__(self, q: Tensor) -> None:
        super().__init__()
        self._q = q

    def is_array(self, value: Any) -> bool:
        return isinstance(value, Tensor)

    def is_integer(self, value: Any) -> bool:
        return isinstance(value, (int, torch.SymInt))

    def from_host(self, values: Any, holds_floats: bool) -> Tensor:
        if not isinstance(values, np.ndarray):
            return torch.tensor(values, dtype=torch.float64 if holds_floats else None, device="cpu")
        if not torch.compiler.is_compiling() and values.dtype == BFLOAT16:
            return torch.from_numpy(values.view(np.int16).copy()).view(torch.bfloat16)
        return torch.from_numpy(values.copy())

    def from_table(self, table: Table) -> Tensor:
        if not self._q.is_cuda:
            return torch.from_numpy(table.copies.on(None)).view(table.shape)  # `update` leaves this array alone
        with cuda_runtime.using(self._q.device.index):
            values = table.copies.on(self._q.device.index)
        copy = torch.empty(values.shape, dtype=getattr(torch, values.dtype.name), device=self._q.device)
        with tensors.running_beside(copy):
            tensors.as_array(copy)[...] = values
        return copy.view(table.shape)

    def record(self, name: str, function: Any) -> str:
        score_dtype = "float64" if self._q.dtype == torch.float64 else "float32"
        return recording.Recording(self, name, score_dtype, self._q.device).run(function)

    def stage_number(self, stage: Stage) -> int:
        return _stage_number(id(stage))
