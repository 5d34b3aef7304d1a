"""Some well-known variants. Each function here makes a `mask_mod` or a `score_mod`; copy one to start your own.

The variants themselves are the private functions. They are bound with `functools.partial`, so that they can be pickled.
Where one takes an array, each call of `attention` reads what that holds then. An `attnkit.table` will do too.

Examples:
    >>> import numpy as np, attnkit
    >>> q = k = np.zeros((4, 1), np.float32)
    >>> v = np.float32([[0], [2], [4], [6]])
    >>> attnkit.attention(q, k, v, mask_mod=attnkit.gallery.sliding_window(2)).ravel()
    array([0., 1., 3., 5.], dtype=float32)

    A variant is a plain function of NumPy arrays too. The examples of each call it on a grid of positions, with a row
    for each query and a column for each key.
"""

from collections.abc import Callable
from copy import copy
from functools import partial, reduce
from operator import and_, or_
from typing import Any

import numpy as np

from attnkit.arguments.live_table import LiveTable
from attnkit.device.arrays import as_scalar
from attnkit.variants import extents
from attnkit.variants.table import Table

__all__ = [
    "and_masks",
    "chunked",
    "dilated_window",
    "documents",
    "neighbourhood_2d",
    "or_masks",
    "prefix_lm",
    "relative_position_bias",
    "sliding_window",
]

Mod = Callable[..., Any]


def sliding_window(size: int) -> Mod:
    """A `mask_mod` for causal sliding-window attention: a query sees its own key and those just before it.

    Args:
        size: How many keys a query sees, its own included.

    Examples:
        >>> import numpy as np
        >>> from attnkit import gallery
        >>> print(gallery.sliding_window(2)(0, 0, *np.indices((4, 4))).astype(int))
        [[1 0 0 0]
         [1 1 0 0]
         [0 1 1 0]
         [0 0 1 1]]
    """
    return _bind("mask_mod", _sliding_window, _at_least(1, "size", size))


def _sliding_window(size: int, b: Any, h: Any, q_pos: Any, kv_pos: Any) -> Any:
    return (kv_pos <= q_pos) & (q_pos - kv_pos < size)


def dilated_window(size: int, dilation: int) -> Mod:
    """A `mask_mod` for a causal window with gaps: a query sees its own key and evenly spaced ones before it.

    Args:
        size: How many keys a query sees, its own included.
        dilation: The distance between them.

    Examples:
        >>> import numpy as np
        >>> from attnkit import gallery
        >>> print(gallery.dilated_window(2, 2)(0, 0, *np.indices((5, 5))).astype(int))
        [[1 0 0 0 0]
         [0 1 0 0 0]
         [1 0 1 0 0]
         [0 1 0 1 0]
         [0 0 1 0 1]]
    """
    return _bind("mask_mod", _dilated_window, _at_least(1, "size", size), _at_least(1, "dilation", dilation))


def _dilated_window(size: int, dilation: int, b: Any, h: Any, q_pos: Any, kv_pos: Any) -> Any:
    distance = q_pos - kv_pos
    return (distance >= 0) & (distance < size * dilation) & (q_pos % dilation == kv_pos % dilation)


def prefix_lm(prefix_lengths: Any) -> Mod:
    """A `mask_mod` for a prefix language model: it is causal, except that all queries see the whole prefix.

    Args:
        prefix_lengths: The tokens in the prefix, as one integer or one per sequence.

    Examples:
        >>> import numpy as np
        >>> from attnkit import gallery
        >>> print(gallery.prefix_lm(3)(0, 0, *np.indices((4, 4))).astype(int))
        [[1 1 1 0]
         [1 1 1 0]
         [1 1 1 0]
         [1 1 1 1]]
    """
    if np.isscalar(prefix_lengths) or getattr(prefix_lengths, "shape", None) == ():
        prefix_lengths = prefix_lengths.reshape(1) if hasattr(prefix_lengths, "reshape") else [prefix_lengths]
    return _bind("mask_mod", _prefix_lm, LiveTable("prefix_lengths", prefix_lengths, axes=(1,)))


