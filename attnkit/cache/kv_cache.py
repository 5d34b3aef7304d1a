"""The public face of the KV cache: it checks arguments, and leaves the rest to a store."""

from typing import Any

import numpy as np
from msgspec.structs import replace

from attnkit import api, stats
from attnkit.arguments import emulated
from attnkit.arguments.call import Call, any_on_gpu, check_call
from attnkit.arguments.indices import check_entries
from attnkit.arguments.inputs import four_axes
from attnkit.arguments.options import check_window
from attnkit.cache import numbering
from attnkit.cache.block_manager import FAILED, FREE_COUNT, BlockManager, Limits
from attnkit.cache.history import ALL, Chosen, History
from attnkit.cache.pool import Pool
from attnkit.cache.store import GpuStore, HostStore
from attnkit.cache.tokens import check_kept, check_like_cache, check_tokens
from attnkit.core.checks import check_device, check_flag, check_integer, is_integer
from attnkit.core.options import NO_WINDOW
from attnkit.core.problem import MAX_DIM, MAX_LENGTH, MAX_V_DIM
from attnkit.core.stage import Stage
from attnkit.device import arrays, cuda_runtime, streams
from attnkit.device.arrays import Array, to_numpy
from attnkit.device.formats import FLOAT64, check_dtype
from attnkit.utils import locks
from attnkit.utils.sizes import ceil_div

_MAX_ENTRIES = 2**28  # of the page table
_OWN_OPTIONS = ("kv_lengths", "kv_offset", "page_table", "cu_seqlens_k")
_NOT_WITH_A_WINDOW = ("mask", "bias", "indices", "q_offset")


