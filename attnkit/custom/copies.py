"""Copy a rung out, and run the edited copy with that rung's host half."""

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path

from attnkit.core.kernel import Kernel
from attnkit.cpu.kernels import Amx, CpuKernel, Sparse, SparseBackward
from attnkit.custom import source
from attnkit.custom.base import CustomStage
from attnkit.custom.declarations import VERSION
from attnkit.device.cuda_compiler import SOURCE_ROOT
from attnkit.dispatch import registry
from attnkit.gpu.kernel import GpuKernel
from attnkit.utils import files

DRAFT = "draft"
_OTHERS = Amx, Sparse, SparseBackward  # in files of their own
_FILES = {
    "cpu.naive": "naive.py",
    "cpu.blocked": "blocked.py",
    "cpu.simd": "simd.py",
    "cpu.parallel": "simd.py",
    "gpu.naive": "1_naive.cu",
    "gpu.tiled": "2_tiled.cu",
    "gpu.flash": "3_flash.cu",
    "gpu.mma": "4_mma.cu",
    "gpu.hopper": "5_hopper.cu",
    "gpu.fp8": "6_fp8.cu",
}


@dataclass(frozen=True)
class Copy(CustomStage):
    """An edited rung, which is its other base. It has the rung's forward and backward kernels, with the user's code."""

    def own_kernels(self) -> list[Kernel]:
        sources = {"forward": self.origin.source, "backward": self.origin.backward_source}
        rungs_kernels = super(CustomStage, self).kernels()  # type: ignore[safe-super]
        # The first for each operation and dtype is the one whose file was copied.
        firsts = {(x.op, x.dtypes): x for x in reversed(rungs_kernels) if not isinstance(x, _OTHERS)}
        return [_edited(x, edit) for x in reversed(firsts.values()) if (edit := sources.get(x.op))]


def _edited(kernel: Kernel, edit: source.Source) -> Kernel:
    if isinstance(kernel, CpuKernel):
        return dataclasses.replace(kernel, edited_module=functools.partial(source.module_of, edit))
    assert isinstance(kernel, GpuKernel)
    return dataclasses.replace(kernel, edit=edit.in_place_of)


def write(name: str, path: Path, backward: bool) -> None:
    if name != DRAFT and name not in registry.LADDER:
        raise ValueError(f"there is no stage {name!r} to copy; they are {', '.join([DRAFT, *registry.LADDER])}")
    contents = {target: text.encode() for target, text in _texts(name, path, backward).items()}
    for target in contents:
        files.check_writable(target, None)
    for target, content in contents.items():
        files.write_whole(target, content)


def _texts(name: str, path: Path, backward: bool) -> dict[Path, str]:
    rung = registry.LADDER.get(name)
    if path.suffix != (suffix := ".py" if rung and rung.device == "cpu" else ".cu"):
        raise ValueError(f"a copy of {name} must end in {suffix}, got {path}")
    if rung is None:
        return {path: (SOURCE_ROOT / "draft.cu").read_text("utf-8")}
    texts, lines = {}, [f"version = {VERSION}", f'copy_of = "{name}"']
    if name == "gpu.mma":  # float32 has a kernel of its own
        lines.append('dtypes = ["float16", "bfloat16"]')
    if backward:
        original, target = SOURCE_ROOT / "backward" / _FILES[name], path.with_stem(f"{path.stem}_backward")
        if not original.is_file():
            raise ValueError(f"{name} has no backward kernel to copy; gpu.flash, gpu.mma and gpu.hopper do")
        texts[target] = original.read_text("utf-8")
        lines.append('backward = "{}"'.format(target.name.replace("\\", "\\\\").replace('"', '\\"')))
    if rung.device == "cpu":
        comment, original = "#", SOURCE_ROOT.parent / "cpu" / _FILES[name]
    else:
        comment, original = "//", SOURCE_ROOT / "forward" / _FILES[name]
    return texts | {path: "".join(f"{comment} attnkit: {line}\n" for line in lines) + original.read_text("utf-8")}
