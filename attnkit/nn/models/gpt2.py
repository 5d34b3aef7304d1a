"""GPT-2: learned positions, LayerNorm and GELU. Its checkpoints store a matrix as (inputs, outputs)."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from attnkit.core.layers import Heads
from attnkit.device.arrays import Array
from attnkit.nn.layers.attention import MultiHeadAttention, check_heads
from attnkit.nn.layers.block import Block
from attnkit.nn.layers.mlp import MLP, check_gelu
from attnkit.nn.layers.norms import LayerNorm, check_eps
from attnkit.nn.models.base import Architecture, Body, Read

# The spellings of each field. Where a file has two, the last wins, as in transformers.
_FIELDS = {
    "vocab_size": ("vocab_size",),
    "context": ("n_positions", "max_position_embeddings"),
    "width": ("n_embd", "hidden_size"),
    "layers": ("n_layer", "num_hidden_layers"),
    "heads": ("n_head", "num_attention_heads"),
    "mlp_width": ("n_inner",),
    "eps": ("layer_norm_epsilon",),
}
_GELUS = dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"), "tanh")
_GELUS |= dict.fromkeys(("gelu", "gelu_python"), "exact")
# Any other value of these would give other logits.
_REQUIRED = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False}


@dataclass(frozen=True, kw_only=True)
class Config(Architecture):
    """The sizes of a GPT-2, given as keywords. The defaults are those of GPT-2 small.

    Attributes:
        vocab_size: The number of tokens in the vocabulary.
        context: The most tokens of a sequence.
        width: The hidden size.
        layers: The number of transformer blocks.
        heads: The number of attention heads, which must divide `width`.
        mlp_width: The MLP's hidden size, or None for four times `width`.
        gelu: "tanh" for GELU's tanh approximation, or "exact".
        eps: What LayerNorm adds to the variance.

    Examples:
        >>> from attnkit import nn
        >>> nn.Config().weight_count()
        124439808
        >>> nn.Config(width=64, heads=4).weight_shapes()["h.0.attn.c_attn.weight"]
        (64, 192)
    """

    PREFIX, EMBEDDING, BLOCKS, IS_TIED = "transformer.", "wte.weight", "h", True

    vocab_size: int = 50257
    context: int = 1024
    width: int = 768
    layers: int = 12
    heads: int = 12
    mlp_width: int | None = None
    gelu: str = "tanh"
    eps: float = 1e-5

    def __post_init__(self) -> None:
        self._check_sizes("heads", *(() if self.mlp_width is None else ("mlp_width",)))
        object.__setattr__(self, "eps", check_eps(self.eps))
        check_heads(self.heads, self.width)
        check_gelu(self.gelu)
        self._check_weight_count()

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any]) -> Self:
        for name, value in _REQUIRED.items():
            if saved.get(name, value) != value:
                raise ValueError(f"{name} must be {json.dumps(value)}")
        if (activation := saved.get("activation_function", "gelu_new")) not in _GELUS:
            raise ValueError(f"activation_function must be one of {', '.join(_GELUS)}; got {activation!r}")
        fields = {ours: saved[name] for ours, spellings in _FIELDS.items() for name in spellings if name in saved}
        return cls(gelu=_GELUS[activation], **fields)

    @property
    def attention_heads(self) -> Heads:
        return Heads(self.heads, self.heads, self.width // self.heads)

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        width, hidden = self.width, self.mlp_width or 4 * self.width
        of_block = {
            "ln_1": (width,),
            "attn.c_attn": (width, 3 * width),
            "attn.c_proj": (width, width),
            "ln_2": (width,),
            "mlp.c_fc": (width, hidden),
            "mlp.c_proj": (hidden, width),
        }
        with_bias = {f"h.{i}.{name}": shape for i in range(self.layers) for name, shape in of_block.items()}
        shapes: dict[str, tuple[int, ...]] = {
            "wte.weight": (self.vocab_size, width),
            "wpe.weight": (self.context, width),
        }
        for name, shape in (*with_bias.items(), ("ln_f", (width,))):
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
        return shapes

    def build(self, read: Read) -> Body:
        def weights_of(*names: str) -> list[Array]:
            return [read(f"{name}.{kind}") for name in names for kind in ("weight", "bias")]

        blocks = [
            Block(
                LayerNorm(*weights_of(f"h.{i}.ln_1"), eps=self.eps),
                MultiHeadAttention(*weights_of(f"h.{i}.attn.c_attn", f"h.{i}.attn.c_proj"), heads=self.heads),
                LayerNorm(*weights_of(f"h.{i}.ln_2"), eps=self.eps),
                MLP(*weights_of(f"h.{i}.mlp.c_fc", f"h.{i}.mlp.c_proj"), gelu=self.gelu),
            )
            for i in range(self.layers)
        ]
        return Body(blocks, LayerNorm(*weights_of("ln_f"), eps=self.eps), read("wpe.weight"))
