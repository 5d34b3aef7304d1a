"""What the GPU's backward kernels share. cuda_src/backward/pass.cuh describes the passes."""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np
from msgspec.structs import replace

from attnkit.core.kernel import Run
from attnkit.core.problem import ADD, BackwardOperands, Operands, Problem
from attnkit.device import cuda_runtime, launch, structs
from attnkit.device.arrays import Array, is_misaligned
from attnkit.device.cuda_compiler import Program
from attnkit.device.cuda_runtime import Gpu
from attnkit.device.formats import TENSOR_CORE_DTYPES
from attnkit.device.launch import Function
from attnkit.gpu import order, sparse_backward, tiling
from attnkit.gpu.abi import params, staging
from attnkit.gpu.abi.params import Arguments
from attnkit.gpu.abi.tensors import Alignment, pointer, tensor
from attnkit.gpu.kernel import MAX_ROWS, GpuKernel
from attnkit.gpu.order import Work
from attnkit.gpu.programs import program_for
from attnkit.utils.sizes import ceil_div, round_up

BackwardStruct = structs.struct("backward/arguments.cuh", "Backward")
_OTHER_FILES = "backward/preprocess.cu", "backward/convert_dq.cu", "sparse/"  # than those of passes
_ROW_THREADS, _ROWS_PER_BLOCK = 256, 32  # of preprocess.cu


class Pass(NamedTuple):
    """The gradients that one launch makes."""

    makes_d_q: bool = False
    makes_d_k: bool = False
    makes_d_v: bool = False
    # A pass for d_k can make d_q as well, in two ways. Each has a header of its name in cuda_src/backward.
    atomic_dq: bool = False
    ordered_dq: bool = False

    @property
    def makes_d_qk(self) -> bool:
        return self.makes_d_q or self.makes_d_k

    def columns(self, dim: int, v_dim: int) -> int:
        """The width of its accumulators."""
        return (dim if self.makes_d_qk else 0) + (v_dim if self.makes_d_v else 0)

    def resident_row_bytes(self, dim: int, v_dim: int) -> int:
        """In the shared memory of a tensor-core kernel. See `Residents` in cuda_src/backward/pass.cuh."""
        both = 2 * round_up(dim, 64), 2 * round_up(v_dim, 64)
        return sum(both) if self.makes_d_qk else max(both)


