"""The host half of the decoding kernel: lay out scratch memory and partial results, and run the two phases."""

import functools
from typing import Any

import numpy as np

from attnkit.cpu import decode, hooks, parallel, record, rows, scratch
from attnkit.cpu.decode import BLOCK_KV, MOST_ROWS, SPLIT_KEYS, split_count
from attnkit.cpu.decode_products import TILE
from attnkit.cpu.fields import (
    address,
    forward_fields,
    laid_out,
    sequence_table,
    shared_fields,
    with_plain_table,
    words_of,
)
from attnkit.cpu.panels import OUT
from attnkit.cpu.vector import HOST
from attnkit.problem import Operands, Problem, Sequences
from attnkit.sizes import ceil_div, round_up

_LEAST_BYTES_PER_THREAD = 2**17  # about what waking a thread costs


def configuration(most_threads: int) -> dict[str, int]:
    return {"block_kv": BLOCK_KV, "split_keys": SPLIT_KEYS, "threads": most_threads}


def run(problem: Problem, operands: Operands, sequences: Sequences, chosen: np.ndarray, most_threads: int) -> None:
    """Only the `chosen` sequences."""
    operands = with_plain_table(operands)
    row_counts = problem.group * sequences.q_length * chosen
    tasks = problem.kv_heads * -(-row_counts // MOST_ROWS) * split_count.py_func(sequences.kv_length)
    table, (words, _held) = sequence_table(sequences, tasks), words_of(operands)
    total, block_q = int(table["first_task"][-1]), min(MOST_ROWS, int(row_counts.max()))
    fixed, thread_bytes, row_bytes = _fixed_fields(problem)
    keys = problem.kv_heads * int(sequences.kv_length @ ((row_counts + TILE - 1) // TILE))
    work_bytes = keys * (problem.dim + problem.v_dim) * problem.sum_dtype.itemsize
    threads = max(1, min(most_threads, total, work_bytes // _LEAST_BYTES_PER_THREAD))

    buffer = scratch.take(threads * thread_bytes + total * block_q * row_bytes + HOST.vector_bytes)
    start = round_up(address(buffer), HOST.vector_bytes)
    values = (
        *forward_fields(operands, words, table, start),
        *fixed,
        start + threads * thread_bytes,
        block_q,
        decode.ATTEND,
    )
    job, worker = np.array(values, record.DECODE_JOB), decode.worker(problem.sum_dtype)
    parallel.run(worker, address(job), threads)
    job["phase"], job["taken"] = decode.MERGE, 0
    parallel.run(worker, address(job), threads)
    scratch.give_back(buffer)


@functools.lru_cache(maxsize=1024)
def _fixed_fields(problem: Problem) -> tuple[tuple[Any, ...], int, int]:
    """The values of `record.DECODE_FIELDS`, and the bytes of a thread's scratch and of a row's partial result."""
    sums, size = problem.sum_dtype, problem.sum_dtype.itemsize
    lanes = HOST.vector_bytes // size
    pitch = round_up(max(problem.dim, problem.v_dim), lanes)
    sizes = {
        "scores_at": TILE * BLOCK_KV,
        **dict.fromkeys(("bias_at", "mask_at"), BLOCK_KV),
        **dict.fromkeys(("keys_at", "values_at"), BLOCK_KV * pitch),
        "panels_at": MOST_ROWS * pitch,
    }
    values = {
        **shared_fields(problem, hooks.row_hooks(problem.causal, problem.variant, sums)),
        **laid_out({name: elements * size for name, elements in sizes.items()}),
        "taken": 0,
        "lanes": lanes,
        "pitch": pitch,
        "sum_bytes": size,
        "input_bytes": problem.stored_dtype.itemsize,
        "write_rows": rows.writer(problem.out_dtype).address,
        "lowest": np.finfo(sums).min,
    }
    row_bytes = (OUT + ceil_div(problem.v_dim, lanes)) * HOST.vector_bytes
    return tuple(values[name] for name, _ in record.DECODE_FIELDS), values["scratch_per_thread"], row_bytes
