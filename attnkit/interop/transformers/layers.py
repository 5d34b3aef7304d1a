"""The function that a model's attention layers call."""

import inspect
import sys
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from attnkit.interop.torch.front import attention
from attnkit.interop.transformers.masks import StructuredMask, joined
from attnkit.utils.errors import UnsupportedError

OPTIONS = ["stage", "deterministic", "scale", "causal", "window", "softcap", "alibi_slopes", "sinks", "dropout"]
OPTIONS += ("score_mod", "mask_mod")
# Layers name these, but they are only for FlashAttention, or for the layer itself.
_WITHOUT_EFFECT = ("position_ids", "max_length_q", "max_length_k", "deterministic", "use_cache", "cache_position")


def attend(
    options: dict[str, Any],
    by_layer: dict[int, dict[str, Any]],
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The inputs are (batch, heads, length, dim), and the result (batch, length, heads, dim)."""
    if output_attentions:
        raise UnsupportedError('attnkit never makes the weights; for output_attentions use attn_implementation="eager"')
    for name, given in others.items():
        if given is not None and name not in _WITHOUT_EFFECT and _is_named_by(type(module), name):
            raise UnsupportedError(f"{type(module).__name__} passes {name}=, which attnkit does not know")
    own = _masking(module, query, key, attention_mask, is_causal, sliding_window)
    if position_bias is not None:
        own["bias"] = position_bias + own["bias"] if "bias" in own else position_bias
    if indices is not None:
        own["indices"] = _as_a_set(indices, key.shape[2])
    if cu_seq_lens_q is not None and cu_seq_lens_k is not None:
        own = joined(own, _packing(query, key, cu_seq_lens_q, cu_seq_lens_k))
    own |= {"scale": scaling, "softcap": softcap, "sinks": s_aux, "dropout": dropout if module.training else None}
    index = getattr(module, "layer_idx", None) if by_layer else None
    if by_layer and index is None:
        raise UnsupportedError(f"by_layer needs a layer_idx, and this {type(module).__name__} has none")
    chosen = joined(own, by_layer.get(index, options) if index is not None else options)
    if not (module.training and chosen["dropout"]):
        chosen["dropout"] = None
    return attention(*[x.transpose(1, 2) for x in (query, key, value)], layout="blhd", **chosen), None


def _masking(module: Any, query: Tensor, key: Tensor, mask: Any, is_causal: Any, window: int | None) -> dict[str, Any]:
    if mask is None:  # the model has built none, so the layer's own settings hold, as they do for "sdpa"
        if not (getattr(module, "is_causal", False) if is_causal is None else is_causal):
            return {}
        options = {"causal": True, "window": None if window is None else (window - 1, None)}
        return options | ({"q_offset": 0} if query.shape[2] > 1 else {})
    if not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask must be a tensor, got {type(mask).__name__}")
    if isinstance(mask, StructuredMask):
        # Once the dense mask has been made, the model may have changed it.
        if mask.made is None and tuple(mask.shape) == (query.shape[0], 1, query.shape[2], key.shape[2]):
            return dict(mask.options)
        mask = mask.dense()
    return {"mask" if mask.dtype == torch.bool else "bias": mask}


def _as_a_set(indices: Tensor, kv_len: int) -> Tensor:
    """The keys that a model has chosen for each query. "eager" makes a mask of them, in which none counts twice."""
    ordered = (indices[:, None] if indices.ndim == 3 else indices).sort(-1).values
    repeats = torch.nn.functional.pad(ordered[..., 1:] == ordered[..., :-1], (1, 0))
    return ordered.masked_fill(repeats | (ordered < 0) | (ordered >= kv_len), -1)


def _packing(query: Tensor, key: Tensor, cu_seq_lens_q: Tensor, cu_seq_lens_k: Tensor) -> dict[str, Any]:
    """The caller's own cuts between packed sequences. They count the rows of the whole batch, end to end."""
    if query.shape[2] != key.shape[2]:
        raise UnsupportedError("cu_seq_lens_q and cu_seq_lens_k are taken only with as many keys as queries")
    rows = torch.arange(query.shape[0] * query.shape[2], device=query.device).view(query.shape[0], -1)
    q_ids, kv_ids = [torch.searchsorted(x.to(rows), rows, right=True) for x in (cu_seq_lens_q, cu_seq_lens_k)]
    return {"mask_mod": lambda b, h, q_pos, kv_pos: q_ids[b, q_pos] == kv_ids[b, kv_pos]}


@torch.compiler.assume_constant_result
def _is_named_by(layer: type, keyword: str) -> bool:
    """Whether a layer passes that keyword on purpose, or its "eager" attention takes it.

    A model also hands down all of its caller's keywords, most of which are not meant for attention.
    """
    eager = getattr(sys.modules.get(layer.__module__), "eager_attention_forward", None)
    if eager and keyword in inspect.signature(eager).parameters:
        return True
    methods = [x for kind in layer.__mro__ if kind is not torch.nn.Module for x in vars(kind).values()]
    codes = [inspect.unwrap(x).__code__ for x in (*methods, eager) if inspect.isfunction(x)]
    return any(_has_constant(code, keyword) for code in codes if code.co_name != "__init__")


def _has_constant(value: Any, text: str) -> bool:
    """Python keeps the names of a call's keywords among a function's constants."""
    if isinstance(value, (CodeType, tuple)):
        return any(_has_constant(each, text) for each in (value if isinstance(value, tuple) else value.co_consts))
    return isinstance(value, str) and value == text
