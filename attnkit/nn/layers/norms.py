"""LayerNorm and RMSNorm, each with a residual add."""

import math
from typing import Any

from attnkit.core.checks import check_number
from attnkit.core.layers import NormWeights
from attnkit.cpu import kernel_module
from attnkit.device import cuda_runtime, streams
from attnkit.device.arrays import Array
from attnkit.device.formats import acc_dtype
from attnkit.gpu.layers import norm as on_gpu
from attnkit.nn.layers import plain as plainly
from attnkit.nn.layers.base import Layer


def check_eps(eps: float) -> float:
    if not 0 < (eps := check_number("eps", eps)) < math.inf:
        raise ValueError(f"eps must be above 0 and finite, got {eps}")
    return eps


class Norm(Layer):
    _weights: NormWeights

    @streams.borrows_arguments
    def __call__(self, x: Array, residual: Array | None = None) -> Any:
        """Normalises along the last axis.

        Args:
            x: (..., width), with the layer's dtype and device.
            residual: An array like `x`, to add to it first.

        Returns:
            The normalised `x`. With a residual, a pair of the normalised sum and the sum itself.
        """
        with cuda_runtime.using(self._gpu_id):
            x = self._prepared("x", x)
            added = None if residual is None else self._prepared("residual", residual, *x.shape)
            out, total = self._apply(x, added)
            return self._rounded(out) if added is None else (self._rounded(out), self._rounded(total))

    def _apply(self, x: Array, residual: Array | None) -> tuple[Array, Array]:
        if self._plain:
            out, total = map(self._laid_out, plainly.norm(x, residual, self._weights))
            return out, total
        return (kernel_module("norm") if self._gpu_id is None else on_gpu).apply(x, residual, self._weights)

    def _copied(self, name: str, vector: Array) -> Array:
        with cuda_runtime.using(self._gpu_id):
            return self._prepared(name, vector, *self._shape).astype(acc_dtype(self._dtype))


class LayerNorm(Norm):
    """Layer normalisation over the last axis, fused with an optional residual add. It copies its weights.

    Args:
        weight: The gain, (width,). Its dtype and device are the layer's.
        bias: What is added after the gain, (width,).
        eps: What is added to the variance.
        plain: Run unfused NumPy or CuPy, as a baseline.

    Examples:
        >>> import numpy as np
        >>> from attnkit import nn
        >>> norm = nn.LayerNorm(np.ones(2, np.float32), np.zeros(2, np.float32))
        >>> print(norm(np.float32([1, 5])).round(3))
        [-1.  1.]
        >>> out, total = norm(np.float32([1, 5]), np.float32([8, 0]))
        >>> print(out.round(3), total)
        [ 1. -1.] [9. 5.]
    """

    @streams.borrows_arguments
    def __init__(self, weight: Array, bias: Array, *, eps: float = 1e-5, plain: bool = False) -> None:
        super().__init__("weight", weight, 1, plain)
        self._weights = NormWeights(self._copied("weight", weight), self._copied("bias", bias), check_eps(eps))


class RMSNorm(Norm):
    def __init__(self, weight: Array, eps: float) -> None:
        super().__init__("weight", weight, 1, False)
        self._weights = NormWeights(self._copied("weight", weight), None, check_eps(eps))
