"""The kernels in notebooks/kernels. Each is a whole draft with one gap, which the student fills."""

import textwrap

from course.excerpts import ANSWER, KERNELS, Notes, Source, read


def exercise(file: str, notes: Notes | None = None) -> Source:
    """The whole kernel, with its gap."""
    name, text = read(file)
    return Source(name, text.splitlines(), notes or {})


def answer(file: str) -> str:
    """Our own code for the gap."""
    ((_, code),) = ANSWER.findall((KERNELS / file).read_text("utf-8"))
    return textwrap.dedent(code)


def completed(file: str, code: str) -> str:
    """The kernel's text with `code` in the gap."""
    if not isinstance(code, str):
        raise TypeError(f"the code for {file} must be a string of CUDA, got {code!r}")
    lines = textwrap.dedent(code).strip("\n") + "\n"
    return ANSWER.sub(lambda gap: textwrap.indent(lines, gap[1]), (KERNELS / file).read_text("utf-8"))
