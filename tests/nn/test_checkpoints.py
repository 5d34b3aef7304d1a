"""A model's folder gives the logits and text that transformers gives, or an error that names the cause."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError
from safetensors.numpy import save_file
from support.params import BF16, F16, F32
from support.processes import edit
from support.small_model import CONFIG, IDS, WEIGHTS, assert_near, reference
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from attnkit import nn
from attnkit.nn import chat, tokenizer
from attnkit.nn.__main__ import main
from attnkit.nn.checkpoint import Checkpoint

STALE = {name: x[::-1].copy() for name, x in WEIGHTS.items()}
HEAD = {"lm_head.weight": STALE["wte.weight"]}
INDEX = "model.safetensors.index.json"
COMMIT = "0123456789" * 4


def update(name, **settings):
    path = Path(name)
    path.write_text(json.dumps((json.loads(path.read_bytes()) if path.exists() else {}) | settings))


def save_shards(weights, *names):
    """It returns the index's weight_map."""
    shard_of = {tensor: names[i % len(names)] for i, tensor in enumerate(weights)}
    for name in names:
        save_file({tensor: x for tensor, x in weights.items() if shard_of[tensor] == name}, name)
    return shard_of


@pytest.fixture
def folder(in_empty_folder):
    sizes = {"vocab_size": 101, "n_positions": 40, "n_embd": 24, "n_layer": 2, "n_head": 3, "n_inner": 70}
    Path("config.json").write_text(json.dumps({"model_type": "gpt2", **sizes}), "utf-8-sig")
    save_file(WEIGHTS, "model.safetensors")
    return in_empty_folder


@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
def test_a_fine_tuned_model_in_shards(folder, dtype):
    Path("model.safetensors").unlink()
    rounded = {name: x.astype(dtype) for name, x in WEIGHTS.items()}
    saved = [(f"transformer.{name}", x) for name, x in rounded.items()] + [("h.0.attn.bias", np.ones(3, bool))]
    for shard in (1, 2):
        save_file(dict(saved[shard - 1 :: 2]), f"model-0000{shard}-of-00002.safetensors")
    assert_near(nn.load_gpt2(folder)(IDS), reference(IDS, rounded)[0])


@pytest.fixture
def hub(folder, monkeypatch):
    """A Hub that has `folder` as the model "a/b", and cannot list it. Gives each (file, revision) that is asked for."""
    asked, cache = [], folder / "cache"
    snapshot = cache / "models--a--b" / "snapshots" / COMMIT
    snapshot.mkdir(parents=True)

    def download(model, name, revision=None):
        asked.append((name, revision))
        if model != "a/b":
            raise OSError("no such model")
        if not (folder / name).exists():
            raise EntryNotFoundError(name)
        return shutil.copy(folder / name, snapshot)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    return asked


def test_a_models_files_are_downloaded_by_name_from_one_commit(hub):
    for _ in range(2):
        assert_near(nn.load("a/b")(IDS), reference(IDS)[0])
    assert hub.count(("model.safetensors", COMMIT)) == 1
    assert {revision for name, revision in hub if name != "config.json"} == {COMMIT}


def http_error(status):
    return HfHubHTTPError(f"status {status}", response=Mock(status_code=status, headers={}))


def fail_request(monkeypatch, file, cause):
    """The request for that file fails as huggingface_hub reports it, whatever the cause."""
    usual = huggingface_hub.hf_hub_download

    def download(model, name, revision=None):
        if name == file:
            raise LocalEntryNotFoundError("not in the cache") from cause
        return usual(model, name, revision)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)


@pytest.mark.parametrize("file", ["adapter_config.json", "model.safetensors"])
@pytest.mark.parametrize("cause", [http_error(503), http_error(429), TimeoutError("timed out")], ids=str)
def test_a_failed_request_is_not_an_absent_file(hub, monkeypatch, file, cause):
    fail_request(monkeypatch, file, cause)
    with pytest.raises(OSError, match=f"the request for {file} failed .{cause}.*HF_HUB_OFFLINE=1"):
        nn.load("a/b")


def test_a_mirrors_plain_404_is_an_absent_file(hub, monkeypatch):
    fail_request(monkeypatch, "adapter_config.json", http_error(404))
    assert_near(nn.load("a/b")(IDS), reference(IDS)[0])


