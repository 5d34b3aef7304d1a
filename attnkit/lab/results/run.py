"""The results of one comparison, and all that can be done with them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from attnkit.lab.results import storage, tables
from attnkit.lab.results.plots import Bars, Curves
from attnkit.lab.results.records import Result, device_names, grouped, marked
from attnkit.lab.results.roofline import Roofline
from attnkit.utils import display, files
from attnkit.utils.display import Drawn, FilePath, Shown


class Run(Shown):
    """The results of a benchmark, as `lab.compare` and `lab.load` return them. It prints as a table for each workload.

    Make one yourself to show or plot only some of a run's results.

    Args:
        results: A `Result` for each implementation on each workload.
        hardware: The `name` and sizes of the "cpu", and of the "gpu" if one was used.
        versions: The versions of attnkit, Python and the libraries, by name.

    Attributes:
        results: As given.
        hardware: As given.
        versions: As given.

    Examples:
        >>> from attnkit import lab
        >>> run = lab.compare(["numpy", "cpu.naive"], seq_len=32, num_runs=1)
        >>> stages = lab.Run([x for x in run.results if x.kind == "stage"], run.hardware, run.versions)
        >>> [x.name for x in stages.results]
        ['cpu.naive']
    """

    def __init__(self, results: list[Result], hardware: dict[str, Any], versions: dict[str, str]) -> None:
        self.results, self.hardware, self.versions = results, hardware, versions

    def plot(self) -> Drawn:
        """Plots time, throughput, speed-up and extra memory against the size that the run sweeps.

        If no size varies, it draws a bar for each result instead.

        Returns:
            A picture that a notebook shows, with `save(path)` and `figure()`.

        Raises:
            ValueError: If every result was skipped.

        Examples:
            >>> from attnkit import lab
            >>> plot = lab.compare("numpy", seq_len=[32, 48], num_runs=1).plot()
            >>> plot.figure().axes[0].get_xlabel()
            'length'
        """
        curves = Curves(self._cases(), self._device_names())
        return curves if curves.has_sweep else self._bars()

    def roofline(self) -> Drawn:
        """Places each result under the machine's measured peaks of arithmetic and memory, and says what limits it.

        Returns:
            A table and a picture, with `save(path)` and `figure()`.

        Raises:
            ValueError: If no result has a `roof`.

        Examples:
            >>> from attnkit import lab
            >>> roofline = lab.compare("numpy", seq_len=32, num_runs=1).roofline()
            >>> print(str(roofline).splitlines()[0])
            Roofline, CPU: float32, batch 1, heads 8, length 32, dim 64
        """
        return Roofline(self._cases(), self._device_names())

    def against(self, earlier: "Run") -> Shown:
        """Compares each result with that of the same stage and workload in an earlier run.

        Args:
            earlier: The other run, such as `lab.load` returns.

        Returns:
            Tables of both times, the speed-up, and the noise: the spread of the rounds over their median.

        Examples:
            >>> from attnkit import lab
            >>> run = lab.compare("numpy", seq_len=32, num_runs=1)
            >>> str(run.against(run)).split()[-2:]  # the speed-up and the noise
            ['1.00x', '0%']
        """
        if not isinstance(earlier, Run):
            raise TypeError(f"against takes a run, such as lab.load gives; got {type(earlier).__name__}")
        return _Change(earlier, self)

    def save(self, path: FilePath) -> None:
        """Writes the run to a file.

        Args:
            path: A name that ends in .json, which `lab.load` reads back, or in .csv.

        Raises:
            ValueError: If the name has another ending, or a file is there that is not a saved run of that kind.

        Examples:
            >>> from attnkit import lab
            >>> lab.compare("numpy", seq_len=32, num_runs=1).save("before.json")
            >>> lab.load("before.json").results[0].name
            'numpy'
        """
        if not (kind := {".json": storage.JSON, ".csv": storage.CSV}.get(Path(path).suffix.lower())):
            raise ValueError(f"a run is saved as .json or .csv, and a picture with run.plot().save; got {path}")
        self._save_as(Path(path), kind)

    def _save_as(self, path: Path, kind: files.Kind) -> None:
        if kind is storage.JSON:
            files.save(path, storage.to_json(self.results, self.hardware, self.versions), kind)
        else:
            files.save(path, storage.to_csv(self.results), kind)

    def _bars(self) -> Drawn:
        return Bars(self._cases(), self._device_names())

    def _cases(self) -> list[list[Result]]:
        return list(grouped(self.results, lambda result: result.workload).values())

    def _device_names(self) -> dict[str, str]:
        return device_names(self.hardware, (result.device for result in self.results))

    def _parts(self) -> Iterator[RenderableType]:
        yield from tables.devices(self._device_names())
        for case in self._cases():
            yield from tables.workload(case)
        yield from tables.against_rivals(self._cases())


class _Change(Shown):
    def __init__(self, before: Run, after: Run) -> None:
        self._before, self._after = before, after

    def _parts(self) -> Iterator[RenderableType]:
        for when, run in (("before", self._before), ("after", self._after)):
            yield Text(f"{when}: {'; '.join(run._device_names().values())}")
        unmatched, alone = [x for x in self._before.results if not x.skipped], 0
        for case in self._after._cases():
            pairs = [(_take_match(unmatched, x), x) for x in case if not x.skipped]
            alone += sum(old is None for old, _ in pairs)
            if rows := [_change(old, new) for old, new in pairs if old]:
                yield Text(f"\n{tables.heading(case[0])}", style="bold")
                yield display.table(["stage", "ms before", "ms after", "speed-up", "noise"], rows)
        if alone or unmatched:
            yield Text(f"\nWith no match: {len(unmatched)} results before and {alone} after", style="dim")


def _take_match(earlier: list[Result], result: Result) -> Result | None:
    """The earlier result of the same stage and workload, which is removed from the list."""
    for index, old in enumerate(earlier):
        if old.name == result.name and old.has_workload_of(result):
            return earlier.pop(index)
    return None


def _change(old: Result, new: Result) -> list[str]:
    """A row of the comparison. Its noise is the wider spread of the two runs' rounds."""
    noise = max((max(x.round_seconds) - min(x.round_seconds)) / x.seconds for x in (old, new))
    times = [marked(display.digits(x.seconds * 1e3), x) for x in (old, new)]
    return [new.name, *times, f"{display.digits(old.seconds / new.seconds)}x", f"{noise:.0%}"]
