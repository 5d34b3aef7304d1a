"""Drawings for the lesson on sparsity."""

from collections.abc import Mapping

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import ListedColormap

from course.boxes import COLOURS, EMPTY, arrow, box, canvas, label


def draw_lists(lists: Mapping[tuple[int, int], np.ndarray], length: int, tile: int) -> None:
    """For each `index_block`, the pairs that its `indices` list, and the tiles of scores that hold any of them."""
    _, panes = plt.subplots(1, len(lists), figsize=(9, 3.7), layout="constrained", sharey=True)
    colours, tiles = ListedColormap(["white", COLOURS[1], "#08519c"]), length // tile
    for axes, ((queries, keys), indices) in zip(panes, lists.items(), strict=True):
        chosen = np.zeros((length // queries, length // keys), int)
        np.put_along_axis(chosen, indices, 1, axis=1)
        pairs = chosen.repeat(queries, 0).repeat(keys, 1)
        touched = pairs.reshape(tiles, tile, tiles, tile).max((1, 3))
        axes.imshow(pairs + touched.repeat(tile, 0).repeat(tile, 1), cmap=colours, vmin=0, vmax=2)
        edges = np.arange(tiles + 1) * tile - 0.5
        axes.set(xticks=edges, yticks=edges, xticklabels=[], yticklabels=[], xlabel="keys")
        axes.set_title(f"index_block=({queries}, {keys})\n{touched.sum()} of {touched.size} tiles", fontsize=10)
        axes.tick_params(length=0)
        axes.grid(color="gray", linewidth=0.5)
    panes[0].set_ylabel("queries")
    plt.show()


def draw_gather() -> None:
    """Scattered rows of k, copied side by side into a tile."""
    axes, listed = canvas(20, 8), [7, 1, 10, 4]
    label(axes, 3.5, 0.4, "k, in global memory", bold=True)
    for row in range(12):
        colour = COLOURS[listed.index(row)] if row in listed else EMPTY
        box(axes, 1, 1 + 0.55 * row, 5, 0.55, f"key {row}" if row in listed else "", colour)
    label(axes, 12, 1.7, f"the list: {listed}")
    label(axes, 12, 2.6, "a tile in shared memory", bold=True)
    for slot, row in enumerate(listed):
        box(axes, 9.5, 3.2 + 0.55 * slot, 5, 0.55, f"slot {slot}: key {row}", COLOURS[slot])
        arrow(axes, (6, 1.27 + 0.55 * row), (9.5, 3.47 + 0.55 * slot))
    arrow(axes, (14.6, 4.3), (15.8, 4.3))
    label(axes, 16, 4.3, "used by every\nquery that\nshares the list", "left")
    plt.show()
