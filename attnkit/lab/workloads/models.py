"""The shapes and options of real models, for `--grid models`."""

from typing import Any

import numpy as np

from attnkit.device.formats import BFLOAT16
from attnkit.gallery import documents
from attnkit.lab.workloads.extras import NO_EXTRAS, Extras
from attnkit.lab.workloads.specs import Workload
from attnkit.verify.cases import Shape

_DOCUMENTS = (1400, 8192, 256, 3000, 512, 2000, 1024)
# A chunk of one long prompt, beside 32 sequences that are decoding.
_MIXED_QUERIES, _MIXED_KEYS = np.cumsum([0, 2048, *[1] * 32]), np.cumsum([0, 8192, *[4096] * 32])
_BERT_MASK = np.arange(512) < np.linspace(256, 512, 64).astype(int)[:, None, None, None]


def _model(name: str, sizes: tuple[int, ...], causal: bool, extras: Extras = NO_EXTRAS, **options: Any) -> Workload:
    """`sizes` are the batch, the heads, the key heads, the queries, the keys and the dim."""
    return Workload("gpu", BFLOAT16, Shape._make((*sizes, sizes[-1])), causal, extras.plus(name, **options))


MODELS = [
    _model("Llama", (2, 32, 8, 8192, 8192, 128), True, layout="blhd"),
    _model("Llama", (1, 32, 8, 16384, 16384, 128), True, NO_EXTRAS.packed(_DOCUMENTS)),
    _model(
        "Llama, masked documents",
        (1, 32, 8, 16384, 16384, 128),
        True,
        mask_mod=documents(np.arange(len(_DOCUMENTS)).repeat(_DOCUMENTS)),
    ),
    _model(
        "Llama, chunked prefill with decoding",
        (1, 32, 8, int(_MIXED_QUERIES[-1]), int(_MIXED_KEYS[-1]), 128),
        True,
        cu_seqlens_q=_MIXED_QUERIES,
        cu_seqlens_k=_MIXED_KEYS,
    ),
    *(_model("speculative decoding", (8, 32, 8, queries, 8192, 128), True) for queries in (2, 8, 16, 32, 64)),
    _model("speculative decoding", (1, 32, 8, 64, 32768, 128), True),
    _model("gpt-oss", (2, 64, 8, 8192, 8192, 64), True),
    _model("gpt-oss, window of 128", (2, 64, 8, 8192, 8192, 64), True, window=(127, 0)),
    _model("Gemma 2, softcap", (2, 16, 8, 8192, 8192, 256), True, softcap=50.0),
    _model("Gemma 3, window of 1024", (2, 16, 8, 8192, 8192, 256), True, window=(1023, 0)),
    _model("BERT", (256, 12, 12, 128, 128, 64), False),
    _model("BERT, padded", (64, 12, 12, 512, 512, 64), False, mask=_BERT_MASK),
    _model("ViT", (256, 12, 12, 197, 197, 64), False),
    _model("diffusion, text", (16, 10, 10, 4096, 77, 64), False),
    _model("diffusion, video", (1, 4, 4, 102400, 102400, 128), False),
    _model("Swin", (8192, 4, 4, 49, 49, 32), False, Extras(("bias",), bias=True)),
    _model("AlphaFold", (384, 4, 4, 384, 384, 32), False, Extras(("a learned bias",), bias=True, wrt=("bias",))),
]
