"""`attnkit.KVCache`."""

import contextlib
import copy

import numpy as np
import pytest
from support.asserts import assert_meets, assert_same_bits, require
from support.inputs import host, on
from support.params import BF16, F16, F32, F64, both_devices, on_kernels

import attnkit
from attnkit import gallery, lab
from attnkit.device import cuda_runtime
from attnkit.gpu import dequantize
from attnkit.verify import accuracy
from attnkit.verify.cases import Shape


def tokens(device, count, rows, seed=0, dtype=F16):
    return on(device, *Shape(count, 4, 2, rows, rows, 64, 64).random_inputs(dtype, seed=seed))


def make(device, sequences=2, max_length=64, **settings):
    return attnkit.KVCache(sequences, 2, 64, max_length, **{"dtype": F16, "device": device, "page_size": 4} | settings)


def contents(cache):
    held = [host(x).tobytes() for sequence in range(cache.lengths.size) for x in cache.read(sequence)]
    return cache.lengths.tolist(), cache.free_pages, held


@both_devices
@pytest.mark.parametrize("window", [None, (21, 0)], ids=str)
@pytest.mark.parametrize("dtype", [F64, F32, BF16], ids=str)
def test_a_prompt_and_then_token_by_token_equals_one_causal_call(device, window, dtype):
    q, k, v = tokens(device, 2, 90, dtype=dtype)
    cache = make(device, max_length=51 if window else 90, pages=16 if window else 46, window=window, dtype=dtype)
    options = {"alibi_slopes": [0.1, 0.2, 0.01, 0], "mask_mod": gallery.dilated_window(30, 2)}
    steps = []
    for rows in [slice(0, 30), slice(30, 33), *(slice(i, i + 1) for i in range(33, 90))]:
        cache.append(k[:, :, rows], v[:, :, rows])
        steps.append(map(host, cache.attend(q[:, :, rows], return_lse=True, **options)))
    expected = accuracy.expect(q, k, v, causal=True, window=window, **options)
    assert_meets(expected, [np.concatenate(parts, 2) for parts in zip(*steps, strict=True)])
    assert cache.lengths.tolist() == [90, 90]


@both_devices
def test_packed_tokens_in_flashattentions_layout(device):
    q, k, v = (x[0].swapaxes(0, 1) for x in tokens(device, 1, 50))
    cache, cu_seqlens = make(device, 4), [0, 1, 1, 47]
    cache.append(k, v, sequences=[3, 0, 1], cu_seqlens=on(device, cu_seqlens)[0], layout="blhd")
    assert cache.lengths.tolist() == [0, 46, 0, 1]
    out = cache.attend(q, sequences=[3, 0, 1], cu_seqlens_q=cu_seqlens, layout="blhd")
    assert_meets(
        accuracy.expect(q, k, v, cu_seqlens_q=cu_seqlens, cu_seqlens_k=cu_seqlens, layout="blhd", causal=True), [out]
    )


@on_kernels(
    *(("cpu.parallel", x) for x in (F32, F16, BF16)),
    *(("cpu.simd", F16), ("gpu.flash", F16), ("gpu.mma", F32), ("gpu.mma", F16), ("gpu.hopper", BF16)),
)
@pytest.mark.parametrize(("q_len", "dims"), [(1, (128, 128)), (5, (64, 64)), (70, (33, 7)), (2, (256, 192))])
def test_8_bits_attend_to_exactly_what_read_gives(stage, dtype, q_len, dims):
    require(stage)
    q, k, v = Shape(2, 8, 2, q_len, 700, *dims).random_inputs(dtype)
    v *= np.geomspace(1e-3, 10, 700).astype(dtype)[:, None]
    k[0, 0, 5] = v[0, 0, 6] = 0
    cache = attnkit.KVCache(2, 2, dims[0], 800, v_dim=dims[1], dtype=dtype, device=stage.device, quantized=True)
    for pool in cache._store.pools:
        pool.scales.fill(np.nan)
    cache.append(*on(stage.device, k, v), lengths=[700, 333])
    out, lse = cache.attend(*on(stage.device, q), stage=stage, return_lse=True)
    for b in range(2):
        held = list(map(host, cache.read(b)))
        assert_meets(accuracy.expect(q[b], *held, causal=True), (out[b], lse[b]))
        for found, given in zip(held, (k[b], v[b]), strict=True):
            given = given[:, : found.shape[1]].astype(F64)
            allowed = (1 / 254 + 2.0 ** -{F32: 22, F16: 10, BF16: 8}[dtype]) * np.abs(given).max(-1, keepdims=True)
            assert (np.abs(found.astype(F64) - given) <= allowed).all()


