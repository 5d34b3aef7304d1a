"""What the compilers made of a stage."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import RenderableType
from rich.text import Text

from attnkit.core.stage import Stage
from attnkit.cpu.kernels import CpuKernel
from attnkit.cpu.stages import CpuSimd, CpuStage
from attnkit.custom.base import CustomStage
from attnkit.device import cuda_compiler, cuda_runtime, launch
from attnkit.device.cuda_compiler import Binary, Program
from attnkit.dispatch import plans
from attnkit.gpu.stages import GpuStage
from attnkit.lab.timing.implementations import from_stage
from attnkit.lab.workloads.specs import Task, Workload
from attnkit.utils import display
from attnkit.utils.errors import UnsupportedError

_HEADINGS = "kernel", "blocks", "threads", "registers", "shared\nbytes", "spilled\nbytes", "blocks\n/SM", "occupancy"
_ELF_ABI_VERSION, _ELF_ARCHITECTURE = 8, 48  # offsets in a cubin's header; the second holds in ABI version 7


class KernelFacts(NamedTuple):
    name: str
    blocks: int
    threads: int
    registers: int  # of a thread
    shared_bytes: int  # of a block
    spill_bytes: int  # that a thread stores
    resident_blocks: int  # on a multiprocessor
    occupancy: float  # the resident blocks' share of the threads that a multiprocessor can hold


class Inspection(display.Shown):
    """What the compiler made of a stage, as `lab.inspect` returns it. It prints as a table.

    Attributes:
        kernels: For a GPU stage, an entry for each launch. Each has the kernel's `name`, the grid's `blocks`, a block's
            `threads` and `shared_bytes`, a thread's `registers` and `spill_bytes`, and an SM's `resident_blocks` and
            `occupancy`, from 0 to 1. For a CPU stage it is empty.

    Examples:
        >>> from attnkit import lab
        >>> found = lab.inspect("gpu.tiled", seq_len=64, dtype="float32")
        >>> found.kernels[0].threads, "ld.shared" in found.ptx
        (256, True)
    """

    def __init__(self, title: str, kernels: list[KernelFacts], binaries: list[Binary], assembly: str = "") -> None:
        self.kernels, self._title, self._binaries, self._assembly = kernels, title, binaries, assembly

    @property
    def ptx(self) -> str:
        """A GPU stage's PTX, as text."""
        if self._assembly:
            raise UnsupportedError("a CPU stage has no PTX; ask for its assembly")
        return "\n".join(binary.ptx for binary in self._binaries)

    @property
    def sass(self) -> str:
        """A GPU stage's SASS, as text. It needs `nvdisasm`."""
        if self._assembly:
            raise UnsupportedError("a CPU stage has no SASS; ask for its assembly")
        return "\n".join(disassemble(binary.cubin) for binary in self._binaries)

    @property
    def assembly(self) -> str:
        """A CPU stage's assembly, or a GPU stage's SASS."""
        return self._assembly or self.sass

    def _parts(self) -> Iterator[RenderableType]:
        yield Text(self._title, style="bold")
        if self.kernels:
            rows = [[each.name, *(f"{x:,}" for x in each[1:-1]), f"{each.occupancy:.0%}"] for each in self.kernels]
            yield display.table(_HEADINGS, rows)
            for binary in self._binaries:
                yield from (Text(line) for line in binary.log.splitlines() if re.search("warning|Performance", line))
            return
        instructions = re.findall(r"^\t([a-z].*)", self._assembly, re.MULTILINE)
        kinds = {
            "all": "",
            "fused multiply-adds": r"^(vfn?m(add|sub)|fml[as]|fn?madd)",
            **{f"on {bits}-bit vectors": rf"p[sd]\s.*%{x}mm" for bits, x in ((512, "z"), (256, "y"), (128, "x"))},
            "calls": r"^(call|blr?\s)",
        }
        counts = {kind: sum(bool(re.search(mark, line)) for line in instructions) for kind, mark in kinds.items()}
        yield display.table(["instructions", "count"], [[kind, f"{n:,}"] for kind, n in counts.items() if n])


