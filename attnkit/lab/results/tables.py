"""Results as rich tables."""

import statistics
from collections import defaultdict
from collections.abc import Iterator

from rich.console import RenderableType
from rich.filesize import decimal
from rich.text import Text

from attnkit.lab.results.records import Result
from attnkit.utils import display
from attnkit.utils.display import digits

_HEADINGS = "stage", "ms", "GFLOP/s", "GB/s", "FLOPs\n/byte", "extra\nmemory", "speed-up", "error"


def split_facts(results: list[Result]) -> tuple[str, list[str]]:
    """In words, what the results' workloads share, and what is left of each."""
    listed = [result.facts for result in results]
    shared = [fact for fact in listed[0] if all(fact in others for others in listed)]
    return ", ".join(shared), [", ".join(fact for fact in own if fact not in shared) for own in listed]


def heading(result: Result) -> str:
    return f"{result.device.upper()}: {', '.join(result.facts)}"


def devices(names: dict[str, str]) -> Iterator[RenderableType]:
    for device, name in names.items():
        yield Text(f"{device.upper()}: {name}")
    yield Text()


def workload(results: list[Result]) -> Iterator[RenderableType]:
    """One workload's table, then the kernels of any stage that has several, and why any implementation was skipped."""
    timed = [result for result in results if not result.skipped]
    # Speed-ups are over a rival if there is one, and otherwise over the first row.
    base = next((result for result in timed if result.kind == "rival"), timed[0] if timed else None)
    yield Text(heading(results[0]), style="bold")
    if base:
        yield display.table(_HEADINGS, (_row(result, base) for result in timed))
    for result in results:
        if len(result.kernels) > 1:
            kernels = ", ".join(f"{name} {digits(seconds * 1e3)}" for name, seconds in result.kernels)
            yield Text(f"inside {result.name}, ms: {kernels}", style="dim")
        if result.skipped:
            yield Text(f"skipped {result.name}: {result.skipped}", style="dim")
    yield Text()


def _row(result: Result, base: Result) -> list[str | Text]:
    error = result.in_words(result.error) if result.checked or result.error_is_rms else "-"
    return [
        Text(result.name, style="" if result.kind == "stage" else "italic"),
        digits(result.seconds * 1e3),
        digits(result.flops / result.seconds / 1e9),
        digits(result.least_bytes / result.seconds / 1e9),
        digits(result.flops / result.least_bytes),
        "-" if result.extra_bytes is None else decimal(result.extra_bytes),
        f"{digits(base.seconds / result.seconds)}x",
        Text(f"{error} WRONG", style="bold red") if result.wrong else error,
    ]


def against_rivals(cases: list[list[Result]]) -> Iterator[RenderableType]:
    """Each stage's speed over each rival's, across the workloads that both ran."""
    ratios = defaultdict(list)
    for results in cases if len(cases) > 1 else ():
        timed = [result for result in results if not result.skipped]
        rivals = {result.name: result.seconds for result in timed if result.kind == "rival"}
        exact = [result.name for result in results if result.kind == "rival" and not result.error_is_rms]
        if len(exact) > 1 and (seconds_of_exact := [rivals[name] for name in exact if name in rivals]):
            rivals["the fastest rival"] = min(seconds_of_exact)
        for name, seconds in rivals.items():
            for stage in (result for result in timed if result.kind == "stage"):
                ratios[stage.name, name].append(seconds / stage.seconds)
    for (stage_name, rival_name), values in ratios.items():
        spread = f"from {min(values):.2f}x to {max(values):.2f}x, in {len(values)} of {len(cases)} workloads"
        yield Text(f"{stage_name} over {rival_name}: geometric mean {statistics.geometric_mean(values):.3f}x, {spread}")
    yield from _worst_first(cases)


def _worst_first(cases: list[list[Result]]) -> Iterator[RenderableType]:
    """Where there are several rivals, each workload's fastest stage over its fastest rival. Neither is an 8-bit one."""
    pairs = []
    for results in cases if len(cases) > 1 else ():
        ours, theirs = ([x for x in results if x.kind == kind and not x.error_is_rms] for kind in ("stage", "rival"))
        timed = [[x for x in side if not x.skipped] for side in (ours, theirs)]
        if len(theirs) > 1 and all(timed):
            pairs.append([min(side, key=lambda result: result.seconds) for side in timed])
    if pairs:
        pairs.sort(key=lambda pair: pair[1].seconds / pair[0].seconds)
        _, names = split_facts([stage for stage, _ in pairs])
        yield Text("\nOver the fastest rival, worst first", style="bold")
        for name, (stage, rival) in zip(names, pairs, strict=True):
            yield Text(f"{rival.seconds / stage.seconds:.2f}x {rival.name}: {name}")
