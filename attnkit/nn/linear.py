"""A weight matrix and its bias, held as the fused product wants them."""

import functools

import numpy as np

from attnkit.nn import plain
from attnkit.problem import sum_dtype


class Linear:
    """It keeps a copy, in float32 if it is given 16 bits."""

    def __init__(self, weight: np.ndarray, bias: np.ndarray) -> None:
        from attnkit.cpu import linear  # it imports Numba

        self._strips, self._outputs = linear.pack(weight, bias, sum_dtype(weight.dtype)), len(bias)

    def __call__(self, x: np.ndarray, is_plain: bool, gelu: str | None = None) -> np.ndarray:
        from attnkit.cpu import gelu as forms
        from attnkit.cpu import linear

        rows = x.reshape(-1, x.shape[-1])
        if is_plain:
            out = rows @ self._unpacked[1:]
            out += self._unpacked[0]
            out = plain.gelu(out, gelu == "exact") if gelu else out
        else:
            form = {None: forms.NONE, "tanh": forms.TANH, "exact": forms.EXACT}[gelu]
            out = linear.apply(rows, self._strips, self._outputs, form)
        return out.reshape(*x.shape[:-1], self._outputs)

    def __reduce__(self) -> tuple[type, tuple[np.ndarray, np.ndarray]]:
        return Linear, (self._unpacked[1:], self._unpacked[0])  # a copy of the strips would not be aligned

    def columns(self, indices: np.ndarray) -> np.ndarray:
        strip, lane = np.divmod(indices, self._strips.shape[2])
        return self._strips[strip, 1:, lane]

    @functools.cached_property
    def _unpacked(self) -> np.ndarray:
        """The bias, above the weight."""
        return np.ascontiguousarray(np.hstack(list(self._strips))[:, : self._outputs])
