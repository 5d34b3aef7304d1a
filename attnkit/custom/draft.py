"""The host half of a CUDA kernel that is written against cuda_src/attnkit.cuh."""

import ctypes
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from attnkit.core.kernel import Kernel
from attnkit.core.problem import Problem
from attnkit.custom.base import DEFAULT_TILE, CustomStage
from attnkit.device import cuda_compiler, cuda_runtime, launch
from attnkit.device.cuda_compiler import Program
from attnkit.device.cuda_runtime import Gpu
from attnkit.device.launch import Function
from attnkit.gpu import flash, order
from attnkit.gpu.abi import params
from attnkit.gpu.abi.params import Arguments
from attnkit.gpu.abi.tensors import Alignment
from attnkit.gpu.backward import BackwardStruct, GpuBackward, Pass
from attnkit.gpu.order import Work
from attnkit.gpu.programs import program_for
from attnkit.gpu.stages import GpuStage
from attnkit.utils.errors import CompileError


@dataclass(frozen=True)
class Draft(CustomStage, GpuStage):
    idea = "your CUDA kernel"

    def own_kernels(self) -> list[Kernel]:
        return [_Forward(stage=self), _Backward(self)]

    def program(self, problem: Problem, gpu: Gpu) -> Program:
        assert self.origin.source
        sizes = {"dim": problem.dim, "v_dim": problem.v_dim, "block_q": DEFAULT_TILE, "block_kv": DEFAULT_TILE}
        return self.origin.source.in_place_of(program_for(problem, "", gpu.own_architecture, **sizes | self.values))


@dataclass(frozen=True)
class _Forward(flash.Forward):
    """A draft's forward kernel. It is launched as gpu.flash is: with a block for each tile of queries."""

    takes_variants = False

    stage: Draft = field(kw_only=True)

    def why_unsupported(self, problem: Problem) -> str | None:
        return super().why_unsupported(problem) or self.why_tiles_overflow(problem)

    def functions(self, problem: Problem, gpu: Gpu, alignment: Alignment) -> list[Function]:
        return [_function(self.stage.program(problem, gpu), "forward")]


@dataclass(frozen=True)
class _Backward(GpuBackward):
    takes_variants = False
    statistics_kernel = flash.Backward.statistics_kernel

    stage: Draft

    def why_unsupported(self, problem: Problem) -> str | None:
        ptx = cuda_compiler.build(self.stage.program(problem, cuda_runtime.current_gpu())).ptx
        return None if ".entry backward_queries(" in ptx else "it brings no backward pass"

    def joins_dk_and_dv(self, problem: Problem) -> bool:
        return True

    def pass_function(self, problem: Problem, gpu: Gpu, alignment: Alignment, gradients: Pass) -> Function:
        name = "backward_queries" if gradients.makes_d_q else "backward_keys"
        return _function(self.stage.program(problem, gpu), name)

    def work_of(self, function: Function, gpu: Gpu, problem: Problem) -> Work:
        of_keys = function.name == "backward_keys"
        return order.work_items(problem, gpu, function.macros["BLOCK_KV" if of_keys else "BLOCK_Q"], of_keys=of_keys)

    def launch_pass(self, function: Function, work: Work, arguments: Arguments, b: Any) -> None:
        function(work.items, p=arguments.p, g=b)


def _function(program: Program, name: str) -> Function:
    """A draft's function, with as many threads as its `__launch_bounds__`. Its parameters must be as in draft.cu."""
    wanted = {"const Params p": params.params_type()} | (
        {} if name == "forward" else {"const Backward g": BackwardStruct}
    )
    ptx = cuda_compiler.build(program).ptx
    bounds = re.search(rf"\.entry {name}\([^{{]*\.maxntid ([\d, ]+)", ptx)
    if not bounds or launch.parameter_types(ptx, name) != [*map(ctypes.sizeof, wanted.values())]:
        signature = f'extern "C" __global__ __launch_bounds__(THREADS) void {name}({", ".join(wanted)})'
        raise CompileError(f"{Path(program.file).name} must define {signature}")
    return Function(program, name, math.prod(map(int, bounds[1].split(","))), declared_in="draft.cu")
