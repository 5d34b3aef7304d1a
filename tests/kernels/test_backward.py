"""The gradients of q, k and v: the correctness matrix, the variants and the hard inputs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.asserts import (
    as_dict,
    assert_accurate_gradients,
    assert_each_meets,
    assert_same_bits,
    require,
    run_backward,
)
from support.inputs import VIEWS, kernel_of, normal_like, on, problem, random_call
from support.params import BF16, F16, F32, F64, both_devices, card, every_backward, every_fast_backward, on_kernels

import attnkit
from attnkit import gallery
from attnkit.device import arrays, launch
from attnkit.gpu import hopper
from attnkit.verify import gradients
from attnkit.verify.cases import OPTIONS, SHAPES, VARIANTS, Shape

SHAPE = Shape(2, 4, 2, 150, 290, 64, 64)
both_calls = pytest.mark.parametrize("closure", [True, False], ids=["vjp", "backward"])


def assert_same_gradients(first, second):
    for name in "qkv":
        assert_same_bits(first[name], second[name])


@every_backward
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_each_shape(stage, dtype, shape):
    if (stage.name, dtype) == ("gpu.mma", F32) and shape.dim > 256:
        pytest.skip("float32 stops at dim 256 there")
    assert_accurate_gradients(stage, *shape.random_inputs(dtype), causal=True)


@every_backward
@pytest.mark.parametrize("name", OPTIONS)
def test_each_plain_option(stage, dtype, name):
    options = OPTIONS[name](SHAPE)
    assert_accurate_gradients(stage, *SHAPE.random_inputs(dtype, options.get("layout", "bhld")), **options)


@on_kernels(
    *((name, dtype) for name in ("cpu.naive", "cpu.simd", "gpu.flash") for dtype in (F64, F16, BF16)),
    *(("gpu.mma", F32), ("gpu.mma", BF16), ("gpu.hopper", BF16)),
)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_the_other_dtypes(stage, dtype, dim):
    assert_accurate_gradients(stage, *Shape(1, 2, 1, 140, 270, dim, dim).random_inputs(dtype))


@on_kernels(("cpu.parallel", F64), ("gpu.flash", F64))
def test_the_widest_heads_in_float64(stage, dtype):
    assert_accurate_gradients(stage, *Shape(1, 2, 1, 45, 70, 576, 512).random_inputs(dtype))


@every_fast_backward
@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant(stage, dtype, name):
    assert_accurate_gradients(stage, *SHAPE.random_inputs(dtype), **VARIANTS[name](SHAPE))


@every_fast_backward
@pytest.mark.parametrize("dims", [(128, 128), (256, 256), (20, 100)], ids=str)
def test_several_options_on_other_dims(stage, dtype, dims):
    shape = Shape(2, 2, 1, 150, 210, *dims)
    options = {key: value for name in ("lengths", "bias", "window") for key, value in VARIANTS[name](shape).items()}
    assert_accurate_gradients(stage, *shape.random_inputs(dtype), softcap=3, **options)


@pytest.mark.slow
@every_fast_backward
@pytest.mark.parametrize("part", range(3))
@settings(max_examples=3)
@given(data=st.data())
def test_random_combinations(stage, dtype, part, data):
    inputs, options = random_call(np.random.default_rng([part, 1, data.draw(st.integers(0, 2**32))]), dtype)
    wrt = [name for name in ("bias", "sinks", "alibi_slopes") if name in options]
    assert_accurate_gradients(stage, *inputs, wrt=wrt, closure=part > 0, **options)


@every_fast_backward
@pytest.mark.parametrize(("q_len", "kv_len"), [(1300, 1100), (100, 1500), (1500, 100)])
def test_long_sequences_with_grouped_heads(stage, dtype, q_len, kv_len):
    assert_accurate_gradients(stage, *Shape(1, 2, 1, q_len, kv_len, 64, 64).random_inputs(dtype), causal=True)


@on_kernels(("gpu.mma", F16), ("gpu.hopper", F16))
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_many_work_items(stage, dtype, dim):
    """Each block of a persistent kernel meets long, short and wholly hidden ones."""
    inputs = Shape(4, 24, 24, 260, 260, dim, dim).random_inputs(dtype)
    assert_accurate_gradients(stage, *inputs, causal=True, q_offset=[0, -260, -130, 260])


@on_kernels(("cpu.parallel", F32), ("gpu.flash", F32))
@pytest.mark.parametrize(("q_len", "kv_len"), [(4, 131072), (131072, 4)])
def test_long_sums_of_one_sign(stage, dtype, q_len, kv_len):
    q, k, v = Shape(1, 1, 1, q_len, kv_len, 8, 8).random_inputs(dtype)
    assert_accurate_gradients(stage, q / 4, k + 3, v, d_out=np.ones_like(q))


@every_fast_backward
def test_rows_that_see_no_key_have_no_gradient(stage, dtype):
    mask = np.zeros((8, 8), bool)
    mask[:4, :4] = True
    found, _ = assert_accurate_gradients(stage, *Shape(1, 1, 1, 8, 8, 64, 64).random_inputs(dtype), mask=mask)
    assert all((gradient[..., 4:, :] == 0).all() for gradient in found.values())


@every_fast_backward
@both_calls
def test_a_bias_of_the_lowest_float32_gives_even_weights(stage, dtype, closure):
    """That row's gradients are those of scores that are all 0, but whose slopes are unchanged."""
    q, k, v = Shape(1, 1, 1, 70, 300, 64, 64).random_inputs(dtype)
    bias, d_out = np.zeros((70, 300), F32), normal_like(q)
    bias[:, :150] = bias[5] = np.finfo(F32).min
    d_out[..., 5, :] *= 50
    found, _, _ = run_backward(stage, q, k, v, d_out, closure=closure, bias=bias)
    even = np.where(bias < 0, -np.inf, 0)
    even[5] = -k[0, 0].astype(F64) @ q[0, 0, 5].astype(F64) / 8
    assert_each_meets(gradients.expect(d_out, q, k, v, bias=even), found)


