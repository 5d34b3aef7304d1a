"""The nine steps of lessons 6 and 7 as stages, and what each of them gains."""

from typing import Any

import matplotlib.pyplot as plt
from IPython.display import Markdown

from attnkit import lab
from course.excerpts import KERNELS

FILES = {
    "mma.sync": "1_mma_sync.cu",
    "swizzle": "2_swizzle.cu",
    "ldmatrix": "3_ldmatrix.cu",
    "pipeline": "4_pipeline.cu",
    "wgmma": "5_wgmma.cu",
    "TMA": "6_tma.cu",
    "warp specialisation": "7_warp_specialisation.cu",
    "ping-pong": "8_ping_pong.cu",
    "persistence": "9_persistence.cu",
}
WORKLOAD: dict[str, Any] = {"batch_size": 4, "num_heads": 16, "seq_len": 2048, "head_dim": 128, "dtype": "bfloat16"}


def _stage(name: str) -> lab.Stage | str:
    return lab.kernel(KERNELS / FILES[name], name=name) if name in FILES else name


def count(*names: str) -> Markdown:
    """What the emulator counts for some steps, on one head of 256 tokens."""
    lines = ["| step | requests to global memory | requests to shared memory | bank conflicts |", "|---|--:|--:|--:|"]
    for name in names:
        total = lab.count(_stage(name), batch_size=1, num_heads=1, seq_len=256).total
        lines.append(f"| {name} | {total.global_requests:,} | {total.shared_requests:,} | {total.bank_conflicts:,} |")
    return Markdown("\n".join(lines))


class Staircase:
    """The speeds of a run's stages, each of which is one step up from the one before."""

    @staticmethod
    def measure(names: list[str]) -> lab.Run:
        """Times steps and built-in stages."""
        return lab.compare([_stage(name) for name in names], **WORKLOAD)

    def __init__(self, run: lab.Run) -> None:
        if failed := [result.name for result in run.results if not result.passed]:
            raise RuntimeError(f"{', '.join(failed)} did not run, or gave a wrong result:\n{run}")
        self.card, self.names = run.hardware["gpu"]["name"], [result.name for result in run.results]
        self.speed = {x.name: x.flops / x.seconds / 1e12 for x in run.results}  # in TFLOP/s, as is the next
        self.ceiling = {x.name: x.roof.flops_per_second / 1e12 for x in run.results if x.roof}

    def share(self, name: str) -> float:
        """Its speed over the measured peak of the unit that does its products."""
        return self.speed[name] / self.ceiling[name]

    def gain(self, name: str) -> float:
        """Its speed over that of the step before."""
        return self.speed[name] / self.speed[self.names[self.names.index(name) - 1]]

    def plot(self, last: str) -> None:
        """The steps so far. The later ones stay hidden, so that they can still be predicted."""
        names = self.names[: self.names.index(last) + 1]
        _, axes = plt.subplots(figsize=(8, 1.2 + 0.36 * len(names)), layout="constrained")
        axes.barh(names, [self.ceiling[x] for x in names], color="0.92", edgecolor="0.6", label="its ceiling")
        axes.barh(names, [self.speed[x] for x in names], color="steelblue", label="measured")
        for row, name in enumerate(names):
            text = f"{self.speed[name]:.0f}" + (f"  ({self.gain(name):.2f}x)" if row else "")
            axes.text(self.speed[name] + 5, row, text, va="center", fontsize=9)
        axes.set(xlabel=f"TFLOP/s on an {self.card}", xlim=(0, 1.03 * max(self.ceiling.values())))
        axes.invert_yaxis()
        axes.figure.legend(loc="outside upper right", ncols=2, frameon=False, fontsize=9)
        plt.show()

    def table(self) -> Markdown:
        """Each gain, as the product of a higher ceiling and a better use of it."""
        lines = ["| step | TFLOP/s | ceiling | share of it | gain | from the ceiling | from the share |"]
        lines.append("|---|--:|--:|--:|--:|--:|--:|")
        for before, name in zip([None, *self.names], self.names, strict=False):
            higher = self.ceiling[name] / self.ceiling[before] if before else 1
            factors = [f"{x:.2f}x" for x in (self.gain(name), higher, self.gain(name) / higher)] if before else [""] * 3
            cells = [name, f"{self.speed[name]:.0f}", f"{self.ceiling[name]:.0f}", f"{self.share(name):.0%}", *factors]
            lines.append(f"| {' | '.join(cells)} |")
        return Markdown("\n".join(lines))
