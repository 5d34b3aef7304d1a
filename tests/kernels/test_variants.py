"""The options and the gallery, alone and in random combinations, on each kernel that takes them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.asserts import assert_accurate, assert_meets, assert_same_bits, expect, require, run
from support.inputs import host, on, random_call
from support.params import BF16, F16, F32, F64, every_variant_kernel, stage_dtype_params

import attnkit
from attnkit import gallery
from attnkit.dispatch import registry
from attnkit.verify.cases import VARIANTS, Shape

SHAPE = Shape(2, 4, 2, 270, 390, 64, 64)


def uniform(dtype, batch, q_len, kv_len):
    """Inputs whose result is the weights themselves."""
    q, k = (np.zeros((batch, 1, length, 64), dtype) for length in (q_len, kv_len))
    return q, k, np.broadcast_to(np.eye(kv_len, 64, dtype=dtype), k.shape).copy()


@every_variant_kernel
@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant(stage, dtype, name):
    assert_accurate(stage, *SHAPE.random_inputs(dtype), **VARIANTS[name](SHAPE))


@pytest.mark.parametrize(("stage", "dtype"), [p for p in stage_dtype_params() if p.values[0].takes_variants])
@pytest.mark.parametrize("dims", [(128, 128), (256, 256), (20, 100)], ids=str)
def test_everything_at_once(stage, dtype, dims):
    shape = Shape(2, 2, 1, 150, 210, *dims)
    assert_accurate(stage, *shape.random_inputs(dtype), **VARIANTS["everything"](shape))


@pytest.mark.slow
@every_variant_kernel
@pytest.mark.parametrize("part", range(4))
@settings(max_examples=4)
@given(data=st.data())
def test_random_combinations(stage, dtype, part, data):
    inputs, options = random_call(np.random.default_rng([part, data.draw(st.integers(0, 2**32))]), dtype)
    assert_accurate(stage, *inputs, **options)


@every_variant_kernel
def test_what_each_row_sees(stage, dtype):
    def seen(**options):
        out, _ = run(stage, *uniform(dtype, 2, 4, 6), **options)
        return [[np.flatnonzero(row).tolist() for row in rows] for rows in out[:, 0].astype(F32)]

    assert seen(window=(1, 2))[0] == [[1, 2, 3, 4], [2, 3, 4, 5], [3, 4, 5], [4, 5]]
    assert seen(window=(0, 0), q_offset=[0, 4]) == [[[0], [1], [2], [3]], [[4], [5], [], []]]
    assert seen(causal=True, q_lengths=[2, 3], kv_lengths=[3, 2]) == [
        [[0, 1], [0, 1, 2], [], []],
        [[], [0], [0, 1], []],
    ]


@every_variant_kernel
def test_a_mask_that_leaves_rows_empty(stage, dtype):
    mask = np.zeros((8, 8), bool)
    mask[:4, :4] = True
    out, lse = assert_accurate(stage, *Shape(1, 1, 1, 8, 8, 64, 64).random_inputs(dtype), mask=mask)
    assert (out[..., 4:, :] == 0).all()
    assert (lse[..., 4:] == -np.inf).all()


@every_variant_kernel
def test_a_bias_of_the_lowest_float32_gives_the_mean(stage, dtype):
    q, k, v = Shape(1, 1, 1, 70, 300, 64, 64).random_inputs(dtype)
    bias = np.zeros((70, 300), F32)
    bias[:, :150] = bias[5] = np.finfo(F32).min
    out, _ = run(stage, q, k, v, bias=bias)
    assert expect(stage, 0 * q[..., 5:6, :], k, v)[0].judge(out[..., 5:6, :]).passed
    assert expect(stage, q[..., 6:, :], k[..., 150:, :], v[..., 150:, :])[0].judge(out[..., 6:, :]).passed


@every_variant_kernel
@pytest.mark.parametrize("hidden_by", ["mask", "bias"])
def test_hidden_keys_stay_hidden_under_a_cap(stage, dtype, hidden_by):
    keep = np.arange(6) % 2 == 0
    options = {"mask": keep} if hidden_by == "mask" else {"bias": np.where(keep, 0, -np.inf).astype(F32)}
    out, _ = run(stage, *uniform(dtype, 1, 4, 6), softcap=2, score_mod=lambda s, *_: np.tanh(s), **options)
    assert ((out[..., :6] != 0) == keep).all()


@every_variant_kernel
def test_nan_in_the_padding_changes_no_bit(stage, dtype):
    def result(filler):
        q, k, v = SHAPE.random_inputs(dtype)
        bias = np.ones((2, 1, SHAPE.q_len, SHAPE.kv_len), BF16)
        q[0, :, 131:] = k[0, :, 257:] = v[0, :, 257:] = bias[0, :, 131:] = bias[0, ..., 257:] = filler
        q[1, :, 5:] = k[1] = v[1] = bias[1] = filler
        return run(stage, q, k, v, q_lengths=[131, 5], kv_lengths=[257, 0], bias=bias)

    for with_nan, with_huge, with_zeros in zip(result(np.nan), result(6e4), result(0), strict=True):
        assert_same_bits(with_nan, with_zeros)
        assert_same_bits(with_huge, with_zeros)


@every_variant_kernel
def test_a_packed_sequence_has_the_bits_that_it_has_alone(stage, dtype):
    q, k, v = (x[0] for x in SHAPE.random_inputs(dtype))
    alone, _ = run(
        stage, q[:, 9:200], k[:, 77:290], v[:, 77:290], cu_seqlens_q=[0, 191], cu_seqlens_k=[0, 213], causal=True
    )
    q[:, :9] = q[:, 200:] = k[:, :77] = v[:, :77] = k[:, 290:] = v[:, 290:] = np.nan
    out, lse = run(stage, q, k, v, cu_seqlens_q=[0, 0, 9, 200, 260], cu_seqlens_k=[0, 5, 77, 290, 290], causal=True)
    assert_same_bits(out[:, 9:200], alone)
    assert (out[:, 200:] == 0).all()  # a sequence with no keys, and then rows that belong to none
    assert (lse[:, 200:] == -np.inf).all()


@every_variant_kernel
def test_many_short_packed_sequences(stage, dtype):
    cu_seqlens = np.cumsum([0, *np.random.default_rng(0).integers(0, 40, 150)])
    inputs = [x[0] for x in Shape(1, 3, 1, cu_seqlens[-1], cu_seqlens[-1], 64, 64).random_inputs(dtype)]
    assert_accurate(stage, *inputs, cu_seqlens_q=cu_seqlens, cu_seqlens_k=cu_seqlens, causal=True)


@every_variant_kernel
@pytest.mark.parametrize("size", [100, 3000])
def test_hidden_tiles_are_never_read(stage, dtype, size):
    """A weight of 0 times NaN is NaN, so any tile that was visited would show."""
    q, k, v = Shape(1, 40, 1, 130, 20_000, 64, 64).random_inputs(dtype)
    ids = np.ones(20_000, int)
    ids[:size] = ids[9000 : 9000 + size] = ids[-400:] = 0
    expected = expect(stage, q[:, :1], k, v, mask_mod=gallery.documents(ids))
    v[:, :, size + 400 : 8600] = v[:, :, 9400 + size : -800] = np.nan
    out, lse = run(stage, q, k, v, mask_mod=gallery.documents(ids))
    assert_meets(expected, (out[:, :1], lse[:, :1]))
    assert np.isfinite(out.astype(F32)).all()


@every_variant_kernel
@pytest.mark.parametrize("shape", [(390,), (270, 1), (4, 1, 1), (2, 1, 270, 390)], ids=str)
def test_a_bias_and_a_mask_of_any_shape_and_strides(stage, dtype, shape):
    require(stage)
    generator = np.random.default_rng(0)
    bias, mask = on(stage.device, generator.standard_normal(shape).astype(F16), generator.random(shape) < 0.8)
    inputs = SHAPE.random_inputs(dtype)
    wanted, _ = assert_accurate(stage, *inputs, bias=bias, mask=mask)
    for view in (lambda x: x.T.copy().T, lambda x: x[..., ::-1].copy()[..., ::-1], host):
        assert_same_bits(run(stage, *inputs, bias=view(bias), mask=view(mask))[0], wanted)


@pytest.mark.parametrize("bias_dtype", [F64, F32, F16, BF16], ids=str)
@every_variant_kernel
def test_a_bias_of_any_dtype(stage, dtype, bias_dtype):
    bias = np.random.default_rng(0).standard_normal((4, 270, 391)).astype(bias_dtype)
    assert_accurate(stage, *SHAPE.random_inputs(dtype), bias=bias[..., 1:])


@every_variant_kernel
def test_a_row_with_no_key_has_its_sink_as_lse(stage, dtype):
    sinks = [-3.0, 0.0, -np.inf, 1e30]
    for kv_len, options in ((0, {}), (9, {"causal": True, "q_offset": -300}), (9, {"q_lengths": [0, 0]})):
        out, lse = run(stage, *SHAPE._replace(kv_len=kv_len).random_inputs(dtype), sinks=sinks, **options)
        assert (out == 0).all()
        assert (lse == np.float32(sinks)[:, None]).all()


@every_variant_kernel
def test_dropout_keeps_the_set_of_the_reference(stage, dtype):
    options = {"dropout": 0.3, "seed": 2**64 - 3, "causal": True, "kv_offset": [-7, 2**30]}
    inputs = uniform(dtype, 2, 130, 64)
    out, lse = run(stage, *inputs, **options)
    assert np.array_equal(out != 0, attnkit.reference.attention(*inputs, **options) != 0)
    assert_meets(expect(stage, *inputs, causal=True)[1:], [lse])


def kept_set(seed, dropout=0.25):
    q, v = np.zeros((3, 4, 256, 1)), np.broadcast_to(np.eye(256), (3, 4, 256, 256))
    return attnkit.attention(q, q, v, dropout=dropout, seed=seed) != 0


def test_dropout_is_even_and_uncorrelated():
    kept = kept_set(0)
    centred = (kept - 0.75) / np.sqrt(0.25 * 0.75)
    for axes in ((0, 1, 2, 3), (0, 1, 2), (0, 1, 3), (2, 3), (3,), (2,)):
        sums = centred.sum(axes)
        assert np.abs(sums).max() < 5.5 * np.sqrt(centred.size / sums.size)
    others = [np.roll(kept, shift, axis) for axis in range(4) for shift in (1, 2)]
    others += [np.roll(kept, 16, 3), np.roll(kept, (1, 1), (2, 3)), kept_set(1), kept_set(2**32)]
    for other in others:
        assert abs((centred * (other - 0.75)).sum()) < 4.5 * np.sqrt(centred.size * 0.25 * 0.75)
    between_rows = centred[0, 0] @ centred[0, 0].T - 256 * np.eye(256)
    assert between_rows.std() == pytest.approx(16, rel=0.05)


def test_a_stored_seed_keeps_its_set():
    assert np.packbits(kept_set(12345, 0.5)[2, 3, 100, :64]).tobytes().hex() == "165afbfb021b5779"


@pytest.mark.parametrize("name", [name for name, stage in registry.LADDER.items() if not stage.takes_variants])
@pytest.mark.parametrize("options", [{"window": (3, 0)}, {"kv_lengths": [2]}, {"sinks": [0]}], ids=str)
def test_the_lower_rungs_refuse(name, options):
    with pytest.raises(attnkit.UnsupportedError, match=r"it takes only.*Stages that can: .pu\.(parallel|mma|flash)"):
        run(attnkit.stage(name), *uniform(F32, 1, 4, 6), **options)