@every_backward
@both_calls
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_near_1e11(stage, dtype, closure, sign):
    """The top key takes all of a row's weight, so its value gets all of the row's gradient."""
    generator = np.random.default_rng(0)
    q, k = np.zeros((2, 200, 64), dtype)
    q[:, :40] = sign * generator.uniform(3e4, 3.01e4, (200, 40))
    k[:, :40] = 200 * (30 + generator.permutation(200))[:, None]
    v, d_out = generator.uniform(-0.01, 0.01, (2, 200, 64)).astype(dtype)
    found, _, _ = run_backward(stage, q, k, v, d_out, closure=closure, scale=7.3, causal=True)
    truth = gradients.expect(d_out, q, k, v, scale=7.3, causal=True)["v"].values
    np.testing.assert_allclose(found["v"].astype(F64), truth, atol=2e-4)
    assert all(np.isfinite(gradient.astype(F64)).all() for gradient in found.values())


@every_backward
@pytest.mark.parametrize("level", [-150, -5000, 5000])
def test_scores_that_are_all_far_from_zero(stage, dtype, level):
    """A key past the end, whose score is 0, would then have a weight of infinity."""
    q, k, v = SHAPE.random_inputs(dtype)
    q[..., 0], k[..., 0] = 64, level / 8
    assert_accurate_gradients(stage, q, k, v, closure=False)


@both_devices
@both_calls
def test_huge_scores_where_forward_and_backward_are_different_stages(device, closure):
    q, k, v = on(device, *(1000 * x for x in Shape(1, 1, 1, 100, 100, 64, 64).random_inputs(F32)))
    (out, lse), backward = attnkit.attention_vjp(q, k, v, return_lse=True)
    d_out = normal_like(out)
    found = backward(d_out) if closure else attnkit.attention_backward(d_out, q, k, v, out, lse)
    np.testing.assert_allclose(as_dict(found)["v"], gradients.expect(d_out, q, k, v)["v"].values, atol=1e-5)


