"""The answers to lesson 8. In its notebook, `%run -i solutions/lesson_08.py` puts them in place of yours."""

import ml_dtypes
import numpy as np
from course import answer

MY_CODE = answer("compensated_sum.cu")


def parts_of(x: np.ndarray) -> list[np.ndarray]:
    parts = []
    for _ in range(3):  # 8 bits each
        parts.append(x.astype(ml_dtypes.bfloat16))
        x = x - parts[-1].astype(np.float32)
    return parts