@pytest.mark.gpu
@pytest.mark.parametrize("has_room", [True, False], ids=["dequantized", "no-room"])
@pytest.mark.parametrize(("dtype", "dims"), [(BF16, (128, 128)), (F16, (33, 7)), (F32, (64, 64))], ids=str)
def test_8_bits_with_a_packed_mix_of_decoding_and_long_queries(monkeypatch, dtype, dims, has_room):
    if not has_room:
        monkeypatch.setattr(dequantize, "MAX_SCRATCH_BYTES", 0)
    q, k, v = Shape(4, 4, 2, 300, 500, *dims).random_inputs(dtype)
    cache = attnkit.KVCache(4, 2, dims[0], 510, v_dim=dims[1], dtype=dtype, device="gpu", quantized=True, page_size=5)
    cache.append(*on("gpu", k, v), lengths=[500, 333, 0, 129])
    starts, options = [0, 1, 260, 260, 300], {"causal": True, "softcap": 9.0}
    out = host(cache.attend(*on("gpu", q[0]), cu_seqlens_q=starts, **options))
    for b in (0, 1, 3):
        rows = np.s_[:, starts[b] : starts[b + 1]]
        assert_meets(accuracy.expect(q[0][rows], *map(host, cache.read(b)), **options), [out[rows]])


@both_devices
@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
def test_8_bits_over_the_whole_range(device, dtype):
    largest = {F32: 3.4e38, F16: 65504, BF16: 3.38e38}[dtype]
    rows = np.array([[127, -63.5, 0.5, 1.5], [largest, -largest, 0, 0], [1, np.nan, 1, 1], [1, -np.inf, 1, 1]], dtype)
    cache = attnkit.KVCache(1, 1, 4, 4, dtype=dtype, device=device, quantized=True)
    cache.append(*on(device, rows, rows))
    held = host(cache.read(0)[0][0]).astype(F64)
    assert held[0].tolist() == [127, -64, 0, 2]
    assert np.allclose(held[1], rows[1].astype(F64), rtol=1e-6)
    assert np.isnan(held[2:]).all()


@pytest.mark.parametrize("quantized", [False, True])
def test_a_deep_copy_goes_its_own_way(quantized):
    q, k, v = Shape(1, 1, 1, 1, 30, 7, 7).random_inputs(F32)
    cache = attnkit.KVCache(1, 1, 7, 40, page_size=4, window=(5, 0), quantized=quantized)
    cache.append(k, v)
    before, twin = cache.attend(q), copy.deepcopy(cache)
    twin.append(v, k)
    assert_same_bits(cache.attend(q), before)
    cache.append(v, k)
    assert_same_bits(twin.attend(q), cache.attend(q))


@both_devices
def test_a_fork_shares_whole_pages_and_then_goes_its_own_way(device):
    (q, k, v), cache = tokens(device, 2, 11), make(device, pages=5)
    cache.append(k[:1, :, :10], v[:1, :, :10], sequences=[0])
    cache.fork(0, 1)
    assert cache.free_pages == 1
    cache.append(k[:, :, 10:], v[:, :, 10:])
    k[1, :, :10], v[1, :, :10] = k[0, :, :10], v[0, :, :10]
    assert_meets(accuracy.expect(q[:, :, 10:], k, v), [cache.attend(q[:, :, 10:])])
    cache.free(0)
    assert cache.free_pages == 2
    assert_same_bits(cache.read(1)[1], v[1])


