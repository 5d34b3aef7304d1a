"""Read the config.json of a model of the Llama family. What it leaves out has the default of transformers."""

from collections.abc import Mapping
from typing import Any

from attnkit.core.checks import check_flag, check_integer
from attnkit.nn.models import rope
from attnkit.nn.models.base import MAX_LAYERS

_SHARED = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "rms_norm_eps": 1e-6}
_QWEN = {"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "max_position_embeddings": 32768}
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"vocab_size": 32000, "intermediate_size": 11008, "max_position_embeddings": 2048},
    "mistral": {
        "vocab_size": 32000,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
_LAYER_TYPES = "full_attention", "sliding_attention"


def read(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `Llama`."""
    family = saved["model_type"]
    saved = _SHARED | DEFAULTS[family] | dict(saved)
    if (activation := saved.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise ValueError(f"hidden_act must be silu, got {activation!r}")
    width, heads, context = (
        check_integer(name, saved[name], 1, 2**24)
        for name in ("hidden_size", "num_attention_heads", "max_position_embeddings")
    )
    layers, found = check_integer("num_hidden_layers", saved["num_hidden_layers"], 1, MAX_LAYERS), rope.read(saved)
    return {
        "vocab_size": saved["vocab_size"],
        "context": found.context(context),
        "width": width,
        "layers": layers,
        "heads": heads,
        "kv_heads": heads if saved.get("num_key_value_heads") is None else saved["num_key_value_heads"],
        "head_dim": width // heads if saved.get("head_dim") is None else saved["head_dim"],
        "mlp_width": saved["intermediate_size"],
        "eps": saved["rms_norm_eps"],
        "rope": found,
        "windows": _windows(family, saved, layers),
        "biases": _biases(family, saved),
        "has_head_norms": family == "qwen3",
    }


def _biases(family: str, saved: Mapping[str, Any]) -> tuple[str, ...]:
    def is_set(name: str, *families: str) -> bool:
        return family in families and check_flag(name, saved.get(name, False))

    of_attention = "qkv" if family == "qwen2" else "qkvo" if is_set("attention_bias", "llama", "qwen3") else ""
    return *of_attention, *(("gate", "up", "down") if is_set("mlp_bias", "llama") else ())


def _windows(family: str, saved: Mapping[str, Any], layers: int) -> tuple[int | None, ...]:
    if family == "llama":
        return (None,) * layers
    window, first = saved.get("sliding_window", 4096), 0
    if family != "mistral":
        window = window if check_flag("use_sliding_window", saved.get("use_sliding_window", False)) else None
        first = saved.get("max_window_layers", 28)
    window = None if window is None else check_integer("sliding_window", window, 1, 2**24)
    if (types := saved.get("layer_types")) is None:
        return tuple(window if window and i >= first else None for i in range(layers))
    if len(types) != layers or not set(types) <= set(_LAYER_TYPES if window else _LAYER_TYPES[:1]):
        raise ValueError(
            f"layer_types must list {layers} of full_attention or, with a sliding_window, sliding_attention"
        )
    return tuple(window if each == "sliding_attention" else None for each in types)
