"""The answer to lesson 13. In its notebook, `%run -i solutions/lesson_13.py` puts it in place of yours."""

from course import answer

MY_CODE = answer("gather_keys.cu")
