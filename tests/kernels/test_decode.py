"""A few queries against many keys, which the fast stages give to kernels of their own."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.asserts import assert_accurate, assert_meets, assert_same_bits, require, run
from support.inputs import VIEWS, on, random_call
from support.params import BF16, F16, F32, F64, every_variant_kernel, on_kernels

import attnkit
from attnkit import gallery
from attnkit.verify import accuracy
from attnkit.verify.cases import VARIANTS, Shape

SHAPE = Shape(2, 6, 2, 3, 2200, 64, 64)  # several splits, the last of which ends inside a block
every_decoder = on_kernels(("cpu.parallel", F32), ("gpu.flash", F32), ("gpu.mma", BF16))


def chosen(stage, dtype, shape, **options):
    require(stage)
    return attnkit.explain(*on(stage.device, *shape.random_inputs(dtype)), stage=stage, **options).configuration


@every_variant_kernel
def test_it_is_chosen_for_up_to_16_queries_unless_tiles_are_set(stage, dtype):
    def decodes(stage, q_len, **options):
        return "decode" in chosen(stage, dtype, SHAPE._replace(q_len=q_len), **options)["source"]

    assert [decodes(stage, q_len) for q_len in (1, 16, 129)] == [True, True, False]
    assert [decodes(stage, q_len, deterministic=True) for q_len in (16, 17)] == [True, False]
    assert decodes(stage, 129, q_lengths=[1, 16])
    assert not (stage.tunable and decodes(attnkit.stage(stage, block_kv=64), 1))
    mixed = chosen(stage, dtype, SHAPE._replace(q_len=129), q_lengths=[1, 129])
    assert "decode" in mixed["short_sequences"]
    assert "decode" not in mixed["source"]


@on_kernels(
    *(("cpu.parallel", x) for x in (F64, F32, F16, BF16)),
    *(("gpu.flash", x) for x in (F64, F32, F16)),
    ("gpu.mma", F16),
    ("gpu.hopper", BF16),
)
@pytest.mark.parametrize(("group", "q_len"), [(1, 1), (4, 1), (7, 1), (5, 3), (5, 6), (9, 16)])
@pytest.mark.parametrize(("kv_len", "dims"), [(1, (128, 128)), (2049, (128, 64)), (2047, (33, 7)), (130, (256, 80))])
def test_groups_queries_and_dims(stage, dtype, group, q_len, kv_len, dims):
    inputs = Shape(2, 2 * group, 2, q_len, kv_len, *dims).random_inputs(dtype)
    assert_accurate(stage, *inputs, causal=True, deterministic=kv_len == 1)


@on_kernels(("cpu.parallel", F32), ("gpu.flash", F32), ("gpu.flash", F64))
def test_the_widest_heads(stage, dtype):
    assert_accurate(stage, *Shape(1, 3, 1, 2, 700, 576, 500).random_inputs(dtype))


@every_decoder
@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant(stage, dtype, name):
    assert_accurate(stage, *SHAPE.random_inputs(dtype), **VARIANTS[name](SHAPE))


@pytest.mark.slow
@every_decoder
@settings(max_examples=8)
@given(st.integers(0, 2**32))
def test_random_combinations(stage, dtype, seed):
    inputs, options = random_call(np.random.default_rng(seed), dtype, longest=(24, 2500))
    assert_accurate(stage, *inputs, **options)


@every_decoder
def test_a_mask_that_differs_between_the_heads_of_a_group(stage, dtype):
    assert_accurate(stage, *SHAPE.random_inputs(dtype), mask_mod=lambda b, h, _, kv_pos: kv_pos // 40 == 50 - 9 * h + b)


@every_decoder
def test_one_long_sequence_among_many_short_ones(stage, dtype):
    lengths = np.random.default_rng(0).integers(0, 40, 1100)
    lengths[777] = 9000
    inputs = [x[0] for x in Shape(1, 2, 1, 1100, lengths.sum(), 32, 32).random_inputs(dtype)]
    assert_accurate(stage, *inputs, cu_seqlens_q=range(1101), cu_seqlens_k=[0, *lengths.cumsum()])


@every_decoder
@pytest.mark.parametrize("step", [1, 5])
def test_token_by_token_equals_one_causal_call(stage, dtype, step):
    q, k, v = Shape(2, 4, 2, 150, 150, 64, 64).random_inputs(dtype)
    options = {"causal": True, "window": (40, 0), "alibi_slopes": [0.1, 0.2, 0.01, 0], "dropout": 0.1, "seed": 3}
    steps = [
        run(stage, q[:, :, end - step : end], k, v, kv_lengths=[end] * 2, **options) for end in range(step, 151, step)
    ]
    assert_meets(accuracy.expect(q, k, v, **options), [np.concatenate(parts, 2) for parts in zip(*steps, strict=True)])


@every_variant_kernel
@pytest.mark.parametrize(("queries", "keys"), [(2, 4100), (1, 9), (40, 4100), (150, 150)])
def test_a_sequence_has_the_same_bits_alone_and_in_any_batch(stage, dtype, queries, keys):
    q, k, v = Shape(4, 6, 2, 200, 4200, 64, 64).random_inputs(dtype)
    options = {"causal": True, "deterministic": True}
    alone = run(stage, q[1:2, :, :queries], k[1:2, :, :keys], v[1:2, :, :keys], **options)
    lengths = on(stage.device, [200, queries, 0, 16], [300, keys, 5, 4200])
    options |= {"q_lengths": lengths[0], "kv_lengths": lengths[1]}
    q[1, :, queries:] = k[1, :, keys:] = v[1, :, keys:] = np.nan
    for found, wanted, padding in zip(assert_accurate(stage, q, k, v, **options), alone, (0, -np.inf), strict=True):
        assert_same_bits(found[1:2, :, :queries], wanted)
        assert (found[1, :, queries:] == padding).all()


@pytest.mark.parametrize("name", ["q_lengths", "kv_lengths", "q_offset", "kv_offset"])
def test_a_kept_plan_follows_values_that_change_in_place(name):
    inputs = SHAPE.random_inputs(F32)
    options = {"q_lengths": [3, 3], "kv_lengths": [9, 2200], "q_offset": [5, 5], "kv_offset": [0, 0]}
    options = {key: np.array(values) for key, values in options.items()}
    for value in (1, 2):
        options[name][1] = value
        assert_accurate(attnkit.stage("cpu.parallel"), *inputs, causal=True, **options)


def test_the_number_of_threads_changes_no_bit():
    one, five = (run(attnkit.stage("cpu.parallel", threads=n), *SHAPE.random_inputs(F32))[0] for n in (1, 5))
    assert_same_bits(one, five)


@every_decoder
@pytest.mark.parametrize("view", VIEWS)
def test_views_give_the_bits_of_copies(stage, dtype, view):
    inputs = SHAPE.random_inputs(dtype)
    wanted, _ = run(stage, *inputs)
    q, k, v, out = map(VIEWS[view], on(stage.device, *inputs, np.full_like(wanted, np.nan)))
    assert_same_bits(attnkit.attention(q, k, v, out=out, stage=stage), wanted)


@every_decoder
def test_hidden_blocks_are_never_read(stage, dtype):
    q, k, v = SHAPE.random_inputs(dtype)
    expected = accuracy.expect(q, k, v, mask_mod=gallery.sliding_window(100))
    k[:, :, :2000] = v[:, :, :2000] = np.nan
    assert_meets(expected, run(stage, q, k, v, mask_mod=gallery.sliding_window(100)))


@every_decoder
def test_one_nan_reaches_exactly_what_depends_on_it(stage, dtype):
    q, k, v = SHAPE.random_inputs(dtype)
    q[0, 0, 1, 3] = k[0, 1, 1500, 5] = v[1, 0, 7, 9] = np.nan
    spoiled = np.zeros(q.shape, bool)
    spoiled[0, 0, 1] = spoiled[0, 3:] = spoiled[1, :3, :, 9] = True
    assert np.array_equal(np.isnan(run(stage, q, k, v)[0]), spoiled)


@every_decoder
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_near_1e11(stage, dtype, sign):
    q, k, v = Shape(1, 1, 1, 2, 2200, 64, 64).random_inputs(dtype)
    q[..., :8], k[..., :8] = sign * 4e4, 2.0**19
    k[0, 0, 1234, :8] *= 2.0**sign
    assert (run(stage, q, k, v, scale=7.3)[0] == v[0, 0, 1234]).all()


@every_decoder
def test_a_bias_of_the_lowest_float32_gives_the_mean(stage, dtype):
    q, k, v = SHAPE.random_inputs(dtype)
    out, _ = run(stage, q, k, v, bias=np.full(1, np.finfo(F32).min))
    assert accuracy.expect(np.zeros_like(q), k, v)[0].judge(out).passed


@on_kernels(("gpu.flash", F32), ("gpu.mma", BF16))
def test_cuts_on_the_gpu_that_overlap_give_nan(stage, dtype):
    q, k, v = (x[0] for x in Shape(1, 64, 1, 16, 100, 64, 64).random_inputs(dtype))
    cu_seqlens = {"cu_seqlens_q": [0, *[16, 0] * 200], "cu_seqlens_k": [0, *[100, 0] * 200]}
    out, _ = run(stage, q, k, v, **{name: on("gpu", values)[0] for name, values in cu_seqlens.items()})
    assert np.isnan(out).all()


@pytest.mark.gpu
@pytest.mark.parametrize("q_len", [17, 70, 128])
@pytest.mark.parametrize(
    "options", [{}, {"q_lengths": [17, 3], "kv_lengths": [2100, 900]}, {"window": (500, 0)}], ids=str
)
def test_a_few_dozen_queries_on_many_keys_are_decoded(q_len, options):
    stage, inputs = attnkit.stage("gpu.mma"), Shape(2, 4, 2, q_len, 2100, 64, 64).random_inputs(F16)
    assert_accurate(stage, *inputs, causal=True, **options)
    for deterministic, source in ((False, "decode/2_mma.cu"), (True, "forward/4_mma.cu")):
        assert source in str(attnkit.explain(*on("gpu", *inputs), stage=stage, deterministic=deterministic, **options))