@both_devices
@pytest.mark.parametrize(
    ("attempt", "error", "cause"),
    [
        (lambda c, q, k, v: c.append(k, v, lengths=[8, 0, 1]), ValueError, "full: this needs 3 more .* 0 are free"),
        (lambda c, q, k, v: c.append(k, v), ValueError, "sequence 0 has 10 tokens, and 11 more would pass max_length"),
        (lambda c, q, k, v: c.append(k, v, lengths=[1, -1, 0]), ValueError, "lengths must be from 0 to 11, got -1"),
        (lambda c, q, k, v: c.append(k, v, lengths=[1, 12, 0]), ValueError, "lengths must be from 0 to 11, got 12"),
        (lambda c, q, k, v: c.append(k, v, sequences=[0, 1, 3]), ValueError, "from 0 to 2, got 3"),
        (lambda c, q, k, v: c.append(k, v, sequences=[0, 1, 1]), ValueError, "must all differ"),
        (lambda c, q, k, v: c.append(k, v, sequences=1), TypeError, "must be a list"),
        (lambda c, q, k, v: c.append(k, v, sequences=[0]), ValueError, r"k must be \(1, 2, tokens, 64\)"),
        (lambda c, q, k, v: c.append(k, v[:, :, :1]), ValueError, r"v \(3, 2, tokens, 64\)"),
        (lambda c, q, k, v: c.append(k, v.astype(F32)), TypeError, "v must have the dtype of the cache, float16"),
        (lambda c, q, k, v: c.append(k[0], v[0], cu_seqlens=[0, 1]), ValueError, "must have 4 entries"),
        (lambda c, q, k, v: c.truncate(0, 11), ValueError, "from 0 to 10"),
        (lambda c, q, k, v: c.truncate(0, -1), ValueError, "from 0 to 10"),
        (lambda c, q, k, v: c.truncate(0, 2.0), TypeError, "must be an integer"),
        (lambda c, q, k, v: c.fork(0, 1), ValueError, "must be empty"),
        (lambda c, q, k, v: c.fork(0, 2), ValueError, "full"),
        (lambda c, q, k, v: c.free(-1), ValueError, "from 0 to 2"),
        (lambda c, q, k, v: c.attend(q[:2]), ValueError, "q must have a batch of 3"),
        (lambda c, q, k, v: c.attend(q), ValueError, "Pass its lengths as q_lengths"),
        (lambda c, q, k, v: c.attend(q, kv_lengths=[1] * 3), TypeError, "takes no kv_lengths"),
    ],
)
def test_a_refusal_leaves_the_cache_as_it_was(device, attempt, error, cause):
    (q, k, v), cache = tokens(device, 3, 11), make(device, 3, max_length=20, pages=4)
    cache.append(k, v, lengths=[10, 3, 0])
    before = contents(cache)
    with pytest.raises(error, match=cause):
        attempt(cache, q, k, v)
    assert contents(cache) == before
    assert not cache.append_failed


@both_devices
def test_what_a_window_has_recycled_cannot_be_asked_for(device):
    (q, k, v), cache = tokens(device, 2, 20), make(device, window=(5, 0), pages=12)
    cache.append(k, v)
    cache.append(k[:, :, :1], v[:, :, :1])
    assert cache.read(0)[0].shape[1] == 9
    assert cache.attend(q[:, :, :4], window=(2, 0)).shape == (2, 4, 4, 64)
    with pytest.raises(ValueError, match="have been recycled"):
        cache.attend(q[:, :, :5])
    with pytest.raises(ValueError, match="too few for window"):
        cache.attend(q[:, :, :1], window=(6, 0))
    with pytest.raises(ValueError, match="takes no bias"):
        cache.attend(q[:, :, :1], bias=[0.0])
    with pytest.raises(ValueError, match="0 or at least 17"):
        cache.truncate(0, 16)


@both_devices
@pytest.mark.parametrize("page_size", [1, 4])
def test_a_window_can_undo_as_many_appends_as_max_length_has_room_for(device, page_size):
    (q, k, v), cache = tokens(device, 2, 70), make(device, max_length=40, window=(5, 0), page_size=page_size)
    for i in range(69):
        cache.append(k[:, :, i : i + 1], v[:, :, i : i + 1])
    for sequence in range(2):
        cache.truncate(sequence, 69 - (40 - 5))
    cache.append(k[:, :, 34:35], v[:, :, 34:35])
    expected = accuracy.expect(q[:, :, 34:35], k[:, :, :35], v[:, :, :35], window=(5, 0))
    assert_meets(expected, [cache.attend(q[:, :, 34:35])])


