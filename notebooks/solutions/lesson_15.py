"""The answers to lesson 15. In its notebook, `%run -i solutions/lesson_15.py` puts them in place of yours."""

from course import answer

MY_CODE = answer("from_nothing.cu")


def kv_head_of(head: int, heads: int, kv_heads: int) -> int:
    return head // (heads // kv_heads)
