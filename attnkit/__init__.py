"""A readable ladder of attention kernels, from three plain loops to Hopper.

Start with `attention`. `attention_vjp` gives its gradients, and `KVCache` holds keys and values for decoding. `gallery`
has ready-made masks, `lab` verifies and times kernels, and `nn` runs language models.
"""

import importlib
from types import ModuleType

from attnkit import gallery, reference
from attnkit.api import Explanation, attention, explain
from attnkit.autodiff.jvp import attention_jvp
from attnkit.autodiff.vjp import Gradients, attention_backward, attention_vjp
from attnkit.cache.kv_cache import KVCache
from attnkit.core.stage import Stage
from attnkit.dispatch.registry import stage, stages
from attnkit.merging import merge, merge_vjp
from attnkit.selection import top_blocks
from attnkit.stats import Stats, attention_stats
from attnkit.utils.errors import CompileError, KernelError, UnsupportedError
from attnkit.utils.version import __version__ as __version__
from attnkit.variants.table import Table, table

__all__ = [
    "CompileError",
    "Explanation",
    "Gradients",
    "KVCache",
    "KernelError",
    "Stage",
    "Stats",
    "Table",
    "UnsupportedError",
    "attention",
    "attention_backward",
    "attention_jvp",
    "attention_stats",
    "attention_vjp",
    "explain",
    "gallery",
    "lab",
    "merge",
    "merge_vjp",
    "nn",
    "reference",
    "stage",
    "stages",
    "table",
    "top_blocks",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("distributed", "lab", "nn"):  # on first use, so that a program that only attends does not import them
        return importlib.import_module(f"attnkit.{name}")
    raise AttributeError(f"module 'attnkit' has no attribute {name!r}")
