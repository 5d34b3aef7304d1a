"""What the names in a run stand for, in words that need no knowledge of attnkit."""

from attnkit.dispatch import registry
from attnkit.lab.results.records import Result

# The baselines and rivals: a label for plots, and what each one is.
_OTHERS = {
    "numpy": ("Plain NumPy", "softmax(q @ k.T) @ v, storing every score"),
    "cupy": ("Plain CuPy", "softmax(q @ k.T) @ v, storing every score"),
    "read": ("A plain read", "of k and v, which no decoding kernel can beat"),
    "torch": ("PyTorch", "its fused kernel for the CPU"),
    "sdpa": ("PyTorch's default", "what scaled_dot_product_attention picks"),
    "efficient": ("PyTorch memory-efficient", "a fused kernel that takes float32 too"),
    "cudnn": ("cuDNN", "NVIDIA's fused kernel, called through PyTorch"),
    "flash2": ("FlashAttention-2", "as built into PyTorch"),
    "flash3": ("FlashAttention-3", "its authors' kernel for Hopper"),
    "flash3_fp8": ("FlashAttention-3, FP8", "on inputs that are already in 8 bits"),
    "flex": ("FlexAttention", "PyTorch's compiler for attention variants"),
    "adapter.cpu": ("attnkit from PyTorch", "through the adapter, on the CPU"),
    "adapter.gpu": ("attnkit from PyTorch", "through the adapter, on the GPU"),
}
_STORE_SCORES = "numpy", "cupy", "cpu.naive", "gpu.naive", "gpu.tiled"


def label(result: Result) -> str:
    """Its name on a plot. A stage keeps its own."""
    return _OTHERS[result.name][0] if _is_other(result) else result.name


def idea(result: Result) -> str:
    """What a rung adds to the one before, or what a baseline or rival is. It is empty for any other name."""
    if _is_other(result):
        return _OTHERS[result.name][1]
    return registry.LADDER[_without_settings(result)].idea if is_rung(result) else ""


def is_rung(result: Result) -> bool:
    return _without_settings(result) in registry.LADDER


def is_adapter(result: Result) -> bool:
    """Whether it is our own code called through PyTorch, which is timed and saved as a rival."""
    return result.name.startswith("adapter.")


def stores_scores(result: Result) -> bool:
    """Whether it is known to write out the whole matrix of scores, as a fused kernel does not."""
    return _without_settings(result) in _STORE_SCORES


def _is_other(result: Result) -> bool:
    return result.kind != "stage" and result.name in _OTHERS


def _without_settings(result: Result) -> str:
    return result.name.partition(":")[0]
