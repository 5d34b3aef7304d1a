"""The transformer's layers against float64 formulas."""

import copy

import ml_dtypes
import numpy as np
import pytest
import scipy
from support.asserts import assert_same_bits
from support.inputs import VIEWS, host, on
from support.params import BF16, F16, F32, F64, both_devices

from attnkit import nn
from attnkit.cpu import parallel
from attnkit.device import cuda_runtime
from attnkit.gpu.layers import linear
from attnkit.nn.layers.vocabulary import Vocabulary

every_dtype = pytest.mark.parametrize("dtype", [F64, F32, F16, BF16], ids=str)


def normal(dtype, *shapes, scale=1.0):
    generator = np.random.default_rng(0)
    return [(scale * generator.standard_normal(shape)).astype(dtype) for shape in shapes]


def assert_near(found, wanted, dtype, eps=4):
    assert (found.dtype, found.shape) == (dtype, wanted.shape)
    allowed = eps * float(ml_dtypes.finfo(dtype).eps) * np.abs(wanted).max()
    assert np.abs(host(found).astype(float) - wanted).max() <= allowed


def true_gelu(x, form):
    return x * (
        scipy.special.ndtr(x) if form == "exact" else scipy.special.expit((8 / np.pi) ** 0.5 * (x + 0.044715 * x**3))
    )


@both_devices
@every_dtype
@pytest.mark.parametrize("width", [7, 100, 2056])
def test_embeddings_are_the_tables_rows(device, dtype, width):
    tokens, places = normal(dtype, (33, width), (9, width))
    ids, positions = np.array([[32, 0], [5, 5], [0, 17]]).T, np.array([[8, 0, 1], [3, 4, 5]])
    weight, table, *indices = on(device, tokens.T, places, ids, positions)
    for given, wanted in [
        ((None, None), [tokens[ids]]),
        ((table, None), [tokens[ids], places[[[0, 1, 2]] * 2]]),
        ((table, indices[1]), [tokens[ids], places[positions]]),
    ]:
        found = [host(x) for x in Vocabulary(weight).embed(indices[0], *given) if x is not None]
        assert np.array(found, float).tolist() == np.array(wanted, float).tolist()


@both_devices
@every_dtype
@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("width", [2, 7, 64, 100, 768, 2049, 9000])
def test_layer_norm(device, dtype, width, plain):
    x, residual, weight, bias = normal(dtype, (3, 50, width), (3, 50, width), width, width)
    layer = nn.LayerNorm(*on(device, weight, bias), eps=0.1, plain=plain)

    def truth(total):
        return (total - total.mean(-1, keepdims=True)) / (total.var(-1, keepdims=True) + 0.1) ** 0.5 * weight + bias

    assert_near(layer(on(device, x)[0][:, ::-2]), truth(x[:, ::-2].astype(float)), dtype)
    out, total = layer(*on(device, x, residual))
    assert_near(out, truth(x.astype(float) + residual.astype(float)), dtype)
    assert_near(total, x.astype(float) + residual.astype(float), dtype, 1)


@both_devices
@pytest.mark.parametrize("mean", [1e3, -1e6, 1e7])
def test_layer_norm_with_a_large_mean(device, mean):
    x = (normal(F64, (5, 1000))[0] + mean).astype(F32)
    wanted = scipy.stats.zscore(x.astype(float), axis=-1)
    layer = nn.LayerNorm(*on(device, np.ones(1000, F32), np.zeros(1000, F32)), eps=1e-12)
    assert_near(layer(*on(device, x)), wanted, F32)


@both_devices
@every_dtype
@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(
    ("rows", "width", "hidden", "form"), [(1, 1, 1, "tanh"), (9, 33, 130, "exact"), (389, 300, 64, "tanh")]
)
def test_mlp(device, dtype, rows, width, hidden, form, plain):
    assert_mlp_is_right(device, dtype, rows, width, hidden, form, plain)


def assert_mlp_is_right(device, dtype, rows, width, hidden, form="tanh", plain=False):
    x, *weights = normal(dtype, (rows, width), (width, hidden), hidden, (hidden, width), width, scale=0.3)
    first, first_bias, second, second_bias = (each.astype(float) for each in weights)
    wanted = true_gelu(x.astype(float) @ first + first_bias, form) @ second + second_bias
    layer = nn.MLP(*on(device, *weights), gelu=form, plain=plain)
    assert_near(layer(*on(device, x)), wanted, dtype, 8 if dtype.itemsize > 2 else 2)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("rows", [2, 3, 8, 128, 129, 2200, 9001])
def test_each_tile_and_several_waves_of_the_gpus_products(dtype, rows):
    assert_mlp_is_right("gpu", dtype, rows, 328, 1304)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_16_bit_products_without_hopper(dtype, monkeypatch):
    monkeypatch.setattr(linear, "suits_hopper", lambda dtype, gpu: False)
    assert_mlp_is_right("gpu", dtype, 389, 300, 4099)


@both_devices
@pytest.mark.parametrize("view", VIEWS)
def test_any_view_gives_the_same_bits(device, view):
    x, *weights = on(device, *normal(F16, (2, 3, 5, 64), (64, 24), 24, (24, 64), 64))
    for layer in (nn.MLP(*weights), nn.LayerNorm(weights[3], weights[3])):
        assert_same_bits(layer(VIEWS[view](x)), layer(x))
        assert layer(x[:0]).shape == (0, 3, 5, 64)


@pytest.mark.gpu
def test_layers_past_2_to_the_31_elements():
    cupy = cuda_runtime.cupy()
    if cupy.cuda.Device().mem_info[0] < 2**34:
        pytest.skip("it needs 16 GB free")
    tail, *weights = on("gpu", *normal(F16, (300, 256), (256, 8), 8, (8, 256), 256))
    x = cupy.zeros((2**23 + 300, 256), F16)
    x[-300:] = tail
    for layer in (nn.MLP(*weights), nn.LayerNorm(weights[3], weights[3])):
        assert_same_bits(layer(x)[-300:], layer(tail))


@pytest.mark.gpu
def test_a_layer_takes_arrays_on_its_own_device():
    with pytest.raises(ValueError, match=r"x must be on GPU \d, like the layer; it is on the CPU"):
        nn.LayerNorm(*on("gpu", ONES, ONES))(ONES)


@both_devices
@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("form", ["tanh", "exact"])
def test_gelu_over_its_whole_range(device, dtype, form):
    weights = on(device, *(np.full(shape, value, dtype) for shape, value in [((1, 1), 1), (1, 0)] * 2))

    def layer(x):
        return host(nn.MLP(*weights, gelu=form)(*on(device, x)))

    x = np.concatenate([np.linspace(-45, 45, 20001), [1e-20, -1e-20, 1e30, -1e30]]).astype(dtype)
    errors = np.abs(layer(x[:, None])[:, 0] - true_gelu(x.astype(float), form))
    assert (errors <= 4 * np.finfo(dtype).eps * np.minimum(np.abs(x), np.maximum(x, 1))).all()
    found = layer(np.array([[np.inf], [np.nan], [0]], dtype))[:, 0]
    np.testing.assert_array_equal(found, [np.inf, np.nan, 0])


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("hidden", [300, 768, 1700])  # from 768 inputs, a lone row is read in several places at once
def test_a_rows_bits_depend_on_neither_its_batch_nor_the_threads(monkeypatch, dtype, hidden):
    x, *weights = normal(dtype, (203, 200), (200, hidden), hidden, (hidden, 200), 200)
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
