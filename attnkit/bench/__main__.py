"""Run the benchmark, or one of the workbench's other jobs, from the command line."""

import argparse
import contextlib
import io
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from rich.console import Console, RenderableType
from rich.progress import Progress, TextColumn, TimeElapsedColumn

from attnkit.bench import flags, from_flags, guide, on_dask, outputs
from attnkit.bench.flags import FILE_FLAGS, OPTION_FLAGS, SHAPE_FLAGS
from attnkit.custom import loading, source
from attnkit.device import cuda_runtime
from attnkit.lab import copy, counting, emulation, inspection, load, nsight, planning, tuner
from attnkit.lab.results import records, storage, tables
from attnkit.lab.results.records import Result
from attnkit.lab.results.run import Run
from attnkit.lab.timing import rivals, small_calls
from attnkit.lab.timing.beside_forward import BesideForward
from attnkit.lab.timing.language_models import LanguageModelBenchmark
from attnkit.lab.timing.loop import Benchmark
from attnkit.lab.timing.model import ModelBenchmark, ModelSizes
from attnkit.utils import display
from attnkit.utils.errors import CompileError, KernelError, UnsupportedError
from attnkit.verify import runner


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' names may have characters that its encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = flags.parser()
    given, console = parser.parse_args(arguments), display.plain_console()
    try:
        job = flags.check(given, {name: reads for name, (_, reads) in _JOBS.items()})
        outputs.check(given)
        if given.rivals is not None or given.small_calls:  # before anything starts Numba's threads
            rivals.import_first()
        return _JOBS[job][0](given, console) if job else _sweep(given, console)
    except (ValueError, TypeError, OSError, UnsupportedError, CompileError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}{source.whereabouts(error)}\n")
    except KernelError as error:
        parser.exit(1, f"{error}\n")


def _sweep(given: argparse.Namespace, console: Console) -> int:
    if given.roofline and emulation.is_needed(impl.stage for impl in from_flags.named_stages(given)):
        flags.refuse(given, (*_RUN, "rivals", "output", "plot", "json", "csv"), "no GPU, since nothing can be timed")
        console.print(f"No GPU: {cuda_runtime.what_is_missing()}", style="dim")
        _show_roofline(counting.count(lambda: from_flags.plan(given)).roofline(), given, console)
        return 0
    sweep = from_flags.plan(given)
    if not (given.device or given.grid or given.stages) and "gpu" not in sweep.devices:
        console.print(f"No GPU stages: {cuda_runtime.what_is_missing()}", style="dim")
    status = _time(sweep, given, console, explains=not (given.stages or given.grid or given.decode))
    if not flags.were_given(given, vars(given)):
        _show(guide.next_steps(sweep.devices), console)
    return status


def _beside_forward(given: argparse.Namespace, console: Console) -> int:
    sweep = from_flags.plan(given)
    if others := [impl.name for impl in sweep.implementations if impl.attends and not impl.stage]:
        raise ValueError(f"--jvp and --stats take only stages, got {others[0]}")
    benchmark = BesideForward(sweep.devices, sweep.threads, sweep.rounds, sweep, "jvp" if given.jvp else "stats")
    return _time(benchmark, given, console)


def _model(given: argparse.Namespace, console: Console) -> int:
    stages = list(map(loading.resolve, from_flags.stage_names(given)))
    if len(stages) > 1 or given.rivals:
        raise ValueError("--model takes at most one stage, and --rivals with no name: its rival is transformers")
    devices, sizes = planning.choose_devices(given.device, stages), from_flags.given_sizes(given, ModelSizes._fields)
    choices = devices, None, given.num_runs or 5, sizes, next(iter(stages), None), given.rivals is not None
    benchmark = ModelBenchmark(*choices) if given.model == "gpt2" else LanguageModelBenchmark(*choices, given.model)
    return _time(benchmark, given, console)


def _distributed(given: argparse.Namespace, console: Console) -> int:
    with on_dask.plan(given) as sweep:
        return _time(sweep, given, console)


def _small_calls(given: argparse.Namespace, console: Console) -> int:
    devices, results = planning.choose_devices(given.device), list[Result]()
    devices = devices if given.device else devices[-1:]  # the GPU alone, if there is one
    try:
        run = _run(small_calls.SmallCalls(devices, None, given.num_runs or 5), console, results.extend)
    finally:  # a run that fails or is interrupted still shows the rows that it finished
        console.print(*small_calls.table(results), sep="\n")
    return _finish(run, given, console)


def _time(benchmark: Benchmark, given: argparse.Namespace, console: Console, explains: bool = False) -> int:
    run = _run(benchmark, console, lambda case: _show(tables.workload(case), console))
    _show(tables.against_rivals(run._cases()), console)
    if explains:
        _show(guide.key(run.results), console)
    return _finish(run, given, console)


def _show(parts: Iterable[RenderableType], console: Console) -> None:
    for part in parts:
        console.print(part)


def _run(benchmark: Benchmark, console: Console, show: Callable[[list[Result]], None]) -> Run:
    console.print(*tables.devices(records.device_names(benchmark.hardware(), benchmark.devices)), sep="\n")
    with _progress(console) as report:
        return benchmark.run(report, show)