@both_devices
@pytest.mark.parametrize("settings", [{}, {"quantized": True}, {"latent": True, "dtype": BF16}], ids=str)
def test_each_head_keeps_its_own_tokens(device, settings):
    (q, k, v), cache = tokens(device, 1, 30, dtype=settings.get("dtype", F16)), make(device, **settings)
    cache.append(k, *[v][: "latent" not in settings], sequences=[0])
    cache.fork(0, 1)
    before, kept = [host(x) for x in cache.read(0)], np.array([[0, 1, 2, 3, 4, 9, 29], [0, 1, 2, 3, 11, 12, 28]])
    cache.keep(0, *on(device, kept))
    assert (cache.lengths.tolist(), cache.free_pages) == ([7, 30], 32 - 8 - 1)
    for now, of_fork, was in zip(cache.read(0), cache.read(1), before, strict=True):
        assert_same_bits(now, np.take_along_axis(was, kept[..., None], 1))
        assert_same_bits(of_fork, was)
    options = {"alibi_slopes": [0.5, 0.1, 0.2, 0]}  # which sees the new positions
    expected = accuracy.expect(q[0, :, :2], *cache.read(0), causal=True, **options)
    assert_meets(expected, [cache.attend(q[:, :, :2], sequences=[0], **options)[0]])


@pytest.mark.parametrize(
    ("kept", "error", "cause"),
    [
        ([0, 10], ValueError, "from 0 to 9"),
        ([-1, 2], ValueError, "from 0 to 9"),
        ([2, 1], ValueError, "must rise"),
        ([1, 1], ValueError, "must rise"),
        ([True, False], TypeError, "integer indices"),
        ([[0], [1], [2]], ValueError, r"\(count,\) or \(2, count\)"),
        (3, ValueError, r"got shape \(\)"),
    ],
    ids=str,
)
def test_bad_tokens_to_keep(kept, error, cause):
    cache = make("cpu")
    cache.append(*tokens("cpu", 2, 10)[1:])
    before = contents(cache)
    with pytest.raises(error, match=cause):
        cache.keep(0, kept)
    assert contents(cache) == before


@pytest.mark.parametrize(
    ("settings", "error", "cause"),
    [
        ({"window": 8}, TypeError, r"window=\(n, 0\)"),
        ({"window": (64, 0)}, ValueError, "max_length must hold the window"),
        ({"dtype": "int8"}, TypeError, "dtype must be one of"),
        ({"dtype": F64, "quantized": True}, TypeError, "one of float32, float16, bfloat16"),
        ({"page_size": 0}, ValueError, "page_size must be from 1"),
        ({"sequences": 2**20, "max_length": 2**20}, ValueError, "use larger pages"),
        ({"device": "cuda"}, ValueError, "'cpu' or 'gpu'"),
    ],
)
def test_bad_settings(settings, error, cause):
    with pytest.raises(error, match=cause):
        make(**{"device": "cpu"} | settings)


@pytest.mark.gpu
@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("window", [None, (9, 0)], ids=str)
@pytest.mark.parametrize("listed", [None, [1, 0]], ids=str)
def test_a_captured_step_replays_as_the_lengths_grow(quantized, window, listed):
    cupy, settings = cuda_runtime.cupy(), {"quantized": quantized, "window": window, "pages": 8 if window else 12}
    cache, twin = make("gpu", **settings), make("gpu", **settings)
    (q, k, v), (lengths,) = tokens("gpu", 2, 1), on("gpu", [1, 1])

    def step(of):
        of.append(k, v, sequences=listed, lengths=lengths)
        return of.attend(q, sequences=listed)

    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        step(cache), step(twin)
        stream.begin_capture()
        out = step(cache)
        graph = stream.end_capture()
        bystanders = [cupy.full(size, 7, np.int32) for size in (1, 64, 512, 4096) * 4]
        for seed in range(1, 24):
            for array, values in zip((q, k, v), tokens("gpu", 2, 1, seed), strict=True):
                array[...] = values
            graph.launch(stream)
            assert_same_bits(out, step(twin))
        assert cache.lengths.tolist() == [24, 24]
        assert not cache.append_failed

        for bad in [[1, -1], [2, 0]] + [[1, 1]] * (not window):  # the last finds the cache full
            lengths[...] = cupy.asarray(bad)
            graph.launch(stream)
            assert cache.append_failed
            with pytest.raises(ValueError, match="append_failed is set"):
                cache.attend(q)
            assert contents(cache) == contents(twin)
            cache.append_failed = False
        lengths[...] = cupy.asarray([1, 0] if listed else [0, 1])
        cache.free(1), twin.free(1)
        graph.launch(stream)
        assert_same_bits(out, step(twin))
        assert (cache.lengths.tolist(), cache.append_failed) == ([24, 1], False)
        assert all((host(array) == 7).all() for array in bystanders)


