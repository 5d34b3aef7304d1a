"""Forward-mode derivatives on real activations: which of q, k and v suffers most from 8 bits?

Each one's rounding error is used as a tangent. The Jacobian-vector product then predicts how the result moves, which
is compared with how it really does. It needs `pip install '.[models]'`.
"""

from pydoc_data.topics import topics

import numpy as np
from tokenizers import Tokenizer

import attnkit

NAME, LAYER, TOKENS = "openai-community/gpt2", 6, 1024

ids = Tokenizer.from_pretrained(NAME).encode(topics["execmodel"]).ids[:TOKENS]  # some pages of Python's manual
inputs = attnkit.nn.load_gpt2(NAME).qkv([ids], LAYER)

for which, name in enumerate("qkv"):
    step = np.abs(inputs[which]).max(-1, keepdims=True) / 127
    rounded, tangents = list(inputs), [None] * 3
    rounded[which] = np.round(inputs[which] / step) * step
    tangents[which] = rounded[which] - inputs[which]

    out, predicted = attnkit.attention_jvp(inputs, tangents, causal=True)
    real = attnkit.attention(*rounded, causal=True) - out
    moves, misses = (np.linalg.norm(x) / np.linalg.norm(out) for x in (real, real - predicted))
    print(f"{name} in int8 moves the result by {moves:.3%}; the tangent predicts that to within {misses:.3%}")
