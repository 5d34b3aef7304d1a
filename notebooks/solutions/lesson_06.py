"""Answers to lesson 6. In the notebook, `%run -i solutions/lesson_06.py` puts them in place of yours."""

from course import answer

LOAD_KEYS = answer("1_mma_sync.cu")
SWIZZLE = answer("2_swizzle.cu")
LDMATRIX = answer("3_ldmatrix.cu")
PIPELINE = answer("4_pipeline.cu")
