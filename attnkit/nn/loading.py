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
    """Loads a GPT-2, Llama, Mistral, Qwen2 or Qwen3 checkpoint, a tensor at a time. It needs the extra `models`.

    Args:
        name_or_folder: A name on the Hugging Face Hub, or a folder with a config.json and safetensors weights.
        device: "cpu", or "gpu" for the current one.
        dtype: That of the weights and the logits. Generation is fastest in 16 bits.

    Returns:
        The `Transformer`.

    Raises:
        OSError: The model cannot be fetched.
        ValueError: Its architecture or a setting is not implemented, or a tensor is missing or malformed.

    Examples:
        >>> from attnkit import nn
        >>> from tokenizers import Tokenizer
        >>> name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        >>> model, tokenizer = nn.load(name), Tokenizer.from_pretrained(name)
        >>> tokens = model.generate([tokenizer.encode("The capital of France is").ids], 1)
        >>> tokenizer.decode(tokens[0].tolist())
        'The capital of France is Paris'
    """
    return _load(name_or_folder, device, dtype, _ARCHITECTURES)


def load_gpt2(name_or_folder: Source, device: str = "cpu", dtype: Any = "float32") -> Transformer:
    """Loads a GPT-2 checkpoint. It is `load`, but refuses every other architecture.

    Args:
        name_or_folder, device, dtype: As for `load`.

    Returns:
        The `Transformer`, whose `config` is an `nn.Config`.

    Examples:
        >>> from attnkit import nn
        >>> model = nn.load_gpt2("openai-community/gpt2")
        >>> model.config.layers, model([[15496, 995]]).shape
        (12, (1, 2, 50257))
    """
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