@every_backward
def test_one_nan_reaches_what_depends_on_it_and_no_other_head(stage, dtype):
    q, k, v = SHAPE.random_inputs(dtype)
    q[0, 0, 17, 3] = np.nan
    found, _, _ = run_backward(stage, q, k, v)
    for name, where in (("q", np.s_[0, 0, 17]), ("k", np.s_[0, 0]), ("v", np.s_[0, 0])):
        spoiled = np.zeros(found[name].shape, bool)
        spoiled[where] = True
        assert np.array_equal(np.isnan(found[name]), spoiled)


@every_fast_backward
def test_nan_in_the_padding_changes_no_bit(stage, dtype):
    def result(filler):
        q, k, v = SHAPE.random_inputs(dtype)
        d_out, d_lse, bias = normal_like(q), np.ones(q.shape[:3], F32), np.ones((2, 1, 150, 290), F16)
        q[0, :, 131:] = d_out[0, :, 131:] = d_lse[0, :, 131:] = bias[0, :, 131:] = filler
        k[0, :, 257:] = v[0, :, 257:] = bias[0, ..., 257:] = filler
        q[1, :, 5:] = d_out[1, :, 5:] = d_lse[1, :, 5:] = k[1] = v[1] = bias[1] = filler
        options = {"q_lengths": [131, 5], "kv_lengths": [257, 0], "bias": bias, "sinks": [0, 1, 2, 3]}
        return run_backward(stage, q, k, v, d_out, d_lse, ("bias", "sinks"), deterministic=True, **options)[0]

    with_nan, with_zeros = result(np.nan), result(0)
    for name, gradient in with_zeros.items():
        assert_same_bits(with_nan[name], gradient)
    assert not any(x.any() for x in (with_nan["q"][0, :, 131:], with_nan["k"][0, :, 257:], with_nan["v"][1]))


@every_fast_backward
def test_a_packed_sequence_has_the_bits_that_it_has_alone(stage, dtype):
    q, k, v = (x[0] for x in SHAPE._replace(q_len=270).random_inputs(dtype))
    d_out, queries, keys = normal_like(q), np.s_[:, 9:200], np.s_[:, 77:280]
    cu_seqlens = {"cu_seqlens_q": [0, 191], "cu_seqlens_k": [0, 203]}
    alone, _, _ = run_backward(stage, q[queries], k[keys], v[keys], d_out[queries], causal=True, **cu_seqlens)
    q[:, :9] = q[:, 200:] = k[:, :77] = v[:, :77] = k[:, 280:] = v[:, 280:] = np.nan
    cu_seqlens = {"cu_seqlens_q": [0, 0, 9, 200, 260], "cu_seqlens_k": [0, 5, 77, 280, 280]}
    found, _, _ = run_backward(stage, q, k, v, d_out, causal=True, **cu_seqlens)
    assert_same_gradients({"q": found["q"][queries], "k": found["k"][keys], "v": found["v"][keys]}, alone)
    # A sequence with no keys, one with no queries, and rows that belong to none.
    assert not any(x.any() for x in (found["q"][:, 200:], found["k"][:, :5], found["v"][:, 280:]))


@every_fast_backward
def test_many_short_packed_sequences(stage, dtype):
    cu_seqlens = np.cumsum([0, *np.random.default_rng(0).integers(0, 40, 60)])
    inputs = [x[0] for x in Shape(1, 3, 1, cu_seqlens[-1], cu_seqlens[-1], 64, 64).random_inputs(dtype)]
    assert_accurate_gradients(stage, *inputs, cu_seqlens_q=cu_seqlens, cu_seqlens_k=cu_seqlens, causal=True)


