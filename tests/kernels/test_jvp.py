"""`attention_jvp`, against float64 and against finite differences."""

import numpy as np
import pytest
from support.asserts import assert_accurate_jvp, assert_same_bits, require, run_jvp
from support.inputs import VIEWS, host, normal_like, on, paged, random_call
from support.params import BF16, F16, F32, F64, on_kernels

import attnkit
from attnkit.verify import tangents
from attnkit.verify.cases import INDICES, OPTIONS, SHAPES, VARIANTS, Shape

SHAPE = Shape(2, 4, 2, 150, 301, 64, 64)
_TENSOR_CORES = ("gpu.mma", F16), ("gpu.hopper", F16)
_KERNELS = ("cpu.parallel", F32), ("gpu.flash", F32), *_TENSOR_CORES
every_kernel = on_kernels(*_KERNELS)


def both(dtype, shape=SHAPE, layout="bhld"):
    return shape.random_inputs(dtype, layout), shape.random_inputs(dtype, layout, seed=1)


@pytest.mark.parametrize("name", ["everything", "odd-blocks"])
def test_the_reference_and_the_kernel_match_finite_differences(name):
    shape, step = Shape(2, 4, 2, 30, 50, 8, 8), 1e-5
    (primals, along), options = both(F64, shape), (VARIANTS | INDICES)[name](shape)
    above, below = (
        attnkit.reference.attention(
            *(x + side * t for x, t in zip(primals, along, strict=True)), return_lse=True, **options
        )
        for side in (step, -step)
    )
    found = attnkit.attention_jvp(primals, along, return_lse=True, **options)[1]
    for high, low, ours, expected in zip(above, below, found, tangents.expect(primals, along, **options), strict=True):
        with np.errstate(invalid="ignore"):
            slope = np.where(high == low, 0, (high - low) / (2 * step))
        assert np.abs(slope).max() > 0.1
        assert max(np.abs(ours - slope).max(), np.abs(expected.values - slope).max()) < 1e-7


def test_the_rule_catches_a_missing_term():
    primals, along = both(BF16)
    expected, _ = tangents.expect(primals, along)
    for missing in range(3):
        without, _ = tangents.expect(primals, [None if i == missing else x for i, x in enumerate(along)])
        assert not expected.judge(without.values).passed


@every_kernel
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shapes(stage, dtype, shape):
    if shape.dim > 256 and dtype == F16:
        stage = attnkit.stage("gpu.flash")  # which dispatch falls back to
    assert_accurate_jvp(stage, *both(dtype, shape), causal=shape.q_len % 2 == 1)


@on_kernels(
    *(("cpu.simd", x) for x in (F64, F16, BF16)),
    ("gpu.flash", F64),
    ("gpu.flash", BF16),
    ("gpu.mma", BF16),
    ("gpu.hopper", BF16),
)
@pytest.mark.parametrize("dim", [64, 128])
def test_other_dtypes(stage, dtype, dim):
    assert_accurate_jvp(stage, *both(dtype, SHAPE._replace(dim=dim, v_dim=dim)), causal=True)


@every_kernel
@pytest.mark.parametrize("name", [*OPTIONS, *VARIANTS, *INDICES])
def test_each_option(stage, dtype, name):
    options = (OPTIONS | VARIANTS | INDICES)[name](SHAPE)
    assert_accurate_jvp(stage, *both(dtype, layout=options.get("layout", "bhld")), **options)


@pytest.mark.slow
@every_kernel
@pytest.mark.parametrize("seed", range(4))
def test_random_combinations(stage, dtype, seed):
    inputs, options = random_call(np.random.default_rng(seed), dtype)
    assert_accurate_jvp(stage, inputs, **options)


@on_kernels(*_TENSOR_CORES)
def test_everything_at_dim_128(stage, dtype):
    shape = SHAPE._replace(dim=128, v_dim=128)
    assert_accurate_jvp(stage, *both(dtype, shape), **VARIANTS["everything"](shape))


@every_kernel
@pytest.mark.parametrize("given", ["q", "k", "v", ""])
def test_a_tangent_may_be_none(stage, dtype, given):
    primals, along = both(dtype)
    *_, t_out, t_lse = assert_accurate_jvp(
        stage, primals, [x if name == given else None for name, x in zip("qkv", along, strict=True)]
    )
    assert (t_out.any(), t_lse.any()) == (given != "", given in ("q", "k"))


@every_kernel
def test_a_derivative_that_is_nan_at_hidden_pairs(stage, dtype):
    assert_accurate_jvp(stage, *both(dtype), causal=True, score_mod=lambda s, b, h, i, j: s * np.sqrt((i - j) / 100))


