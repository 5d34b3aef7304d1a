"""Rotary position embedding (RoPE) of q and k in place, after any RMSNorm of each head."""

import math

import numpy as np

from attnkit.core.layers import Heads, Rotary
from attnkit.cpu.intrinsics import jit


def apply(projected: np.ndarray, heads: Heads, rotary: Rotary, positions: np.ndarray | None) -> None:
    """`projected` is contiguous, (batch, length, columns). Without `positions`, they count from 0."""
    batch, length, _ = projected.shape
    positions = np.tile(np.arange(length), batch) if positions is None else positions.reshape(-1)
    _rotate(projected.reshape(batch * length, -1, heads.dim), heads.heads, heads.kv_heads, positions, *rotary)


@jit.kernel
def _rotate(
    tokens: np.ndarray,
    heads: int,
    kv_heads: int,
    positions: np.ndarray,
    turns: np.ndarray,
    scale: float,
    norms: np.ndarray | None,
    eps: float,
) -> None:
    half = len(turns)
    cosines, sines = np.empty(half, tokens.dtype), np.empty(half, tokens.dtype)
    for token in range(len(tokens)):
        for i in range(half):
            angle = 2 * math.pi * (positions[token] * turns[i] % 1)
            cosines[i], sines[i] = scale * math.cos(angle), scale * math.sin(angle)
        for head in range(heads + kv_heads):
            row = tokens[token, head]
            if norms is not None:
                squares = 0.0
                for x in row:
                    squares += np.float64(x) * x
                factor, weights = 1 / math.sqrt(squares / len(row) + eps), norms[int(head >= heads)]
                for i in range(len(row)):
                    row[i] *= factor * weights[i]
            for i in range(half):  # channel i is paired with channel i + half
                x, y = row[i], row[i + half]
                row[i], row[i + half] = x * cosines[i] - y * sines[i], y * cosines[i] + x * sines[i]
