"""Choose each next token from its logits."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from attnkit.checks import check_integer, check_number


def chooser(temperature: Any, top_k: Any, seed: Any) -> Callable[[np.ndarray], np.ndarray]:
    """It takes (batch, vocab_size) and gives (batch,)."""
    if not 0 <= (temperature := check_number("temperature", temperature)) < math.inf:
        raise ValueError(f"temperature must be finite and at least 0, got {temperature}")
    if top_k is not None:
        top_k = check_integer("top_k", top_k, 1, 2**31)
    if (seed is None) != (temperature == 0) or (top_k and not temperature):
        raise ValueError("sampling needs both a temperature above 0 and a seed; without them, generation is greedy")
    generator = None if seed is None else np.random.default_rng(check_integer("seed", seed, 0, 2**64 - 1))

    def choose(logits: np.ndarray) -> np.ndarray:
        if not np.isfinite(logits).all():
            raise FloatingPointError("the logits hold NaN or infinity, so no token can be chosen")
        if generator is None:
            return logits.argmax(-1)
        logits = logits.astype(np.float64)
        with np.errstate(over="ignore"):
            weights = np.exp((logits - logits.max(-1, keepdims=True)) / temperature)
        if top_k and top_k < logits.shape[-1]:
            weights[logits < np.partition(logits, -top_k)[:, -top_k, None]] = 0
        # One uniform number for each sequence and step, looked up in the running sum in the tokens' own order.
        running = weights.cumsum(-1)
        return (running <= generator.random((len(logits), 1)) * running[:, -1:]).sum(-1)

    return choose
