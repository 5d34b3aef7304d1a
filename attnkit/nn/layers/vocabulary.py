"""The matrix that embeds the tokens, gives their logits, or does both."""

import numpy as np

from attnkit.device.arrays import Array
from attnkit.gpu.layers import embedding as gpu_embedding
from attnkit.nn.layers.base import Layer
from attnkit.nn.layers.linear import GpuLinear


class Vocabulary(Layer):
    """Its weight is (width, vocab_size). The hidden states are laid out, and none of the results is rounded."""

    def __init__(self, weight: Array) -> None:
        super().__init__("weight", weight, 2, False)
        self._matrix = self._linear("of_tokens", weight, None, weight.shape)

    def __call__(self, hidden: Array) -> Array:
        return self._matrix(hidden, self._plain)

    def embed(self, ids: Array, position_table: Array | None, positions: Array | None) -> tuple[Array, Array | None]:
        """The tokens' embeddings, and those of their positions if there is a table. By default these count from 0."""
        if isinstance(self._matrix, GpuLinear):
            return gpu_embedding.apply(self._matrix.transposed_weight, ids, position_table, positions)
        x = self._laid_out(self._matrix.columns(ids))
        if position_table is None:
            return x, None
        positions = np.arange(ids.shape[1]) if positions is None else positions
        return x, position_table.take(np.broadcast_to(positions, ids.shape), 0)
