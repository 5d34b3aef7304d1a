"""Check the arguments that are token ids. They end up on the host, as int64."""

from typing import Any

import numpy as np

from attnkit.core.checks import check_range
from attnkit.device import arrays


def check_batch(given: Any, vocab_size: int) -> np.ndarray:
    wanted = "ids must be integers shaped (batch, length), with sequences of one length, as in [[464, 3290]]"
    return _check("ids", given, 2, vocab_size, wanted)


def check_prompts(given: Any, vocab_size: int) -> list[np.ndarray]:
    wanted = "ids must be a list of prompts that are each a list of integers, as in [[464, 3290], [15496]]"
    if isinstance(given, (list, tuple)) and given:
        return [_check("ids", prompt, 1, vocab_size, wanted) for prompt in given]
    return list(_check("ids", given, 2, vocab_size, wanted))


def check_list(name: str, given: Any, vocab_size: int) -> np.ndarray:
    return _check(name, given, 1, vocab_size, f"{name} must be a list of integers, as in [464, 3290]")


def _check(name: str, given: Any, axes: int, vocab_size: int, wanted: str) -> np.ndarray:
    try:
        ids = arrays.to_numpy(arrays.as_array(name, given)) if arrays.is_array(given) else np.asarray(given)
    except ValueError as error:
        raise ValueError(wanted) from error
    if ids.ndim != axes or not ids.size:
        raise ValueError(f"{wanted}, and not empty; got shape {ids.shape}")
    if ids.dtype.kind not in "iu":
        raise TypeError(f"{wanted}; got dtype {ids.dtype}")
    for extreme in (ids.min(), ids.max()):
        check_range("a token", int(extreme), 0, vocab_size - 1)
    return ids.astype(np.int64)
