"""Long queries on an 8-bit cache: its keys and values are dequantized into scratch memory for a forward kernel."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from attnkit.core.kernel import Kernel, Run
from attnkit.core.problem import MAX_SPLIT_QUERIES, Operands, Problem
from attnkit.device import cuda_runtime, launch, structs
from attnkit.device.launch import Function
from attnkit.gpu.abi import params
from attnkit.gpu.kernel import GpuKernel
from attnkit.gpu.programs import program_for
from attnkit.utils.sizes import ceil_div, round_up

_FILE, _THREADS = "cache/dequantize.cu", 256
_PAGE_SIZE, _VECTOR = (structs.constant(_FILE, name) for name in ("SCRATCH_PAGE_SIZE", "VECTOR"))
_ScratchPages = structs.struct(_FILE, "ScratchPages")
MAX_SCRATCH_BYTES = 2**31


def is_worthwhile(problem: Problem) -> bool:
    """Otherwise a decode kernel reads the 8 bits directly, which is several times slower for many queries."""
    return _may_be_worthwhile(problem) and _scratch_bytes(problem) <= MAX_SCRATCH_BYTES


def _may_be_worthwhile(problem: Problem) -> bool:
    """With `deterministic`, a sequence's kernel may not depend on how many others there are."""
    return problem.q_len > MAX_SPLIT_QUERIES and not (problem.deterministic or problem.index_block)


def _page_count(problem: Problem) -> int:
    """The host may not know the lengths, so it allows for the longest that each sequence could be."""
    return problem.sequences * ceil_div(problem.kv_len, _PAGE_SIZE)


def _scratch_bytes(problem: Problem) -> int:
    columns = round_up(problem.dim, _VECTOR) + round_up(problem.v_dim, _VECTOR)
    return _page_count(problem) * problem.kv_heads * _PAGE_SIZE * columns * problem.dtype.itemsize


def _dequantized(problem: Problem) -> Problem:
    return replace(problem, quantized=False, page_size=_PAGE_SIZE, pages=_page_count(problem))


class Dequantized(Kernel):
    """The host half of cuda_src/cache/dequantize.cu, followed by a forward kernel or by that of the statistics."""

    def __init__(self, forward: GpuKernel) -> None:
        self.forward, self.dtypes, self.max_dim = forward, forward.dtypes, forward.max_dim
        self.op = forward.op

    def why_unsupported(self, problem: Problem) -> str | None:
        if not (problem.quantized and (self.op == "stats" or _may_be_worthwhile(problem))):
            return self.forward.why_unsupported(problem) or "it is for an 8-bit cache"
        return self.forward.why_unsupported(_dequantized(problem))

    def why_not_these_sizes(self, problem: Problem) -> str | None:
        return self.forward.why_not_these_sizes(problem)

    def prepare(self, problem: Problem, operands: Operands) -> Operands:
        return self.forward.prepare(problem, operands)

    def plan(self, problem: Problem) -> Run:
        plain, words = problem.without_options(), params.word_count(problem)
        program = program_for(plain, _FILE, cuda_runtime.current_gpu().architecture, words=words, threads=_THREADS)
        dequantize, attend = Function(program, "dequantize", _THREADS), self.forward.plan(_dequantized(problem))

        def run(problem: Problem, operands: Operands, *further: Any) -> None:
            rows = _page_count(problem), problem.kv_heads, _PAGE_SIZE
            k, v = (launch.scratch((*rows, round_up(x, _VECTOR)), problem.dtype) for x in (problem.dim, problem.v_dim))
            table = launch.scratch((problem.sequences, rows[0] // problem.sequences), np.int32)
            arguments = self.forward.arguments_type(problem)
            arguments.set_arrays(problem, operands, None)
            arguments.set_sizes(problem)
            scratch = _ScratchPages(k=k.data.ptr, v=v.data.ptr, table=table.data.ptr, max_pages=table.shape[1])
            dequantize(rows[0] * problem.kv_heads, p=arguments.p, scratch=scratch)
            pools = {"k": k[..., : problem.dim], "v": v[..., : problem.v_dim], "k_scales": None, "v_scales": None}
            attend(_dequantized(problem), replace(operands, page_table=table, **pools), *further)

        return run

    def configuration(self, problem: Problem, operands: Operands) -> Mapping[str, object]:
        of_scratch = replace(operands, k=None, v=None)
        return {**self.forward.configuration(_dequantized(problem), of_scratch), "first": f"cuda_src/{_FILE}"}
