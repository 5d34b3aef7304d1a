"""A small random model against a float64 reference."""

import copy
import gc

import numpy as np
import pytest
from support.asserts import assert_same_bits
from support.inputs import host, on
from support.params import BF16, F16, F32, F64, both_devices
from support.small_model import CONFIG, IDS, WEIGHTS, assert_near, reference

import attnkit
from attnkit import lab, nn
from attnkit.bench.__main__ import main as bench
from attnkit.device import cuda_runtime, launch
from attnkit.nn import generation_state, sampling
from attnkit.utils.sizes import round_up


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def model(request):
    return nn.Transformer(CONFIG, WEIGHTS, device=request.param)


@both_devices
@pytest.mark.parametrize("dtype", [F64, F32, F16, BF16], ids=str)
@pytest.mark.parametrize("plain", [False, True, "attention", ["layer_norm", "mlp"]], ids=str)
def test_logits_and_qkv(device, dtype, plain):
    model = nn.Transformer(CONFIG, WEIGHTS, device=device, dtype=dtype).using(plain=plain)
    logits, qkv = reference(IDS, {name: x.astype(dtype) for name, x in WEIGHTS.items()})
    assert_near(model(IDS), logits, dtype)
    assert_near(np.stack(model.qkv(IDS.tolist(), -1)), np.stack(qkv), dtype)


@pytest.mark.parametrize("plain", [False, True])
def test_a_head_apart_from_the_embedding(model, plain):
    weights = WEIGHTS | {"lm_head.weight": WEIGHTS["wte.weight"][::-1]}
    untied = nn.Transformer(CONFIG, weights, device=model.device).using(plain=plain)
    assert_near(untied(IDS), reference(IDS, weights)[0])
    tokens = host(untied.generate(IDS[:, :5], 6))
    assert tokens[:, 5:].tolist() == reference(tokens[:, :-1], weights)[0][:, 4:].argmax(-1).tolist()


def test_numpys_scalars_count_as_pythons():
    sizes = {name: np.int8(x) for name, x in vars(CONFIG).items() if isinstance(x, int)}
    assert repr(nn.Config(**sizes, eps=np.array(1e-5))) == repr(CONFIG)
    model = nn.Transformer(CONFIG, WEIGHTS)
    assert_same_bits(model.using(plain=np.True_)(IDS), model.using(plain=True)(IDS))


def test_a_block_alone(model):
    (x,), block = on(model.device, np.random.default_rng(0).standard_normal((2, 5, 24), F32)), model.blocks[0]
    middle = x + block.attention(block.norm_1(x))
    assert_same_bits(block(x), middle + block.mlp(block.norm_2(middle)))


@pytest.mark.parametrize(
    ("choices", "use_cache"),
    [({}, True), ({}, False), ({"plain": True}, True), ({"window": (3, 0)}, True), ({"stage": "naive"}, False)],
)
def test_greedy_generation_takes_the_references_best_token(model, choices, use_cache):
    choices = choices | ({"stage": f"{model.device}.naive"} if "stage" in choices else {})
    tokens = host(model.using(**choices).generate(IDS[:, :19], 21, use_cache=use_cache))
    logits, _ = reference(tokens[:, :-1], window=choices.get("window"))
    assert tokens.tolist() == np.hstack([IDS[:, :19], logits[:, 18:].argmax(-1)]).tolist()


KEPT = np.random.default_rng(1).random((2, 1, 16, 16)) < 0.6
OPTIONS = {
    "the first query placed": {"q_offset": 0},
    "queries behind": {"q_offset": -2},
    "queries ahead": {"q_offset": 2},
    "each sequence's offset": {"q_offset": [0, 1]},
    "keys ahead": {"q_offset": 0, "kv_offset": 2},
    "keys behind": {"q_offset": 0, "kv_offset": -2},
    "both moved": {"kv_offset": 7, "dropout": 0.5, "seed": 1},
    "no lengths": {"q_lengths": None, "kv_lengths": None, "q_offset": None},
    "both ways": {"causal": False},
    "both ways, plain": {"causal": False, "plain": True},
    "a window both ways": {"causal": False, "window": (2, 2)},
    "a window back": {"causal": False, "window": (2, 0)},
    "a function that looks ahead": {"causal": False, "mask_mod": attnkit.gallery.chunked(4)},
    "dropout": {"dropout": 0.5, "seed": 1},
    "alibi": {"alibi_slopes": [1, 2, 3], "q_offset": 0},
    "a mask of heads": {"mask": np.array([True, False, True])[:, None, None]},
    "a mask of pairs": {"mask": KEPT},
    "a mask of keys": {"mask": KEPT[0, 0, 0].tolist()},
    "a mask of queries": {"mask": KEPT[..., :1]},
    "a bias of keys": {"bias": 3.0 * KEPT[:, :, :1]},
}


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_an_option_means_the_same_with_the_cache_and_without(model, options, use_cache):
    wanted, given = IDS[:, :5], {name: x for name, x in options.items() if name != "plain"}
    for end in range(5, 15):
        cut = {name: np.atleast_2d(x)[..., :end, :end] for name, x in given.items() if name in ("mask", "bias")}
        wanted = np.hstack([wanted, reference(wanted, **given | cut)[0][:, -1:].argmax(-1)])
    assert model.using(**options).generate(IDS[:, :5], 10, use_cache=use_cache).tolist() == wanted.tolist()


