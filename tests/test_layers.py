"""The transformer's layers against float64 formulas."""

import copy

import ml_dtypes
import numpy as np
import pytest
import scipy
from helpers import BF16, F16, F32, F64, assert_same_bits

from attnkit import nn
from attnkit.cpu import parallel

every_dtype = pytest.mark.parametrize("dtype", [F64, F32, F16, BF16], ids=str)


def normal(dtype, *shapes, scale=1.0):
    generator = np.random.default_rng(0)
    return [(scale * generator.standard_normal(shape)).astype(dtype) for shape in shapes]


def assert_near(found, wanted, dtype, eps=4):
    assert (found.dtype, found.shape) == (dtype, wanted.shape)
    allowed = eps * float(ml_dtypes.finfo(dtype).eps) * np.abs(wanted).max()
    assert np.abs(found.astype(float) - wanted).max() <= allowed


def true_gelu(x, form):
    return x * (
        scipy.special.ndtr(x) if form == "exact" else scipy.special.expit((8 / np.pi) ** 0.5 * (x + 0.044715 * x**3))
    )


@every_dtype
@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("width", [2, 7, 64, 100, 768, 2049])
def test_layer_norm(dtype, width, plain):
    x, residual, weight, bias = normal(dtype, (3, 50, width), (3, 50, width), width, width)
    layer = nn.LayerNorm(weight, bias, eps=0.1, plain=plain)

    def truth(total):
        return (total - total.mean(-1, keepdims=True)) / (total.var(-1, keepdims=True) + 0.1) ** 0.5 * weight + bias

    assert_near(layer(x[:, ::-2]), truth(x[:, ::-2].astype(float)), dtype)
    out, total = layer(x, residual)
    assert_near(out, truth(x.astype(float) + residual.astype(float)), dtype)
    assert_near(total, x.astype(float) + residual.astype(float), dtype, 1)


@pytest.mark.parametrize("mean", [1e3, -1e6, 1e7])
def test_layer_norm_with_a_large_mean(mean):
    x = (normal(F64, (5, 1000))[0] + mean).astype(F32)
    wanted = scipy.stats.zscore(x.astype(float), axis=-1)
    assert_near(nn.LayerNorm(np.ones(1000, F32), np.zeros(1000, F32), eps=1e-12)(x), wanted, F32)


@every_dtype
@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(
    ("rows", "width", "hidden", "form"), [(1, 1, 1, "tanh"), (9, 33, 130, "exact"), (389, 300, 64, "tanh")]
)
def test_mlp(dtype, rows, width, hidden, form, plain):
    x, *weights = normal(dtype, (rows, width), (width, hidden), hidden, (hidden, width), width, scale=0.3)
    first, first_bias, second, second_bias = (each.astype(float) for each in weights)
    wanted = true_gelu(x.astype(float) @ first + first_bias, form) @ second + second_bias
    assert_near(nn.MLP(*weights, gelu=form, plain=plain)(x), wanted, dtype, 8)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("form", ["tanh", "exact"])
def test_gelu_over_its_whole_range(dtype, form):
    layer = nn.MLP(*(np.full(shape, value, dtype) for shape, value in [((1, 1), 1), (1, 0)] * 2), gelu=form)
    x = np.concatenate([np.linspace(-45, 45, 20001), [1e-20, -1e-20, 1e30, -1e30]]).astype(dtype)
    errors = np.abs(layer(x[:, None])[:, 0] - true_gelu(x.astype(float), form))
    assert (errors <= 4 * np.finfo(dtype).eps * np.minimum(np.abs(x), np.maximum(x, 1))).all()
    found = layer(np.array([[np.inf], [np.nan], [0]], dtype))[:, 0]
    np.testing.assert_array_equal(found, [np.inf, np.nan, 0])


def test_a_rows_bits_depend_on_neither_its_batch_nor_the_threads(monkeypatch):
    x, *weights = normal(F32, (203, 200), (200, 300), 300, (300, 200), 200)
    layer = nn.MLP(*weights)
    whole = layer(x)
    weights[0][...] = 0  # the layer has its own copy
    monkeypatch.setattr(parallel, "default_threads", lambda: 5)
    assert_same_bits(layer(x), whole)
    assert_same_bits(copy.deepcopy(layer)(x[7]), whole[7])
    assert layer(x[:0]).shape == (0, 200)


ONES = np.ones(4, F32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.LayerNorm(ONES, ONES[:3]), ValueError, r"bias must have shape \(4,\)"),
        (lambda: nn.LayerNorm(ONES, ONES, eps=0), ValueError, "eps must be above 0"),
        (lambda: nn.LayerNorm(ONES, ONES)(np.ones((4, 3), F32)), ValueError, r"x must have shape \(..., 4\)"),
        (lambda: nn.LayerNorm(ONES, ONES)(np.ones(4)), TypeError, "dtype of the layer, float32"),
        (lambda: nn.LayerNorm(ONES, ONES)(np.ones((2, 4), F32), ONES), ValueError, "residual must have shape"),
        (lambda: nn.MLP(ONES, ONES, ONES, ONES), ValueError, "weight_in must be a matrix"),
        (lambda: nn.MLP(*normal(F32, (4, 8), 8, (4, 8), 4)), ValueError, r"weight_out must have shape \(8, 4\)"),
        (lambda: nn.MLP(*normal(F32, (4, 8), 8, (8, 4), 4), gelu="relu"), ValueError, "'tanh' or 'exact'"),
        (lambda: nn.MultiHeadAttention(*normal(F32, (4, 12), 12, (4, 4), 4), heads=3), ValueError, "must divide"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
