"""What a user has chosen for an attention layer, and what that means for caches and graphs."""

import copy
from typing import Any

import numpy as np

from attnkit.arguments import sequences
from attnkit.arguments.options import check_window
from attnkit.core.checks import check_array_option, check_flag, is_integer
from attnkit.core.stage import Stage
from attnkit.device import arrays
from attnkit.device.arrays import Array
from attnkit.dispatch import registry

_LENGTHS = ("q_lengths", "kv_lengths")
_THE_LAYERS_OWN = {"layout", "out", "return_lse", "page_table"}


class Choices:
    """`options` are the keywords for `attention`. They describe the whole sequence, whatever part of it is run."""

    def __init__(
        self,
        gpu_id: int | None,
        plain: bool,
        own_window: tuple[int, None] | None,
        /,
        stage: str | Stage | None = None,
        causal: bool = True,
        quantized: bool = False,
        **options: Any,
    ) -> None:
        if plain and (stage or options):
            raise ValueError("plain attention takes no stage, and no option but causal")
        if taken := options.keys() & _THE_LAYERS_OWN:
            raise TypeError(f"{min(taken)} is the layer's to choose")
        options = {name: x for name, x in options.items() if x is not None or name not in ("q_offset", *_LENGTHS)}
        found = registry.stage(stage) if stage else None
        self.options: dict[str, Any] = {"window": own_window} if own_window else {}
        self.options |= {"stage": found, "causal": check_flag("causal", causal), **options}
        self.quantized, self._gpu_id, self._plain = check_flag("quantized", quantized), gpu_id, plain
        self._takes_options = not plain and (found is None or (found.takes_variants and not found.is_custom))
        # Whether it may run differently at the next call, as a user's function or stage may.
        self.may_change = bool(options or (found and found.is_custom))

    @property
    def are_capturable(self) -> bool:
        """Whether a CUDA graph can hold the call. A mask, a bias or a `q_offset` may need the host at each step."""
        return all(self.options.get(name) is None for name in ("mask", "bias", "q_offset"))

    @property
    def look_back(self) -> bool:
        """Whether no token sees later ones."""
        window, q_offset = self.options.get("window"), self.options.get("q_offset", 0)
        is_causal = self.options["causal"] or (window is not None and check_window(window)[1] == 0)
        return is_causal and is_integer(q_offset) and int(q_offset) <= 0 and "kv_offset" not in self.options

    def support_cache(self, is_ragged: bool) -> bool:
        """Whether a token at a time gives what the whole sequence does."""
        return self.look_back and not self._per_token() and not (is_ragged and self._plain)

    def check_for_cache(self) -> None:
        for name in (*_LENGTHS, "indices"):
            if self.options.get(name) is not None:
                raise ValueError(f"{name} is fixed, so it cannot describe sequences that grow in a cache")

    def after(self, earlier: Any) -> dict[str, Any]:
        """The options for the tokens that follow so many in each sequence. `q_offset` is moved on past those."""
        shared, each = sequences.check_offset("q_offset", self.options["q_offset"], len(earlier), self._gpu_id)
        return self.options | {"q_offset": earlier + (shared if each is None else arrays.to_numpy(each))}

    def batch_invariant(self) -> "Choices":
        """These, but with the same bits for a sequence in any batch. On the CPU it always has."""
        return self._with(deterministic=True) if self._gpu_id is not None and self._takes_options else self

    def truncated(self, lengths: np.ndarray) -> "Choices":
        """Those for a padded batch that has only so many of the tokens that a mask or bias spans."""
        longest, changed = int(lengths.max()), dict[str, Any]()
        for name, x in self._per_token().items():
            if any(size != 1 and size < longest for size in x.shape[-2:]):
                raise ValueError(f"{name} must span the prompt and the new tokens; got shape {x.shape}")
            changed[name] = x[:longest] if x.ndim == 1 else x[..., :longest, :longest]
        if lengths.min() < longest and (self._takes_options or not self.look_back):
            if self._plain:
                raise ValueError("plain attention that is not causal needs prompts of one length")
            changed |= {name: lengths for name in _LENGTHS if name not in self.options}
        return self._with(**changed)

    def _with(self, **options: Any) -> "Choices":
        changed = copy.copy(self)
        changed.options = self.options | options
        return changed

    def _per_token(self) -> dict[str, Array]:
        """The mask and bias, if they differ from query to query or from key to key."""
        given = {name: x for name in ("mask", "bias") if (x := self.options.get(name)) is not None}
        checked = {name: check_array_option(name, x, self._gpu_id) for name, x in given.items()}
        return {name: x for name, x in checked.items() if any(size != 1 for size in x.shape[-2:])}
