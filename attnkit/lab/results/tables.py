"""Results as rich tables."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator

from rich.console import RenderableType
from rich.filesize import decimal
from rich.text import Text

from attnkit.lab.results import names
from attnkit.lab.results.records import Result
from attnkit.utils import display
from attnkit.utils.display import digits

_HEADINGS = "stage", "ms", "GFLOP/s", "useful\nGB/s", "speed-up", "modelled\ntraffic", "extra\nmemory", "error"
_RATIO_HEADINGS = "stage", "over", "geometric\nmean", "worst", "best", "workloads"
_SUMMARIES: tuple[Callable[[list[float]], float], ...] = statistics.geometric_mean, min, max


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
    """One workload's table, then notes: how to read it, the times of a stage's kernels, and what was skipped."""
    timed = [result for result in results if not result.skipped]
    # Speed-ups are over a rival if there is one, and otherwise over the first row.
    base = next((result for result in timed if result.kind == "rival"), timed[0] if timed else None)
    yield Text(heading(results[0]), style="bold")
    if base:
        yield display.table(_HEADINGS, (_row(result, base) for result in timed))
        yield Text(f"Speed-up is over {base.name}.{_error_limit(timed)}")
    if in_cache := [result.name for result in timed if _has_scores_in_cache(result)]:
        yield Text(f"{', '.join(in_cache)}: the stored scores fit in the cache, so they add no traffic", style="dim")
    for result in results:
        if len(result.kernels) > 1:
            kernels = ", ".join(f"{name} {digits(seconds * 1e3)}" for name, seconds in result.kernels)
            yield Text(f"inside {result.name}, ms: {kernels}", style="dim")
        if result.skipped:
            yield Text(f"skipped {result.name}: {result.skipped}", style="dim")
    yield Text()


def _row(result: Result, base: Result) -> list[str | Text]:
    return [
        Text(result.name, style="" if result.kind == "stage" else "italic"),
        digits(result.seconds * 1e3),
        digits(result.flops / result.seconds / 1e9),
        digits(result.least_bytes / result.seconds / 1e9),
        f"{digits(base.seconds / result.seconds)}x",
        decimal(result.roof.modelled_bytes) if result.roof and result.kind != "rival" else "-",  # a rival has no model
        "-" if result.extra_bytes is None else decimal(result.extra_bytes),
        _error(result),
    ]


def _error(result: Result) -> str | Text:
    error = result.in_words(result.error)
    if not result.checked:
        return error if result.error_is_rms else "-"
    return Text(f"{error} WRONG", style="bold red") if result.wrong else f"{error} ok"


def _error_limit(timed: list[Result]) -> str:
    """A sentence on the errors that pass. Where rows are sampled, the limit is that of each result's worst sample."""
    sentences = ""
    for is_rms, where in ((False, ""), (True, " in 8 bits")):
        if judged := [x for x in timed if x.checked and x.error_is_rms == is_rms]:
            limits = sorted(x.allowed_error for x in judged)
            limit = " to ".join(dict.fromkeys(map(judged[0].in_words, (limits[0], limits[-1]))))
            sentences += f" The error limit{where} is {limit}."
    return sentences


def _has_scores_in_cache(result: Result) -> bool:
    return names.stores_scores(result) and result.roof is not None and result.roof.modelled_bytes == result.least_bytes


def against_rivals(cases: list[list[Result]]) -> Iterator[RenderableType]:
    """Each stage's speed over each rival's, where both ran several workloads."""
    ratios = defaultdict(list)
    for results in cases if len(cases) > 1 else ():
        timed = [result for result in results if not result.skipped]
        rivals = {result.name: result.seconds for result in timed if result.kind == "rival"}
        exact = [result.name for result in _exact(results, "rival")]
        if len(exact) > 1 and (seconds_of_exact := [rivals[name] for name in exact if name in rivals]):
            rivals["the fastest rival"] = min(seconds_of_exact)
        for name, seconds in rivals.items():
            for stage in (result for result in timed if result.kind == "stage"):
                ratios[stage.name, name].append(seconds / stage.seconds)
    rows = [
        [*pair, *(f"{digits(of(each))}x" for of in _SUMMARIES), f"{len(each)} of {len(cases)}"]
        for pair, each in ratios.items()
        if len(each) > 1
    ]
    if rows:
        yield from (Text("Speed-ups over the rivals", style="bold"), display.table(_RATIO_HEADINGS, rows), Text())
    yield from _worst_first(cases)


def _exact(results: list[Result], kind: str) -> list[Result]:
    """Those of a kind that may be its fastest: not in 8 bits, and not our own adapter."""
    return [x for x in results if x.kind == kind and not x.error_is_rms and not names.is_adapter(x)]


def _worst_first(cases: list[list[Result]]) -> Iterator[RenderableType]:
    """Where there are several rivals, each workload's fastest stage over its fastest rival."""
    pairs = []
    for results in cases if len(cases) > 1 else ():
        ours, theirs = _exact(results, "stage"), _exact(results, "rival")
        timed = [[x for x in side if not x.skipped] for side in (ours, theirs)]
        if len(theirs) > 1 and all(timed):
            pairs.append([min(side, key=lambda result: result.seconds) for side in timed])
    if pairs:
        pairs.sort(key=lambda pair: pair[1].seconds / pair[0].seconds)
        _, workloads = split_facts([stage for stage, _ in pairs])
        yield Text("Over the fastest rival, worst first", style="bold")
        for facts, (stage, rival) in zip(workloads, pairs, strict=True):
            yield Text(f"{rival.seconds / stage.seconds:.2f}x {rival.name}: {facts}")
        yield Text()
