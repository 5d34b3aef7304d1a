"""Pieces of real source, highlighted, with numbered notes on the lines that matter."""

import html
import re
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_for_filename

import attnkit

PACKAGE, KERNELS = Path(attnkit.__file__).parent, Path(__file__).parents[1] / "kernels"
# A lesson's kernel holds the answer to its exercise, between two comments.
ANSWER = re.compile(r"^( *)// BEGIN ANSWER\n(.*?)^ *// END ANSWER\n", re.DOTALL | re.MULTILINE)
_GAP = "// YOUR CODE GOES HERE"
_BOX = "font:12px/1.35 monospace;white-space:pre;overflow-x:auto;padding:8px;color:#000;background:#f8f8f8"
_NUMBER = "color:#fff;background:#1f5fa8;border-radius:8px;padding:0 5px"

Notes = Mapping[str, str]  # a note for the line in which each key stands. Text between backticks is code.


@dataclass(frozen=True)
class Source:
    file: str
    lines: list[str]
    notes: Notes = field(default_factory=dict)

    def __post_init__(self) -> None:
        for key in self.notes:
            self._line_with(key)

    def _line_with(self, key: str) -> int:
        found = [number for number, line in enumerate(self.lines) if key in line]
        if len(found) != 1:
            raise ValueError(f"{key!r} must stand in one line of the excerpt of {self.file}, and is in {len(found)}")
        return found[0]

    def __repr__(self) -> str:
        return "\n".join(self.lines)

    def _repr_html_(self) -> str:
        lexer = get_lexer_for_filename(self.file, stripnl=False)
        rows = highlight(repr(self), lexer, HtmlFormatter(noclasses=True, nowrap=True)).splitlines()
        keys = sorted(self.notes, key=self._line_with)
        numbers = {self._line_with(key): number for number, key in enumerate(keys, 1)}
        for line, row in enumerate(rows):
            if line in numbers or _GAP in row:
                rows[line] = f'<span style="background:#fff3cd">{row}</span>'
            if keys:
                margin = f'<b style="{_NUMBER}">{numbers[line]}</b>' if line in numbers else ""
                rows[line] = f'<span style="display:inline-block;width:28px">{margin}</span>{rows[line]}'
        notes = "".join(f"<li>{with_code(self.notes[key])}</li>" for key in keys)
        return f"<i>{html.escape(self.file)}</i>{boxed(rows)}" + (f"<ol>{notes}</ol>" if notes else "")


def source(file: str | Path, start: str, notes: Notes | None = None) -> Source:
    """The function, struct or loop that begins with `start`, and the comment above it.

    `file` is a path in the package, such as "cpu/naive.py", or the name of a file in notebooks/kernels.
    """
    name, text = read(file)
    if (count := text.count(start)) != 1:
        raise ValueError(f"{start!r} must stand once in {name}, and stands {count} times")
    lines, first = text.splitlines(), text[: text.index(start)].count("\n")
    depth, end = _indent(lines[first]), first + 1
    # Blank lines, the end of a long signature and the preprocessor do not end a block.
    while end < len(lines) and (_indent(lines[end]) > depth or re.match(r"\s*$|\s*\)|#\w", lines[end])):
        end += 1
    end += end < len(lines) and lines[end].startswith(" " * depth + "}")
    while first and lines[first - 1].strip().startswith(("//", "# ", "@", "template")):
        first -= 1
    return Source(name, textwrap.dedent("\n".join(lines[first:end])).rstrip().splitlines(), notes or {})


def opening(file: str) -> Source:
    """The comment with which a file opens."""
    name, text = read(file)
    end = text.index('"""', 3) + 3 if file.endswith(".py") else text.index("\n#")
    return Source(name, text[:end].splitlines())


def read(file: str | Path) -> tuple[str, str]:
    """The name by which to show a file, and its text with a gap in place of any answer."""
    if isinstance(file, Path):
        name, path = file.name, file
    elif (KERNELS / file).is_file():
        name, path = f"notebooks/kernels/{file}", KERNELS / file
    else:
        name, path = f"attnkit/{file}", PACKAGE / file
    return name, ANSWER.sub(rf"\1{_GAP}\n", path.read_text("utf-8"))


def boxed(rows: list[str]) -> str:
    """Rows of HTML, in the look of a listing."""
    return f'<pre style="{_BOX}">' + "\n".join(rows) + "</pre>"


def with_code(text: str) -> str:
    """Text as HTML, with what stands between backticks as code."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(text))


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
