"""`gpu.fp8` beyond the matrix: its errors on hard inputs, its range, and that its rule can fail."""

import numpy as np
import pytest
from support.asserts import assert_accurate, assert_meets, assert_same_bits, expect, require, run
from support.inputs import PROSE, host, on
from support.params import BF16, F16, F32, needs_nvrtc
from tokenizers import Tokenizer

import attnkit
from attnkit import lab, nn
from attnkit.dispatch import registry
from attnkit.emulator.instructions.tensor_cores_8_bit import narrow_sum
from attnkit.verify import fp8_accuracy
from attnkit.verify.cases import INDICES, Shape

FP8 = attnkit.stage("gpu.fp8")
SHAPE = Shape(1, 2, 1, 130, 300, 64, 64)
LONG = Shape(1, 1, 1, 130, 131072, 128, 128)


@pytest.fixture(
    params=[
        pytest.param("emulated", marks=[needs_nvrtc, pytest.mark.slow]),
        pytest.param("card", marks=pytest.mark.gpu),
    ]
)
def hopper(request):
    """Runs a test in the emulator, so that CI has it, and on a card."""
    if request.param == "card":
        yield require(FP8)
    else:
        with lab.emulator(90):
            yield


def error_of(q, k, v, **options):
    """The relative RMS error, of a result that also meets the rule."""
    expected, results = expect(FP8, q, k, v, **options), run(FP8, q, k, v, **options)
    assert_meets(expected, results)
    return expected[0].judge(results[0]).error


def test_it_is_never_chosen_and_has_no_backward_pass():
    assert FP8 not in registry.fastest_first("gpu")
    with lab.emulator(90):
        inputs = on("gpu", *SHAPE.random_inputs(BF16))
        assert attnkit.explain(*inputs).stage == "gpu.hopper"
        with pytest.raises(attnkit.UnsupportedError, match=r"no backward pass\. Stages that can: gpu\.hopper"):
            attnkit.attention_vjp(*inputs, stage=FP8)
        with pytest.raises(attnkit.UnsupportedError, match="takes float16 and bfloat16, not float32"):
            attnkit.attention(*SHAPE.random_inputs(F32), stage=FP8)


def test_what_stays_in_16_bits():
    def source(shape, **options):
        return attnkit.explain(*shape.random_inputs(BF16), stage=FP8, **options).configuration["source"]

    with lab.emulator(90):
        assert source(SHAPE) == source(SHAPE, **INDICES["blocks-of-128"](SHAPE)) == "cuda_src/forward/6_fp8.cu"
        assert source(SHAPE._replace(q_len=1)) == "cuda_src/decode/2_mma.cu"
        assert source(SHAPE, **INDICES["tokens"](SHAPE)) == "cuda_src/forward/4_mma.cu"


@pytest.mark.parametrize("keys", [100, 4096])
def test_the_rule_catches_a_lost_key(keys):
    q, k, v = Shape(1, 1, 1, 1024, keys, 64, 64).random_inputs(BF16)
    expected, _ = fp8_accuracy.expect(q, k, v)
    assert expected.judge(expected.values.astype(BF16)).passed
    assert not expected.judge(attnkit.reference.attention(q, k[:, :, :-1], v[:, :, :-1])).passed