def test_offline_mode_uses_the_files_already_downloaded(hub, monkeypatch):
    nn.load("a/b")
    fail_request(monkeypatch, "adapter_config.json", ConnectionError("offline"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_near(nn.load("a/b")(IDS), reference(IDS)[0])


def test_a_model_that_the_hub_lacks(hub):
    with pytest.raises(OSError, match="a/c is not a folder, and cannot be fetched from the Hub: no such model"):
        nn.load("a/c")


def test_the_whole_file_wins(folder):
    save_file(STALE, "model_old.safetensors")
    update(INDEX, weight_map=save_shards(STALE, "model-00001-of-00001.safetensors"))
    assert_near(nn.load_gpt2(folder)(IDS), reference(IDS)[0])


def test_the_index_says_which_shards_count(folder):
    Path("model.safetensors").rename("model_old.safetensors")
    save_shards(WEIGHTS, "model-00001-of-00001.safetensors")
    update(INDEX, weight_map=save_shards(STALE, "first [1].safetensors", "second.safetensors"))
    assert_near(nn.load_gpt2(folder)(IDS), reference(IDS, STALE)[0])


def test_the_config_may_name_the_weights(folder):
    save_file(STALE, "best.safetensors")
    update("config.json", transformers_weights="best.safetensors")
    assert_near(nn.load_gpt2(folder)(IDS), reference(IDS, STALE)[0])


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_stored_head_gives_the_logits(folder, is_tied):
    save_file(WEIGHTS | HEAD, "model.safetensors")
    update("config.json", tie_word_embeddings=is_tied)
    assert_near(nn.load_gpt2(folder)(IDS), reference(IDS, WEIGHTS | HEAD)[0])


@pytest.mark.parametrize("embedding", ["wte.weight", "lm_head.weight"])
@pytest.mark.parametrize(
    "prefix", ["", "_orig_mod.", "_orig_mod.transformer.", "transformer._orig_mod.", "module._orig_mod.transformer."]
)
def test_other_names_for_the_tensors(folder, prefix, embedding):
    tensors = {prefix + name: x for name, x in WEIGHTS.items() if name != "wte.weight"}
    save_file(tensors | {prefix.replace("transformer.", "") + embedding: WEIGHTS["wte.weight"]}, "model.safetensors")
    assert_near(nn.load_gpt2(folder)(IDS), reference(IDS)[0])


@pytest.mark.parametrize("others", [{}, {"n_head": 6, "n_layer": 1, "n_embd": 12, "n_positions": 9}])
def test_other_spellings_in_the_config(folder, others):
    sizes = {"num_attention_heads": 3, "num_hidden_layers": 2, "hidden_size": 24, "max_position_embeddings": 40}
    Path("config.json").unlink()
    update("config.json", model_type="gpt2", vocab_size=101, n_inner=70, **sizes, **others)
    assert nn.load_gpt2(folder).config == CONFIG


def sharding(*names, **index):
    def shard():
        Path("model.safetensors").unlink()
        save_shards(WEIGHTS, *names)
        if index:
            update(INDEX, **index)

    return shard


def changing(**tensors):
    return lambda: save_file({name: x for name, x in (WEIGHTS | tensors).items() if x is not None}, "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (changing(**{"ln_f.bias": None}), "no tensor ln_f.bias"),
        (changing(**{"h.1.mlp.c_fc.weight": np.ones((70, 24), F32)}), r"must have shape \(24, 70\)"),
        (changing(**{"ln_f.bias": np.full(24, np.nan, F32)}), "holds NaN"),
        (changing(**{"h.2.ln_1.bias": np.ones(24, F32)}), "more layers than the 2"),
        (lambda: Path("model.safetensors").write_bytes(b"version https://git-lfs"), "cannot read"),
        (lambda: Path("model.safetensors").rename("pytorch_model.bin"), "has no model.safetensors"),
        (lambda: Path("config.json").unlink(), "config.json is not a file"),
        (lambda: edit(Path("config.json"), '"gpt2"', '"llama"'), "model_type is 'llama'"),
        (lambda: update("config.json", tie_word_embeddings=False), "no tensor lm_head.weight"),
        (lambda: update("config.json", is_causal=False), "is_causal must be true"),
        (lambda: update("config.json", quantization_config={"bits": 4}), "quantization_config is not supported"),
        (lambda: update("adapter_config.json", peft_type="LORA"), "adapters are not applied"),
        (changing(**{"lm_head.weight": np.ones((24, 101), F32)}), r"lm_head.weight must have shape \(101, 24\)"),
        (changing(**{"transformer.ln_f.bias": STALE["ln_f.bias"]}), "ln_f.bias twice, with different values"),
        (sharding("model_old.safetensors"), "has no model.safetensors"),
        (sharding("model-00001-of-00001.safetensors", "model-00002-of-00002.safetensors"), "not one whole set"),
        (sharding("a.safetensors", weight_map={"wte.weight": "b.safetensors"}), "has no b.safetensors"),
        (sharding("a.safetensors", weight_map={"wte.weight": "../a.safetensors"}), "must name files inside"),
        (sharding("a.safetensors", metadata={}), "has no weight_map"),
        (lambda: edit(Path("config.json"), "{", '{"activation_function": "relu",'), "got 'relu'"),
        (lambda: edit(Path("config.json"), "}", ""), "cannot use"),
    ],
)
def test_unusable_files(folder, damage, message):
    damage()
    with pytest.raises(ValueError, match=message):
        nn.load_gpt2(folder)


def test_gpt2_gives_what_transformers_does(gpt2):
    # From transformers 5.27.1 on torch 2.13.0, in float32: the logits of three tokens, and the greedy continuation.
    model, prompt = nn.load_gpt2(gpt2), [[464, 3139, 286, 4881, 318]]
    recorded = [
        [-36.28741, -32.17397, -37.19893],
        [-75.10213, -73.15131, -74.69050],
        [-80.09679, -67.68655, -72.82649],
        [-86.00845, -85.79678, -88.97911],
        [-108.95422, -100.24978, -101.21424],
    ]
    np.testing.assert_allclose(model(prompt)[0][:, [0, 262, 6342]], recorded, rtol=1e-5)
    assert model.generate(prompt, 12)[0, 5:].tolist() == [262, 3139, 286, 262, 4141, 2066, 11, 290, 262, 3139, 286, 262]


def test_the_command(gpt2, capsys):
    assert main(["The capital of France is", "--new_tokens", "6"]) == 0
    assert capsys.readouterr().out == "The capital of France is the capital of the French Republic\n"
    with pytest.raises(SystemExit, match="2"):
        main(["Hello", "--new-tokens", "1024"])
    assert "would pass the context" in capsys.readouterr().err


WORDS = ["a", "cat", "sat", "on", "the", "mat", ".", "<|endoftext|>", "next", "text", "[PAD]"]


@pytest.fixture
def words(folder):
    """A model that follows token i with token i + 1. Its tokenizer marks a word's space as SentencePiece does."""
    weights = {name: np.ones_like(x) if name == "ln_f.weight" else 0 * x for name, x in WEIGHTS.items()}
    weights["wte.weight"] = np.eye(CONFIG.vocab_size, CONFIG.width, dtype=F32)
    save_file(weights | {"lm_head.weight": np.roll(weights["wte.weight"], 1, 0)}, "model.safetensors")
    vocabulary = {word if word[0] in "<[" else f"▁{word}": i for i, word in enumerate(WORDS)}
    made = Tokenizer(models.WordLevel(vocabulary, "[PAD]"))
    made.pre_tokenizer, made.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    made.add_special_tokens(["<|endoftext|>"])
    made.save("tokenizer.json")
    return made


@pytest.fixture
def printed(capsys):
    def run(*flags):
        assert main(["a cat", "--model", ".", "--new_tokens", "8", *flags]) == 0
        return capsys.readouterr().out.removesuffix("\n")

    return run


@pytest.mark.parametrize(
    "change",
    [
        lambda made: None,
        lambda made: made.enable_padding(length=6, pad_id=10),
        lambda made: made.enable_truncation(1),
        lambda made: setattr(made, "post_processor", processors.TemplateProcessing("[PAD] $A", None, [("[PAD]", 10)])),
    ],
    ids=["as it is", "padded", "truncated", "with a first token"],
)
def test_the_command_continues_the_prompt_as_it_was_typed(words, printed, change):
    change(words)
    words.save("tokenizer.json")
    assert printed() == "a cat sat on the mat ."


@pytest.mark.parametrize(
    ("config", "generation_config", "text"),
    [
        ({"eos_token_id": 4}, None, "a cat sat on"),
        ({"eos_token_id": [5, 3]}, None, "a cat sat"),
        ({"eos_token_id": 2}, None, "a cat"),
        ({"eos_token_id": 0}, None, "a cat sat on the mat .<|endoftext|> next text"),
        ({"eos_token_id": None}, None, "a cat sat on the mat .<|endoftext|> next text"),
        ({"eos_token_id": 3}, {"eos_token_id": [9, 5]}, "a cat sat on the"),
        ({"eos_token_id": 3, "num_beams": 2}, {"do_sample": True, "num_beams": 1, "suppress_tokens": []}, "a cat sat"),
    ],
)
def test_the_command_stops_at_the_models_end_token(words, printed, config, generation_config, text):
    update("config.json", **config)
    if generation_config:
        update("generation_config.json", **generation_config)
    assert printed() == text
    assert nn.load_gpt2(".").generate([[0, 1]], 8).tolist() == [list(range(10))]


@pytest.mark.parametrize(
    ("file", "settings", "message"),
    [
        ("generation_config.json", {"repetition_penalty": 1.3}, "asks for repetition_penalty=1.3"),
        ("generation_config.json", {"forced_bos_token_id": 0}, "asks for forced_bos_token_id=0"),
        ("config.json", {"num_beams": 4}, "asks for num_beams=4"),
        ("config.json", {"eos_token_id": "mat"}, "eos_token_id must be an integer"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"1": 2}}, "cannot use tokenizer_config.json"),
    ],
)
def test_the_command_refuses_settings_that_it_cannot_follow(words, printed, capsys, file, settings, message):
    update(file, **settings)
    with pytest.raises(SystemExit, match="2"):
        printed()
    assert message in capsys.readouterr().err


