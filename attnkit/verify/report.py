"""What `lab.verify` found."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from attnkit.utils import display
from attnkit.verify.cases import Shape
from attnkit.verify.matrix import Case
from attnkit.verify.trial import Outcome

_MAX_REASONS = 4


@dataclass(frozen=True)
class Failure:
    """The smallest case on which a stage failed, as `Report.failure` holds it.

    Attributes:
        shape: Its `batch`, `heads`, `kv_heads`, `q_len`, `kv_len`, `dim` and `v_dim`.
        dtype: The name of its dtype.
        case: The name of its row in the report's table.
        options: The options of `attention` that it ran with.
        faults: A description of each thing that went wrong.

    Examples:
        A softmax that does not subtract the maximum overflows:

        >>> import numpy as np
        >>> from attnkit import lab
        >>> def unstable(q, k, v, scale):
        ...     weights = np.exp(scale * q @ k.mT)
        ...     return weights @ v / weights.sum(-1, keepdims=True)
        >>> failure = lab.verify(lab.kernel(unstable, dtypes="float32", without="grouped_heads")).failure
        >>> failure.case, failure.options
        ('huge-scores', {'scale': 100.0})
    """

    shape: Shape
    dtype: str
    case: str  # a row of the report's table
    options: dict[str, object]
    faults: tuple[str, ...]


class Report(display.Shown):
    """The verdict on a stage, as `lab.verify` returns it. It prints as a table, and is true if the stage `passed`.

    Attributes:
        failure: The smallest `Failure`, or None.

    Examples:
        >>> from attnkit import lab
        >>> report = lab.verify("cpu.blocked", dtype="float32", backward=False)
        >>> report.assert_passed()
        >>> bool(report), report.failure
        (True, None)
    """

    def __init__(self, name: str, outcomes: dict[Case, Outcome | None], failure: Failure | None, note: str) -> None:
        self._name, self._outcomes, self._note = name, outcomes, note
        self.failure = failure
        self._counts = Counter(map(_kind, outcomes.values()))

    @property
    def passed(self) -> bool:
        """Whether the stage took at least one case, and passed all that it took."""
        return self.failure is None and self._counts["passed"] > 0

    def __bool__(self) -> bool:
        return self.passed

    def assert_passed(self) -> None:
        """Raises AssertionError with the whole report unless it passed, for use in a test."""
        __tracebackhide__ = True
        if not self.passed:
            raise AssertionError(repr(self))

    def _parts(self) -> Iterator[RenderableType]:
        yield Text(f"{self._name} {self._verdict()}", style="bold green" if self.passed else "bold red")
        if self._note:
            yield Text(self._note, style="dim")
        cells: dict[str, dict[str, Counter[str]]] = {}
        for case, outcome in self._outcomes.items():
            cells.setdefault(case.row, {}).setdefault(case.dtype, Counter())[_kind(outcome)] += 1
        dtypes = list(dict.fromkeys(case.dtype for case in self._outcomes))
        rows: list[list[str | Text]] = [
            [row, *(_cell(found.get(dtype, Counter())) for dtype in dtypes)]
            for row, found in cells.items()
            if any(each["passed"] or each["failed"] for each in found.values())
        ]
        if rows:
            yield display.table(["shapes passed", *dtypes], rows)
        yield from (Text(line, style="dim") for line in self._not_checked())
        if failure := self.failure:
            q, k, v = failure.shape.arrays(str(failure.options.get("layout", "bhld")))
            plain = [f"{name}={x!r}" for name, x in failure.options.items() if isinstance(x, (int, float, str, list))]
            yield Text(f"\nSmallest failure: {failure.case} in {failure.dtype}", style="bold")
            yield Text(f"  {', '.join([f'q {q}, k {k}, v {v}', *plain])}")
            for fault in failure.faults:
                yield Padding.indent(Text(fault), 2)

    def _verdict(self) -> str:
        passed, failed = self._counts["passed"], self._counts["failed"]
        if self.failure:
            return f"FAILS: wrong in {failed} of {_cases(passed + failed)}"
        return f"passes: right in {_cases(passed)}" if passed else "took NO CASE, so nothing was checked"

    def _not_checked(self) -> Iterator[str]:
        """A sentence for each reason that the stage gave for not taking a case, with the rows that it concerns."""
        ran = {case.row for case, outcome in self._outcomes.items() if _kind(outcome) in ("passed", "failed")}
        refused: dict[str, list[str]] = {}  # a row for each case
        for case, outcome in self._outcomes.items():
            if outcome and outcome.skipped:
                row = f"{case.option} (backward)" if case.backward else case.option
                refused.setdefault(outcome.skipped, []).append(f"some of {row}" if case.row in ran else row)
        reasons = sorted(refused, key=lambda reason: -len(refused[reason]))
        for reason in reasons[:_MAX_REASONS]:
            yield f"Not checked, as {reason}: {', '.join(dict.fromkeys(refused[reason]))}."
        if others := [row for reason in reasons[_MAX_REASONS:] for row in refused[reason]]:
            yield f"Not checked, for other reasons: {', '.join(dict.fromkeys(others))}."
        if self._counts["not run"]:
            yield f"A failure ended the run, which left {_cases(self._counts['not run'])} untried."


def _cases(count: int) -> str:
    return f"{count} case" if count == 1 else f"{count} cases"


def _kind(outcome: Outcome | None) -> str:
    return "not run" if outcome is None else "skipped" if outcome.skipped else "failed" if outcome.faults else "passed"


def _cell(counts: Counter[str]) -> Text:
    if counts["failed"]:
        return Text(f"{counts['failed']} of {counts['failed'] + counts['passed']} FAIL", style="bold red")
    return Text(str(counts["passed"] or "-"))
