"""Time a training step in transformers with attnkit, beside the built-in backends.

The models have random weights and no embeddings: four layers of Llama 3 8B, and the attention of four of gpt-oss-20b.
FlexAttention's block masks are built once, outside the timing.
"""

import argparse
import functools
import statistics
import time
from typing import Any

import torch
import transformers
from torch.nn.attention.flex_attention import create_block_mask

from attnkit.interop.transformers import register
from attnkit.utils import display

LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "head_dim": 128}
GPT_OSS = {"hidden_size": 2880, "num_attention_heads": 64, "head_dim": 64, "sliding_window": 128}
GPT_OSS |= {"num_local_experts": 1, "num_experts_per_tok": 1, "intermediate_size": 8}  # which are never run
# The sizes, the built-in backends that give the right result, and how many times as fast as the best we aim to be.
MODELS: dict[str, tuple[dict[str, int], list[str], float]] = {
    "llama": (LLAMA, ["sdpa"], 1.0),
    "gpt_oss": (GPT_OSS, ["flex_attention", "eager"], 1.3),
}


class NoExperts(torch.nn.Module):
    def forward(self, hidden: Any) -> tuple[Any, None]:
        return hidden, None


def build(family: str, layers: int) -> Any:
    sizes = MODELS[family][0] | {"num_hidden_layers": layers, "num_key_value_heads": 8, "vocab_size": 8}
    config = transformers.AutoConfig.for_model(family, pad_token_id=None, use_cache=False, **sizes)
    model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).train()
    for layer in model.layers if family == "gpt_oss" else ():
        layer.mlp = NoExperts()
    return model


@functools.cache
def block_masks(length: int, window: int) -> dict[str, Any]:
    """For each type of layer. transformers would build them at each step, with code that takes minutes to compile."""
    functions = {
        "full_attention": lambda b, h, q, kv: kv <= q,
        "sliding_attention": lambda b, h, q, kv: (kv <= q) & (q - kv < window),
    }
    sizes = None, None, length, length
    return {
        name: create_block_mask(each, *sizes, device=torch.get_default_device()) for name, each in functions.items()
    }


def step_seconds(model: Any, backend: str, length: int) -> float:
    """One forward and backward pass on new inputs."""
    model.set_attn_implementation(backend)
    model.zero_grad()
    inputs = torch.randn(1, length, model.config.hidden_size, dtype=torch.bfloat16, requires_grad=True)
    masks = block_masks(length, model.config.sliding_window) if backend == "flex_attention" else None
    synchronize = torch.cuda.synchronize if inputs.is_cuda else lambda: None
    synchronize()
    start = time.perf_counter()
    model(inputs_embeds=inputs, attention_mask=masks).last_hidden_state.sum().backward()
    synchronize()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("seq_len", 16384), ("layers", 4), ("num_runs", 5)):
        parser.add_argument(f"--{name}", type=int, default=default)
    flags, console = parser.parse_args(), display.plain_console(width=120)
    register()
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    console.print(torch.cuda.get_device_name() if torch.cuda.is_available() else "On the CPU")
    for family, (_, rivals, target) in MODELS.items():
        model, times = build(family, flags.layers), {name: list[float]() for name in ("attnkit", *rivals)}
        for name in rivals:
            try:
                step_seconds(model, name, flags.seq_len)
            except (RuntimeError, ValueError) as error:  # "eager" may run out of memory, and FlexAttention needs a GPU
                print(f"skipped {name} on {family}: {str(error).splitlines()[0]}")
                del times[name]
        step_seconds(model, "attnkit", flags.seq_len)
        for _ in range(flags.num_runs):
            for name, seconds in times.items():
                seconds.append(step_seconds(model, name, flags.seq_len))
        ours, *theirs = medians = [*map(statistics.median, times.values())]
        rows = [[name, display.digits(1e3 * x), "", ""] for name, x in zip(times, medians, strict=True)]
        rows[0][2:] = f"{min(theirs) / ours:.2f}x" if theirs else "-", f"{target}x"
        console.print(display.table([family, "ms", "over the best", "GPU target"], rows))


if __name__ == "__main__":
    main()
