"""The timing loop of every benchmark: check each implementation of a case, then time them in turn."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from attnkit.lab.results import records
from attnkit.lab.results.records import Result
from attnkit.lab.results.run import Run
from attnkit.lab.timing import meters, rivals
from attnkit.lab.timing.meters import Call
from attnkit.utils.errors import UnsupportedError
from attnkit.verify.accuracy import Verdict

Check = Callable[[Call], Verdict]
Progress = Callable[[str], None]  # is told each step as it starts


@dataclass(frozen=True)
class Benchmark(ABC):
    devices: list[str]
    threads: int | None  # of the CPU; None for all its cores
    rounds: int

    @abstractmethod
    def cases(self, report: Progress) -> Iterator[list[Result]]:
        """Times one case after another. A case is one workload, with a result for each implementation."""

    def run(self, report: Progress = lambda step: None, show: Callable[[list[Result]], None] = lambda _: None) -> Run:
        meters.refuse_emulator(self.devices)
        results = []
        for case in self.cases(report):
            show(case)
            results += case
        return Run(results, self.hardware(), records.versions(self.devices) | rivals.versions())

    def hardware(self) -> dict[str, Any]:
        return records.hardware(self.devices, meters.cpu_threads(self.threads))


class Entry(NamedTuple):
    """One implementation on one case, which becomes one `Result`."""

    name: str
    kind: str  # "stage", "baseline" or "rival"
    prepare: Callable[[], Call]  # gives the call to time, or raises UnsupportedError
    check: Check | None = None
    analyse: Callable[[Call, Result], None] | None = None  # after the rounds, adds kernel times or peaks to the result
    measures_memory: bool = True
    error_is_rms: bool = False  # its check is that of the 8-bit rule


def time_case(
    blank: Result, entries: list[Entry], rounds: int, report: Progress, one_round: meters.Round, steps: int = 1
) -> list[Result]:
    """A result for each entry, with the time of one of its call's `steps`. `blank` describes the case."""
    results, ready, device = [], [], blank.device
    for entry in entries:
        report(entry.name)
        results.append(result := copy.deepcopy(blank))
        result.name, result.kind, result.error_is_rms = entry.name, entry.kind, entry.error_is_rms
        try:
            call = entry.prepare()
            if entry.check:
                result.error, result.allowed_error = entry.check(call)
                result.checked = not (entry.error_is_rms and entry.kind == "rival")  # that rule is for our rounding
            else:
                call()  # compiles
                result.checked = False
            meters.release_memory(device)
            if entry.measures_memory and entry.kind != "rival":  # PyTorch has an allocator of its own
                result.extra_bytes = meters.extra_bytes(call, device)
            ready.append((entry, result, call, meters.seconds_per_call(call, device)))
        except (UnsupportedError, MemoryError) as error:
            result.skipped = str(error)
    for number in range(rounds):
        report(f"round {number + 1} of {rounds}")
        for _, result, call, estimate in ready:
            result.round_seconds.append(one_round(call, device, estimate) / steps)
    for entry, result, call, _ in ready:
        if entry.analyse:
            report(f"analysing {entry.name}")
            entry.analyse(call, result)
    meters.release_memory(device)
    return results


def within(step: str, report: Progress) -> Progress:
    """Reports the parts of one step."""
    return lambda part: report(f"{step}: {part}")
