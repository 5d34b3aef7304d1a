"""The perplexity of a text that may be longer than the model's context."""

import math

import numpy as np

from attnkit.device import arrays
from attnkit.device.formats import acc_dtype
from attnkit.nn.network import Network

_LOGITS_AT_ONCE = 2**24


def perplexity(network: Network, ids: np.ndarray, context: int, stride: int) -> float:
    """Windows of `context` tokens start every `stride`. Each token is scored once, in the first that predicts it."""
    library, loss, scored = arrays.library(network.device), 0.0, 0
    rows = max(1, _LOGITS_AT_ONCE // network.config.vocab_size)
    for start in range(0, max(len(ids) - 1 - context, 0) + stride, stride):
        end = min(start + context, len(ids) - 1)
        hidden = network.hidden(ids[None, start:end])
        for first in range(scored, end, rows):
            logits = network.head(hidden[:, first - start :][:, :rows])[0].astype(acc_dtype(hidden.dtype), copy=False)
            logits -= logits.max(-1, keepdims=True)
            wanted = logits[library.arange(len(logits)), library.asarray(ids[first + 1 :][: len(logits)])]
            loss += float((np.log(np.exp(logits).sum(-1)) - wanted).sum(dtype=np.float64))
        scored = end
    if not math.isfinite(loss):
        raise FloatingPointError("the logits hold NaN or infinity")
    return float(np.exp(loss / scored))
