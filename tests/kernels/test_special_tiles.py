"""The kernels and tiles that only certain sizes choose on a GPU. Thresholds are lowered, to keep tests small."""

import contextlib

import numpy as np
import pytest
from support.asserts import assert_accurate, assert_accurate_gradients, assert_same_bits, require, run, run_backward
from support.inputs import VIEWS, on, paged
from support.params import BF16, F16, on_kernels

import attnkit
from attnkit.core import problem
from attnkit.device import cuda_runtime, launch
from attnkit.gpu import mma_backward, order, rounding, split_kv
from attnkit.verify.cases import OPTIONS, VARIANTS, Shape

pytestmark = pytest.mark.gpu
HOPPER, MMA = attnkit.stage("gpu.hopper"), attnkit.stage("gpu.mma")


@contextlib.contextmanager
def launching(file, **macros):
    """Fails unless that file runs inside it, with those macros."""
    launched = []
    with launch.watching(lambda each: (launched.append(each.function), each.start())):
        yield
    assert any(each.program.file == file and macros.items() <= each.macros.items() for each in launched)


def normal(*shape, dtype):
    return np.random.default_rng(3).standard_normal(shape).astype(dtype)


DOZENS = Shape(2, 6, 2, 50, 2100, 64, 64)


@pytest.fixture
def decodes_dozens(monkeypatch):
    monkeypatch.setattr(split_kv, "beats_forward", lambda *_: True)


@pytest.mark.usefixtures("decodes_dozens")
class TestDecodingWithWgmma:
    @pytest.mark.parametrize("dims", [(128, 128), (256, 256), (192, 128), (40, 72), (33, 7)], ids=str)
    @pytest.mark.parametrize(("group", "q_len"), [(1, 17), (4, 64), (3, 128), (9, 16)])
    def test_shapes(self, dims, group, q_len):
        with launching("decode/2_hopper.cu"):
            assert_accurate(HOPPER, *Shape(2, 2 * group, 2, q_len, 2100, *dims).random_inputs(F16), causal=True)

    @pytest.mark.parametrize("name", [*OPTIONS, *VARIANTS])
    def test_each_option(self, name):
        options = (OPTIONS | VARIANTS)[name](DOZENS)
        with launching("decode/2_hopper.cu"):
            assert_accurate(HOPPER, *DOZENS.random_inputs(BF16, options.get("layout", "bhld")), **options)

    @pytest.mark.parametrize("page_size", [1, 5, 16, 256])
    def test_pages_that_end_in_nan(self, page_size):
        q, k, v = DOZENS.random_inputs(F16)
        k, v, table = paged(k, v, lengths := [2100, 777], page_size)
        with launching("decode/2_hopper.cu"):
            assert_accurate(HOPPER, q, k, v, page_table=table, kv_lengths=lengths, q_lengths=[50, 21], causal=True)

    @pytest.mark.parametrize("view", VIEWS)
    def test_views_give_the_bits_of_copies(self, view):
        wanted, _ = run(HOPPER, *(inputs := DOZENS.random_inputs(F16)))
        q, k, v, out = map(VIEWS[view], on("gpu", *inputs, np.full_like(wanted, np.nan)))
        assert_same_bits(attnkit.attention(q, k, v, out=out, stage=HOPPER), wanted)

    def test_scores_near_1e11(self):
        q, k, v = DOZENS.random_inputs(BF16)
        q[..., :8], k[..., :8] = 4e4, 2.0**19
        k[:, :, 1234, :8] *= 2
        assert (run(HOPPER, q, k, v, scale=7.3)[0] == v[:, :, 1234:1235].repeat(3, 1)).all()


@pytest.mark.parametrize("long_ones", [(), (0,), (69,), (30, 31), (2, 66)], ids=str)
@pytest.mark.parametrize("heads", [1, 6])
def test_long_sequences_anywhere_among_decoded_ones(long_ones, heads):
    queries = np.random.default_rng(0).integers(0, 4, 70)
    queries[[*long_ones]] = 300
    starts = [np.cumsum([0, *each]) for each in (queries, queries + 40)]
    inputs = [x[0] for x in Shape(1, heads, 1, starts[0][-1] + 5, starts[1][-1], 64, 64).random_inputs(F16)]
    require(HOPPER)
    cu_seqlens_q, cu_seqlens_k = on("gpu", *starts)
    with launching("forward/5_hopper.cu", SKIPS_DECODED=True):
        assert_accurate(HOPPER, *inputs, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, causal=True)


