"""Multi-head latent attention (MLA), as in DeepSeek V3, in its two forms. They give the same result.

Each token has one latent row of 576 columns for all heads: 512 from which keys and values are made, and 64 that carry
its position. With `--gpu` it uses CuPy and bfloat16.
"""

import importlib
import sys

import numpy as np
from ml_dtypes import bfloat16

import attnkit

HEADS, TOKENS, LATENT, POSITION, HEAD_DIM = 16, 200, 512, 64, 128
SCALE = (HEAD_DIM + POSITION) ** -0.5  # in both forms

device = "gpu" if "--gpu" in sys.argv else "cpu"
xp, dtype = (importlib.import_module("cupy"), bfloat16) if device == "gpu" else (np, np.float32)
generator = xp.random.default_rng(0)
q = generator.standard_normal((1, HEADS, TOKENS, HEAD_DIM + POSITION), np.float32)
rows = generator.standard_normal((1, 1, TOKENS, LATENT + POSITION), np.float32)
to_keys, to_values = generator.standard_normal((2, HEADS, LATENT, HEAD_DIM), np.float32) / LATENT**0.5

# Expanded, for the prompt: each head gets keys of 192 columns and values of 128. That takes the fewest operations.
positions = xp.broadcast_to(rows[..., LATENT:], (1, HEADS, TOKENS, POSITION))
k, v = xp.concatenate([rows[..., :LATENT] @ to_keys, positions], -1), rows[..., :LATENT] @ to_values
expanded = attnkit.attention(q.astype(dtype), k.astype(dtype), v.astype(dtype), causal=True, scale=SCALE)

# Absorbed, for decoding: the two matrices move to the query and to the result. The cache then holds only the latent
# rows, a ninth of the bytes at 16 heads, and every head attends to the same ones.
cache = attnkit.KVCache(1, 1, LATENT + POSITION, TOKENS, v_dim=LATENT, latent=True, dtype=dtype, device=device)
cache.append(rows.astype(dtype))
last = q[:, :, -1:]
absorbed_q = xp.concatenate([last[..., :HEAD_DIM] @ to_keys.swapaxes(1, 2), last[..., HEAD_DIM:]], -1)
absorbed = cache.attend(absorbed_q.astype(dtype), scale=SCALE).astype(np.float32) @ to_values

difference = float(abs(absorbed - expanded[:, :, -1:].astype(np.float32)).max())
print(f"For the last token, the two forms differ by at most {difference:.1e}.")
