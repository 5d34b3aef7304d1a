"""Ctrl-C, threads and forks: a call stops, a cache stays whole, and nothing hangs."""

import contextlib
import copy
import itertools
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.asserts import assert_same_bits
from support.inputs import host, on
from support.params import F32, both_devices
from support.processes import PACKAGE, run_python

import attnkit
from attnkit.cpu.common import interrupts
from attnkit.device import cuda_runtime
from attnkit.verify.cases import Shape

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        "attnkit.attention(q(2**13), k, k, stage='cpu.parallel')",
        "attnkit.attention(q(2**13), k, k, stage='cpu.simd')",
        "attnkit.attention(q(2**13, BF16), keys(BF16), keys(BF16))",
        "attnkit.attention(q(2**17), k[:, : 2**17], k[:, : 2**17], stage='cpu.blocked')",
        "attnkit.attention_backward(x := q(2**19), x, x, x, x, x[..., 0])",
    ],
)
def test_ctrl_c_stops_a_call_that_would_outlast_the_tests_time_limit(call):
    code = f"""
import _thread, signal, threading, ml_dtypes, numpy as np, attnkit
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
BF16 = ml_dtypes.bfloat16
q = lambda rows, dtype="float32": np.broadcast_to(np.ones(64, dtype), (1, min(rows, 64) if small else rows, 64))
keys = lambda dtype: q(2**28, dtype)
for small in (True, False):
    k = keys("float32")
    if not small:
        threading.Timer(1.5, _thread.interrupt_main).start()
    try:
        {call}
    except KeyboardInterrupt:
        print("stopped")
small = True
print(attnkit.attention(q(64), q(64), q(64)).mean())
"""
    assert run_python(code) == "stopped\n1.0"


@pytest.mark.parametrize("stage", ["cpu.naive", "cpu.blocked:block_q=16", "cpu.simd", "cpu.parallel"])
@pytest.mark.parametrize("q_len", [2, 150])
def test_the_way_of_long_calls_gives_the_same_bits(monkeypatch, stage, q_len):
    inputs = Shape(2, 2, 1, q_len, 170, 16, 16).random_inputs(F32)

    def results():
        out = attnkit.attention(*inputs, causal=True, stage=stage)
        return [out] if "blocked" in stage else [out, attnkit.attention_vjp(*inputs, stage=stage)[1](out).k]

    wanted = results()
    monkeypatch.setattr(interrupts, "LONG_COST", 0)
    monkeypatch.setattr("attnkit.cpu.host.head_by_head._MAX_COST_AT_ONCE", 0)
    for found, expected in zip(results(), wanted, strict=True):
        assert_same_bits(found, expected)


@pytest.mark.slow
@needs_fork
def test_workers_forked_while_another_thread_imports_and_compiles():
    code = """
import multiprocessing, threading, time, warnings, numpy as np, attnkit
warnings.simplefilter("ignore")
x = np.ones((40, 8), "float32")
def attend():
    return float(attnkit.attention(x, x, x, score_mod=lambda s, b, h, p, n: np.tanh(s) + p * 0.5).mean())
(thread := threading.Thread(target=attend)).start()
pools = []
while len(pools) < 4:
    time.sleep(0.05)
    pools.append(multiprocessing.get_context("fork").Pool(1))
print([round(pool.apply_async(attend).get(250), 3) for pool in pools])
"""
    assert run_python(code) == "[1.0, 1.0, 1.0, 1.0]"


@needs_fork
def test_a_child_process_keeps_its_threads():
    code = """
import multiprocessing, threading, numpy as np, attnkit
x = np.ones((8, 128, 64), "float32")
def threads_started():
    started, start = [], threading.Thread.start
    threading.Thread.start = lambda thread: (started.append(thread), start(thread))
    means = {float(attnkit.attention(x, x, x, stage="cpu.parallel:threads=3").mean()) for _ in range(20)}
    return len(started), means
attnkit.attention(x, x, x, stage="cpu.parallel:threads=1000")
print(multiprocessing.get_context("fork").Pool(1).apply(threads_started))
"""
    assert run_python(code) == "(2, {1.0})"


@contextlib.contextmanager
def interrupted_at(step):
    """Raises KeyboardInterrupt before that line of the cache's store, block manager or pools, counted as they run."""
    steps = itertools.count()
    files = tuple(str(PACKAGE / "cache" / x) for x in ("store", "block_manager", "pool", "gpu"))

    def trace(frame, event, argument):
        if event == "line" and next(steps) == step:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(files) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


def contents(cache):
    return cache.lengths.tolist(), cache.free_pages, [host(x).tobytes() for i in range(3) for x in cache.read(i)]


@both_devices
@pytest.mark.parametrize("settings", [{}, {"window": (5, 0), "quantized": True}], ids=str)
@pytest.mark.parametrize("change", ["append", "append one", "truncate", "fork", "keep"])
def test_an_interrupted_change_to_a_cache_is_whole_or_not_at_all(device, settings, change):
    _, k, v = on(device, *Shape(3, 1, 1, 1, 14, 8, 8).random_inputs(F32))
    first = attnkit.KVCache(3, 1, 8, 40, page_size=4, device=device, **settings)
    first.append(k, v)
    first.free(1), first.free(2)  # their keys stay in the pages
    first.fork(0, 1)
    first.append(k[:1, :, :3], v[:1, :, :3], sequences=[1])
    action = {
        "append": lambda cache: cache.append(v, k, lengths=[9, 5, 7]),
        "append one": lambda cache: cache.append(v[:, :, :1], k[:, :, :1], lengths=[1, 1, 0]),
        "truncate": lambda cache: cache.truncate(1, 14 if settings else 10),
        "fork": lambda cache: cache.fork(1, 2),
        "keep": lambda cache: cache.keep(1, [0, 1, 2, 3, 4, 6, 7, 11, 15]),
    }[change]

    def now_and_later(cache):
        now = contents(cache)
        cache.append(k, k)
        return now, contents(cache)

    action(done := copy.deepcopy(first))
    allowed = now_and_later(copy.deepcopy(first)), now_and_later(done)
    for step in itertools.count():
        cache = copy.deepcopy(first)
        with contextlib.suppress(KeyboardInterrupt), interrupted_at(step):
            action(cache)
            break
        assert now_and_later(cache) in allowed, step
    assert step > 15


@both_devices
def test_threads_append_to_their_own_sequences(device):
    cache, interval = attnkit.KVCache(4, 1, 8, 150, page_size=1, device=device), sys.getswitchinterval()

    def work(number):
        with cuda_runtime.cupy().cuda.Stream(non_blocking=True) if device == "gpu" else contextlib.nullcontext():
            for token in range(150):
                (x,) = on(device, np.full((1, 8), 1000 * number + token, F32))
                cache.append(x * 0, x, sequences=[number])
                mean = cache.attend(x, sequences=[number])
            return host(mean).mean()

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            means = list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert means == pytest.approx([1000 * number + 74.5 for number in range(4)])
    for number in range(4):
        assert host(cache.read(number)[1])[0, :, 0].tolist() == list(range(1000 * number, 1000 * number + 150))
    assert cache.free_pages == 0
