"""Decode forks on the GPU with one read of the pages that they share, which is known as cascade attention.

Neighbouring sequences that start with the same pages form a group. Its prefix, and each sequence's own suffix, are cut
into *pieces* of about one length. A piece has a *slot* for each sequence that reads it, with the queries of all that
sequence's heads. One call attends to the pieces as packed sequences, so that many forks fill the tensor cores' tiles.
A last kernel merges each sequence's slots.
"""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from attnkit.arguments.call import Call, check_out
from attnkit.arguments.inputs import four_axes
from attnkit.cache.block_manager import BlockManager
from attnkit.core.options import PLAIN
from attnkit.core.problem import Problem
from attnkit.core.stage import Stage
from attnkit.device import arrays, cuda_runtime, structs
from attnkit.device.arrays import Array
from attnkit.device.cuda_compiler import Program
from attnkit.device.cuda_runtime import WARP, Gpu
from attnkit.device.formats import TENSOR_CORE_DTYPES
from attnkit.device.launch import Function
from attnkit.dispatch import plans, registry
from attnkit.gpu.abi.tensors import pointer, tensor
from attnkit.utils.sizes import ceil_div, round_up

_FILE, _THREADS, _TILE = "cache/shared_prefix.cu", 128, 128
_Layout, _Pages, _PackedArrays = (structs.struct(_FILE, name) for name in ("Layout", "Pages", "PackedArrays"))
MIN_SAVED_BYTES = 2**30  # of reads. Forks that are read apart meet in the L2 cache, so fewer would gain nothing.
MIN_PIECE_KEYS = 1024


def _suits(call: Call, stage: str | Stage | None) -> bool:
    """Whether each sequence has one query, which sees all its keys, and its bits may depend on the others."""
    problem, operands = call.problem, call.operands
    has_one_query = problem.q_len == 1 and problem.batch > 1 and operands.q_lengths is None
    sees_all = call.options is PLAIN and problem.aligns_ends and not problem.index_block
    is_built_in = stage is None or not registry.stage(stage).is_custom
    return has_one_query and sees_all and is_built_in and not (problem.deterministic or problem.is_empty)


class Group(NamedTuple):
    sequences: range
    shared_pages: int


def find_groups(manager: BlockManager, chosen: Any, problem: Problem) -> list[Group]:
    """Empty if they would save too little. The host's `manager` may lack later appends, which change no whole page."""
    table, whole_pages = manager.table[chosen], manager.lengths[chosen] // problem.page_size
    is_whole = np.arange(table.shape[1]) < whole_pages[:, None]
    with_next = np.logical_and.accumulate((table[1:] == table[:-1]) & is_whole[1:] & is_whole[:-1], axis=1).sum(1)
    ends = itertools.pairwise([0, *(np.flatnonzero(with_next == 0) + 1).tolist(), len(table)])
    groups = [Group(range(first, end), int(min(with_next[first : end - 1], default=0))) for first, end in ends]
    saved_keys = sum((len(each.sequences) - 1) * each.shared_pages for each in groups) * problem.page_size
    saved_bytes = saved_keys * problem.kv_heads * (problem.dim + problem.v_dim) * problem.stored_dtype.itemsize
    return groups if saved_bytes and saved_bytes >= MIN_SAVED_BYTES else []


class Pieces:
    """It serves for as long as the groups last, and the sequences stay within `capacity` tokens."""

    def __init__(self, groups: list[Group], lengths: np.ndarray, problem: Problem) -> None:
        self.max_pages = step = _piece_pages(groups, problem)
        max_pages, self.capacity = problem.kv_len // problem.page_size, np.empty_like(lengths)
        pieces: list[tuple[range, int, int]] = []
        for sequences, shared in groups:
            for sequence in sequences:
                firsts = range(shared, ceil_div(lengths[sequence], problem.page_size), step)
                pieces += [(range(sequence, sequence + 1), first, min(first + step, max_pages)) for first in firsts]
                self.capacity[sequence] = (shared + len(firsts) * step) * problem.page_size
        # The last tiles start first, so the long pieces of the prefixes go there.
        pieces += [(its, first, min(first + step, end)) for its, end in groups for first in range(0, end, step)]
        slots = np.array([(x, piece, *pages) for piece, (its, *pages) in enumerate(pieces) for x in its], np.int32)
        by_sequence = np.argsort(slots[:, 0], kind="stable")
        starts = np.searchsorted(slots[by_sequence, 0], np.arange(len(lengths) + 1))
        rows = problem.group * np.cumsum([0, *(len(its) for its, _, _ in pieces)])
        self.slots, self.slots_by_sequence, self.sequence_starts, self.cu_seqlens = (
            cuda_runtime.cupy().asarray(x.astype(np.int32)) for x in (slots, by_sequence, starts, rows)
        )


def _piece_pages(groups: list[Group], problem: Problem) -> int:
    """So that the prefixes make about one work item for each multiprocessor."""
    pages = sum(ceil_div(len(each.sequences) * problem.group, _TILE) * each.shared_pages for each in groups)
    keys = ceil_div(pages * problem.page_size * problem.kv_heads, cuda_runtime.current_gpu().multiprocessors)
    return ceil_div(round_up(max(keys, MIN_PIECE_KEYS), _TILE), problem.page_size)


