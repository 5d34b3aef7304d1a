"""The emulator's counted operations per byte, on the roofline of an H100. Nothing here is timed."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from rich.console import RenderableType
from rich.text import Text

from attnkit.lab.results import roofline
from attnkit.lab.results.records import Peaks, grouped
from attnkit.utils import display

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# As measured on an NVIDIA H100 80GB HBM3, and saved in tests/fixtures/h100_ladder.json.
# The last two peaks are NVIDIA's figures.
H100_FLOPS_PER_SECOND = {
    "float32 cores": 65.26e12,
    "mma.sync": 628.5e12,
    "wgmma": 980.3e12,
    "8-bit wgmma": 1979e12,
    "float64 cores": 34e12,
}
H100_BYTES_PER_SECOND = 3.180e12
_SECTOR = 32
_HEADINGS = "stage", "unit", "FLOPs", "bytes in\nsectors", "FLOPs\n/byte", "ridge", "side"
_FOOTNOTE = (
    "No speed was measured. The bytes are all that the warps request. The caches serve many of them, so against main "
    "memory alone a kernel lies further to the right."
)


class Point(NamedTuple):
    stage: str
    workload: str
    unit: str
    flops: int
    sectors: int

    @property
    def intensity(self) -> float:
        return self.flops / (self.sectors * _SECTOR)

    @property
    def ridge(self) -> float:
        """The intensity at which memory stops being the limit."""
        return H100_FLOPS_PER_SECOND[self.unit] / H100_BYTES_PER_SECOND


class CountedRoofline(display.Drawn):
    def __init__(self, points: list[Point], note: str) -> None:
        if not points:
            raise ValueError("no arithmetic was counted, so there is no roofline")
        self._points, self._note = points, note

    def _parts(self) -> Iterator[RenderableType]:
        yield Text(f"On the saved roofline of an H100. {self._note}".strip(), style="bold")
        for workload, points in grouped(self._points, lambda point: point.workload).items():
            yield from (Text(workload), display.table(_HEADINGS, map(_row, points)), Text())
        yield Text(_FOOTNOTE)

    def figure(self) -> "Figure":
        figure = display.new_figure(8, 5)
        axes, units = figure.subplots(), dict.fromkeys(point.unit for point in self._points)
        peaks = [Peaks(unit, H100_FLOPS_PER_SECOND[unit], H100_BYTES_PER_SECOND, 0, 0) for unit in units]
        roofline.draw_roofs(axes, peaks, [point.intensity for point in self._points], "gpu")
        for number, point in enumerate(self._points):
            label = display.literal(f"{point.stage} on {point.workload}: {display.digits(point.intensity)}")
            axes.axvline(point.intensity, color=f"C{number}", linestyle="dashed", label=label)
        figure.legend(loc="outside lower center", frameon=False, fontsize=8)
        axes.set_xlabel("counted FLOPs per byte requested")
        axes.set_title("The saved roofline of an H100; no speed was measured", size=10)
        for axis in (axes.xaxis, axes.yaxis):
            display.plain_log_ticks(axis)
        return figure


def _row(point: Point) -> list[str]:
    counts = f"{point.flops:,}", f"{point.sectors * _SECTOR:,}"
    side = "memory" if point.intensity < point.ridge else "compute"
    return [point.stage, point.unit, *counts, *map(display.digits, (point.intensity, point.ridge)), side]
