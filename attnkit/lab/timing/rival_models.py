"""Whole models in `transformers`, for `--model --rivals`."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

from attnkit.device.arrays import Array
from attnkit.lab.timing.rivals import as_tensor, torch_on
from attnkit.utils.errors import UnsupportedError


class Model:
    """From a config.json's settings. It builds nothing until it is called, and may then raise UnsupportedError."""

    def __init__(self, settings: Mapping[str, Any], weights: Mapping[str, Array], device: str) -> None:
        self._given = settings, weights, device

    @functools.cached_property
    def _model(self) -> Any:
        settings, weights, device = self._given
        torch, tensors = torch_on(device), {name: as_tensor(array) for name, array in weights.items()}
        try:
            from transformers import AutoConfig, AutoModelForCausalLM
        except ImportError as error:
            raise UnsupportedError(f"it needs your own install of transformers ({error})") from error
        config = AutoConfig.for_model(**settings, eos_token_id=None, bos_token_id=None)
        with torch.device("cuda" if device == "gpu" else "cpu"):
            model = AutoModelForCausalLM.from_config(config, dtype=next(iter(tensors.values())).dtype)
        model.eval().requires_grad_(False).base_model.load_state_dict(tensors)
        return model

    def layer(self, name: str, *inputs: Array) -> Callable[[], Any]:
        """A call of that layer of GPT-2's first block, in PyTorch's own fused functions."""
        block, torch = self._model.transformer.h[0], sys.modules["torch"]
        functional, (x, *residual) = torch.nn.functional, map(as_tensor, inputs)

        def attention() -> Any:
            q, k, v = block.attn.c_attn(x).unflatten(2, (3, block.attn.num_heads, -1)).permute(2, 0, 3, 1, 4)
            out = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            return block.attn.c_proj(out.transpose(1, 2).flatten(2))

        return {
            "layer_norm": lambda: (block.ln_1(total := x + residual[0]), total) if residual else block.ln_1(x),
            "attention": attention,
            "mlp": lambda: block.mlp.c_proj(functional.gelu(block.mlp.c_fc(x), approximate="tanh")),
        }[name]

    def forward(self, ids: Array) -> Any:
        return self._model(as_tensor(ids).to(self._model.device), use_cache=False).logits

    def generate(self, ids: Array, new_tokens: int) -> Any:
        model, prompt = self._model, as_tensor(ids).to(self._model.device)
        mask = prompt.new_ones(prompt.shape)
        return model.generate(prompt, attention_mask=mask, max_new_tokens=new_tokens, do_sample=False)
