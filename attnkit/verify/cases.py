"""The shapes and options of the correctness matrix."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from attnkit import gallery
from attnkit.device.formats import BFLOAT16


class Shape(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    dim: int
    v_dim: int

    def __str__(self) -> str:
        return f"b{self.batch}-h{self.heads}on{self.kv_heads}-{self.q_len}x{self.kv_len}-d{self.dim}v{self.v_dim}"

    def random_inputs(self, dtype: np.dtype, layout: str = "bhld", seed: int = 0) -> list[np.ndarray]:
        """Standard normal q, k and v, contiguous in `layout`."""
        generator = np.random.default_rng(seed)
        drawn = np.float64 if dtype == np.float64 else np.float32
        return [generator.standard_normal(shape, drawn).astype(dtype, copy=False) for shape in self.arrays(layout)]

    def arrays(self, layout: str = "bhld") -> list[tuple[int, int, int, int]]:
        """The shapes of q, k and v."""
        return [
            (self.batch, heads, length, dim) if layout == "bhld" else (self.batch, length, heads, dim)
            for heads, length, dim in (
                (self.heads, self.q_len, self.dim),
                (self.kv_heads, self.kv_len, self.dim),
                (self.kv_heads, self.kv_len, self.v_dim),
            )
        ]


SHAPES = (
    Shape(1, 1, 1, 1, 1, 1, 1),
    Shape(2, 2, 2, 256, 256, 64, 64),  # whole tiles
    Shape(2, 3, 3, 193, 257, 64, 64),  # one past a tile
    Shape(1, 2, 1, 383, 127, 128, 128),  # one short of a tile, with more queries than keys
    Shape(3, 4, 2, 1, 700, 128, 128),
    Shape(1, 5, 1, 130, 130, 80, 80),
    Shape(1, 14, 2, 33, 65, 96, 96),
    Shape(1, 2, 2, 140, 300, 192, 128),
    Shape(1, 2, 1, 200, 170, 256, 256),
    Shape(2, 1, 1, 70, 150, 8, 200),
    Shape(2, 2, 1, 150, 131, 20, 100),  # rows of 16-bit elements aligned to 8 bytes
    Shape(1, 3, 1, 77, 290, 33, 7),  # and to 2
    Shape(1, 2, 1, 45, 70, 512, 512),
    Shape(5, 60, 20, 9, 5, 64, 64),  # more heads than a GPU has multiprocessors
)

# Each gives the keyword arguments for a shape.
OPTIONS: dict[str, Callable[[Shape], dict[str, Any]]] = {
    "plain": lambda shape: {},
    "causal": lambda shape: {"causal": True},
    "causal-from-the-start": lambda shape: {"causal": True, "q_offset": 0},
    "causal-per-sequence": lambda shape: {
        "causal": True,
        "q_offset": [1000 + 37 * b for b in range(shape.batch)],
        "kv_offset": [1003 - 11 * b for b in range(shape.batch)],
    },
    "sharp-blhd": lambda shape: {"scale": 1.5, "layout": "blhd"},
    "causal-zero-scale": lambda shape: {"causal": True, "scale": 0},
    "causal-negative-scale": lambda shape: {"causal": True, "scale": -0.2},
}


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def _lengths(shape: Shape) -> dict[str, Any]:
    shares = np.linspace(0.97, 0.3, shape.batch)
    return {"q_lengths": (shares[::-1] * shape.q_len).astype(int), "kv_lengths": (shares * shape.kv_len).astype(int)}


def _documents(shape: Shape) -> Any:
    """A mask of documents. It has ids to spare, for a call that adds offsets."""
    return gallery.documents(np.arange(shape.q_len + shape.kv_len + 200) ** 2 // 30_000)


def _everything(shape: Shape) -> dict[str, Any]:
    names = "lengths", "mask", "bias", "softcap", "alibi", "sinks", "dropout", "documents", "relative-bias"
    return {"window": (100, None)} | {key: value for name in names for key, value in VARIANTS[name](shape).items()}


# Likewise, for the stages that take variants.
VARIANTS: dict[str, Callable[[Shape], dict[str, Any]]] = {
    "window": lambda shape: {"window": (140, 3)},
    "lengths": lambda shape: {"causal": True, **_lengths(shape)},
    "mask": lambda shape: {"mask": _normal(shape.batch, 1, shape.q_len, shape.kv_len) < 1},
    "bias": lambda shape: {"bias": _normal(shape.heads, shape.q_len, shape.kv_len).astype(BFLOAT16)},
    "softcap": lambda shape: {"softcap": 2.5, "causal": True},
    "alibi": lambda shape: {"alibi_slopes": np.geomspace(0.5, 0.001, shape.heads)},
    "sinks": lambda shape: {"sinks": 5 + 3 * _normal(shape.heads)},
    "dropout": lambda shape: {"dropout": 0.3, "seed": 2**63 + 5},
    "sliding-window": lambda shape: {"mask_mod": gallery.sliding_window(50)},
    "dilated-window": lambda shape: {"mask_mod": gallery.dilated_window(40, 3)},
    "prefix-lm": lambda shape: {"mask_mod": gallery.prefix_lm(np.resize([200, 5], shape.batch))},
    "documents": lambda shape: {"mask_mod": _documents(shape), "causal": True},
    "chunked": lambda shape: {"mask_mod": gallery.chunked(150)},
    "neighbourhood": lambda shape: {"mask_mod": gallery.neighbourhood_2d(17, 2)},
    "relative-bias": lambda shape: {"score_mod": gallery.relative_position_bias(_normal(shape.heads, 21))},
    "everything": _everything,
}


def random_indices(shape: Shape, block: tuple[int, int], heads: int, count: int, seed: int = 2) -> dict[str, Any]:
    """Lists in no order, with entries that repeat, with -1 anywhere, and with one list that is empty."""
    size = shape.batch, heads, -(-shape.q_len // block[0]), count
    generator = np.random.default_rng(seed)
    indices = generator.integers(0, -(-shape.kv_len // block[1]), size)
    indices[generator.random(size) < 0.2] = -1
    if indices.size > count:
        indices[-1, -1, size[2] // 2] = -1
    return {"indices": indices, "index_block": block}


# Likewise, for the built-in stages that take variants. The first two have whole tiles, and the rest are gathered.
INDICES: dict[str, Callable[[Shape], dict[str, Any]]] = {
    "blocks-of-128": lambda shape: random_indices(shape, (128, 128), shape.heads, 3),
    "blocks-of-64": lambda shape: random_indices(shape, (64, 64), 1, 4),
    "blocks-for-each-query": lambda shape: random_indices(shape, (1, 64), shape.kv_heads, 3),
    "tokens": lambda shape: random_indices(shape, (1, 1), 1, 150),
    "tokens-for-each-head": lambda shape: random_indices(shape, (1, 1), shape.heads, 9),
    "tokens-for-many-queries": lambda shape: random_indices(shape, (100, 1), shape.kv_heads, 90),
    "odd-blocks": lambda shape: random_indices(shape, (3, 21), shape.kv_heads, 7),
}
