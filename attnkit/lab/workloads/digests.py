"""A hash of what a workload's labels leave out, so that two runs are compared only on the same work."""

import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from attnkit.arguments.call import Call
from attnkit.device import arrays
from attnkit.device.formats import BFLOAT16
from attnkit.lab.workloads.specs import Task, Workload

# Saved runs hold these hashes, so a change to what goes into them stops new runs from matching old ones.
_PROBLEM_FIELDS = ("scale", "deterministic", "packed", "ragged", "pages", "page_size")
_OPTION_FIELDS = ("window", "softcap", "dropout", "seed")
_SAMPLED_HEADS, _SAMPLED_QUERIES, _SAMPLED_KEYS = 3, 61, 2**14


def of_workload(workload: Workload, task: Task) -> str:
    """The digest, taken from the checked call, so that it is the same in any process and for any spelling."""
    call, extras, cached = task.call, workload.extras, workload.cached
    problem, options = call.problem, call.options
    parts = [
        (workload.sustained, workload.rotates, cached and (cached.quantized, cached.lengths), call.layout),
        workload.saved,
        [getattr(problem, name) for name in _PROBLEM_FIELDS],
        [getattr(options, name) for name in _OPTION_FIELDS],
        problem.locate(call.operands),
        _widened(call.operands.page_table, np.int64),
        [_widened(x, np.float64) for x in (options.alibi_slopes, options.sinks)],
        # The benchmark's random mask and bias are large and, like its inputs, the same work whatever is drawn.
        "random" if extras.mask else options.mask,
        "random" if extras.bias else options.bias,
    ]
    parts += ["latent"] if workload.latent else []
    if problem.index_block:
        parts += [problem.index_block, extras.indices or _widened(call.operands.indices, np.int64)]
    return of(parts + list(_samples(call)) if options.has_functions else parts)


def _samples(call: Call) -> Iterator[np.ndarray]:
    """What the functions give in NumPy for pairs spread over the call. Their trace would change between releases."""
    problem, options, sequences = call.problem, call.options, call.problem.locate(call.operands)
    for b, h in itertools.product(*(_spread(size, _SAMPLED_HEADS) for size in (problem.sequences, problem.heads))):
        q_pos = sequences.q_pos[b] + _spread(sequences.q_length[b], _SAMPLED_QUERIES)[:, None]
        kv_pos = sequences.kv_pos[b] + _spread(sequences.kv_length[b], _SAMPLED_KEYS)
        scores = (7 * q_pos + 3 * kv_pos) % 101 / 5 - 10
        for function, first in ((options.mask_mod, ()), (options.score_mod, (scores,))):
            if function is not None:
                with np.errstate(all="ignore"):
                    found = function(*first, np.array([b]), np.array([h]), q_pos.copy(), kv_pos.copy())
                    # In 16 bits, so that the last digits of a platform's functions do not count.
                    yield np.broadcast_to(found, scores.shape).astype(BFLOAT16)


def _spread(size: int, max_count: int) -> np.ndarray:
    return np.unique(np.linspace(0, size - 1, min(size, max_count)).astype(np.int64))


def of(value: Any) -> str:
    """The digest of numbers, text, dtypes and arrays, in any nest of lists and tuples."""
    digest = hashlib.sha256()
    for chunk in _chunks(value):
        digest.update(chunk)
    return digest.hexdigest()[:16]


def _chunks(value: Any) -> Iterator[Any]:
    if isinstance(value, (list, tuple)):
        yield b"["
        for item in value:
            yield from _chunks(item)
        yield b"]"
    elif getattr(value, "shape", ()):
        yield f"{value.dtype.name}{value.shape}".encode()
        yield np.ravel(arrays.to_numpy(value)).view(np.uint8)
    else:
        yield f"{value},".encode()


def _widened(array: arrays.Array | None, dtype: type) -> np.ndarray | None:
    return None if array is None else arrays.to_numpy(array).astype(dtype)
