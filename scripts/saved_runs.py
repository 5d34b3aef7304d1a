"""Reading the runs in docs/runs. A run's name is its folder and its stem, such as "gpu/forward"."""

from functools import cache

from measure import FOLDER, flags_of

from attnkit import lab
from attnkit.lab.results.records import device_names, grouped

Case = list[lab.Result]  # all that was timed on one workload


@cache
def load(name: str) -> lab.Run:
    run = lab.load(FOLDER / f"{name}.json")
    if wrong := [result for result in run.results if result.wrong]:
        raise ValueError(f"the run {name} has a wrong result: {wrong[0].name} on {', '.join(wrong[0].facts)}")
    return run


def cases(name: str) -> list[Case]:
    by_workload = grouped(load(name).results, lambda result: result.workload)
    return [[result for result in case if not result.skipped] for case in by_workload.values()]


def hardware(name: str) -> str:
    """The devices on which the run timed something."""
    run = load(name)
    found = device_names(run.hardware, (result.device for result in run.results))
    if "cpu" in found:
        found["cpu"] = "{name} ({threads} threads, {vectors})".format(**run.hardware["cpu"])
    return " and ".join(found.values()).replace("(R)", "")


def command(name: str) -> str:
    return f"`python -m attnkit.bench {' '.join(flags_of(*name.split('/')))}`"


def source(names: list[str]) -> str:
    """The commands of these runs, and the hardware of each."""
    by_hardware = grouped(dict.fromkeys(names), hardware)
    return " ".join(f"Measured on {where} by {', '.join(map(command, own))}." for where, own in by_hardware.items())
