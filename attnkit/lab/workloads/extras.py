"""The options of `attention` that a workload uses beyond `causal`, and the random arrays that some of them need."""

import inspect
import runpy
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from attnkit.device import arrays
from attnkit.device.arrays import Array
from attnkit.utils.sizes import ceil_div
from attnkit.verify.cases import Shape


class RandomIndices(NamedTuple):
    """A list for each key head and block of queries, drawn without repeats from the blocks that those can see."""

    block: tuple[int, int]
    entries: int

    def draw(self, shape: Shape, causal: bool, device: str) -> Array:
        library, (queries, keys) = arrays.library(device), self.block
        generator, lists, blocks = (
            library.random.default_rng(3),
            ceil_div(shape.q_len, queries),
            ceil_div(shape.kv_len, keys),
        )
        last_key = library.minimum(library.arange(1, lists + 1) * queries, shape.q_len) - 1 + shape.kv_len - shape.q_len
        visible = last_key[:, None] // keys + 1 if causal else blocks
        indices = library.empty((shape.batch, shape.kv_heads, lists, self.entries), np.int32)
        for head in indices.reshape(-1, lists, self.entries):
            ranks = generator.random((lists, blocks), dtype=np.float32) + 2 * (library.arange(blocks) >= visible)
            drawn = library.argsort(ranks, axis=1)[:, : self.entries]
            head[...] = library.where(drawn < visible, drawn, -1)
        return indices


class Extras(NamedTuple):
    labels: tuple[str, ...] = ()  # the options in words, for a table's heading
    given: tuple[tuple[str, Any], ...] = ()  # as (name, value), with any arrays on either device
    bias: bool = False  # a random one, (heads, q_len, kv_len)
    mask: bool = False  # a random one, (q_len, kv_len)
    causal_mask: bool = False  # an array of that shape with the pairs of `causal=True`
    indices: RandomIndices | None = None
    wrt: tuple[Any, ...] = ()  # what a backward pass differentiates beside q, k and v

    def plus(self, label: str | None = None, /, **options: Any) -> "Extras":
        """A copy with more options, under one label or else each under its own."""
        labels = [label] if label else [_label(name, value) for name, value in options.items()]
        return self._replace(labels=(*self.labels, *labels), given=(*self.given, *options.items()))

    def sparse(self, block: tuple[int, int], entries: int) -> "Extras":
        label = "{} blocks of {} x {} in a list".format(entries, *block)
        return self.plus(label)._replace(indices=RandomIndices(block, entries))

    def packed(self, lengths: Sequence[int]) -> "Extras":
        starts = np.cumsum([0, *lengths])
        return self.plus(f"packed lengths {' '.join(map(str, lengths))}", cu_seqlens_q=starts, cu_seqlens_k=starts)

    def pair_bytes(self, shape: Shape, dtype: np.dtype) -> int:
        """The size of the bias and the mask."""
        given = sum(getattr(value, "nbytes", 0) for name, value in self.given if name in ("bias", "mask"))
        per_pair = (shape.heads * dtype.itemsize if self.bias else 0) + (1 if self.mask or self.causal_mask else 0)
        return given + shape.q_len * shape.kv_len * per_pair

    def options(self, device: str) -> dict[str, Any]:
        """The options with their arrays on `device`, less the random bias and mask, which are large."""
        library, options = arrays.library(device), {}
        for name, value in self.given:
            is_array = arrays.is_array(value) and np.ndim(value) > 0
            options[name] = library.asarray(arrays.to_numpy(arrays.as_array(name, value))) if is_array else value
        return options

    def pair_options(self, shape: Shape, dtype: np.dtype, causal: bool, device: str) -> dict[str, Any]:
        """The bias, the mask and the indices that it makes itself."""
        library = arrays.library(device)
        generator, pairs, options = library.random.default_rng(1), (shape.q_len, shape.kv_len), {}
        if self.bias:
            options["bias"] = library.empty((shape.heads, *pairs), dtype)
            for head in options["bias"]:
                head[...] = generator.standard_normal(pairs, dtype=np.float32).astype(dtype)
        if self.mask:
            options["mask"] = generator.random(pairs, dtype=np.float32) < 0.9
        if self.causal_mask:
            options["mask"] = library.tri(*pairs, shape.kv_len - shape.q_len, bool)
        if self.indices:
            options |= {"indices": self.indices.draw(shape, causal, device), "index_block": self.indices.block}
        return options


NO_EXTRAS = Extras()


def _label(name: str, value: Any) -> str:
    if callable(value):
        return f"{name} {getattr(value, '__name__', '')}".strip()
    return f"{name} {value}" if isinstance(value, (int, float, str, tuple)) else name


def alibi_slopes(heads: int) -> np.ndarray:
    return np.exp2(-8 * np.arange(1, heads + 1) / heads, dtype=np.float32)


def split_variant(spelling: str) -> tuple[str, str]:
    """FILE.py:FUNCTION as the file and the function's name."""
    file, _, name = spelling.rpartition(":")
    if not Path(file).is_file():
        raise ValueError(f"--variant must be FILE.py:FUNCTION, with a file that exists; got {spelling}")
    return file, name


def load_function(spelling: str) -> tuple[str, str, Any]:
    """Runs FILE.py. Gives FUNCTION's name, its option ("mask_mod" or "score_mod", by its arguments), and itself."""
    file, name = split_variant(spelling)
    try:
        function = runpy.run_path(file).get(name)
    except Exception as error:
        raise ValueError(f"running {file} raised {type(error).__name__}: {error}") from error
    if not callable(function):
        raise ValueError(f"{file} has no function {name!r}")
    required = sum(each.default is each.empty for each in inspect.signature(function).parameters.values())
    if required not in (4, 5):
        raise ValueError(f"{name} must take (b, h, q_pos, kv_pos) for a mask_mod, or score and those for a score_mod")
    return name, "mask_mod" if required == 4 else "score_mod", function
