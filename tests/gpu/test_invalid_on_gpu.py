"""A length, offset, cu_seqlens entry or page that is out of range, and lies on the GPU, makes its sequence NaN."""

import numpy as np
import pytest
from support.asserts import assert_same_bits, require, run, run_backward
from support.inputs import VIEWS, host, on
from support.params import BACKWARD_KERNELS, F16, F32, TENSOR_CORE_STAGES, every_gpu_stage, on_kernels

import attnkit
from attnkit.device import cuda_runtime
from attnkit.verify.cases import Shape

pytestmark = pytest.mark.gpu
every_fast_stage = on_kernels(("gpu.flash", F32), ("gpu.mma", F32), *((name, F16) for name in TENSOR_CORE_STAGES))


def on_gpu(**options):
    return dict(zip(options, on("gpu", *options.values()), strict=True))


def assert_only_spoilt(found, wanted, spoilt):
    """`spoilt` indexes the leading axes."""
    found, is_spoilt = host(found), np.zeros(found.shape, bool)
    is_spoilt[spoilt] = True
    assert np.isnan(found[is_spoilt]).all()
    np.testing.assert_allclose(found[~is_spoilt], host(wanted)[~is_spoilt], 4e-3, 4e-3, equal_nan=False)


@every_fast_stage
@pytest.mark.parametrize("q_len", [1, 150])
def test_lengths(stage, dtype, q_len):
    inputs = Shape(3, 4, 2, q_len, 300, 64, 64).random_inputs(dtype)
    good = {"q_lengths": [q_len, 1, q_len], "kv_lengths": [300, 7, 99]}
    wanted = run(stage, *inputs, causal=True, **good)
    for name in good:
        too_long = (q_len if name == "q_lengths" else 300) + 1
        for bad, kind in (
            (too_long, "i4"),
            (-1, "i1" if q_len == 1 and name[0] == "q" else "i2"),
            (2**32 + 1, "i8"),
            (2**64 - 1, "u8"),
        ):
            lengths = np.array([good[name][0], bad, good[name][2]], kind)
            for found, expected in zip(
                run(stage, *inputs, causal=True, **good | on_gpu(**{name: lengths})), wanted, strict=True
            ):
                assert_only_spoilt(found, expected, 1)


@every_gpu_stage
def test_offsets(stage, dtype):
    inputs = Shape(3, 4, 2, 130, 150, 64, 64).random_inputs(dtype)
    wanted, _ = run(stage, *inputs, causal=True, q_offset=[7, 7, 2**30])
    for offsets in (np.array([2**62, -(2**30) - 1, 2**30]), np.array([2**64 - 1, 2**30 + 1, 2**30], np.uint64)):
        assert_only_spoilt(run(stage, *inputs, causal=True, **on_gpu(q_offset=offsets))[0], wanted, np.s_[:2])


@every_fast_stage
@pytest.mark.parametrize(
    ("cu_seqlens", "rows"),
    [
        ([0, 100, 110, 200, 401], np.s_[200:]),
        ([0, 10**6, 110, 200, 400], np.s_[:110]),
        ([0, 100, -1, 200, 400], np.s_[100:200]),
        ([0, 100, 2**32 + 110, 200, 400], np.s_[100:200]),
        ([0, 100, 300, 200, 400], np.s_[100:]),
        ([5, 100, 110, 200, 400], np.s_[:100]),
        ([0, 100, 110, 200, 400], np.s_[:0]),
    ],
    ids=str,
)
def test_cu_seqlens(stage, dtype, cu_seqlens, rows):
    inputs = [x[0] for x in Shape(1, 2, 1, 400, 400, 64, 64).random_inputs(dtype)]
    good = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), (0, 100, 110, 200, 400))
    wanted = run(stage, *inputs, causal=True, **good)
    for name in good:
        for found, expected in zip(
            run(stage, *inputs, causal=True, **good | on_gpu(**{name: cu_seqlens})), wanted, strict=True
        ):
            assert_only_spoilt(found, expected, np.s_[:, rows])


