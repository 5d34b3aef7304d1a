"""A transformer on attnkit's kernels, and GPT-2's weights for it."""

from attnkit.nn.config import Config
from attnkit.nn.gpt2 import load_gpt2
from attnkit.nn.layers import MLP, Block, LayerNorm, MultiHeadAttention
from attnkit.nn.transformer import Transformer

__all__ = ["MLP", "Block", "Config", "LayerNorm", "MultiHeadAttention", "Transformer", "load_gpt2"]
