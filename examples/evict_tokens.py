"""Statistics of the weights on real activations: find the attention sinks, then evict most of a cache.

As in SnapKV, the prompt's last queries vote for the tokens that each head keeps. The queries that follow are then
compared with those on the whole cache. It needs `pip install '.[models]'`.
"""

from pydoc_data.topics import topics

import numpy as np
from tokenizers import Tokenizer

import attnkit

NAME, LAYER, PROMPT, NEW, VOTERS, KEPT = "openai-community/gpt2", 6, 1000, 8, 32, 250

ids = Tokenizer.from_pretrained(NAME).encode(topics["execmodel"]).ids[: PROMPT + NEW]  # some pages of Python's manual
q, k, v = attnkit.nn.load_gpt2(NAME).qkv([ids], LAYER)

stats = attnkit.attention_stats(q, k, causal=True)
for head, (mass, entropy) in enumerate(zip(stats.key_mass[0], stats.entropy[0], strict=True)):
    print(f"head {head:2}: {mass[0] / len(ids):3.0%} of the weight on token 0, entropy {entropy.mean():.1f} nats")

cache = attnkit.KVCache(sequences=3, kv_heads=k.shape[1], dim=k.shape[3], max_length=len(ids))
cache.append(k[:, :, :PROMPT], v[:, :, :PROMPT], sequences=[0])
cache.fork(0, 1)
cache.fork(0, 2)

votes = cache.stats(q[:, :, PROMPT - VOTERS : PROMPT], sequences=[0]).key_mass[0, :, :PROMPT]
votes[:, -VOTERS:] = np.inf  # the voters always stay
cache.keep(1, np.sort(np.argsort(votes)[:, -KEPT:]))
cache.keep(2, [0, *range(PROMPT - KEPT + 1, PROMPT)])

q, k, v = (np.repeat(x[:, :, PROMPT:], 3, axis=0) for x in (q, k, v))
cache.append(k, v)
whole, *evicted = cache.attend(q)
for policy, out in zip(("by key mass", "the first and the latest"), evicted, strict=True):
    print(f"{KEPT} of {PROMPT} tokens, {policy}: error {np.linalg.norm(out - whole) / np.linalg.norm(whole):.3f}")
