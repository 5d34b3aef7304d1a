"""Attention on Dask arrays against the reference: on Dask's threads, and on a cluster of this machine's own."""

import os
import signal
import time
from collections import Counter

import dask
import dask.array as da
import numpy as np
import pytest
from support.asserts import assert_each_meets, assert_meets, assert_same_bits
from support.inputs import host, normal_like, on
from support.params import BF16, F16, F32, F64, both_devices
from support.processes import run_python

import attnkit
from attnkit import distributed, gallery, lab
from attnkit.bench.__main__ import main as bench
from attnkit.bench.on_dask import local_client
from attnkit.cpu import parallel
from attnkit.distributed import blocks
from attnkit.verify import accuracy, gradients
from attnkit.verify.cases import OPTIONS, VARIANTS, Shape

pytestmark = pytest.mark.slow
SHAPE = Shape(3, 6, 2, 150, 230, 64, 64)
CHUNKS = [((2, 1), (2, 4), (70, 9, 71), -1), ((1, 2), -1, (100, 1, 30, 40, 20, 39), -1), (-1, 1, (101, 129), 40)]
CHOSEN = {name: (OPTIONS | VARIANTS)[name] for name in ("plain", "causal", "causal-per-sequence", "sharp-blhd")}
CHOSEN |= {name: VARIANTS[name] for name in ("window", "lengths", "sinks", "dropout", "alibi", "everything")}


def lazy(device, inputs, chunks=CHUNKS, layout="bhld"):
    chunks = [(x[0], x[2], x[1], x[3]) if layout == "blhd" else x for x in chunks]
    return [da.from_array(x, sizes, asarray=False) for x, sizes in zip(on(device, *inputs), chunks, strict=True)]


def assert_right(device, inputs, chunked, wrt=(), closure=True, compute=dask.compute, **options):
    """Both passes. The reference is given each Dask array among the options whole."""
    whole = {name: x.compute(scheduler="sync") if isinstance(x, da.Array) else x for name, x in options.items()}
    (out, lse), backward = distributed.attention_vjp(*chunked, return_lse=True, **options)
    d_out, d_lse = on(device, *(normal_like(np.empty(x.shape, x.dtype)) for x in (out, lse)))
    if closure:
        found = backward(d_out, d_lse, wrt)
    else:
        found = distributed.attention_backward(d_out, *chunked, out, lse, d_lse=d_lse, wrt=wrt, **options)
    assert [x.chunks for x in (found.q, found.k, found.v)] == [x.chunks for x in chunked]
    lazy_results = {key: x for key, x in {**vars(found), **found.tables, "tables": None}.items() if x is not None}
    results = [x[...] for x in compute(out, lse, *lazy_results.values())]  # with no axes, Dask gives a scalar
    for promised, result in zip((out, lse, *lazy_results.values()), results, strict=True):
        assert (type(result), result.dtype, result.shape) == (type(promised._meta), promised.dtype, promised.shape)
    assert_meets(accuracy.expect(*on(device, *inputs), **whole), results[:2])
    expected = gradients.expect(d_out, *on(device, *inputs), d_lse, wrt, **whole)
    assert_each_meets(expected, dict(zip(lazy_results, results[2:], strict=True)))


def count_tasks(result):
    return Counter(key[0].split("-")[0] for key in result.dask if type(key) is tuple)


@pytest.mark.parametrize(
    ("device", "dtype"), [("cpu", F32), *(pytest.param("gpu", x, marks=pytest.mark.gpu) for x in (F16, F32))], ids=str
)
@pytest.mark.parametrize("name", CHOSEN)
def test_options_keep_their_meaning(device, dtype, name):
    options = CHOSEN[name](SHAPE)
    inputs = SHAPE.random_inputs(dtype, layout := options.get("layout", "bhld"))
    wrt = [x for x in ("bias", "sinks", "alibi_slopes") if x in options]
    assert_right(device, inputs, lazy(device, inputs, layout=layout), wrt, closure=name != "sinks", **options)


