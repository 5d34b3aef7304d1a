"""Pictures of queries against keys: attention weights, and a mask with the tiles that kernels skip."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from rich.console import RenderableType
from rich.text import Text

from attnkit.arguments.call import Call, check_without_values
from attnkit.arguments.tracing import traced
from attnkit.core.checks import check_integer
from attnkit.device.arrays import Array
from attnkit.reference import Piece, pairs
from attnkit.utils import display
from attnkit.utils.sizes import ceil_div

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_WEIGHTS, MAX_UNASKED_WEIGHTS = 2**28, 2**24
MAX_MASK_LENGTH, MAX_TILES = 2**18, 2**22
_PIXELS = 512
_SCORES_AT_ONCE = 2**23
_DEFAULT_HEADS, _MAX_DRAWN_HEADS, _MAX_OUTLINED_TILES = 4, 32, 64
_MAX_LABELS, _INCHES_PER_LABEL = 64, 0.13
_DECADES = 4
_TINY = np.finfo(np.float32).tiny  # the minimum weight of a visible key, so that 0 means hidden
_TILE_KINDS = {"skipped": "#f2f2f2", "masked pair by pair": "#f0a040", "whole, with no masking": "#2a6fb0"}


class Weights(display.Drawn):
    """Attention weights and their heat maps, as `lab.weights` returns them.

    Attributes:
        heads: The numbers of the heads that were computed.
        rows: The numbers of the queries that were computed.

    Examples:
        >>> import numpy as np
        >>> from attnkit import lab
        >>> q, k = np.random.default_rng(0).standard_normal((2, 4, 32, 16), np.float32)
        >>> found = lab.weights(q, k, heads=[0, 3], rows=range(29, 32))
        >>> found.heads, found.rows, found.array.shape
        ([0, 3], [29, 30, 31], (2, 3, 32))
    """

    def __init__(
        self, array: np.ndarray, heads: list[int], rows: list[int], wanted: tuple[int, int], drawn: int, labels: Any
    ) -> None:
        self._array, self.heads, self.rows = array, heads, rows
        self._wanted, self._drawn, self._labels = wanted, min(drawn, len(heads)), labels

    @property
    def array(self) -> np.ndarray:
        """The weights, as float32 of (heads, rows, keys). It raises ValueError if only a sample was computed."""
        if self._array.shape[:2] != self._wanted:
            raise ValueError(
                f"there are too many weights to compute unasked, so this has only {self._contents(len(self.heads))}. "
                "For .array, pass both heads and rows; slice(None) takes all"
            )
        return self._array

    def _contents(self, heads: int) -> str:
        counts = zip((heads, len(self.rows)), self._wanted, ("heads", "queries"), strict=True)
        return ", ".join(f"{n} {what}" if n == total else f"{n} of {total} {what}" for n, total, what in counts)

    def _parts(self) -> Iterator[RenderableType]:
        yield Text(f"Attention weights: {self._contents(len(self.heads))}, {self._array.shape[2]} keys")

    def figure(self) -> "Figure":
        """A new matplotlib figure with a heat map for each of the first 4 heads, or of up to 32 that were listed."""
        from matplotlib import colormaps
        from matplotlib.colors import LogNorm

        (_, rows, keys), heads = self._array.shape, self.heads[: self._drawn]
        of_queries, of_keys = self._labels
        across = min(len(heads), 2 if len(heads) == 4 or of_keys else 4)
        down, width = ceil_div(len(heads), across), {1: 6.5, 2: 4.4}.get(across, 2.9)
        height = 0.85 * width if rows > 16 else 2.2
        if of_keys:
            width = max(width, _INCHES_PER_LABEL * min(keys, _MAX_LABELS))
            height = max(height, _INCHES_PER_LABEL * min(rows, _MAX_LABELS) + 1)
        figure = display.new_figure(width * across + 1, height * down)
        if (len(heads), rows) != self._wanted:
            figure.suptitle(self._contents(len(heads)), size=10)
        panels = figure.subplots(down, across, squeeze=False, sharex=True, sharey=True).ravel()
        top = float(self._array[: len(heads)].max(initial=1e-30, where=np.isfinite(self._array[: len(heads)])))
        norm, colours = LogNorm(top / 10**_DECADES, top), colormaps["magma_r"].with_extremes(bad="0.85")
        for axes, head, values in zip(panels, heads, self._array, strict=False):
            pooled, extent = _pool(np.maximum, _pool(np.maximum, values).T).T, (-0.5, keys - 0.5, rows - 0.5, -0.5)
            image = axes.imshow(pooled, colours, norm, aspect="auto", interpolation="nearest", extent=extent)
            places = np.unique(np.linspace(0, rows - 1, 8 if rows <= 8 else 5).round().astype(int))
            axes.set_yticks(places, [str(self.rows[place]) for place in places])
            if of_keys:
                _label(axes.xaxis, of_keys, rotation=90)
            else:
                axes.locator_params("x", nbins=4, integer=True)
            if of_queries:
                _label(axes.yaxis, [of_queries[row] for row in self.rows])
            axes.set(title=f"head {head}", xlabel="key", ylabel="query")
            axes.label_outer()
        for axes in panels[len(heads) :]:
            axes.set_visible(False)
        label = "largest weight in a pixel" if max(rows, keys) > _PIXELS else "weight"
        figure.colorbar(image, ax=panels, label=f"{label}; grey is hidden", extend="min", aspect=15 * down)
        return figure


def _label(axis: Any, labels: list[str], **look: Any) -> None:
    places = range(0, len(labels), ceil_div(len(labels), _MAX_LABELS))
    shown = (display.literal(repr(labels[place])[1:-1]) for place in places)  # so that a newline shows as \\n
    axis.set_ticks(places, list(shown), size=7, **look)


def weights(
    q: Array,
    k: Array,
    *,
    heads: Any = None,
    rows: Any = None,
    sequence: int = 0,
    labels: Sequence[str] | None = None,
    query_labels: Sequence[str] | None = None,
    **options: Any,
) -> Weights:
    """Computes the attention weights of one sequence, as an array and as heat maps.

    Past `2**24` weights, give both `heads` and `rows`. Otherwise it computes only a sample, for the picture.

    Args:
        q, k: The queries and keys, as for `attention`.
        heads: The query heads to compute, as an index, a list, a range or a slice; by default all.
        rows: The queries to compute, likewise.
        sequence: Which sequence of the batch.
        labels: A text for each key, such as its token. The queries get the last of them, as they are aligned.
        query_labels: A text for each query instead, as for cross-attention.
        **options: Every option of `attention`, except `stage`, `return_lse` and `out`.

    Returns:
        The `Weights`, whose `array` is (heads, rows, keys).

    Examples:
        >>> import numpy as np
        >>> from attnkit import lab
        >>> q = k = np.zeros((3, 16), np.float32)
        >>> print(lab.weights(q, k, causal=True).array[0].round(2))
        [[1.   0.   0.  ]
         [0.5  0.5  0.  ]
         [0.33 0.33 0.33]]
    """
    call = check_without_values(q, k, **options)
    sequence, q_len, kv_len = _sequence(call, sequence)
    of_keys, of_queries = _check_labels("labels", labels, kv_len), _check_labels("query_labels", query_labels, q_len)
    if of_keys and not of_queries and q_len <= kv_len and options.get("q_offset") is None:
        of_queries = of_keys[-q_len:]
    has_heads, has_rows = heads is not None, rows is not None
    heads = _chosen("heads", heads if has_heads else slice(None), call.problem.heads)
    rows = _chosen("rows", rows if has_rows else slice(None), q_len)
    wanted, drawn = (len(heads), len(rows)), _MAX_DRAWN_HEADS if has_heads else _DEFAULT_HEADS
    if len(heads) * len(rows) * kv_len > MAX_UNASKED_WEIGHTS:
        heads = heads if has_heads else heads[:_DEFAULT_HEADS]
        rows = (
            rows if has_rows else rows[:: ceil_div(q_len, max(1, min(_PIXELS, MAX_WEIGHTS // (len(heads) * kv_len))))]
        )
    if (count := len(heads) * len(rows) * kv_len) > MAX_WEIGHTS:
        raise ValueError(f"that is {count:,} weights, and the limit is {MAX_WEIGHTS:,}; choose fewer heads or rows")
    array = np.empty((len(heads), len(rows), kv_len), np.float32)
    with np.errstate(all="ignore"):
        for of_head, head in zip(array, heads, strict=True):
            for place, piece in _pieces(call, sequence, head, rows):
                scores = piece.scores()
                found = np.maximum(piece.softmax(scores)[0][..., :-1], np.where(scores > -np.inf, _TINY, 0))
                of_head[place] = (found * piece.dropout_factors())[0, 0]
    return Weights(array, list(heads), list(rows), wanted, drawn, (of_queries, of_keys))


def _check_labels(name: str, labels: Sequence[str] | None, count: int) -> list[str] | None:
    if labels is not None and (isinstance(labels, str) or len(labels) != count):
        raise ValueError(f"{name} must be a list of {count} texts, one for each of the sequence's tokens")
    return None if labels is None else [str(label) for label in labels]


class Mask(display.Drawn):
    """A picture of a mask and of the tiles that a kernel skips, as `lab.mask` returns it.

    Attributes:
        tiles: An array with a row for each tile of queries, and a column for each tile of keys. It has 0 where the tile
            is skipped, 1 where it is masked pair by pair, and 2 where it is wholly visible.

    Examples:
        >>> from attnkit import lab
        >>> print(lab.mask(384, causal=True).tiles)
        [[1 0 0]
         [2 1 0]
         [2 2 1]]
    """

    def __init__(
        self, visible: np.ndarray, tiles: np.ndarray, lengths: tuple[int, int], blocks: tuple[int, int]
    ) -> None:
        self.tiles, self._visible, self._lengths, self._blocks = tiles, visible, lengths, blocks

    def _parts(self) -> Iterator[RenderableType]:
        shares = ", ".join(f"{(self.tiles == i).mean():.0%} {kind}" for i, kind in enumerate(_TILE_KINDS))
        yield Text("Of {:,} tiles of {} x {}: {}".format(self.tiles.size, *self._blocks, shares))

    def figure(self) -> "Figure":
        """A new matplotlib figure, with the visible pairs beside the tiles."""
        from matplotlib.colors import ListedColormap
        from matplotlib.patches import Patch

        (q_len, kv_len), (block_q, block_kv), (down, across) = self._lengths, self._blocks, self.tiles.shape
        figure, look = display.new_figure(9.5, 5.2), {"aspect": "auto", "interpolation": "nearest", "vmin": 0}
        visible, tiles = figure.subplots(1, 2, sharex=True, sharey=True)
        visible.imshow(self._visible, "Greys", vmax=1.2, extent=(0, kv_len, q_len, 0), **look)
        colours = ListedColormap(list(_TILE_KINDS.values()))
        tiles.imshow(self.tiles, colours, vmax=2, extent=(0, across * block_kv, down * block_q, 0), **look)
        if max(down, across) <= _MAX_OUTLINED_TILES:
            tiles.hlines(np.arange(1, down) * block_q, 0, kv_len, "white", linewidth=0.6)
            tiles.vlines(np.arange(1, across) * block_kv, 0, q_len, "white", linewidth=0.6)
        visible.set(title="visible pairs", xlabel="key", ylabel="query", xlim=(0, kv_len), ylim=(q_len, 0))
        tiles.set(title=f"tiles of {block_q} x {block_kv}", xlabel="key")
        key = [
            Patch(facecolor=colour, edgecolor="0.6", label=f"{kind}: {(self.tiles == i).mean():.0%}")
            for i, (kind, colour) in enumerate(_TILE_KINDS.items())
        ]
        figure.legend(handles=key, loc="outside lower right", ncols=3, frameon=False)
        return figure


def mask(
    seq_len: int,
    kv_len: int | None = None,
    *,
    block_q: int = 128,
    block_kv: int = 128,
    batch_size: int = 1,
    num_heads: int = 1,
    sequence: int = 0,
    head: int = 0,
    **options: Any,
) -> Mask:
    """Draws the keys that the options of `attention` leave visible, and the tiles that a kernel would skip.

    Args:
        seq_len: The number of queries, up to `2**18`.
        kv_len: The number of keys; by default `seq_len`.
        block_q: The queries in a tile.
        block_kv: The keys in a tile.
        batch_size: The number of sequences, for options that differ among them.
        num_heads: The number of heads, likewise.
        sequence: Which sequence to show.
        head: Which head to show.
        **options: Every option of `attention`, except `stage`, `return_lse` and `out`.

    Returns:
        The `Mask`.

    Examples:
        >>> from attnkit import lab
        >>> lab.mask(1024, window=(128, 0))
        Of 64 tiles of 128 x 128: 77% skipped, 23% masked pair by pair, 0% whole, with no masking
    """
    from attnkit.cpu.host import coverage

    names = "batch_size", "num_heads", "seq_len", "kv_len", "block_q", "block_kv"
    sizes = batch_size, num_heads, seq_len, seq_len if kv_len is None else kv_len, block_q, block_kv
    batch, heads, q_len, kv_len, block_q, block_kv = (
        check_integer(name, size, 1, MAX_MASK_LENGTH) for name, size in zip(names, sizes, strict=True)
    )
    if (count := ceil_div(q_len, block_q) * ceil_div(kv_len, block_kv)) > MAX_TILES:
        raise ValueError(f"that is {count:,} tiles, and the limit is {MAX_TILES:,}; choose larger ones")
    leading = (heads,) if options.get("cu_seqlens_q") is not None else (batch, heads)
    q, k = (np.broadcast_to(np.float32(0), (*leading, length, 1)) for length in (q_len, kv_len))
    call = check_without_values(q, k, **options | {"layout": "bhld"})
    (sequence, q_len, kv_len), head = _sequence(call, sequence), check_integer("head", head, 0, heads - 1)
    rows = range(0, q_len, ceil_div(q_len, _PIXELS) | 1)  # an odd step, so as not to alias with a periodic mask
    visible = np.empty((len(rows), min(kv_len, _PIXELS)))
    for place, piece in _pieces(call, sequence, head, rows):
        seen = np.broadcast_to(piece.visible, (1, 1, len(rows[place]), kv_len))[0, 0]
        visible[place] = _pool(np.add, seen.astype(np.int32)) / _pool(np.add, np.ones(kv_len))
    whole = traced(call)
    tiles = coverage.of_tiles(whole.problem, whole.operands, sequence, head, block_q, block_kv)
    return Mask(visible, tiles, (q_len, kv_len), (block_q, block_kv))


def _sequence(call: Call, given: Any) -> tuple[int, int, int]:
    """The checked index of a sequence, and its numbers of queries and keys."""
    sequence = check_integer("sequence", given, 0, call.problem.sequences - 1)
    found = call.problem.locate(call.operands)
    if not (found.q_length[sequence] and found.kv_length[sequence]):
        raise ValueError(f"sequence {sequence} has no queries or no keys, so there is nothing to show")
    return sequence, int(found.q_length[sequence]), int(found.kv_length[sequence])


def _chosen(name: str, given: Any, count: int) -> range | list[int]:
    if isinstance(given, slice):
        found: range | list[int] = range(count)[given]
    elif isinstance(given, range) and given and 0 <= given[0] <= given[-1] < count:
        found = given
    else:
        found = [check_integer(name, index, -count, count - 1) % count for index in np.ravel(given).tolist()]
    if not found:
        raise ValueError(f"{name} chooses none of the {count}")
    return found


def _pieces(call: Call, sequence: int, head: int, rows: range | list[int]) -> Iterator[tuple[slice, Piece]]:
    """The reference for those rows, piece by piece, each with its place among `rows`."""
    sequences, stride = call.problem.locate(call.operands), rows.step if isinstance(rows, range) else 0
    count = max(1, _SCORES_AT_ONCE // int(sequences.kv_length[sequence])) if stride > 0 else 1
    for first in range(0, len(rows), count):
        some = rows[place := slice(first, first + count)]
        among, heads = slice(sequence, sequence + 1), slice(head, head + 1)
        yield place, Piece(pairs(call, sequences, among, heads, slice(some[0], some[-1] + 1, max(stride, 1))))


def _pool(combine: np.ufunc, values: np.ndarray) -> np.ndarray:
    """Shrinks the last axis to a picture's width by combining neighbours. Sampling would lose a single bright key."""
    size = values.shape[-1]
    return combine.reduceat(values, np.arange(min(size, _PIXELS)) * size // min(size, _PIXELS), axis=-1)