def _prefix_lm(prefix_lengths: LiveTable, b: Any, h: Any, q_pos: Any, kv_pos: Any) -> Any:
    lengths = _one_for_each(b, prefix_lengths.current(), "prefix_lengths must be (batch,)")
    return (kv_pos < lengths[b]) | (kv_pos <= q_pos)


def documents(ids: Any) -> Mod:
    """A `mask_mod` for packed documents: a query sees the keys of its own. Add `causal=True` for the causal form.

    Args:
        ids: The document of each token, as (length,) or (batch, length).

    Examples:
        >>> import numpy as np
        >>> from attnkit import gallery
        >>> print(gallery.documents([0, 1, 1, 1])(0, 0, *np.indices((4, 4))).astype(int))
        [[1 0 0 0]
         [0 1 1 1]
         [0 1 1 1]
         [0 1 1 1]]
    """
    return _bind("mask_mod", _documents, LiveTable("ids", ids, axes=(1, 2)))


def _documents(live_ids: LiveTable, b: Any, h: Any, q_pos: Any, kv_pos: Any) -> Any:
    if len((ids := live_ids.current()).shape) == 1:
        return ids[q_pos] == ids[kv_pos]
    _one_for_each(b, ids, "ids must be (length,) or (batch, length)")
    return ids[b, q_pos] == ids[b, kv_pos]


def chunked(size: int) -> Mod:
    """A `mask_mod` for chunked attention: a query sees the keys of its chunk. Add `causal=True` for the causal form.

    Args:
        size: The positions in a chunk.

    Examples:
        >>> import numpy as np
        >>> from attnkit import gallery
        >>> print(gallery.chunked(2)(0, 0, *np.indices((4, 4))).astype(int))
        [[1 1 0 0]
         [1 1 0 0]
         [0 0 1 1]
         [0 0 1 1]]
    """
    return _bind("mask_mod", _chunked, _at_least(1, "size", size))


def _chunked(size: int, b: Any, h: Any, q_pos: Any, kv_pos: Any) -> Any:
    return q_pos // size == kv_pos // size


def neighbourhood_2d(width: int, radius: int) -> Mod:
    """A `mask_mod` for an image stored row by row: a pixel sees a square around it, cut off at the image's edges.

    Args:
        width: The pixels in a row of the image.
        radius: How many rows and columns away a pixel sees.

    Examples:
        What pixel 6 sees, in an image of 4 x 5:

        >>> import numpy as np
        >>> from attnkit import gallery
        >>> print(gallery.neighbourhood_2d(5, 1)(0, 0, 6, np.arange(20)).reshape(4, 5).astype(int))
        [[1 1 1 0 0]
         [1 1 1 0 0]
         [1 1 1 0 0]
         [0 0 0 0 0]]
    """
    return _bind("mask_mod", _neighbourhood_2d, _at_least(1, "width", width), _at_least(0, "radius", radius))


def _neighbourhood_2d(width: int, radius: int, b: Any, h: Any, q_pos: Any, kv_pos: Any) -> Any:
    rows, columns = q_pos // width - kv_pos // width, q_pos % width - kv_pos % width
    return (abs(rows) <= radius) & (abs(columns) <= radius)


def relative_position_bias(biases: Any) -> Mod:
    """A `score_mod` that adds a bias for each head and each distance from query to key.

    Args:
        biases: `(heads, 2 * reach + 1)` floats, for keys from `reach` before the query to `reach` after it. Keys that
            are further away get the outermost bias. To learn them, give an `attnkit.table` and name it in `wrt`.

    Examples:
        >>> import numpy as np
        >>> from attnkit import gallery
        >>> print(gallery.relative_position_bias([[1.0, 2.0, 3.0]])(0.0, 0, 0, *np.indices((3, 3))))
        [[2. 3. 3.]
         [1. 2. 3.]
         [1. 1. 2.]]
    """
    live_biases = LiveTable("biases", biases, axes=(2,))
    _reach(live_biases)
    return _bind("score_mod", _relative_position_bias, live_biases)


