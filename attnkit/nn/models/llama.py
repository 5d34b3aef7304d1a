"""The Llama family: RoPE, RMSNorm, SwiGLU and grouped heads. Its checkpoints store a matrix as (outputs, inputs).

Mistral adds a sliding window, Qwen2 biases for q, k and v, and Qwen3 an RMSNorm of each head of q and k.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from attnkit.core.layers import Heads, Rotary
from attnkit.core.problem import MAX_V_DIM
from attnkit.device import arrays
from attnkit.device.arrays import Array
from attnkit.device.formats import acc_dtype
from attnkit.nn.layers.attention import Attention
from attnkit.nn.layers.block import Block
from attnkit.nn.layers.mlp import SwiGLU
from attnkit.nn.layers.norms import RMSNorm, check_eps
from attnkit.nn.models import llama_settings
from attnkit.nn.models.base import Architecture, Body, Read
from attnkit.nn.models.rope import Rope


@dataclass(frozen=True, kw_only=True)
class Llama(Architecture):
    PREFIX, EMBEDDING, BLOCKS, IS_TIED = "model.", "embed_tokens.weight", "layers", False

    vocab_size: int
    context: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    eps: float
    rope: Rope
    windows: tuple[int | None, ...]  # for each layer, the tokens that one may see, itself included
    biases: tuple[str, ...]  # the projections that have one
    has_head_norms: bool

    def __post_init__(self) -> None:
        self._check_sizes("heads", "kv_heads", "head_dim", "mlp_width")
        check_eps(self.eps)
        if self.heads % self.kv_heads:
            raise ValueError(f"the {self.kv_heads} key heads must divide the {self.heads} query heads")
        if self.head_dim % 2 or self.head_dim > MAX_V_DIM:
            raise ValueError(f"head_dim must be even and at most {MAX_V_DIM}, got {self.head_dim}")
        self._check_weight_count()

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any]) -> Self:
        return cls(**llama_settings.read(saved))

    @property
    def attention_heads(self) -> Heads:
        return Heads(self.heads, self.kv_heads, self.head_dim)

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        width, hidden, q, kv = self.width, self.mlp_width, self.heads * self.head_dim, self.kv_heads * self.head_dim
        matrices = {
            "self_attn": {"q": (q, width), "k": (kv, width), "v": (kv, width), "o": (width, q)},
            "mlp": {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)},
        }
        of_block: dict[str, tuple[int, ...]] = {f"{x}_layernorm.weight": (width,) for x in ("input", "post_attention")}
        of_block |= {f"self_attn.{x}_norm.weight": (self.head_dim,) for x in "qk" if self.has_head_norms}
        for layer, its_matrices in matrices.items():
            of_block |= {f"{layer}.{x}_proj.weight": shape for x, shape in its_matrices.items()}
            of_block |= {f"{layer}.{x}_proj.bias": shape[:1] for x, shape in its_matrices.items() if x in self.biases}
        of_blocks = {f"layers.{i}.{name}": shape for i in range(self.layers) for name, shape in of_block.items()}
        return {self.EMBEDDING: (self.vocab_size, width), **of_blocks, "norm.weight": (width,)}

    def build(self, read: Read) -> Body:
        def joined(layer: str, *names: str) -> tuple[Array, Array | None]:
            """Several projections as one product."""
            weight = np.concatenate([read(f"{layer}.{x}_proj.weight") for x in names]).T
            biases = [read(f"{layer}.{x}_proj.bias") for x in names if x in self.biases]
            return weight, np.concatenate(biases) if biases else None

        def attention(layer: str, window: int | None) -> Attention:
            rotary = Rotary(turns, self.rope.scale)
            if self.has_head_norms:
                norms = np.stack([read(f"{layer}.{x}_norm.weight") for x in "qk"])
                rotary = rotary._replace(norms=norms.astype(acc_dtype(norms.dtype)), eps=float(self.eps))
            weights = *joined(layer, "q", "k", "v"), *joined(layer, "o")
            return Attention(*weights, self.attention_heads, rotary, (window - 1, None) if window else None)

        last = read("norm.weight")
        turns = arrays.library(arrays.device_of(last)).asarray(self.rope.turns(self.head_dim))
        blocks = [
            Block(
                RMSNorm(read(f"layers.{i}.input_layernorm.weight"), self.eps),
                attention(f"layers.{i}.self_attn", window),
                RMSNorm(read(f"layers.{i}.post_attention_layernorm.weight"), self.eps),
                SwiGLU(*joined(f"layers.{i}.mlp", "gate", "up"), *joined(f"layers.{i}.mlp", "down")),
            )
            for i, window in enumerate(self.windows)
        ]
        return Body(blocks, RMSNorm(last, self.eps))
