"""Drawings for the lesson on decoding."""

import matplotlib.pyplot as plt
import numpy as np

from course.boxes import COLOURS, EMPTY, arrow, box, canvas, label


def draw_split_kv() -> None:
    """One query's keys, shared out among four SMs, whose partial results are merged."""
    axes = canvas(20, 8.4)
    label(axes, 3.3, 1, "the KV cache", "right")
    label(axes, 3.3, 3.7, "the same query\non every SM", "right")
    for split, colour in enumerate(COLOURS):
        x = 3.6 + 4 * split
        box(axes, x, 0.5, 4, 1, f"split {split} of the keys", colour)
        arrow(axes, (x + 2, 1.5), (x + 2, 2.8))
        box(axes, x + 0.3, 2.8, 3.4, 1.8, f"SM {split}:\na partial result,\nmaximum and sum", colour)
        arrow(axes, (x + 2, 4.6), (10.1 + split, 6.6))
    box(axes, 8.6, 6.6, 6, 1.2, "merge: the query's result")
    plt.show()


def draw_pages(table: np.ndarray, pages: int) -> None:
    """Each sequence's row of a page table, and the pages of the pool that it names."""
    axes, width = canvas(20, 7.4), 16 / pages
    label(axes, 3.2, 1.7, "the page table", "right")
    label(axes, 3.2, 6.2, "the pool", "right")
    owners = {page: sequence for sequence, row in enumerate(table) for page in row}
    for page in range(pages):
        colour = COLOURS[owners[page]] if page in owners else EMPTY
        box(axes, 3.5 + width * page, 5.5, width, 1.4, f"page {page}" + ("" if page in owners else "\n(free)"), colour)
    for sequence, row in enumerate(table):
        left = 5 + 8 * sequence
        label(axes, left + 0.8 * len(row), 0.6, f"sequence {sequence}", bold=True)
        for place, page in enumerate(row):
            box(axes, left + 1.6 * place, 1.2, 1.6, 1, str(page), COLOURS[sequence])
            arrow(axes, (left + 1.6 * place + 0.8, 2.2), (3.5 + width * (page + 0.5), 5.5), f"C{sequence}")
    plt.show()