def _relative_position_bias(live_biases: LiveTable, score: Any, b: Any, h: Any, q_pos: Any, kv_pos: Any) -> Any:
    biases = _one_for_each(h, live_biases.current(), "biases must be (heads, 2 * reach + 1)")
    reach = _reach(biases)
    return score + biases[h, np.clip(kv_pos - q_pos, -reach, reach) + reach]


def and_masks(*mask_mods: Mod) -> Mod:
    """A `mask_mod` for the intersection of masks: a query sees the keys that all of them keep.

    Args:
        *mask_mods: One or more functions of `(b, h, q_pos, kv_pos)`.

    Examples:
        >>> import numpy as np
        >>> from attnkit import gallery
        >>> both = gallery.and_masks(gallery.sliding_window(2), gallery.chunked(2))
        >>> print(both(0, 0, *np.indices((4, 4))).astype(int))
        [[1 0 0 0]
         [1 1 0 0]
         [0 0 1 0]
         [0 0 1 1]]
    """
    return _bind("mask_mod", _combined, and_, _functions(mask_mods))


def or_masks(*mask_mods: Mod) -> Mod:
    """A `mask_mod` for the union of masks: a query sees the keys that any of them keeps.

    Args:
        *mask_mods: One or more functions of `(b, h, q_pos, kv_pos)`.

    Examples:
        A sliding window, and the first token:

        >>> import numpy as np
        >>> from attnkit import gallery
        >>> either = gallery.or_masks(gallery.sliding_window(2), lambda b, h, q_pos, kv_pos: kv_pos == 0)
        >>> print(either(0, 0, *np.indices((4, 4))).astype(int))
        [[1 0 0 0]
         [1 1 0 0]
         [1 1 1 0]
         [1 0 1 1]]
    """
    return _bind("mask_mod", _combined, or_, _functions(mask_mods))


def _combined(operator: Mod, mask_mods: tuple[Mod, ...], b: Any, h: Any, q_pos: Any, kv_pos: Any) -> Any:
    # Each gets its own copy of the coordinates, since it may change them with `+=`.
    return reduce(operator, [each(*map(copy, (b, h, q_pos, kv_pos))) for each in mask_mods])


def _functions(given: tuple[Mod, ...]) -> tuple[Mod, ...]:
    if not given or not all(map(callable, given)):
        raise TypeError(f"give one or more functions of (b, h, q_pos, kv_pos), got {given!r}")
    return given


def _reach(biases: Table | LiveTable) -> int:
    if biases.shape[1] % 2 == 0:
        raise ValueError(f"biases must be (heads, 2 * reach + 1); got shape {biases.shape}")
    return biases.shape[1] // 2


def _one_for_each(index: Any, table: Table, wanted: str) -> Table:
    """Checks that its first axis has an entry for each sequence or head, or else one for all."""
    extent = extents.of(index)
    if extent and extent.total and len(table) not in (1, extent.total):
        what = "sequences" if extent.name == "b" else "heads"
        raise ValueError(f"{wanted}, and the call has {extent.total} {what}; got shape {table.shape}")
    return table


def _at_least(minimum: int, name: str, value: Any) -> Any:
    """The checked value as a Python number, since the product of two narrow NumPy integers could overflow."""
    if not (number := np.asarray(as_scalar(value)).item()) >= minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return number


def _bind(kind: str, function: Mod, *arguments: Any) -> Mod:
    bound = partial(function, *arguments)
    vars(bound)["__name__"] = kind  # the benchmark's label for it
    return bound
