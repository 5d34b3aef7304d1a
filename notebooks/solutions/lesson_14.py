"""The answer to lesson 14. In its notebook, `%run -i solutions/lesson_14.py` puts it in place of yours."""

from course import answer

MY_CODE = answer("int8_scores.cu")