class KVCache:
    """A paged KV cache for one attention layer. Its sequences are numbered from 0, and share a pool of pages.

    Args:
        sequences: The number of sequences.
        kv_heads: The number of key and value heads.
        dim: The head dimension of the queries and keys.
        max_length: The most tokens of a sequence. With a window, it need only hold that and the longest append.
        v_dim: The head dimension of the values; `dim` by default.
        dtype: That of the queries, keys and values, as a name or a dtype.
        device: "cpu" for NumPy arrays, or "gpu" for CuPy arrays on the current GPU.
        pages: The pages in the pool. By default every sequence can reach `max_length`.
        page_size: The tokens in a page.
        window: A sliding window, `(left, right)`, which `attend` applies. Pages that it leaves behind are recycled.
        quantized: Store int8, with a scale for each token and head.
        latent: Store only the keys. The values are their first `v_dim` columns, as in multi-head latent attention.

    Examples:
        Prefill 20 tokens, and decode one more:

        >>> import numpy as np, attnkit
        >>> q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 21, 64), np.float32)
        >>> cache = attnkit.KVCache(sequences=2, kv_heads=2, dim=64, max_length=100)
        >>> cache.append(k[:, :, :20], v[:, :, :20], sequences=[0])
        >>> cache.append(k[:, :, 20:], v[:, :, 20:], sequences=[0])
        >>> out = cache.attend(q[:, :, 20:], sequences=[0])
        >>> np.allclose(out, attnkit.attention(q, k, v, causal=True)[:, :, 20:], atol=1e-5)
        True

        Fork the sequence, and then shorten both:

        >>> cache.fork(0, 1)
        >>> cache.truncate(1, 18)
        >>> cache.keep(0, [0, 19, 20])
        >>> cache.lengths.tolist()
        [3, 18]
        >>> keys, values = cache.read(0)
        >>> np.array_equal(keys, k[0][:, [0, 19, 20]])
        True
    """

    def __init__(
        self,
        sequences: int,
        kv_heads: int,
        dim: int,
        max_length: int,
        *,
        v_dim: int | None = None,
        dtype: Any = "float32",
        device: str = "cpu",
        pages: int | None = None,
        page_size: int = 16,
        window: tuple[int | None, int | None] | None = None,
        quantized: bool = False,
        latent: bool = False,
    ) -> None:
        self._count = check_integer("sequences", sequences, 1, _MAX_ENTRIES)
        kv_heads = check_integer("kv_heads", kv_heads, 1, 2**16)
        dims = (
            check_integer("dim", dim, 1, MAX_DIM),
            check_integer("v_dim", dim if v_dim is None else v_dim, 1, MAX_V_DIM),
        )
        if check_flag("latent", latent) and dims[1] > dims[0]:
            raise ValueError(f"a latent cache's values are a part of its keys, so v_dim must be at most {dim}")
        self._sizes, self._dtype = (kv_heads, *dims), _check_dtype(dtype, check_flag("quantized", quantized))
        self._window = None if window is None else check_window(window)
        limits = _check_limits(self._count, max_length, page_size, self._window[0] if self._window else None)
        pages = self._count * limits.max_pages if pages is None else check_integer("pages", pages, 1, MAX_LENGTH)
        check_device(device)
        # In a smaller pool, pages that one sequence keeps just in case could be those that another needs.
        limits = limits._replace(recycles_late=pages >= self._count * limits.max_pages)

        rows, stored = (pages, kv_heads, limits.page_size), dims[:1] if latent else dims
        pools = [Pool.empty(device, rows, columns, self._dtype, quantized) for columns in stored]
        self._store = (HostStore if device == "cpu" else GpuStore)(
            BlockManager.empty(self._count, pages, limits), limits, pools
        )
        self._gpu_id = arrays.gpu_of(pools[0].pages)
        self._history, self._lock = History(self._count), locks.Lock()
        self._plain: tuple[Any, Any] = None, None  # see `_plain_call`

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_plain": (None, None)}  # it refers to this cache's own arrays

    @property
    def lengths(self) -> np.ndarray:
        """The tokens of each sequence so far, recycled ones included, as a NumPy array."""
        with self._lock, cuda_runtime.using(self._gpu_id):
            self._store.enter()
            known = self._store.known()
            return known.starts + known.lengths

    @property
    def free_pages(self) -> int:
        """The number of pages left in the pool."""
        return self._status(FREE_COUNT)

    @property
    def append_failed(self) -> bool:
        """Whether an append in a replayed CUDA graph, which cannot raise, has been refused.

        Until you set it to False, an `append` or `attend` outside a graph raises ValueError.
        """
        return bool(self._status(FAILED))

    @append_failed.setter
    def append_failed(self, value: bool) -> None:
        with self._lock, cuda_runtime.using(self._gpu_id):
            self._store.enter()
            self._store.set_failed(check_flag("append_failed", value))

    def append(
        self,
        k: Array,
        v: Array | None = None,
        *,
        sequences: Any = None,
        lengths: Array | None = None,
        cu_seqlens: Array | None = None,
        layout: str = "bhld",
    ) -> None:
        """Adds tokens to the ends of sequences.

        Args:
            k: The keys, (sequences, kv_heads, tokens, dim), with the cache's dtype and device.
            v: The values, (sequences, kv_heads, tokens, v_dim). A latent cache takes none.
            sequences: A list of the sequences that the batch belongs to; by default all.
            lengths: How many tokens to take for each sequence, if the arrays are padded.
            cu_seqlens: The cumulative lengths, (sequences + 1,), if the arrays are packed as (kv_heads, total, dim).
            layout: "bhld", or "blhd" if the token axis comes before the heads.

        Raises:
            ValueError: The pool is full, or a sequence would pass `max_length`. The cache is as it was.
        """
        if (v is None) != self._is_latent:
            raise TypeError("a latent cache takes only k" if self._is_latent else "append needs v, beside k")
        with self._lock, cuda_runtime.using(self._gpu_id), streams.borrowing(k, v, lengths, cu_seqlens):
            if self._is_emulated:
                k, v = emulated.moved_in(k), emulated.moved_in(v)
            k = check_like_cache("k", k, self._dtype, self._gpu_id)
            v = None if v is None else check_like_cache("v", v, self._dtype, self._gpu_id)
            targets = self._targets(sequences)
            count = self._count if targets is None else targets.size
            if self._begin() is not None:  # outside a graph a bad length must raise
                lengths, cu_seqlens = _read_back(lengths), _read_back(cu_seqlens)
            tokens = check_tokens(k, v, lengths, cu_seqlens, layout, (count, *self._sizes))
            if count:
                self._store.append(targets, tokens)
                self._history.append(ALL if targets is None else targets, tokens.batch)

    def attend(
        self,
        q: Array,
        *,
        sequences: Any = None,
        causal: bool = True,
        stage: str | Stage | None = None,
        return_lse: bool = False,
        out: Array | None = None,
        **options: Any,
    ) -> Any:
        """Attention of each sequence's last tokens over its cached keys and values. Append those tokens first.

        Args:
            q: The queries, (sequences, heads, q_len, dim). If they are padded, pass `q_lengths`, or pack them with
                `cu_seqlens_q`.
            sequences: A list of the sequences that the batch belongs to; by default all.
            causal: As for `attnkit.attention`, but True by default.
            stage, return_lse, out: As for `attnkit.attention`.
            **options: Its other options, except those that say where the keys are: `kv_lengths`, `kv_offset`,
                `cu_seqlens_k` and `page_table`. A `score_mod` or `mask_mod` gets as `b` the sequence's number in the
                cache. A cache that recycles pages takes no `mask`, `bias`, `indices` or `q_offset`.

        Returns:
            The result, (sequences, heads, q_len, v_dim), or `(result, lse)`.
        """
        with self._lock, cuda_runtime.using(self._gpu_id), streams.borrowing(q, *options.values(), out=out):
            if self._is_emulated and emulated.is_on_host(q):
                options |= {"sequences": sequences, "causal": causal, "stage": stage, "return_lse": return_lse}
                return emulated.with_copies(self.attend, q, out=out, **options)
            q, targets = check_like_cache("q", q, self._dtype, self._gpu_id), self._targets(sequences)
            known, chosen = self._begin(), ALL if targets is None else targets
            is_plain = not options and targets is None and type(causal) is bool
            call = self._plain_call(q, causal) if is_plain else self._check_call(q, targets, causal, options)
            self._check_positions(call, chosen, known, options.get("q_offset") is not None)
            # A graph reads each fork apart, since it may be replayed after they have stopped sharing.
            forks = self._store.forks
            if forks and known and (packed := forks.packed_call(call, stage, targets, known.lengths)):
                result = packed.attend(call, stage, check_flag("return_lse", return_lse), out)
            else:
                result = api.run(_with_known_lengths(call, chosen, known, options), stage, return_lse, out)
            self._history.attend(chosen)
            return result

    def stats(
        self, q: Array, *, sequences: Any = None, causal: bool = True, stage: str | Stage | None = None, **options: Any
    ) -> stats.Stats:
        """Statistics of the weights that `attend` would use, as `attnkit.attention_stats` gives them.

        Args:
            q, sequences, causal, stage: As for `attend`.
            **options: The other options of `attend`, except `return_lse` and `out`.

        Returns:
            `Stats`. The last axis of its `key_mass` has the tokens that `read` gives, and then zeros up to the most
            that there can be.
        """
        with self._lock, cuda_runtime.using(self._gpu_id), streams.borrowing(q, *options.values()):
            if self._is_emulated and emulated.is_on_host(q):
                return emulated.with_copies(self.stats, q, sequences=sequences, causal=causal, stage=stage, **options)
            q, targets = check_like_cache("q", q, self._dtype, self._gpu_id), self._targets(sequences)
            known, chosen = self._begin(), ALL if targets is None else targets
            call = self._check_call(q, targets, causal, options)
            self._check_positions(call, chosen, known, options.get("q_offset") is not None)
            return stats.run(_with_known_lengths(call, chosen, known, options), stage)

    def read(self, sequence: int) -> tuple[Array, Array]:
        """Copies of the keys and values that a sequence still holds, as `attend` sees them.

        Args:
            sequence: The sequence's number.

        Returns:
            `(k, v)`, of (kv_heads, tokens, dim) and (kv_heads, tokens, v_dim).
        """
        sequence = self._sequence("sequence", sequence)
        k, v = self._read_together(slice(sequence, sequence + 1))
        return k[0], v[0]

    def truncate(self, sequence: int, length: int) -> None:
        """Drops the end of a sequence, as after rejected speculative tokens.

        Args:
            sequence: The sequence's number.
            length: How many of its first tokens to keep.
        """
        sequence = self._sequence("sequence", sequence)
        if not is_integer(length):
            raise TypeError(f"length must be an integer, got {length!r}")
        with self._lock, cuda_runtime.using(self._gpu_id):
            before = self.lengths[sequence]
            self._store.edit([sequence], lambda manager: manager.truncate(sequence, int(length), self._store.limits))
            self._history.truncate(sequence, before - int(length))

    def keep(self, sequence: int, tokens: Any) -> None:
        """Keeps only some of a sequence's tokens, and evicts the rest.

        The kept tokens close up, so they have new positions, and `lengths` falls. Their keys do not change.

        Args:
            sequence: The sequence's number.
            tokens: Rising indices into the tokens that `read` gives: a list, or an array of (count,) or
                (kv_heads, count).
        """
        sequence, kept = self._sequence("sequence", sequence), check_kept(tokens, self._sizes[0])
        with self._lock, cuda_runtime.using(self._gpu_id):
            before, limits = self.lengths[sequence], self._store.limits
            pages = ceil_div(kept.shape[1], limits.page_size)
            self._store.edit([sequence], lambda manager: manager.keep(sequence, kept, limits), pages)
            self._history.truncate(sequence, before - self.lengths[sequence])

    def free(self, sequence: int) -> None:
        """Empties a sequence, so that it can start again and its pages can be reused.

        Args:
            sequence: The sequence's number.
        """
        self.truncate(sequence, 0)

    def fork(self, source: int, target: int) -> None:
        """Makes one sequence a copy of another. They share its whole pages.

        Args:
            source: The number of the sequence to copy.
            target: The number of an empty sequence.
        """
        source, target = self._sequence("source", source), self._sequence("target", target)
        with self._lock, cuda_runtime.using(self._gpu_id):
            self._store.enter()
            self._store.edit([source, target], lambda manager: manager.fork(source, target, self._store.limits))
            self._history.fork(source, target)

    @property
    def _is_latent(self) -> bool:
        return len(self._store.pools) == 1

    @property
    def _is_emulated(self) -> bool:
        return self._gpu_id is not None and self._gpu_id < 0

    def _key_and_value_pools(self) -> list[Pool]:
        pools = self._store.pools
        return [pools[0], pools[0]._replace(columns=self._sizes[2])] if self._is_latent else pools

    def _read_together(self, sequences: Chosen) -> list[Array]:
        store = self._store
        with self._lock, cuda_runtime.using(self._gpu_id):
            store.enter()
            length, *others = set(store.known().lengths[sequences].tolist())
            if others:
                raise ValueError("plain attention needs the sequences of its cache to have one length")
            pages = store.manager.table[sequences, : ceil_div(length, store.limits.page_size)]
            return [pool.read(pages, length, self._dtype) for pool in self._key_and_value_pools()]

    def _begin(self) -> BlockManager | None:
        """Starts an append or an attend. It gives the host's copy of the lengths, or None in a graph's capture."""
        if self._store.enter():
            return None
        if (known := self._store.known()).status[FAILED]:
            raise ValueError(
                "append_failed is set: an append in a replayed graph was refused, so the cache lacks its tokens. Free "
                "or truncate the sequences that need it, and then set append_failed = False"
            )
        return known

    def _status(self, index: int) -> int:
        with self._lock, cuda_runtime.using(self._gpu_id):
            self._store.enter()
            return int(self._store.download(self._store.manager.status)[index])

    def _sequence(self, name: str, value: Any) -> int:
        return check_integer(name, value, 0, self._count - 1)

    def _targets(self, listed: Any) -> np.ndarray | None:
        if listed is None:
            return None
        if not isinstance(listed, (list, tuple, range, np.ndarray)) or np.ndim(listed) != 1:
            raise TypeError(f"sequences must be a list of sequence numbers, on the host; got {listed!r}")
        numbers = [self._sequence("each of sequences", number) for number in listed]
        if len(set(numbers)) < len(numbers):
            raise ValueError(f"sequences must all differ, got {numbers}")
        return np.array(numbers, np.int64)

    def _plain_call(self, q: Array, causal: bool) -> Call:
        """The cache's arrays never move and its lengths are in them, so steps of a loop differ only in `q`."""
        if self._plain[0] != (q.shape, causal):
            call = self._check_call(q, None, causal, {})
            self._plain = (q.shape, causal), replace(call, operands=replace(call.operands, q=None))
        call = self._plain[1]
        return replace(call, operands=replace(call.operands, q=four_axes(q, call.layout)))

    def _check_call(self, q: Array, targets: np.ndarray | None, causal: Any, options: dict[str, Any]) -> Call:
        self._check_options(options)
        (k, v), manager, layout = self._key_and_value_pools(), self._store.manager, options.get("layout", "bhld")
        placing = [manager.table, manager.lengths, *([] if self._store.limits.window is None else [manager.starts])]
        placing = placing if targets is None else self._store.select(targets, *placing)
        if options.get("cu_seqlens_q") is None and (q.shape[0] if q.ndim == 4 else 1) != (count := len(placing[0])):
            raise ValueError(f"q must have a batch of {count}, or sequences= must say whose it is; got shape {q.shape}")
        options |= zip(("page_table", "kv_lengths", "kv_offset"), placing, strict=False)
        scales = None if k.scales is None else (k.scales, v.scales)
        call = check_call(q, four_axes(k.pages, layout), four_axes(v.pages, layout), scales, causal=causal, **options)
        if call.problem.unchecked:  # the cache's own lengths and pages need no check
            q_offsets = None if options.get("q_offset") is None else call.operands.q_offsets
            unchecked = any_on_gpu(call.operands.q_lengths, call.operands.cu_seqlens_q, q_offsets)
            if call.operands.indices is not None and not unchecked:
                unchecked = _are_indices_unchecked(call)
            call = replace(call, problem=replace(call.problem, unchecked=unchecked))
        if targets is not None and call.options.has_functions:
            call = replace(call, options=numbering.renumbered(call.options, targets))
        return call

    def _check_options(self, options: dict[str, Any]) -> None:
        for name in _OWN_OPTIONS:
            if name in options:
                raise TypeError(f"attend takes no {name}: the cache knows where its keys are")
        if options.get("window") is None and self._window:
            options["window"] = self._window
        if (kept := self._store.limits.window) is None:
            return
        if (left := check_window(options["window"])[0]) is None or left > kept:
            raise ValueError(f"the cache keeps {kept} keys before a query, too few for window={options['window']}")
        for name in _NOT_WITH_A_WINDOW:
            if options.get(name) is not None:
                raise ValueError(f"a cache that recycles its keys takes no {name}; use mask_mod or score_mod")

    def _check_positions(self, call: Call, chosen: Chosen, known: BlockManager | None, has_q_offset: bool) -> None:
        problem, operands, window = call.problem, call.operands, self._store.limits.window
        is_placed = problem.packed or operands.q_lengths is not None or has_q_offset
        if not (is_placed or self._history.fills(chosen, problem.q_len)) and _depends_on_position(call):
            totals = None if known is None else (known.starts + known.lengths)[chosen]
            if self._history.looks_padded(chosen, problem.q_len, totals):
                raise ValueError(
                    f"q has {problem.q_len} rows, but not every sequence was last given that many tokens, so q seems "
                    "padded. Pass its lengths as q_lengths, or every row of q would count as one of the last tokens"
                )
        if window is None or not problem.sequences:
            return
        if known is None:
            rows = self._history.rows[chosen]
            reaches_back = problem.q_len > (rows.max() if is_placed else rows.min())
        else:
            queries = problem.locate(replace(operands, kv_lengths=None, kv_offsets=None, q_offsets=None)).q_length
            reaches_back = (
                (known.starts[chosen] > 0) & (known.lengths[chosen] < queries + window) & (queries > 0)
            ).any()
        if reaches_back:
            raise ValueError("some of these queries need keys that have been recycled; attend after each append")


