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
from attnkit.gpu.abi.tensors import NO_TENSOR_MAP, Alignment
from attnkit.gpu.backward import BackwardStruct, GpuBackward, Pass
from attnkit.gpu.order import Work
from attnkit.gpu.programs import program_for
from attnkit.gpu.stages import GpuStage
from attnkit.utils.errors import CompileError, UnsupportedError

_PARAMS = {"const Params p": params.params_type()}
_BACKWARD = _PARAMS | {"const Backward g": BackwardStruct}
_WITH_MAPS = _PARAMS | {f"const __grid_constant__ TensorMap {name}_map": NO_TENSOR_MAP for name in "qkv"}
_TMA_CAPABILITY, _MAX_BOX_ROWS = 90, 256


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
    """A draft's forward kernel. Unless it is persistent, it has a thread block for each tile of queries."""

    takes_variants = False

    stage: Draft = field(kw_only=True)

    def why_unsupported(self, problem: Problem) -> str | None:
        return super().why_unsupported(problem) or self._why_no_tma() or self.why_tiles_overflow(problem)

    def _why_no_tma(self) -> str | None:
        if not self.stage.declared.tma:
            return None
        if cuda_runtime.current_gpu().capability < _TMA_CAPABILITY:
            return "TMA needs compute capability 9.0 or later"
        rows = max(self.stage.values.get(name, DEFAULT_TILE) for name in ("block_q", "block_kv"))
        return f"a box of TMA has at most {_MAX_BOX_ROWS} rows, got {rows}" if rows > _MAX_BOX_ROWS else None

    def functions(self, problem: Problem, gpu: Gpu, alignment: Alignment) -> list[Function]:
        program = self.stage.program(problem, gpu)
        if not self.stage.declared.tma:
            return [_function(program, "forward", _PARAMS)]
        if not alignment.suits_tma:
            raise UnsupportedError(f"{self.stage} cannot run: TMA needs contiguous rows that are aligned to 16 bytes")
        return [_function(program, "forward", _WITH_MAPS, "attnkit_tma.cuh")]

    def grid(self, functions: list[Function], gpu: Gpu, problem: Problem) -> int:
        tiles, persistent = super().grid(functions, gpu, problem), self.stage.declared.persistent
        if not persistent:
            return tiles
        return min(tiles, gpu.multiprocessors if persistent is True else persistent)

    def launch(self, functions: list[Function], grid: int, arguments: Arguments, backward: Any) -> None:
        forward, maps = functions[0], {}
        if self.stage.declared.tma:
            q_rows, kv_rows = forward.macros["BLOCK_Q"], forward.macros["BLOCK_KV"]
            maps = {"q_map": arguments.q.tensor_map(q_rows), "k_map": arguments.k.tensor_map(kv_rows)}
            maps["v_map"] = arguments.v.tensor_map(kv_rows)
        forward(grid, p=arguments.p, **maps)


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
        return _function(self.stage.program(problem, gpu), name, _BACKWARD)

    def work_of(self, function: Function, gpu: Gpu, problem: Problem) -> Work:
        of_keys = function.name == "backward_keys"
        return order.work_items(problem, gpu, function.macros["BLOCK_KV" if of_keys else "BLOCK_Q"], of_keys=of_keys)

    def launch_pass(self, function: Function, work: Work, arguments: Arguments, b: Any) -> None:
        function(work.items, p=arguments.p, g=b)


def _function(program: Program, name: str, wanted: dict[str, Any], declared_in: str = "draft.cu") -> Function:
    """A draft's function, with as many threads as its `__launch_bounds__`. It must have the `wanted` parameters."""
    ptx = cuda_compiler.build(program).ptx
    bounds = re.search(rf"\.entry {name}\([^{{]*\.maxntid ([\d, ]+)", ptx)
    if not bounds or launch.parameter_types(ptx, name) != [*map(ctypes.sizeof, wanted.values())]:
        signature = f'extern "C" __global__ __launch_bounds__(THREADS) void {name}({", ".join(wanted)})'
        raise CompileError(f"{Path(program.file).name} must define {signature}")
    return Function(program, name, math.prod(map(int, bounds[1].split(","))), declared_in=declared_in)
