"""`attnkit.nn` on small random checkpoints that transformers has saved, and on its tokenizers' chat templates."""

import json

import numpy as np
import pytest
from support.frameworks import library

from attnkit import nn
from attnkit.nn import chat
from attnkit.nn.checkpoint import Checkpoint
from attnkit.nn.tokenizer import Tokenizer

torch, transformers = library("torch"), library("transformers")
pytestmark = pytest.mark.slow

IDS = np.random.default_rng(0).integers(0, 99, (2, 60))
SIZES = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
# Each is written into config.json as it stands, so that transformers' defaults apply to the rest.
MODELS = {
    "llama": ("llama", {}),
    "llama, tied and with biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama, with wide heads": ("llama", {"head_dim": 40, "num_key_value_heads": None, "rms_norm_eps": 0.1}),
    "linear": ("llama", {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 3.0}}),
    "dynamic": ("llama", {"rope_scaling": {"type": "dynamic", "factor": 3.0}}),
    "llama3": ("llama", {"rope_theta": 500.0, "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 48}}),
    "llama3, as parameters": ("llama", {"rope_theta": 9.0, "rope_parameters": LLAMA3 | {"rope_theta": 500.0}}),
    "yarn": ("qwen2", {"rope_scaling": YARN}),
    "yarn, tuned": ("llama", {"rope_scaling": YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False}}),
    "yarn, scaled": ("llama", {"rope_scaling": YARN | {"attention_factor": 1.4}}),
    "yarn, by a ratio": ("llama", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    "mistral": ("mistral", {"sliding_window": 7}),
    "mistral, with no window": ("mistral", {"sliding_window": None, "head_dim": 8}),
    "qwen2": ("qwen2", {"sliding_window": 7, "max_window_layers": 1}),
    "qwen2, with windows": ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    "qwen3": ("qwen3", {}),
    "qwen3, with layer types": (
        "qwen3",
        {"use_sliding_window": True, "sliding_window": 1, "attention_bias": True, "head_dim": 32}
        | {"layer_types": ["sliding_attention", "full_attention", "full_attention"]},
    ),
}


@pytest.mark.parametrize(("family", "settings"), MODELS.values(), ids=MODELS)
def test_the_logits_are_those_of_transformers(tmp_path, family, settings):
    written = json.dumps({"model_type": family, **SIZES, **settings})
    (tmp_path / "config.json").write_text(written)
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(tmp_path))
    for weight in theirs.eval().requires_grad_(False).parameters():
        weight += 0.2 * torch.randn_like(weight)
    theirs.save_pretrained(tmp_path, max_shard_size="100KB")
    wanted = theirs(torch.tensor(IDS)).logits.numpy()
    as_saved = nn.load(tmp_path)(IDS)
    (tmp_path / "config.json").write_text(written)
    for found in (as_saved, nn.load(tmp_path)(IDS)):
        assert np.abs(found - wanted).max() < 2e-5 * np.abs(wanted).max()


def test_smollm2_chats_as_in_transformers(smollm2):
    messages = [{"role": "user", "content": "Name three {{ colours }}, s'il vous plaît."}]
    files, theirs = Checkpoint(smollm2), transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    prompt = Tokenizer(files).encode(chat.render(files, messages), add_special_tokens=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    assert prompt == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    model, wanted = nn.load(smollm2), theirs.generate(torch.tensor([prompt]), max_new_tokens=20)
    assert model.generate([prompt], 20, stop=tokenizer.eos_token_id)[0].tolist() == wanted[0].tolist()
    loss = theirs(wanted, labels=wanted).loss.item()
    assert model.perplexity(wanted[0].tolist()) == pytest.approx(np.exp(loss), 1e-4)
