"""Sample each next token from its logits. cuda_src/layers/sample.cu does the same on the GPU."""

import math
from typing import Any, NamedTuple

import numpy as np

from attnkit.core.checks import check_integer, check_number

NOT_FINITE = "the logits hold NaN or infinity, so no token can be chosen"
ALL_TOKENS = 2**31 - 1


class SamplingParams(NamedTuple):
    temperature: float  # 0 is greedy
    top_k: int
    top_p: float

    def sample(self, logits: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        """A token for each row of (batch, vocab_size), given a random number from 0 to 1 for each."""
        if not np.isfinite(logits).all():
            raise FloatingPointError(NOT_FINITE)
        if not self.temperature:
            return logits.argmax(-1)
        logits = logits.astype(np.float64)
        with np.errstate(over="ignore"):
            weights = np.exp((logits - logits.max(-1, keepdims=True)) / self.temperature)
        if self.top_k < logits.shape[-1]:
            weights[logits < np.partition(logits, -self.top_k)[:, -self.top_k, None]] = 0
        if self.top_p < 1:
            falling = np.sort(weights)[:, ::-1]
            running = falling.cumsum(-1)
            last = (running < self.top_p * running[:, -1:]).sum(-1, keepdims=True)
            weights[weights < np.take_along_axis(falling, last, -1)] = 0
        # The number is looked up in the running sum, in the tokens' own order.
        running = weights.cumsum(-1)
        return (running <= uniforms[:, None] * running[:, -1:]).sum(-1)


def check(temperature: Any, top_k: Any, top_p: Any, seed: Any) -> tuple[SamplingParams, int | None]:
    if not 0 <= (temperature := check_number("temperature", temperature)) < math.inf:
        raise ValueError(f"temperature must be finite and at least 0, got {temperature}")
    if top_k is not None:
        top_k = check_integer("top_k", top_k, 1, 2**31)
    if top_p is not None and not 0 < (top_p := check_number("top_p", top_p)) <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, got {top_p}")
    if (seed is None) != (temperature == 0) or ((top_k or top_p) and not temperature):
        raise ValueError("sampling needs both a temperature above 0 and a seed; without them, generation is greedy")
    params = SamplingParams(temperature, min(top_k or ALL_TOKENS, ALL_TOKENS), top_p or 1.0)
    return params, None if seed is None else check_integer("seed", seed, 0, 2**64 - 1)


def uniforms(seed: int, sequences: int, steps: int) -> np.ndarray:
    """The random numbers. Each sequence has a stream of its own, so they depend on neither of the two sizes."""
    return np.stack([np.random.Generator(np.random.PCG64(seed).jumped(i)).random(steps) for i in range(sequences)])