@both_devices
@pytest.mark.parametrize(("dtype", "axes"), [(F64, 2), (BF16, 3)], ids=str)
def test_other_dtypes_and_fewer_axes(device, dtype, axes):
    inputs = [x[(0,) * (4 - axes)] for x in SHAPE.random_inputs(dtype)]
    assert_right(device, inputs, lazy(device, inputs, [x[-axes:] for x in CHUNKS]), causal=True, q_offset=-80)


@both_devices
@pytest.mark.parametrize("bias_shape", [(6, 150, 230), (3, 1, 1, 230), ()], ids=str)
def test_a_lazy_mask_and_bias(device, bias_shape):
    bias, mask = (normal_like(np.empty(shape, F32)) for shape in (bias_shape, (150, 230)))
    options = {"bias": da.from_array(bias, 77), "mask": da.from_array(mask < 1, 64), "causal": True, "q_offset": -75}
    inputs = SHAPE.random_inputs(F32)
    assert_right(device, inputs, lazy(device, inputs), "bias", **options)


@both_devices
def test_a_row_that_a_finite_bias_hides_is_shared_by_its_keys_and_not_by_their_chunks(device):
    inputs, bias = SHAPE.random_inputs(F32), np.zeros((150, 230), F32)
    bias[7] = np.finfo(F32).min
    assert_right(device, inputs, chunked := lazy(device, inputs), bias=bias)
    out, lse = distributed.attention(*chunked, bias=bias, return_lse=True)
    np.testing.assert_allclose(host(out.compute())[:, ::3, 7], inputs[2].mean(2), atol=1e-6)
    with pytest.raises(FloatingPointError, match="Use attention_vjp"):
        distributed.attention_backward(out, *chunked, out, lse, bias=bias).q.compute()


@pytest.mark.parametrize("axis", ["batch", "heads", "q_len", "kv_len"])
def test_empty_arrays(axis):
    inputs = SHAPE._replace(**{axis: 0}).random_inputs(F32)
    sinks = np.ones(inputs[0].shape[1])
    assert_right("cpu", inputs, [da.from_array(x, (2, 2, 100, 64)) for x in inputs], "sinks", sinks=sinks)


def test_padding_never_reaches_the_result():
    q, k, v = SHAPE.random_inputs(F32)
    options = {"kv_lengths": da.from_array(np.array([0, 101, 200])), "q_lengths": [150, 0, 75]}
    clean = distributed.attention(*lazy("cpu", (q, k, v)), **options).compute()
    for b, (queries, keys) in enumerate([(150, 0), (0, 101), (75, 200)]):
        q[b, :, queries:] = k[b, :, keys:] = v[b, :, keys:] = np.nan
    assert_same_bits(distributed.attention(*lazy("cpu", (q, k, v)), **options).compute(), clean)


@both_devices
def test_deterministic_bits_do_not_depend_on_batch_mates(device):
    chunked = lazy(device, SHAPE.random_inputs(F32), [(-1, 3, 75, -1), *[(-1, 1, 20, -1)] * 2])
    options = {"window": (70, 0), "deterministic": True, "sinks": np.arange(6.0)}

    def first_sequence(inputs, offsets):
        out, backward = distributed.attention_vjp(*inputs, q_offset=offsets, **options)
        found = backward(out)
        return [x[0] for x in dask.compute(out, found.q, found.k, found.v)]

    for among, alone in zip(
        first_sequence(chunked, [130, 0, 60]), first_sequence([x[:1] for x in chunked], 130), strict=True
    ):
        assert_same_bits(among, alone)


