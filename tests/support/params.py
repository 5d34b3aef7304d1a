"""The stages, dtypes and cards that tests run on."""

import sys

import pytest

from attnkit.device import cuda_runtime
from attnkit.device.cuda_runtime import Gpu
from attnkit.device.formats import DTYPES
from attnkit.dispatch import registry

F64, F32, F16, BF16 = DTYPES.values()
# The stages that do not take every dtype, with those that they do. float32 stops at dim 256 there.
TENSOR_CORE_STAGES = {"gpu.mma": (F32, F16, BF16), "gpu.hopper": (F16, BF16), "gpu.fp8": (F16, BF16)}
# The most shared memory that a block may have, in KB, by compute capability.
SHARED_KB = {70: 96, 75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
needs_nvrtc = pytest.mark.skipif(sys.platform == "darwin", reason="there is no NVRTC for macOS")


def _marks(device):
    return [pytest.mark.gpu] if device == "gpu" else []


def stage_dtype_params(device=None, dtypes=(F64, F32, F16, BF16)):
    """Every stage with each dtype that it is meant to take."""
    return [
        pytest.param(stage, dtype, id=f"{name}-{dtype}", marks=_marks(stage.device))
        for name, stage in registry.LADDER.items()
        for dtype in dtypes
        if device in (None, stage.device) and dtype in TENSOR_CORE_STAGES.get(name, dtypes)
    ]


every_stage_and_dtype = pytest.mark.parametrize(("stage", "dtype"), stage_dtype_params())
# One dtype for each kernel. Only gpu.mma has a second kernel.
_SPLIT = pytest.param(registry.LADDER["gpu.mma"], F32, id="gpu.mma-float32", marks=_marks("gpu"))
every_gpu_stage = pytest.mark.parametrize(("stage", "dtype"), [*stage_dtype_params("gpu", [F16]), _SPLIT])
every_stage = pytest.mark.parametrize(("stage", "dtype"), [*stage_dtype_params(dtypes=[F16]), _SPLIT])


def on_kernels(*kernels):
    """Runs a test on each `(stage's name, dtype)`."""
    params = [pytest.param(registry.LADDER[name], x, id=f"{name}-{x}", marks=_marks(name[:3])) for name, x in kernels]
    return pytest.mark.parametrize(("stage", "dtype"), params)


# Each kernel that takes variants, with the dtype that it is tested in.
every_variant_kernel = on_kernels(
    *((name, F32) for name in ("cpu.parallel", "gpu.flash", "gpu.mma")), *((name, BF16) for name in TENSOR_CORE_STAGES)
)
# The accuracy rule is eight times as sharp in float16 as in bfloat16.
BACKWARD_KERNELS = ("cpu.parallel", F32), ("gpu.flash", F32), ("gpu.mma", F32), ("gpu.mma", F16), ("gpu.hopper", F16)
every_fast_backward = on_kernels(*BACKWARD_KERNELS)
every_backward = on_kernels(("cpu.naive", F32), *BACKWARD_KERNELS)
both_devices = pytest.mark.parametrize("device", [pytest.param(d, marks=_marks(d)) for d in ("cpu", "gpu")])


def card(capability):
    return Gpu("test", capability, 100, SHARED_KB[capability] * 1024, 2**25, 2**34)


def compilable(capability):
    if capability not in cuda_runtime.architectures():
        pytest.skip(f"this NVRTC has no sm_{capability}")
    return card(capability)
