"""The sizes of a transformer, and the weights that go with them."""

import math
from dataclasses import dataclass

import numpy as np

from attnkit.core.checks import check_integer, check_number
from attnkit.core.problem import MAX_V_DIM

MAX_WEIGHTS = 2**34
GELUS = ("tanh", "exact")
EMBEDDING, HEAD = "wte.weight", "lm_head.weight"  # without a head, the embedding gives the logits too


@dataclass(frozen=True, kw_only=True)
class Config:
    """A transformer's sizes, by default GPT-2 small's. `mlp_width` is four times `width` unless it is given."""

    vocab_size: int = 50257
    context: int = 1024
    width: int = 768
    layers: int = 12
    heads: int = 12
    mlp_width: int | None = None
    gelu: str = "tanh"
    eps: float = 1e-5

    def __post_init__(self) -> None:
        optional = () if self.mlp_width is None else ("mlp_width",)
        for name in ("vocab_size", "context", "width", "heads", *optional):
            object.__setattr__(self, name, check_integer(name, getattr(self, name), 1, 2**24))
        object.__setattr__(self, "layers", check_integer("layers", self.layers, 1, 2**10))
        object.__setattr__(self, "eps", check_eps(self.eps))
        check_heads(self.heads, self.width)
        check_gelu(self.gelu)
        if (count := sum(map(math.prod, weight_shapes(self).values()))) > MAX_WEIGHTS:
            raise ValueError(f"these sizes make {count:,} weights, and the limit is {MAX_WEIGHTS:,}")


def check_heads(heads: int, width: int) -> int:
    heads = check_integer("heads", heads, 1, width)
    if width % heads or width // heads > MAX_V_DIM:
        raise ValueError(f"heads must divide the width, {width}, into at most {MAX_V_DIM} each; got {heads}")
    return heads


def check_gelu(gelu: str) -> str:
    if gelu not in GELUS:
        raise ValueError(f"gelu must be 'tanh' or 'exact', got {gelu!r}")
    return gelu


def check_eps(eps: float) -> float:
    if not 0 < (eps := check_number("eps", eps)) < math.inf:
        raise ValueError(f"eps must be above 0 and finite, got {eps}")
    return eps


def weight_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """The shape of each weight, under GPT-2's names. A matrix is (inputs, outputs)."""
    width, hidden = config.width, config.mlp_width or 4 * config.width
    of_block = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, hidden),
        "mlp.c_proj": (hidden, width),
    }
    with_bias = {f"h.{i}.{name}": shape for i in range(config.layers) for name, shape in of_block.items()}
    shapes: dict[str, tuple[int, ...]] = {
        EMBEDDING: (config.vocab_size, width),
        "wpe.weight": (config.context, width),
    }
    for name, shape in (*with_bias.items(), ("ln_f", (width,))):
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return shapes


def random_weights(config: Config, seed: int) -> dict[str, np.ndarray]:
    generator = np.random.default_rng(seed)
    weights = {name: 0.02 * generator.standard_normal(x, np.float32) for name, x in weight_shapes(config).items()}
    return {name: x + 1 if "ln_" in name and name.endswith("weight") else x for name, x in weights.items()}
