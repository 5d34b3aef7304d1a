"""Trials for the kernels that compute something other than plain attention, or that need odd inputs."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

import attnkit
from attnkit import lab
from attnkit.verify import accuracy, gradients
from attnkit.verify.accuracy import Verdict
from course.excerpts import read
from course.marking import Marks, mark
from course.quantizing import int8_attention, relative_error


def mark_sums(code: str) -> Marks:
    """compensated_sum.cu, on sums so long that plain float32 additions drift."""
    return mark("compensated_sum.cu", code, trials=_long_sums)


def mark_window(code: str) -> Marks:
    """sliding_window.cu, against `attention` with the same window. Each tile that it visits costs two barriers."""
    return mark("sliding_window.cu", code, trials=_windows, at_most=["barriers"])


def mark_gradients(code: str) -> Marks:
    """key_gradients.cu, by the gradients of k and v."""
    return mark("key_gradients.cu", code, trials=_key_gradients)


def mark_gather(code: str) -> Marks:
    """gather_keys.cu, against `attention` with the kernel's own lists as `indices`."""
    return mark("gather_keys.cu", code, trials=_listed_keys, at_most=["sectors"])


def mark_int8(code: str) -> Marks:
    """int8_scores.cu, whose relative RMS error may be a quarter more than that of the same steps in NumPy."""
    return mark("int8_scores.cu", code, trials=_hard_to_quantize)


def _long_sums(stage: lab.Stage) -> Iterator[tuple[str, Verdict]]:
    q, k, v = (x[:, :1] for x in _normal(1, 4096))
    yield "50 random keys", _forward(stage, q, k[..., :50, :], v[..., :50, :])
    # Equal terms all round the same way, so their errors add up.
    k, v = np.zeros_like(k), v[..., :1, :].repeat(4096, axis=2)
    yield "4,096 equal keys and values", _forward(stage, q, k, v)
    k[..., -1, :] = 3 * q[..., 0, :]
    yield "a long sum whose last score is far the largest", _forward(stage, q, k, v)


def _windows(stage: lab.Stage) -> Iterator[tuple[str, Verdict]]:
    # With 17 keys a tile is just missed, and with 18 just one of its pairs is visible.
    for keys in (17, 18):
        sized = attnkit.stage(stage, window_keys=keys)
        yield f"a window of {keys} keys", _forward(sized, *_normal(96, 96), window=(keys - 1, 0))


def _key_gradients(stage: lab.Stage) -> Iterator[tuple[str, Verdict]]:
    for queries, keys, causal in [(12, 9, False), (7, 12, True), (12, 7, True)]:
        q, k, v = _normal(queries, keys)
        d_out = np.random.default_rng(1).standard_normal(q.shape, np.float32)
        found = attnkit.attention_vjp(q, k, v, causal=causal, stage=stage)[1](d_out)
        expected = gradients.expect(d_out, q, k, v, causal=causal)
        for name in "kv":
            case = f"`d_{name}` with {queries} queries and {keys} keys" + (", causal" if causal else "")
            yield case, expected[name].judge(getattr(found, name))


def _listed_keys(stage: lab.Stage) -> Iterator[tuple[str, Verdict]]:
    (braces,) = re.findall(r"\{\{.*\}\}", read("gather_keys.cu")[1])
    indices = np.array(json.loads(braces.replace("{", "[").replace("}", "]")))
    for keys in (100, 98):
        yield f"{keys} keys", _forward(stage, *_normal(64, keys), indices=indices, index_block=(32, 4))


def _hard_to_quantize(stage: lab.Stage) -> Iterator[tuple[str, Verdict]]:
    q, k, v = _normal(16, 48)
    q = q / 2  # so that many keys share the weight, and the errors' RMS is steady
    cases = {
        "ordinary numbers": (q, k),
        "tiny queries and huge keys": (q / 1000, k * 1000),
        "keys that share an offset": (q, k + 30 * _normal(1, 1)[1]),
        "a query of zeros": (q * (np.arange(16) > 0)[:, None], k),
    }
    for name, (q, k) in cases.items():
        truth = attnkit.reference.attention(q, k, v)
        found, model = attnkit.attention(q, k, v, stage=stage), int8_attention(q, k - k.mean(-2, keepdims=True), v)
        yield name, Verdict(relative_error(found, truth), 1.25 * relative_error(model, truth))


def _normal(queries: int, keys: int) -> list[np.ndarray]:
    """q, k and v of two heads, at dim 32."""
    generator = np.random.default_rng(0)
    return [generator.standard_normal((1, 2, rows, 32), np.float32) for rows in (queries, keys, keys)]


def _forward(stage: lab.Stage, q: np.ndarray, k: np.ndarray, v: np.ndarray, **built_in: Any) -> Verdict:
    """Judges a kernel that has some options of `attention` built in."""
    return accuracy.expect(q, k, v, **built_in)[0].judge(attnkit.attention(q, k, v, stage=stage))
