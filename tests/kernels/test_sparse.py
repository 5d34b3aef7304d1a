"""`indices`, on every kernel that takes them, and `mask` arrays whose tiles are empty or full."""

import numpy as np
import pytest
from support.asserts import (
    assert_accurate,
    assert_accurate_gradients,
    assert_meets,
    assert_same_bits,
    require,
    run,
    run_backward,
)
from support.inputs import VIEWS, host, on, paged, random_call
from support.params import BF16, F16, F32, F64, both_devices, on_kernels

import attnkit
from attnkit import gallery, lab, reference
from attnkit.arguments.call import check_call
from attnkit.device import launch
from attnkit.gpu import sparse_backward
from attnkit.verify import accuracy
from attnkit.verify.cases import INDICES, VARIANTS, Shape, random_indices

SHAPE = Shape(2, 4, 2, 150, 301, 64, 64)
_TENSOR_CORES = ("gpu.mma", F16), ("gpu.hopper", F16)
_KERNELS = ("cpu.parallel", F32), ("gpu.flash", F32), *_TENSOR_CORES
everywhere = on_kernels(*_KERNELS)
# gpu.hopper leaves narrow heads with gathered keys to the kernels of gpu.mma.
on_each_gathering_kernel = on_kernels(*_KERNELS[:3])
on_top = on_kernels(("cpu.parallel", F32), ("gpu.hopper", F16))


def choices(*names):
    return pytest.mark.parametrize("choice", [INDICES[name] for name in names or INDICES], ids=names or [*INDICES])


tiled_and_gathered = choices("blocks-of-128", "odd-blocks")


def test_the_reference_is_attention_on_gathered_keys():
    q, k, v = Shape(1, 1, 1, 5, 11, 8, 8).random_inputs(F64)
    found = reference.attention(q, k, v, indices=[[[[3, -1, 0, 3], [1, 1, -1, -1], [-1] * 4]]], index_block=(2, 3))
    for queries, keys in ((slice(0, 2), [9, 10, 0, 1, 2, 9, 10]), (slice(2, 4), [3, 4, 5, 3, 4, 5])):
        expected = reference.attention(q[:, :, queries], k[:, :, keys], v[:, :, keys])
        np.testing.assert_allclose(found[:, :, queries], expected, rtol=1e-13, equal_nan=False)
    assert not found[:, :, 4].any()


@everywhere
@choices()
def test_each_pass(stage, dtype, choice):
    inputs, options = SHAPE.random_inputs(dtype), choice(SHAPE) | {"causal": True}
    assert_accurate(stage, *inputs, **options)
    assert_accurate_gradients(stage, *inputs, **options)


@on_kernels(("cpu.simd", F64), ("cpu.parallel", BF16), ("gpu.flash", F64), ("gpu.flash", F16), ("gpu.hopper", BF16))
@tiled_and_gathered
def test_other_dtypes_dims_and_layout(stage, dtype, choice):
    shape = SHAPE._replace(dim=150, v_dim=33)
    inputs, options = shape.random_inputs(dtype, "blhd"), choice(shape) | {"layout": "blhd"}
    assert_accurate(stage, *inputs, **options)
    assert_accurate_gradients(stage, *inputs, **options)


@on_kernels(("gpu.mma", F32))
@pytest.mark.parametrize("block", [(64, 64), (3, 21)], ids=str)
def test_float32_on_the_tensor_cores_with_more_entries_than_keys(stage, dtype, block):
    assert_accurate(stage, *SHAPE.random_inputs(dtype), **random_indices(SHAPE, block, 2, 40))


@everywhere
@choices("blocks-of-128", "blocks-for-each-query", "tokens")
def test_decoding(stage, dtype, choice):
    shape = SHAPE._replace(q_len=3, kv_len=1500)
    options = choice(shape) | {"causal": True}
    options["indices"] = np.tile(options["indices"], 6)  # enough to be split
    assert_accurate(stage, *shape.random_inputs(dtype), **options)
    assert_accurate(stage, *shape.random_inputs(dtype), **options, q_lengths=[1, 2], kv_lengths=[1500, 700])


