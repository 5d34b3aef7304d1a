"""Kinds of input that have broken other attention libraries, on every stage."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from msgspec.structs import replace
from support.asserts import assert_accurate, assert_meets, assert_same_bits, expect, require, run
from support.inputs import VIEWS, host, on
from support.params import BF16, F32, TENSOR_CORE_STAGES, every_stage, every_stage_and_dtype, stage_dtype_params

import attnkit
from attnkit.arguments.call import check_call
from attnkit.device import arrays
from attnkit.device.formats import acc_dtype
from attnkit.dispatch import plans
from attnkit.verify.cases import Shape

RAGGED = Shape(2, 4, 2, 150, 210, 64, 64)


@every_stage
@pytest.mark.parametrize(("q_len", "kv_len", "seen"), [(2, 5, [4, 5]), (5, 2, [0, 0, 0, 1, 2])])
def test_causal_aligns_the_last_query_with_the_last_key(stage, dtype, q_len, kv_len, seen):
    q, k = np.zeros((q_len, 64), dtype), np.zeros((kv_len, 64), dtype)
    out, lse = run(stage, q, k, np.eye(kv_len, 64, dtype=dtype), causal=True)
    assert (out > 0).sum(-1).tolist() == seen
    np.testing.assert_allclose(np.exp(lse), seen, rtol=1e-6)


@every_stage_and_dtype
@pytest.mark.parametrize("offsets", [{"q_offset": -150}, {"q_offset": -(2**30), "kv_offset": 2**30}])
def test_rows_that_see_no_key(stage, dtype, offsets):
    out, lse = run(stage, *RAGGED.random_inputs(dtype), causal=True, **offsets)
    assert (out == 0).all()
    assert (lse == -np.inf).all()


@every_stage
@pytest.mark.parametrize("offsets", [{"kv_offset": 2**30}, {"q_offset": 2**30, "kv_offset": [-(2**30), 0]}])
def test_the_largest_offsets(stage, dtype, offsets):
    assert_accurate(stage, *RAGGED.random_inputs(dtype), causal=True, **offsets)


@every_stage_and_dtype
@pytest.mark.parametrize("causal", [False, True])
def test_nan_queries_give_nan(stage, dtype, causal):
    q, k, v = RAGGED.random_inputs(dtype)
    out, lse = run(stage, np.full_like(q, np.nan), k, v, causal=causal)
    assert np.isnan(out.astype(F32)).all()
    assert np.isnan(lse).all()


@every_stage_and_dtype
def test_one_nan_reaches_exactly_what_depends_on_it(stage, dtype):
    q, k, v = RAGGED.random_inputs(dtype)
    q[0, 0, 17, 3] = k[0, 1, 200, 5] = v[1, 0, 7, 9] = np.nan
    spoiled = np.zeros(q.shape, bool)
    spoiled[0, 0, 17] = spoiled[0, 2:] = spoiled[1, :2, :, 9] = True
    assert np.array_equal(np.isnan(run(stage, q, k, v)[0].astype(F32)), spoiled)


@every_stage_and_dtype
def test_nan_just_outside_the_views_is_never_read(stage, dtype):
    def framed(array, filler):
        frame = np.full((*array.shape[:2], array.shape[2] + 200, 80), filler, dtype)
        frame[:, :, 100:-100, 8:72] = array
        return on(stage.device, frame)[0][:, :, 100:-100, 8:72]

    inputs = RAGGED.random_inputs(dtype)
    with_nan, with_zeros = (run(stage, *(framed(x, filler) for x in inputs))[0] for filler in (np.nan, 0))
    assert_same_bits(with_nan, with_zeros)


@every_stage_and_dtype
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("causal", [False, True])
def test_scores_near_1e11(stage, dtype, sign, causal):
    """Scores lie so far apart that the top one takes all the weight, even when all are far below zero."""
    generator = np.random.default_rng(0)
    q, k = np.zeros((2, 200, 64), dtype)
    q[:, :8] = sign * generator.uniform(3e4, 6e4, (200, 1))
    k[:, :8] = 256 * (30 + generator.permutation(200))[:, None]
    v = generator.standard_normal((200, 64)).astype(dtype)
    options = {"scale": 7.3, "causal": causal}
    out, lse = run(stage, q, k, v, **options)
    truth, true_lse = attnkit.reference.attention(q, k, v, return_lse=True, **options)
    assert np.abs(true_lse).max() > 1e10
    if stage.is_approximate:  # v has 8 bits: half a step of rounding, and half a step of error feedback
        np.testing.assert_allclose(out.astype(np.float64), truth, rtol=0.13, atol=1e-4)
        np.testing.assert_allclose(lse, true_lse, atol=1e-3 * np.abs(true_lse).max())
        return
    split = stage.name == "gpu.mma" and dtype == F32  # two float16 parts hold all but the last bit of v
    np.testing.assert_allclose(out.astype(np.float64), truth, rtol=np.finfo(F32).eps * split)
    np.testing.assert_allclose(lse, true_lse, rtol=1e-6)


@pytest.mark.parametrize(  # test_fp8.py has that stage's range
    ("stage", "dtype"), [x for x in stage_dtype_params(dtypes=[F32, BF16]) if not x.values[0].is_approximate]
)
@pytest.mark.parametrize(
    ("q_size", "k_size", "scale"),
    [(1e19, 1e19, 1), (1e19, 1e19, -1), (1e30, 1e-20, 1e10), (1e20, 1e20, 0.01), (1e30, 1e30, 1e-30)],
)
def test_scores_at_the_end_of_float32(stage, dtype, q_size, k_size, scale):
    q, k, v = np.zeros((3, 3, 64), dtype)
    q[:, 0], k[:, 0], v[:, 0] = [q_size, -q_size, q_size], [k_size, 3 * k_size, -3 * k_size], [1, 2, 3]
    out, lse = run(stage, q, k, v, scale=scale)
    if stage.name in TENSOR_CORE_STAGES and dtype == BF16 and q_size * k_size > 1e39:
        assert np.isnan(out.astype(F32)).all()  # a documented limit: loud, not wrong
    else:
        assert out[:, 0].tolist() == ([2, 3, 2] if scale > 0 else [3, 2, 3])
        assert np.isfinite(lse).all()


@every_stage_and_dtype
def test_scores_that_climb_and_fall_across_blocks(stage, dtype):
    q, k, v = Shape(1, 2, 2, 70, 900, 64, 64).random_inputs(dtype)
    q[..., 0] = 8
    k[0, :, :, 0] = np.linspace(-900, 900, 900), np.linspace(30, -30, 900)
    assert_accurate(stage, q, k, v)


@pytest.mark.slow
@every_stage
@pytest.mark.parametrize(("batch", "heads"), [(65536, 1), (1, 65536)])
def test_more_sequences_or_heads_than_a_grid_axis_holds(stage, dtype, batch, heads):
    inputs = Shape(batch, heads, 1, 2, 3, 8, 8).random_inputs(dtype)
    assert_accurate(stage, *inputs, causal=True, q_offset=np.arange(batch) % 3)


@every_stage
def test_elements_more_than_2_to_the_31_apart(stage, dtype):
    """Only the ends of the buffer are touched, so on the CPU it takes no memory."""
    require(stage)
    inputs = Shape(2, 1, 1, 70, 70, 64, 64).random_inputs(dtype)
    buffer = arrays.library(stage.device).empty((2, 2**31 + 2**20), dtype)
    q, k, v, out = (buffer[:, i * 4480 : (i + 1) * 4480].reshape(2, 1, 70, 64) for i in range(4))
    for target, values in zip((q, k, v), on(stage.device, *inputs), strict=True):
        target[...] = values
    assert out.strides[0] > 2**32
    attnkit.attention(q, k, v, stage=stage, out=out)
    assert_same_bits(out[1:], run(stage, *(x[1:] for x in inputs))[0])


@every_stage_and_dtype
@pytest.mark.parametrize("view", VIEWS)
def test_views_give_the_bits_of_copies(stage, dtype, view):
    inputs = RAGGED.random_inputs(dtype)
    wanted, _ = run(stage, *inputs, causal=True)
    q, k, v, out = map(VIEWS[view], on(stage.device, *inputs, np.full_like(wanted, np.nan)))
    attnkit.attention(q, k, v, causal=True, stage=stage, out=out)
    assert_same_bits(out, wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("view", VIEWS)
def test_the_reference_reads_any_view_on_the_gpu(view):
    inputs = RAGGED.random_inputs(F32)
    found = attnkit.reference.attention(*map(VIEWS[view], on("gpu", *inputs)))
    np.testing.assert_allclose(found, attnkit.reference.attention(*inputs), rtol=0, atol=1e-12, equal_nan=False)


@every_stage
@pytest.mark.parametrize("axis", range(4))
def test_broadcast_and_read_only_inputs(stage, dtype, axis):
    library = arrays.library(stage.device)
    inputs = on(stage.device, *RAGGED.random_inputs(dtype))
    views = [library.broadcast_to(x.take([0], axis), x.shape) for x in inputs]
    assert_same_bits(run(stage, *views)[0], run(stage, *(x.copy() for x in views))[0])


@every_stage
@pytest.mark.parametrize("v_dim", [24, 7])
def test_nothing_is_written_outside_out(stage, dtype, v_dim):
    require(stage)
    inputs = RAGGED._replace(v_dim=v_dim).random_inputs(dtype)
    (frame,) = on(stage.device, np.full((2, 4, 550, 48), 7, dtype))
    inside = np.s_[:, :, 200:350, 8 : 8 + v_dim]
    attnkit.attention(*on(stage.device, *inputs), stage=stage, out=frame[inside])
    frame = host(frame)
    assert_meets(expect(stage, *inputs), [frame[inside]])
    frame[inside] = 7
    assert (frame == 7).all()


@every_stage_and_dtype
@pytest.mark.parametrize("empty", ["batch", "heads", "q_len", "kv_len"])
def test_empty_axes(stage, dtype, empty):
    shape = RAGGED._replace(**{empty: 0})
    out, lse = run(stage, *shape.random_inputs(dtype), causal=True)
    assert out.shape == (shape.batch, shape.heads, shape.q_len, 64)
    assert lse.shape == out.shape[:3]
    assert (out == 0).all()
    assert (lse == -np.inf).all()


@every_stage
def test_the_type_of_scale_does_not_matter(stage, dtype):
    inputs = RAGGED.random_inputs(dtype)
    first, *others = (run(stage, *inputs, scale=kind(2))[0] for kind in (int, float, np.float32, np.float64))
    for other in others:
        assert_same_bits(other, first)


def with_each_kernel(*dtypes):
    """Gives each stage a few queries, and then those that decode enough for their other kernel."""
    params = [
        pytest.param(*each.values, q_len, id=f"{each.id}-{q_len}", marks=each.marks)
        for each in stage_dtype_params(dtypes=dtypes)
        for q_len in (3, 17)[: 1 + each.values[0].takes_variants]
    ]
    return pytest.mark.parametrize(("stage", "dtype", "q_len"), params)


@pytest.mark.slow
@with_each_kernel(F32, BF16)
@pytest.mark.parametrize(("q_size", "v_mean"), [(1, 0), (0.5, 3), (0.01, 3)])
def test_131072_keys(stage, dtype, q_len, q_size, v_mean):
    """With even weights and values of one sign, the rounding of a long running sum does not cancel."""
    q, k, v = Shape(1, 1, 1, q_len, 131072, 64, 64).random_inputs(F32)
    assert_accurate(stage, (q * q_size).astype(dtype), k.astype(dtype), (v + v_mean).astype(dtype))


@with_each_kernel(F32)
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("key", [0, 7000, 19_999])
def test_a_value_that_is_not_finite_survives_a_long_sum(stage, dtype, q_len, value, key):
    q, k, v = Shape(1, 1, 1, q_len, 20_000, 8, 2).random_inputs(dtype)
    v[..., key, 0] = value
    out, _ = run(stage, q, k, v)
    np.testing.assert_array_equal(out[..., 0], value)
    assert np.isfinite(out[..., 1]).all()


@with_each_kernel(F32)
@pytest.mark.parametrize("keys", [100, 144, 4608, 2**21])
def test_the_drift_of_identical_terms_does_not_grow_with_the_length(stage, dtype, q_len, keys):
    """These miss the accuracy rule, as docs/attention.md says: a block's additions all round the same way."""
    values = np.linspace(0.1, 1.9, 16, dtype=dtype)
    q, k, v = np.zeros((q_len, 1), dtype), np.ones((keys, 1), dtype), np.broadcast_to(values, (keys, 16))
    errors = np.abs(run(stage, q, k, v)[0] - values)
    assert (errors <= 32 * np.finfo(F32).eps * values).all()