@every_fast_backward
def test_hidden_tiles_are_never_read(stage, dtype):
    """0 times NaN is NaN, so any tile that was visited would show."""
    q, k, v = Shape(1, 1, 1, 5000, 5000, 64, 64).random_inputs(dtype)
    d_out = normal_like(q)
    v[:, :, 1000:4000] = d_out[:, :, 1000:4000] = np.nan
    found, _, _ = run_backward(stage, q, k, v, d_out, mask_mod=gallery.sliding_window(50))
    for gradient in found.values():
        assert np.isfinite(np.delete(gradient, np.s_[600:4400], 2)).all()


@every_fast_backward
def test_dropout_uses_the_set_that_the_forward_pass_kept(stage, dtype):
    """With one-hot values and `d_out`, the result is the weights, and the gradient of v is their transpose."""
    q, eye = np.zeros((130, 64), dtype), np.eye(130, 64, dtype=dtype)
    options = {"dropout": 0.3, "seed": 5, "causal": True}
    for d_out, queries in ((eye, np.s_[:64]), (np.roll(eye, 66, 0), np.s_[66:])):
        found, _, _ = run_backward(stage, q, q, eye, d_out, **options)
        kept = attnkit.reference.attention(q, q, np.eye(130, dtype=dtype), **options) != 0
        assert np.array_equal(found["v"].T != 0, kept[queries])


@every_backward
@pytest.mark.parametrize("view", [*VIEWS, "broadcast"])
def test_views_give_the_bits_of_copies(stage, dtype, view):
    require(stage)
    library, inputs = arrays.library(stage.device), on(stage.device, *SHAPE.random_inputs(dtype))
    inputs = [normal_like(inputs[0]), *inputs]
    as_view = VIEWS.get(view, lambda x: library.broadcast_to(x[:1], x.shape))
    if view == "broadcast":
        inputs = [as_view(x).copy() for x in inputs]
    out, lse = attnkit.attention(*inputs[1:], causal=True, return_lse=True, stage=stage)

    def found(as_view, as_row_view):
        views = *map(as_view, (*inputs, out)), as_row_view(lse)
        return as_dict(attnkit.attention_backward(*views, d_lse=as_row_view(lse / 9), causal=True, stage=stage))

    assert_same_gradients(found(as_view, VIEWS["heads-inside"]), found(library.copy, library.copy))


@every_backward
def test_a_gradient_of_the_sum(stage, dtype):
    q, k, v = SHAPE.random_inputs(dtype)
    require(stage)
    ones = arrays.library(stage.device).broadcast_to(*on(stage.device, np.ones((), dtype)), q.shape)
    assert_accurate_gradients(stage, q, k, v, d_out=ones)


@every_backward
@pytest.mark.parametrize("empty", ["batch", "heads", "q_len", "kv_len"])
def test_empty_axes(stage, dtype, empty):
    inputs = SHAPE._replace(**{empty: 0}).random_inputs(dtype)
    found, _, _ = run_backward(stage, *inputs, causal=True)
    for gradient, like in zip(found.values(), inputs, strict=True):
        assert_same_bits(gradient, np.zeros_like(like))


@every_backward
@pytest.mark.parametrize(("axes", "layout"), [(2, "bhld"), (2, "blhd"), (3, "bhld"), (3, "blhd")])
def test_fewer_axes(stage, dtype, axes, layout):
    inputs = [x[0] if axes == 3 else x[0, 0] for x in SHAPE.random_inputs(dtype, layout if axes == 3 else "bhld")]
    assert_accurate_gradients(stage, *inputs, layout=layout, closure=False)