@on_kernels(*_TENSOR_CORES)
def test_tangents_of_scores_past_the_range_of_float16(stage, dtype):
    (q, k, v), (t_q, t_k, t_v) = both(dtype)
    t_q[..., 0], k[..., 0], q[..., 0] = 6e4, 100 * k[..., 0], 0
    *_, t_lse = assert_accurate_jvp(stage, (q, k, v / 1024), (t_q, t_k, t_v))
    assert np.abs(t_lse).max() > 1e5


@every_kernel
def test_pages_and_nan_in_the_padding(stage, dtype):
    (q, k, v), (t_q, t_k, t_v) = both(dtype)
    options = {"q_lengths": [150, 7], "kv_lengths": [129, 0], "causal": True}
    wanted = assert_accurate_jvp(stage, (q, k, v), (t_q, t_k, t_v), **options)
    q[1, :, 7:] = t_q[1, :, 7:] = np.nan
    for x in (k, v, t_k, t_v):
        x[0, :, 129:] = x[1] = np.nan
    for found, same in zip(run_jvp(stage, (q, k, v), (t_q, t_k, t_v), **options), wanted, strict=True):
        assert_same_bits(found, same)
    (*pools, table), (*t_pools, _) = (paged(*pair, options["kv_lengths"], 16) for pair in ((k, v), (t_k, t_v)))
    assert_accurate_jvp(stage, (q, *pools), (t_q, *t_pools), page_table=table, **options)


@every_kernel
@pytest.mark.parametrize("view", ["transposed", "heads-inside", "reversed-rows", "one-byte-in"])
def test_tangents_with_other_strides_than_their_primals(stage, dtype, view):
    require(stage)
    primals, along = both(dtype)
    found = attnkit.attention_jvp(
        on(stage.device, *primals), [*map(VIEWS[view], on(stage.device, *along))], stage=stage
    )
    assert tangents.expect(primals, along)[0].judge(found[1]).passed


@pytest.mark.slow
@on_kernels(*_KERNELS[:2])
def test_131072_keys(stage, dtype):
    (q, k, v), along = both(dtype, Shape(1, 1, 1, 17, 131072, 64, 64))
    assert_accurate_jvp(stage, (q / 100, k, v + 3), (along[0], along[1], along[2] + 3))


@every_kernel
@pytest.mark.parametrize("empty", ["batch", "q_len", "kv_len"])
def test_empty_axes(stage, dtype, empty):
    out, lse, t_out, t_lse = run_jvp(stage, *both(dtype, SHAPE._replace(**{empty: 0})))
    assert (t_out.shape, t_lse.shape) == (out.shape, lse.shape)
    assert not t_out.any()
    assert not t_lse.any()


@on_kernels(*_KERNELS[1:])
def test_a_bad_length_on_the_gpu_spoils_only_its_sequence(stage, dtype):
    for x in run_jvp(stage, *both(dtype), kv_lengths=on("gpu", [302, 100])[0]):
        assert np.isnan(x[0]).all()
        assert np.isfinite(x[1]).all()


@pytest.mark.parametrize("options", [{"causal": True}, {"window": (700, 3)}], ids=str)
def test_the_bits_do_not_depend_on_the_threads(options):
    inputs = both(F32, Shape(1, 1, 1, 700, 4000, 16, 16))
    first, second = (run_jvp(attnkit.stage("cpu.parallel", threads=n), *inputs, **options) for n in (1, 5))
    for ours, theirs in zip(first, second, strict=True):
        assert_same_bits(ours, theirs)


def test_arrays_of_fewer_axes():
    primals = [x[0, 0] for x in SHAPE.random_inputs(F32)]
    along = [normal_like(x) for x in primals]
    out, t_out = attnkit.attention_jvp(primals, along)
    assert out.shape == t_out.shape == (150, 64)
    assert tangents.expect(primals, along)[0].judge(host(t_out)).passed


(Q, K, V), ALONG = both(F32, Shape(1, 1, 1, 3, 5, 4, 4))


@pytest.mark.parametrize(
    ("arguments", "options", "error", "cause"),
    [
        (((Q, K), ALONG), {}, TypeError, "primals must be a tuple of three"),
        (((Q, K, V), Q), {}, TypeError, "tangents must be a tuple of three"),
        (((Q, K, V), (K, K, V)), {}, ValueError, "t_q must have the shape of q"),
        (((Q, K, V), (Q, K.astype(F16), V)), {}, TypeError, "t_k"),
        (((Q, K, V), ALONG), {"out": Q}, TypeError, "out"),
        (((Q, K, V), ALONG), {"stage": "cpu.naive"}, attnkit.UnsupportedError, "no jvp pass.*cpu.parallel"),
    ],
)
def test_bad_arguments(arguments, options, error, cause):
    with pytest.raises(error, match=cause):
        attnkit.attention_jvp(*arguments, **options)
