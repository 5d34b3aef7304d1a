"""Answers for lesson 1. In its notebook, `%run -i solutions/lesson_01.py` puts them in place of yours."""

import numpy as np


def softmax(scores: np.ndarray) -> np.ndarray:
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)
