"""Stage x dtype x shape x option, under the accuracy rule."""

import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.asserts import assert_accurate, assert_meets, require, run
from support.params import F16, F32, TENSOR_CORE_STAGES, every_stage, every_stage_and_dtype

import attnkit
from attnkit.verify.cases import OPTIONS, SHAPES, Shape
from attnkit.verify.rules import rule


@functools.lru_cache(maxsize=8)
def case(shape, option, dtype, is_approximate):
    options = OPTIONS[option](shape)
    inputs = shape.random_inputs(dtype, options.get("layout", "bhld"))
    return inputs, options, rule(is_approximate).expect(*inputs, **options)


@every_stage_and_dtype
@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_matrix(stage, dtype, shape, option):
    require(stage)
    inputs, options, expected = case(shape, option, dtype, stage.is_approximate)
    if shape.dim > 256 and (stage.is_approximate or (stage.name in TENSOR_CORE_STAGES and dtype == F32)):
        able = "hopper" if stage.is_approximate else "flash"
        with pytest.raises(attnkit.UnsupportedError, match=rf"up to 256.*Stages that can: gpu\.{able}"):
            run(stage, *inputs, **options)
    else:
        assert_meets(expected, run(stage, *inputs, **options))


@pytest.mark.slow
@every_stage
@given(data=st.data())
def test_random_lengths_heads_and_offsets(stage, dtype, data):
    batch, kv_heads, group = (data.draw(st.integers(1, 3)) for _ in range(3))
    q_len, kv_len = (data.draw(st.integers(1, 420)) for _ in range(2))
    # On the GPU each new dim is a new kernel.
    dims = st.integers(1, 70) if stage.device == "cpu" else st.shared(st.sampled_from([64, 128]), key="dim")
    shape = Shape(batch, kv_heads * group, kv_heads, q_len, kv_len, data.draw(dims), data.draw(dims))
    offsets = st.integers(-300, 300) | st.lists(st.integers(-300, 300), min_size=batch, max_size=batch)
    options = {"q_offset": data.draw(st.none() | offsets), "kv_offset": data.draw(offsets)}
    assert_accurate(stage, *shape.random_inputs(dtype), causal=data.draw(st.booleans()), **options)


def gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("cpu.blocked:block_q=1,block_kv=1", F32),
        ("cpu.blocked:block_q=7,block_kv=4096", F32),
        ("cpu.simd:block_q=1,block_kv=1", F32),
        ("cpu.simd:block_q=100,block_kv=7", F32),
        ("cpu.simd:block_q=4096,block_kv=4096", F32),
        ("cpu.parallel:threads=1", F32),
        ("cpu.parallel:threads=2,block_q=16", F32),
        ("cpu.parallel:threads=37,block_q=16", F32),
        gpu("gpu.tiled:tile=4", F32),
        gpu("gpu.tiled:tile=13", F32),
        gpu("gpu.tiled:tile=32", F32),
        gpu("gpu.flash:block_q=16,block_kv=16", F32),
        gpu("gpu.flash:block_q=64,block_kv=32", F32),
        gpu("gpu.flash:block_q=112,block_kv=48", F32),
        gpu("gpu.mma:block_q=64,block_kv=128", F16),
        gpu("gpu.mma:block_q=128,block_kv=48", F16),
        gpu("gpu.mma:block_q=64,block_kv=112", F32),
        gpu("gpu.mma:block_q=128,block_kv=16", F32),
        gpu("gpu.hopper:block_q=128,block_kv=176", F16),
        gpu("gpu.hopper:block_q=192,block_kv=32", F16),
    ],
    ids=str,
)
def test_settings(name, dtype, causal):
    assert_accurate(attnkit.stage(name), *Shape(2, 2, 1, 301, 333, 64, 48).random_inputs(dtype), causal=causal)
