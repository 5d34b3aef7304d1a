"""attnkit as an `attn_implementation` of Hugging Face's transformers. docs/frameworks.md describes it."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface

from attnkit.dispatch import registry
from attnkit.interop.transformers import layers, masks

__all__ = ["register"]


def register(name: str = "attnkit", *, by_layer: Mapping[int, Mapping[str, Any]] | None = None, **options: Any) -> None:
    """Registers attnkit with transformers, so that a model with `attn_implementation=name` runs on its kernels.

    Args:
        name: The name to register. Registering it again changes the models that use it.
        by_layer: More options for single layers, by their `layer_idx`, as in `{0: {"window": None}}`.
        **options: Options of `attnkit.attention` for every layer: `stage`, `deterministic`, `scale`, `causal`,
            `window`, `softcap`, `alibi_slopes`, `sinks`, `dropout`, `score_mod` and `mask_mod`. Masks join the model's
            own, and the others replace its own.

    Raises:
        TypeError: An option is not one of those.
        ValueError: The name has a word that means something to transformers, such as "flash" or "sdpa".

    Examples:
        >>> import torch
        >>> from transformers import AutoModelForCausalLM, GPT2Config
        >>> from attnkit.interop.transformers import register
        >>> register()
        >>> config = GPT2Config(n_embd=32, n_layer=2, n_head=2)
        >>> model = AutoModelForCausalLM.from_config(config, attn_implementation="attnkit").eval()
        >>> ids = torch.tensor([[1, 2, 3]])
        >>> ours = model(ids).logits
        >>> model.set_attn_implementation("eager")
        >>> torch.allclose(ours, model(ids).logits, atol=1e-5)
        True
    """
    # transformers looks for these words in a name, and takes one with a slash for a kernel to download.
    if not re.fullmatch(r"[\w.-]+", name) or re.search("flash|sdpa|flex_attention|eager|paged", name):
        raise ValueError(f"name must be a plain word without flash, sdpa, flex_attention, eager or paged; got {name!r}")
    for index in by_layer or ():
        if type(index) is not int or index < 0:
            raise ValueError(f"by_layer takes layers by their numbers, from 0; got {index!r}")
    of_layers = {index: options | dict(own) for index, own in (by_layer or {}).items()}
    for each in (options, *of_layers.values()):
        if unknown := each.keys() - layers.OPTIONS:
            raise TypeError(f"register has no option {min(unknown)!r}; it has {', '.join(layers.OPTIONS)}")
        if each.get("stage") is not None:
            registry.stage(each["stage"])
    AttentionInterface.register(name, functools.partial(layers.attend, options, of_layers))
    AttentionMaskInterface.register(name, masks.build)  # or the model would give no mask, and padding would be ignored
