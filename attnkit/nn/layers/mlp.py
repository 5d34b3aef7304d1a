"""The feed-forward layers."""

from typing import Any, cast

from attnkit.core.layers import Activation
from attnkit.device import cuda_runtime, streams
from attnkit.device.arrays import Array
from attnkit.nn.layers.base import Projecting
from attnkit.nn.layers.linear import Linear


def check_gelu(gelu: str) -> Activation:
    if gelu not in ("tanh", "exact"):
        raise ValueError(f"gelu must be 'tanh' or 'exact', got {gelu!r}")
    return cast(Activation, gelu)


class FeedForward(Projecting):
    _out: Linear

    @streams.borrows_arguments
    def __call__(self, x: Array) -> Array:
        """Runs the layer, and gives a result in the shape of `x`.

        Args:
            x: (..., width), with the layer's dtype and device.
        """
        with cuda_runtime.using(self._gpu_id):
            return self._rounded(self._finish(self._first(self._prepared("x", x), self._plain)))

    def _finish(self, projected: Array, *_: Any) -> Array:
        return self._out(projected, self._plain)


class MLP(FeedForward):
    """A feed-forward layer, `gelu(x @ weight_in + bias_in) @ weight_out + bias_out`. It copies its weights.

    Args:
        weight_in: (width, hidden). Its dtype and device are the layer's.
        bias_in: (hidden,).
        weight_out: (hidden, width).
        bias_out: (width,).
        gelu: "tanh" for GELU's tanh approximation, or "exact".
        plain: Run unfused NumPy or CuPy, as a baseline.

    Examples:
        With identity matrices it is GELU alone:

        >>> import numpy as np
        >>> from attnkit import nn
        >>> identity, zeros = np.eye(3, dtype=np.float32), np.zeros(3, np.float32)
        >>> mlp = nn.MLP(identity, zeros, identity, zeros)
        >>> print(mlp(np.float32([-1, 1, 2])).round(3))
        [-0.159  0.841  1.955]
    """

    @streams.borrows_arguments
    def __init__(
        self,
        weight_in: Array,
        bias_in: Array,
        weight_out: Array,
        bias_out: Array,
        *,
        gelu: str = "tanh",
        plain: bool = False,
    ) -> None:
        super().__init__("weight_in", weight_in, 2, plain)
        width, hidden = self._shape
        self._first = self._linear("in", weight_in, bias_in, (width, hidden), check_gelu(gelu))
        self._out = self._linear("out", weight_out, bias_out, (hidden, width))


class SwiGLU(FeedForward):
    """`(silu(gate) * up) @ weight_out + bias_out`, where `x @ weight_in + bias_in` is `gate` and then `up`."""

    def __init__(self, weight_in: Array, bias_in: Array | None, weight_out: Array, bias_out: Array | None) -> None:
        super().__init__("weight_in", weight_in, 2, False)
        width, hidden = self._shape[0], self._shape[1] // 2
        self._first = self._linear("in", weight_in, bias_in, (width, 2 * hidden), "swiglu")
        self._out = self._linear("out", weight_out, bias_out, (hidden, width))