def test_the_rule_catches_an_accumulator_that_is_not_flushed():
    """Equal weights on values that e4m3 holds exactly, so the accumulator makes all the error."""
    v = np.random.default_rng(0).integers(8, 16, (4096, 64)).astype(F32)
    expected, _ = fp8_accuracy.expect(*(x.astype(BF16) for x in (np.zeros((64, 64)), v, v)))

    def mean_in_blocks_of(keys):
        sums = np.zeros((len(v) // keys, 64), F32)
        for terms in v.reshape(len(sums), -1, 32, 64).transpose(1, 2, 0, 3):
            sums = narrow_sum(np.concatenate([terms, sums[None]]))
        return np.broadcast_to(sums.sum(0) / len(v), (64, 64))

    assert expected.judge(mean_in_blocks_of(128)).passed
    assert not expected.judge(mean_in_blocks_of(len(v))).passed


def test_the_rule_catches_nan_and_twice_the_noise():
    expected, of_lse = fp8_accuracy.expect(*SHAPE.random_inputs(BF16))
    noise = np.random.default_rng(0).standard_normal(expected.values.shape) * expected.values.std()
    assert expected.judge(expected.values + 0.03 * noise).passed
    assert not expected.judge(expected.values + 0.075 * noise).passed
    assert not of_lse.judge(of_lse.values + 0.15).passed
    for each in (expected, of_lse):
        spoilt = each.values.copy()
        spoilt.flat[5] = np.nan
        assert not each.judge(spoilt).passed


@pytest.mark.parametrize("options", [{}, {"sinks": [0.0, 60.0]}, {"softcap": 100.0}], ids=str)
def test_keys_with_a_large_mean(hopper, options):
    """`lse`, sinks and a softcap all need the scores as they were before the keys were centred."""
    q, k, v = SHAPE.random_inputs(F32)
    k += 30 * np.random.default_rng(1).standard_normal(64, F32)
    assert error_of(*(x.astype(F16) for x in (q, k, v)), **options) < 0.06


def test_outliers(hopper):
    generator = np.random.default_rng(1)
    inputs = [x * np.where(generator.random(x.shape) < 0.001, 10, 1) for x in SHAPE.random_inputs(F32)]
    assert error_of(*(x.astype(BF16) for x in inputs)) < 0.04


def test_small_weights_survive_beside_a_sink(hopper):
    """The result comes from keys whose weights are 2^-20 of the largest, which e4m3 alone could not hold."""
    q, k, v = SHAPE.random_inputs(BF16)
    q[..., 0], k[..., 0], k[:, :, 0, 0], v[:, :, :192] = 8, 0, 14, 0  # all of the sink's block
    out, _ = run(FP8, q, k, v)
    truth = attnkit.reference.attention(q, k, v)
    assert np.median(np.linalg.norm(out - truth, axis=-1) / np.linalg.norm(truth, axis=-1)) < 0.15


def test_equal_values_do_not_all_round_the_same_way(hopper):
    q, k, v = SHAPE.random_inputs(F16)
    assert error_of(q, k, np.broadcast_to(v[:, :, :1], v.shape)) < 0.01


@pytest.mark.parametrize("zero", ["q", "k", "v", "qkv"])
def test_blocks_of_zeros(hopper, zero):
    inputs = dict(zip("qkv", SHAPE.random_inputs(BF16), strict=True))
    for name in zero:
        inputs[name][:, :, :128] = 0
    assert_accurate(FP8, *inputs.values())
    assert_accurate(FP8, *(0 * x if name in zero else x for name, x in inputs.items()))


@pytest.mark.parametrize(
    ("dtype", "sizes", "scale"),
    [
        (BF16, (1e30, 1e-30, 1e30), 0.1),
        (BF16, (1e-30, 1e30, 1e-30), 0.1),
        (BF16, (1e15, 1e15, 1), 1e-31),
        (BF16, (1e-15, 1e-15, 1), 1e29),
        (BF16, (1e-38, 1e-38, 1), 0.1),
        (BF16, (1e17, 1e17, 1), 0.1),
        (F16, (1e4, 1e4, 1e4), 1e-9),
        (F16, (1e4, 1e4, 1e4), 0.1),
        (F16, (1e-6, 1e-6, 1), 1e11),
    ],
    ids=str,
)
def test_huge_and_tiny_values(hopper, dtype, sizes, scale):
    inputs = [(size * x).astype(dtype) for size, x in zip(sizes, SHAPE.random_inputs(F32), strict=True)]
    assert_accurate(FP8, *inputs, scale=scale)


def test_a_huge_hidden_key_costs_the_others_nothing(hopper):
    q, k, v = SHAPE.random_inputs(BF16)
    keep = np.arange(SHAPE.kv_len) != SHAPE.kv_len // 2  # one of those that the centre is taken from
    expected = expect(FP8, q, k, v, mask=keep)
    k[:, :, ~keep] = 1e20
    assert_meets(expected, run(FP8, q, k, v, mask=keep))


@pytest.mark.parametrize("size", [2.5, 30])
def test_hidden_keys_that_are_larger_than_the_rest(hopper, size):
    """The smaller size is about the most that still shares a scale. Large scores magnify what that costs."""
    q, k, v = SHAPE.random_inputs(F32)
    keep = np.arange(SHAPE.kv_len) % 64 >= 8
    k[:, :, ~keep] *= size
    assert error_of(*(x.astype(BF16) for x in (4 * q, k, v)), mask=keep) < 0.05


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("causal", [False, True])
def test_blocks_with_and_without_common_scales(hopper, dim, causal):
    """Each lane's keys have a size of their own, and one large key spoils the common scale of one lane in one block."""
    q, k, v = Shape(1, 1, 1, 130, 1000, dim, dim).random_inputs(F32)
    k *= np.resize(np.repeat([0.5, 1, 1.5, 2], 2), (1000, 1))
    k[:, :, 402] *= 20
    assert error_of(*(x.astype(BF16) for x in (q, k, v)), causal=causal) < 0.04


def test_a_common_scale_with_scores_too_large_for_the_offset(hopper):
    """Each query's weight is all on one key, whose score is about a million."""
    _, k, v = Shape(1, 1, 1, 130, 960, 64, 64).random_inputs(BF16)
    k = (k / np.linalg.norm(k.astype(F32), axis=-1, keepdims=True)).astype(BF16)
    chosen = np.arange(130) * 7
    out, _ = run(FP8, k[:, :, chosen], k, v, scale=1e6)
    np.testing.assert_allclose(out.astype(F32), v[:, :, chosen].astype(F32), rtol=0.14, atol=1e-3)


@pytest.mark.parametrize("name", ["blocks-of-128", "blocks-of-64", "tokens"])
def test_indices(hopper, name):
    shape = SHAPE._replace(q_len=290)
    assert_accurate(FP8, *shape.random_inputs(BF16), causal=True, **INDICES[name](shape))


@pytest.mark.parametrize("quantized", [False, True])
def test_a_prompt_from_a_cache(hopper, quantized):
    q, k, v = on("gpu", *SHAPE.random_inputs(BF16))
    cache = attnkit.KVCache(1, 1, 64, max_length=512, dtype=BF16, device="gpu", quantized=quantized)
    cache.append(k, v)
    out = host(cache.attend(q, stage=FP8))
    assert_same_bits(out[0], run(FP8, q[0], *cache.read(0), causal=True, kv_lengths=[300])[0])


def test_with_deterministic_a_sequence_has_the_same_bits_in_any_batch(hopper):
    q, k, v = SHAPE._replace(batch=2).random_inputs(BF16)
    padded, _ = run(FP8, q, k, v, q_lengths=[130, 70], kv_lengths=[300, 200], deterministic=True)
    alone, _ = run(FP8, q[1:, :, :70], k[1:, :, :200], v[1:, :, :200], deterministic=True)
    assert_same_bits(padded[1:, :, :70], alone)


@pytest.mark.parametrize("layer", [0, 3, 7])
def test_real_activations(hopper, gpt2, layer):
    ids = Tokenizer.from_pretrained(gpt2).encode(PROSE).ids[:256]
    q, k, v = (x[:, :4].astype(F16) for x in nn.load_gpt2(gpt2).qkv([ids], layer))
    assert error_of(q, k, v, causal=True) < 0.04


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("v_mean", [0, 1])
def test_131072_equal_weights(v_mean):
    q, k, v = LONG.random_inputs(F32)
    assert error_of(*(x.astype(BF16) for x in (0 * q, k, v + v_mean))) < 0.01


@pytest.mark.gpu
@pytest.mark.slow
def test_a_key_planted_among_131072_is_retrieved():
    """Each query has a key of its own, which gets a few hundredths of the weight. The other values have a mean."""
    q, k, v = (x[0, 0] for x in LONG.random_inputs(F32))
    planted = np.linspace(0, LONG.kv_len - 1, LONG.q_len).astype(int)
    k[planted] = 9 * 128**0.5 * q / (q**2).sum(-1, keepdims=True)
    out, _ = assert_accurate(FP8, *(x.astype(BF16) for x in (q, k, v + 1)))
    assert np.array_equal(((out.astype(F32) - 1) @ v.T / np.linalg.norm(v, axis=-1)).argmax(-1), planted)