def test_a_length_past_its_packed_sequence():
    inputs, cu_seqlens = on("gpu", *(x[0] for x in Shape(1, 2, 1, 40, 40, 8, 8).random_inputs(F32))), [0, 10, 40]
    packed = {"cu_seqlens_q": cu_seqlens, "cu_seqlens_k": cu_seqlens}
    found = attnkit.attention(*inputs, **packed, **on_gpu(kv_lengths=[11, 30]))
    assert_only_spoilt(found, attnkit.attention(*inputs, **packed), np.s_[:, :10])


@every_fast_stage
@pytest.mark.parametrize("q_len", [1, 150])
@pytest.mark.parametrize("on_host", ["neither", "page_table", "kv_lengths"])
def test_pages_in_use(stage, dtype, q_len, on_host):
    q, k, v = Shape(3, 4, 2, q_len, 16, 64, 64).random_inputs(dtype)
    good = {"page_table": np.array([[0, 1, 2], [2, 1, 0], [1, 1, 1]]), "kv_lengths": np.array([48, 17, 16])}
    wanted, _ = run(stage, q, k, v, **good)
    for bad in (3, -1, 2**32 + 1):
        given = good | {"page_table": np.array([[0, 1, 2], [2, bad, 0], [1, bad, bad]])}
        given |= on_gpu(**{name: x for name, x in given.items() if name != on_host})
        assert_only_spoilt(run(stage, q, k, v, **given)[0], wanted, 1)


@pytest.mark.parametrize("view", VIEWS)
def test_any_out_and_no_keys_at_all(view):
    q, k, v = on("gpu", *Shape(2, 3, 1, 5, 0, 8, 8).random_inputs(F16))
    wanted = attnkit.attention(q, k, v)
    if view == "one-byte-in":  # CuPy cannot fill it with zeros
        k = v = q[:, :1] * 0
    attnkit.attention(q, k, v, out=(out := VIEWS[view](q)), **on_gpu(kv_lengths=[0, 9]), q_offset=0)
    assert_only_spoilt(out, wanted, 1)


@on_kernels(*BACKWARD_KERNELS[1:])
@pytest.mark.parametrize("closure", [True, False])
def test_gradients(stage, dtype, closure):
    inputs = Shape(3, 2, 1, 150, 210, 64, 64).random_inputs(dtype)
    options = {"sinks": [0.0, 1.0], "alibi_slopes": [0.1, 0.2], "wrt": ("sinks", "alibi_slopes"), "closure": closure}
    wanted, *_ = run_backward(stage, *inputs, kv_lengths=[210, 0, 99], **options)
    found, *_ = run_backward(stage, *inputs, **on_gpu(kv_lengths=[210, -1, 99]), **options)
    for name, gradient in found.items():
        assert_only_spoilt(gradient, wanted[name], 1 if name in "qkv" else np.s_[:])


@every_fast_stage
def test_a_replayed_graph_checks_anew(stage, dtype):
    require(stage)
    cupy, inputs = cuda_runtime.cupy(), on("gpu", *Shape(2, 4, 2, 1, 900, 64, 64).random_inputs(dtype))
    lengths, wanted = cupy.array([900, 5]), attnkit.attention(*inputs, kv_lengths=[900, 5], stage=stage)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        attnkit.attention(*inputs, kv_lengths=lengths, stage=stage)
        stream.begin_capture()
        out = attnkit.attention(*inputs, kv_lengths=lengths, stage=stage)
        graph = stream.end_capture()
        lengths[0] = 901
        graph.launch(stream)
        assert_only_spoilt(out, wanted, 0)
        lengths[0] = 900
        graph.launch(stream)
        assert_same_bits(out, wanted)


def test_a_caches_q_lengths():
    q, k, v = on("gpu", *Shape(2, 2, 2, 4, 9, 8, 8).random_inputs(F32))
    (cache := attnkit.KVCache(2, 2, 8, 16, device="gpu")).append(k, v)
    assert_only_spoilt(cache.attend(q, **on_gpu(q_lengths=[5, 4])), cache.attend(q), 0)


@pytest.mark.parametrize("bad", [{"kv_lengths": [17]}, {"page_table": [[1]], "kv_lengths": [1]}, {"q_offset": [2**31]}])
def test_the_reference_reads_them_back_and_raises(bad):
    with pytest.raises(ValueError, match="must be from"):
        attnkit.reference.attention(*on("gpu", *Shape(1, 1, 1, 1, 16, 8, 8).random_inputs(F32)), **on_gpu(**bad))