@pytest.mark.parametrize(
    ("options", "pairs"),
    [
        ({}, 64),
        ({"causal": True}, 36),
        ({"window": (0, 0)}, 8),
        ({"window": (1, 0)}, 15),
        ({"window": (10, 11)}, 28),
        ({"kv_lengths": [21], "q_offset": 0}, 24),
    ],
    ids=str,
)
def test_hidden_pairs_make_no_task(options, pairs):
    x = da.ones((80, 4), chunks=10)
    _, backward = distributed.attention_vjp(x, x, x, **options)
    tasks = count_tasks(backward(x).q)
    assert (tasks["attend"], tasks["differentiate"]) == (pairs, pairs)


def test_whole_keys_need_no_merge():
    inputs = SHAPE.random_inputs(BF16)
    out = distributed.attention(da.from_array(inputs[0], (1, 3, -1, -1)), *inputs[1:], causal=True)
    assert (count_tasks(out)["attend"], count_tasks(out)["merge"]) == (6, 0)
    assert_same_bits(out.compute(), attnkit.attention(*inputs, causal=True))


def test_functions_and_tables_are_read_when_the_call_is_made():
    q, k, v = lazy("cpu", inputs := SHAPE.random_inputs(F32))
    reach, found = attnkit.table([0]), []
    for number in (3, 50):
        reach.update([number])
        found.append(distributed.attention(q, k, v, mask_mod=lambda b, h, p, n: abs(p - n) <= reach[0] + number))  # noqa: B023
    for out, width in zip(found, (6, 100), strict=True):
        assert_meets(accuracy.expect(*inputs, window=(width, width)), [out.compute()])


@pytest.mark.parametrize(("stage", "threads"), [(None, 1), ("cpu.parallel", 1), ("cpu.parallel:threads=2", 2)])
def test_a_task_keeps_to_one_thread(monkeypatch, stage, threads):
    used, run = [], parallel.run
    monkeypatch.setattr(parallel, "run", lambda *arguments: used.append(arguments[2]) or run(*arguments))
    x = da.ones((2, 600, 64), chunks=(2, 300, 64), dtype=F32)
    out, backward = distributed.attention_vjp(x, x, x, stage=stage)
    backward(out).q.compute()
    assert set(used) == {threads}


@pytest.mark.parametrize("stage", ["cpu.blocked", lab.kernel(attnkit.attention)], ids=str)
def test_a_named_stage(stage):
    inputs = SHAPE.random_inputs(F32)
    found = distributed.attention(*lazy("cpu", inputs), causal=True, stage=stage, return_lse=True)
    assert_meets(accuracy.expect(*inputs, causal=True), dask.compute(*found))


X = da.ones((2, 8, 4), chunks=3)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"cu_seqlens_q": [0, 8], "cu_seqlens_k": [0, 8]}, attnkit.UnsupportedError, "cu_seqlens_q cannot be split"),
        ({"page_table": [[0]]}, attnkit.UnsupportedError, "page_table cannot be split"),
        ({"out": X}, attnkit.UnsupportedError, "dask.array.store"),
        ({"stage": "cpu.naive", "softcap": 1}, attnkit.UnsupportedError, "cpu.naive cannot run"),
        ({"stage": lab.kernel(attnkit.attention), "softcap": 1}, attnkit.UnsupportedError, "where a block lies"),
        ({"k": X[:, :7]}, ValueError, "same heads and length"),
        ({"k": X.astype(F32)}, TypeError, "dtype of q"),
        ({"k": X[X[:, 0, 0] > 0]}, ValueError, "compute_chunk_sizes"),
        ({"k": da.ma.masked_less(X, 0)}, TypeError, "masked array"),
        ({"mask": X}, TypeError, "mask must be boolean"),
        ({"bias": X}, ValueError, "must broadcast"),
        ({"windows": (1, 1)}, TypeError, "no option 'windows'"),
        ({"mask_mod": lambda b, h, p, n: p}, TypeError, "must return a boolean"),
        (dict.fromkeys("qkv", da.ones((2000, 4), chunks=(1, 4))), ValueError, "use larger chunks"),
    ],
)
def test_bad_arguments_are_refused_at_once(monkeypatch, arguments, error, message):
    monkeypatch.setattr(blocks, "MAX_PAIRS", 10_000)
    with pytest.raises(error, match=message):
        distributed.attention(**dict.fromkeys("qkv", X) | arguments)


