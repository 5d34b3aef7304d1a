"""What the emulator counted, by line of source."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from rich.console import RenderableType
from rich.text import Text

from attnkit.lab.results import access_pictures
from attnkit.lab.results.counted_roofline import CountedRoofline, Point
from attnkit.utils import display

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HEADINGS = (
    "global\nbytes",
    "sectors",
    "per\nrequest",
    "shared\nrequests",
    "bank\nconflicts",
    "barriers",
    "tensor\ncore",
)
# By a part of the opcode.
_UNITS = {"k32.": "8-bit wgmma", "wgmma": "wgmma", "mma": "mma.sync", "f64": "float64 cores"}
_MAX_PICTURES = 6


class Count(NamedTuple):
    """What the emulator counted on one line of source, or the sum over several.

    A request is one memory instruction of one warp, or one TMA copy.

    Attributes:
        global_requests: Requests to global memory.
        global_bytes: The bytes that the threads asked for in them.
        sectors: The 32-byte sectors that each of those requests touches, summed. Coalesced access touches fewest.
        shared_requests: Requests to shared memory.
        bank_conflicts: The extra passes that those requests need because their lanes meet in a bank.
        barriers: Arrivals at a barrier, counted once for each warp.
        tensor_instructions: Tensor-core instructions, counted once for each warp.
        flops: Floating-point operations.

    Examples:
        >>> from attnkit import lab
        >>> count = lab.Count(global_requests=1, global_bytes=128, sectors=32)
        >>> count.global_bytes / (32 * count.sectors)  # the share of the fetched bytes that was wanted
        0.125
    """

    global_requests: int = 0
    global_bytes: int = 0
    sectors: int = 0
    shared_requests: int = 0
    bank_conflicts: int = 0
    barriers: int = 0
    tensor_instructions: int = 0
    flops: int = 0

    @staticmethod
    def total(counts: Iterable["Count"]) -> "Count":
        """Adds up counts, field by field.

        Args:
            counts: Any number of them, such as some of the values of `Counts.lines`.

        Returns:
            Their sum.

        Examples:
            >>> from attnkit import lab
            >>> lab.Count.total([lab.Count(sectors=4), lab.Count(sectors=32)]).sectors
            36
        """
        return Count(*(int(sum(column)) for column in zip(*counts, strict=True)))


class _Kernel:
    """One kernel's counts, as they stand now."""

    def __init__(self, counters: Any) -> None:
        kernel, by_line = counters.kernel, dict[Any, list[Count]]()
        table = np.column_stack([counters.counts[name] for name in Count._fields])
        for pc in np.flatnonzero(table.any(1)):
            by_line.setdefault(kernel.own_line(kernel.instructions[pc].lines), []).append(Count(*table[pc]))
        self.name, self.file = kernel.name, kernel.short_name(kernel.file)
        self.lines = {(kernel.short_name(x.file), x.number): Count.total(by_line[x]) for x in sorted(by_line)}
        self.sources = {(file, n): "".join(kernel.source_of(file)[n - 1 : n]).strip() for file, n in self.lines}
        self.total = Count.total(self.lines.values())
        busiest = kernel.instructions[counters.counts["flops"].argmax()].opcode
        self.unit = next((unit for mark, unit in _UNITS.items() if mark in busiest), "float32 cores")
        self.accesses = []  # for each memory, a request of the instruction that costs most in all
        for is_shared, costs in ((False, counters.counts["sectors"]), (True, counters.counts["bank_conflicts"])):
            if pcs := [pc for pc, its_memory in counters.worst if its_memory == is_shared]:
                pc = max(pcs, key=lambda pc: (costs[pc], counters.counts["shared_requests"][pc]))
                line = kernel.own_line(kernel.instructions[pc].lines)
                place = f"{self.name}, {kernel.short_name(line.file)}:{line.number}"
                self.accesses.append((place, counters.worst[pc, is_shared]))


