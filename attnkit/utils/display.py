"""Results that show themselves: as text, through rich, and in a notebook."""

import base64
import io
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.box import Box
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from attnkit.utils import files
from attnkit.utils.printing import escaped, printable

if TYPE_CHECKING:
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

PLOT_FORMATS = {
    ".png": files.Kind("a PNG picture", files.starts_with(rb"\x89PNG")),
    ".svg": files.Kind("an SVG picture", files.starts_with(rb"(<[?!].*)?<svg\b")),
    ".pdf": files.Kind("a PDF file", files.starts_with(rb"%PDF-")),
}
FilePath = str | os.PathLike[str]
_MARKERS = "osD^v<>PX"
_RULE_UNDER_HEADINGS = Box("    \n    \n -- \n" + "    \n" * 5, ascii=True)  # ASCII, which every encoding has
_PAGE = '<pre style="font:12px/1.3 monospace;white-space:pre;overflow-x:auto">{code}</pre>'


class Shown(ABC):
    """The base of the workbench's results. One prints as text, in colour through `rich`, and as HTML in a notebook.

    Examples:
        >>> from attnkit import lab
        >>> found = lab.mask(256, causal=True)
        >>> isinstance(found, lab.Shown)
        True
        >>> print(found)
        Of 4 tiles of 128 x 128: 25% skipped, 50% masked pair by pair, 25% whole, with no masking
    """

    _width = 110  # in characters, where no terminal decides it

    @abstractmethod
    def _parts(self) -> Iterable[RenderableType]: ...

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        for segment in console.render(Group(*self._parts()), options):
            yield segment._replace(text=escaped(segment.text, options.encoding))

    def _recorded(self) -> Console:
        console = plain_console(file=io.StringIO(), width=self._width, record=True, force_jupyter=False)
        console.print(self)
        return console

    def __repr__(self) -> str:
        return printable("\n".join(line.rstrip() for line in self._recorded().export_text().rstrip().splitlines()))

    def _repr_html_(self) -> str:
        return self._recorded().export_html(inline_styles=True, code_format=_PAGE)


class Drawn(Shown):
    """A result with a picture, which a notebook shows under its text.

    Examples:
        >>> from pathlib import Path
        >>> from attnkit import lab
        >>> found = lab.mask(256, causal=True)
        >>> [axes.get_title() for axes in found.figure().axes]
        ['visible pairs', 'tiles of 128 x 128']
        >>> found.save("mask.png")
        >>> Path("mask.png").is_file()
        True
    """

    @abstractmethod
    def figure(self) -> "Figure":
        """A new matplotlib figure."""

    def save(self, path: FilePath) -> None:
        """Writes the picture to a file.

        Args:
            path: A name that ends in .png, .svg or .pdf. It replaces only a file of the same kind.
        """
        path = Path(path)
        files.check_writable(path, plot_kind(path))
        files.write_whole(path, self._encoded(path.suffix[1:].lower()))

    def _encoded(self, kind: str) -> bytes:
        picture = io.BytesIO()
        self.figure().savefig(picture, format=kind)
        return picture.getvalue()

    def _repr_html_(self) -> str:
        picture = base64.b64encode(self._encoded("png")).decode()
        return f'{super()._repr_html_()}<img style="max-width:100%" src="data:image/png;base64,{picture}">'


def plot_kind(path: Path) -> files.Kind:
    if path.suffix.lower() not in PLOT_FORMATS:
        raise ValueError(f"a plot's name must end in one of {', '.join(PLOT_FORMATS)}, got {path}")
    return PLOT_FORMATS[path.suffix.lower()]


def new_figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure  # slow to import

    return Figure(figsize=(width, height), dpi=130, layout="constrained")


def look_of(number: int) -> dict[str, Any]:
    """The style of one of a plot's lines, which differ in more than colour."""
    return {"color": f"C{number}", "marker": _MARKERS[number % len(_MARKERS)], "markersize": 5.5}


def plain_log_ticks(axis: "Axis") -> None:
    """Labels a log axis with plain numbers. Call it once the axis has its limits."""
    from matplotlib.ticker import LogLocator, NullFormatter

    low, high = axis.get_view_interval()
    if high < 300 * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(lambda value, _: f"{value:,g}")
    axis.set_minor_formatter(NullFormatter())


def literal(text: str) -> str:
    """Text escaped for matplotlib, which would read what stands between two dollar signs as mathematics.

    Nor can it draw the surrogates that stand for the undecodable bytes of a file's name.
    """
    return escaped(text, "utf-8").replace("$", r"\$")


def plain_console(**options: Any) -> Console:
    """A console that prints users' text as it is, with no markup."""
    return Console(markup=False, highlight=False, emoji=False, **options)


def table(headings: Iterable[str], rows: Iterable[Iterable[str | Text]], wrapping: int = 0) -> Table:
    """The first column names each row. Only the column `wrapping` gives way on a narrow screen."""
    made = Table(box=_RULE_UNDER_HEADINGS, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, 0, 0, 1))
    for i, heading in enumerate(headings):
        made.add_column(Text(heading), justify="right" if i else "left", overflow="fold", no_wrap=i != wrapping)
    for row in rows:
        made.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    return made


def digits(value: float) -> str:
    """Three significant digits, or all that stand before the point."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"
