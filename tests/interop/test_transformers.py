"""`attn_implementation="attnkit"` against "eager", on small random models of many families and on SmolLM2."""

import contextlib
import copy

import pytest
from support.frameworks import assert_same_with_gradients, library
from support.inputs import PROSE
from support.params import needs_nvrtc

import attnkit

torch, transformers = library("torch"), library("transformers")
register, masks = library("attnkit.interop.transformers").register, library("attnkit.interop.transformers.masks")
pytestmark = [pytest.mark.usefixtures("torch_device", "registered"), pytest.mark.slow]

SIZES = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
WINDOWED = GROUPED | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
DECODERS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 5},
    "qwen2": WINDOWED | {"use_sliding_window": True},
    "qwen3": GROUPED,
    "gemma2": WINDOWED | {"attn_logit_softcapping": 0.5},
    "gemma3_text": WINDOWED,
    "gpt_oss": WINDOWED | EXPERTS,
    "llama4_text": GROUPED | EXPERTS | {"attention_chunk_size": 6, "intermediate_size_mlp": 32},
    "deepseek_v3": LATENT | {"num_key_value_heads": 4, "first_k_dense_replace": 2},
    "cohere2": WINDOWED,
    "olmo2": GROUPED,
    "phi3": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "opt": {"ffn_dim": 32},
}
WIDE = {
    "gemma4_text": WINDOWED
    | {"global_head_dim": 512, "vocab_size_per_layer_input": 99, "hidden_size_per_layer_input": 8}
    | {"initializer_range": 0.02},
    "deepseek_v4": {"head_dim": 512, "q_lora_rank": 16, "o_lora_rank": 8, "o_groups": 2, "sliding_window": 8}
    | {"n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8, "index_n_heads": 2},
}
ENCODERS = {"bert": {}, "roberta": {}, "distilbert": {}, "modernbert": {"local_attention": 6}}
TWO_SIDED = {
    "t5": {"d_kv": 16, "d_ff": 32, "num_decoder_layers": 2, "decoder_start_token_id": 0},
    "bart": {"decoder_layers": 2, "decoder_attention_heads": 4, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
}


@pytest.fixture
def registered():
    register()


def models(family, kind="AutoModelForCausalLM", **changes):
    """The same weights with our attention and with "eager"."""
    config = transformers.AutoConfig.for_model(
        family, **SIZES | (DECODERS | ENCODERS | TWO_SIDED).get(family, {}) | changes
    )
    pair = [
        getattr(transformers, kind).from_config(copy.deepcopy(config), attn_implementation=x).eval()
        for x in ("attnkit", "eager")
    ]
    pair[0].load_state_dict(pair[1].state_dict(keep_vars=True), assign=True)
    return pair


def padded(length=21):
    """Tokens, of which the second row is padded on the left and the third on the right."""
    mask = torch.ones(3, length, dtype=torch.long)
    mask[1, :4] = mask[2, -7:] = 0
    return {"input_ids": torch.randint(3, 99, (3, length)), "attention_mask": mask}


def assert_like_eager(pair, inputs, counted=None, eager_inputs=None):
    """Outputs at the `counted` tokens, and the gradients of the layers' weights."""
    ours, eager = pair

    def run(model, inputs):
        return model(**inputs)[0] * (1 if counted is None else counted[..., None])

    run(eager, eager_inputs or inputs).sum().backward()
    weights = [x for x in eager.parameters() if x.grad is not None]
    assert_same_with_gradients(
        lambda: run(ours, inputs), lambda: run(eager, eager_inputs or inputs), *weights, tolerance=3e-4
    )


@pytest.fixture
def no_dense_mask(monkeypatch):
    monkeypatch.delattr(masks.StructuredMask, "dense")


@pytest.mark.usefixtures("no_dense_mask")
@pytest.mark.parametrize("family", DECODERS)
def test_a_decoder_with_padding_and_with_packing(family):
    pair, inputs = models(family), padded()
    assert_like_eager(pair, inputs, inputs["attention_mask"])
    positions = torch.cat([torch.arange(length) for length in (9, 1, 11)])[None]
    assert_like_eager(pair, {"input_ids": inputs["input_ids"], "position_ids": positions, "use_cache": False})


@pytest.mark.parametrize("family", WIDE)
def test_a_model_with_heads_of_512(family):
    pair, inputs = models(family, **WIDE[family]), padded()
    assert_like_eager(pair, inputs, inputs["attention_mask"])
    found, wanted = (model.generate(inputs["input_ids"][:1], max_new_tokens=4) for model in pair)
    assert torch.equal(found, wanted)


@pytest.mark.usefixtures("no_dense_mask")
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss", "gpt2", "t5"])
def test_generation(family, cache):
    inputs = {name: x[:2] for name, x in padded(11).items()}
    settings = {
        "max_new_tokens": 7,
        "cache_implementation": cache,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    pair = models(family, "AutoModelForSeq2SeqLM" if family in TWO_SIDED else "AutoModelForCausalLM")
    found, wanted = (model.generate(**inputs, **settings, disable_compile=True).logits for model in pair)
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=2e-4)


@pytest.mark.usefixtures("no_dense_mask")
@pytest.mark.parametrize("family", ENCODERS | TWO_SIDED)
def test_encoders_cross_attention_and_position_biases(family):
    inputs = padded()
    if family in ENCODERS:
        assert_like_eager(models(family, "AutoModel"), inputs, inputs["attention_mask"])
    else:
        assert_like_eager(models(family, "AutoModel"), inputs | {"decoder_input_ids": inputs["input_ids"][:, :9]})


def test_a_vision_model_that_builds_no_mask():
    assert_like_eager(
        models("vit", "AutoModel", image_size=32, patch_size=8), {"pixel_values": torch.randn(2, 3, 32, 32)}
    )


def test_a_callers_mask_of_four_axes():
    visible = (torch.rand(3, 1, 21, 21) < 0.5) | torch.eye(21, dtype=torch.bool)
    inputs = padded() | {"attention_mask": torch.where(visible, 0, torch.finfo(torch.float32).min)}
    assert_like_eager(models("gemma2"), inputs)
    assert_like_eager(models("llama"), inputs | {"attention_mask": visible}, eager_inputs=inputs)


def test_a_model_that_computes_with_its_mask_gets_eagers():
    arguments = {"batch_size": 3, "q_length": 5, "kv_length": 21, "q_offset": 16, "device": torch.empty(0).device}
    arguments["attention_mask"] = padded()["attention_mask"].bool()
    mask, wanted = masks.build(**arguments), transformers.masking_utils.eager_mask(**arguments)
    assert (mask.to(mask.device).contiguous().made, mask.shape, mask.dtype) == (None, wanted.shape, wanted.dtype)
    for use in (
        lambda x: torch.cat([x, x + 1], -1),
        lambda x: x[..., :3],
        lambda x: x.to(torch.float64),
        lambda x: x.mT,
    ):
        assert torch.equal(use(mask), use(wanted))


def test_a_callers_cuts_between_packed_sequences():
    (ours, eager), ids, cuts = models("llama"), padded()["input_ids"][:1], torch.tensor([0, 9, 21], dtype=torch.int32)
    found = ours(ids, cu_seq_lens_q=cuts, cu_seq_lens_k=cuts, max_length_q=12, max_length_k=12).logits
    torch.testing.assert_close(found[:, 9:], eager(ids[:, 9:]).logits, atol=1e-4, rtol=1e-4)


def test_options_for_all_layers_and_by_layer():
    (windowed, eager), (ours, _), inputs = (
        models("qwen2"),
        models("qwen2", layer_types=["full_attention"] * 2),
        padded(),
    )
    ours.load_state_dict(windowed.state_dict(keep_vars=True), assign=True)
    for options in (
        {"by_layer": {0: {"window": (4, 0)}}},
        {"mask_mod": attnkit.gallery.sliding_window(5), "by_layer": {1: {"mask_mod": None}}},
    ):
        register("mine", **options)
        ours.set_attn_implementation("mine")
        assert_like_eager((ours, eager), inputs, inputs["attention_mask"])
    register("mine", stage="cpu.naive")
    with pytest.raises((attnkit.UnsupportedError, ValueError), match=r"cpu\.naive"):
        ours(**inputs)


def test_dropout_acts_only_in_training():
    (ours, _), inputs = models("llama", attention_dropout=0.5), padded()
    assert torch.equal(ours(**inputs).logits, ours(**inputs).logits)
    assert not torch.equal(ours.train()(**inputs).logits, ours(**inputs).logits)


def test_a_keyword_that_it_does_not_know_is_refused_if_the_layer_means_it():
    (ours, _), inputs = models("llama"), padded()
    ours(**inputs, meant_for_another_layer=torch.ones(1))
    with pytest.raises(attnkit.UnsupportedError, match="output_attentions"):
        ours(**inputs, output_attentions=True)

    class Layer(torch.nn.Module):
        def forward(self, x):
            return transformers.AttentionInterface()["attnkit"](self, x, x, x, None, novel_gate=x)

    with pytest.raises(attnkit.UnsupportedError, match="Layer passes novel_gate=, which attnkit does not know"):
        Layer()(torch.ones(1, 1, 2, 4))


def test_a_model_that_chooses_its_keys(monkeypatch):
    pair = models("deepseek_v32", **DECODERS["deepseek_v3"], index_topk=4, index_head_dim=16, index_n_heads=2)
    layers, inputs, seen = library("attnkit.interop.transformers.layers"), padded(), []
    usual = layers.attention
    monkeypatch.setattr(layers, "attention", lambda *x, **options: seen.append(options) or usual(*x, **options))
    assert_like_eager(pair, inputs, inputs["attention_mask"])
    assert {each["indices"].shape for each in seen} == {(3, 1, 21, 4)}
    found, wanted = (model.generate(inputs["input_ids"][:1], max_new_tokens=4) for model in pair)
    assert torch.equal(found, wanted)


def test_a_key_that_a_model_chooses_twice_counts_once():
    attend, x = transformers.AttentionInterface()["attnkit"], torch.randn(1, 2, 3, 8)
    found = attend(torch.nn.Module(), x, x, x, None, indices=torch.tensor([[[2, 0, 2, 1, 3]] * 3]))[0]
    torch.testing.assert_close(found, attend(torch.nn.Module(), x, x, x, None)[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "my_flash"}, "name must be"),
        ({"name": "a/b"}, "name must be"),
        ({"layout": "blhd"}, "no option 'layout'"),
    ],
)
def test_bad_registrations(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        register(**arguments)


@pytest.mark.usefixtures("no_dense_mask")
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_compiled_whole_and_with_checkpointing(family):
    (ours, eager), inputs = models(family), padded() | {"use_cache": False}
    assert_like_eager(
        (torch.compile(ours, fullgraph=True, backend="aot_eager"), eager), inputs, inputs["attention_mask"]
    )
    ours.train().gradient_checkpointing_enable()
    assert_like_eager((ours, eager), inputs, inputs["attention_mask"])


@pytest.mark.usefixtures("no_dense_mask")
@pytest.mark.parametrize("sets_the_default_device", [False, True])
def test_compiled_generation_from_a_static_cache(torch_device, sets_the_default_device):
    (ours, eager), inputs = models("llama"), {name: x[:2] for name, x in padded(11).items()}
    compiling = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
    compiling._compile_all_devices = True
    with torch.device(torch_device) if sets_the_default_device else contextlib.nullcontext():
        found = ours.generate(**inputs, max_new_tokens=12, cache_implementation="static", compile_config=compiling)
    assert torch.equal(found, eager.generate(**inputs, max_new_tokens=12))
    assert hasattr(ours, "_compiled_call")


def test_an_image_whose_tokens_see_each_other():
    seeing = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    seeing |= {"image_size": 16, "patch_size": 4}
    parts = {"text_config": SIZES | WINDOWED, "vision_config": seeing, "mm_tokens_per_image": 4, "image_token_index": 2}
    pair, inputs = models("gemma3", "AutoModelForImageTextToText", **parts), padded()
    torch.nn.init.normal_(pair[1].model.multi_modal_projector.mm_input_projection_weight)
    inputs["input_ids"][:, 8:12] = 2
    inputs |= {"token_type_ids": (inputs["input_ids"] == 2).long(), "pixel_values": torch.randn(3, 3, 16, 16)}
    assert_like_eager(pair, inputs, inputs["attention_mask"])


def test_export():
    (ours, eager), inputs = models("llama"), padded() | {"use_cache": False}
    assert_like_eager((torch.export.export(ours, (), inputs).module(), eager), inputs, inputs["attention_mask"])


def smollm2(dtype):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        return tokenizer, transformers.AutoModelForCausalLM.from_pretrained(
            name, attn_implementation="attnkit", dtype=dtype
        )
    except OSError as error:
        pytest.skip(f"SmolLM2 cannot be downloaded: {error}")


@pytest.mark.network
@needs_nvrtc
def test_smollm2_in_8_bits(torch_device, monkeypatch):
    """On the CPU, the emulator runs it for two of the layers."""
    layers, errors = library("attnkit.interop.transformers.layers"), []

    def measured(*inputs, stage=None, **options):
        out = attention(*inputs, stage=stage, **options)
        if stage:
            truth = attention(*(x.double() for x in inputs), **options)
            errors.append(float((out - truth).norm() / truth.norm()))
        return out

    attention, (tokenizer, model) = layers.attention, smollm2(torch.bfloat16)
    monkeypatch.setattr(layers, "attention", measured)
    chosen = range(30) if torch_device == "cuda" else (10, 18)
    register(by_layer={layer: {"stage": "gpu.fp8"} for layer in chosen})
    ids = tokenizer(PROSE, return_tensors="pt").input_ids[:, :256].to(torch_device)
    with torch.no_grad(), contextlib.nullcontext() if torch_device == "cuda" else attnkit.lab.emulator(90):
        model.to(torch_device).model(ids)
    assert len(errors) == len(chosen)
    assert all(0.01 < error < 0.04 for error in errors), errors


@pytest.mark.network
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_smollm2(cache, torch_device):
    tokenizer, model = smollm2(torch.float32)
    inputs = tokenizer(["The capital of France is", "One, two,"], return_tensors="pt", padding=True).to(torch_device)
    found = model.to(torch_device).generate(
        **inputs, max_new_tokens=8, cache_implementation=cache, disable_compile=True
    )
    model.set_attn_implementation("eager")
    assert torch.equal(found, model.generate(**inputs, max_new_tokens=8))
    assert "Paris" in tokenizer.decode(found[0])
