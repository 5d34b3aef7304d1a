"""How the tensor cores' operands lie in a warp's registers, and in the banks of shared memory."""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

_MARKED = "gold"


def draw_fragments(marked_lane: int = 5) -> None:
    """The lane that holds each element of one mma.sync's three matrices. One lane's elements are marked."""
    _, (a, b, d) = plt.subplots(1, 3, figsize=(11, 5.2), width_ratios=(2, 1, 1), layout="constrained")
    rows, columns = np.indices((16, 16))
    lanes = rows % 8 * 4 + columns % 8 // 2
    _lanes(a, lanes, marked_lane, "A: 16 queries", "query", "column (d)")
    _lanes(b, lanes[:8].T, marked_lane, "B: 8 keys, transposed", "column (d)", "key")
    _lanes(d, lanes[:, :8], marked_lane, "accumulators: the scores", "query", "key")
    plt.show()


def _lanes(axes: Axes, lanes: np.ndarray, marked: int, title: str, down: str, across: str) -> None:
    for (row, column), lane in np.ndenumerate(lanes):
        colour = _MARKED if lane == marked else "#dce8f5" if lane // 4 % 2 else "white"
        _cell(axes, row, column, str(lane), colour)
    for top, left in np.ndindex(2, lanes.shape[1] // 8):
        axes.add_patch(Rectangle((8 * left - 0.5, 8 * top - 0.5), 8, 8, fill=False, linewidth=1.8, clip_on=False))
    _frame(axes, len(lanes), lanes.shape[1], title, down, across)


def draw_ldmatrix() -> None:
    """Which lane points at each row of the four squares, for the keys."""
    _, axes = plt.subplots(figsize=(6.5, 4.6), layout="constrained")
    for lane in range(32):
        square = lane // 8
        row, left = square // 2 * 8 + lane % 8, square % 2 * 8
        colour = plt.get_cmap("Pastel1")(square)
        axes.add_patch(Rectangle((left - 0.5, row - 0.5), 8, 1, facecolor=colour, edgecolor="0.5"))
        axes.text(left - 0.3, row, f"lane {lane} points here", va="center", fontsize=8)
        if lane % 8 == 3:
            axes.text(left + 7.3, row, f"b.at[{square}]", ha="right", va="center", weight="bold")
    _frame(axes, 16, 16, "One ldmatrix: 32 rows of 16 bytes, in four squares", "key", "column (d)")
    axes.set_aspect("auto")
    plt.show()


def draw_swizzle() -> None:
    """Eight rows of a tile, plain and swizzled. One square of ldmatrix is marked."""
    _, panes = plt.subplots(1, 2, figsize=(10, 4.4), layout="constrained")
    titles = "Plain: group 2 of every row is in banks 8 to 11", "Swizzled: group 2 is spread over all 32 banks"
    for axes, title, is_swizzled in zip(panes, titles, (False, True), strict=True):
        for row, group in np.ndindex(8, 8):
            _cell(axes, row, group ^ row if is_swizzled else group, str(group), _MARKED if group == 2 else "white", 10)
        _frame(axes, 8, 8, title, "row", "banks")
        axes.set_xticks(range(8), [f"{4 * place}-{4 * place + 3}" for place in range(8)], fontsize=8)
        axes.set_yticks(range(8))
    plt.show()


def _cell(axes: Axes, row: int, column: int, text: str, colour: str, size: int = 7) -> None:
    axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, facecolor=colour, edgecolor="0.75", linewidth=0.5))
    axes.text(column, row, text, ha="center", va="center", fontsize=size)


def _frame(axes: Axes, rows: int, columns: int, title: str, down: str, across: str) -> None:
    axes.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5), xlabel=across, ylabel=down, aspect="equal")
    axes.set(xticks=range(0, columns, 2), yticks=range(0, rows, 2))
    axes.set_title(title, fontsize=10)
