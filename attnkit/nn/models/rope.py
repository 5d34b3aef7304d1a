"""The frequencies of rotary position embedding (RoPE), and the scalings that stretch it to a longer context.

Each scaling slows some pairs of channels down by `factor`, so that they see no angle that they were not trained on.
  linear  slows all of them.
  llama3  leaves those that turned often in the original context, and blends by the number of turns.
  yarn    does so too, but blends by the pair's index, and scales q and k up a little.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from attnkit.core.checks import check_flag, check_number

# "dynamic" changes nothing until a sequence passes the context, which we refuse.
_SCALINGS = "default", "dynamic", "linear", "llama3", "yarn"


@dataclass(frozen=True)
class Rope:
    theta: float
    scaling: str = "default"
    factor: float = 1.0
    original_context: float = 0
    # Turns in that context: a pair with fewer than the first is slowed, and one with more than the second is not.
    blended_turns: tuple[float, float] = (0, 0)
    whole_indices: bool = True  # for yarn: the blend starts and ends at a whole pair
    scale: float = 1.0  # of q and of k

    def turns(self, dim: int) -> np.ndarray:
        """Each pair's frequency, in turns for each position."""
        turns = self.theta ** (-np.arange(0, dim, 2) / dim) / (2 * math.pi)
        slowed = np.full(dim // 2, float(self.scaling == "linear"))
        if self.scaling == "llama3":
            slowed = np.interp(turns * self.original_context, self.blended_turns, (1, 0))
        elif self.scaling == "yarn":
            last, first = (
                dim / 2 * math.log(self.original_context * turns[0] / x, self.theta) for x in self.blended_turns
            )
            first, last = (math.floor(first), math.ceil(last)) if self.whole_indices else (first, last)
            first, last = max(first, 0), min(last, dim - 1)
            slowed = np.clip((np.arange(dim // 2) - first) / (last - first or 0.001), 0, 1)
        return turns * (1 - slowed + slowed / self.factor)

    def context(self, declared: int) -> int:
        """Users add linear or yarn scaling to a config.json, and leave its max_position_embeddings as it was."""
        return (
            max(declared, int(self.factor * self.original_context)) if self.scaling in ("linear", "yarn") else declared
        )


def read(saved: Mapping[str, Any]) -> Rope:
    """From a config.json, which has either `rope_parameters`, or `rope_theta` and `rope_scaling`."""
    given = saved.get("rope_scaling") or saved.get("rope_parameters") or {}
    if not isinstance(given, dict) or any(isinstance(x, dict) for x in given.values()):
        raise ValueError("rope_parameters must be one set of settings for all layers")
    given = {name: saved[name] for name in ("rope_theta", "partial_rotary_factor") if name in saved} | given
    if (scaling := given.get("rope_type", given.get("type", "default"))) not in _SCALINGS:
        raise ValueError(f"rope_type must be one of {', '.join(_SCALINGS)}; got {scaling!r}")
    if given.get("partial_rotary_factor") not in (None, 1):
        raise ValueError("partial_rotary_factor must be 1")

    def number(name: str, default: Any = None) -> float:
        value = check_number(name, default if given.get(name) is None else given[name])
        if not 0 < value < math.inf:
            raise ValueError(f"{name} must be above 0 and finite, got {value}")
        return value

    theta, declared = number("rope_theta", 10000), saved["max_position_embeddings"]
    if scaling in ("default", "dynamic"):
        return Rope(theta)
    if scaling == "linear":
        return Rope(theta, scaling, number("factor"), declared)
    given |= {name: x for name, x in saved.items() if name == "original_max_position_embeddings"}
    original = number("original_max_position_embeddings", declared)
    if scaling == "llama3":
        low, high = number("low_freq_factor"), number("high_freq_factor")
        if low > high:
            raise ValueError("low_freq_factor must not be above high_freq_factor")
        return Rope(theta, scaling, number("factor"), original, (low, high))

    factor = number("factor", declared / original)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    has_ratio = given.get("mscale") and given.get("mscale_all_dim")
    scale = number(
        "attention_factor", gain(number("mscale")) / gain(number("mscale_all_dim")) if has_ratio else gain(1)
    )
    blended = number("beta_slow", 1), number("beta_fast", 32)
    return Rope(theta, scaling, factor, original, blended, check_flag("truncate", given.get("truncate", True)), scale)
