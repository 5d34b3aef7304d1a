"""Results as pictures: a bar for each, or curves against the size that a run sweeps."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from rich.console import RenderableType

from attnkit.lab.results import names, tables
from attnkit.lab.results.records import Result, grouped, marked
from attnkit.utils import display

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

Cases = list[list[Result]]
RATE_UNITS = {"cpu": ("GFLOP/s", 1e9), "gpu": ("TFLOP/s", 1e12)}
# The first of these that varies goes along the x axis.
_SWEEPS: dict[str, Callable[[Result], Any]] = {
    "length": lambda x: x.shape.q_len,
    "keys": lambda x: x.shape.kv_len,
    "dim": lambda x: x.shape.dim,
    "batch": lambda x: x.shape.batch,
    "heads": lambda x: x.shape.heads,
    "dtype": lambda x: x.dtype,
}
_OTHERS: list[Callable[[Result], Any]] = [lambda x: x.shape.kv_heads, lambda x: x.shape.v_dim]
_MAX_SETS = 24
# The colour of each kind of result, and its entry in the legend. The stages' own bars run from light to dark.
_KINDS = {
    "stage": ("tab:blue", "attnkit"),
    "baseline": ("0.7", "baseline"),
    "rival": ("tab:orange", "other libraries"),
}


class Plot(display.Drawn):
    def __init__(self, cases: Cases, device_names: dict[str, str]) -> None:
        if not any(not result.skipped for case in cases for result in case):
            raise ValueError("nothing was timed, so there is nothing to draw")
        self._cases, self._device_names = cases, device_names

    def _parts(self) -> Iterator[RenderableType]:
        return tables.devices(self._device_names)

    def _on(self, device: str) -> Cases:
        return [case for case in self._cases if case[0].device == device]


def title(device_name: str, cases: Cases) -> str:
    """The device, and what the cases share."""
    return display.literal(f"{device_name}\n{tables.split_facts([case[0] for case in cases])[0]}")


class Bars(Plot):
    """A bar for each result that was timed, with a panel for each device."""

    def figure(self) -> "Figure":
        from matplotlib.patches import Patch

        timed = [ran for case in self._cases if (ran := [result for result in case if not result.skipped])]
        panels = grouped(timed, lambda case: case[0].device)
        rows = [max(4, sum(map(len, own)) + len(own)) for own in panels.values()]
        figure = display.new_figure(10.5, 0.3 + 1.1 * len(panels) + 0.22 * sum(rows))
        all_axes = figure.subplots(len(panels), height_ratios=rows, squeeze=False)[:, 0]
        for axes, (device, own) in zip(all_axes, panels.items(), strict=True):
            _draw_bars(axes, own, self._device_names[device])
        kinds = {result.kind for case in timed for result in case}
        patches = [Patch(color=colour, label=label) for kind, (colour, label) in _KINDS.items() if kind in kinds]
        figure.legend(handles=patches, loc="outside lower center", ncols=len(_KINDS), frameon=False, fontsize=9)
        return figure


def _draw_bars(axes: "Axes", cases: Cases, device_name: str) -> None:
    from matplotlib import colormaps

    unit, size = RATE_UNITS[cases[0][0].device]
    _, headings = tables.split_facts([case[0] for case in cases])
    stages = list(dict.fromkeys(result.name for case in cases for result in case if result.kind == "stage"))
    colours = dict(zip(stages, colormaps["Blues"](np.linspace(0.9, 0.35, len(stages))[::-1]), strict=True))
    rates = [result.flops / result.seconds / size for case in cases for result in case]
    logarithmic = max(rates) > 10 * min(rates) > 0

    row, ticks, explained, across = 0, {}, set(), axes.get_yaxis_transform()
    for case, heading in zip(cases, headings, strict=True):
        if heading:
            axes.text(0.01, row, display.literal(heading), transform=across, va="center", weight="bold", size=9)
            row += 1
        for result in case:
            ticks[row] = display.literal(names.label(result))
            rate = result.flops / result.seconds / size
            colour = colours.get(result.name, _KINDS["rival" if result.kind == "rival" else "baseline"][0])
            bar = axes.barh(row, rate, color=colour)
            axes.bar_label(bar, [marked(display.digits(rate), result)], padding=3, size=9)
            if result.name not in explained and any(map(names.is_rung, case)):
                axes.text(1.01, row, names.idea(result), transform=across, va="center", size=9, color="0.3")
                explained.add(result.name)
            row += 1

    axes.set_yticks(list(ticks), list(ticks.values()), size=9)
    axes.set_ylim(row - 0.3, -0.7)
    if logarithmic:
        axes.set(xscale="log", xlim=(min(rates) / 2, max(rates) * 2.5))
        display.plain_log_ticks(axes.xaxis)
    else:
        axes.margins(x=0.12)
    axes.set_xlabel(f"{unit}, higher is better{' (log scale)' if logarithmic else ''}")
    axes.set_title(title(device_name, cases), size=10)
    axes.spines[["top", "right"]].set_visible(False)


class Curves(Plot):
    @property
    def has_sweep(self) -> bool:
        return any(map(_swept, self._kinds()))

    def _kinds(self) -> list[Cases]:
        """The cases, in groups that differ only in their sizes."""
        return list(grouped(self._cases, lambda x: (x[0].device, x[0].causal, *x[0].options, x[0].backward)).values())

    def figure(self) -> "Figure":
        sets = []
        for kind in self._kinds():
            along = _swept(kind) or "length"
            sets += [(along, cases) for cases in _split(kind, along)]
        if len(sets) > _MAX_SETS:
            raise ValueError(f"this run would take {len(sets)} sets of plots, and the limit is {_MAX_SETS}")
        figure = display.new_figure(10.5, 6.2 * len(sets))
        for part, (along, cases) in zip(figure.subfigures(len(sets), squeeze=False)[:, 0], sets, strict=True):
            _draw_set(part, cases, along, self._device_names[cases[0][0].device])
        return figure


def _swept(cases: Cases) -> str | None:
    return next((name for name, of in _SWEEPS.items() if len({of(case[0]) for case in cases}) > 1), None)


def _split(cases: Cases, along: str) -> list[Cases]:
    """The cases, in sets that differ only in the swept size and in other sizes that follow from it."""
    x = _SWEEPS[along]
    points = len({x(case[0]) for case in cases})
    free = [of for of in (*_SWEEPS.values(), *_OTHERS) if len({(x(case[0]), of(case[0])) for case in cases}) > points]
    return list(grouped(cases, lambda case: tuple(of(case[0]) for of in free)).values())


def _draw_set(part: "SubFigure", cases: Cases, along: str, device_name: str) -> None:
    (unit, size), x = RATE_UNITS[cases[0][0].device], _SWEEPS[along]
    cases = cases if along == "dtype" else sorted(cases, key=lambda case: x(case[0]))
    lines: dict[str, dict[Any, Result]] = {}
    for result in (result for case in cases for result in case if not result.skipped):
        lines.setdefault(result.name, {})[x(result)] = result
    kinds = {name: next(iter(line.values())).kind for name, line in lines.items()}
    labels = {name: names.label(next(iter(line.values()))) for name, line in lines.items()}
    base = min(lines, key=lambda name: (-len(lines[name]), kinds[name] != "rival"), default="")
    measures: dict[str, Callable[[Result], float | None]] = {
        "time, ms": lambda result: result.seconds * 1e3,
        f"throughput, {unit}": lambda result: result.flops / result.seconds / size,
        f"speed-up over {labels.get(base)}": (
            lambda y: lines[base][x(y)].seconds / y.seconds if x(y) in lines[base] else None
        ),
        "extra memory, MB": lambda result: None if result.extra_bytes is None else max(result.extra_bytes, 0) / 1e6,
    }
    panels, ticks = part.subplots(2, 2).ravel(), list(dict.fromkeys(x(case[0]) for case in cases))
    place = ticks.index if along == "dtype" else float
    for axes, (label, measure) in zip(panels, measures.items(), strict=True):
        heights: list[float] = []
        for number, (name, line) in enumerate(lines.items()):
            points = {place(at): y for at, result in line.items() if (y := measure(result)) is not None}
            style = "" if along == "dtype" else "-" if kinds[name] == "stage" else "--"
            axes.plot(list(points), list(points.values()), linestyle=style, **display.look_of(number))
            heights += points.values()
        _label(axes, along, dict(zip(map(place, ticks), map(str, ticks), strict=True)), label, heights)
    legend = [marked(display.literal(labels[name]), *line.values()) for name, line in lines.items()]
    panels[1].legend(panels[0].lines, legend, loc="upper left", bbox_to_anchor=(1.02, 1), frameon=False, fontsize=9)
    part.suptitle(title(device_name, cases), size=11)


def _label(axes: "Axes", along: str, ticks: dict[Any, str], label: str, heights: list[float]) -> None:
    positive = [height for height in heights if height > 0]
    is_wide = bool(positive) and max(positive) > 20 * min(positive)
    if not is_wide:
        axes.set_ylim(0, 1.08 * max(positive, default=1))
    elif len(positive) == len(heights):
        axes.set_yscale("log")
    else:  # with room for 0
        axes.set_yscale("symlog", linthresh=10 ** (int(f"{min(positive):e}".split("e")[1])))
    if is_wide:
        display.plain_log_ticks(axes.yaxis)
    if along != "dtype":
        axes.set_xscale("log", base=2)
    else:
        axes.set_xlim(-0.5, len(ticks) - 0.5)
    axes.set_xticks([], minor=True)
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set(xlabel=along, ylabel=display.literal(label))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
