"""A model's mask as options of `attention`, so that nothing of length squared is made."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils import is_tracing

from attnkit.interop.torch.tensors import is_metadata

# transformers builds a mask from closures. These are the code objects of those that have an option of their own.
_AND, _WINDOW, _TWO_SIDED_WINDOW = (
    masking_utils.and_masks().__code__,
    masking_utils.sliding_window_overlay(1).__code__,
    masking_utils.sliding_window_bidirectional_overlay(1).__code__,
)


class StructuredMask(Tensor):
    """To a model it is the additive mask of "eager", which is made only if the model computes with it."""

    options: dict[str, Any]
    arguments: dict[str, Any]  # of transformers' `eager_mask`
    made: Tensor | None

    def dense(self) -> Tensor:
        if self.made is None:
            self.made = masking_utils.eager_mask(**self.arguments)
        return self.made

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if function is Tensor.contiguous:
            return arguments[0]
        if is_metadata(function) or (function is Tensor.to and not any(map(_is_mask, arguments[1:]))):
            with torch._C.DisableTorchFunction():  # with a default device set, Dynamo recurses unless modes are off too
                if (result := function(*arguments, **keywords)) is arguments[0] or function is not Tensor.to:
                    return result
        return function(*_made(arguments), **{name: _made(value) for name, value in keywords.items()})


def _is_mask(value: Any) -> bool:
    return isinstance(value, StructuredMask)


def _made(value: Any) -> Any:
    return (
        type(value)(map(_made, value)) if type(value) in (list, tuple) else value.dense() if _is_mask(value) else value
    )


def build(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int | Tensor = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: Any = "cpu",
    use_vmap: bool = False,
    allow_is_causal_skip: bool = False,  # it is set only for a mask that hides every later key
    **_: Any,
) -> Tensor:
    """For `AttentionMaskInterface`. `attention_mask` is (batch, keys), and False for padding."""
    # A static cache advances its offset in place, before attention runs.
    offsets = {
        name: x.clone() if isinstance(x, Tensor) else x
        for name, x in (("q_offset", q_offset), ("kv_offset", kv_offset))
    }
    options = joined({**offsets, "causal": allow_is_causal_skip}, _as_options(mask_function))
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is not None and (is_tracing(padding) or not padding.all()):
        options = joined(options, {"mask_mod": masking_utils.padding_mask_function(padding.bool())})
    arguments = {"batch_size": batch_size, "q_length": q_length, "kv_length": kv_length, **offsets}
    arguments |= {"mask_function": mask_function, "attention_mask": attention_mask, "use_vmap": use_vmap}
    arguments |= {"dtype": dtype, "device": device}
    if torch.compiler.is_exporting():  # it cannot make a subclass of a tensor
        return masking_utils.eager_mask(**arguments)
    blank = torch.zeros((), dtype=dtype, device=device).expand(batch_size, 1, q_length, kv_length)
    mask = blank.as_subclass(StructuredMask)
    mask.options, mask.arguments, mask.made = options, arguments, None
    return mask


def _as_options(function: Any) -> dict[str, Any]:
    if function is masking_utils.causal_mask_function:
        return {"causal": True}
    if function is masking_utils.bidirectional_mask_function:
        return {}
    code = None if torch.compiler.is_compiling() else getattr(function, "__code__", None)  # it cannot open a closure
    if code is not _AND and code is not _WINDOW and code is not _TWO_SIDED_WINDOW:
        return {"mask_mod": function}
    captured = function.__closure__[0].cell_contents
    if code is not _AND:  # a one-sided window counts the query itself
        return {"window": (captured - 1, None) if code is _WINDOW else (captured, captured)}
    options: dict[str, Any] = {}
    for each in captured:
        options = joined(options, _as_options(each))
    return options


def joined(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """The options of both. A key must pass the masks of both; in all else the second wins."""
    both = first | {name: value for name, value in second.items() if value is not None}
    if first.get("causal"):
        both["causal"] = True
    if first.get("window") is not None and second.get("window") is not None:
        sides = zip(first["window"], second["window"], strict=True)
        both["window"] = tuple([a if b is None else b if a is None else min(a, b) for a, b in sides])
    if first.get("mask_mod") is not None and second.get("mask_mod") is not None:
        both["mask_mod"] = masking_utils.and_masks(first["mask_mod"], second["mask_mod"])
    return both