@everywhere
@tiled_and_gathered
def test_with_every_option(stage, dtype, choice):
    options = choice(SHAPE) | VARIANTS["everything"](SHAPE)
    assert_accurate(stage, *SHAPE.random_inputs(dtype), **options)
    assert_accurate_gradients(stage, *SHAPE.random_inputs(dtype), wrt=("bias", "sinks", "alibi_slopes"), **options)
    few = SHAPE._replace(q_len=7)
    assert_accurate(stage, *few.random_inputs(dtype), **choice(few) | VARIANTS["everything"](few))


@on_top
@tiled_and_gathered
@pytest.mark.parametrize("name", ["mask", "dropout", "neighbourhood"])
def test_with_one_option(stage, dtype, choice, name):
    assert_accurate_gradients(stage, *SHAPE.random_inputs(dtype), **choice(SHAPE) | VARIANTS[name](SHAPE))


@on_top
def test_a_mask_that_differs_among_the_heads_of_a_list(stage, dtype):
    options = INDICES["tokens"](SHAPE) | {"mask_mod": lambda b, h, q_pos, kv_pos: (kv_pos // 50 + h) % 3 > 0}
    assert_accurate(stage, *SHAPE.random_inputs(dtype), **options)


def packed(shape, choice):
    """Sequences with an empty one among them, and rows to spare at the end."""
    cu_seqlens = {"cu_seqlens_q": [0, 5, 5, 140, 143], "cu_seqlens_k": [0, 150, 160, 299, 300]}
    options = choice(shape._replace(batch=4, q_len=135))
    blocks = -(-np.diff(cu_seqlens["cu_seqlens_k"]) // options["index_block"][1])[:, None, None, None]
    return options | cu_seqlens | {"indices": np.where(options["indices"] < 0, -1, options["indices"] % blocks)}


@everywhere
@tiled_and_gathered
def test_packed_sequences(stage, dtype, choice):
    inputs, options = [x[0] for x in SHAPE.random_inputs(dtype)], packed(SHAPE, choice) | {"causal": True}
    assert_accurate(stage, *inputs, **options)
    assert_accurate_gradients(stage, *inputs, **options)


@everywhere
@tiled_and_gathered
def test_padding_is_never_read(stage, dtype, choice):
    (q, k, v), options = SHAPE.random_inputs(dtype), choice(SHAPE) | {"q_lengths": [150, 20], "kv_lengths": [200, 130]}
    q[1, :, 20:] = k[0, :, 200:] = v[0, :, 200:] = k[1, :, 130:] = v[1, :, 130:] = np.nan
    options["indices"][1, :, -1] = 10**6
    assert_accurate(stage, q, k, v, **options)
    assert_accurate_gradients(stage, q, k, v, **options)


@everywhere
@tiled_and_gathered
def test_keys_that_are_not_listed_are_never_read(stage, dtype, choice):
    (q, k, v), options = SHAPE.random_inputs(dtype), choice(SHAPE)
    options["indices"][options["indices"] == 0] = 1
    expected, _ = run(stage, q, k, v, **options)
    k[:, :, : options["index_block"][1]] = v[:, :, : options["index_block"][1]] = np.nan
    assert_same_bits(run(stage, q, k, v, **options)[0], expected)


@everywhere
@tiled_and_gathered
@pytest.mark.parametrize("q_len", [2, 150])
def test_pages(stage, dtype, choice, q_len):
    shape, lengths = SHAPE._replace(q_len=q_len), [301, 170]
    (q, k, v), options = shape.random_inputs(dtype), choice(shape) | {"kv_lengths": lengths, "causal": True}
    k_pages, v_pages, table = paged(k, v, lengths, 16)
    assert_meets(accuracy.expect(q, k, v, **options), run(stage, q, k_pages, v_pages, page_table=table, **options))


@both_devices
@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("q_len", [1, 40])
def test_a_cache(device, quantized, q_len):
    shape = SHAPE._replace(q_len=q_len)
    (q, k, v), options = on(device, *shape.random_inputs(F16)), INDICES["odd-blocks"](shape)
    cache = attnkit.KVCache(2, 2, 64, max_length=320, dtype="float16", device=device, quantized=quantized)
    cache.append(k, v)
    k, v = (np.stack([host(cache.read(sequence)[side]) for sequence in range(2)]) for side in range(2))
    expected = accuracy.expect(host(q), k, v, causal=True, **options)
    for indices in (options["indices"], *on(device, options["indices"])):
        assert_meets(expected, cache.attend(q, return_lse=True, **options | {"indices": indices}))
    with pytest.raises(ValueError, match=r"indices\[0, 0, 0, 0\] must be from 0 to 15"):
        cache.attend(q, **options | {"indices": np.full_like(options["indices"], 16)})


@everywhere
@pytest.mark.parametrize(
    ("heads", "q_len", "block", "count"), [(70, 20, (1, 1), 150), (2, 130, (64, 64), 3), (3, 40, (5, 24), 6)], ids=str
)
def test_latent_heads(stage, dtype, heads, q_len, block, count):
    require(stage)
    shape = Shape(1, heads, 1, q_len, 200, 576, 512)
    (q, k, _), options = on(stage.device, *shape.random_inputs(dtype)), random_indices(shape, block, 1, count)
    assert_accurate(stage, q, k, k[..., :512], causal=True, **options)
    assert_accurate_gradients(stage, q, k, k[..., :512], causal=True, **options)
    options = random_indices(shape._replace(q_len=1), block, 1, 5 * count)
    assert_accurate(stage, q[:, :, :1], k, k[..., :512], **options)


@on_kernels(*_TENSOR_CORES)
def test_wide_heads_with_values_of_their_own(stage, dtype):
    shape = Shape(1, 2, 1, 50, 200, 320, 384)
    options = INDICES["odd-blocks"](shape) | VARIANTS["dropout"](shape)
    assert_accurate(stage, *shape.random_inputs(dtype), **options)
    assert_accurate_gradients(stage, *shape.random_inputs(dtype), **options)


@on_each_gathering_kernel
@pytest.mark.parametrize("closure", [True, False])
def test_huge_scores(stage, dtype, closure):
    options = INDICES["odd-blocks"](SHAPE) | {"scale": 100.0}
    assert_accurate_gradients(stage, *SHAPE.random_inputs(dtype), closure=closure, **options)


@on_top
@pytest.mark.parametrize("view", ["transposed", "reversed-rows", "one-element-in"])
def test_views(stage, dtype, view):
    require(stage)
    options = INDICES["tokens-for-many-queries"](SHAPE)
    *inputs, indices = map(VIEWS[view], on(stage.device, *SHAPE.random_inputs(dtype), options["indices"]))
    assert_accurate_gradients(stage, *inputs, **options | {"indices": indices})


@on_each_gathering_kernel
@choices("blocks-of-64", "tokens-for-many-queries", "odd-blocks")
def test_deterministic_bits_depend_on_no_other_sequence_and_no_padding(stage, dtype, choice, monkeypatch):
    inputs, options = SHAPE.random_inputs(dtype), choice(SHAPE) | {"deterministic": True}
    whole, d_out, d_lse = run_backward(stage, *inputs, **options)
    out, _ = run(stage, *inputs, **options)
    monkeypatch.setattr(sparse_backward, "_FACTOR_BYTES", 1)  # so that the lists go in many batches
    options["indices"] = np.pad(options["indices"][1:], [(0, 0)] * 3 + [(2, 1)], constant_values=-1)
    alone, *_ = run_backward(stage, *(x[1:] for x in inputs), d_out[1:], d_lse[1:], **options)
    assert_same_bits(run(stage, *(x[1:] for x in inputs), **options)[0], out[1:])
    for name in "qkv":
        assert_same_bits(alone[name], whole[name][1:])


def test_gradients_do_not_depend_on_the_threads():
    inputs, options = SHAPE.random_inputs(F32), INDICES["tokens"](SHAPE)
    one, two = (run_backward(attnkit.stage("cpu.parallel", threads=n), *inputs, **options)[0] for n in (1, 2))
    for name in "qkv":
        assert_same_bits(one[name], two[name])


@on_kernels(("gpu.mma", F16))
def test_atomics_over_many_batches_of_lists(stage, dtype, monkeypatch):
    monkeypatch.setattr(sparse_backward, "_FACTOR_BYTES", 1)
    options = INDICES["tokens-for-many-queries"](SHAPE)
    assert_accurate_gradients(stage, *SHAPE.random_inputs(dtype), **options)


@on_top
def test_blocks_longer_than_the_arrays_and_lists_with_no_entry(stage, dtype):
    inputs = SHAPE.random_inputs(dtype)
    found = run(stage, *inputs, indices=[[-1, 0]], index_block=(10**12, 10**12))
    assert_meets(accuracy.expect(*inputs), found)
    out, lse = run(stage, *inputs, indices=np.zeros((2, 1, 150, 0), int))
    assert not out.any()
    assert (lse == -np.inf).all()


@on_kernels(("gpu.hopper", F16))
@choices("blocks-of-128", "odd-blocks")
@pytest.mark.parametrize("value", [-2, 15, 2**32])
def test_a_bad_entry_on_the_gpu_spoils_only_its_sequence(stage, dtype, choice, value):
    require(stage)
    inputs, options = SHAPE.random_inputs(dtype), choice(SHAPE)
    expected, _ = run(stage, *inputs, **options)
    options["indices"][1, -1, -1, 1] = value
    (options["indices"],) = on("gpu", options["indices"])
    out, lse = run(stage, *inputs, **options)
    assert_same_bits(out[0], expected[0])
    for result in (out, lse, *run_backward(stage, *inputs, **options)[0].values()):
        assert np.isfinite(result[0]).any()
        assert np.isnan(result[1]).all()


@on_kernels(("gpu.hopper", F16))
def test_too_few_lists_for_cu_seqlens_on_the_gpu(stage, dtype):
    require(stage)
    options = packed(SHAPE, INDICES["odd-blocks"])
    options |= {
        "cu_seqlens_q": on("gpu", np.array(options["cu_seqlens_q"]))[0],
        "indices": options["indices"][:, :, :9],
    }
    out, _ = run(stage, *(x[0] for x in SHAPE.random_inputs(dtype)), **options)
    assert np.isnan(out[:, 5:140]).all()
    assert np.isfinite(out[:, :5]).all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"indices": np.zeros((2, 1, 150, 2))}, TypeError, "must hold integers"),
        ({"indices": np.zeros((2, 3, 150, 2), int)}, ValueError, r"= \(2, 1 or 2 or 4, 150, count\)"),
        ({"indices": np.zeros((2, 1, 150, 2), int), "index_block": (2, 1)}, ValueError, "75, count"),
        ({"indices": np.zeros((2, 1, 150, 2), int), "index_block": 64}, TypeError, r"\(queries, keys\)"),
        ({"indices": np.zeros((2, 1, 150, 2), int), "index_block": (1, 0)}, ValueError, "from 1 up"),
        ({"indices": [[0, -2]], "index_block": (150, 1)}, ValueError, r"\[0, 0, 0, 1\] must be from 0 to 300, or -1"),
        ({"indices": [[5]], "index_block": (150, 64)}, ValueError, "from 0 to 4, or -1 for none; got 5"),
        ({"indices": np.array([[2**64 - 1]]), "index_block": (150, 1)}, ValueError, "got 18446744073709551615"),
        ({"indices": [[0]], "index_block": (150, 1), "stage": "cpu.naive"}, attnkit.UnsupportedError, "takes only"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        attnkit.attention(*SHAPE.random_inputs(F32), **options)


def test_an_entry_past_a_packed_sequence_is_refused():
    options = packed(SHAPE, INDICES["tokens"])
    options["indices"][3, 0, 2, 4] = 1
    with pytest.raises(ValueError, match=r"indices\[3, 0, 2, 4\] must be from 0 to 0"):
        attnkit.attention(*(x[0] for x in SHAPE.random_inputs(F32)), **options)


@both_devices
def test_backward_has_its_own_copy_of_the_indices(device):
    options = INDICES["odd-blocks"](SHAPE)
    *inputs, options["indices"] = on(device, *SHAPE.random_inputs(F16), options["indices"])
    out, backward = attnkit.attention_vjp(*inputs, **options)
    before = backward(out).k
    options["indices"][...] = 0
    assert_same_bits(backward(out).k, before)


@pytest.mark.gpu
@tiled_and_gathered
def test_a_graph_reads_new_indices_forward_and_backward(choice):
    options, results = choice(SHAPE), []
    *inputs, options["indices"] = on("gpu", *SHAPE.random_inputs(F16), options["indices"])

    def step():
        out, backward = attnkit.attention_vjp(*inputs, **options)
        results[:] = out, backward(out).k

    step()
    graph = launch.Graph(step)
    replayed = list(results)
    options["indices"][...] = options["indices"][::-1].copy()
    graph.replay()
    step()
    for found, expected in zip(replayed, results, strict=True):
        assert_same_bits(found, expected)


@pytest.mark.slow
@on_top
@pytest.mark.parametrize("seed", range(8))
def test_random_blocks_with_random_options(stage, dtype, seed):
    generator = np.random.default_rng(seed)
    inputs, options = random_call(generator, dtype, longest=(200, 300))
    call = check_call(*inputs, **options)
    problem, found = call.problem, call.problem.locate(call.operands)
    queries, keys = generator.choice([1, 2, 7, 64, 128, 256], 2).tolist()
    rows = np.diff(options["cu_seqlens_k"]) if problem.packed else np.full(problem.sequences, problem.kv_len)
    heads = generator.choice([1, problem.kv_heads, problem.heads])
    size = problem.sequences, heads, -(-(found.q_length.max() if problem.packed else problem.q_len) // queries), 5
    options |= {"indices": generator.integers(-1, -(-rows[:, None, None, None] // keys), size), "causal": seed % 2 == 0}
    assert_accurate(stage, *inputs, **options, index_block=(queries, keys))
    assert_accurate_gradients(stage, *inputs, **options, index_block=(queries, keys))


def test_a_python_function_is_given_the_indices():
    mine = lab.kernel(lambda q, k, v, **options: attnkit.attention(q, k, v, **options), name="mine")
    assert_accurate(mine, *SHAPE.random_inputs(F32), **INDICES["odd-blocks"](SHAPE))


def blocky_mask(*shape):
    """Rectangles that are empty or full, and lie across the kernels' tiles, with one pair flipped in each kind."""
    rows, columns = np.indices(shape[-2:])
    mask = np.broadcast_to((rows // 200 + columns // 270) % 2 == 0, shape).copy()
    mask[..., -1, 3] ^= True
    mask.reshape(-1, *shape[-2:])[-1, 0, -1] ^= True
    return mask


@on_kernels(("cpu.parallel", BF16), *_KERNELS)
@pytest.mark.parametrize("axes", [(1, 2, 330, 608), (2, 1, 1, 608)], ids=str)
def test_a_mask_with_empty_and_full_tiles(stage, dtype, axes):
    (q, k, v), mask = Shape(2, 2, 1, 330, 608, 64, 64).random_inputs(dtype), blocky_mask(*axes)
    assert_accurate(stage, q, k, v, mask=mask)
    assert_accurate(stage, q[:, :, -2:], k, v, mask=mask[:, :, -2:])
    assert_accurate_gradients(stage, q, k, v, mask=mask)


@on_top
def test_such_a_mask_with_packed_sequences_a_function_and_other_strides(stage, dtype):
    require(stage)
    inputs = [x[0] for x in Shape(1, 2, 1, 330, 601, 64, 64).random_inputs(dtype)]
    (mask,) = on(stage.device, blocky_mask(601, 330))
    cu_seqlens = {"cu_seqlens_q": [0, 77, 330], "cu_seqlens_k": [0, 45, 601]}
    assert_accurate(stage, *inputs, mask=mask.T, mask_mod=gallery.sliding_window(400), **cu_seqlens)


@everywhere
def test_the_empty_tiles_of_a_mask_are_never_read(stage, dtype):
    q, k, v = Shape(1, 1, 1, 130, 1200, 64, 64).random_inputs(dtype)
    mask = np.broadcast_to(np.arange(1200) < 300, (130, 1200)).copy()
    expected, _ = run(stage, q, k, v, mask=mask)
    v[:, :, 600:] = np.nan
    assert_same_bits(run(stage, q, k, v, mask=mask)[0], expected)
