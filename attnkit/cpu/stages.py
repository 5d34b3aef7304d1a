"""The CPU's rungs, each with its settings and its list of kernels."""

from dataclasses import dataclass

from attnkit.core.kernel import Kernel
from attnkit.core.stage import Stage, setting
from attnkit.cpu import kernels as cpu

_BLOCK_SIZES = range(1, 4097)


@dataclass(frozen=True)
class CpuStage(Stage):
    device = "cpu"


@dataclass(frozen=True)
class CpuNaive(CpuStage):
    name = "cpu.naive"
    idea = "three plain loops"

    def kernels(self) -> list[Kernel]:
        return [forward := cpu.Naive(), cpu.NaiveBackward(forward)]


@dataclass(frozen=True)
class CpuBlocked(CpuStage):
    name = "cpu.blocked"
    idea = "cache blocks and online softmax"

    block_q: int | None = setting(_BLOCK_SIZES)
    block_kv: int | None = setting(_BLOCK_SIZES)

    def kernels(self) -> list[Kernel]:
        return [cpu.Blocked(self.block_q or 128, self.block_kv or 128)]


@dataclass(frozen=True)
class CpuSimd(CpuStage):
    name = "cpu.simd"
    idea = "packed layouts and register-blocked vectors"

    block_q: int | None = setting(_BLOCK_SIZES)
    block_kv: int | None = setting(_BLOCK_SIZES)

    def max_threads(self) -> int:
        return 1

    def kernels(self) -> list[Kernel]:
        forward = cpu.Simd(self.block_q, self.block_kv, threads=1)
        return [*_for_indices(1), forward, cpu.SimdBackward(forward, threads=1), *_untiled(1)]


@dataclass(frozen=True)
class CpuParallel(CpuSimd):
    name = "cpu.parallel"
    idea = "that kernel on every core, with tasks taken dynamically"

    threads: int | None = setting(range(1, 1025), is_tuned=False)

    def max_threads(self) -> int:
        return cpu.Simd(threads=self.threads).max_threads()

    def kernels(self) -> list[Kernel]:
        forward = cpu.Simd(self.block_q, self.block_kv, threads=self.threads)
        # Whoever sets the tiles means to run the kernel that has them.
        others = [] if self.tuned_settings else [cpu.Amx(threads=self.threads), cpu.Decode(threads=self.threads)]
        backward = cpu.SimdBackward(forward, threads=self.threads)
        return [*_for_indices(self.threads), *others, forward, backward, *_untiled(self.threads)]


def _untiled(threads: int | None) -> list[Kernel]:
    """These choose their own tiles."""
    return [cpu.Jvp(threads=threads), cpu.Stats(threads=threads)]


def _for_indices(threads: int | None) -> list[Kernel]:
    return [forward := cpu.Sparse(threads=threads), cpu.SparseBackward(forward, threads=threads)]
