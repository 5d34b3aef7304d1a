"""What a transformer's layers hand to their kernels, on either device. Their arrays have the accumulator's dtype."""

from typing import Literal, NamedTuple

from attnkit.device.arrays import Array

# The first two are forms of GELU. For SwiGLU a product's outputs are all the gates, and then all that they multiply.
Activation = Literal["tanh", "exact", "swiglu"] | None


class NormWeights(NamedTuple):
    weight: Array
    bias: Array | None  # None for RMSNorm, which does not subtract the mean either
    eps: float


class Rotary(NamedTuple):
    """Rotary position embedding (RoPE) of q and k, after any RMSNorm of each head."""

    turns: Array  # float64 (dim / 2): the frequency of each pair of channels, in turns for each position
    scale: float
    norms: Array | None = None  # (2, dim): the weights for q and for k
    eps: float = 0.0


class Heads(NamedTuple):
    """A projected token has the heads of q, of k and of v in turn."""

    heads: int
    kv_heads: int
    dim: int

    def split(self, projected: Array) -> tuple[Array, Array, Array]:
        """q, k and v, each (batch, length, heads, dim)."""
        keys, values = self.heads, self.heads + self.kv_heads
        parts = projected.reshape(*projected.shape[:2], values + self.kv_heads, self.dim)
        return parts[:, :, :keys], parts[:, :, keys:values], parts[:, :, values:]
