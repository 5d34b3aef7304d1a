"""A small random model, and its float64 reference."""

import ml_dtypes
import numpy as np
import scipy

import attnkit
from attnkit import nn
from support.inputs import host
from support.params import F32

CONFIG = nn.Config(vocab_size=101, context=40, width=24, layers=2, heads=3, mlp_width=70)
WEIGHTS = {name: x if "ln_" in name else 10 * x for name, x in CONFIG.random_weights(1).items()}
IDS = np.random.default_rng(0).integers(0, 101, (2, 23))


def reference(ids, weights=WEIGHTS, **options):
    """The logits, and the last layer's q, k and v."""
    w = {name: x.astype(float) for name, x in weights.items()}

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def linear(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][ids] + w["wpe.weight"][: ids.shape[1]]
    for h in ("h.0", "h.1"):
        parts = np.split(linear(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn"), 3, -1)
        qkv = [np.stack(np.split(part, 3, -1), 1) for part in parts]
        heads = attnkit.reference.attention(*qkv, **{"causal": True} | options)
        x = x + linear(np.concatenate(heads.swapaxes(0, 1), -1), f"{h}.attn.c_proj")
        u = linear(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")
        x = x + linear(u * scipy.special.expit((8 / np.pi) ** 0.5 * (u + 0.044715 * u**3)), f"{h}.mlp.c_proj")
    return norm(x, "ln_f") @ w.get("lm_head.weight", w["wte.weight"]).T, qkv


def assert_near(found, wanted, dtype=F32):
    assert (found.dtype, found.shape) == (dtype, wanted.shape)
    assert (
        np.abs(host(found).astype(float) - wanted).max() <= 8 * float(ml_dtypes.finfo(dtype).eps) * np.abs(wanted).max()
    )
