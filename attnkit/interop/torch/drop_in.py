"""`scaled_dot_product_attention` and `flex_attention`, with PyTorch's signatures and meanings."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

from attnkit.interop.torch.front import attention
from attnkit.utils.errors import UnsupportedError


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A drop-in replacement for `torch.nn.functional.scaled_dot_product_attention`, gradients included.

    Args:
        query: (..., heads, q_len, dim). The leading axes of all three tensors broadcast.
        key: (..., kv_heads, kv_len, dim).
        value: (..., kv_heads, kv_len, v_dim).
        attn_mask: Booleans, where True keeps a key, or floats to add to the scores. It broadcasts to
            (..., heads, q_len, kv_len). A `CausalBias` is taken too.
        dropout_p: The share of the weights to drop. They are not those that PyTorch's own kernels would drop.
        is_causal: Apply a causal mask that aligns the first query with the first key.
        scale: The factor on the scores; `dim ** -0.5` by default.
        enable_gqa: Allow groups of query heads to share a key head.

    Returns:
        The result, (..., heads, q_len, v_dim).

    Examples:
        >>> import torch
        >>> from attnkit.interop.torch import scaled_dot_product_attention
        >>> q, k, v = torch.randn(3, 1, 2, 32, 16)
        >>> theirs = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        >>> torch.allclose(scaled_dot_product_attention(q, k, v, is_causal=True), theirs, atol=1e-5)
        True
    """
    options: dict[str, Any] = {"causal": True, "q_offset": 0} if is_causal else {}
    if isinstance(attn_mask, CausalBias):
        if is_causal:
            raise ValueError("give either is_causal or a CausalBias")
        options = {"causal": True, "q_offset": 0 if attn_mask.variant == CausalVariant.UPPER_LEFT else None}
        attn_mask = None
    q, k, v, mask, leading = _with_four_axes(query, key, value, attn_mask, enable_gqa)
    if mask is not None:
        options["mask" if mask.dtype == torch.bool else "bias"] = mask
    if dropout_p and dropout_p != 1:
        options["dropout"] = dropout_p
    out = _attend(q, k, v, scale=scale, **options)[0]
    out = out if len(leading) == 2 else out.reshape(*leading, *out.shape[2:])
    return out * 0 if dropout_p == 1 else out


def _attend(q: Tensor, k: Tensor, v: Tensor, return_lse: bool = False, **options: Any) -> tuple[Tensor, Tensor | None]:
    """The result's axes lie in memory as those of `q` do, as in PyTorch, so that merging its heads needs no copy."""
    if is_transposed := q.stride(1) < q.stride(2):
        q, k, v, options["layout"] = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), "blhd"
    found = attention(q, k, v, return_lse=return_lse, **options)
    out, lse = found if return_lse else (found, None)
    return out.transpose(1, 2) if is_transposed else out, lse