class PackedCall:
    """The call on the pieces, with its arrays. A cache orders its uses, so each step can overwrite the last one's."""

    def __init__(self, pieces: Pieces, call: Call) -> None:
        problem, empty = call.problem, cuda_runtime.cupy().ndarray
        self.pieces, self._problem, self.made_for = pieces, _packed(problem, pieces), _problem_and_stream(call)
        packed, rows = self._problem, (1, self._problem.heads, self._problem.q_len)
        self._operands = operands = replace(
            call.operands,
            q=empty((*rows, problem.dim), problem.dtype),
            out=empty((*rows, problem.v_dim), packed.out_dtype),
            row_max=empty(rows, packed.out_dtype),
            row_sum=empty(rows, packed.out_dtype),
            page_table=empty((packed.sequences, pieces.max_pages), np.int32),
            kv_lengths=empty(packed.sequences, np.int64),
            cu_seqlens_q=pieces.cu_seqlens,
        )
        self._layout = _Layout(
            slots=pointer(pieces.slots),
            slots_by_sequence=pointer(pieces.slots_by_sequence),
            sequence_starts=pointer(pieces.sequence_starts),
            count=len(pieces.slots),
            heads=problem.heads,
            group=problem.group,
            page_size=problem.page_size,
            dim=problem.dim,
            v_dim=problem.v_dim,
        )
        self._arrays = _PackedArrays(
            q=pointer(operands.q),
            out=pointer(operands.out),
            row_max=pointer(operands.row_max),
            row_sum=pointer(operands.row_sum),
            pages=_pages(operands),
        )
        self._functions = _functions(cuda_runtime.current_gpu(), problem.dtype)

    def attend(self, call: Call, stage: str | Stage | None, return_lse: bool, out: Array | None) -> Any:
        """As `api.run`."""
        (make_pieces, merge_pieces), layout, operands = self._functions, self._layout, call.operands
        plan = plans.find(stage, self._problem)
        out, lse = call.new_out() if out is None else check_out(out, call), call.new_rows() if return_lse else None
        blocks = ceil_div(layout.count * layout.heads, _THREADS // WARP)
        make_pieces(blocks, layout=layout, packed=self._arrays, q=tensor(operands.q), of_sequences=_pages(operands))
        # A model's layers share this call, and each has its own pools.
        pools = {name: getattr(operands, name) for name in ("k", "v", "k_scales", "v_scales")}
        plan.forward(self._problem, replace(self._operands, **pools))

        merged = arrays.empty(call.problem.gpu_id, out.shape, out.dtype) if arrays.is_misaligned(out) else out
        results = {"out": tensor(four_axes(merged, call.layout)), "lse": pointer(lse)}
        merge_pieces(call.problem.rows, layout=layout, packed=self._arrays, **results)
        if merged is not out:
            arrays.copy_bytes(out, merged)
        return out if lse is None else (out, call.as_lse(lse))


def _problem_and_stream(call: Call) -> tuple[Problem, int]:
    """CuPy's pool reuses an array's memory on the stream that allocated it, so no other may still be using that."""
    return call.problem, cuda_runtime.cupy().cuda.get_current_stream().ptr


def _packed(problem: Problem, pieces: Pieces) -> Problem:
    # On 16 bits the forward kernel keeps up with memory even for a suffix's few rows. Decoding would add launches.
    is_all_forward = problem.stored_dtype in TENSOR_CORE_DTYPES and problem.dim <= 256
    return replace(
        problem,
        batch=1,
        sequences=len(pieces.cu_seqlens) - 1,
        heads=problem.kv_heads,
        q_len=len(pieces.slots) * problem.group,
        kv_len=pieces.max_pages * problem.page_size,
        causal=False,
        packed=True,
        few_queries=None,
        wants_statistics=is_all_forward,
        out_dtype=problem.acc_dtype,
    )


def _pages(operands: Any) -> Any:
    table = operands.page_table
    return _Pages(table=pointer(table), lengths=pointer(operands.kv_lengths), max_pages=table.shape[1])


@functools.cache
def _functions(gpu: Gpu, dtype: np.dtype) -> tuple[Function, Function]:
    program = Program.of(_FILE, gpu.architecture, element=dtype.name, threads=_THREADS)
    return Function(program, "make_pieces", _THREADS, pdl=True), Function(program, "merge_pieces", _THREADS, pdl=True)


class Forks:
    """Keeps the groups of the last call and the call on their pieces, which the steps of a loop share."""

    def __init__(self, manager: BlockManager) -> None:
        self._manager = manager
        self._key: Any = None
        self._groups: list[Group] = []
        self._packed: PackedCall | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Forks, (self._manager,)  # a copy of a cache has other arrays

    def packed_call(
        self, call: Call, stage: str | Stage | None, targets: np.ndarray | None, lengths: np.ndarray
    ) -> PackedCall | None:
        if not _suits(call, stage):
            return None
        problem, chosen = call.problem, slice(None) if targets is None else targets
        if (key := (problem.heads, None if targets is None else targets.tobytes())) != self._key:
            self._groups, self._packed, self._key = find_groups(self._manager, chosen, problem), None, key
        last = self._packed
        if self._groups and (not last or (lengths[chosen] > last.pieces.capacity).any()):
            self._packed = PackedCall(Pieces(self._groups, lengths[chosen], problem), call)
        elif last and last.made_for != _problem_and_stream(call):
            self._packed = PackedCall(last.pieces, call)
        return self._packed