def test_without_dask():
    code = "import sys; sys.modules['dask'] = None; from attnkit import *\ntry: import attnkit.distributed\n"
    assert "pip install '.[dask]'" in run_python(code + "except ImportError as error: print(error)")


def on_cluster(client):
    return lambda *results: [future.result(100) for future in client.compute(results)]


@both_devices
def test_a_cluster_gives_the_same(device):
    table, inputs = attnkit.table(normal_like(np.empty((6, 21), F32))), SHAPE.random_inputs(BF16)
    options = VARIANTS["everything"](SHAPE) | {"score_mod": gallery.relative_position_bias(table)}
    with local_client(2) as client:
        wrt = "bias", "sinks", "alibi_slopes", table
        assert_right(device, inputs, lazy(device, inputs), wrt, compute=on_cluster(client), **options)


def test_a_worker_may_be_killed():
    inputs = Shape(1, 1, 1, 12288, 12288, 64, 64).random_inputs(F32)
    out = distributed.attention(*lazy("cpu", inputs, [(1, 1, 512, -1)] * 3), causal=True)
    with local_client(2) as client:
        (victim, pid), _ = client.run(os.getpid).items()
        started, deadline = client.persist(out), time.monotonic() + 120
        while not any(key[0] == out.name for key in client.has_what()[victim]):
            assert time.monotonic() < deadline
        os.kill(pid, signal.SIGKILL)  # it holds chunks of the result, which nothing has fetched yet
        found = client.compute(started).result(120)
        assert victim not in client.nthreads()
    assert_same_bits(found, out.compute())
    np.testing.assert_allclose(found, attnkit.attention(*inputs, causal=True), atol=2e-6)


def test_inputs_of_four_times_the_workers_memory(tmp_path):
    """The files are sparse, with numbers only on either side of some chunks' edges."""
    limit, rows, dim, reach = 2**29, 2**15, 128, 16
    chunks = 4 * 2 * limit // (3 * rows * dim * 4) + 1
    edges, inputs = [rows, chunks // 2 * rows, (chunks - 1) * rows], []
    for seed, name in enumerate("qkv"):
        stored = np.memmap(path := tmp_path / name, F32, "w+", shape=(chunks * rows, dim))
        for edge in edges:
            stored[edge - 50 : edge + 50] = normal_like(stored[:100].view(np.ndarray), seed + edge)
        stored.flush()

        def read(block_id, path=path):
            return np.fromfile(path, F32, rows * dim, offset=block_id[0] * rows * dim * 4).reshape(rows, dim)

        inputs.append(da.map_blocks(read, chunks=((rows,) * chunks, (dim,)), meta=np.empty((0, 0), F32)))
    out = distributed.attention(*inputs, window=(reach, 0))
    around = [slice(edge - 100, edge + 100) for edge in edges]
    with local_client(2, memory_limit=limit, local_directory=tmp_path) as client:
        workers = client.run(os.getpid)
        total, *samples = on_cluster(client)(abs(out).sum(), *(out[x].map_blocks(np.copy) for x in around))
        assert client.run(os.getpid) == workers  # none was restarted
    assert total == pytest.approx(np.abs(samples).sum(), 1e-4)
    for part, sample in zip(around, samples, strict=True):
        assert_meets(accuracy.expect(*(x[part].compute() for x in inputs), window=(reach, 0)), [sample])


@both_devices
@pytest.mark.usefixtures("in_empty_folder", "short_rounds")
def test_the_benchmark(device):
    flags = f"--distributed --device {device} --seq_len 300 --chunk 128 --workers 1 --num_runs 1 --verify --json a.json"
    assert bench([*flags.split(), "--causal", "--backward"]) == 0
    assert sum(x.name.startswith("dask") and x.passed for x in lab.load("a.json").results) == 1
