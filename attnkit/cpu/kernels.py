"""The CPU's kernels as dispatch sees them. Numba and their code are imported only when one is first planned."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar

from attnkit.core.kernel import Decoded, Kernel, Run
from attnkit.core.problem import Operands, Problem
from attnkit.cpu import kernel_module
from attnkit.cpu.host import preprocess
from attnkit.device.formats import BFLOAT16

MAX_SCORE_BYTES = 2**32


@dataclass(frozen=True, kw_only=True)
class CpuKernel(Kernel):
    module_name: ClassVar[str]

    threads: int | None = 1  # None is one for each core
    edited_module: Callable[[], ModuleType] | None = None  # a user's copy

    @abstractmethod
    def run(self, problem: Problem, operands: Operands, *backward: Any) -> None: ...

    def module(self) -> Any:
        built_in = kernel_module(self.module_name)
        return self.edited_module() if self.edited_module else built_in

    def max_threads(self) -> int:
        return self.threads or kernel_module("parallel").default_threads()

    def plan(self, problem: Problem) -> Run:
        if self.threads in (None, 1):
            return self.run

        def run_on_own_threads(*arguments: Any) -> None:
            parallel = kernel_module("parallel")
            with parallel.waking_only(min(self.max_threads(), parallel.default_threads())):
                self.run(*arguments)

        return run_on_own_threads

    def configuration(self, problem: Problem, operands: Operands) -> Mapping[str, object]:
        return {"source": f"cpu/{self.module_name}.py"}


class Naive(CpuKernel):
    module_name = "naive"
    takes_variants = False

    def why_not_these_sizes(self, problem: Problem) -> str | None:
        if (needed := problem.q_len * problem.kv_len * problem.acc_dtype.itemsize) > MAX_SCORE_BYTES:
            return f"one head's scores need {needed:,} bytes, and its limit is {MAX_SCORE_BYTES:,}"
        return None

    def run(self, problem: Problem, operands: Operands, *_: Any) -> None:
        kernel_module("host.head_by_head").run(self.module().attend, problem, operands, problem.q_len)


@dataclass(frozen=True)
class NaiveBackward(Naive):
    op = "backward"
    module_name = "naive_backward"

    forward: CpuKernel

    def run(self, problem: Problem, operands: Operands, *backward: Any) -> None:
        rows = preprocess.find(self.forward.run, problem, operands, *backward)
        kernel_module("host.head_by_head").run_backward(self.module().differentiate, problem, operands, *backward, rows)


@dataclass(frozen=True)
class Blocked(CpuKernel):
    module_name = "blocked"
    takes_variants = False

    block_q: int
    block_kv: int

    def run(self, problem: Problem, operands: Operands, *_: Any) -> None:
        head_by_head = kernel_module("host.head_by_head")
        step = problem.q_len if self.edited_module else head_by_head.rows_at_once(problem, self.block_q)
        head_by_head.run(self.module().attend, problem, operands, step, self.block_q, self.block_kv)

    def configuration(self, problem: Problem, operands: Operands) -> Mapping[str, object]:
        return {**super().configuration(problem, operands), "block_q": self.block_q, "block_kv": self.block_kv}


@dataclass(frozen=True)
class Simd(CpuKernel):
    module_name = "simd"

    block_q: int | None = None
    block_kv: int | None = None

    def tiling(self, problem: Problem) -> Any:
        return kernel_module("host.job").plan(problem, self.block_q, self.block_kv, self.max_threads())

    def run(self, problem: Problem, operands: Operands, *_: Any) -> None:
        left = (
            kernel_module("host.decode_job").plan(problem, operands, self.max_threads()).the_rest
            if problem.skips_decoded
            else None
        )
        kernel_module("host.job").run(self.module(), problem, operands, self.tiling(problem), left)

    def configuration(self, problem: Problem, operands: Operands) -> Mapping[str, object]:
        sizes = {name: value for name, value in self.tiling(problem)._asdict().items() if name != "on_amx"}
        return {
            **super().configuration(problem, operands),
            "vectors": kernel_module("intrinsics.vector").HOST.name,
            **sizes,
        }


class Amx(Simd):
    module_name = "amx"
    dtypes = (BFLOAT16,)

    def why_unsupported(self, problem: Problem) -> str | None:
        fits = not problem.wants_statistics and kernel_module("host.job").suits_amx(problem)
        return None if fits else "it needs AMX, an even dim, a v_dim that is a multiple of 16, and no dropout"

    def tiling(self, problem: Problem) -> Any:
        return super().tiling(problem)._replace(block_kv=self.module().BLOCK_KV, on_amx=True)


@dataclass(frozen=True)
class SimdBackward(CpuKernel):
    op = "backward"
    module_name = "simd_backward"

    forward: CpuKernel

    def run(self, problem: Problem, operands: Operands, *backward: Any) -> None:
        rows = preprocess.find(self.forward.run, problem, operands, *backward)
        if not problem.is_empty:
            kernel_module("host.backward_job").run(problem, operands, *backward, rows, self.max_threads())


class Sparse(CpuKernel):
    module_name = "sparse"

    def why_unsupported(self, problem: Problem) -> str | None:
        return None if problem.index_block else "it is for indices"

    def run(self, problem: Problem, operands: Operands, *_: Any) -> None:
        kernel_module("host.sparse_job").run(problem, operands, self.max_threads())


@dataclass(frozen=True)
class SparseBackward(Sparse):
    op = "backward"
    module_name = "sparse_backward"

    forward: CpuKernel

    def run(self, problem: Problem, operands: Operands, *backward: Any) -> None:
        rows = preprocess.find(self.forward.run, problem, operands, *backward)
        if not problem.is_empty:
            kernel_module("host.sparse_job").run_backward(problem, operands, *backward, rows, self.max_threads())


class Decode(CpuKernel):
    op = "decode"
    module_name = "decode"

    def splits(self, problem: Problem, operands: Operands) -> Any:
        return kernel_module("host.decode_job").plan(problem, operands, self.max_threads())

    def decodes(self, problem: Problem, operands: Operands) -> Decoded:
        if problem.index_block or not (splits := self.splits(problem, operands)):
            return Decoded.NONE
        return Decoded.SHORT if splits.the_rest else Decoded.ALL

    def run(self, problem: Problem, operands: Operands, *_: Any) -> None:
        kernel_module("host.decode_job").run(problem, operands, self.splits(problem, operands))

    def configuration(self, problem: Problem, operands: Operands) -> Mapping[str, object]:
        vectors, sizes = kernel_module("intrinsics.vector").HOST.name, self.splits(problem, operands).configuration()
        return {**super().configuration(problem, operands), "vectors": vectors, **sizes}


class Jvp(CpuKernel):
    op = "jvp"
    module_name = "jvp"

    def run(self, problem: Problem, operands: Operands, *tangents: Any) -> None:
        kernel_module("host.walk_jobs").run_jvp(problem, operands, *tangents, self.max_threads())


class Stats(CpuKernel):
    op = "stats"
    module_name = "stats"

    def run(self, problem: Problem, operands: Operands, *results: Any) -> None:
        kernel_module("host.walk_jobs").run_stats(problem, operands, *results, self.max_threads())
