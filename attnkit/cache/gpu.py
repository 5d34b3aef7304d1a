"""The host half of an append on the GPU. The kernels and structs are those of cuda_src/cache."""

import functools
from typing import Any

import numpy as np

from attnkit.cache.block_manager import BlockManager, Limits
from attnkit.cache.pool import Pool
from attnkit.cache.tokens import Batch
from attnkit.device import cuda_runtime, structs
from attnkit.device.arrays import Array, is_misaligned
from attnkit.device.cuda_compiler import Program
from attnkit.device.cuda_runtime import Gpu
from attnkit.device.launch import Function
from attnkit.gpu.abi import params, staging
from attnkit.gpu.abi.tensors import pointer, tensor
from attnkit.utils.sizes import ceil_div

_Manager, _Batch, _Transfer = (structs.struct("cache/write.cu", name) for name in ("BlockManager", "Batch", "Transfer"))
_THREADS, _WRITE_THREADS, _TOKENS_PER_BLOCK = 256, 128, 16


@functools.cache
def function(gpu: Gpu, name: str) -> Function:
    """`allocate` or `find_slots`."""
    return Function(Program.of(f"cache/{name}.cu", gpu.architecture, threads=_THREADS), name, _THREADS, pdl=True)


@functools.cache
def write_function(gpu: Gpu, dtype: np.dtype, stored: np.dtype) -> Function:
    macros = {"threads": _WRITE_THREADS, "element": dtype.name, "stored": stored.name}
    return Function(Program.of("cache/write.cu", gpu.architecture, **macros), "write_tokens", _WRITE_THREADS, pdl=True)


class Append:
    """Queues `allocate`, and then one of the others. If the GPU refuses, only the block manager's status changes."""

    def __init__(self, manager: BlockManager, limits: Limits, targets: np.ndarray | None, batch: Batch) -> None:
        self._gpu, self._is_packed = cuda_runtime.current_gpu(), batch.cu_seqlens is not None
        self._manager = _Manager(
            **{name: array.data.ptr for name, array in manager._asdict().items()},
            max_pages=limits.max_pages,
            page_size=limits.page_size,
            max_length=limits.max_length,
            window=-1 if limits.window is None else limits.window,
            recycles_late=limits.recycles_late,
        )
        integers = {"targets": targets, "lengths": batch.lengths, "cu_seqlens": batch.cu_seqlens}
        self._integers = integers | staging.plain_integers(integers.items())  # the struct points into these
        self._batch = _Batch(count=batch.sequences, rows=batch.rows)
        fields = self._batch.targets, self._batch.side.lengths, self._batch.side.cu_seqlens
        for field, array in zip(fields, self._integers.values(), strict=True):
            params.set_integers(field, array)

    def allocate(self) -> None:
        function(self._gpu, "allocate")(1, manager=self._manager, batch=self._batch)

    def write(self, pools: list[Pool], stored: list[Array]) -> None:
        sources = [staging.plain_copy(x) if is_misaligned(x) else x for x in stored]
        k, *v = map(_transfer, sources, pools)
        (pages, kv_heads, page_size, _), manager, batch = pools[0].pages.shape, self._manager, self._batch
        table = params.PageTable(
            entries=manager.table, max_pages=manager.max_pages, page_size=page_size, pages=pages, kv_heads=kv_heads
        )
        per_head = ceil_div(batch.rows, _TOKENS_PER_BLOCK * (batch.count if self._is_packed else 1)) or 1
        write_function(self._gpu, stored[0].dtype, pools[0].pages.dtype)(
            batch.count * kv_heads * per_head,
            manager=manager,
            batch=batch,
            table=table,
            k=k,
            v=v[0] if v else _Transfer(),
            blocks_per_head=per_head,
        )

    def find_slots(self, positions: Array, slots: Array) -> None:
        function(self._gpu, "find_slots")(
            ceil_div(slots.size, _THREADS),
            manager=self._manager,
            batch=self._batch,
            positions=positions.data.ptr,
            slots=slots.data.ptr,
            rows=slots.size,
        )


def _transfer(source: Array, pool: Pool) -> Any:
    return _Transfer(
        tokens=tensor(source), pool=tensor(pool.pages), scales=pointer(pool.scales), columns=source.shape[3]
    )
