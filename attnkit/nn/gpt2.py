"""Read a GPT-2 model as Hugging Face stores it."""

import importlib
import json
import os
from pathlib import Path
from types import ModuleType
from typing import Any

from attnkit import files
from attnkit.errors import UnsupportedError
from attnkit.nn.config import Config, weight_shapes
from attnkit.nn.transformer import Transformer, check_placement

_MOST_CONFIG_BYTES = 2**20
_FIELDS = {"vocab_size": "vocab_size", "context": "n_positions", "width": "n_embd", "layers": "n_layer"}
_FIELDS |= {"heads": "n_head", "mlp_width": "n_inner", "eps": "layer_norm_epsilon"}
_GELUS = {"gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu_fast": "tanh", "gelu": "exact"}
# Any other value of these would give other logits.
_REQUIRED = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False}
_REQUIRED |= {"tie_word_embeddings": True}


def load_gpt2(name_or_folder: str | os.PathLike[str], device: str = "cpu", dtype: Any = "float32") -> Transformer:
    """From a name on the Hugging Face Hub, such as "openai-community/gpt2", or a folder that holds such a model."""
    check_placement(device, dtype)
    config = _read_config(fetch(name_or_folder, "config.json") / "config.json")
    safetensors, wanted, weights = require("safetensors"), weight_shapes(config), dict[str, Any]()
    if not (paths := sorted(fetch(name_or_folder, "model*.safetensors").glob("model*.safetensors"))):
        raise ValueError(f"{name_or_folder} has no model.safetensors; weights in other formats are not read")
    for path in paths:
        try:
            with safetensors.safe_open(path, "np") as tensors:
                names = {stored: stored.removeprefix("transformer.") for stored in tensors.keys()}  # noqa: SIM118
                weights |= {name: tensors.get_tensor(stored) for stored, name in names.items() if name in wanted}
        except (safetensors.SafetensorError, OSError, TypeError) as error:
            raise ValueError(f"cannot read {path}: {error}") from error
        if any(name.startswith(f"h.{config.layers}.") for name in names.values()):
            raise ValueError(f"{path} has more layers than the {config.layers} of its config.json")
    return Transformer(config, weights, device=device, dtype=dtype)


def fetch(name_or_folder: str | os.PathLike[str], pattern: str) -> Path:
    """The folder in which those of the model's files lie, if it has them."""
    if (folder := Path(name_or_folder).expanduser()).is_dir():
        return folder
    if isinstance(name_or_folder, os.PathLike) or folder.exists():
        raise ValueError(f"{name_or_folder} is not a folder")
    hub = require("huggingface_hub")
    try:
        return Path(hub.snapshot_download(name_or_folder, allow_patterns=[pattern]))
    except (OSError, ValueError) as error:
        raise OSError(f"{name_or_folder} is not a folder, and cannot be fetched from the Hub: {error}") from error


def require(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnsupportedError(
            f"{module} cannot be imported; run pip install '.[models]' in a clone of attnkit"
        ) from error


def _read_config(path: Path) -> Config:
    content = files.read_bounded(path, _MOST_CONFIG_BYTES)
    try:
        saved = {**json.loads(content)}
        if saved.get("model_type") != "gpt2":
            raise ValueError(f"its model_type is {saved.get('model_type')!r}, and only 'gpt2' is read")
        for name, value in _REQUIRED.items():
            if saved.get(name, value) != value:
                raise ValueError(f"{name} must be {json.dumps(value)}")
        if (activation := saved.get("activation_function", "gelu_new")) not in _GELUS:
            raise ValueError(f"activation_function must be one of {', '.join(_GELUS)}; got {activation!r}")
        return Config(gelu=_GELUS[activation], **{ours: saved[its] for ours, its in _FIELDS.items() if its in saved})
    except (ValueError, TypeError) as error:
        raise ValueError(f"cannot use {path}: {error}") from error
