"""The answers to lesson 10. In its notebook, `%run -i solutions/lesson_10.py` puts them in place of yours."""

import numpy as np
from course import answer

MY_CODE = answer("key_gradients.cu")


def score_gradients(weights: np.ndarray, d_weights: np.ndarray, d_out: np.ndarray, out: np.ndarray) -> np.ndarray:
    return weights * (d_weights - (d_out * out).sum(-1, keepdims=True))
