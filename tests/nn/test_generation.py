"""Prompts of different lengths, stop tokens and streaming."""

import itertools

import numpy as np
import pytest
from support import small_llama, small_model
from support.asserts import assert_same_bits
from support.inputs import host
from support.params import BF16, F16, F32, both_devices

import attnkit
from attnkit import nn
from attnkit.nn import generation_state

PROMPTS = [np.random.default_rng(length).integers(0, 101, length).tolist() for length in (5, 19, 1, 16)]
SAMPLED = {"temperature": 1.5, "top_p": 0.9, "seed": 7}


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[small_model, small_llama], ids=["gpt2", "llama"])
def model(request, device):
    return nn.Transformer(request.param.CONFIG, request.param.WEIGHTS, device=device)


def as_lists(sequences):
    return [sequence.tolist() for sequence in sequences]


@pytest.mark.parametrize(
    ("choices", "use_cache"),
    [
        *(({}, True), ({}, False), ({"plain": True}, True), ({"causal": False}, True), ({"stage": "naive"}, False)),
        *(({"q_offset": -1}, True), ({"mask_mod": attnkit.gallery.chunked(4)}, True)),
        ({"mask": np.random.default_rng(0).random((30, 30)) < 0.7}, True),
    ],
    ids=["cached", "uncached", "plain", "both ways", "naive", "offset", "function", "mask"],
)
def test_a_greedy_sequence_is_as_it_would_be_alone(model, choices, use_cache):
    model = model.using(**choices | ({"stage": f"{model.device}.naive", "window": None} if "stage" in choices else {}))
    together = model.generate(PROMPTS, 6, use_cache=use_cache)
    assert isinstance(together, list)
    assert as_lists(together) == [model.generate([prompt], 6, use_cache=use_cache)[0].tolist() for prompt in PROMPTS]


@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
@pytest.mark.parametrize("others", [[3], [1, 16, 40], [19] * 2, [150, 9] * 5], ids=str)
def test_its_logits_have_the_same_bits(device, dtype, others, monkeypatch):
    """So no near tie can go the other way. The prompts that are too long for a graph go through cuBLAS in float32."""
    if device == "gpu" and max(others) > 100 and not (dtype != F32 and "gpu.hopper" in map(str, attnkit.stages())):
        pytest.skip("cuBLAS chooses its kernel by the batch")
    kind = generation_state.GpuGenerationState if device == "gpu" else generation_state.GenerationState
    extend, latest = kind.extend, []
    monkeypatch.setattr(kind, "extend", lambda state, logits: (latest.append(logits), extend(state, logits)))
    model, found = nn.Transformer(small_llama.CONFIG, small_llama.WEIGHTS, device=device, dtype=dtype), []
    for batch in ([PROMPTS[1]], [*([7] * length for length in others), PROMPTS[1]]):
        model.generate(batch, 4)
        found.append(host(latest[-1])[-1])
    assert_same_bits(*found)


def test_a_sampled_sequence_depends_on_its_prompt_its_index_and_the_seed(model):
    first, second, *_ = as_lists(model.generate([PROMPTS[0], PROMPTS[0], PROMPTS[1]], 9, **SAMPLED))
    assert first != second
    assert model.generate([PROMPTS[0]], 4, **SAMPLED)[0].tolist() == first[:-5]
    assert model.generate([PROMPTS[3], PROMPTS[0]], 9, **SAMPLED, use_cache=False)[1].tolist() == second


@pytest.mark.parametrize("prompts", [PROMPTS, PROMPTS[:1]], ids=["ragged", "one"])
def test_stop_tokens_and_streaming(model, prompts):
    whole = as_lists(model.generate(prompts, 20, **SAMPLED))
    new = [sequence[len(prompt) :] for prompt, sequence in zip(prompts, whole, strict=True)]
    for stop in ([new[0][10], new[-1][0], prompts[0][0]], new[0][8], {new[0][19]}, []):
        stops = {stop} if isinstance(stop, int) else set(stop)
        wanted = [tokens[: next((i + 1 for i, x in enumerate(tokens) if x in stops), 20)] for tokens in new]
        stopped = model.generate(prompts, 20, stop=stop, **SAMPLED)
        assert isinstance(stopped, list)
        assert as_lists(stopped) == [prompt + tokens for prompt, tokens in zip(prompts, wanted, strict=True)]
        in_order = [(i, tokens[step]) for step in range(20) for i, tokens in enumerate(wanted) if step < len(tokens)]
        assert list(model.stream(prompts, 20, stop=stop, **SAMPLED)) == in_order


def test_it_stops_working_when_all_have_stopped_or_the_caller_has():
    model, calls = nn.Transformer(small_model.CONFIG, small_model.WEIGHTS), []
    mlp, (first, second) = model.blocks[0].mlp, model.generate(PROMPTS[:1], 2)[0, -2:]
    model.blocks[0].mlp = lambda x: calls.append(x) or mlp(x)
    model.generate(PROMPTS[:1], 30, stop=first)
    assert len(calls) == 1
    assert list(itertools.islice(model.stream(PROMPTS[:1], 30), 2)) == [(0, first), (0, second)]
    assert len(calls) == 3


def test_streams_of_one_model_may_take_turns(model):
    wanted = [model.generate([prompt], 5)[0, -5:].tolist() for prompt in PROMPTS[:2]]
    next(model.stream(PROMPTS[:1], 5))
    steps = list(zip(*(model.stream([prompt], 5) for prompt in PROMPTS[:2]), strict=True))
    assert [[step[i][1] for step in steps] for i in range(2)] == wanted


@both_devices
def test_a_seed_keeps_the_tokens_that_it_gave_in_the_last_release(device):
    model = nn.Transformer(small_model.CONFIG, small_model.WEIGHTS, device=device)
    assert model.generate([[1, 2, 3]], 6, temperature=1, top_k=50, seed=3).tolist() == [
        [1, 2, 3, 16, 27, 72, 65, 9, 48]
    ]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"ids": [[1], []]}, ValueError, "not empty"),
        ({"ids": [1, 2]}, ValueError, "a list of prompts"),
        ({"ids": [[1], [1.5, 2]]}, TypeError, "got dtype float64"),
        ({"stop": [101]}, ValueError, "a stop token must be from 0 to 100"),
        ({"stop": "."}, TypeError, "a stop token must be an integer"),
        ({"top_p": 0.5}, ValueError, "sampling needs both"),
        (SAMPLED | {"top_p": 0}, ValueError, "top_p must be above 0"),
        (SAMPLED | {"top_p": np.nan}, ValueError, "top_p must be above 0"),
    ],
    ids=str,
)
def test_bad_arguments_raise_before_the_first_token(arguments, error, message):
    with pytest.raises(error, match=message):
        nn.Transformer(small_model.CONFIG, small_model.WEIGHTS).stream(**{"ids": PROMPTS, "new_tokens": 3} | arguments)