def test_the_command_can_do_without_those_settings(words, printed):
    update("generation_config.json", num_beams=4, eos_token_id=4)
    assert printed("--ignore_generation_config") == "a cat sat on"


def test_spaces_are_cleaned_up_if_the_tokenizer_asks(words, printed):
    update("tokenizer_config.json", clean_up_tokenization_spaces=True)
    assert printed() == "a cat sat on the mat."


@pytest.mark.parametrize(
    ("settings", "text", "ids"),
    [
        ({}, "ab<e>", [4, 7]),
        ({"add_prefix_space": True}, "ab", [0, 4]),
        ({"tokenizer_class": "PreTrainedTokenizerFast"}, "ab", [0, 4]),
        ({"split_special_tokens": True}, "<e>", [5, 6]),
        ({"added_tokens_decoder": {"8": {"content": "ba"}}, "pad_token": {"content": "<p>"}}, "ba<p>", [8, 9]),
        ({"extra_special_tokens": {"image_token": "<i>"}}, "<i>", [8]),
    ],
)
def test_the_tokenizers_config_overrides_its_file(in_empty_folder, settings, text, ids):
    vocabulary = {token: i for i, token in enumerate(["Ġ", "a", "b", ".", "ab", "<", ">"])}
    made = Tokenizer(models.BPE(vocabulary, [("a", "b")], dropout=1.0))
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=True), decoders.ByteLevel()
    made.add_special_tokens(["<e>"])
    made.save("tokenizer.json")
    update("tokenizer_config.json", clean_up_tokenization_spaces=True, **settings)
    read = tokenizer.Tokenizer(Checkpoint("."))
    assert read.encode(text) == ids
    assert read.continuation([1], [0, 3]) == " ."  # BPE's spaces are never cleaned up