def inspect(stage: Stage, workload: Workload, note: str) -> Inspection:
    task, title = workload.task(), f"{stage} on {workload}\n{note}".strip()
    if not isinstance(stage, (CpuStage, GpuStage)):
        raise UnsupportedError(f"{stage} is not compiled by attnkit, so it cannot be inspected")
    if isinstance(stage, CpuStage):
        return Inspection(title, [], [], _cpu_assembly(stage, task))
    launches: list[launch.Launch] = []
    with launch.watching(lambda _: None):  # nothing is started, so even a kernel that would crash can be looked at
        call = from_stage(stage).prepare(task)
        with launch.watching(launches.append):
            call()
    programs = dict.fromkeys(each.function.program for each in launches)
    return Inspection(title, list(map(_facts, launches)), list(map(_assembled, programs)))


def _assembled(program: Program) -> Binary:
    """The emulator's programs stop at PTX, so this compiles them for the real card."""
    return cuda_compiler.build(program._replace(architecture=program.architecture.replace("compute_", "sm_")))


def resources(binary: Binary, name: str) -> tuple[int, int, int]:
    """Registers, bytes of shared memory and bytes spilled, from the assembler's report."""
    found = re.search(rf"properties for {name}\n.*?(\d+) bytes spill stores.*\n.*Used (\d+) registers(.*)", binary.log)
    assert found, binary.log
    static = re.search(r"(\d+) bytes smem", found[3])
    return int(found[2]), binary.shared_bytes + (int(static[1]) if static else 0), int(found[1])


def disassemble(cubin: bytes) -> str:
    # nvdisasm 13 refuses sm_70, and PyPI has no older one. Code for sm_70 is valid for sm_75, so it is read as that.
    if cubin[_ELF_ABI_VERSION] == 7 and cubin[_ELF_ARCHITECTURE] == 70:
        relabelled = bytearray(cubin)
        relabelled[_ELF_ARCHITECTURE] = 75
        return disassemble(bytes(relabelled)).replace("EF_CUDA_SM75", "EF_CUDA_SM70")
    reason = "nvdisasm is not installed"
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(cubin)
        for tool in cuda_runtime.find_tools("nvdisasm"):  # the one on the PATH may be older than NVRTC
            done = subprocess.run([tool, "--print-code", "--print-line-info", path], capture_output=True, text=True)
            if not done.returncode:
                return done.stdout
            reason = f"{tool} cannot read this binary ({done.stderr.strip()})"
    raise UnsupportedError(f"{reason}; run pip install --upgrade nvidia-cuda-nvdisasm cuda-pathfinder")


def _facts(each: launch.Launch) -> KernelFacts:
    cuda, function, threads = cuda_runtime.cupy().cuda, each.function, each.threads
    registers, shared_bytes, spill_bytes = resources(binary := _assembled(function.program), function.name)
    if cuda_runtime.is_emulating():
        card = cuda_runtime.cupy().card
        blocks, max_threads = card.resident_blocks(threads, registers, shared_bytes), card.max_threads
    else:
        blocks = cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(function.handle(), threads, binary.shared_bytes)
        max_threads = cuda.Device().attributes["MaxThreadsPerMultiProcessor"]
    occupancy = blocks * threads / max_threads
    return KernelFacts(function.name, each.blocks, threads, registers, shared_bytes, spill_bytes, blocks, occupancy)


def _forward_module(stage: Stage) -> Any:
    """The module of a CPU stage's last forward kernel, which is the one that takes every dtype."""
    kernels = stage.own_kernels() if isinstance(stage, CustomStage) else stage.kernels()
    return next(x for x in reversed(kernels) if isinstance(x, CpuKernel) and x.op == "forward").module()


def _cpu_assembly(stage: CpuStage, task: Task) -> str:
    import numba

    from attnkit.cpu import decode, simd_backward
    from attnkit.cpu.intrinsics import jit, pointers

    problem, backward = task.problem, task.d_out is not None
    plans.find(stage, problem, task.op)  # raises if it cannot run
    module = _forward_module(stage)
    if isinstance(stage, CpuSimd):
        decodes = plans.find(stage, problem).configuration(problem, task.operands)["source"] == "cpu/decode.py"
        module = simd_backward if backward else decode if decodes else module
        return jit.assembly(module.worker(problem.acc_dtype).__wrapped__, pointers.signature(2))
    if backward:
        raise UnsupportedError("of the CPU's backward passes, only that of the vector stages can be inspected")
    matrix = numba.from_dtype(problem.acc_dtype)[:, ::1]
    integers = [numba.int64] * (1 + len(stage.allowed))  # the diagonal, and the tiles
    return jit.assembly(module.attend.py_func, (matrix, matrix, matrix, numba.float64, *integers))
