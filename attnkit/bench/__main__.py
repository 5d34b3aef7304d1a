"""Run the benchmark from the command line."""

import sys
from collections.abc import Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from attnkit import cuda_runtime
from attnkit.bench import flags, results, rivals, tables
from attnkit.bench.race import race
from attnkit.bench.results import Result
from attnkit.files import write_whole


def main(arguments: Sequence[str] | None = None) -> int:
    parser = flags.parser()
    given = parser.parse_args(arguments)
    try:
        plan = flags.plan(given)
    except (ValueError, TypeError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")

    console = Console(markup=False, highlight=False, emoji=False)
    hardware = results.hardware(plan.devices, plan.threads)
    device_names = {device: results.describe_device(hardware, device) for device in plan.devices}
    for device, name in device_names.items():
        console.print(f"{device.upper()}: {name}")
    if not (given.device or given.grid or given.stages) and "gpu" not in plan.devices:
        console.print(f"No GPU stages: {cuda_runtime.what_is_missing()}", style="dim")
    console.print()

    races = _run(plan, given.num_runs, console)
    if len(races) > 1:
        for line in tables.against_rivals(races):
            console.print(line)
    everything = [result for race_results in races for result in race_results]
    if given.json:
        versions = results.versions(plan.devices) | rivals.versions()
        write_whole(given.json, results.to_json(everything, hardware, versions))
    if given.output:
        from attnkit.bench import plot  # matplotlib is slow to import

        write_whole(given.output, plot.render(races, device_names, given.output.suffix))
    return _verify(everything, console) if given.verify else 0


def _run(plan: flags.Plan, rounds: int, console: Console) -> list[list[Result]]:
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    races: list[list[Result]] = []
    # It redraws only between measurements: a thread of its own would take time from them.
    with Progress(*columns, console=console, transient=True, auto_refresh=False) as progress:
        task = progress.add_task("", total=len(plan.workloads))

        def report(step: str) -> None:
            progress.update(task, description=step, completed=len(races), refresh=True)

        for workload in plan.workloads:
            entrants = [entrant for entrant in plan.contenders if entrant.enters(workload)]
            races.append(race(workload, entrants, rounds, plan.time_limit, report))
            for part in tables.workload(races[-1]):
                console.print(part)
    return races


def _verify(everything: list[Result], console: Console) -> int:
    checked = [result for result in everything if result.checked and not result.skipped]
    wrong = [result for result in checked if result.wrong]
    for result in wrong:
        allowed = f"error {result.error:.1e}, allowed {result.allowed_error:.1e}"
        console.print(f"WRONG: {result.name} on {tables.title(result)}: {allowed}", style="bold red")
    skipped = len(everything) - len(checked)
    console.print(
        f"{len(checked) - len(wrong)} of {len(checked)} results meet the accuracy rule; {skipped} skipped or unchecked."
    )
    return 1 if wrong or not checked else 0


if __name__ == "__main__":
    sys.exit(main())
