"""Drawings of threads: tasks on a CPU's cores, and a GPU's grid, shuffles and barriers."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
import numpy as np

from course.boxes import COLOURS, arrow, box, canvas, label

_BLUE, _ORANGE, _GREEN, _PURPLE = COLOURS


def draw_schedules(schedules: Mapping[str, Sequence[Sequence[int]]]) -> None:
    """Each schedule has, for each thread, the lengths of the tasks that it runs."""
    size = 8, 0.5 + 1.4 * len(schedules)
    _, plots = plt.subplots(len(schedules), figsize=size, sharex=True, squeeze=False, layout="constrained")
    for axes, (name, threads) in zip(plots[:, 0], schedules.items(), strict=True):
        for thread, lengths in enumerate(threads):
            starts = np.cumsum(lengths) - lengths
            bars = axes.barh(f"thread {thread}", lengths, left=starts, color=_BLUE, edgecolor="dimgray")
            axes.bar_label(bars, label_type="center", size=8)
        axes.set_title(f"{name}: done at {max(map(sum, threads))}", loc="left", size=10, weight="bold")
        axes.invert_yaxis()
    plots[-1, 0].set_xlabel("time")
    plt.show()


def draw_grid() -> None:
    """256 queries, in four thread blocks of two warps."""
    axes = canvas(40, 13.6)
    for y, name in ((1.6, "the grid"), (6.6, "a thread\nblock"), (11.1, "a warp")):
        label(axes, 0.2, y, name, "left", bold=True)
    for number in range(4):
        text = f"blockIdx.x = {number}\nqueries {64 * number} to {64 * number + 63}"
        box(axes, 5 + 8.5 * number, 0.3, 8.2, 2.6, text, _BLUE if number == 1 else "white")
    for number in range(2):
        text = f"warp {number}\nthreadIdx.x = {32 * number} to {32 * number + 31}"
        box(axes, 5 + 17 * number, 5.3, 16.7, 2.6, text, _GREEN if number else _BLUE)
    for lane in range(32):
        box(axes, 5 + lane * 33.7 / 32, 10.3, 33.7 / 32, 1.6, str(lane), _ORANGE if lane == 5 else _GREEN)
    for start, end in (((13.5, 2.9), (5, 5.3)), ((21.7, 2.9), (38.7, 5.3)), ((22, 7.9), (5, 10.3))):
        axes.plot(*zip(start, end, strict=True), color="dimgray", linestyle="dotted")
    axes.plot([38.7, 38.7], [7.9, 10.3], color="dimgray", linestyle="dotted")
    label(axes, 10.2, 12.8, "Lane 5 of this warp has threadIdx.x = 37, so its query is 64 + 37 = 101.", "left")
    plt.show()


def draw_shuffles(values: Sequence[int] = (3, 1, 4, 1, 5, 9, 2, 6)) -> None:
    """A sum across a few lanes."""
    lanes, rounds = range(len(values)), len(values).bit_length() - 1
    axes = canvas(2 * len(values) + 4, 2.2 * rounds + 2.2, inches=7.5)
    for lane in lanes:
        label(axes, 4.7 + 2 * lane, 0.4, f"lane {lane}")
    for done in range(rounds + 1):
        top = 1 + 2.2 * done
        for lane in lanes:
            box(axes, 4 + 2 * lane, top, 1.4, 0.9, str(values[lane]), _GREEN if done == rounds else _BLUE)
        if done < rounds:
            step = 2**done
            label(axes, 0.5, top + 1.55, f"step = {step}", "left")
            for lane in lanes:
                arrow(axes, (4.7 + 2 * (lane ^ step), top + 0.9), (4.7 + 2 * lane, top + 2.2))
            values = [values[lane] + values[lane ^ step] for lane in lanes]
    plt.show()


def draw_race() -> None:
    """Two warps that share a tile, with no barrier."""
    axes = canvas(30, 6.4)
    for top, name, start, width in ((0.3, "a fast warp", 4, 5.5), (3.4, "a slow warp", 7, 7.5)):
        label(axes, 0.1, top + 0.8, name, "left", bold=True)
        steps = (
            ("copies its part\nof tile 0", _BLUE),
            ("reads all\nof tile 0", _GREEN),
            ("copies its part\nof tile 1", _BLUE),
        )
        for number, (text, colour) in enumerate(steps):
            box(axes, start + number * width, top, width, 1.6, text, colour)
    for x, text in ((10.5, "read too soon"), (17, "overwritten too soon")):
        arrow(axes, (x, 1.9), (x, 3.4), "firebrick")
        axes.text(x + 0.3, 2.65, text, color="firebrick", va="center")
    arrow(axes, (4, 5.8), (28, 5.8))
    label(axes, 28.3, 5.8, "time", "left")
    plt.show()
