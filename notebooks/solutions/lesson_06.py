"""Answers to lesson 6. In the notebook, `%run -i solutions/lesson_06.py` puts them in place of yours."""

from course import answer

LOAD_KEYS = answer("1_mma_sync.cu")
LDMATRIX = answer("2_ldmatrix.cu")
SWIZZLE = answer("3_swizzle.cu")
PIPELINE = answer("4_pipeline.cu")