class Counts(display.Drawn):
    """What the emulator counted, as `lab.count` returns it. It prints as a table of source lines for each kernel.

    Attributes:
        total: The `Count` of everything that ran.
        kernels: A `Count` for each kernel, by its name.
        lines: A `Count` for each line of source, by `(file, line number)`.

    Examples:
        >>> from attnkit import lab
        >>> counts = lab.count("gpu.naive", seq_len=32, head_dim=8, num_heads=1)
        >>> list(counts.kernels)
        ['naive_scores', 'naive_softmax', 'naive_output']
        >>> counts.total.shared_requests  # this stage uses no shared memory
        0
    """

    _width = 180

    def __init__(self, sections: Mapping[tuple[str, str], Sequence[Any]], note: str = "") -> None:
        # `sections` has the emulator's `Counters` for each stage and workload.
        self._sections, self._note = {title: list(map(_Kernel, each)) for title, each in sections.items()}, note
        self._kernels = [kernel for section in self._sections.values() for kernel in section]
        self.total = Count.total(kernel.total for kernel in self._kernels)
        self.kernels: dict[str, Count] = _summed((kernel.name, kernel.total) for kernel in self._kernels)
        self.lines: dict[tuple[str, int], Count] = _summed(x for each in self._kernels for x in each.lines.items())

    def roofline(self) -> CountedRoofline:
        """Places each stage's counted FLOPs per byte on the roofline of an H100. Nothing is timed.

        Returns:
            A table and a picture, with `save(path)` and `figure()`.

        Raises:
            ValueError: If no arithmetic was counted.

        Examples:
            >>> from attnkit import lab
            >>> counts = lab.count("gpu.naive", seq_len=32, head_dim=8, num_heads=1)
            >>> counts.roofline().figure().axes[0].get_xlabel()
            'counted FLOPs per byte requested'
        """
        points = []
        for title, kernels in self._sections.items():
            if (total := Count.total(kernel.total for kernel in kernels)).flops and total.sectors:
                unit = max(kernels, key=lambda kernel: kernel.total.flops).unit
                points.append(Point(*title, unit, total.flops, total.sectors))
        return CountedRoofline(points, self._note)

    def _parts(self) -> Iterator[RenderableType]:
        if self._note:
            yield Text(self._note, style="dim")
        for (stage, workload), kernels in self._sections.items():
            yield Text(f"{stage} on {workload}", style="bold")
            for kernel in kernels:
                yield from (Text(f"{kernel.name}, in {kernel.file}"), _table(kernel), Text())

    def figure(self) -> "Figure":
        """Draws the sectors or banks that one warp touches, in each kernel's costliest memory instructions.

        Returns:
            A new matplotlib figure, with up to six panels.

        Examples:
            >>> from attnkit import lab
            >>> counts = lab.count("gpu.naive", seq_len=32, head_dim=8, num_heads=1)
            >>> len(counts.figure().axes)  # a request to global memory from each kernel
            3
        """
        return access_pictures.figure([each for kernel in self._kernels for each in kernel.accesses][:_MAX_PICTURES])


def _summed(pairs: Iterable[tuple[Any, Count]]) -> dict[Any, Count]:
    totals: dict[Any, Count] = {}
    for key, count in pairs:
        totals[key] = Count.total([totals.get(key, Count()), count])
    return totals


def _table(kernel: _Kernel) -> RenderableType:
    """It has only the columns and lines in which something was counted."""
    shown = [bool(cell) for cell in _cells(kernel.total)]
    rows: list[list[str | Text]] = []
    for (file, number), count in kernel.lines.items():
        if any(cells := _cells(count)):
            source = Text(kernel.sources[file, number], justify="left", overflow="crop", no_wrap=True)
            rows.append([str(number) if file == kernel.file else f"{file}:{number}", *compress(cells, shown), source])
    rows.append(["all", *compress(_cells(kernel.total), shown), ""])
    return display.table(["line", *compress(_HEADINGS, shown), ""], rows, wrapping=1 + sum(shown))


def _cells(count: Count) -> list[str]:
    def whole(value: int, is_shown: object) -> str:
        return f"{value:,}" if is_shown else ""

    per_request = f"{count.sectors / count.global_requests:.1f}" if count.global_requests else ""
    return [
        *(whole(value, count.global_requests) for value in (count.global_bytes, count.sectors)),
        per_request,
        *(whole(value, count.shared_requests) for value in (count.shared_requests, count.bank_conflicts)),
        *(whole(value, value) for value in (count.barriers, count.tensor_instructions)),
    ]
