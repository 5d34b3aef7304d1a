"""The host half of the backward vector kernel: lay out scratch memory, and run the rounds."""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from attnkit.core.problem import ADD, BackwardOperands, Operands, ParamGrads, Problem, Sequences
from attnkit.cpu import parallel, simd_backward
from attnkit.cpu.codegen import hooks
from attnkit.cpu.common import interrupts, param_grads
from attnkit.cpu.common.backward_panels import panel_vectors
from attnkit.cpu.common.panels import SPARE_ROWS
from attnkit.cpu.common.record import BACKWARD_JOB, TENSOR, address
from attnkit.cpu.host import fields, scratch, sequence_table
from attnkit.cpu.intrinsics.vector import HOST
from attnkit.cpu.simd_backward import GROUP, chunk_rows
from attnkit.utils.sizes import ceil_div, round_up
from attnkit.variants.derivative import BIAS

BLOCK_KV = 128
_MIN_FLOPS_PER_THREAD = 2_000_000
COST_OVER_FORWARD = 4


class _Work(NamedTuple):
    table: sequence_table.SequenceTable  # its tasks are those of one round
    rounds: int
    pairs: int  # of a query and a key, in one head


@sequence_table.cached_by_placement
def _divide(sequences: Sequences, kv_heads: int, group: int) -> _Work:
    def chunks(lengths: np.ndarray) -> np.ndarray:
        return np.array([ceil_div(length, chunk_rows.py_func(length)) for length in lengths.tolist()])

    q_chunks, kv_chunks = group * chunks(sequences.q_length), chunks(sequences.kv_length)
    return _Work(
        sequence_table.build(sequences, kv_heads * np.minimum(q_chunks, kv_chunks)),
        rounds=int(np.maximum(q_chunks, kv_chunks).max()),
        pairs=int(sequences.q_length @ sequences.kv_length),
    )


def run(
    problem: Problem, operands: Operands, backward: BackwardOperands, row_stats: np.ndarray, max_threads: int
) -> None:
    work = _divide(problem, operands, problem.kv_heads, problem.group)
    sizes = layout(problem, min(chunk_rows.py_func(problem.q_len), problem.q_len), min(BLOCK_KV, problem.kv_len))
    flops = 5 * problem.rows * problem.kv_len * (problem.dim + problem.v_dim)
    threads = max(1, min(max_threads, work.table.tasks, flops // _MIN_FLOPS_PER_THREAD))
    cost = COST_OVER_FORWARD * problem.heads * work.pairs * interrupts.pair_cost(problem)
    buffer = scratch.take(threads * sizes["scratch_per_thread"])

    results = {"d_q": backward.d_q, "d_k": backward.d_k, "d_v": backward.d_v}
    accs = {name: zeroed_accumulator(result, problem.acc_dtype) for name, result in results.items()}
    values = fields.common(problem, operands, work.table, buffer)
    values |= {name: fields.tensor(acc) for name, acc in accs.items()}
    values |= derivative_fields(problem, backward.param_grads, values["keep_alive"])
    values.update(sizes, d_out=fields.tensor(backward.d_out), row_stats=address(row_stats), rows=problem.rows)

    job, worker = BACKWARD_JOB.fill({**values, "phase": ADD, "round": 0}), simd_backward.worker(problem.acc_dtype)
    for phase in backward.param_grads.phases if backward.param_grads else [ADD]:
        for round_index in range(work.rounds):
            job.phase, job.round, job.next_task = phase, round_index, 0
            parallel.run(worker, ctypes.addressof(job), threads, cost // work.rounds)
    scratch.give_back(buffer)
    for name, result in results.items():
        if accs[name] is not result:
            result[...] = accs[name]


def zeroed_accumulator(result: np.ndarray, acc_dtype: np.dtype) -> np.ndarray:
    acc = result if result.dtype == acc_dtype else np.empty(result.shape, acc_dtype)
    acc.fill(0)
    return acc


def derivative_fields(problem: Problem, grads: ParamGrads | None, keep_alive: list[Any]) -> dict[str, Any]:
    """The fields for the derivative of a variant's score, and for the gradients of its parameters."""
    derivative, dtype = problem.derivative, problem.acc_dtype
    params = derivative.sources if derivative else ()
    starts = np.array(grads.starts if grads else (), np.int64)
    keep_alive.append(starts)
    find_derivatives = 0
    if derivative and (derivative.slope or derivative.partials):
        find_derivatives = hooks.find_derivatives(derivative, dtype).address
    return {
        "find_derivatives": find_derivatives,
        "has_derivative": bool(derivative and derivative.slope),
        "add_param_grads": param_grads.adder(dtype).address if params else 0,
        "param_count": len(params),
        "param_grads": address(grads.sums) if grads else 0,
        "limbs": address(grads.limbs) if grads else 0,
        "starts": address(starts),
        "has_bias_grad": BIAS in params,
        "bias_grad": TENSOR.pack(0, *grads.bias_strides) if grads else fields.NO_TENSOR,
    }


def layout(problem: Problem, queries: int, keys: int) -> dict[str, int]:
    """The fields for tile sizes and one thread's scratch. A plane is a vector for each key of a block."""
    itemsize, vector = problem.acc_dtype.itemsize, HOST.vector_bytes
    lanes, pitch = vector // itemsize, fields.row_pitch(max(problem.dim, problem.v_dim), itemsize)
    padded_keys, block_q = keys + SPARE_ROWS, round_up(queries, lanes)
    dim_vectors, v_dim_vectors = ceil_div(problem.dim, lanes), ceil_div(problem.v_dim, lanes)
    plane_bytes, block_bytes = padded_keys * vector, round_up(padded_keys * pitch * itemsize, vector)
    variant_plane = plane_bytes if problem.variant else 0
    offsets = scratch.lay_out(
        scores=plane_bytes,
        d_scores=plane_bytes,
        factors=variant_plane,
        bias=variant_plane,
        mask=variant_plane,
        planes=variant_plane * (2 + 2 * len(problem.derivative.sources)) if problem.derivative else 0,
        weights=padded_keys * GROUP * itemsize,
        d_dots=padded_keys * GROUP * itemsize,
        keys=block_bytes,
        values=block_bytes,
        dkv_acc=(dim_vectors + v_dim_vectors) * plane_bytes,
        rows=(dim_vectors + v_dim_vectors) * block_q * vector,
        panels=block_q // lanes * panel_vectors.py_func(lanes, dim_vectors, v_dim_vectors) * vector,
    )
    return {
        **offsets,
        "plane_bytes": plane_bytes,
        "lanes": lanes,
        "block_q": block_q,
        "block_kv": BLOCK_KV,
        "padded_keys": padded_keys,
        "pitch": pitch,
        "dim_vectors": dim_vectors,
        "v_dim_vectors": v_dim_vectors,
    }