class GpuBackward(GpuKernel):
    """It launches any preprocess, then its passes, and after one with `atomic_dq` the conversion of d_q."""

    op = "backward"
    # A forward kernel with the passes' arithmetic. Given only `lse`, it finds the row statistics where that is large.
    statistics_kernel: ClassVar[GpuKernel]
    dq_pass_can_preprocess: ClassVar[bool] = False

    @abstractmethod
    def joins_dk_and_dv(self, problem: Problem) -> bool:
        """Whether the registers hold d_k and d_v together."""

    @abstractmethod
    def pass_function(self, problem: Problem, gpu: Gpu, alignment: Alignment, gradients: Pass) -> Function: ...

    def work_of(self, function: Function, gpu: Gpu, problem: Problem) -> Work:
        """A pass has a work item for each resident tile: of queries if it makes d_q, and otherwise of keys."""
        macros = function.macros
        return order.work_items(problem, gpu, macros["BLOCK_RESIDENT"], of_keys=not macros["MAKES_D_Q"])

    def launch_pass(self, function: Function, work: Work, arguments: Arguments, b: Any) -> None:
        function(work.items, p=arguments.p, b=b, order=work.order)

    def preprocessing(self, problem: Problem, alignment: Alignment, gradients: Pass) -> dict[str, int]:
        """The macros with which a pass does the work of preprocess.cu, or none if it does not."""
        if not (self.dq_pass_can_preprocess and gradients.makes_d_q) or problem.index_block:
            return {}
        return {"preprocesses": True, "load_bytes": min(alignment.out, alignment.d_out)}

    def further_scratch(self, problem: Problem, first_pass: Function, b: Any) -> Any:
        """Points `b` at any memory that only this kernel needs, and gives that to be held while it is queued."""
        return None

    def why_not_these_sizes(self, problem: Problem) -> str | None:
        if (keys := problem.kv_heads * (problem.batch * problem.kv_len + problem.sequences)) > MAX_ROWS:
            return f"kv_heads * (batch * kv_len + sequences) must be at most {MAX_ROWS} on the GPU, got {keys}"
        return (problem.index_block and sparse_backward.why_not_these_sizes(problem)) or super().why_not_these_sizes(
            problem
        )

    def passes(self, problem: Problem, gpu: Gpu, alignment: Alignment) -> list[Pass]:
        """Any pass for d_q comes first."""
        if tiling.gathers_keys(problem):
            return [Pass(makes_d_q=True)]
        if self.joins_dk_and_dv(problem):
            return [Pass(makes_d_q=True), Pass(makes_d_k=True, makes_d_v=True)]
        return [Pass(makes_d_q=True), Pass(makes_d_k=True), Pass(makes_d_v=True)]

    def functions(self, problem: Problem, gpu: Gpu, alignment: Alignment) -> list[Function]:
        # The first and last run no hook but dropout's, so one build serves all other variants with as many words.
        plain, words = problem.without_options(), params.word_count(problem)
        of_rows = replace(plain, variant=problem.variant) if problem.has_dropout else plain
        load_bytes = min(alignment.out, alignment.d_out)
        first = program_for(of_rows, "backward/preprocess.cu", gpu.architecture, words=words, load_bytes=load_bytes)
        passes = [] if problem.is_empty else self.passes(problem, gpu, alignment)
        functions = [self.pass_function(problem, gpu, alignment, each) for each in passes]
        if not (passes and self.preprocessing(problem, alignment, passes[0])):
            functions.insert(0, Function(first, "preprocess", _ROW_THREADS))
        if any(each.atomic_dq for each in passes):
            sizes = {"dim": round_up(problem.dim, 64), "threads": _ROW_THREADS}
            last = program_for(plain, "backward/convert_dq.cu", gpu.architecture, **sizes)
            functions.append(Function(last, "convert_dq", _ROW_THREADS))
        if problem.index_block and passes:
            functions += sparse_backward.functions(problem, gpu, alignment, isinstance(self, TensorCoreBackward))
        return functions

    def prepare(self, problem: Problem, operands: Operands) -> Operands:
        operands = replace(operands, out=_with_whole_rows(operands.out), lse=_contiguous(operands.lse))
        return staging.readable(problem, operands)

    def plan(self, problem: Problem) -> Run:
        run_passes, find_statistics = super().plan(problem), self.statistics_kernel.plan(problem.for_statistics())

        def run(problem: Problem, operands: Operands, backward: BackwardOperands) -> None:
            if operands.row_max is None and not problem.is_empty:
                narrow, rows = problem.for_statistics(), operands.q.shape[:3]
                row_max, row_sum = launch.scratch(rows, problem.acc_dtype), launch.scratch(rows, problem.acc_dtype)
                operands = replace(operands, row_max=row_max, row_sum=row_sum)
                v, out = operands.k[..., : narrow.v_dim], launch.scratch((*rows, narrow.v_dim), narrow.out_dtype)
                find_statistics(narrow, replace(operands, v=v, out=out))
            d_out, d_lse = _with_whole_rows(backward.d_out), _contiguous(backward.d_lse)
            run_passes(problem, operands, BackwardOperands(d_out, d_lse, *backward[2:]))

        return run

    def grid(self, functions: list[Function], gpu: Gpu, problem: Problem) -> Any:
        passes = [
            (each, self.work_of(each, gpu, problem))
            for each in functions
            if not each.program.file.startswith(_OTHER_FILES)
        ]
        return problem, problem.batch * problem.heads * tiling.block_count(problem, _ROWS_PER_BLOCK), passes

    def launch(self, functions: list[Function], grid: Any, arguments: Arguments, backward: Any) -> None:
        (problem, row_blocks, passes), has_atomic_dq = grid, functions[-1].name == "convert_dq"
        row_terms = launch.scratch(4 * problem.rows, problem.acc_dtype)
        dq_acc = launch.zeroed_scratch(problem.rows * round_up(problem.dim, 64), np.float32) if has_atomic_dq else None
        b = _backward_struct(backward, row_terms, dq_acc)
        dropout_rows = launch.scratch(2 * problem.rows, np.uint32) if problem.has_dropout else None
        b.dropout_rows, _further = pointer(dropout_rows), passes and self.further_scratch(problem, passes[0][0], b)
        if functions[0].name == "preprocess":
            functions[0](row_blocks, p=arguments.p, b=b)
        # The first pass also sums the parameters' gradients, which may take it two runs.
        phases = backward.param_grads.phases if backward.param_grads else (ADD,)
        if problem.index_block and passes:
            named = {each.name: each for each in functions}
            if tiling.gathers_keys(problem):
                return self._launch_gathered(named, problem, passes[0], phases, arguments, b)
            _held = sparse_backward.transpose(named, problem, arguments.p)
        for number, (function, work) in enumerate(passes):
            for phase in phases if number == 0 else (ADD,):
                b.param_grads.phase = phase
                self.launch_pass(function, work, arguments, b)
        if dq_acc is not None:
            functions[-1](ceil_div(dq_acc.size // 16, _ROW_THREADS), p=arguments.p, b=b)

    def _launch_gathered(
        self,
        named: dict[str, Function],
        problem: Problem,
        dq_pass: tuple[Function, Work],
        phases: tuple[int, ...],
        arguments: Arguments,
        b: Any,
    ) -> None:
        function, (_, item_order) = dq_pass
        tiles = item_order.tiles // tiling.list_count(problem)

        def launch_dq_pass(lists: range) -> None:
            item_order.first_item = lists.start * tiles
            self.launch_pass(function, Work(len(lists) * tiles, item_order), arguments, b)

        # Any phase before the last must have seen every list.
        for phase in phases:
            b.param_grads.phase = phase
            sparse_backward.run_gathered(named, problem, arguments.p, b, launch_dq_pass)


class TensorCoreBackward(GpuBackward):
    """What `gpu.mma` and `gpu.hopper` share."""

    dtypes = TENSOR_CORE_DTYPES
    max_dim = 256

    def joins_dk_and_dv(self, problem: Problem) -> bool:
        accumulators = (round_up(problem.dim, 32) + round_up(problem.v_dim, 32)) // 2  # of a thread
        return accumulators <= 160

    def choices(self, problem: Problem, gradients: Pass) -> dict[str, bool]:
        wide_stores = problem.dim % 8 == problem.v_dim % 8 == 0
        return {**gradients._asdict(), "wide_stores": wide_stores, "fold_scale": problem.has_ordinary_scale}


def only_large_lse_tiles(program: Program) -> Program:
    return program.defining("ONLY_LARGE_LSE_TILES")


def _backward_struct(backward: BackwardOperands, row_terms: Array, dq_acc: Array | None) -> Any:
    b = BackwardStruct(
        d_out=tensor(backward.d_out), d_q=tensor(backward.d_q), d_k=tensor(backward.d_k), d_v=tensor(backward.d_v)
    )
    b.rows, b.d_lse, b.d_sinks, b.dq_acc = map(pointer, (row_terms, backward.d_lse, backward.d_sinks, dq_acc))
    if given := backward.param_grads:
        b.param_grads.sums, b.param_grads.limbs = pointer(given.sums), pointer(given.limbs)
        b.param_grads.starts, b.param_grads.bias_strides = given.starts, given.bias_strides
        b.param_grads.overflows_l2 = given.sums.nbytes > order.usable_l2_bytes(cuda_runtime.current_gpu())
    return b


def _contiguous(array: Array | None) -> Array | None:
    if array is None or (array.flags.c_contiguous and not is_misaligned(array)):
        return array
    return staging.plain_copy(array)


def _with_whole_rows(array: Array) -> Array:
    """The gradient of a plain sum is often one broadcast number, which the fast loaders could not read."""
    return staging.plain_copy(array) if array.strides[3] != array.itemsize or is_misaligned(array) else array
