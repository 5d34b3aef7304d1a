"""A weight matrix with its bias and activation, copied and held as each device's fused product wants them."""

import functools

import numpy as np

from attnkit.core.layers import Activation, NormWeights
from attnkit.cpu import kernel_module
from attnkit.device import cuda_runtime, launch
from attnkit.device.arrays import Array
from attnkit.device.formats import acc_dtype
from attnkit.gpu.layers import linear as on_gpu
from attnkit.gpu.layers import norm as gpu_norm
from attnkit.nn.layers import plain
from attnkit.utils.sizes import ceil_div, round_up


class CpuLinear:
    """The weight packed into strips. Its inputs and results have the accumulator's dtype."""

    def __init__(self, weight: np.ndarray, bias: np.ndarray, activation: Activation) -> None:
        self._strips, self._activation = kernel_module("linear").pack(weight, bias, activation), activation
        self._outputs = len(bias) // self._strips.shape[1]

    def __call__(self, x: np.ndarray, is_plain: bool) -> np.ndarray:
        if not is_plain:
            return kernel_module("linear").apply(x, self._strips, self._outputs, self._activation)
        bias, weight = self._widened[0], self._widened[1:]
        out = plain.bias_and_activation(x.reshape(-1, len(weight)) @ weight, bias, self._activation, self._outputs)
        return out.reshape(*x.shape[:-1], self._outputs)

    def after_norm(self, x: np.ndarray, residual: np.ndarray | None, norm: NormWeights) -> tuple[Array, Array]:
        """The result for the normalised `x + residual`, and that sum."""
        normalised, total = kernel_module("norm").apply(x, residual, norm)
        return self(normalised, False), total

    def __reduce__(self) -> tuple[type, tuple[np.ndarray, np.ndarray, Activation]]:
        matrix = self._unpacked()
        return CpuLinear, (matrix[1:], matrix[0], self._activation)  # a copy of the strips would not be aligned

    def columns(self, indices: np.ndarray) -> np.ndarray:
        strip, lane = np.divmod(indices, self._strips.shape[3])
        return self._strips[strip, 0, 1:, lane]

    def _unpacked(self) -> np.ndarray:
        """One matrix, with the bias as its first row and then the weight."""
        return np.hstack([np.hstack(list(part))[:, : self._outputs] for part in self._strips.swapaxes(0, 1)])

    @functools.cached_property
    def _widened(self) -> np.ndarray:
        return self._unpacked().astype(acc_dtype(self._strips.dtype), copy=False)


class GpuLinear:
    """The weight's transpose, padded with zeros. A result is a view that leaves the padding out."""

    def __init__(self, weight: Array, bias: Array, activation: Activation) -> None:
        cupy, parts, group = cuda_runtime.cupy(), 2 if activation == "swiglu" else 1, on_gpu.GROUP
        self._inputs, self._outputs = len(weight), len(bias) // parts
        rows, columns = parts * round_up(self._outputs, group), round_up(self._inputs, group)
        matrix = cupy.zeros((rows, columns), weight.dtype)
        padded_bias = cupy.zeros(round_up(rows, on_gpu.WIDEST_TILE), acc_dtype(weight.dtype))
        # The parts take turns, a group of rows at a time.
        places = np.arange(rows).reshape(ceil_div(self._outputs, group), parts, group).swapaxes(0, 1).reshape(parts, -1)
        places = cupy.asarray(places[:, : self._outputs].ravel())
        bits = f"u{weight.itemsize}"  # CuPy cannot scatter every dtype
        matrix.view(bits)[places, : self._inputs] = weight.T.view(bits)
        padded_bias[places] = bias.astype(padded_bias.dtype)
        has_bias = bool(padded_bias.any())  # this also waits for the copies, which any stream may then read
        self._weights = on_gpu.Weights(matrix, padded_bias, has_bias, activation)

    def __call__(self, x: Array, is_plain: bool) -> Array:
        rows, (matrix, bias, _, activation) = x.reshape(-1, self._inputs), self._weights
        if matrix.shape[1] > self._inputs:
            rows, unpadded = launch.scratch((len(rows), matrix.shape[1]), x.dtype), rows
            rows[:, : self._inputs], rows[:, self._inputs :] = unpadded, 0
        if is_plain:
            out = plain.bias_and_activation(rows.dot(matrix.T), bias[: len(matrix)], activation, on_gpu.GROUP)
        else:
            out = on_gpu.apply(rows, self._weights, _is_step(x))
        return self._shaped(out, x)

    def after_norm(self, x: Array, residual: Array | None, norm: NormWeights) -> tuple[Array, Array]:
        if _is_step(x) and on_gpu.fuses_norm(x, norm, self._weights):
            out, total = on_gpu.apply_after_norm(x, residual, norm, self._weights)
            return self._shaped(out, x), total
        normalised, total = gpu_norm.apply(x, residual, norm)
        return self(normalised, False), total

    @property
    def transposed_weight(self) -> Array:
        return self._weights.matrix[:, : self._inputs]

    def _shaped(self, out: Array, x: Array) -> Array:
        out = out.reshape(*x.shape[:-1], self._weights.outputs)
        return out if out.shape[-1] == self._outputs else out[..., : self._outputs]


def _is_step(x: Array) -> bool:
    """Whether it has one token of each sequence. A matrix counts as that."""
    return x.ndim < 3 or x.shape[-2] == 1


Linear = CpuLinear | GpuLinear
