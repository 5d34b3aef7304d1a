"""Drawings for the lesson on wide heads."""

import matplotlib.pyplot as plt

from course.boxes import COLOURS, arrow, box, canvas, label


def draw_register_budget(registers: dict[int, int]) -> None:
    """The registers that a thread's accumulator takes at each dim, beside the most that a thread can have."""
    _, axes = plt.subplots(figsize=(8, 2.6), layout="constrained")
    colours = [COLOURS[0] if count < 255 else "salmon" for count in registers.values()]
    bars = axes.barh([f"dim {dim}" for dim in registers], list(registers.values()), color=colours)
    axes.bar_label(bars, label_type="center")
    axes.axvline(255, color="black", linestyle="--")
    axes.text(252, 0, "a thread's limit: 255", ha="right", va="center")
    axes.set(xlabel="registers of each thread, for the accumulator alone", xlim=(0, 270))
    axes.invert_yaxis()
    plt.show()


def draw_column_split() -> None:
    """Four warps with a quarter of the columns each: the first product needs a reduction, and the second none."""
    axes = canvas(20, 9.2)
    for y, name in ((1.5, "columns of q and k"), (7.3, "columns of v\nand the result")):
        label(axes, 3.7, y, name, "right")
    for warp, colour in enumerate(COLOURS):
        x, columns = 4 + 3.9 * warp, f"{128 * warp} to {128 * warp + 127}"
        label(axes, x + 1.95, 0.5, f"warp {warp}", bold=True)
        box(axes, x, 1, 3.9, 1, columns, colour)
        box(axes, x, 6.8, 3.9, 1, columns, colour)
        arrow(axes, (x + 1.95, 2), (10.3 + warp, 3.8))
        arrow(axes, (10.3 + warp, 5), (x + 1.95, 6.8))
    box(axes, 8.3, 3.8, 7, 1.2, "add the four parts, then softmax")
    label(axes, 6.6, 3.1, "each has a part of every score", "right")
    label(axes, 6.6, 5.7, "each gets all the weights", "right")
    label(axes, 11.8, 8.4, "No warp needs another's columns of the result.")
    plt.show()


def draw_latent_row() -> None:
    """What the cache holds for one token under latent attention."""
    axes = canvas(20, 3.6)
    box(axes, 1, 1.3, 16, 1, "512 columns, shared by all 128 heads", COLOURS[0])
    box(axes, 17, 1.3, 2, 1, "64 more", COLOURS[1])
    for y, end, text_y, text in ((0.9, 19, 0.45, "read as the key"), (2.7, 17, 3.15, "read as the value")):
        arrow(axes, (9, y), (1, y))
        arrow(axes, (9, y), (end, y))
        label(axes, (1 + end) / 2, text_y, text)
    plt.show()