def _are_indices_unchecked(call: Call) -> bool:
    """Those on the host are checked now, since that needs none of the cache's own arrays."""
    if not isinstance(indices := call.operands.indices, np.ndarray):
        return True
    check_entries(call.problem, replace(call.operands, kv_lengths=None, kv_offsets=None, q_offsets=None), indices)
    return False


def _depends_on_position(call: Call) -> bool:
    options = call.options
    return (
        call.problem.causal or options.has_functions or options.window != NO_WINDOW or options.alibi_slopes is not None
    )


def _with_known_lengths(call: Call, chosen: Chosen, known: BlockManager | None, options: dict[str, Any]) -> Call:
    """The call with the host's copy of the lengths, so that a table that is too short is refused on the GPU too."""
    if known is None or not call.options.has_functions:
        return call
    operands = replace(call.operands, kv_lengths=known.lengths[chosen], kv_offsets=known.starts[chosen])
    if options.get("q_offset") is None:
        operands = replace(operands, q_offsets=operands.kv_offsets)
    return replace(call, known=operands)


def _read_back(integers: Any) -> Any:
    if not arrays.is_array(integers):
        return integers
    return to_numpy(arrays.as_array("lengths", integers))


def _check_dtype(value: Any, quantized: bool) -> np.dtype:
    dtype = check_dtype("float32" if value is None else value)  # NumPy would take None for float64
    if quantized and dtype == FLOAT64:
        raise TypeError(f"with quantized, dtype must be one of float32, float16, bfloat16; got {value!r}")
    return dtype


def _check_limits(count: int, max_length: Any, page_size: Any, window: int | None) -> Limits:
    page_size = check_integer("page_size", page_size, 1, MAX_LENGTH // 4)
    limits = Limits(page_size, check_integer("max_length", max_length, 1, MAX_LENGTH // 2), window)
    if window is not None and window >= max_length:
        raise ValueError(f"max_length must hold the window's {window} keys and the longest append; got {max_length}")
    if count * limits.max_pages > _MAX_ENTRIES:
        raise ValueError(f"sequences * max_length / page_size must be at most {_MAX_ENTRIES}; use larger pages")
    return limits
