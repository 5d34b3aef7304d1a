"""The GPU's rungs, each with its settings and its list of kernels."""

from dataclasses import dataclass
from typing import ClassVar

from attnkit.core.kernel import Kernel
from attnkit.core.stage import Stage, setting
from attnkit.device import cuda_runtime
from attnkit.gpu import (
    decode,
    flash,
    fp8,
    hopper,
    hopper_decode,
    hopper_wide,
    jvp,
    mma,
    mma_backward,
    mma_float32,
    mma_wide,
    stats,
    three_pass,
)
from attnkit.gpu.dequantize import Dequantized
from attnkit.gpu.kernel import GpuKernel


@dataclass(frozen=True)
class GpuStage(Stage):
    device = "gpu"
    min_capability: ClassVar[int] = 70

    def why_not_on(self, capability: int) -> str | None:
        is_too_old = capability < self.min_capability
        return f"it needs compute capability {self.min_capability / 10} or later" if is_too_old else None

    def why_unavailable(self) -> str | None:
        if missing := cuda_runtime.what_is_missing():
            return missing
        gpu = cuda_runtime.current_gpu()
        if reason := self.why_not_on(gpu.capability):
            return f"{reason}, and the {gpu.name} has {gpu.capability / 10}"
        return cuda_runtime.why_nvrtc_does_not_suit(gpu)

    def unless_tiled(self, *kernels: Kernel) -> list[Kernel]:
        """Whoever sets a stage's tiles means to run the kernel that has them, so then these others are left out."""
        return [] if self.tuned_settings else [*kernels]


def _others(of_jvp: GpuKernel, *of_stats: GpuKernel) -> list[Kernel]:
    """The kernels of the JVP and of the statistics. They choose their own tiles."""
    return [of_jvp, *of_stats, *map(Dequantized, of_stats)]


@dataclass(frozen=True)
class GpuNaive(GpuStage):
    name = "gpu.naive"
    idea = "three kernels: scores, softmax, output"

    def kernels(self) -> list[Kernel]:
        return [three_pass.Naive()]


@dataclass(frozen=True)
class GpuTiled(GpuStage):
    name = "gpu.tiled"
    idea = "shared-memory tiles and warp reductions"

    tile: int | None = setting(range(4, 33))

    def kernels(self) -> list[Kernel]:
        return [three_pass.Tiled(self.tile or 16)]


@dataclass(frozen=True)
class GpuFlash(GpuStage):
    name = "gpu.flash"
    idea = "one fused kernel with online softmax"

    block_q: int | None = setting(range(flash.SIDE, 129, flash.SIDE))
    block_kv: int | None = setting(range(flash.SIDE, 129, flash.SIDE))

    def kernels(self) -> list[Kernel]:
        forward, others = flash.Forward(self.block_q, self.block_kv), _others(jvp.Flash(), stats.Simt())
        return [forward, *self.unless_tiled(decode.Simt()), flash.Backward(), *others]


@dataclass(frozen=True)
class GpuMma(GpuStage):
    name = "gpu.mma"
    idea = "tensor cores: mma.sync, ldmatrix, cp.async and swizzles"
    min_capability = 80

    block_q: int | None = setting((64, 128))
    block_kv: int | None = setting(range(16, 129, 16))

    def kernels(self) -> list[Kernel]:
        forward = mma.Forward(self.block_q, self.block_kv), mma.ForwardFloat32(self.block_q, self.block_kv)
        wide = mma_wide.Forward(), mma_wide.Decode(), mma_wide.Backward()
        for_caches = decode.Mma(), decode.SimtFloat32(), *map(Dequantized, forward)
        backward = mma_backward.Backward(), mma_float32.Backward()
        others = _others(jvp.Mma(), stats.TensorCores(uses_wgmma=False), stats.TensorCoresFloat32())
        return [*forward, *backward, *self.unless_tiled(*for_caches, *wide), *others]


@dataclass(frozen=True)
class GpuHopper(GpuStage):
    name = "gpu.hopper"
    idea = "wgmma, TMA, warp specialisation and persistent scheduling"

    block_q: int | None = setting((128, 192))
    block_kv: int | None = setting(range(32, 257, 16))
    atomics: int | None = setting((0, 1), is_tuned=False)  # 1 gives up repeatable bits of d_q for speed

    def why_not_on(self, capability: int) -> str | None:
        return None if capability == hopper.CAPABILITY else "it needs compute capability 9.0"

    def kernels(self) -> list[Kernel]:
        forward, backward = hopper.Forward(self.block_q, self.block_kv), hopper.Backward(bool(self.atomics))
        wide = hopper_wide.Forward(), hopper_wide.Decode(), hopper_wide.Backward()
        for_caches = hopper_decode.Decode(), decode.Mma(), Dequantized(forward)
        # Short sequences, and small blocks of `indices`, have too few rows for `wgmma`.
        untiled = self.unless_tiled(*for_caches, mma.Forward(), *wide)
        others = _others(jvp.Hopper(), stats.TensorCores(uses_wgmma=True))
        return [forward, backward, mma_backward.Backward(), *untiled, *others]


@dataclass(frozen=True)
class GpuFp8(GpuStage):
    name = "gpu.fp8"
    idea = "8-bit tensor cores, with two-level accumulation"
    is_approximate = True

    why_not_on = GpuHopper.why_not_on

    def kernels(self) -> list[Kernel]:
        # Decoding and gathered keys use each key so few times that quantizing it would not pay. They stay in 16 bits.
        in_16_bits = hopper_decode.Decode(), decode.Mma(), mma.Forward()
        return [fp8.Forward(), Dequantized(fp8.Forward()), *in_16_bits]