def test_a_stray_byte_leaves_the_prompt_alone(in_empty_folder):
    made = Tokenizer(models.BPE({"<0xC3>": 0, "<0xA9>": 1}, [], byte_fallback=True))
    made.decoder = decoders.ByteFallback()
    made.save("tokenizer.json")
    assert tokenizer.Tokenizer(Checkpoint(".")).continuation([0, 1], [0]) == "\N{REPLACEMENT CHARACTER}"


def test_text_streams_in_whole_characters(in_empty_folder):
    made = Tokenizer(models.BPE({"<0xC3>": 0, "<0xA9>": 1, "a": 2}, [], byte_fallback=True))
    made.decoder = decoders.ByteFallback()
    made.save("tokenizer.json")
    pieces = tokenizer.Tokenizer(Checkpoint(".")).pieces([2], [2, 0, 1, 2, 0])
    assert list(pieces) == ["a", "", "é", "a", "", "\N{REPLACEMENT CHARACTER}"]


TEMPLATE = """{% for message in messages %}
    {% if message.role == 'system' %}{{ raise_exception('no system messages') }}{% endif %}
{{ bos_token }} {{ message.content }} {% endfor %}{% if add_generation_prompt %}on{% endif %}"""


@pytest.mark.parametrize(
    "save",
    [
        lambda: update("tokenizer_config.json", chat_template=TEMPLATE),
        lambda: update("tokenizer_config.json", chat_template=[{"name": "default", "template": TEMPLATE}]),
        lambda: Path("chat_template.jinja").write_text(TEMPLATE, "utf-8-sig", newline="\r\n"),
    ],
)
def test_the_command_applies_the_chat_template(words, printed, capsys, save):
    update("tokenizer_config.json", bos_token={"content": "[PAD]"}, chat_template="stale")
    save()
    assert printed("--chat") == " the mat ."
    assert chat.render(Checkpoint("."), [{"role": "user", "content": "{{ 1 }}"}]) == "[PAD] {{ 1 }} on"
    with pytest.raises(SystemExit, match="2"):
        printed("--chat", "--system", "Be brief.")
    assert "no system messages" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("template", "message"), [(None, "has no chat template"), ("{% if", "failed"), ("{{ messages.clear() }}", "unsafe")]
)
def test_unusable_chat_templates(words, printed, capsys, template, message):
    update("tokenizer_config.json", chat_template=template)
    with pytest.raises(SystemExit, match="2"):
        printed("--chat")
    assert message in capsys.readouterr().err
