"""Drawings of tiles: the walk over the scores, and the tiles that a CPU's core and a GPU's thread keep in registers."""

import matplotlib.pyplot as plt
import numpy as np

from course.boxes import COLOURS, EMPTY, arrow, box, canvas, label

_BLUE, _ORANGE, _GREEN, _PURPLE = COLOURS


def draw_tile_walk(owner: str = "", causal: bool = False) -> None:
    """One tile of queries, part of the way along the keys. `owner` is what works on each row of tiles."""
    tiles, mine, now, side = 5, 3, 2, 2
    left, top = 7, 4.6
    axes = canvas(29, top + tiles * side + 0.3)
    for column in range(tiles):
        for y, name in ((1.2, "k"), (2.6, "v")):
            box(axes, left + side * column, y, side, 1.2, name, _ORANGE if column == now else "white")
    label(axes, left + tiles * side / 2, 0.5, "tiles of keys and of values", bold=True)
    label(axes, left - 1.4, top - 0.6, "queries", bold=True)
    label(axes, left + tiles * side + 1.4, top - 0.6, "result", bold=True)
    for row in range(tiles):
        y = top + side * row
        label(axes, left - 2.3, y + side / 2, owner and f"{owner} {row}", "right")
        box(axes, left - 2, y, 1.2, side, "q", _BLUE if row == mine else "white")
        box(axes, left + tiles * side + 0.6, y, 1.6, side, "out", _GREEN if row == mine else "white")
        for column in range(tiles):
            text, colour = "", "white"
            if causal and column >= row:
                text, colour = ("skip", "darkgray") if column > row else ("mask", EMPTY)
            elif row == mine:
                text, colour = (
                    ("done", _PURPLE) if column < now else ("now", _ORANGE) if column == now else ("", colour)
                )
            box(axes, left + side * column, y, side, side, text, colour)
    y = top + side * mine + 1.65
    arrow(axes, (left + 0.3, y), (left + side * (now + 1) + 1, y), "black")
    notes = "Each square is a tile of scores.\nIt is computed, used and forgotten."
    label(axes, left + tiles * side + 2.8, top + side, notes, "left")
    kept = "Each query keeps only its running\nmaximum, sum and output."
    label(axes, left + tiles * side + 2.8, top + side * (mine + 0.5), kept, "left")
    plt.show()


def draw_panel(lanes: int = 8, keys: int = 6) -> None:
    """One step of cpu.simd's product: a vector of the panel, times a number of each key."""
    axes = canvas(lanes + 19, keys + 5)
    label(axes, 7 + lanes / 2, 0.5, "a lane for each query", bold=True)
    label(axes, 7.6 + lanes, 1.7, "one vector of the panel: column d of each query", "left")
    label(axes, 4.2, 3.5 + keys / 2, "column d\nof six keys", "right")
    label(
        axes,
        7.6 + lanes,
        3.5 + keys / 2,
        "six accumulators, in registers.\nEach gains its key's number\ntimes the vector.",
        "left",
    )
    for lane in range(lanes):
        box(axes, 7 + lane, 1.2, 1, 1, f"q{lane}", _BLUE)
        arrow(axes, (7.5 + lane, 2.3), (7.5 + lane, 3.4))
    for key in range(keys):
        box(axes, 4.6, 3.6 + key, 1.1, 0.8, f"k{key}", _ORANGE)
        arrow(axes, (5.8, 4 + key), (6.9, 4 + key))
        for lane in range(lanes):
            box(axes, 7 + lane, 3.6 + key, 1, 0.8, colour=_GREEN)
    plt.show()


def draw_thread_tiles(*sides: int) -> None:
    """For each side, what a thread loads for one column `d`, and the scores to which it adds."""
    axes, left = canvas(sum(side + 6 for side in sides), max(sides) + 4.2, inches=7.5), 1.0
    for side in sides:
        label(axes, left + 1 + side / 2, 0.5, f"{side} x {side}", bold=True)
        for i in range(side):
            box(axes, left, 2.6 + i, 1, 1, "q", _BLUE)
            box(axes, left + 1.4 + i, 1.2, 1, 1, "k", _ORANGE)
        for row, column in np.ndindex(side, side):
            box(axes, left + 1.4 + column, 2.6 + row, 1, 1, "+", _GREEN)
        label(axes, left, side + 3.4, f"{2 * side} loads feed\n{side**2} multiply-add{'s' * (side > 1)}", "left")
        left += side + 6
    plt.show()
