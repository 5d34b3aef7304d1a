"""The roofline: each result at its modelled operations per byte, under the peaks measured beside it."""

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, NamedTuple

from rich.console import RenderableType
from rich.text import Text

from attnkit.lab.results import names, tables
from attnkit.lab.results.plots import RATE_UNITS, Cases, Plot, title
from attnkit.lab.results.records import Peaks, Result, grouped, marked
from attnkit.utils import display
from attnkit.utils.display import digits

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_HEADINGS = "stage", "unit", "FLOPs\n/byte", "GFLOP/s", "ceiling", "share", "bound\nby"
_CEILING = (
    "ceiling: the GFLOP/s at which the unit or main memory, whichever comes first, would be at its measured peak. "
    "The bytes are modelled."
)
_OF_RIVALS = "A rival is held against the fastest unit for its dtype, which it may not use."
_LAUNCH = "launch: most of the time goes on making the call. Try a larger size."
# What to do next, for each bound and device.
_ADVICE = {
    ("neither", "cpu"): "neither, on the CPU: under half of the ceiling, so not bound by either peak. Suspect scalar "
    "code, cache misses, or additions that wait for each other. --inspect (lab.inspect) counts the vector "
    "instructions.",
    ("neither", "gpu"): "neither, on the GPU: under half of the ceiling, so not bound by either peak. Suspect "
    "uncoalesced loads, L1 and shared memory, or latency. --count (lab.count) finds wasted sectors and bank conflicts, "
    "--inspect (lab.inspect) spills and low occupancy, and --ncu (lab.profile) the busiest unit.",
    ("launch", "cpu"): _LAUNCH,
    ("launch", "gpu"): _LAUNCH,
}


class _Point(NamedTuple):
    result: Result
    peaks: Peaks
    intensity: float  # operations per byte
    rate: float  # operations per second
    share: float  # of the roofline's height at that intensity


class Roofline(Plot):
    def __init__(self, cases: Cases, device_names: dict[str, str]) -> None:
        placed = [[point.result for point in points] for case in cases if (points := _points(case))]
        if not placed:
            raise ValueError("no result of this run has peaks, so there is no roofline")
        super().__init__(placed, {case[0].device: device_names[case[0].device] for case in placed})

    def _parts(self) -> Iterator[RenderableType]:
        for case in self._cases:
            yield Text(f"Roofline, {tables.heading(case[0])}", style="bold")
            yield display.table(_HEADINGS, map(_row, _points(case)), wrapping=1)
            yield Text()
        yield Text(_CEILING)
        results = [result for case in self._cases for result in case]
        if any(result.kind == "rival" for result in results):
            yield Text(_OF_RIVALS)
        found = {(result.bound, result.device) for result in results}
        yield from map(Text, dict.fromkeys(advice for key, advice in _ADVICE.items() if key in found))

    def figure(self) -> "Figure":
        figure = display.new_figure(10.5, 4.9 * len(self._device_names))
        panels = figure.subplots(len(self._device_names), squeeze=False)[:, 0]
        for axes, (device, name) in zip(panels, self._device_names.items(), strict=True):
            _draw_panel(axes, self._on(device), name)
        return figure


def _points(results: list[Result]) -> list[_Point]:
    return [
        _Point(x, x.roof, x.flops / x.roof.modelled_bytes, x.flops / x.seconds, x.share_of_ceiling)
        for x in results
        if x.roof and x.flops and x.share_of_ceiling
    ]


def _row(point: _Point) -> list[str]:
    result, peaks, intensity, rate, share = point
    figures = map(digits, (intensity, rate / 1e9, rate / share / 1e9))
    return [marked(result.name, result), peaks.unit, *figures, f"{share:.1%}", str(result.bound)]


def draw_roofs(axes: "Axes", units: Collection[Peaks], intensities: list[float], device: str) -> None:
    """A line for the peaks of each unit, on axes that have room for the intensities."""
    unit, size = RATE_UNITS[device]
    ridges = [peaks.flops_per_second / peaks.bytes_per_second for peaks in units]
    left, right = min(*ridges, *intensities) / 3, max(*ridges, *intensities) * 20
    axes.set(xscale="log", yscale="log", xlim=(left, right), ylabel=unit)
    for ridge, peaks in zip(ridges, units, strict=True):
        peak = peaks.flops_per_second / size
        axes.plot([left, ridge, right], [left * peaks.bytes_per_second / size, peak, peak], color="0.35", linewidth=1)
        name = f"tensor cores ({peaks.unit})" if "mma" in peaks.unit else peaks.unit
        label = display.literal(f"{name}: {digits(peak)} {unit}")
        axes.annotate(label, (right, peak), (-2, 1), textcoords="offset points", ha="right", va="bottom", size=8)
    bandwidths = " and ".join(digits(x / 1e9) for x in sorted({peaks.bytes_per_second for peaks in units}))
    axes.text(0.01, 0.99, f"sloped: main memory at {bandwidths} GB/s", transform=axes.transAxes, va="top", size=8)
    axes.spines[["top", "right"]].set_visible(False)


def _draw_panel(axes: "Axes", cases: Cases, device_name: str) -> None:
    device, points = cases[0][0].device, [point for case in cases for point in _points(case)]
    units, size = {point.peaks.unit: point.peaks for point in points}.values(), RATE_UNITS[device][1]
    draw_roofs(axes, units, [point.intensity for point in points], device)
    by_stage = grouped(points, lambda point: (names.label(point.result), point.result.dtype))
    stages, dtypes = (list(dict.fromkeys(each)) for each in zip(*by_stage, strict=True))
    handles, labels = [], []
    for (name, dtype), own in by_stage.items():
        look = display.look_of(stages.index(name))
        fill = "full" if dtype == dtypes[0] else "none" if dtype == dtypes[1] else "left"
        xs, ys = [point.intensity for point in own], [point.rate / size for point in own]
        axes.vlines(xs, ys, [point.rate / point.share / size for point in own], look["color"], "dotted", linewidth=0.9)
        handles += axes.plot(xs, ys, linestyle="", fillstyle=fill, **look)
        best, at_best = max(own, key=lambda point: point.rate), "at best " if len(own) > 1 else ""
        label = marked(f"{name}, {dtype}" if len(dtypes) > 1 else name, *(point.result for point in own))
        verdict = "far below both" if best.result.bound == "neither" else f"{best.result.bound}-bound"
        labels.append(display.literal(f"{label}: {at_best}{best.share:.1%}, {verdict}"))
    heading = "Share of the memory or compute\nceiling, whichever is lower"
    style = {"frameon": False, "fontsize": 9, "title_fontsize": 9, "alignment": "left"}
    axes.legend(handles, labels, title=heading, loc="upper left", bbox_to_anchor=(1, 1), **style)
    axes.margins(y=0.08)
    axes.set_xlabel("FLOPs per byte of modelled memory traffic")
    axes.set_title(title(device_name, cases), size=10)
    for axis in (axes.xaxis, axes.yaxis):
        display.plain_log_ticks(axis)
