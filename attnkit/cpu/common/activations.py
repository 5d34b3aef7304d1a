"""GELU and SiLU on vectors, as max(x, 0) - |x| * tail(|x|): exp then never sees a positive number."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy
from numpy.polynomial import Chebyshev, Polynomial

from attnkit.cpu.intrinsics import jit
from attnkit.cpu.intrinsics.vector import exp, filled, maximum, multiply_add

NONE, TANH, EXACT, SWIGLU = range(4)
_FAR = 800.0  # beyond this, the tail is 0 even in float64


@jit.inline
def _logistic(like: Any, x: Any) -> Any:
    small = exp(x)
    return small / (filled(like, 1) + small)


@jit.inline
def _tanh_tail(like: Any, a: Any) -> Any:
    """(1 - tanh(u)) / 2, for u = sqrt(2 / pi) * (a + 0.044715 a^3)."""
    factor = -2 * np.sqrt(2 / np.pi)
    return _logistic(like, a * multiply_add(a * a, filled(like, 0.044715 * factor), filled(like, factor)))


def _exact_tail(degree: int) -> Callable[..., Any]:
    """Fits the normal distribution's tail, which is exp(-a^2 / 2) times a smooth function of t = 8 / (4 + a) - 1."""

    nodes = np.polynomial.chebyshev.chebpts1(400)  # many more than the degree, so that their rounding averages out
    series = Chebyshev.fit(nodes, scipy.special.erfcx((8 / (nodes + 1) - 4) / np.sqrt(2)) / 2, degree, domain=[-1, 1])
    coefficients = tuple(series.convert(kind=Polynomial).coef[::-1].tolist())

    def tail(like: Any, a: Any) -> Any:
        t, value = filled(like, 8) / (filled(like, 4) + a) - filled(like, 1), filled(like, 0)
        for coefficient in coefficients:
            value = multiply_add(value, t, filled(like, coefficient))
        return value * exp(a * a * filled(like, -0.5))

    return jit.inline(tail)


_EXACT_TAIL_32, _EXACT_TAIL_64 = _exact_tail(9), _exact_tail(22)


@jit.inline
def activate(like: Any, x: Any, form: int, is_float64: bool) -> Any:
    """GELU of the vector `x` in the TANH or EXACT form, or SiLU for SWIGLU. `like` points to vectors of its type."""
    zero = filled(like, 0)
    a = zero - maximum(zero - maximum(x, zero - x), filled(like, -_FAR))  # min(|x|, _FAR)
    if form == SWIGLU:
        tail = _logistic(like, zero - a)
    elif form == TANH:
        tail = _tanh_tail(like, a)
    elif is_float64:
        tail = _EXACT_TAIL_64(like, a)
    else:
        tail = _EXACT_TAIL_32(like, a)
    return maximum(zero, x) - a * tail
