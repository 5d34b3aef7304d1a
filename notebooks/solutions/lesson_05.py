"""Answers for lesson 5. In its notebook, `%run -i solutions/lesson_05.py` puts them in place of yours.

Each is in its file in notebooks/kernels, after `// BEGIN ANSWER`. Print one to read it.
"""

from course import answer

ONLINE_SOFTMAX = answer("online_softmax.cu")
THREAD_TILE = answer("thread_tile.cu")
KV_END = answer("causal_bound.cu")
