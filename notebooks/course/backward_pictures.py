"""Drawings for the lesson on the backward pass."""

import matplotlib.pyplot as plt
import numpy as np

from course.boxes import COLOURS, EMPTY, arrow, box, canvas, label


def draw_two_walks() -> None:
    """The tiles of scores that one thread block visits in each pass, and the gradients that it holds."""
    axes, side, top, mine = canvas(20, 9.4), 1.3, 2, 1
    label(axes, 4.6, 0.4, "first pass: keep a tile of queries", bold=True)
    label(axes, 14.6, 0.4, "second pass: keep a tile of keys", bold=True)
    for left, walks_keys in ((2, True), (12, False)):
        label(axes, left + 2 * side, top - 0.5, "keys")
        label(axes, left - 0.3, top + 2 * side, "queries", "right")
        for row, column in np.ndindex(4, 4):
            is_visited = (row if walks_keys else column) == mine
            box(axes, left + side * column, top + side * row, side, side, colour=COLOURS[0] if is_visited else EMPTY)
    y, x = top + side * mine, 12 + side * mine
    arrow(axes, (2.4, y + side / 2), (7.7, y + side / 2), "black")
    box(axes, 7.7, y, 1.6, side, "d_q", COLOURS[1])
    arrow(axes, (x + side / 2, top + 0.4), (x + side / 2, 7.7), "black")
    box(axes, x - 0.5, 7.7, side + 1, side, "d_k, d_v", COLOURS[1])
    plt.show()
