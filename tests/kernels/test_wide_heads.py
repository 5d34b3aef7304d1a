"""Heads wider than 256, which have kernels of their own on the tensor cores, and values that lie in the keys."""

import numpy as np
import pytest
from msgspec.structs import replace
from support.asserts import (
    assert_accurate,
    assert_accurate_gradients,
    assert_meets,
    assert_same_bits,
    require,
    run,
    run_backward,
)
from support.inputs import VIEWS, host, on, paged
from support.params import BF16, F16, F32, on_kernels

import attnkit
from attnkit.arguments.call import check_call
from attnkit.device import launch
from attnkit.dispatch import plans
from attnkit.verify import accuracy
from attnkit.verify.cases import VARIANTS, Shape

WIDE, LATENT = Shape(2, 2, 1, 150, 210, 512, 512), Shape(2, 2, 1, 150, 210, 576, 512)
DECODING = Shape(2, 40, 1, 2, 700, 576, 512)
_TENSOR_CORES = ("gpu.mma", F16), ("gpu.hopper", F16)
on_tensor_cores = on_kernels(*_TENSOR_CORES)
everywhere = on_kernels(("cpu.parallel", F16), ("gpu.flash", F32), *_TENSOR_CORES)


def latent(stage, shape, dtype):
    require(stage)
    q, k, _ = on(stage.device, *shape.random_inputs(dtype))
    return q, k, k[..., : shape.v_dim]


@on_kernels(("cpu.parallel", F32), ("gpu.flash", F16), ("gpu.mma", BF16), ("gpu.hopper", BF16))
@pytest.mark.parametrize("dims", [(576, 512), (320, 384), (257, 33), (40, 500)], ids=str)
def test_each_pass_at_other_dims(stage, dtype, dims):
    q, k, v = Shape(1, 4, 2, 140, 600, *dims).random_inputs(dtype)
    assert_accurate(stage, q[:, :, :3], k, v, causal=True)
    assert_accurate(stage, q, k, v, causal=True)
    assert_accurate_gradients(stage, q, k[:, :, :200], v[:, :, :200], causal=True)


@everywhere
@pytest.mark.parametrize("dims", [(576, 512), (512, 512), (320, 130), (96, 64)], ids=str)
def test_values_that_lie_in_the_keys_give_the_bits_of_a_copy(stage, dtype, dims):
    q, k, v = latent(stage, Shape(1, 4, 1, 70, 600, *dims), dtype)
    for queries in (q, q[:, :, :1]):
        found, _ = assert_accurate(stage, queries, k, v)
        assert_same_bits(found, run(stage, queries, k, v.copy())[0])
    assert_accurate_gradients(stage, q, k[:, :, :150], v[:, :, :150])


@everywhere
@pytest.mark.parametrize("q_len", [1, 70])
def test_values_that_only_seem_to_lie_in_the_keys(stage, dtype, q_len):
    q, k, v = latent(stage, Shape(1, 2, 1, q_len, 400, 576, 512), dtype)
    for values in (v[:, :, :200], k[:, :, :200, 64:], v[:, :, ::2], (-k)[:, :, :200, :512], v[:, :, :200]):
        assert_accurate(stage, q, k[:, :, :200], values)


@on_kernels(("cpu.parallel", F32), *_TENSOR_CORES)
def test_every_option_together(stage, dtype):
    for shape in (LATENT, DECODING):
        assert_accurate(stage, *shape.random_inputs(dtype), **VARIANTS["everything"](shape))
    wrt = "bias", "sinks", "alibi_slopes"
    assert_accurate_gradients(stage, *LATENT.random_inputs(dtype), wrt=wrt, **VARIANTS["everything"](LATENT))


@on_tensor_cores
@pytest.mark.parametrize("name", ["window", "dropout", "softcap"])
def test_one_variant(stage, dtype, name):
    inputs, options = WIDE._replace(kv_len=500).random_inputs(dtype), VARIANTS[name](WIDE)
    assert_accurate(stage, *inputs, **options)
    assert_accurate(stage, inputs[0][:, :, :5], *inputs[1:], **options)
    assert_accurate_gradients(stage, *inputs, **options)


