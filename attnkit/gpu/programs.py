"""The macros that every attention kernel is compiled with."""

from attnkit.core.problem import Problem
from attnkit.device.cuda_compiler import Program
from attnkit.gpu import tiling
from attnkit.gpu.abi import params
from attnkit.gpu.codegen import expressions


def program_for(
    problem: Problem, file: str, architecture: str, *headers: tuple[str, str], **choices: object
) -> Program:
    """A program with the macros that the headers in cuda_src/common expect, and then a kernel's own choices."""
    variant = problem.variant
    bias = variant.bias if variant else None
    macros = {
        "element": problem.dtype.name,
        "stored": problem.stored_dtype.name,
        "output": problem.out_dtype.name,
        "causal": problem.causal,
        "ragged": problem.ragged,
        "paged": bool(problem.page_size),
        "skips_decoded": problem.skips_decoded,
        "bias": "float32" if bias is None else bias.name,
        "has_bias": bias is not None,
        "has_mask": bool(variant and variant.has_mask),
        "has_sinks": bool(variant and variant.has_sinks),
        "words": params.word_count(problem),
    }
    if problem.index_block:  # see cuda_src/common/index_lists.cuh
        macros |= {"has_indices": True, "index_queries": problem.index_block[0], "index_keys": problem.index_block[1]}
        macros |= {"gathers_keys": tiling.gathers_keys(problem), "packed_heads": tiling.packed_heads(problem)}
    if problem.rounds_param_sums:
        macros["rounds_param_sums"] = True
    return Program.of(file, architecture, expressions.header(variant, problem.derivative), *headers, **macros | choices)
