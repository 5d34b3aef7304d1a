"""The answer to lesson 12. In its notebook, `%run -i solutions/lesson_12.py` puts it in place of yours."""

from course import answer

MY_CODE = answer("wide_rows.cu")