@on_tensor_cores
def test_nan_in_the_padding_changes_no_bit(stage, dtype):
    (q, k, v), options = WIDE.random_inputs(dtype), {"q_lengths": [150, 70], "kv_lengths": [131, 0], "causal": True}
    wanted, (gradients, d_out, d_lse) = (
        assert_accurate(stage, q, k, v, **options),
        run_backward(stage, q, k, v, **options),
    )
    q[1, :, 70:] = k[0, :, 131:] = v[0, :, 131:] = k[1] = v[1] = np.nan
    assert_same_bits(run(stage, q, k, v, **options)[0], wanted[0])
    for name, found in run_backward(stage, q, k, v, d_out, d_lse, **options)[0].items():
        assert_same_bits(found, gradients[name])


@on_tensor_cores
def test_packed_sequences(stage, dtype):
    inputs = [x[0] for x in Shape(1, 2, 1, 200, 500, 512, 512).random_inputs(dtype)]
    options = {"cu_seqlens_q": [0, 1, 1, 130, 197], "cu_seqlens_k": [0, 300, 310, 445, 500], "causal": True}
    assert_accurate(stage, *inputs, **options)
    assert_accurate_gradients(stage, *inputs, **options)


@on_tensor_cores
@pytest.mark.parametrize(("page_size", "heads", "q_len"), [(5, 16, 40), (16, 16, 40), (16, 128, 3), (64, 128, 3)])
def test_pages_give_the_bits_of_plain_arrays(stage, dtype, page_size, heads, q_len):
    q, k, _ = Shape(3, heads, 1, q_len, 2100, 576, 512).random_inputs(dtype)
    options = {"kv_lengths": [2100, 0, 129], "q_lengths": [2, 1, q_len], "causal": True, "deterministic": True}
    pool, _, table = paged(k, k, options["kv_lengths"], page_size)
    require(stage)
    (pool,) = on("gpu", pool)
    found = run(stage, q, pool, pool[..., :512], page_table=table, **options)
    assert_same_bits(found[0], assert_accurate(stage, q, k, k[..., :512], **options)[0])


@on_tensor_cores
@pytest.mark.parametrize("view", ["transposed", "heads-inside", "reversed-rows", "two-elements-in"])
def test_views_give_the_bits_of_copies(stage, dtype, view):
    require(stage)
    inputs = on("gpu", *WIDE.random_inputs(dtype))
    *views, out = map(VIEWS[view], [*inputs, inputs[0] * 0])
    assert_same_bits(attnkit.attention(*views, stage=stage, out=out), run(stage, *inputs)[0])


@on_tensor_cores
def test_scores_that_climb_and_fall_and_rows_that_see_no_key(stage, dtype):
    q, k, v = Shape(1, 2, 2, 70, 900, 512, 512).random_inputs(dtype)
    q[..., 0] = 23
    k[0, :, :, 0] = np.linspace(-900, 900, 900), np.linspace(30, -30, 900)
    for queries in (q, q[:, :, :2]):
        assert_accurate(stage, queries, k, v)
    out, lse = assert_accurate(stage, q, k, v, causal=True, q_offset=-66)
    assert (out[:, :, :66] == 0).all()
    assert (lse[:, :, :66] == -np.inf).all()


@on_tensor_cores
@pytest.mark.parametrize("closure", [True, False])
def test_with_huge_scores_the_top_key_takes_all_of_the_gradient(stage, dtype, closure):
    """The backward pass must meet the very scores of the kernel that gave the rows' maxima."""
    q, k, v = Shape(1, 1, 1, 70, 130, 512, 512).random_inputs(dtype)
    q, k = 3000 * q, 3000 * k
    found, d_out, _ = run_backward(stage, q, k, v, closure=closure)
    wanted = np.zeros((130, 512))
    np.add.at(wanted, (q[0, 0].astype(float) @ k[0, 0].astype(float).T).argmax(1), host(d_out)[0, 0])
    np.testing.assert_allclose(found["v"][0, 0], wanted, rtol=2e-3, atol=2e-3, equal_nan=False)


