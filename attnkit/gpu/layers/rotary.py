"""The host half of cuda_src/layers/rotary.cu."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from attnkit.core.layers import Heads, Rotary
from attnkit.device import cuda_runtime, launch, structs
from attnkit.device.arrays import Array
from attnkit.device.cuda_compiler import Program
from attnkit.device.cuda_runtime import WARP, Gpu
from attnkit.gpu.abi.tensors import pointer
from attnkit.utils.sizes import ceil_div

_THREADS = 128
_Heads, _Rotation, _Target = (structs.struct("layers/rotary.cu", name) for name in ("Heads", "Rotation", "Target"))


def apply(
    projected: Array,
    heads: Heads,
    rotary: Rotary | None,
    positions: Array | None,
    slots: Array | None = None,
    pools: Sequence[Any] = (),
) -> None:
    """Rotates q and k in place, and stores k and v in those slots of a cache's two pools. Either is optional.

    `projected` is (batch, length, columns), with evenly spaced rows. Without `positions`, they count from 0.
    """
    (batch, length, _), target, rotation = projected.shape, _Target(), _Rotation()
    first, end = 0 if rotary else heads.heads, heads.heads + heads.kv_heads * (2 if pools else 1)
    if rotary:
        rotation = _Rotation(positions=pointer(positions), length=length, scale=rotary.scale, eps=rotary.eps)
        rotation.turns, rotation.norms = pointer(rotary.turns), pointer(rotary.norms)
    if pools:
        (k, v), (_, _, page_size, columns) = pools, pools[0].storage.shape
        arrays = {"slots": slots, "k": k.storage, "v": v.storage, "k_scales": k.scales, "v_scales": v.scales}
        target = _Target(**{name: pointer(x) for name, x in arrays.items()}, page_size=page_size, columns=columns)
    qkv = _Heads(data=projected.data.ptr, rows=batch * length, first=first, count=end - first)
    qkv.heads, qkv.kv_heads = heads.heads, heads.kv_heads
    qkv.row_stride = projected.strides[1 if length > 1 else 0] // projected.itemsize
    dtypes = projected.dtype, (pools[0].storage if pools else projected).dtype
    has_norm = rotary is not None and rotary.norms is not None
    function(cuda_runtime.current_gpu(), *dtypes, heads.dim, rotary is not None, has_norm)(
        ceil_div(qkv.rows * qkv.count * WARP, _THREADS), qkv=qkv, rotation=rotation, target=target
    )


@functools.cache
def function(gpu: Gpu, dtype: np.dtype, stored: np.dtype, dim: int, rotates: bool, has_norm: bool) -> launch.Function:
    macros = {"element": dtype.name, "stored": stored.name, "dim": dim, "rotates": rotates, "has_norm": has_norm}
    program = Program.of("layers/rotary.cu", gpu.architecture, threads=_THREADS, **macros)
    return launch.Function(program, "rotate_and_store", _THREADS, pdl=True)
