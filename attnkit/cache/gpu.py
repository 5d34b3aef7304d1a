"""The host half of an append on the GPU. The kernels and structs are those of cuda_src/cache."""

import functools
from typing import Any

import numpy as np

from attnkit.cache.block_manager import BlockManager, Limits
from attnkit.cache.pool import Pool
from attnkit.cache.tokens import Tokens
from attnkit.device import cuda_compiler, cuda_runtime, structs
from attnkit.device.arrays import Array, is_misaligned
from attnkit.device.cuda_compiler import Program
from attnkit.device.cuda_runtime import Gpu
from attnkit.device.launch import Function
from attnkit.gpu.abi import params, staging
from attnkit.gpu.abi.tensors import pointer, tensor
from attnkit.utils.sizes import ceil_div

_Manager, _Batch, _Transfer = (structs.struct("cache/write.cu", name) for name in ("BlockManager", "Batch", "Transfer"))
_ALLOCATE_THREADS, _WRITE_THREADS, _TOKENS_PER_BLOCK = 256, 128, 16


@functools.cache
def functions(gpu: Gpu, dtype: np.dtype, stored: np.dtype) -> tuple[Function, Function]:
    allocating = Program.of("cache/allocate.cu", gpu.architecture, threads=_ALLOCATE_THREADS)
    writing = Program.of(
        "cache/write.cu", gpu.architecture, threads=_WRITE_THREADS, element=dtype.name, stored=stored.name
    )
    cuda_compiler.build_together(allocating, writing)
    return Function(allocating, "allocate", _ALLOCATE_THREADS, pdl=True), Function(
        writing, "write_tokens", _WRITE_THREADS, pdl=True
    )


def append(
    manager: BlockManager,
    limits: Limits,
    pools: list[Pool],
    targets: np.ndarray | None,
    tokens: Tokens,
    has_allocated: bool = False,
) -> None:
    """Queues an append. If the GPU refuses it, it writes nothing and says so in the block manager's status."""
    integers = {"targets": targets, "lengths": tokens.lengths, "cu_seqlens": tokens.cu_seqlens}
    targets, lengths, cu_seqlens = (integers | staging.plain_integers(integers.items())).values()
    sources = [staging.plain_copy(x) if is_misaligned(x) else x for x in tokens.stored]
    k, *v = map(_transfer, sources, pools)
    (pages, kv_heads, page_size, _), count = pools[0].pages.shape, tokens.sequences
    state = _Manager(
        status=manager.status.data.ptr,
        starts=manager.starts.data.ptr,
        lengths=manager.lengths.data.ptr,
        table=manager.table.data.ptr,
        ref_counts=manager.ref_counts.data.ptr,
        free_pages=manager.free_pages.data.ptr,
        max_pages=limits.max_pages,
        page_size=page_size,
        max_length=limits.max_length,
        window=-1 if limits.window is None else limits.window,
        recycles_late=limits.recycles_late,
    )
    batch = _Batch(count=count, rows=tokens.rows)
    for field, array in ((batch.targets, targets), (batch.side.lengths, lengths), (batch.side.cu_seqlens, cu_seqlens)):
        params.set_integers(field, array)
    table = params.PageTable(
        entries=manager.table.data.ptr, max_pages=limits.max_pages, page_size=page_size, pages=pages, kv_heads=kv_heads
    )
    per_head = ceil_div(tokens.rows, _TOKENS_PER_BLOCK * (1 if cu_seqlens is None else count)) or 1
    allocate, write_tokens = functions(cuda_runtime.current_gpu(), tokens.k.dtype, pools[0].pages.dtype)
    if not has_allocated:
        allocate(1, manager=state, batch=batch)
    write_tokens(
        count * kv_heads * per_head,
        manager=state,
        batch=batch,
        table=table,
        k=k,
        v=v[0] if v else _Transfer(),
        blocks_per_head=per_head,
    )


def _transfer(source: Array, pool: Pool) -> Any:
    return _Transfer(
        tokens=tensor(source), pool=tensor(pool.pages), scales=pointer(pool.scales), columns=source.shape[3]
    )