@on_tensor_cores
def test_a_partial_result_in_float32(stage, dtype):
    """As a task on Dask asks for it."""
    require(stage)
    inputs = on("gpu", *WIDE.random_inputs(dtype))
    call, (out,) = check_call(*inputs), on("gpu", np.full(inputs[0].shape, np.nan, F32))
    problem = replace(call.problem, out_dtype=F32)
    plans.find(stage, problem).forward(problem, replace(call.operands, out=out))
    assert_same_bits(host(out).astype(dtype), assert_accurate(stage, *inputs)[0])


@pytest.mark.slow
@on_tensor_cores
def test_more_work_items_than_multiprocessors(stage, dtype):
    for heads in (70, 128):  # on Hopper, the second runs in clusters
        inputs = latent(stage, Shape(100, heads, 1, 1, 200, 576, 512), dtype)
        assert_accurate(stage, *inputs, kv_lengths=np.arange(100) * 2)
    inputs = Shape(6, 8, 2, 330, 330, 512, 512).random_inputs(dtype)
    assert_accurate(stage, *inputs, causal=True)
    assert_accurate_gradients(stage, *inputs, causal=True)


@on_kernels(("cpu.parallel", F32), ("cpu.parallel", BF16), ("gpu.flash", F32), *_TENSOR_CORES)
@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("dims", [(576, 512), (72, 40)], ids=str)
def test_a_latent_cache(stage, dtype, quantized, dims):
    q, k, _ = latent(stage, Shape(2, 8, 1, 90, 90, *dims), dtype)
    settings = {"dtype": dtype, "device": stage.device, "quantized": quantized, "latent": True}
    cache = attnkit.KVCache(3, 1, dims[0], 200, v_dim=dims[1], **settings)
    cache.append(k[:, :, :89], sequences=[0, 1])
    prompt = cache.attend(q[:, :, :89], sequences=[0, 1], stage=stage)
    cache.fork(1, 2)
    cache.append(k[:, :, 89:], sequences=[0, 2])
    step = cache.attend(q[:, :, 89:], sequences=[0, 2], stage=stage)
    keys, values = (np.stack([host(cache.read(sequence)[side]) for sequence in (0, 2)]) for side in (0, 1))
    assert_same_bits(values, keys[..., : dims[1]].copy())
    np.testing.assert_allclose(keys.astype(F32), host(k).astype(F32), atol=0.04 * quantized, equal_nan=False)
    assert_meets(accuracy.expect(host(q), keys, values, causal=True), [np.concatenate([host(prompt), host(step)], 2)])
    assert len(cache._store.pools) == 1


def test_a_cache_says_whether_it_takes_values():
    k = np.ones((1, 1, 3, 8), F32)
    with pytest.raises(TypeError, match="a latent cache takes only k"):
        attnkit.KVCache(1, 1, 8, 9, latent=True).append(k, k)
    with pytest.raises(TypeError, match="append needs v"):
        attnkit.KVCache(1, 1, 8, 9).append(k)
    with pytest.raises(ValueError, match=r"k must be \(1, 1, tokens, 8\); got k \(1, 1, 3, 4\)"):
        attnkit.KVCache(1, 1, 8, 9, latent=True).append(k[..., :4])
    with pytest.raises(ValueError, match="v_dim must be at most 8"):
        attnkit.KVCache(1, 1, 8, 9, v_dim=9, latent=True)


@pytest.mark.gpu
def test_a_latent_cache_in_a_graph():
    stage = attnkit.stage("gpu.mma")
    q, k, v = latent(stage, Shape(2, 16, 1, 3, 3, 576, 512), F16)
    cache = attnkit.KVCache(2, 1, 576, 64, v_dim=512, dtype=F16, device="gpu", latent=True)
    step_q, step_k, out = q[:, :, :1].copy(), k[:, :, :1].copy(), q[:, :, :1, :512].copy()

    def step():
        cache.append(step_k)
        cache.attend(step_q, out=out)

    step()
    graph = launch.Graph(step)
    for i in (1, 2):
        step_q[...], step_k[...] = q[:, :, i : i + 1], k[:, :, i : i + 1]
        graph.replay()
    assert_meets(accuracy.expect(q[:, :, 2:], k, v), [host(out)])