def _load(given: argparse.Namespace, console: Console) -> int:
    *earlier, run = map(load, given.load)
    console.print(run.against(earlier[0]) if earlier else run)
    if not earlier:
        _show(guide.key(run.results), console)
    return _finish(run, given, console)


def _finish(run: Run, given: argparse.Namespace, console: Console) -> int:
    """Writes the files that the flags ask for, and gives the exit status."""
    for path, kind in ((given.json, storage.JSON), (given.csv, storage.CSV)):
        if path:
            run._save_as(path, kind)
    if given.output:
        run._bars().save(given.output)
    if given.plot:
        run.plot().save(given.plot)
    if given.roofline:
        _show_roofline(run.roofline(), given, console)
    return _verify(run.results, console) if given.verify else 0


def _show_roofline(roofline: display.Drawn, given: argparse.Namespace, console: Console) -> None:
    console.print(roofline)
    if isinstance(given.roofline, Path):
        roofline.save(given.roofline)


def _verify(everything: list[Result], console: Console) -> int:
    checked = [result for result in everything if result.checked and not result.skipped]
    wrong = [result for result in checked if result.wrong]
    for result in wrong:
        allowed = f"error {result.in_words(result.error)}, allowed {result.in_words(result.allowed_error)}"
        console.print(f"WRONG: {result.name} on {', '.join(result.facts)}: {allowed}", style="bold red")
    right, skipped = len(checked) - len(wrong), len(everything) - len(checked)
    console.print(f"{right} of {len(checked)} results meet the accuracy rule; {skipped} skipped or unchecked.")
    return 1 if wrong or not checked else 0


def _copy(given: argparse.Namespace, console: Console) -> int:
    copy(*given.copy, backward=given.backward)
    console.print(f"Wrote {given.copy[1]}. Name it in --stages to time it, and add --matrix to verify it.")
    return 0


def _matrix(given: argparse.Namespace, console: Console) -> int:
    time_limit, passed = given.time_limit or runner.TIME_LIMIT, True
    for stage in list(map(loading.resolve, from_flags.stage_names(given))):
        with emulation.where_needed(stage) as note, _progress(console) as report:
            found = runner.verify(stage, given.dtype, True, True, given.sanitizer, time_limit, note, report)
        console.print(found, "")
        passed &= found.passed
    return 0 if passed else 1


def _inspect(given: argparse.Namespace, console: Console) -> int:
    stage = from_flags.named_stages(given)[0].stage
    with emulation.where_needed(stage) as note:
        found = inspection.inspect(*from_flags.plan(given).single(), note)
    if given.inspect is True:
        console.print(found)
    else:
        print(getattr(found, given.inspect))  # whole lines, for a file or a pager
    return 0


def _count(given: argparse.Namespace, console: Console) -> int:
    console.print(counts := counting.count(lambda: from_flags.plan(given)))
    if given.plot:
        counts.save(given.plot)
    if given.roofline:
        _show_roofline(counts.roofline(), given, console)
    return 0


def _ncu(given: argparse.Namespace, console: Console) -> int:
    console.print(nsight.profile(*from_flags.plan(given).single(), given.ncu))
    return 0


def _tune(given: argparse.Namespace, console: Console) -> int:
    sweep = from_flags.plan(given)
    for impl in sweep.implementations:
        with _progress(console) as report:
            found = tuner.tune(sweep.with_only(impl), {}, report)
        console.print(found)
    return 0


_WORKLOAD = (*SHAPE_FLAGS, *OPTION_FLAGS, "dtype", "causal", "backward", "deterministic", "inputs", "stages")
_RUN = ("verify", "device", "num_runs")
_DASK = ("dtype", "causal", "window", "backward", "workers", "chunk")
_BESIDE_FORWARD = (*(x for x in _WORKLOAD if x != "backward"), *_RUN, "grid", "decode", "threads", "json", "csv")
# The flags that choose another job than the sweep, each with its function and the other flags that it reads.
_JOBS = {
    "copy": (_copy, ("backward",)),
    "matrix": (_matrix, ("stages", "dtype", "sanitizer", "time_limit")),
    "inspect": (_inspect, _WORKLOAD),
    "count": (_count, (*_WORKLOAD, "plot", "roofline")),
    "ncu": (_ncu, _WORKLOAD),
    "tune": (_tune, (*SHAPE_FLAGS, "dtype", "causal", "inputs", "stages", "num_runs")),
    "jvp": (_beside_forward, _BESIDE_FORWARD),
    "stats": (_beside_forward, _BESIDE_FORWARD),
    "model": (_model, (*_RUN, *FILE_FLAGS, *ModelSizes._fields, "stages", "rivals")),
    "distributed": (_distributed, (*_RUN, *FILE_FLAGS, *SHAPE_FLAGS, *_DASK)),
    "small_calls": (_small_calls, (*_RUN, "json", "csv")),
    "load": (_load, (*FILE_FLAGS, "verify")),
}


@contextlib.contextmanager
def _progress(console: Console) -> Iterator[Callable[[str], None]]:
    columns = TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    # It redraws only between measurements: a thread of its own would take time from them.
    with Progress(*columns, console=console, transient=True, auto_refresh=False) as progress:
        task = progress.add_task("", total=None)
        yield lambda step: progress.update(task, description=step, refresh=True)


if __name__ == "__main__":
    sys.exit(main())
