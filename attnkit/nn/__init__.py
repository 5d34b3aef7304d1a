"""Language models on attnkit's kernels: GPT-2 and the Llama family, for inference."""

from attnkit.cache.model_cache import Cache
from attnkit.nn.layers.attention import MultiHeadAttention
from attnkit.nn.layers.block import Block
from attnkit.nn.layers.mlp import MLP
from attnkit.nn.layers.norms import LayerNorm
from attnkit.nn.loading import load, load_gpt2
from attnkit.nn.models.gpt2 import Config
from attnkit.nn.transformer import Transformer

__all__ = ["MLP", "Block", "Cache", "Config", "LayerNorm", "MultiHeadAttention", "Transformer", "load", "load_gpt2"]