@pytest.mark.parametrize("name", ["plain", "causal", "bias", "lengths", "everything"])
@pytest.mark.parametrize("dim", [32, 64])
def test_many_small_heads_take_small_blocks(name, dim, monkeypatch):
    monkeypatch.setattr(problem, "MANY_HEADS", 8)
    shape = Shape(2, 4, 2, 49, 61, dim, dim)
    options = (OPTIONS | VARIANTS)[name](shape)
    with launching("forward/4_mma.cu", BLOCK_Q=64):
        assert_accurate(HOPPER, *shape.random_inputs(F16), **options)
    with launching("backward/4_mma.cu", BLOCK_RESIDENT=64):
        assert_accurate_gradients(HOPPER, *shape.random_inputs(F16), wrt=options.keys() & {"bias"}, **options)


@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"causal": True, "q_offset": -200, "sinks": [1, 2]}], ids=str
)
def test_many_long_heads_take_three_consumers(options, monkeypatch):
    monkeypatch.setattr(problem, "LONG_LENGTH", 1)
    monkeypatch.setattr(problem, "MANY_ROWS", 1)
    with launching("forward/5_hopper.cu", BLOCK_Q=192, BLOCK_KV=80):
        assert_accurate(HOPPER, *Shape(2, 2, 1, 450, 401, 128, 128).random_inputs(F16), **options)


def require_room(dim):
    require(MMA)
    if dim > 64 and cuda_runtime.current_gpu().shared_bytes < (163 if dim <= 128 else 227) * 1024:
        pytest.skip("this card has too little shared memory for one pass")


class TestOrderedSumOfDq:
    @pytest.fixture
    def at_any_length(self, monkeypatch):
        monkeypatch.setattr(mma_backward, "ONE_PASS_LENGTH", 1)

    @pytest.mark.usefixtures("at_any_length")
    @pytest.mark.parametrize(
        "options",
        [
            {},
            {"causal": True},
            {"causal": True, "q_offset": [-133, 1000], "layout": "blhd"},
            {"causal": True, "q_offset": -999},
        ],
        ids=str,
    )
    @pytest.mark.parametrize(
        "shape",
        [
            Shape(2, 1, 1, 17, 1, 64, 64),
            Shape(2, 6, 2, 393, 257, 64, 64),
            Shape(2, 2, 1, 383, 650, 128, 128),
            Shape(2, 2, 2, 130, 300, 100, 40),
            Shape(2, 2, 1, 200, 390, 256, 256),
        ],
        ids=str,
    )
    def test_shapes(self, shape, options):
        require_room(shape.dim)
        with launching("backward/4_mma.cu", ORDERED_DQ=True):
            assert_accurate_gradients(MMA, *shape.random_inputs(F16, options.get("layout", "bhld")), **options)

    @pytest.mark.usefixtures("at_any_length")
    @pytest.mark.parametrize("size", [3, 30])
    def test_all_scores_far_below_zero(self, size):
        """The keys that pad the last tile then have infinite weights."""
        q, k, v = Shape(1, 1, 1, 100, 170, 128, 128).random_inputs(F16)
        assert_accurate_gradients(MMA, size + q, -size + k / 8, v, closure=False)

    @pytest.mark.slow
    @pytest.mark.parametrize("causal", [False, True])
    @pytest.mark.parametrize(
        "shape", [Shape(3, 4, 2, 4096, 4100, 64, 64), Shape(1, 1, 1, 4100, 40000, 128, 128)], ids=str
    )
    def test_more_blocks_than_the_card_holds_repeat_bit_for_bit(self, shape, causal):
        require_room(shape.dim)
        inputs = shape.random_inputs(F16)
        with launching("backward/4_mma.cu", ORDERED_DQ=True):
            first, *others = (run_backward(MMA, *inputs, causal=causal)[0]["q"] for _ in range(3))
        for other in others:
            assert_same_bits(other, first)
        lengths = {"q_lengths": [shape.q_len] * shape.batch, "kv_lengths": [shape.kv_len] * shape.batch}
        with launching("backward/4_mma.cu", MAKES_D_Q=True):
            in_two_passes = run_backward(MMA, *inputs, causal=causal, **lengths)[0]["q"].astype(float)
        assert np.abs(first - in_two_passes).max() < 4e-3 * np.abs(in_two_passes).max()


