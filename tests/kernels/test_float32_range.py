"""float32 keeps its precision at any magnitude, also where tensor cores work on float16 parts of it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.asserts import assert_accurate, assert_accurate_gradients, assert_same_bits, require, run
from support.inputs import host, on
from support.params import F32, stage_dtype_params

import attnkit
from attnkit.gpu import flash
from attnkit.verify import accuracy
from attnkit.verify.cases import Shape

SHAPE = Shape(1, 2, 1, 150, 210, 64, 64)
MMA = attnkit.stage("gpu.mma")
every_stage = pytest.mark.parametrize(("stage", "dtype"), stage_dtype_params(dtypes=[F32]))

# Factors on q, k and v.
MAGNITUDES = [
    (1, 1, 1),
    (1e5, 1e-5, 1e5),  # past float16
    (1e-6, 1e6, 1e-6),
    (1e36, 1e-36, 1e35),
    (1e-36, 1e36, 1e-35),
    (1e-25, 1e-25, 1),
    (1e3, 1e3, 1),
    (0, 0, 1),
    (1, 1, 0),
]


def scaled(factors, shape=SHAPE):
    return [(x * factor).astype(F32) for x, factor in zip(shape.random_inputs(F32), factors, strict=True)]


def spread(decades, *shape):
    return 10.0 ** np.random.default_rng(1).uniform(-decades, decades, shape)


@every_stage
@pytest.mark.parametrize("factors", MAGNITUDES, ids=str)
def test_whole_arrays_of_any_magnitude(stage, dtype, factors):
    assert_accurate(stage, *scaled(factors), causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("factors", [(1e36, 1e-36, 1), *MAGNITUDES[:3], *MAGNITUDES[4:], (1, 1, 1e-36)], ids=str)
def test_gradients_of_any_magnitude(factors):
    assert_accurate_gradients(MMA, *scaled(factors), causal=True)


@every_stage
@pytest.mark.parametrize("decades", [2, 3, 5, 15, 30])
def test_channels_that_are_large_in_q_and_small_in_k(stage, dtype, decades):
    channels = spread(decades, SHAPE.dim)
    assert_accurate(stage, *scaled((channels, 1 / channels, 1)))


@every_stage
@pytest.mark.parametrize("decades", [2, 4, 6, 30])
def test_each_column_of_v_is_right_by_itself(stage, dtype, decades):
    q, k, v = scaled((1, 1, spread(decades, SHAPE.v_dim)))
    out, _ = run(stage, q, k, v)
    for column in range(0, SHAPE.v_dim, 7):
        assert accuracy.expect(q, k, v[..., [column]])[0].judge(out[..., [column]]).passed


@every_stage
@pytest.mark.parametrize("size", [1e4, 1e8, 1e12, 1e30])
@pytest.mark.parametrize("array", range(3), ids=list("qkv"))
def test_a_huge_last_token_does_not_blur_the_rows_before_it(stage, dtype, array, size):
    inputs = Shape(1, 1, 1, 100, 100, 64, 64).random_inputs(dtype)
    expected, _ = accuracy.expect(*(x[:, :, :-1] for x in inputs), causal=True)
    inputs[array][:, :, -1] *= size
    assert expected.judge(run(stage, *inputs, causal=True)[0][:, :, :-1]).passed


@every_stage
@pytest.mark.parametrize("gap", [10, 20, 30, 45, 70])
def test_tiny_weights_on_the_only_values(stage, dtype, gap):
    q, k, v = SHAPE.random_inputs(dtype)
    q[..., 0], k[..., 0] = 8, 0
    k[..., 3, 0], v[..., 3, :] = gap, 0
    assert_accurate(stage, q, k, v)


@pytest.mark.gpu
@given(data=st.data())
def test_random_magnitudes_along_any_axis(data):
    def factors(rows):
        shape = data.draw(st.sampled_from([(), (64,), (rows, 1), (rows, 64)]))
        return spread(data.draw(st.integers(0, 7)), *shape)

    traded, size = (10.0 ** data.draw(st.integers(-25, 25)) for _ in range(2))
    channels = factors(1)
    inputs = scaled((traded * channels, 1 / (traded * channels), size * factors(SHAPE.kv_len)))
    assert_accurate(MMA, *inputs, causal=data.draw(st.booleans()))


@pytest.fixture
def rows_left_to_ordinary_cores(monkeypatch):
    """Runs gpu.mma without its second kernel."""
    require(MMA)
    monkeypatch.setattr(flash.Forward, "launch", lambda *arguments: None)
    return lambda *inputs, **options: np.isnan(run(MMA, *inputs, **options)[0][..., 0])


@pytest.mark.gpu
@pytest.mark.parametrize("factors", [*MAGNITUDES, (30, 1, 7e37), (1, 1, np.arange(64) % 2)], ids=str)
def test_tensor_cores_cover_the_whole_range(rows_left_to_ordinary_cores, factors):
    assert not rows_left_to_ordinary_cores(*scaled(factors), causal=True, q_offset=-5).any()


@pytest.mark.gpu
@pytest.mark.parametrize("q_size", [0.01, 1, 30])
def test_tensor_cores_cover_long_sequences(rows_left_to_ordinary_cores, q_size):
    assert not rows_left_to_ordinary_cores(*scaled((q_size, 1, 1), SHAPE._replace(kv_len=2**17))).any()


@pytest.mark.gpu
def test_only_the_head_with_too_wide_a_spread_is_left(rows_left_to_ordinary_cores):
    q, k, v = SHAPE._replace(kv_heads=2).random_inputs(F32)
    q[0, 1, :, 0], k[0, 1, :, 0] = 1e20, 1e-20
    assert rows_left_to_ordinary_cores(q, k, v).mean(-1).tolist() == [[0, 1]]


@pytest.mark.gpu
def test_a_sequence_that_is_done_again_leaves_the_bits_of_the_others():
    require(MMA)
    q, k, v = on("gpu", *SHAPE._replace(batch=2).random_inputs(F32))
    v[1, ..., 0] *= 1e-20
    together = host(attnkit.attention(q, k, v, stage=MMA))
    assert_same_bits(together[:1], attnkit.attention(q[:1], k[:1], v[:1], stage=MMA))
    assert_same_bits(together[1:], attnkit.attention(q[1:], k[1:], v[1:], stage="gpu.flash"))
