"""The host half of `gpu.hopper` for heads wider than 256, which cuda_src/forward/5_hopper_wide.cu describes."""

from dataclasses import dataclass
from typing import Any

from attnkit.core.problem import Problem
from attnkit.device.cuda_compiler import Program
from attnkit.device.cuda_runtime import Gpu
from attnkit.device.formats import TENSOR_CORE_DTYPES
from attnkit.device.launch import Function
from attnkit.gpu import decode, hopper, mma_wide, order, split_kv, tiling
from attnkit.gpu.abi.params import Arguments
from attnkit.gpu.abi.tensors import NO_TENSOR_MAP, Alignment, TensorArgument
from attnkit.gpu.backward import Pass, only_large_lse_tiles
from attnkit.gpu.codegen import wgmma
from attnkit.gpu.hopper_wide_tiles import BLOCK, CHUNK, backward_tiles, forward_tiles
from attnkit.gpu.kernel import GpuKernel
from attnkit.gpu.order import Work
from attnkit.gpu.programs import program_for
from attnkit.utils.sizes import round_up

_THREADS = 512


def _uses_tma(problem: Problem, alignment: Alignment, decodes: bool = False) -> bool:
    gathers_keys = problem.index_block if decodes else tiling.gathers_keys(problem)
    return hopper.can_use_tma(problem, alignment) and not (problem.quantized or gathers_keys)


def _program(problem: Problem, file: str, gpu: Gpu, alignment: Alignment, **macros: Any) -> Program:
    macros = {"uses_tma": _uses_tma(problem, alignment)} | macros
    return program_for(problem, file, gpu.own_architecture, wgmma.header(problem.dtype, BLOCK, CHUNK), **macros)


def _maps(function: Function, box_rows: int, k: TensorArgument, v: TensorArgument) -> tuple[Any, Any]:
    if not function.macros["USES_TMA"]:
        return NO_TENSOR_MAP, NO_TENSOR_MAP
    return k.tensor_map(box_rows), NO_TENSOR_MAP if function.macros["V_IN_K"] else v.tensor_map(box_rows)


@dataclass(frozen=True)
class Forward(GpuKernel):
    dtypes = TENSOR_CORE_DTYPES

    def functions(self, problem: Problem, gpu: Gpu, alignment: Alignment) -> list[Function]:
        macros = mma_wide.forward_macros(problem, alignment)
        has_pairs = _uses_tma(problem, alignment) and not (problem.ragged or self.edit) and problem.q_len > BLOCK
        cluster = tiling.fitted(problem, 2 * BLOCK) // BLOCK if has_pairs and not macros["v_in_k"] else 1
        macros |= forward_tiles(problem, bool(macros["v_in_k"]))
        macros |= {"cluster": cluster, "block_q": cluster * BLOCK, "block_kv": BLOCK}
        program = _program(problem, "forward/5_hopper_wide.cu", gpu, alignment, **macros)
        return [self.function(program, "hopper_wide_forward", _THREADS)]

    def grid(self, functions: list[Function], gpu: Gpu, problem: Problem) -> Any:
        macros = functions[0].macros
        items, item_order = order.work_items(problem, gpu, macros["BLOCK_Q"])
        if tiling.gathers_keys(problem) and not self.edit:  # it is persistent
            items = min(items, gpu.multiprocessors)
        return items * macros["CLUSTER"], item_order, hopper.box_rows(problem, BLOCK)

    def launch(self, functions: list[Function], grid: Any, arguments: Arguments, backward: Any) -> None:
        (forward,), (blocks, item_order, box_rows) = functions, grid
        k_map, v_map = _maps(forward, box_rows, arguments.k, arguments.v)
        forward(blocks, p=arguments.p, order=item_order, k_map=k_map, v_map=v_map)


class Decode(decode.Decode):
    file = "decode/2_hopper_wide.cu"
    dtypes = TENSOR_CORE_DTYPES
    threads = _THREADS

    def tiles(self, problem: Problem, gpu: Gpu) -> split_kv.Tiles:
        dims = round_up(problem.dim, 64), round_up(problem.v_dim, 32)
        return split_kv.Tiles(*dims, tile_rows=BLOCK, block_kv=BLOCK, stages=2, resident_blocks=1)

    def program(self, problem: Problem, gpu: Gpu, alignment: Alignment, **macros: Any) -> Program:
        macros |= mma_wide.forward_macros(problem, alignment)
        macros |= forward_tiles(problem, macros["v_in_k"])
        # With whole pairs of tiles for each query, the two work items of a cluster have the same keys.
        uses_tma = _uses_tma(problem, alignment, decodes=True)
        cluster = 2 if problem.group % (2 * BLOCK) == 0 and uses_tma else 1
        macros |= {"cluster": cluster, "uses_tma": uses_tma}
        # Late accumulators leave too little room for loads from main memory, unless those are prefetched. That pays
        # only in a cluster, where arithmetic is the limit.
        if macros["v_in_k"]:
            macros |= {"prefetch_blocks": 1} if cluster > 1 else {"late_accumulators": 0}
        return _program(problem, self.file, gpu, alignment, **macros)

    def further_arguments(self, function: Function, problem: Problem, arguments: Arguments) -> dict[str, Any]:
        k_map, v_map = _maps(function, hopper.box_rows(problem, BLOCK), arguments.k, arguments.v)
        return {"k_map": k_map, "v_map": v_map}


class Backward(mma_wide.Backward):
    statistics_kernel = Forward(edit=only_large_lse_tiles)

    def pass_function(self, problem: Problem, gpu: Gpu, alignment: Alignment, gradients: Pass) -> Function:
        v_in_k = gradients.makes_d_q and mma_wide.reads_v_from_k(problem, alignment)
        program = _program(
            problem,
            "backward/5_hopper_wide.cu",
            gpu,
            alignment,
            **self.choices(problem, gradients),
            **backward_tiles(problem, gradients, v_in_k),
            block_resident=BLOCK,
            block_streamed=BLOCK,
            v_in_k=v_in_k,
            cluster=1,
            copy_bytes=alignment.inputs,
        )
        return self.function(program, "hopper_wide_backward", _THREADS)

    def launch_pass(self, function: Function, work: Work, arguments: Arguments, b: Any) -> None:
        streamed = (arguments.k, arguments.v) if function.macros["MAKES_D_Q"] else (arguments.q, arguments.d_out)
        qk_map, ov_map = _maps(function, BLOCK, *streamed)
        function(work.items, p=arguments.p, b=b, order=work.order, qk_map=qk_map, ov_map=ov_map)
