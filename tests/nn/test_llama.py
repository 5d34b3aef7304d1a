"""The Llama family against a float64 reference. tests/interop/test_checkpoints_of_transformers.py has each member."""

import contextlib
import copy
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import scipy
from safetensors.numpy import save_file
from support.asserts import assert_same_bits
from support.inputs import host, on
from support.params import BF16, F16, F32, F64, both_devices, needs_nvrtc
from support.small_llama import CONFIG, IDS, SAVED, WEIGHTS, reference, rounded
from support.small_model import assert_near

import attnkit
from attnkit import lab, nn
from attnkit.bench.__main__ import main as bench
from attnkit.nn import perplexity
from attnkit.nn.__main__ import main
from attnkit.nn.models.llama import Llama


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def model(request):
    return nn.Transformer(CONFIG, WEIGHTS, device=request.param)


@both_devices
@pytest.mark.parametrize("dtype", [F64, F32, F16, BF16], ids=str)
@pytest.mark.parametrize("plain", [False, True, "attention"], ids=str)
def test_logits_at_once_and_through_a_cache(device, dtype, plain):
    model = nn.Transformer(CONFIG, WEIGHTS, device=device, dtype=dtype).using(plain=plain)
    (logits, qkv), cache = reference(IDS, rounded(dtype)), model.new_cache(2, 23)
    assert_near(model(IDS), logits, dtype)
    assert_near(np.concatenate([host(model(part, cache)) for part in np.split(IDS, [18, 19, 20], 1)], 1), logits, dtype)
    for found, wanted in zip(model.qkv(IDS, 1), qkv, strict=True):
        assert_near(found, wanted, dtype)


@pytest.mark.parametrize(
    "where",
    [
        "cpu",
        pytest.param("gpu", marks=pytest.mark.gpu),
        pytest.param("emulator", marks=[needs_nvrtc, pytest.mark.slow]),
    ],
)
@pytest.mark.parametrize(
    "config",
    [
        nn.Config(vocab_size=101, width=50, layers=2, heads=2),
        Llama.from_saved(
            SAVED | {"hidden_size": 21, "head_dim": 10, "num_key_value_heads": 1, "num_attention_heads": 3}
        ),
    ],
    ids=["gpt2", "llama"],
)
def test_widths_that_the_gpu_must_pad(where, config):
    weights = {name: x if x.ndim == 1 else 5 * x for name, x in config.random_weights(0, F16).items()}
    wanted = nn.Transformer(config, weights, dtype=F64).using(plain=True)(IDS)
    with lab.emulator() if where == "emulator" else contextlib.nullcontext():
        model = nn.Transformer(config, weights, device="cpu" if where == "cpu" else "gpu", dtype=F16)
        cache = model.new_cache(2, 23)
        assert_near(np.concatenate([host(model(part, cache)) for part in np.split(IDS, [22], 1)], 1), wanted, F16)
        assert_near(model.using(plain="layer_norm")(IDS), wanted, F16)


def test_a_layer_alone_takes_its_positions_from_a_kv_cache(model):
    (x,) = on(model.device, np.random.default_rng(0).standard_normal((2, 9, 40), F32))
    block, cache = model.blocks[1], attnkit.KVCache(2, 2, 16, 9, device=model.device)
    assert_near(np.concatenate([host(block(x[:, i : i + 3], cache)) for i in (0, 3, 6)], 1), host(block(x)))


def test_options_for_some_layers(model):
    changed = model.using(softcap=1.0, by_layer={0: {"window": (2, 0)}, -1: {"window": None, "softcap": None}})
    assert_near(changed(IDS), reference(IDS, by_layer=({"softcap": 1.0, "window": (2, 0)}, {"window": None}))[0])
    assert_same_bits(changed.using()(IDS), model(IDS))


@pytest.mark.parametrize("choices", [{"quantized": True}, {"by_layer": {1: {"quantized": True}}}], ids=["all", "one"])
def test_8_bits_cost_the_same_with_a_cache_and_without(model, choices):
    exact, model = host(model(IDS)), model.using(**choices)
    whole, cache = host(model(IDS)), model.new_cache(2, 23)
    in_parts = np.concatenate([host(model(part, cache)) for part in np.split(IDS, [20, 21], 1)], 1)
    assert np.linalg.norm(in_parts - whole) < 0.05 * np.linalg.norm(whole - exact) < 0.001 * np.linalg.norm(exact)
    prompts = [IDS[0], IDS[1, :5]]
    cached, uncached = ([x.tolist() for x in model.generate(prompts, 5, use_cache=each)] for each in (True, False))
    assert cached == uncached


