"""The text that explains the benchmark's tables to someone who sees them for the first time."""

from collections.abc import Iterable, Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from attnkit.lab.results import names
from attnkit.lab.results.records import Result

_COLUMNS = {
    "useful GB/s": "the size of the inputs and the output, over the time",
    "traffic": "bytes to and from main memory, from a model of each stage. A fused kernel never stores its scores, "
    "and so moves far fewer",
    "extra memory": "the measured peak, beyond the inputs and the output",
    "error": "the largest difference from attention in float64. The limit is twice plain attention's error in this "
    "dtype, plus rounding",
}


def key(results: list[Result]) -> Iterator[RenderableType]:
    """What the rows and columns mean. A run with no rung in it, such as a language model's, has no key."""
    timed = [result for result in results if not result.skipped]
    if any(map(names.is_rung, timed)):
        yield from _section("Rows", {x.name: _meaning(x) for x in timed if names.idea(x)}.items())
        yield from _section("Columns", _COLUMNS.items())


def next_steps(devices: list[str]) -> Iterator[RenderableType]:
    rung, file = ("gpu.flash", "mine.cu") if "gpu" in devices else ("cpu.blocked", "mine.py")
    steps = {
        "--roofline": "what limits each stage",
        "--rivals": "compare with PyTorch, if you have it",
        "--seq_len 256 1024 4096 --plot a.png": "time and memory as the length grows",
        f"--copy {rung} {file}": "a stage's source, to edit and time",
        "--help": "masks, gradients, decoding and more",
    }
    yield from _section("Next, try python -m attnkit.bench with", steps.items())


def _meaning(result: Result) -> str:
    return names.idea(result) if result.kind == "stage" else f"{names.label(result)}: {names.idea(result)}"


def _section(title: str, entries: Iterable[tuple[str, str]]) -> Iterator[RenderableType]:
    grid = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
    grid.add_column(no_wrap=True)
    grid.add_column(max_width=80)
    for term, meaning in entries:
        grid.add_row(Text(term), Text(meaning))
    yield from (Text(title, style="bold"), grid, Text())