def _with_four_axes(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, enable_gqa: bool) -> tuple[Any, ...]:
    """Broadcasts the leading axes. It also gives the result's, of which the last counts as the heads."""
    if q.ndim == k.ndim == v.ndim == 4 and q.shape[:2] == k.shape[:2] == v.shape[:2]:
        return q, k, v, mask, q.shape[:2]
    if min(q.ndim, k.ndim, v.ndim) < 2:
        raise ValueError(f"query, key and value need a length and a dim; got {q.shape}, {k.shape} and {v.shape}")
    has_heads = max(q.ndim, k.ndim, v.ndim) > 2
    q, k, v = [x[None] if x.ndim == 2 else x for x in (q, k, v)]
    heads, kv_heads = q.shape[-3], max(k.shape[-3], v.shape[-3])
    if enable_gqa and k.shape[-3] != v.shape[-3]:
        kv_heads = math.lcm(k.shape[-3], v.shape[-3])
        k, v = [x.repeat_interleave(kv_heads // x.shape[-3], -3) for x in (k, v)]
    elif not enable_gqa and heads != kv_heads and 1 not in (heads, kv_heads):
        raise ValueError(f"query has {heads} heads and key {kv_heads}; for grouped heads pass enable_gqa=True")
    heads = kv_heads if heads == 1 else heads
    batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])

    def flattened(x: Tensor, heads: int) -> Tensor:
        return x.expand(*batch, heads, *x.shape[-2:]).reshape(math.prod(batch), heads, *x.shape[-2:])

    if mask is not None and mask.ndim > 3:
        mask = mask.reshape(1, *mask.shape[-3:]) if math.prod(mask.shape[:-3]) == 1 else flattened(mask, mask.shape[-3])
    return (
        flattened(q, heads),
        flattened(k, kv_heads),
        flattened(v, kv_heads),
        mask,
        (*batch, heads) if has_heads else (),
    )


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: AuxRequest | None = None,
    mask_mod: Callable[..., Any] | None = None,
) -> Any:
    """A drop-in replacement for `torch.nn.attention.flex_attention.flex_attention`. It needs no `torch.compile`.

    Args:
        query: (batch, heads, q_len, dim).
        key: (batch or 1, kv_heads, kv_len, dim).
        value: (batch or 1, kv_heads, kv_len, v_dim).
        score_mod: A function `f(score, b, h, q_idx, kv_idx)` that gives each score anew. Both indices start at 0.
        block_mask: A `BlockMask`. A key counts if its block is listed and the mask's own `mask_mod` keeps it.
        scale: The factor on the scores; `dim ** -0.5` by default.
        enable_gqa: Allow groups of query heads to share a key head.
        return_lse: Also return each query's log-sum-exp.
        kernel_options: Ignored.
        return_aux: An `AuxRequest`, which may ask for `lse`.
        mask_mod: A function `f(b, h, q_idx, kv_idx)` that is True to keep a key, in place of a `block_mask`. The
            kernels find the tiles to skip by themselves.

    Returns:
        The result, (batch, heads, q_len, v_dim); `(result, lse)` with `return_lse`; or `(result, AuxOutput)` with
        `return_aux`.

    Raises:
        UnsupportedError: `return_aux` asks for `max_scores`.

    Examples:
        >>> import torch
        >>> from attnkit.interop.torch import flex_attention
        >>> q, k, v = torch.randn(3, 1, 2, 32, 16)
        >>> out = flex_attention(q, k, v, mask_mod=lambda b, h, q_idx, kv_idx: kv_idx <= q_idx)
        >>> torch.allclose(out, torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True), atol=1e-5)
        True
    """
    if not query.ndim == key.ndim == value.ndim == 4:
        raise ValueError(f"query, key and value must have 4 axes; got {query.shape}, {key.shape} and {value.shape}")
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise ValueError(f"query has {query.shape[1]} heads and key {key.shape[1]}; pass enable_gqa=True")
    if return_aux is not None and return_aux.max_scores:
        raise UnsupportedError("flex_attention cannot return max_scores")
    if block_mask is not None:
        if mask_mod is not None:
            raise ValueError("give either block_mask or mask_mod")
        mask_mod = _as_function(block_mask, query.shape[2], key.shape[2])
    if key.shape[0] == 1:
        key, value = [x.expand(query.shape[0], -1, -1, -1) for x in (key, value)]
    wants_lse = return_lse or (return_aux is not None and return_aux.lse)
    out, lse = _attend(query, key, value, wants_lse, score_mod=score_mod, mask_mod=mask_mod, scale=scale, q_offset=0)
    return (out, AuxOutput(lse=lse)) if return_aux is not None else (out, lse) if return_lse else out


def _as_function(mask: BlockMask, q_len: int, kv_len: int) -> Callable[..., Any]:
    """A key counts if its block is listed and the `mask_mod` keeps it. A mask that was built by hand needs both."""
    if tuple(mask.seq_lengths) != (q_len, kv_len):
        raise ValueError(f"block_mask is for lengths {tuple(mask.seq_lengths)}, and the call has {(q_len, kv_len)}")
    rows, columns = mask.BLOCK_SIZE
    count = (kv_len + columns - 1) // columns
    listed = _listed(mask.kv_num_blocks, mask.kv_indices, count)
    if mask.full_kv_num_blocks is not None and mask.full_kv_indices is not None:
        listed = listed | _listed(mask.full_kv_num_blocks, mask.full_kv_indices, count)
    listed = listed[(None,) * (4 - listed.ndim)]
    return lambda b, h, q_idx, kv_idx: (
        listed[b, h, q_idx // rows, kv_idx // columns] & mask.mask_mod(b, h, q_idx, kv_idx)
    )


def _listed(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """For each row of blocks, which columns are among its first `counts` indices."""
    is_used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    blank = torch.zeros((*indices.shape[:-1], columns + 1), dtype=torch.bool, device=indices.device)
    return blank.scatter(-1, torch.where(is_used, indices, columns).long(), True)[..., :columns]
