"""What a checkpoint says about generation: in generation_config.json or, if it has none, in config.json."""

import json
from collections.abc import Mapping
from typing import Any

from attnkit.core.checks import is_integer
from attnkit.nn.checkpoint import Checkpoint, read_json

# The settings with which transformers picks other tokens even when it is greedy, each with the value that is off.
# Null and an empty list are off too.
_OFF: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "repetition_penalty", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "dola_layers")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config")),
    "penalty_alpha": 0,
    "token_healing": False,
}


def read(files: Checkpoint) -> dict[str, Any]:
    config = read_json(files.folder / "config.json")
    if (own := files.read_optional("generation_config.json")) is None:
        return config
    return {name: x for name, x in config.items() if name == "eos_token_id"} | own


def unsupported(settings: Mapping[str, Any]) -> list[str]:
    """The settings that are on and that `generate` lacks, each as `name=value`."""
    return [f"{name}={json.dumps(x)}" for name, off in _OFF.items() if (x := settings.get(name)) not in (None, [], off)]


def end_tokens(settings: Mapping[str, Any], default: int | None) -> set[int]:
    given = settings.get("eos_token_id", default)
    tokens = [] if given is None else given if isinstance(given, list) else [given]
    if not all(map(is_integer, tokens)):
        raise ValueError(f"the model's eos_token_id must be an integer, a list of them or null; got {given!r}")
    return set(tokens)
