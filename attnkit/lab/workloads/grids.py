"""The fixed sets of workloads behind `--grid` and `--decode`."""

from typing import Any

import numpy as np

from attnkit.device.formats import BFLOAT16, DTYPES
from attnkit.gallery import documents, sliding_window
from attnkit.lab.workloads.cached import Cached
from attnkit.lab.workloads.extras import NO_EXTRAS, Extras, alibi_slopes
from attnkit.lab.workloads.models import MODELS
from attnkit.lab.workloads.specs import Workload
from attnkit.variants.table import table
from attnkit.verify.cases import Shape


def _square(batch: int, heads: int, length: int, dim: int) -> Shape:
    return Shape(batch, heads, heads, length, length, dim, dim)


_VARIANT_SHAPE = _square(2, 16, 8192, 128)
_PACKED_LENGTHS = (1400, 8192, 256, 3000, 512, 2000, 1024)
_SLOPES = table(alibi_slopes(_VARIANT_SHAPE.heads))
_FUNCTIONS: dict[str, dict[str, Any]] = {
    "sliding window of 1024": {"mask_mod": sliding_window(1024)},
    "documents of 1500": {"mask_mod": documents(np.arange(_VARIANT_SHAPE.q_len) // 1500)},
    "ALiBi function": {"score_mod": lambda score, b, h, q_pos, kv_pos: score - _SLOPES[h] * abs(q_pos - kv_pos)},
    "softcap function": {"score_mod": lambda score, b, h, q_pos, kv_pos: 30 * np.tanh(score / 30)},
}

_BY_DISTANCE = table(np.random.default_rng(0).standard_normal((_VARIANT_SHAPE.heads, 2 * _VARIANT_SHAPE.q_len), "f4"))
_LINEAR = Extras().plus("linear function", score_mod=lambda score, b, h, q_pos, kv_pos: score + (kv_pos - q_pos) / 512)
_LEARNED_TABLE = Extras(wrt=(_BY_DISTANCE,)).plus(
    "a learned table by distance",
    score_mod=lambda score, b, h, q_pos, kv_pos: score + _BY_DISTANCE[h, q_pos - kv_pos + _VARIANT_SHAPE.q_len],
)


def _filled(length: int, dim: int, **changes: int) -> Shape:
    """A shape with about 16384 tokens, whose heads together are about 2048 wide."""
    return _square(16384 // length, 2048 // dim, length, dim)._replace(**changes)


_BLHD = Extras().plus(layout="blhd")
_ODD_DIMS = _filled(4096, 80), _filled(4096, 96), _filled(4096, 192, v_dim=128)
_GROUPED = _filled(4096, 128, heads=32, kv_heads=8)
_ODD_SHAPES = [  # each with `causal`
    *((_filled(length, dim), False) for length in (197, 577, 1500, 3000) for dim in (64, 128)),
    *((_filled(length, 128), True) for length in (1500, 3000)),
    *((_filled(4096, dim, kv_len=77), False) for dim in (64, 128)),
    *((shape, causal) for shape in (*_ODD_DIMS, _GROUPED) for causal in (False, True)),
]

_LONG_GROUPED, _LATENT_PREFILL = Shape(1, 64, 4, 65536, 65536, 128, 128), Shape(1, 128, 1, 4096, 16384, 576, 512)
_FORKS = Cached(shared_keys=16384)
_WINDOW_AND_SINKS = Extras().plus("window of 1024, sinks", window=(1023, 0), sinks=np.zeros(8, np.float32))


def _latent(device: str, batch: int, heads: int, keys: int, cached: Cached | None = None) -> Workload:
    """One query for each head, on one latent row for each token."""
    dtype, shape = BFLOAT16 if device == "gpu" else DTYPES["float32"], Shape(batch, heads, 1, 1, keys, 576, 512)
    return Workload(device, dtype, shape, False, rotates=True, cached=cached, latent=True)


GRIDS = {
    "cpu": [
        Workload("cpu", DTYPES["float32"], _square(1, heads, length, dim), causal)
        for heads, length, dim in ((8, 512, 64), (8, 2048, 64), (8, 2048, 128), (4, 4096, 128))
        for causal in (False, True)
    ],
    "gpu": [
        Workload("gpu", BFLOAT16, _filled(length, dim), causal)
        for dim in (64, 128, 256)
        for causal in (False, True)
        for length in (1024, 4096, 16384)
    ],
    "fp8": [
        Workload("gpu", BFLOAT16, _square(max(1, 16384 // length), 2048 // dim, length, dim), causal)
        for dim in (64, 128, 256)
        for causal in (False, True)
        for length in (1024, 2048, 4096, 16384, 32768)
    ],
    "odd": [
        *(Workload("gpu", BFLOAT16, shape, causal) for shape, causal in _ODD_SHAPES),
        *(Workload("gpu", BFLOAT16, _filled(4096, 128), causal, _BLHD) for causal in (False, True)),
    ],
    "variants": [
        *(Workload("gpu", BFLOAT16, _VARIANT_SHAPE, True, Extras().plus(x, **its)) for x, its in _FUNCTIONS.items()),
        Workload("gpu", BFLOAT16, _VARIANT_SHAPE, False, Extras(("bias",), bias=True)),
        Workload("gpu", BFLOAT16, _VARIANT_SHAPE, False, Extras().plus("dropout 0.1", dropout=0.1, seed=0)),
        Workload("gpu", BFLOAT16, _square(1, 16, 16384, 128), True, Extras().packed(_PACKED_LENGTHS)),
        Workload("gpu", BFLOAT16, _square(4, 16, 4096, 128), True),  # dense, to compare with the packed ones
    ],
    "scores": [
        Workload("gpu", BFLOAT16, _VARIANT_SHAPE, False, extras)
        for extras in (_LINEAR, Extras(("a learned bias",), bias=True, wrt=("bias",)), _LEARNED_TABLE)
    ],
    "models": MODELS,
    "cache": [
        *(
            Workload("gpu", BFLOAT16, _square(4, 16, 4096, 128), True, cached=cached)
            for cached in (None, Cached(), Cached(page_size=1), Cached(quantized=True))
        ),
        *(
            Workload("gpu", BFLOAT16, Shape(64, 32, 8, 1, 16640, 128, 128), False, extras, rotates=True, cached=_FORKS)
            for extras in (NO_EXTRAS, Extras().plus("each read apart", q_offset=16639))
        ),
    ],
    "wide": [
        Workload("gpu", BFLOAT16, _square(1, 8, length, 512), causal, extras)
        for causal, extras in ((False, NO_EXTRAS), (True, NO_EXTRAS), (True, _WINDOW_AND_SINKS))
        for length in (8192, 16384)
    ],
    "latent": [
        *(_latent("gpu", *sizes, Cached(is_latent=True, page_size=64)) for sizes in ((64, 128, 4096), (64, 16, 8192))),
        *(_latent("gpu", *sizes) for sizes in ((64, 128, 4096), (64, 16, 8192), (1, 128, 32768))),
    ],
    "sparse": [  # each is followed by the dense call to compare it with, if it has one
        Workload("gpu", BFLOAT16, _square(1, 16, 16384, 128), False, NO_EXTRAS.sparse((128, 128), 16)),
        Workload("gpu", BFLOAT16, _square(1, 16, 16384, 128), False),
        Workload("gpu", BFLOAT16, _LONG_GROUPED, True, NO_EXTRAS.sparse((1, 64), 16)),
        Workload("gpu", BFLOAT16, _LONG_GROUPED, True),
        Workload("gpu", BFLOAT16, _LATENT_PREFILL, False, NO_EXTRAS.sparse((1, 1), 2048), latent=True),
        Workload("gpu", BFLOAT16, _square(4, 16, 4096, 128), False, Extras(("a causal mask array",), causal_mask=True)),
        Workload("gpu", BFLOAT16, _square(4, 16, 4096, 128), True),
    ],
    "sparse_cpu": [
        Workload("cpu", DTYPES["float32"], shape, False, extras)
        for shape, block in ((_square(1, 4, 8192, 128), (128, 128)), (Shape(1, 32, 2, 4096, 4096, 64, 64), (1, 64)))
        for extras in (NO_EXTRAS.sparse(block, 8), NO_EXTRAS)
    ],
    "wide_cpu": [
        *(Workload("cpu", DTYPES["float32"], _square(1, 8, 2048, 512), causal) for causal in (False, True)),
        *(_latent("cpu", *sizes) for sizes in ((4, 128, 4096), (4, 16, 8192))),
    ],
}


def _decoding(device: str, batch: int, keys: int, cached: Cached | None = None) -> Workload:
    """One query for each of 32 heads, on 8 key heads."""
    dtype = BFLOAT16 if device == "gpu" else DTYPES["float32"]
    return Workload(device, dtype, Shape(batch, 32, 8, 1, keys, 128, 128), False, rotates=True, cached=cached)


DECODE = {
    "cpu": [_decoding("cpu", 1, 8192), _decoding("cpu", 4, 2048)],
    "gpu": [
        *(
            _decoding("gpu", batch, keys, cached)
            for batch, keys in ((1, 131072), (16, 8192), (128, 2048))
            for cached in (None, Cached(), Cached(quantized=True))
        ),
        _decoding("gpu", 64, 65536, Cached(lengths=(65536, *[1024] * 63))),
        _decoding("gpu", 64, 2032, Cached()),  # the same bytes, spread evenly
    ],
}
