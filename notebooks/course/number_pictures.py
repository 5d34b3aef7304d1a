"""Drawings of number formats, for the lessons on precision and on 8 bits."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import ml_dtypes
import numpy as np

from course.boxes import COLOURS, box, canvas, label


def draw_bits(dtypes: Sequence[Any]) -> None:
    """How each floating-point type shares out its bits."""
    axes = canvas(37.5, 2 * len(dtypes) + 0.4)
    for row, info in enumerate(map(ml_dtypes.finfo, dtypes)):
        y = 0.5 + 2 * row
        label(axes, 4.5, y + 0.7, info.dtype.name, "right", bold=True)
        box(axes, 5, y, 1, 1.4, "±")
        box(axes, 6, y, info.nexp, 1.4, f"exponent: {info.nexp}", COLOURS[1])
        box(axes, 6 + info.nexp, y, info.nmant, 1.4, f"mantissa: {info.nmant}", COLOURS[0])
    plt.show()


def draw_8_bit_numbers() -> None:
    """Every number of int8 and of e4m3 from 0 up, as a fraction of the type's largest."""
    e4m3 = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(float)
    _, axes = plt.subplots(figsize=(9, 2), layout="constrained")
    axes.eventplot([e4m3 / e4m3.max(), np.arange(128) / 127], colors=["C1", "C0"], linelengths=0.7, linewidths=1)
    axes.set(yticks=[0, 1], yticklabels=["e4m3", "int8"], xlabel="fraction of the largest number")
    plt.show()


def draw_keys(keys: Mapping[str, np.ndarray]) -> None:
    """A few rows of each array, column by column, on one scale."""
    _, panes = plt.subplots(1, len(keys), figsize=(9, 2.8), layout="constrained", sharey=True)
    for axes, (name, k) in zip(panes, keys.items(), strict=True):
        axes.plot(k[:8].T, linewidth=0.8)
        axes.set(title=name, xlabel="column")
    panes[0].set_ylabel("eight keys")
    plt.show()