@both_devices
@pytest.mark.parametrize("listed", [[1], [2, 0]], ids=str)
def test_a_function_gets_the_sequences_number_and_the_rest_keeps_the_calls_order(device, listed):
    (q, k, v), cache = tokens(device, 3, 64), make(device, 3)
    cache.append(k, v)
    prefixes, gains = np.array([5, 60, 30]), np.array([1, 2, 3], F32)
    shared = {"dropout": 0.3, "seed": 1, "bias": np.arange(len(listed) * 64, dtype=F32).reshape(-1, 1, 1, 64) % 3}

    def functions(order):
        gain = attnkit.table(gains[order])
        return {"mask_mod": gallery.prefix_lm(prefixes[order]), "score_mod": lambda s, b, *_: s * gain[b]}

    out = cache.attend(q[listed], sequences=listed, causal=False, **functions(slice(None)), **shared)
    assert_meets(accuracy.expect(q[listed], k[listed], v[listed], **functions(listed), **shared), [out])
    with pytest.raises(ValueError, match="b runs from 2 to 2"):
        cache.attend(q[:1], sequences=[2], mask_mod=gallery.prefix_lm([5, 60]))


def test_a_function_stage_gets_the_sequences_number_too():
    (q, k, v), cache, seen = tokens("cpu", 2, 3), make("cpu"), []
    cache.append(k, v)

    def attend(q, k, v, mask_mod, **options):
        mask_mod(np.arange(1), 0, 0, 0)
        return q

    cache.attend(q[:1], sequences=[1], stage=lab.kernel(attend), mask_mod=lambda b, *_: seen.append(b) or b >= 0)
    assert seen[-1].tolist() == [1]


# Each append is (rows, lengths, sequences), and "attend" attends to one token of each.
@both_devices
@pytest.mark.parametrize(
    ("steps", "is_padded"),
    [
        ([(70, None, [0]), (25, None, [1])], True),
        ([(80, None, None), (70, None, [0]), (25, None, [1])], True),
        ([(80, None, None), "attend", (45, None, [0]), (25, None, None)], True),
        ([(80, None, None), (70, [25, 25], None)], True),
        ([(80, None, None), (70, [70, 25], None), (70, None, [0])], True),
        ([(80, None, None), (70, None, None), "truncate"], True),
        ([(25, None, None)], True),
        ([(70, [70, 70], None)], False),
        ([(70, [70, 0], None)], False),
        ([(90, [90, 70], None)], False),
        ([(40, None, [0]), (30, None, [0]), (70, None, [1])], False),
        ([(69, [69, 69], None), "attend", (1, None, None)], False),
        ([(70, [70, 25], None), "attend", (70, None, None)], False),
    ],
    ids=str,
)
def test_padded_queries_are_refused_and_no_others(device, steps, is_padded):
    (q, k, v), cache = tokens(device, 2, 90), make(device, max_length=300)
    for step in steps:
        if step == "attend":
            cache.attend(q[:, :, :1])
        elif step == "truncate":
            cache.truncate(1, 105)
        else:
            rows, lengths, listed = step
            cache.append(
                k[listed or slice(None), :, :rows],
                v[listed or slice(None), :, :rows],
                sequences=listed,
                lengths=lengths,
            )
    q = q[:, :, :70]
    with pytest.raises(ValueError, match="q_lengths") if is_padded else contextlib.nullcontext():
        assert_same_bits(cache.attend(q), cache.attend(q, q_lengths=[70, 70]))
    assert_meets(accuracy.expect(q[0], *cache.read(0)), [cache.attend(q, causal=False)[0]])


@both_devices
def test_a_failed_append_stops_eager_calls_until_it_is_cleared(device):
    (q, k, v), cache = tokens(device, 2, 1), make(device)
    cache.append(k, v)
    wanted = [cache.attend(q) for _ in range(2)][1]
    cache.append_failed = True
    for attempt in (lambda: cache.append(k, v), lambda: cache.attend(q)):
        with pytest.raises(ValueError, match="append_failed is set"):
            attempt()
    cache.free(1)
    assert (cache.append_failed, cache.lengths.tolist()) == (True, [1, 0])
    cache.append_failed = False
    assert_same_bits(cache.attend(q)[0], wanted[0])


def test_no_dtype_is_the_default():
    assert make("cpu", dtype=None).read(0)[0].dtype == F32
