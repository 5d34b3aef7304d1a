"""Labelled boxes and arrows, of which several lessons' diagrams are made."""

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

COLOURS = ["#9ecae1", "#fdd0a2", "#a1d99b", "#dadaeb"]
EMPTY = "#f0f0f0"


def canvas(width: float, height: float, inches: float = 9) -> Axes:
    """Blank axes with square units, whose y runs downwards like the rows of a matrix."""
    _, axes = plt.subplots(figsize=(inches, inches * height / width), layout="constrained")
    axes.set(xlim=(0, width), ylim=(height, 0), aspect="equal")
    axes.set_axis_off()
    return axes


def box(axes: Axes, x: float, y: float, width: float, height: float, text: str = "", colour: str = EMPTY) -> None:
    axes.add_patch(Rectangle((x, y), width, height, facecolor=colour, edgecolor="dimgray", linewidth=0.8))
    label(axes, x + width / 2, y + height / 2, text)


def label(axes: Axes, x: float, y: float, text: str, align: str = "center", bold: bool = False) -> None:
    axes.text(x, y, text, ha=align, va="center", fontsize=10, weight="bold" if bold else "normal")


def arrow(axes: Axes, start: tuple[float, float], end: tuple[float, float], colour: str = "dimgray") -> None:
    axes.annotate("", end, start, arrowprops={"arrowstyle": "->", "color": colour, "shrinkA": 0, "shrinkB": 0})
