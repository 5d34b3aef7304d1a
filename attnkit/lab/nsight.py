"""One call under Nsight Compute, and what it measured beside the model."""

import csv
import io
import math
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rich.console import RenderableType
from rich.text import Text

from attnkit.core.stage import Stage
from attnkit.device import cuda_runtime
from attnkit.lab.timing import costs, implementations, meters, peaks
from attnkit.lab.workloads.specs import Workload
from attnkit.utils import display, files
from attnkit.utils.display import digits
from attnkit.utils.errors import UnsupportedError
from attnkit.verify.child import Child, Died

REPORT = "attnkit.ncu-rep"
KIND = files.Kind("a report of Nsight Compute", files.starts_with(rb"NVR\x00"))
_TIME_LIMIT = 900  # seconds; the profiler runs each kernel many times
_SECTIONS = ["SpeedOfLight", "LaunchStats", "Occupancy", "SchedulerStats", "WarpStateStats"]
_SECTIONS += ["ComputeWorkloadAnalysis", "MemoryWorkloadAnalysis"]
_UNITS = {"SM": "sm__throughput", "L1": "l1tex__throughput", "L2": "lts__throughput", "memory": "dram__throughput"}
_BUSY = {name: f"{unit}.avg.pct_of_peak_sustained_elapsed" for name, unit in _UNITS.items()}
_DURATION, _TRAFFIC = "gpu__time_duration.sum", ("dram__bytes_read.sum", "dram__bytes_write.sum")


class Measured(NamedTuple):
    name: str
    seconds: float
    memory_bytes: float
    busy: dict[str, float]  # each unit's share of its peak


class Profile(display.Shown):
    """What Nsight Compute measured, as `lab.profile` returns it. It prints as tables.

    Attributes:
        report: The path of the saved report.
        kernels: An entry for each launch, with its `name`, `seconds` and `memory_bytes`. Its `busy` gives the share of
            their peaks that "SM", "L1", "L2" and "memory" reached.
        measured_bytes: The bytes that all the kernels read from and wrote to DRAM.
        modelled_bytes: The bytes that the roofline model expects.

    Examples:
        >>> from attnkit import lab
        >>> found = lab.profile("gpu.tiled", seq_len=1024)  # doctest: +SKIP
        >>> [kernel.name for kernel in found.kernels]  # doctest: +SKIP
        ['tiled_scores', 'tiled_softmax', 'tiled_output']
    """

    def __init__(self, title: str, report: Path, kernels: list[Measured], flops: int, modelled_bytes: int) -> None:
        self.report, self.kernels, self.modelled_bytes = report, kernels, modelled_bytes
        self.measured_bytes = sum(kernel.memory_bytes for kernel in kernels)
        self._title, self._flops = title, flops

    def _parts(self) -> Iterator[RenderableType]:
        yield Text(self._title, style="bold")
        rows = [
            [name[:40], *map(digits, (seconds * 1e3, size / 1e6)), *(f"{share:.0%}" for share in busy.values())]
            for name, seconds, size, busy in self.kernels
        ]
        yield display.table(["kernel", "ms", "MB", *(f"{unit}\nbusy" for unit in _BUSY)], rows)
        seconds = sum(kernel.seconds for kernel in self.kernels)
        rows = [
            [name, *map(digits, (size / 1e6, size / seconds / 1e9, self._flops / max(size, 1)))]
            for name, size in (("measured", self.measured_bytes), ("modelled", self.modelled_bytes))
        ]
        yield Text()
        yield display.table(["memory traffic", "MB", "GB/s", "FLOPs/byte"], rows)
        ratio = f"The traffic is {self.measured_bytes / self.modelled_bytes:.2f} times the model's"
        yield Text(f"{ratio}, at {digits(self._flops / seconds / 1e9)} GFLOP/s. The report is {self.report}")


def profile(stage: Stage, workload: Workload, report: Path) -> Profile:
    meters.refuse_emulator([stage.device])
    if stage.device != "gpu":
        raise ValueError(f"Nsight Compute profiles a GPU stage, which {stage} is not")
    if report.suffix != ".ncu-rep":
        raise ValueError(f"the report's name must end in .ncu-rep, got {report}")
    files.check_writable(report, KIND)
    ncu = cuda_runtime.find_tool("ncu", "it is NVIDIA's Nsight Compute")
    with tempfile.TemporaryDirectory() as folder:
        draft, metrics = Path(folder, REPORT), ",".join([_DURATION, *_TRAFFIC, *_BUSY.values()])
        flags = ["--profile-from-start", "off", "--clock-control", "none", "--metrics", metrics]
        flags += [f"--section={section}" for section in _SECTIONS]
        with Child(stage, _TIME_LIMIT, [ncu, *flags, "--log-file", "{log}", "--export", str(draft)]) as child:
            try:
                flops, modelled_bytes = child.call(_one_call, workload)
            except Died as error:
                raise UnsupportedError(f"the call failed under Nsight Compute: {error}\n{child.new_log()}") from error
            child.finish()
            if not draft.exists():
                raise UnsupportedError(f"Nsight Compute wrote no report:\n{child.new_log()}")
        files.save(report, draft.read_bytes(), KIND)
        command = [ncu, "--import", str(draft), "--page", "raw", "--csv", "--print-units", "base"]
        kernels = read_table(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    return Profile(f"{stage} on {workload}", report, kernels, flops, modelled_bytes)


def read_table(text: str) -> list[Measured]:
    def number(row: dict[str, str], metric: str) -> float:
        value = row.get(metric, "n/a")
        return math.nan if value == "n/a" else float(value.replace(",", ""))

    return [
        Measured(
            row["Kernel Name"],
            number(row, _DURATION) / 1e9,
            sum(number(row, metric) for metric in _TRAFFIC),
            {unit: number(row, metric) / 100 for unit, metric in _BUSY.items()},
        )
        for row in csv.DictReader(io.StringIO(text))
        if row["Kernel Name"]  # the row of units has none
    ]


def _one_call(stage: Stage, workload: Workload) -> tuple[int, int]:
    """Runs in the child process, under the profiler. Gives the call's operations and its modelled bytes."""
    cuda, impl, task = cuda_runtime.cupy().cuda, implementations.from_stage(stage), workload.task()
    call = impl.prepare(task)
    call()  # compiles
    cuda.Device().synchronize()
    cuda.profiler.start()
    call()
    cuda.Device().synchronize()
    cuda.profiler.stop()
    return costs.flops(task), peaks.modelled_bytes(impl, task, workload.min_bytes(task.problem))
