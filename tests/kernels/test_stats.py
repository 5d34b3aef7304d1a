"""`attention_stats` and `KVCache.stats`, against float64."""

import numpy as np
import pytest
from support.asserts import assert_accurate_stats, assert_each_meets, assert_same_bits, require, run_stats
from support.inputs import VIEWS, host, on, paged, random_call
from support.params import BF16, F16, F32, F64, on_kernels

import attnkit
from attnkit import lab
from attnkit.verify import stats
from attnkit.verify.cases import INDICES, OPTIONS, SHAPES, VARIANTS, Shape

SHAPE, ONE_HEAD = Shape(2, 4, 2, 150, 301, 64, 1), Shape(1, 1, 1, 100, 210, 64, 1)
_KERNELS = ("cpu.parallel", F32), ("gpu.flash", F32), ("gpu.mma", F32), ("gpu.mma", F16), ("gpu.hopper", BF16)
every_kernel = on_kernels(*_KERNELS)
in_float32 = on_kernels(*_KERNELS[:3])


def inputs(dtype, shape=SHAPE, layout="bhld"):
    return shape.random_inputs(dtype, layout)[:2]


def test_they_are_those_of_the_weights():
    q, k = (x[0] for x in inputs(F64))
    found, weights = attnkit.attention_stats(q, k, causal=True), lab.weights(q, k, causal=True).array.astype(F64)
    np.testing.assert_allclose(found.key_mass, weights.sum(1), rtol=1e-6)
    np.testing.assert_allclose(found.entropy, -(weights * np.log(weights + 1e-300)).sum(-1), rtol=1e-6)
    np.testing.assert_allclose(np.exp(found.row_max - found.lse), weights.max(-1), rtol=1e-6)


@every_kernel
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shapes(stage, dtype, shape):
    if shape.dim > 256 and (stage.name, dtype) == ("gpu.mma", F32):
        stage = attnkit.stage("gpu.flash")  # which dispatch falls back to
    assert_accurate_stats(stage, *inputs(dtype, shape), causal=shape.q_len % 2 == 1)


@on_kernels(
    *((name, x) for name in ("cpu.simd", "gpu.flash") for x in (F64, BF16)), ("gpu.mma", BF16), ("gpu.hopper", F16)
)
def test_other_dtypes(stage, dtype):
    found = assert_accurate_stats(stage, *inputs(dtype), causal=True)
    assert {x.dtype for x in found.values()} == {F64 if dtype == F64 else F32}


@every_kernel
@pytest.mark.parametrize("name", [*OPTIONS, *VARIANTS, *INDICES])
def test_each_option(stage, dtype, name):
    options = (OPTIONS | VARIANTS | INDICES)[name](SHAPE)
    assert_accurate_stats(stage, *inputs(dtype, layout=options.get("layout", "bhld")), **options)


@pytest.mark.slow
@every_kernel
@pytest.mark.parametrize("seed", range(4))
def test_random_combinations(stage, dtype, seed):
    (q, k, _), options = random_call(np.random.default_rng(seed), dtype)
    assert_accurate_stats(stage, q, k, **options)


