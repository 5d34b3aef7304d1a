"""Scores from 8-bit integers, in NumPy."""

import numpy as np


def to_int8(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row as whole numbers from -127 to 127, and the step that one of them stands for."""
    step = np.maximum(abs(x).max(-1, keepdims=True), 1e-30) / 127
    return np.rint(x / step).astype(np.int8), step


def int8_attention(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    (q_codes, q_step), (k_codes, k_step) = to_int8(q), to_int8(k)
    dots = q_codes.astype(np.int32) @ k_codes.astype(np.int32).mT
    scores = dots * q_step * k_step.mT / np.sqrt(q.shape[-1])
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights @ v / weights.sum(-1, keepdims=True)


def relative_error(found: np.ndarray, truth: np.ndarray) -> float:
    """The root mean square of the errors, over that of the true numbers."""
    return float(np.linalg.norm(found - truth) / np.linalg.norm(truth))
