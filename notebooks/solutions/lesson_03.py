"""Answers for lesson 3. In its notebook, `%run -i solutions/lesson_03.py` puts them in place of yours."""


def tasks_for(heads: int, q_len: int, lanes: int) -> list[tuple[int, int]]:
    return [(head, first) for first in reversed(range(0, q_len, lanes)) for head in range(heads)]