@pytest.mark.slow
@every_stage_and_dtype
def test_a_maximum_that_keeps_growing_over_many_keys(stage, dtype):
    q, k, v = Shape(3, 1, 1, 70, 10_000, 64, 64).random_inputs(dtype)
    q[..., 0], k[..., 0] = 8, np.linspace(-6, 6, 10_000)
    assert_accurate(stage, q, k, v, causal=True, q_offset=[4060, 4570, 9930])


@every_stage
def test_four_threads_at_once_repeat_bit_for_bit(stage, dtype):
    inputs = [RAGGED.random_inputs(dtype, seed=seed) for seed in range(4)]
    alone = [run(stage, *qkv, causal=True)[0] for qkv in inputs]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda qkv: run(stage, *qkv, causal=True)[0], inputs * 3))
    for result, wanted in zip(together, alone * 3, strict=True):
        assert_same_bits(result, wanted)


@pytest.mark.parametrize(
    ("name", "able"),
    [
        ("cpu.naive", "cpu.parallel"),
        pytest.param("gpu.naive", "gpu.flash", marks=pytest.mark.gpu),
        pytest.param("gpu.tiled", "gpu.flash", marks=pytest.mark.gpu),
    ],
)
def test_scores_that_cannot_fit_are_refused(name, able):
    (x,) = on(name[:3], np.zeros((10**6, 1), F32))
    with pytest.raises(attnkit.UnsupportedError, match=f"4,000,000,000,000 bytes.*{able}"):
        attnkit.attention(x, x, x, stage=name)


