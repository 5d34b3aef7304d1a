"""The answers to lesson 9. In its notebook, `%run -i solutions/lesson_09.py` puts them in place of yours."""

from typing import Any

import numpy as np
from course import answer

MY_CODE = answer("sliding_window.cu")


def in_window(q_pos: Any, kv_pos: Any, left: int, right: int) -> Any:
    return (q_pos - left <= kv_pos) & (kv_pos <= q_pos + right)


def capped(score: Any, cap: float) -> Any:
    return cap * np.tanh(score / cap)