@every_kernel
@pytest.mark.parametrize(("group", "q_len"), [(1, 1), (2, 16), (7, 3), (4, 32), (4, 33), (3, 40)])
def test_few_queries_on_many_keys(stage, dtype, group, q_len):
    """These split the keys, and give a block several heads. Most have one tile of queries, which stores its masses."""
    shape = Shape(2, 2 * group, 2, q_len, 1700, 128, 1)
    options = {"q_lengths": [q_len, q_len // 2], "kv_lengths": [1700, 600], "window": (900, 0)}
    assert_accurate_stats(stage, *inputs(dtype, shape), sinks=np.arange(shape.heads, dtype=F32), **options)


@every_kernel
@pytest.mark.parametrize("scale", [0.1, 1e9])
def test_scores_that_are_all_far_below_zero(stage, dtype, scale):
    q, k = inputs(dtype)
    q[..., 0], k[..., 0] = 20, -20
    found = assert_accurate_stats(stage, q, k, scale=scale)
    assert found["row_max"].max() < 0
    np.testing.assert_allclose(found["key_mass"].sum(-1), SHAPE.q_len, rtol=1e-5)


@every_kernel
def test_rows_with_no_key_one_key_and_equal_keys(stage, dtype):
    q, k = inputs(dtype, SHAPE._replace(q_len=4, kv_len=3))
    found = run_stats(stage, 0 * q, k, causal=True)
    assert found["row_max"][0, 0].tolist() == [-np.inf, 0, 0, 0]
    np.testing.assert_allclose(found["entropy"][0, 0], np.log([1, 1, 2, 3]), atol=1e-6)
    np.testing.assert_allclose(found["key_mass"][0, 0], [11 / 6, 5 / 6, 2 / 6], rtol=1e-6)


@every_kernel
def test_a_nan_reaches_its_row_and_its_heads_keys(stage, dtype):
    q, k = inputs(dtype)
    q[1, 2, 17, 3] = np.nan
    for name, x in run_stats(stage, q, k).items():
        spoilt = np.zeros(x.shape, bool)
        spoilt[1, 2, slice(None) if name == "key_mass" else 17] = True
        assert np.array_equal(np.isnan(x), spoilt), name


@every_kernel
def test_with_few_queries_a_key_that_none_sees_has_no_mass_and_a_nan_stays_in_its_head(stage, dtype):
    q, k = inputs(dtype, Shape(1, 4, 1, 5, 2000, 16, 1))
    mass = assert_accurate_stats(stage, q, k, window=(700, 0))["key_mass"]
    assert np.array_equal(mass[0] > 0, np.tile(np.arange(2000) >= 2000 - 5 - 700, (4, 1)))
    q[0, 2, 4, 0] = np.nan
    assert np.isnan(run_stats(stage, q, k)["key_mass"][0]).mean(-1).tolist() == [0, 0, 1, 0]


@every_kernel
def test_a_key_whose_scores_are_minus_infinity_is_hidden(stage, dtype):
    q, k = inputs(dtype, ONE_HEAD)
    q[..., 5], k[:, :, 7, 5] = np.abs(q[..., 5]) + 1, -np.inf
    found, expected = run_stats(stage, q, k), stats.expect(q, np.delete(k, 7, axis=2))
    assert not found["key_mass"][..., 7].any()
    assert_each_meets(expected, found | {"key_mass": np.delete(found["key_mass"], 7, axis=2)})


@every_kernel
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_a_bad_key_spoils_only_the_rows_that_see_it(stage, dtype, value):
    q, k = inputs(dtype, ONE_HEAD._replace(q_len=150, kv_len=150))
    q[..., 5], k[:, :, 100, 5] = np.abs(q[..., 5]) + 1, value
    found, expected = run_stats(stage, q, k, causal=True), stats.expect(q[:, :, :100], k[:, :, :100], causal=True)
    for name in ("row_max", "lse", "entropy"):
        assert expected[name].judge(found[name][..., :100]).passed, name
        assert not np.isfinite(found[name][..., 100:]).any(), name


def scaled(of_q, of_k):
    return [(x * factor).astype(F32) for x, factor in zip(inputs(F64, ONE_HEAD), (of_q, of_k), strict=True)]


@in_float32
@pytest.mark.parametrize(
    "factors", [(1e5, 1e-5), (1e36, 1e-36), (1e-36, 1e36), (5e37, 1e-39), (1e-25, 1e-25), (1e3, 1e3), (0, 0)], ids=str
)
def test_float32_of_any_magnitude(stage, dtype, factors):
    assert_accurate_stats(stage, *scaled(*factors), causal=True)


@in_float32
@pytest.mark.parametrize(("size", "scale"), [(1e19, 1e-38), (1e-15, 1e30), (1, -0.2), (1, 0.0), (1e18, 0.125)])
def test_float32_with_any_scale(stage, dtype, size, scale):
    found = assert_accurate_stats(stage, *scaled(size, size), scale=scale)
    np.testing.assert_allclose(found["key_mass"].sum(-1), ONE_HEAD.q_len, rtol=1e-5)  # both passes had the same scores


@in_float32
@pytest.mark.parametrize("decades", [2, 5, 15, 35])
def test_channels_that_are_large_in_q_and_small_in_k(stage, dtype, decades):
    channels = 10.0 ** np.random.default_rng(1).uniform(-decades, decades, ONE_HEAD.dim)
    assert_accurate_stats(stage, *scaled(channels, 1 / channels))


@in_float32
@pytest.mark.parametrize("array", range(2), ids=list("qk"))
def test_a_huge_last_token_does_not_blur_the_rows_before_it(stage, dtype, array):
    both = inputs(dtype, ONE_HEAD._replace(kv_len=ONE_HEAD.q_len))
    expected = stats.expect(*(x[:, :, :-1] for x in both), causal=True)
    both[array][:, :, -1] *= 1e30
    found = run_stats(stage, *both, causal=True)
    for name in ("row_max", "lse", "entropy"):
        assert expected[name].judge(found[name][..., :-1]).passed, name


@in_float32
@pytest.mark.parametrize("array", range(2), ids=list("qk"))
def test_a_float32_reaches_the_score_exactly(stage, dtype, array):
    """Each head has one number, from the largest floats down to subnormal ones, and a power of two to multiply it."""
    largest = [0x7F7FFFFF, 0x7F7FFF80, 0x7F7F8000, 0x7F7F7FFF]
    bits = [*largest, *np.random.default_rng(0).integers(1, 0x7F800000, 12), 0x01FFFFFF, 0x007FFFFE, 0x00012346]
    numbers = np.array(bits, np.uint32).view(F32) * np.resize(np.array([1, 1, -1], F32), len(bits))
    powers = np.where(np.abs(numbers) > 1, 2.0**-60, 2.0**60).astype(F32)
    q, k = (x.reshape(1, -1, 1, 1) for x in ((powers, numbers) if array else (numbers, powers)))
    assert run_stats(stage, q, k, scale=1.0)["row_max"].ravel().tolist() == (numbers * powers).tolist()


@in_float32
def test_scores_up_to_the_largest_floats(stage, dtype):
    """In the first head, both numbers round up to 2^64 in bfloat16, and their product to infinity."""
    q, k = np.random.default_rng(0).uniform(0.7, 1, (2, 1, 8, 1, 1)).astype(F32) * 2.0**64
    q[0, 0] = k[0, 0] = 2.0**64 * (1 - 2.0**-10)
    found = run_stats(stage, q, k, scale=1.0)
    np.testing.assert_allclose(found["row_max"], (q * k)[..., 0], rtol=2.0**-22)
    assert found["key_mass"].ravel().tolist() == [1] * 8


@every_kernel
def test_packed_queries_on_pages(stage, dtype):
    q, k = inputs(dtype)
    q[0, :, 140:] = np.nan
    pool, _, table = paged(k, k, [129, 301], 16)
    options = {"page_table": table, "kv_lengths": [129, 301], "cu_seqlens_q": [0, 3, 140], "causal": True}
    assert assert_accurate_stats(stage, q[0], pool, **options)["key_mass"].shape == (2, 4, 304)


@every_kernel
@pytest.mark.parametrize("view", ["transposed", "reversed-rows", "one-byte-in"])
def test_views_give_the_bits_of_copies(stage, dtype, view):
    wanted = run_stats(stage, *inputs(dtype))
    found = attnkit.attention_stats(*map(VIEWS[view], on(stage.device, *inputs(dtype))), stage=stage)
    for name, x in vars(found).items():
        assert_same_bits(x, wanted[name])


@every_kernel
@pytest.mark.parametrize("settings", [{}, {"quantized": True}, {"window": (20, 0), "max_length": 48}], ids=str)
def test_on_a_cache(stage, dtype, settings):
    require(stage)
    q, k = on(stage.device, *inputs(dtype, SHAPE._replace(q_len=5, kv_len=25)))
    cache = attnkit.KVCache(2, 2, 64, **{"max_length": 100} | settings, dtype=dtype, device=stage.device)
    for _ in range(4):
        cache.append(k, k)
    found, (keys, _) = vars(cache.stats(q[:1], sequences=[1], stage=stage)), cache.read(1)
    assert not host(found["key_mass"])[..., keys.shape[1] :].any()
    found["key_mass"] = found["key_mass"][..., : keys.shape[1]]
    assert_each_meets(stats.expect(q[:1], keys[None], causal=True, window=settings.get("window")), found)


@pytest.mark.slow
@every_kernel
def test_131072_keys(stage, dtype):
    assert_accurate_stats(stage, *inputs(dtype, Shape(1, 1, 1, 70, 131072, 64, 1)))


@every_kernel
@pytest.mark.parametrize("empty", ["batch", "q_len", "kv_len"])
def test_empty_axes(stage, dtype, empty):
    assert_accurate_stats(stage, *inputs(dtype, SHAPE._replace(**{empty: 0})))


@on_kernels(*_KERNELS[1:])
def test_a_bad_length_on_the_gpu_spoils_only_its_sequence(stage, dtype):
    for x in run_stats(stage, *inputs(dtype), kv_lengths=on("gpu", [302, 301])[0]).values():
        assert np.isnan(x[0]).all()
        assert np.isfinite(x[1]).all()


@every_kernel
def test_with_deterministic_a_sequence_has_the_same_bits_in_any_batch(stage, dtype):
    q, k = inputs(dtype, Shape(2, 4, 2, 150, 1100, 64, 1))
    alone = run_stats(stage, q[1:, :, :40], k[1:], deterministic=True)
    for name, x in run_stats(stage, q, k, q_lengths=[150, 40], deterministic=True).items():
        assert_same_bits(x[1:, :, : alone[name].shape[-1]], alone[name])


@pytest.mark.parametrize("options", [{"causal": True}, {"window": (700, 3)}], ids=str)
def test_the_bits_do_not_depend_on_the_threads(options):
    q, k = inputs(F32, Shape(1, 1, 1, 700, 4000, 16, 1))
    first, second = (run_stats(attnkit.stage("cpu.parallel", threads=n), q, k, **options) for n in (1, 5))
    for name in first:
        assert_same_bits(first[name], second[name])
