"""What all layers share: their checks, and how they hold arrays."""

from typing import Any

import numpy as np

from attnkit.core.checks import check_flag, check_floating, check_like
from attnkit.core.layers import Activation
from attnkit.device import arrays, cuda_runtime
from attnkit.device.arrays import Array
from attnkit.device.formats import acc_dtype
from attnkit.gpu.abi import staging
from attnkit.nn.layers.linear import CpuLinear, GpuLinear, Linear


class Layer:
    """A layer has the dtype, device and width of its first weight. The CPU computes 16-bit inputs in float32."""

    def __init__(self, name: str, first: Array, axes: int, plain: bool) -> None:
        first = arrays.as_array(name, first)
        check_floating(name, first.dtype)
        if first.ndim != axes or not first.size:
            raise ValueError(f"{name} must be a {('vector', 'matrix')[axes - 1]} that is not empty, got {first.shape}")
        self._dtype, self._shape, self._plain = first.dtype, first.shape, check_flag("plain", plain)
        self._gpu_id = arrays.gpu_of(first)
        self._kind = self._dtype, self._gpu_id, self._shape[0]  # layers of one kind can take each other's results

    @property
    def _is_capturable(self) -> bool:
        return not self._plain

    def _checked(self, name: str, value: Array, *shape: int) -> Array:
        """An argument as an array of that shape. With no shape given, its last axis must be the layer's width."""
        array = arrays.as_array(name, value)
        check_like(name, array.dtype, arrays.gpu_of(array), "the layer", self._dtype, self._gpu_id)
        fits = array.shape == shape if shape else array.shape[-1:] == self._shape[:1]
        if not fits:
            raise ValueError(f"{name} must have shape {shape or f'(..., {self._shape[0]})'}, got {array.shape}")
        return array

    def _linear(
        self, which: str, weight: Array, bias: Array | None, shape: tuple[int, int], activation: Activation = None
    ) -> Linear:
        weight = self._checked(f"weight_{which}", weight, *shape)
        with cuda_runtime.using(self._gpu_id):
            bias = np.zeros_like(weight[0]) if bias is None else self._checked(f"bias_{which}", bias, shape[1])
            return (CpuLinear if self._gpu_id is None else GpuLinear)(weight, bias, activation)

    def _prepared(self, name: str, value: Array, *shape: int) -> Array:
        return self._laid_out(self._checked(name, value, *shape))

    def _laid_out(self, array: Array) -> Array:
        """As the kernels read it."""
        if self._gpu_id is None:
            return np.require(array, acc_dtype(self._dtype), ["C", "A"])
        array = staging.contiguous(array, self._dtype)
        return staging.plain_copy(array) if array.data.ptr % 16 else array

    def _rounded(self, array: Array) -> Array:
        return array.astype(self._dtype, copy=False)


class Projecting(Layer):
    """A layer that starts with a product. A block can fuse the norm before it into that."""

    _first: Linear

    def _finish(self, projected: Array, *arguments: Any) -> Array:
        """The rest of the layer, whose result is not rounded."""
        raise NotImplementedError
