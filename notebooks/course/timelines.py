"""Who does what, and when, before and after each step that overlaps work. These are sketches, and not traces."""

from collections.abc import Iterable

import matplotlib.pyplot as plt

_COLOURS = {"copy": "#f6c98b", "scores": "#8db9e2", "values": "#8db9e2", "softmax": "#b5dfa6", "start": "#e3b5d8"}
_COLOURS |= {"store": "#e3b5d8", "main": "#8db9e2"}

Bar = tuple[str, float, float]  # its label, whose first word gives its colour; its start; and its length
Rows = dict[str, list[Bar]]


def _in_turn(start: float, *parts: tuple[str, float]) -> list[Bar]:
    """One part after another. A part with no label is a wait."""
    bars = []
    for label, length in parts:
        bars += [(label, start, length)] if label else []
        start += length
    return bars


def _for_tiles(starts: Iterable[float], *parts: tuple[str, float]) -> list[Bar]:
    """The same parts for each tile of keys, with its number."""
    return [(f"{bar[0]} {n}", *bar[1:]) for n, start in enumerate(starts) for bar in _in_turn(start, *parts)]


def _draw(end: float, **panes: Rows) -> None:
    heights = [len(rows) for rows in panes.values()]
    size = 10, 0.4 * sum(heights) + 1.1
    _, all_axes = plt.subplots(len(panes), figsize=size, height_ratios=heights, layout="constrained")
    for axes, (title, rows) in zip(all_axes, panes.items(), strict=True):
        for row, bars in enumerate(rows.values()):
            for label, start, length in bars:
                axes.barh(row, length, left=start, color=_COLOURS[label.split()[0]], edgecolor="white")
                if start + length <= end:
                    axes.text(start + length / 2, row, label, ha="center", va="center", fontsize=8)
        axes.set(xlim=(0, end), ylim=(len(rows) - 0.5, -0.5), xticks=[])
        axes.set_yticks(range(len(rows)), list(rows))
        axes.set_title(title, loc="left", fontsize=10)
    all_axes[-1].set_xlabel("time (a sketch)")
    plt.show()


_STEP = ("scores", 1), ("softmax", 1.4), ("values", 1)
_STEP_TIME = sum(length for _, length in _STEP)


def draw_pipeline() -> None:
    starts, overlapped = [n * (2 + _STEP_TIME) for n in range(3)], [2 + n * _STEP_TIME for n in range(4)]
    _draw(
        16.3,
        before={"memory": _for_tiles(starts, ("copy", 2)), "warps": _for_tiles(starts, ("", 2), *_STEP)},
        after={"memory": _for_tiles([0, *overlapped], ("copy", 2)), "warps": _for_tiles(overlapped, *_STEP)},
    )


def draw_specialisation() -> None:
    together, free = [n * (1 + _STEP_TIME) for n in range(4)], [n * 4.0 for n in range(4)]
    waiting = ("scores", 1), ("softmax", 1.4), ("", 0.6), ("values", 1)
    _draw(
        13.3,
        before={"warpgroup 0": _for_tiles(together, *_STEP), "warpgroup 1": _for_tiles(together, ("", 1), *_STEP)},
        after={
            "producer": [(f"copy {n + 2}", start + 1, 2) for n, start in enumerate(free)],
            "consumer 0": _for_tiles(free, *waiting),
            "consumer 1": _for_tiles(free, ("", 2), *waiting),
        },
    )


def draw_ping_pong() -> None:
    def turns(first: float) -> list[Bar]:
        parts = [[(f"values {n}", 1), (f"scores {n + 1}", 1), (f"softmax {n + 1}", 1.4), ("", 0.6)] for n in range(3)]
        return _in_turn(first, *(part for each in parts for part in each))

    clashing = [n * 5.4 for n in range(3)]
    slow = ("scores", 2), ("softmax", 1.4), ("values", 2)
    panes = {
        "by chance, at worst: both want the tensor cores at once, and then neither does": {
            f"consumer {x}": _for_tiles(clashing, *slow) for x in range(2)
        },
        "in turns: the tensor cores always have work": {"consumer 0": turns(0), "consumer 1": turns(2)},
    }
    _draw(12, **panes)


def draw_persistence() -> None:
    fresh = ("start", 0.7), ("copy", 0.9), ("main loop", 4), ("store", 0.7)
    kept = ("main loop", 4), ("store", 0.7)
    _draw(
        19,
        before={"one SM": _in_turn(0, *fresh * 3)},
        after={
            "producer": _in_turn(0, fresh[0], *(("copy", 0.9), ("", 3.8)) * 4),
            "consumers": _in_turn(0, fresh[0], ("", 0.9), *kept * 4),
        },
    )