@every_stage_and_dtype
def test_partial_results_merge_through_row_max_and_row_sum(stage, dtype):
    """Stages can give an unrounded result with its statistics apart, for a slice of the keys."""
    require(stage)
    inputs = RAGGED.random_inputs(dtype)
    q, k, v = on(stage.device, *inputs)
    parts = []
    for first, end in ((0, 100), (100, 210)):
        call = check_call(q, k[:, :, first:end], v[:, :, first:end], causal=True, q_offset=60, kv_offset=first)
        blanks = (np.full(shape, np.nan, acc_dtype(dtype)) for shape in (q.shape, q.shape[:3], q.shape[:3]))
        out, row_max, row_sum = on(stage.device, *blanks)
        problem = replace(call.problem, out_dtype=out.dtype, wants_statistics=True)
        plans.find(stage, problem).forward(problem, replace(call.operands, out=out, row_max=row_max, row_sum=row_sum))
        parts.append([host(x).astype(np.float64) for x in (out, row_max, row_sum)])
    outs, maxima, sums = map(np.stack, zip(*parts, strict=True))
    shares = sums * np.exp(maxima - maxima.max(0))
    merged = (outs * shares[..., None]).sum(0) / shares.sum(0)[..., None]
    assert_meets(expect(stage, *inputs, causal=True), [merged, maxima.max(0) + np.log(shares.sum(0))])