BIASES = {
    "shared": lambda batch: (2, 384, 456),
    "for each sequence": lambda batch: (batch, 2, 384, 456),
    "for each key": lambda batch: (batch, 1, 1, 456),
}


@on_kernels(("gpu.hopper", F16), ("gpu.hopper", BF16), ("gpu.mma", BF16))
@pytest.mark.parametrize("dim", [32, 128])
@pytest.mark.parametrize("batch", [2, 3], ids=["two terms", "three terms"])
@pytest.mark.parametrize("kind", BIASES)
def test_a_large_aligned_bias(stage, dtype, dim, batch, kind, monkeypatch):
    monkeypatch.setattr(order, "usable_l2_bytes", lambda gpu: 0)
    monkeypatch.setattr(rounding, "MIN_SIZE", 0)
    inputs, bias = (
        Shape(batch, 2, 1, 384, 456, dim, dim).random_inputs(dtype),
        normal(*BIASES[kind](batch), dtype=dtype),
    )
    bias[..., 5::7] = -np.inf
    assert_accurate(stage, *inputs, bias=bias)
    found, _ = assert_accurate_gradients(stage, *inputs, bias=bias, wrt=["bias"])
    assert found["bias"].dtype == dtype
    assert not found["bias"][..., 5::7].any()


@pytest.mark.parametrize("name", ["causal", "lengths", "window", "documents", "softcap", "dropout"])
@pytest.mark.parametrize("dim", [32, 64])
def test_an_aligned_bias_with_other_options(name, dim):
    shape = Shape(2, 2, 1, 400, 520, dim, dim)
    inputs, options = (
        shape.random_inputs(F16),
        (OPTIONS | VARIANTS)[name](shape) | {"bias": normal(2, 400, 520, dtype=F16)},
    )
    assert_accurate(HOPPER, *inputs, **options)
    assert_accurate_gradients(HOPPER, *inputs, wrt=["bias"], **options)


@on_kernels(("gpu.flash", F16), ("gpu.hopper", BF16))
def test_two_terms_for_each_element_of_a_bias_repeat_bit_for_bit(stage, dtype):
    inputs, bias = Shape(2, 2, 1, 150, 211, 64, 64).random_inputs(dtype), normal(2, 150, 211, dtype=dtype)
    found, _ = assert_accurate_gradients(stage, *inputs, bias=bias, wrt=["bias"], deterministic=True)
    assert_same_bits(
        run_backward(stage, *inputs, bias=bias, wrt=["bias"], deterministic=True)[0]["bias"], found["bias"]
    )


@on_kernels(("gpu.mma", F16), ("gpu.hopper", F16))
def test_a_softcap_gives_the_same_bits_whether_or_not_a_warps_scores_are_all_small(stage, dtype):
    q, k, v = Shape(1, 1, 1, 200, 100, 64, 64).random_inputs(dtype)
    all_small = assert_accurate(stage, q, k, v, softcap=30.0)
    q[:, :, ::16] *= 40
    for found, wanted in zip(assert_accurate(stage, q, k, v, softcap=30.0), all_small, strict=True):
        assert_same_bits(found[:, :, 1::16], wanted[:, :, 1::16])


def test_tanh_is_within_four_units_in_the_last_place():
    """With one key, `lse` is the score."""
    scores = np.concatenate([np.geomspace(1e-20, 20, 4000), -np.linspace(0.5, 0.7, 4000)]).astype("f4")
    one = np.ones((1, 1), np.float32)
    _, lse = run(attnkit.stage("gpu.flash"), scores[:, None], one, one, score_mod=lambda s, *_: np.tanh(s))
    truth = np.tanh(scores.astype(float))
    assert (np.abs(lse - truth) <= 4 * np.spacing(np.abs(truth).astype(np.float32))).all()
