"""What an architecture must say about itself."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from attnkit.core.checks import check_integer
from attnkit.core.layers import Heads
from attnkit.device.arrays import Array
from attnkit.nn.layers.block import Block
from attnkit.nn.layers.norms import Norm

MAX_WEIGHTS, MAX_LAYERS = 2**34, 2**10
HEAD = "lm_head.weight"  # without it, the embedding gives the logits too
Read = Callable[[str], Array]  # gives the weight of that name, checked and on the device


class Body(NamedTuple):
    """All of a model but its embedding and head."""

    blocks: list[Block]
    final_norm: Norm
    position_embedding: Array | None = None


class Architecture(ABC):
    """A frozen dataclass of sizes. Its weights have the names that they have in a checkpoint, less `PREFIX`."""

    PREFIX: ClassVar[str]
    EMBEDDING: ClassVar[str]
    BLOCKS: ClassVar[str]  # block i's weights are under f"{BLOCKS}.{i}."
    IS_TIED: ClassVar[bool]  # if config.json does not say

    vocab_size: int
    context: int
    width: int
    layers: int

    @classmethod
    @abstractmethod
    def from_saved(cls, saved: Mapping[str, Any]) -> Self:
        """The configuration of a checkpoint. It raises ValueError for a setting that is not implemented.

        Args:
            saved: The contents of its config.json.
        """

    @property
    @abstractmethod
    def attention_heads(self) -> Heads:
        """The `heads`, `kv_heads` and `dim` of each attention layer."""

    @abstractmethod
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each weight that the model needs, by its name."""

    @abstractmethod
    def build(self, read: Read) -> Body:
        """Makes the blocks, the final norm and any position embedding. `Transformer` calls this.

        Args:
            read: A function that gives a weight by its name, checked and on the model's device.
        """

    def weight_count(self) -> int:
        """The number of parameters, which is that of the elements in `weight_shapes`."""
        return sum(map(math.prod, self.weight_shapes().values()))

    def random_weights(self, seed: int, dtype: Any = np.float32) -> dict[str, np.ndarray]:
        """Random weights by name, with a standard deviation of 0.02. The norms' gains have a mean of 1, and the rest 0.

        Args:
            seed: The seed for NumPy's generator.
            dtype: The dtype of the arrays.
        """
        generator, weights = np.random.default_rng(seed), {}
        for name, shape in self.weight_shapes().items():
            is_gain = len(shape) == 1 and name.endswith("weight")
            weights[name] = (0.02 * generator.standard_normal(shape, np.float32) + is_gain).astype(dtype, copy=False)
        return weights

    def _check_sizes(self, *names: str) -> None:
        for name in ("vocab_size", "context", "width", "layers", *names):
            most = MAX_LAYERS if name == "layers" else 2**24
            object.__setattr__(self, name, check_integer(name, getattr(self, name), 1, most))

    def _check_weight_count(self) -> None:
        if (count := self.weight_count()) > MAX_WEIGHTS:
            raise ValueError(f"these sizes make {count:,} weights, and the limit is {MAX_WEIGHTS:,}")