@pytest.mark.parametrize(
    "options", [{"q_offset": 0}, {"causal": False, "window": (2, 0)}, {"q_lengths": None}], ids=str
)
def test_options_that_only_look_back_keep_the_cache(options):
    def attend(q, k, v, **options):
        rows.append(q.shape[2])
        return 0 * q

    rows = []
    nn.Transformer(CONFIG, WEIGHTS).using(stage=lab.kernel(attend), **options).generate(IDS[:, :5], 3)
    assert rows == [5, 5, 1, 1, 1, 1]


@pytest.mark.parametrize("q_offset", [0, -1, [0, -2]], ids=str)
def test_a_layers_q_offset_places_the_first_token_in_its_cache(model, q_offset):
    (x,) = on(model.device, np.random.default_rng(0).standard_normal((2, 7, 24), F32))
    layer, cache = model.using(q_offset=q_offset).blocks[0].attention, attnkit.KVCache(2, 3, 8, 7, device=model.device)
    pieces = [host(layer(x[:, start:end], cache)) for start, end in [(0, 3), (3, 4), (4, 7)]]
    assert_near(np.concatenate(pieces, 1), host(layer(x)))


def test_a_users_stage_runs_in_that_model_alone(model):
    silent = model.using(stage=lab.kernel(lambda q, k, v, causal: 0 * v, device=model.device))
    assert_near(silent(IDS), reference(IDS, mask=np.zeros((1, 1), bool))[0])
    assert_near(model(IDS), reference(IDS)[0])
    assert_same_bits(silent.using()(IDS), model(IDS))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F64, F32, F16, BF16], ids=str)
@pytest.mark.parametrize("batch", [1, 3, 21])
def test_a_graph_gives_a_best_token_for_prompt_after_prompt(dtype, batch):
    model = nn.Transformer(CONFIG, WEIGHTS, device="gpu", dtype=dtype)
    for length, new_tokens in [(7, 30), (19, 21), (16, 3), (33, 4), (1, 2), (32, 1)]:
        prompts = np.random.default_rng(length).integers(0, 101, (batch, length))
        tokens = host(model.generate(prompts, new_tokens))
        logits = reference(tokens[:, :-1], {name: x.astype(dtype) for name, x in WEIGHTS.items()})[0][:, length - 1 :]
        assert tokens[:, :length].tolist() == prompts.tolist()
        assert_near(
            np.take_along_axis(logits, tokens[:, length:, None], -1)[..., 0].astype(dtype), logits.max(-1), dtype
        )


def test_a_prompt_that_looks_ahead_sees_no_padding(model):
    both_ways = model.using(causal=False)
    assert both_ways.generate(IDS[:, :3], 1)[:, -1].tolist() == both_ways(IDS[:, :3])[:, -1].argmax(-1).tolist()


def test_generation_sees_what_has_changed_since_the_last(model):
    reach = attnkit.table(np.array([40]))
    windowed = model.using(mask_mod=lambda b, h, q_pos, kv_pos: q_pos - kv_pos <= reach[0])
    first = windowed.generate(IDS, 9).tolist()
    assert first == model.generate(IDS, 9).tolist()
    reach.update(np.array([1]))
    assert first != windowed.generate(IDS, 9).tolist() == model.using(window=(1, 0)).generate(IDS, 9).tolist()
    model.blocks[0].mlp = model.blocks[1].mlp
    assert first != model.generate(IDS, 9).tolist() == copy.deepcopy(model).generate(IDS, 9, use_cache=False).tolist()


@pytest.mark.gpu
def test_graphs_give_their_memory_back():
    model, pool = nn.Transformer(CONFIG, WEIGHTS, device="gpu"), cuda_runtime.cupy().get_default_memory_pool()
    gc.collect()
    before = pool.used_bytes(), len(launch._held_by_users_graphs)
    for batch in (1, 2):
        model.using().generate(IDS[:batch], 3)
    assert (pool.used_bytes(), len(launch._held_by_users_graphs)) == before


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F64, F32, F16, BF16], ids=str)
@pytest.mark.parametrize("vocab_size", [1, 101, 50257])
def test_the_gpu_picks_the_tokens_that_the_host_does(dtype, vocab_size):
    """In 16 bits, many logits tie."""
    logits = (3 * np.random.default_rng(0).standard_normal((32, round_up(vocab_size, 8))) - 9).astype(dtype)
    logits[:, vocab_size:], logits[0, :vocab_size] = np.nan, 0
    no_p = [
        (0, None, None, None),
        (1, None, None, 1),
        (5, 40, None, 2),
        (1e-300, None, None, 3),
        (1e300, 3, None, 4),
    ]
    for settings in [*no_p, (0.7, 50000, None, 5), (1, None, 0.9, 6), (3, 40, 0.5, 7), (2, None, 1e-9, 8)]:
        found = []
        for kind in (generation_state.GenerationState, generation_state.GpuGenerationState):
            params, seed = sampling.check(*settings)
            (each := kind(32, 2, params)).start(seed)
            each.extend(on(kind.device, logits)[0][:, :vocab_size])
            found.append(each.read(0, 1).tolist())
        assert found[0] == found[1], settings


