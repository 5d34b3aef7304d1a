"""The kinds of cell, and the shapes of Markdown table, in which saved runs are shown."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

import saved_runs
from saved_runs import Case

from attnkit.lab import Result
from attnkit.lab.results import names
from attnkit.lab.results.records import grouped
from attnkit.utils.display import digits

Pick = Callable[[Case], Result | None]  # chooses one of a workload's results, if it has such a one
Cell = Callable[[Case], str]
Columns = dict[str, Cell]  # by heading
_NOISY = 1.25  # a median round this much slower than the fastest was disturbed


def named(name: str) -> Pick:
    return lambda case: next((result for result in case if result.name == name), None)


def first_stage(case: Case) -> Result:
    return next(result for result in case if result.kind == "stage")


def last_stage(case: Case) -> Result:
    return first_stage(case[::-1])


def fastest_rival(case: Case) -> Result | None:
    rivals = [result for result in case if result.kind == "rival" and not names.is_adapter(result)]
    return min(rivals, key=lambda result: result.seconds, default=None)


def figure(pick: Pick, value: Callable[[Result], float]) -> Cell:
    return lambda case: digits(value(result)) + _noise_mark(result) if (result := pick(case)) else ""


def time(pick: Pick, unit: float) -> Cell:
    return figure(pick, lambda result: result.seconds / unit)


def flop_rate(pick: Pick, unit: float) -> Cell:
    return figure(pick, lambda result: result.flops / result.seconds / unit)


def byte_rate(pick: Pick, unit: float) -> Cell:
    return figure(pick, lambda result: result.least_bytes / result.seconds / unit)


def speedup(ours: Pick, theirs: Pick, with_name: bool = False) -> Cell:
    def cell(case: Case) -> str:
        if not (our := ours(case)) or not (their := theirs(case)):
            return ""
        ratio = _ratio(their.seconds / our.seconds) + _noise_mark(our, their)
        return f"{names.label(their)}: {ratio}" if with_name else ratio

    return cell


def _ratio(value: float) -> str:
    """It is bold where we are behind."""
    text = f"{value:.2f}x" if value < 10 else f"{value:.0f}x"
    return f"**{text}**" if round(value, 2) < 1 else text


def _noise_mark(*results: Result) -> str:
    return "†" if any(result.seconds > _NOISY * min(result.round_seconds) for result in results) else ""


def markdown(headings: list[str], rows: list[list[str]], note: str, text_columns: int = 1) -> str:
    """A table with a line under it. The columns after the first `text_columns` are aligned to the right."""
    rule = "|" + "---|" * text_columns + "--:|" * (len(headings) - text_columns)
    head, *body = (f"| {' | '.join(cells)} |" for cells in (headings, *rows))
    if any("†" in line for line in body):
        note += f" † Noisy: it rests on a timing whose median round was over {_NOISY - 1:.0%} slower than its fastest."
    return "\n".join([head, rule, *body, "", note])


def by_workload(*parts: tuple[list[str], Columns], label: Cell | None = None) -> str:
    """A row for each workload. A part is some columns, and the runs that fill them one below another.

    The parts stand side by side, so they must have the same shapes in the same order.
    """
    stacks = [[case for run in runs for case in saved_runs.cases(run)] for runs, _ in parts]
    first = [case[0] for case in stacks[0]]
    if any([case[0].shape for case in stack] != [result.shape for result in first] for stack in stacks):
        raise ValueError(f"these runs differ in their shapes: {[runs for runs, _ in parts]}")
    shared = [fact for fact in first[0].facts if all(fact in result.facts for result in first)]
    rows = [[label(case) if label else _describe(case[0], shared)] for case in stacks[0]]
    for stack, (_, columns) in zip(stacks, parts, strict=True):
        for row, case in zip(rows, stack, strict=True):
            row += [cell(case) for cell in columns.values()]
    note = saved_runs.source([run for runs, _ in parts for run in runs])
    if shared and not label and len(rows) > 1:
        note = f"In every row: {', '.join(shared)}. {note}"
    return markdown(["work", *(heading for _, columns in parts for heading in columns)], rows, note)


def _describe(result: Result, shared: list[str]) -> str:
    """What sets its workload apart, options first. A workload that shares everything is described in full."""
    own = [fact for fact in result.facts if fact not in shared]
    if not own:
        return ", ".join(shared)
    options, sizes = [x for x in own if x in result.options], [x for x in own if x not in result.options]
    return ": ".join(", ".join(facts) for facts in (options, sizes) if facts)


def by_head_dim(run: str, columns: Columns, unit: str, shortest: int = 0) -> str:
    """A row for each head dim, causal and not, with a figure for each length in each cell."""
    cases = [case for case in saved_runs.cases(run) if case[0].shape.q_len >= shortest]
    by_row = grouped(cases, lambda case: f"{case[0].shape.dim}{', causal' if case[0].causal else ''}")
    rows = [[label, *(" / ".join(map(cell, own)) for cell in columns.values())] for label, own in by_row.items()]
    lengths = " / ".join(dict.fromkeys(str(case[0].shape.q_len) for case in cases))
    note = f"{unit} at length {lengths}, on {cases[0][0].dtype} inputs. {saved_runs.source([run])}"
    return markdown(["head dim", *columns], rows, note)


class Contest(NamedTuple):
    """A row of a summary: our speed over a rival's, on each workload of the runs that both of them ran."""

    work: str
    rival: str
    runs: list[str]
    ours: Pick
    theirs: Pick
    shortest: int = 0  # shorter lengths are left out

    def row(self) -> list[str]:
        cases = [case for run in self.runs for case in saved_runs.cases(run) if case[0].shape.q_len >= self.shortest]
        pairs = [(our, their) for case in cases if (our := self.ours(case)) and (their := self.theirs(case))]
        ratios = [their.seconds / our.seconds for our, their in pairs]
        worst = pairs[ratios.index(min(ratios))]
        return [
            self.work,
            self.rival,
            _ratio(statistics.geometric_mean(ratios)) + _noise_mark(*(result for pair in pairs for result in pair)),
            _ratio(min(ratios)) + _noise_mark(*worst),
        ]


def summary(*contests: Contest, note: str | None = None) -> str:
    rows = [each.row() for each in contests]
    note = note or saved_runs.source([run for each in contests for run in each.runs])
    return markdown(["work", "rival", "mean speed-up", "worst"], rows, note, text_columns=2)
