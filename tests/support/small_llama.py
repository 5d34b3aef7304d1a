"""A small random model with every feature of the Llama family, and its float64 reference."""

import numpy as np
import scipy

import attnkit
from attnkit.nn.models.llama import Llama

SAVED = {
    "model_type": "qwen3",
    "vocab_size": 101,
    "hidden_size": 40,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 300,
    "rope_scaling": {"type": "linear", "factor": 2},
    "attention_bias": True,
    "use_sliding_window": True,
    "sliding_window": 6,
    "max_window_layers": 1,
    "tie_word_embeddings": True,
}
CONFIG = Llama.from_saved(SAVED)
WEIGHTS = {name: x**9 if "norm" in name else 5 * x for name, x in CONFIG.random_weights(1).items()}
IDS = np.random.default_rng(0).integers(0, 101, (2, 23))


def rounded(dtype):
    return {name: x.astype(dtype) for name, x in WEIGHTS.items()}


def reference(ids, weights=WEIGHTS, by_layer=({}, {})):
    """The logits, and the last layer's q, k and v."""
    w, ids = {name: x.astype(float) for name, x in weights.items()}, np.asarray(ids)

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w[f"{name}.weight"]

    def linear(x, name):
        return x @ w[f"{name}_proj.weight"].T + w.get(f"{name}_proj.bias", 0)

    def rotated(x):
        turned = (x[..., :8] + 1j * x[..., 8:]) * np.exp(
            0.5j * np.outer(range(ids.shape[1]), 1e-4 ** (np.arange(8) / 8))
        )
        return np.concatenate([turned.real, turned.imag], -1)

    x = w["embed_tokens.weight"][ids]
    for layer, window, options in zip(("layers.0", "layers.1"), (None, (5, 0)), by_layer, strict=True):
        h, attention = norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn"
        q, k, v = (linear(h, f"{attention}.{name}").reshape(*ids.shape, -1, 16).swapaxes(1, 2) for name in "qkv")
        q, k = rotated(norm(q, f"{attention}.q_norm")), rotated(norm(k, f"{attention}.k_norm"))
        heads = attnkit.reference.attention(q, k, v, **{"causal": True, "window": window} | options)
        x = x + linear(heads.swapaxes(1, 2).reshape(*ids.shape, -1), f"{attention}.o")
        gate, up = (linear(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp.{n}") for n in ("gate", "up"))
        x = x + linear(gate * scipy.special.expit(gate) * up, f"{layer}.mlp.down")
    return norm(x, "norm") @ w["embed_tokens.weight"].T, (q, k, v)
