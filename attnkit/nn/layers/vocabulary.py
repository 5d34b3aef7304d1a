"""The matrix that embeds the tokens, gives their logits, or does both."""

from attnkit.device.arrays import Array
from attnkit.nn.layers.base import Layer


class Vocabulary(Layer):
    """Its weight is (width, vocab_size). The hidden states are laid out, and none of the results is rounded."""

    def __init__(self, weight: Array) -> None:
        super().__init__("weight", weight, 2, False)
        self._matrix = self._linear("of_tokens", weight, None, weight.shape)

    def __call__(self, hidden: Array) -> Array:
        return self._matrix(hidden, self._plain)

    def embed(self, ids: Array) -> Array:
        return self._laid_out(self._matrix.columns(ids))
