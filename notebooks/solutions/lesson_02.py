"""Answers for lesson 2. In its notebook, `%run -i solutions/lesson_02.py` puts them in place of yours."""

import numpy as np


def add_tile(
    row_max: np.ndarray, row_sum: np.ndarray, out: np.ndarray, scores: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    new_max = np.maximum(row_max, scores.max(-1, keepdims=True))
    correction, weights = np.exp(row_max - new_max), np.exp(scores - new_max)
    return new_max, row_sum * correction + weights.sum(-1, keepdims=True), out * correction + weights @ values
