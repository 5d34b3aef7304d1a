"""Sparse attention on real activations: how much error buys how much speed?

It takes q, k and v from one layer of GPT-2, keeps each block of queries' top blocks of keys, and compares the result
with dense attention. It needs `pip install '.[models]'`, and saves its plot as sparse_attention.png.
"""

import timeit
from collections.abc import Callable
from pydoc_data.topics import topics

import matplotlib.pyplot as plt
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import attnkit

NAME, LAYER, TOKENS = "openai-community/gpt2", 6, 1024
BLOCKS = (64, 64), (32, 32)

tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
ids = tokenizer.encode(topics["execmodel"]).ids[:TOKENS]  # some pages of Python's manual
q, k, v = attnkit.nn.load_gpt2(NAME).qkv([ids], LAYER)


def dense() -> np.ndarray:
    return attnkit.attention(q, k, v, causal=True)


def sparse(block: tuple[int, int], count: int) -> np.ndarray:
    chosen = attnkit.top_blocks(q, k, count, index_block=block, causal=True)
    return attnkit.attention(q, k, v, indices=chosen, index_block=block, causal=True)


def seconds(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, number=1, repeat=9))


exact, dense_seconds = dense(), seconds(dense)
for block in BLOCKS:
    counts = [keys // block[1] for keys in (128, 192, 256, 384, 512, TOKENS)]
    errors = [np.linalg.norm(sparse(block, count) - exact) / np.linalg.norm(exact) for count in counts]
    speeds = [dense_seconds / seconds(lambda: sparse(block, count)) for count in counts]  # noqa: B023
    for count, error, speed in zip(counts, errors, speeds, strict=True):
        print(f"{count:2} blocks of {block[0]} x {block[1]}: error {error:.3f}, {speed:.2f}x the speed of dense")
    plt.plot(speeds, errors, "o-", label=f"blocks of {block[0]} x {block[1]}")

plt.xlabel("speed over dense attention, with the choosing included")
plt.ylabel("relative error of the result")
plt.legend()
plt.savefig("sparse_attention.png")
