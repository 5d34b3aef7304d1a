"""The generation loop. On the GPU a step is about a hundred tiny kernels, so it is captured as a CUDA graph.

Short prompts are as tiny. They are packed and padded to a power of two, so that a few graphs serve all lengths.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from attnkit.cache.model_cache import Cache
from attnkit.device import arrays, cuda_runtime, launch
from attnkit.device.arrays import Array
from attnkit.gpu.decode import sharing_plans
from attnkit.nn.generation_state import GenerationState, GpuGenerationState
from attnkit.nn.layers.choices import Choices
from attnkit.nn.network import Network
from attnkit.nn.sampling import SamplingParams
from attnkit.utils.sizes import round_up

_LENGTH_STEP = 256  # so that prompts of about one length share a graph
_MIN_PADDED_TOKENS, _MAX_PADDED_TOKENS = 16, 128


class Request(NamedTuple):
    prompts: list[np.ndarray]
    new_tokens: int
    params: SamplingParams
    seed: int | None
    stop: np.ndarray | None
    use_cache: bool

    @property
    def lengths(self) -> np.ndarray:
        return np.array([len(prompt) for prompt in self.prompts])


class _Workspace:
    """The generation state and the cache, with the graphs that were captured on them."""

    def __init__(self, network: Network, batch: int, max_length: int, params: SamplingParams) -> None:
        self.network = network.with_choices(Choices.batch_invariant)
        self.is_captured, self.is_kept = _is_capturable(network), _may_keep_graphs(network)
        self.state = _new_state(network, batch, max_length, params)
        self.cache = Cache(network.cache_layout(), batch, max_length)
        self.graphs: dict[int, launch.Graph] = {}  # by the packed tokens that they take; decoding's key is 0
        # The inputs of the prompts' graphs: cu_seqlens, and then the tokens.
        self.inputs = arrays.library(network.device).zeros(batch + 1 + _MAX_PADDED_TOKENS, np.int64)

    def prefill(self, request: Request) -> None:
        lengths, packed = request.lengths, np.concatenate(request.prompts)
        cu_seqlens = np.concatenate([[0], lengths.cumsum()])
        if self.is_kept and len(packed) <= _MAX_PADDED_TOKENS:
            self.inputs[: len(cu_seqlens) + len(packed)].set(np.concatenate([cu_seqlens, packed]))
            padded = max(_MIN_PADDED_TOKENS, 1 << (len(packed) - 1).bit_length())
            starts, tokens = self.inputs[: len(cu_seqlens)], self.inputs[len(cu_seqlens) :][:padded]
            self._replay(padded, lambda: self._first_step(tokens[None], starts))
        elif lengths.min() == lengths.max():
            self._first_step(np.stack(request.prompts), None)
        else:
            self._first_step(packed[None], cu_seqlens)

    def decode(self) -> None:
        self._replay(0, self._next_step) if self.is_captured else self._next_step()

    def _first_step(self, ids: Array, cu_seqlens: Array | None) -> None:
        if self.network.device == "gpu":  # its graphs are kept, so its cache is too
            self.cache._clear()
        with self.cache._step(ids.shape, None, cu_seqlens):
            hidden = self.network.hidden(ids, self.cache)
        library = arrays.library(self.network.device)
        last = hidden[:, -1].copy() if cu_seqlens is None else hidden[0].take(library.asarray(cu_seqlens[1:] - 1), 0)
        self.state.extend(self.network.head(last))

    def _next_step(self) -> None:
        sharing = sharing_plans() if self.is_kept else contextlib.nullcontext()  # a user's options may differ by layer
        with self.cache._step(self.state.last_tokens.shape), sharing:
            hidden = self.network.hidden(self.state.last_tokens, self.cache)
        self.state.extend(self.network.head(hidden[:, 0]))

    def _replay(self, key: int, queue: Callable[[], None]) -> None:
        if key not in self.graphs:
            self.graphs[key] = launch.Graph(queue)
        self.graphs[key].replay()


def _is_capturable(network: Network) -> bool:
    return network.device == "gpu" and all(getattr(layer, "_is_capturable", False) for layer in network.layers())


def _may_keep_graphs(network: Network) -> bool:
    return _is_capturable(network) and not any(choices.may_change for choices in network.choices())


def _new_state(network: Network, batch: int, capacity: int, params: SamplingParams) -> GenerationState:
    return (GenerationState if network.device == "cpu" else GpuGenerationState)(batch, capacity, params)


# Capturing takes as long as dozens of steps, so a model keeps its last workspace, with the key that it was made for.
_kept: weakref.WeakKeyDictionary[Network, tuple[object, _Workspace]] = weakref.WeakKeyDictionary()
_Steps = tuple[GenerationState, Callable[[int], None]]  # the function makes the token of that step


@contextlib.contextmanager
def _with_cache(network: Network, request: Request) -> Iterator[_Steps]:
    batch, is_kept = len(request.prompts), _may_keep_graphs(network)
    max_length = round_up(int(request.lengths.max()) + request.new_tokens, _LENGTH_STEP if is_kept else 1)
    key = batch, max_length, request.params, network.layers()
    kept_key, work = _kept.pop(network, (None, None)) if is_kept else (None, None)  # no other thread can now get it
    if not work or kept_key != key:
        with cuda_runtime.using(network.gpu_id):
            work = _Workspace(network, batch, max_length, request.params)
    yield work.state, lambda step: work.decode() if step else work.prefill(request)
    if is_kept:
        _kept[network] = key, work


@contextlib.contextmanager
def _without_cache(network: Network, request: Request) -> Iterator[_Steps]:
    lengths, batch, library = request.lengths, len(request.prompts), arrays.library(network.device)
    network = network.with_choices(Choices.batch_invariant)
    for choices in network.choices():
        choices.truncated(lengths + request.new_tokens - 1)  # so that a short mask is refused before any step
    with cuda_runtime.using(network.gpu_id):
        state = _new_state(network, batch, request.new_tokens, request.params)

    def run(step: int) -> None:
        ids = np.zeros((batch, lengths.max() + step), np.int64)
        for row, prompt, new in zip(ids, request.prompts, state.read(0, step), strict=True):
            row[: len(prompt) + step] = np.concatenate([prompt, new])
        hidden = network.with_choices(lambda choices: choices.truncated(lengths + step)).hidden(ids)
        last = library.asarray(np.arange(batch) * ids.shape[1] + lengths + step - 1)
        state.extend(network.head(hidden.reshape(ids.size, -1).take(last, 0)))

    yield state, run


def generate(network: Network, request: Request, steps_at_once: int) -> Iterator[np.ndarray]:
    """The new tokens, a few steps at a time, as (batch, steps). A sequence has -1 after its first stop token."""
    is_ragged, is_stopped = bool(np.ptp(request.lengths)), np.zeros((len(request.prompts), 1), bool)
    use_cache = request.use_cache and all(choices.support_cache(is_ragged) for choices in network.choices())
    if is_ragged and len(network.choices()) < len(network.blocks):  # a user's own layer cannot take packed prompts
        use_cache = False
    with (_with_cache if use_cache else _without_cache)(network, request) as (state, run):
        for start in range(0, request.new_tokens, steps_at_once):
            end = min(start + steps_at_once, request.new_tokens)
            with cuda_runtime.using(network.gpu_id):  # not across a yield, when the caller's code runs
                if not start:
                    state.start(request.seed)
                for step in range(start, end):
                    run(step)
                tokens = state.read(start, end)
            if request.stop is not None:
                is_stopped = np.hstack([is_stopped[:, -1:], np.isin(tokens, request.stop)]).cumsum(1) > 0
                tokens[is_stopped[:, :-1]] = -1
            try:
                yield tokens
            except GeneratorExit:  # the caller has had enough, and the workspace is still good
                break
            if is_stopped[:, -1].all():
                break
