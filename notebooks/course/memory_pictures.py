"""Drawings of memory: its levels on a CPU and a GPU, the sectors of global memory, and the banks of shared memory."""

import matplotlib.pyplot as plt
import numpy as np

from course.boxes import COLOURS, EMPTY, arrow, box, canvas, label

_BLUE, _ORANGE, _GREEN, _PURPLE = COLOURS
_LANES, _PER_SECTOR = 32, 8  # float32 numbers


def draw_cpu_memory() -> None:
    levels = [
        ("registers", "1 or 2 KB", "no wait", _GREEN),
        ("L1 cache", "32 to 128 KB", "4 cycles", _BLUE),
        ("L2 cache", "about 1 MB", "15 cycles", _BLUE),
        ("L3 cache, shared by the cores", "tens of MB", "50 cycles", _BLUE),
        ("main memory", "tens of GB", "300 cycles", _ORANGE),
    ]
    axes = canvas(20, 6.2, inches=8)
    label(axes, 14.5, 0.5, "typical size", bold=True)
    label(axes, 18, 0.5, "typical wait", bold=True)
    for row, (name, size, wait, colour) in enumerate(levels, 1):
        width = 1 + 2.2 * row
        box(axes, 6.2 - width / 2, row, width, 0.9, name, colour)
        label(axes, 14.5, row + 0.45, size)
        label(axes, 18, row + 0.45, wait)
    plt.show()


def draw_gpu_memory() -> None:
    axes = canvas(22, 9.4)
    for x, name in ((0.1, "SM 0"), (7.9, "SM 131")):
        box(axes, x, 0.1, 6.2, 4.8)
        label(axes, x + 3.1, 0.6, name, bold=True)
        box(axes, x + 0.3, 1.2, 5.6, 1.4, "registers: 256 KB", _GREEN)
        box(axes, x + 0.3, 3, 5.6, 1.6, "shared memory and\nL1 cache: 256 KB", _BLUE)
        arrow(axes, (x + 3.1, 5.8), (x + 3.1, 4.9))
    label(axes, 7.1, 2.5, ". . .", bold=True)
    box(axes, 0.1, 5.8, 14, 1.1, "L2 cache: 50 MB", _PURPLE)
    arrow(axes, (7.1, 7.8), (7.1, 6.9))
    box(axes, 0.1, 7.8, 14, 1.5, "global memory: 80 GB", _ORANGE)
    label(axes, 14.6, 1.9, "A thread's own variables.\nThere is no wait.", "left")
    label(axes, 14.6, 3.8, "A thread block's scratch space.\n32 numbers a cycle, in each SM.", "left")
    label(axes, 14.6, 6.35, "Keeps what was used lately.", "left")
    label(axes, 14.6, 8.55, "The arrays. About 3 TB/s in all,\nafter hundreds of cycles.", "left")
    plt.show()


def draw_sectors(strides: dict[str, int]) -> None:
    """For each caption, a warp whose lanes read numbers that lie so far apart, and the sectors that it fetches."""
    axes = canvas(66, 10 * len(strides))
    for row, (caption, stride) in enumerate(strides.items()):
        top, wanted = 10 * row, [lane * stride for lane in range(_LANES)]
        sectors = {number // _PER_SECTOR for number in wanted}
        label(axes, 1, top + 1, f"{caption}: {len(sectors)} sector{'s' * (len(sectors) > 1)}", "left", bold=True)
        label(axes, 33.5, top + 2.5, "the 32 lanes", "left")
        for lane, number in enumerate(wanted):
            axes.plot([lane + 1.5, number + 1.5], [top + 3, top + 6], "-o", color="C0", lw=0.6, ms=3, markevery=[0])
        for number in range(64):
            colour = _BLUE if number in wanted else _ORANGE if number // _PER_SECTOR in sectors else "white"
            box(axes, number + 1, top + 6, 1, 1.5, colour=colour)
        axes.vlines(range(1, 66, _PER_SECTOR), top + 5.6, top + 8, color="black", linewidth=2)
    axes.set_title(
        "64 numbers of global memory, in 8 sectors. Blue is wanted, and orange is fetched for nothing.", size=10
    )
    plt.show()


def draw_banks(strides: dict[str, int]) -> None:
    """For each caption, a warp whose lanes read numbers that lie so far apart, as a queue at each bank."""
    queues = {name: np.bincount(np.arange(_LANES) * stride % _LANES) for name, stride in strides.items()}
    axes, top = canvas(35, sum(queue.max() + 3 for queue in queues.values())), 0
    for caption, stride in strides.items():
        turns = queues[caption].max()
        label(axes, 2.5, top + 0.8, f"{caption}: {turns} turn{'s' * int(turns > 1)}", "left", bold=True)
        label(axes, 2.2, top + 2, "bank", "right")
        for turn in range(turns):
            label(axes, 2.2, top + 3 + turn, f"turn {turn + 1}", "right")
        for bank in range(_LANES):
            label(axes, bank + 3, top + 2, str(bank))
            for turn, lane in enumerate(lane for lane in range(_LANES) if lane * stride % _LANES == bank):
                box(axes, bank + 2.5, top + 2.5 + turn, 1, 1, str(lane), _ORANGE if turn else _BLUE)
        top += turns + 3
    axes.set_title("Each box is a lane, under the bank that holds its number.", size=10)
    plt.show()


def draw_padding(banks: int = 8) -> None:
    """The bank of each element of a square tile, without and with a spare column."""
    axes = canvas(2 * banks + 6, banks + 2.4, inches=7.5)
    for left, width in ((0.5, banks), (banks + 4, banks + 1)):
        label(axes, left + width / 2, 0.6, f"rows of {width} numbers", bold=True)
        for row, column in np.ndindex(banks, width):
            colour = EMPTY if column == banks else "white" if column != 2 else _ORANGE if width == banks else _BLUE
            box(axes, left + column, row + 1.2, 1, 1, str((row * width + column) % banks), colour)
        found = len({(row * width) % banks for row in range(banks)})
        label(axes, left + width / 2, banks + 1.9, f"a column lies in {found} bank{'s' * (found > 1)}")
    plt.show()
