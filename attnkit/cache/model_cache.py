"""The KV cache of a whole model. Its layers share one page table, so a step allocates pages only once."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from attnkit.cache.history import ALL, Chosen
from attnkit.cache.kv_cache import KVCache
from attnkit.cache.pool import Pool
from attnkit.cache.store import GpuStore
from attnkit.cache.tokens import Batch, Tokens, check_like_cache, check_tokens
from attnkit.core.checks import check_integer
from attnkit.device import cuda_runtime
from attnkit.device.arrays import Array


class Layout(NamedTuple):
    """What a model needs of its cache."""

    kv_heads: int
    dim: int
    dtype: np.dtype
    gpu_id: int | None
    quantized: tuple[bool, ...]  # for each layer


class Step(NamedTuple):
    """The tokens that are passing through the layers. The cache counts them already, and each layer stores its own."""

    positions: Array  # (batch, rows), with a batch of 1 if they are packed
    slots: Array  # likewise, counted through a whole pool
    targets: np.ndarray | None
    batch: Batch
    earlier: Array  # each sequence's tokens before these, on the host; or in a graph None

    @property
    def is_first(self) -> bool:
        """Whether these are all of the cache's tokens. Only prompts are packed."""
        is_empty = self.targets is None and self.earlier is not None and not self.earlier.any()
        return is_empty or self.batch.cu_seqlens is not None


class LayerCache(KVCache):
    """One layer's pools. `append` and `attend` work on the tokens of the current step."""

    step: Step

    def __init__(self, owner: KVCache, layer: int) -> None:
        vars(self).update(vars(owner))
        self.pools = owner._store.pools[2 * layer : 2 * layer + 2]
        self.kind = self._sizes[:2], self._dtype, self._gpu_id

    @property
    def _is_latent(self) -> bool:
        return False

    def _key_and_value_pools(self) -> list[Pool]:
        return self.pools

    def append(self, k: Array, v: Array | None = None, *, layout: str = "bhld") -> None:  # type: ignore[override]
        k, v = (check_like_cache(name, x, self._dtype, self._gpu_id) for name, x in (("k", k), ("v", v)))
        tokens = check_tokens(k, v, None, None, layout, (len(self.step.slots), *self._sizes))
        if tokens.batch.rows != self.step.batch.rows:
            raise ValueError(f"a layer must append the step's {self.step.batch.rows} tokens, got {tokens.batch.rows}")
        self.write(*tokens.stored)

    def write(self, k: Array, v: Array) -> None:
        """`append`, with no checks."""
        self._store.write_reserved(self.pools, self.step.targets, Tokens([k, v], self.step.batch), self.step.slots)

    def attend(self, q: Array, **options: Any) -> Any:  # type: ignore[override]
        if (cu_seqlens := self.step.batch.cu_seqlens) is None:
            return super().attend(q, sequences=self.step.targets, **options)
        return super().attend(q[0], cu_seqlens_q=cu_seqlens, **options)[None]

    def _read_together(self, sequences: Chosen) -> list[Array]:
        targets = self.step.targets if sequences is ALL else None  # all of the step's
        return super()._read_together(sequences if targets is None else targets)


class Cache:
    """The paged KV cache of a whole model, for sequences numbered from 0. `Transformer.new_cache` makes one.

    Examples:
        >>> import numpy as np
        >>> from attnkit import nn
        >>> model = nn.Transformer(nn.Config(vocab_size=100, context=32, width=32, layers=2, heads=2))
        >>> cache = model.new_cache(sequences=2, max_length=16)
        >>> logits = model([[1, 2, 3]], cache, sequences=[0])  # prefill
        >>> cache.fork(0, 1)
        >>> logits = model([[4], [5]], cache)  # decode a token of each
        >>> np.allclose(logits[1, -1], model([[1, 2, 3, 5]])[0, -1], atol=1e-5)
        True
        >>> cache.lengths.tolist()
        [4, 4]
    """

    def __init__(self, layout: Layout, sequences: int, max_length: int) -> None:
        (kv_heads, dim, dtype, gpu_id, quantized), self._layout = layout, layout
        device = "cpu" if gpu_id is None else "gpu"
        self._owner = KVCache(sequences, kv_heads, dim, max_length, dtype=dtype, device=device, quantized=quantized[0])
        store = self._owner._store
        rows = store.pools[0].storage.shape[:3]
        store.pools += [Pool.empty(device, rows, dim, dtype, each) for each in quantized[1:] for _ in "kv"]
        self._layers = [LayerCache(self._owner, layer) for layer in range(len(quantized))]
        self._empty = copy.deepcopy(store.manager)

    @property
    def lengths(self) -> np.ndarray:
        """The tokens of each sequence so far, as a NumPy array."""
        return self._owner.lengths

    def truncate(self, sequence: int, length: int) -> None:
        """Drops the end of a sequence, in every layer.

        Args:
            sequence: The sequence's number.
            length: How many of its first tokens to keep.
        """
        self._owner.truncate(sequence, length)

    def free(self, sequence: int) -> None:
        """Empties a sequence, so that it can start again.

        Args:
            sequence: The sequence's number.
        """
        self._owner.free(sequence)

    def fork(self, source: int, target: int) -> None:
        """Makes one sequence a copy of another. They share its whole pages.

        Args:
            source: The number of the sequence to copy.
            target: The number of an empty sequence.
        """
        self._owner.fork(source, target)

    def read(self, sequence: int, layer: int) -> tuple[Array, Array]:
        """Copies of a sequence's keys and values in one layer.

        Args:
            sequence: The sequence's number.
            layer: The layer's number. A negative one counts from the end.

        Returns:
            `(k, v)`, each (kv_heads, tokens, dim).
        """
        return self._layers[check_integer("layer", layer, -len(self._layers), len(self._layers) - 1)].read(sequence)

    def _clear(self) -> None:
        """Empties a cache on the GPU. A graph can capture this."""
        cast(GpuStore, self._owner._store).clear(self._empty)

    @contextlib.contextmanager
    def _step(self, shape: tuple[int, ...], sequences: Any = None, cu_seqlens: Array | None = None) -> Iterator[Step]:
        """Makes room for tokens of that shape, which the layers then store. If that fails, it takes them out again."""
        owner = self._owner
        with owner._lock, cuda_runtime.using(owner._gpu_id):
            targets, known = owner._targets(sequences), owner._begin()
            count, chosen = (owner._count, ALL) if targets is None else (targets.size, targets)
            if cu_seqlens is None and shape[0] != count:
                raise ValueError(
                    f"ids must have a batch of {count}, or sequences= must say whose they are; got {shape}"
                )
            batch, earlier = Batch(count, shape[1], None, cu_seqlens), known and known.lengths[chosen].copy()
            try:
                positions, slots = owner._store.reserve(targets, batch)
                step = Step(positions, slots, targets, batch, earlier)
                owner._history.append(chosen, batch)
                for layer in self._layers:
                    layer.step = step
                yield step
            except BaseException:
                if earlier is not None:
                    for sequence, length in zip(np.arange(owner._count)[chosen], earlier, strict=True):
                        owner.truncate(sequence, length)
                raise
