"""The answers to lesson 11. In its notebook, `%run -i solutions/lesson_11.py` puts them in place of yours."""

import numpy as np
from course import answer

MY_CODE = answer("merge_splits.cu")


def join(outs: np.ndarray, lses: np.ndarray) -> np.ndarray:
    shares = np.exp(lses - lses.max(0))
    return (shares * outs).sum(0) / shares.sum(0)
