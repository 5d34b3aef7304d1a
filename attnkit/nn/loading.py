"""Make a model from a checkpoint."""

from collections.abc import Mapping
from typing import Any

from attnkit.core.checks import check_flag
from attnkit.nn import checkpoint
from attnkit.nn.checkpoint import Source
from attnkit.nn.models import gpt2, llama, llama_settings
from attnkit.nn.models.base import HEAD, Architecture
from attnkit.nn.transformer import Transformer, check_placement

_ARCHITECTURES: dict[str, type[Architecture]] = {"gpt2": gpt2.Config}
_ARCHITECTURES |= dict.fromkeys(llama_settings.DEFAULTS, llama.Llama)


def load(name_or_folder: Source, device: str = "cpu", dtype: Any = "float32") -> Transformer:
    """Loads a GPT-2, Llama, Mistral, Qwen2 or Qwen3 model, a tensor at a time.

    Args:
        name_or_folder: a name on the Hugging Face Hub, such as "HuggingFaceTB/SmolLM2-135M-Instruct", or a folder.
        device: "cpu", or "gpu" for the current one.
        dtype: of the weights and the logits. Generation is fastest in 16 bits.
    """
    return _load(name_or_folder, device, dtype, _ARCHITECTURES)


def load_gpt2(name_or_folder: Source, device: str = "cpu", dtype: Any = "float32") -> Transformer:
    """`load`, for GPT-2 alone."""
    return _load(name_or_folder, device, dtype, {"gpt2": gpt2.Config})


def _load(source: Source, device: str, dtype: Any, architectures: Mapping[str, type[Architecture]]) -> Transformer:
    check_placement(device, dtype)
    files = checkpoint.Checkpoint(source)
    saved = files.read_config()
    try:
        if (name := saved.get("model_type", "")) not in architectures:
            raise ValueError(f"its model_type is {name!r}, and only these are read: {', '.join(architectures)}")
        config = architectures[name].from_saved(saved)
        is_tied = check_flag("tie_word_embeddings", saved.get("tie_word_embeddings", config.IS_TIED))
    except (ValueError, TypeError) as error:
        raise ValueError(f"cannot use {files.folder / 'config.json'}: {error}") from error
    weights = files.tensors(saved, config.PREFIX)
    if any(name.startswith(f"{config.BLOCKS}.{config.layers}.") for name in weights):
        raise ValueError(f"{source} has more layers than the {config.layers} of its config.json")
    if not is_tied and HEAD not in weights:
        raise ValueError(f"{source} has no tensor {HEAD}, though its tie_word_embeddings is false")
    if is_tied and HEAD in weights and config.EMBEDDING not in weights:  # tied weights may be stored under either name
        weights.places[config.EMBEDDING] = weights.places.pop(HEAD)
    return Transformer(config, weights, device=device, dtype=dtype)