def test_a_users_own_loop(model):
    cache, (wanted, (_, k, v)) = model.new_cache(3, 30), reference(IDS)
    model(IDS[:1, :20], cache, sequences=[2])
    model(IDS[1:, :3], cache, sequences=[0])
    cache.fork(2, 1)
    cache.truncate(1, 7)
    logits = model([[IDS[1, 3]], [IDS[0, 7]], [IDS[0, 20]]], cache)
    assert_near(logits[:, 0], wanted[[1, 0, 0], [3, 7, 20]])
    assert cache.lengths.tolist() == [4, 8, 21]
    assert_near(np.stack([host(x) for x in cache.read(1, -1)]), np.stack([k[0, :, :8], v[0, :, :8]]))
    cache.free(0)
    assert_near(model(IDS[:1], copy.deepcopy(cache), sequences=[0]), wanted[:1])


def test_a_failed_call_leaves_the_cache_as_it_was(model):
    def interrupt(x):
        raise KeyboardInterrupt

    cache, broken = model.new_cache(2, 23), model.using()
    broken.blocks[0].mlp = interrupt
    model(IDS[:, :15], cache)
    with pytest.raises(KeyboardInterrupt):
        broken(IDS[:, :4], cache)
    with pytest.raises(ValueError, match="would pass max_length"):
        model(IDS, cache)
    assert_near(model(IDS[:, 15:], cache), reference(IDS)[0][:, 15:])


def test_a_users_attention_layer_gets_its_part_of_the_cache(model):
    def attention(x, cache):
        heads = x[..., :32].reshape(*x.shape[:2], 2, 16)
        if cache is None:
            out = attnkit.attention(heads, heads, heads, causal=True, layout="blhd")
        else:
            cache.append(heads, heads, layout="blhd")
            out = cache.attend(heads, layout="blhd")
        return np.concatenate([out.reshape(*x.shape[:2], 32), x[..., 32:]], -1)

    model.blocks[0].attention = attention
    assert model.generate(IDS, 6).tolist() == model.generate(IDS, 6, use_cache=False).tolist()


def test_a_wrapped_layer_keeps_prompts_of_different_lengths_apart(model):
    prompts, plain = [IDS[0], IDS[1, :4]], model.using(plain=True).blocks[0].attention
    wanted = [x.tolist() for x in model.generate(prompts, 6)]
    model.blocks[0].attention = lambda *arguments: plain(*arguments)
    assert [x.tolist() for x in model.generate(prompts, 6)] == wanted


@pytest.mark.parametrize(("context", "stride"), [(None, None), (45, 45), (10, None), (10, 3), (7, 1), (1, 1), (44, 44)])
def test_perplexity(model, monkeypatch, context, stride):
    monkeypatch.setattr(perplexity, "_LOGITS_AT_ONCE", 4 * 101)
    text, size, losses = IDS.ravel(), context or 600, []
    for target in range(1, len(text)):
        start = next(start for start in range(0, target, stride or size) if target <= start + size)
        losses.append(-scipy.special.log_softmax(reference([text[start:target]])[0][0, -1])[text[target]])
    assert model.perplexity(text, context=context, stride=stride) == pytest.approx(np.exp(np.mean(losses)), 1e-5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda model: model(IDS, attnkit.KVCache(2, 2, 16, 30)), TypeError, "must come from the model's new_cache"),
        (lambda model: model(IDS, sequences=[0, 1]), TypeError, "must come from the model's new_cache"),
        (lambda model: model(IDS, model.new_cache(3, 30)), ValueError, "must have a batch of 3"),
        (lambda model: model.using(quantized=True)(IDS, model.new_cache(2, 30)), ValueError, "a model of other"),
        (lambda model: model.using(causal=False)(IDS, model.new_cache(2, 30)), ValueError, "a token at a time"),
        (lambda model: model.new_cache(1, 601), ValueError, "past the context, 600"),
        (lambda model: model.using(by_layer={2: {}}), ValueError, "by_layer must be from -2 to 1"),
        (lambda model: model.using(indices=[[0]]).generate(IDS, 2), ValueError, "indices is fixed"),
        (lambda model: model.perplexity([5]), ValueError, "at least two tokens"),
        (lambda model: model.perplexity(IDS), ValueError, "must be a list of integers"),
        (lambda model: model.perplexity(IDS[0], context=5, stride=6), ValueError, "stride must be from 1 to 5"),
        (lambda model: model.using(bias=[np.nan]).perplexity(IDS[0]), FloatingPointError, "NaN"),
    ],
)
def test_bad_arguments(model, call, error, message):
    with pytest.raises(error, match=message):
        call(model)


