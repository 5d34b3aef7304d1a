"""Answers for lesson 4. In its notebook, `%run -i solutions/lesson_04.py` puts them in place of yours.

Each is in its file in notebooks/kernels, after `// BEGIN ANSWER`. Print one to read it.
"""

from course import answer

DOT_PRODUCT = answer("dot_product.cu")
WARP_MAX = answer("warp_per_query.cu")
SHARED_TILE = answer("shared_tile.cu")
COPY = answer("coalesced_copy.cu")
DECLARATION = answer("padded_tile.cu")