def test_sampling_is_seeded(model):
    first, again, other = (model.generate(IDS, 9, temperature=2, seed=seed).tolist() for seed in (5, 5, 6))
    assert first == again != other
    assert model.generate(IDS, 9, temperature=2, top_k=1, seed=5).tolist() == model.generate(IDS, 9).tolist()
    assert model.generate(IDS, 0).tolist() == IDS.tolist()


@pytest.mark.parametrize(
    ("top_k", "top_p", "weights"),
    [
        *((None, None, [1, 9, 4]), (2, None, [0, 9, 4]), (None, 0.95, [1, 9, 4]), (None, 0.9, [0, 9, 4])),
        *((None, 0.66, [0, 9, 4]), (2, 0.66, [0, 9, 0]), (None, 1e-9, [0, 9, 0])),  # top_p is a share of the top k
    ],
)
def test_sampling_follows_the_distribution(top_k, top_p, weights):
    params, seed = sampling.check(0.5, top_k, top_p, 0)
    chosen = params.sample(np.tile(np.log([1, 3, 2]), (40_000, 1)), sampling.uniforms(seed, 4, 10_000).ravel())
    assert np.bincount(chosen, minlength=3) / 40_000 == pytest.approx(np.divide(weights, sum(weights)), rel=0.05)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda model: model([[0, 101]]), ValueError, "a token must be from 0 to 100, got 101"),
        (lambda model: model([[-1]]), ValueError, "got -1"),
        (lambda model: model([1, 2]), ValueError, r"\(batch, length\)"),
        (lambda model: model([[1], [1, 2]]), ValueError, "sequences of one length"),
        (lambda model: model([[1.0]]), TypeError, "must be integers"),
        (lambda model: model([[]]), ValueError, "not empty"),
        (lambda model: model([[0] * 41]), ValueError, "past the context, 40"),
        (lambda model: model.generate(IDS, 18), ValueError, "would pass the context, 40"),
        (lambda model: model.generate(IDS, 1, temperature=1), ValueError, "and a seed"),
        (lambda model: model.generate(IDS, 1, seed=1), ValueError, "a temperature above 0"),
        (lambda model: model.qkv(IDS, 2), ValueError, "layer must be from -2 to 1"),
        (lambda model: model.using(plain="norm"), ValueError, "plain must be"),
        (lambda model: model.using(plain=True, softcap=5), ValueError, "plain attention takes no"),
        (lambda model: model.using(bias=[np.nan]).generate(IDS, 1), FloatingPointError, "NaN"),
        (lambda model: model.using(q_lengths=[1, 1]).generate(IDS, 2), ValueError, "q_lengths is fixed"),
        (lambda model: model.using(kv_lengths=[9, 9], q_offset=0).generate(IDS, 2), ValueError, "kv_lengths is fixed"),
        (lambda model: model.using(mask=np.tri(23, dtype=bool)).generate(IDS, 2), ValueError, "mask must span"),
        (lambda model: nn.Config(width=100), ValueError, "heads must divide"),
        (lambda model: nn.Config(width=2**20, heads=2**14), ValueError, "the limit is"),
        (lambda model: nn.Transformer(CONFIG, device="cuda"), ValueError, "'cpu' or 'gpu'"),
    ],
)
def test_bad_arguments(model, call, error, message):
    with pytest.raises(error, match=message):
        call(model)


@pytest.mark.slow
@both_devices
@pytest.mark.usefixtures("in_empty_folder", "small_benchmark_model")
def test_the_benchmark(capsys, device):
    flags = "--model --width 64 128 --seq_len 20 30 --num_runs 1 --verify --roofline --json a.json --plot a.png"
    assert bench([*flags.split(), "--device", device]) == 0
    assert "inside +mlp, ms: layer_norm" in capsys.readouterr().out
    results = lab.load("a.json").results
    forward = [x for x in results if x.options == ["forward"]]
    assert [x.name for x in forward] == ["plain", "+attention", "+layer_norm", "+mlp"] * 4
    assert [name for name, _ in forward[0].kernels] == ["layer_norm", "attention", "mlp", "logits"]
    assert {x.name for x in results if x.roof and x.kind == "stage"} == {"layer_norm", "attention", "mlp", "generate"}


@pytest.mark.usefixtures("small_benchmark_model")
def test_the_benchmark_marks_a_wrong_stage():
    run = lab.compare_model(stage=lambda q, k, v, causal: v, width=64, seq_len=20, num_runs=1)
    assert {x.name for x in run.results if x.wrong} == {"attention", "+attention", "+layer_norm", "+mlp"}
    assert [x.name for x in run.results if x.skipped] == ["generate"]
