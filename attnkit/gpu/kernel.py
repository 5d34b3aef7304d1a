"""What the host halves of the GPU's attention kernels share."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from msgspec.structs import replace

from attnkit.core.kernel import Kernel, Run
from attnkit.core.problem import Operands, Problem
from attnkit.device import cuda_compiler, cuda_runtime
from attnkit.device.arrays import copy_bytes, is_misaligned
from attnkit.device.cuda_compiler import Program
from attnkit.device.cuda_runtime import Gpu
from attnkit.device.launch import Function
from attnkit.gpu import tiling
from attnkit.gpu.abi import staging
from attnkit.gpu.abi.params import Arguments
from attnkit.gpu.abi.tensors import Alignment
from attnkit.gpu.preludes import prelude_for

MAX_ROWS = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class GpuKernel(Kernel):
    """The host half of a `.cu` file, in three steps. Each is taken again only when what it depends on has changed."""

    takes_int8_cache: ClassVar[bool] = False
    arguments_type: ClassVar[type[Arguments]] = Arguments

    edit: Callable[[Program], Program] | None = None  # of its own program: a user's source, or one more macro

    @abstractmethod
    def functions(self, problem: Problem, gpu: Gpu, alignment: Alignment) -> list[Function]:
        """What to compile, for any problem with this one's signature."""

    @abstractmethod
    def grid(self, functions: list[Function], gpu: Gpu, problem: Problem) -> Any:
        """Whatever `launch` needs that follows from the sizes, such as the number of blocks."""

    @abstractmethod
    def launch(self, functions: list[Function], grid: Any, arguments: Arguments, backward: Any) -> None:
        """Queues the functions. `backward` are the operation's further arrays, such as the `BackwardOperands`."""

    def why_unsupported(self, problem: Problem) -> str | None:
        if problem.quantized and not self.takes_int8_cache:
            return "an 8-bit cache is read by the built-in decoding kernels, which have no settings"
        return super().why_unsupported(problem)

    def why_not_these_sizes(self, problem: Problem) -> str | None:
        if (rows := problem.batch * problem.heads * problem.q_len) > MAX_ROWS:
            return f"batch * heads * q_len must be at most {MAX_ROWS} on the GPU, got {rows}"
        if problem.packed and rows + problem.heads * problem.sequences > MAX_ROWS:
            return f"heads * (total_q + sequences) must be at most {MAX_ROWS} on the GPU"
        if (
            problem.index_block
            and problem.batch * problem.heads // tiling.packed_heads(problem) * tiling.tile_count(problem, 16)
            > MAX_ROWS
        ):
            return f"its lists of indices must have at most {MAX_ROWS} tiles of 16 queries on the GPU"
        return None

    def prepare(self, problem: Problem, operands: Operands) -> Operands:
        return staging.readable(problem, operands)

    def plan(self, problem: Problem) -> Run:
        return _Runner(self, cuda_runtime.current_gpu(), problem).run

    def configuration(self, problem: Problem, operands: Operands) -> Mapping[str, object]:
        arguments = Arguments(problem)
        arguments.out.alignment = Alignment.of_new_arrays(problem).out
        for name in ("q", "k", "v", "out"):
            if (array := getattr(operands, name)) is not None and not is_misaligned(array):
                getattr(arguments, name).point_at(array)
        program = self.functions(problem, cuda_runtime.current_gpu(), Alignment(*arguments.alignment()))[0].program
        macros = {name.lower(): value for name, value in program.macros}
        return {"source": f"cuda_src/{program.file}", "architecture": program.architecture, **macros}

    def programs(self, problem: Problem, gpu: Gpu) -> list[Program]:
        """What it would compile for contiguous arrays. This needs no card."""
        return [each.program for each in self.functions(problem, gpu, Alignment.of_new_arrays(problem))]

    def function(self, program: Program, name: str, threads: int | tuple[int, int], pdl: bool = False) -> Function:
        """A function of the kernel's own program, with any edit. An edit might lack the wait that `pdl` needs."""
        edited = self.edit(program) if self.edit else program
        return Function(edited, name, threads, pdl and not self.edit, declared_in=program.file)

    def why_not_set_tiles(self, problem: Problem) -> str | None:
        """For a kernel whose tiles the caller has set."""
        return "with indices it chooses its own tiles" if problem.index_block else self.why_tiles_overflow(problem)

    def why_tiles_overflow(self, problem: Problem) -> str | None:
        gpu = cuda_runtime.current_gpu()
        if (needed := cuda_compiler.build(self.programs(problem, gpu)[0]).shared_bytes) > gpu.shared_bytes:
            return f"these tiles need {needed} bytes of shared memory, and the {gpu.name} has {gpu.shared_bytes}"
        return None


class _Runner(threading.local):
    """Runs a kernel on the problems of one plan. Each thread has its own arguments, and patches them at each call."""

    def __init__(self, kernel: GpuKernel, gpu: Gpu, problem: Problem) -> None:
        self.kernel, self.gpu, self.arguments = kernel, gpu, kernel.arguments_type(problem)
        self.prelude = prelude_for(problem, gpu)
        self.builds: dict[tuple[Any, ...], list[Function]] = {}  # by alignment
        self.last: tuple[Problem, list[Function], Any] | None = None  # the last call's problem, functions and grid

    def run(self, problem: Problem, operands: Operands, backward: Any = None) -> None:
        arguments, last, self.last = self.arguments, self.last, None  # a call that is interrupted leaves none
        if arguments.set_arrays(problem, operands, backward) or not last:
            if not (functions := self.builds.get(alignment := arguments.alignment())):
                if copies := staging.aligned_copies(operands):
                    self.run(problem, replace(operands, **copies), backward)
                    return copy_bytes(operands.out, copies["out"]) if "out" in copies else None
                functions = self.kernel.functions(problem, self.gpu, Alignment(*alignment))
                before = [self.prelude.function] if self.prelude else []
                cuda_compiler.build_together(*(each.program for each in (*functions, *before)))
                self.builds[alignment] = functions
            last = self._sized(problem, functions)
        elif problem != last[0]:
            last = self._sized(problem, last[1])
        self.last = _, functions, grid = last
        _held = self.prelude and not problem.is_empty and self.prelude.launch(problem, operands, arguments.p)
        self.kernel.launch(functions, grid, arguments, backward)

    def _sized(self, problem: Problem, functions: list[Function]) -> tuple[Problem, list[Function], Any]:
        self.arguments.set_sizes(problem)
        return problem, functions, self.kernel.grid(functions, self.gpu, problem)
