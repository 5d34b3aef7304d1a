"""One answer to each of the course's exercises. In a notebook, `%run -i solutions.py` puts them in place of yours."""

from typing import Any

import ml_dtypes
import numpy as np


# 1. First principles
def softmax(scores: np.ndarray) -> np.ndarray:
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


# 2. Blocks and online softmax
def correction_for(old_max: np.ndarray, new_max: np.ndarray) -> np.ndarray:
    return np.exp(old_max - new_max)


# 3. Vectors and threads
def tasks_for(heads: int, q_len: int, lanes: int) -> list[tuple[int, int]]:
    return [(head, first) for head in range(heads) for first in reversed(range(0, q_len, lanes))]


# 4. Naive and tiled CUDA
DOT_PRODUCT = "for (int d = 0; d < DIM; ++d) dot += q(query, d) * k(key, d);"


def load_tile(shared: np.ndarray, part: np.ndarray) -> None:
    shared[..., : part.shape[-1]] = part
    shared[..., part.shape[-1] :] = 0


# 5. Flash
def keys_needed(q_begin: int, q_end: int, diagonal: int) -> int:
    return q_end + diagonal


# 6. Tensor cores and Hopper
def swizzled(row: np.ndarray, column: np.ndarray) -> np.ndarray:
    return (column + 8 * row) % 64


# 7. Precision and stability
def parts_of(x: np.ndarray) -> list[np.ndarray]:
    parts = []
    for _ in range(3):  # 8 bits each
        parts.append(x.astype(ml_dtypes.bfloat16))
        x = x - parts[-1].astype(np.float32)
    return parts


# 8. Variants
def in_window(q_pos: Any, kv_pos: Any, left: int, right: int) -> Any:
    return (q_pos - left <= kv_pos) & (kv_pos <= q_pos + right)


def capped(score: Any, cap: float) -> Any:
    return cap * np.tanh(score / cap)


# 9. Backward
def score_gradients(weights: np.ndarray, d_weights: np.ndarray, d_out: np.ndarray, out: np.ndarray) -> np.ndarray:
    return weights * (d_weights - (d_out * out).sum(-1, keepdims=True))


# 10. Decoding
def join(outs: np.ndarray, lses: np.ndarray) -> np.ndarray:
    shares = np.exp(lses - lses.max(0))
    return (shares * outs).sum(0) / shares.sum(0)


# 11. Your own kernel
def kv_head_of(head: int, heads: int, kv_heads: int) -> int:
    return head // (heads // kv_heads)