@every_fast_backward
@pytest.mark.parametrize(("batch", "heads"), [(65536, 1), (1, 65536)])
def test_more_sequences_or_heads_than_a_grid_axis_holds(stage, dtype, batch, heads):
    inputs = Shape(batch, heads, heads, 2, 3, 8, 8).random_inputs(dtype)
    d_out, last = normal_like(inputs[0]), np.s_[-1:, -1:]
    found, _, _ = run_backward(stage, *inputs, d_out)
    assert_each_meets(gradients.expect(*(x[last] for x in (d_out, *inputs))), {n: found[n][last] for n in "qkv"})


@every_backward
def test_four_threads_at_once_repeat_bit_for_bit(stage, dtype):
    inputs = [SHAPE.random_inputs(dtype, seed=seed) for seed in range(4)]
    alone = [run_backward(stage, *qkv, causal=True)[0] for qkv in inputs]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda qkv: run_backward(stage, *qkv, causal=True)[0], inputs * 2))
    for found, wanted in zip(together, alone * 2, strict=True):
        assert_same_gradients(found, wanted)


@every_fast_backward
@pytest.mark.parametrize("offset", [0, 3000])
def test_a_part_of_the_keys_takes_the_merged_result(stage, dtype, offset):
    """As in ring attention: the shares of d_q add up, and those of d_k and d_v lie side by side."""
    require(stage)
    q, k, v = SHAPE.random_inputs(dtype)
    q[..., 0], k[..., 0] = 8, offset
    q, k, v = on(stage.device, q, k, v)
    out, lse = attnkit.attention(q, k, v, return_lse=True, stage=stage)
    d_out, parts = normal_like(out), (np.s_[:, :, :100], np.s_[:, :, 100:])
    first, second = (as_dict(attnkit.attention_backward(d_out, q, k[x], v[x], out, lse, stage=stage)) for x in parts)
    found = {"q": first["q"] + second["q"], **{x: np.concatenate([first[x], second[x]], 2) for x in "kv"}}
    assert_each_meets(gradients.expect(d_out, q, k, v), found)


@pytest.fixture
def one_pass(monkeypatch):
    monkeypatch.setattr(hopper, "ONE_PASS_LENGTH", {False: 1, True: 1})
    return attnkit.stage("gpu.hopper", atomics=1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"causal": True, "q_offset": -133, "layout": "blhd"}], ids=str
)
@pytest.mark.parametrize(
    "shape",
    [
        Shape(1, 1, 1, 17, 1, 64, 64),
        Shape(2, 6, 2, 393, 257, 64, 64),
        Shape(1, 2, 1, 383, 650, 128, 128),
        Shape(2, 2, 2, 130, 130, 88, 40),
        Shape(3, 100, 50, 70, 140, 24, 64),  # more work items than multiprocessors
    ],
    ids=str,
)
def test_hopper_in_one_pass(one_pass, shape, options):
    inputs, launched = shape.random_inputs(F16, options.get("layout", "bhld")), []
    with launch.watching(lambda each: (launched.append(each.function.name), each.start())):
        assert_accurate_gradients(one_pass, *inputs, **options)
    assert launched[-2:] == ["hopper_backward", "convert_dq"]


@pytest.mark.gpu
@pytest.mark.parametrize("size", [3, 30])
def test_one_pass_with_all_scores_far_below_zero(one_pass, size):
    """The keys that pad the last tile then have infinite weights."""
    q, k, v = Shape(1, 1, 1, 100, 70, 128, 128).random_inputs(F16)
    assert_accurate_gradients(one_pass, size + q, -size + k / 8, v, closure=False)


def test_atomics_are_used_only_where_they_are_asked_for():
    def passes(stage, **options):
        traced = problem(F16, 128, length=8192, **options)
        programs = kernel_of(stage, traced, "backward").programs(traced, card(90))
        return sum(program.file == "backward/5_hopper.cu" for program in programs)

    assert [passes("gpu.hopper:atomics=1"), passes("gpu.hopper:atomics=1", deterministic=True)] == [1, 2]
    assert [passes("gpu.hopper"), passes("gpu.hopper:atomics=0")] == [2, 2]