def save(weights, **settings):
    Path("config.json").write_text(json.dumps(SAVED | settings))
    save_file({f"model.{name}": x for name, x in weights.items()}, "model.safetensors")


@pytest.mark.usefixtures("in_empty_folder")
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_weights_are_loaded_one_by_one_and_stay_in_16_bits(dtype):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_hidden_layers": 12}
    config = Llama.from_saved(SAVED | sizes)
    save(config.random_weights(0), **sizes)
    nn.load(".", dtype=dtype)  # so that its imports are not counted
    tracemalloc.start()
    model, (_, peak) = nn.load(".", dtype=dtype), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 2 * config.weight_count() < peak < 2.4 * config.weight_count()
    assert_same_bits(copy.deepcopy(model)(IDS), model(IDS))


@pytest.mark.usefixtures("in_empty_folder")
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gemma"}, "only these are read: gpt2, llama, mistral, qwen2, qwen3"),
        ({"hidden_act": "gelu"}, "hidden_act must be silu"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope_type must be one of"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor must be a number"),
        ({"rope_scaling": {"full_attention": {"rope_theta": 5}}}, "one set of settings"),
        ({"rope_theta": 0}, "rope_theta must be above 0"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor must be 1"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types must list 2"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"head_dim": 15}, "head_dim must be even"),
        ({"num_hidden_layers": 1}, "more layers than the 1"),
        ({"num_hidden_layers": 3}, "no tensor layers.2."),
        ({"head_dim": 8}, r"must have shape \(8,\)"),
        ({"tie_word_embeddings": False}, "no tensor lm_head.weight"),
    ],
    ids=str,
)
def test_a_setting_that_we_do_not_implement_is_an_error(settings, message):
    save(WEIGHTS, **settings)
    with pytest.raises(ValueError, match=message):
        nn.load(".")


def test_smollm2_gives_what_transformers_does(smollm2, capsys):
    # From transformers 5.27.1 on torch 2.13.0, in float32: the logits of three tokens after "The capital of France is".
    logits = nn.load(smollm2)([[504, 3575, 282, 4649, 314]])[0, -1, [0, 260, 7042]]
    np.testing.assert_allclose(logits, [2.243065, 15.396744, 15.965494], rtol=1e-4)
    assert main(["What is the capital of France?", "--chat", "--model", smollm2, "--dtype", "bfloat16"]) == 0
    assert capsys.readouterr().out == "The capital of France is Paris.\n"


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "allowed"), [(F32, 1e-4), (F16, 0.01), (BF16, 0.05)], ids=str)
def test_the_gpu_against_the_cpu_on_real_weights(smollm2, dtype, allowed):
    ids = np.array([[504, 3575, 282, 4649, 314, 7042, 30] * 9])
    wanted, model = nn.load(smollm2)(ids), nn.load(smollm2, "gpu", dtype)
    cache = model.new_cache(1, 63)
    found = np.concatenate([host(model(part, cache)) for part in np.split(ids, [60, 61, 62], 1)], 1).astype(F32)
    assert np.linalg.norm(found - wanted) < allowed * np.linalg.norm(wanted)


@pytest.mark.slow
@both_devices
@pytest.mark.usefixtures("in_empty_folder", "small_benchmark_model")
def test_the_benchmark(device):
    flags = f"--model smollm2-135m --seq_len 40 --num_runs 1 --verify --json a.json --device {device}"
    assert bench(flags.split()) == 0
    assert [(x.shape.q_len, x.passed) for x in lab.load("a.json").results] == [(16, True), (40, True)]
