"""Streams, graphs, launches and sizes that only a GPU can show."""

import copy
import ctypes
import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.asserts import as_dict, assert_meets, assert_same_bits, require, run, run_backward
from support.inputs import VIEWS, host, normal_like, on
from support.params import BACKWARD_KERNELS, F16, F32, F64, every_gpu_stage, on_kernels

import attnkit
from attnkit import gallery
from attnkit.device import cuda_compiler, cuda_runtime, launch
from attnkit.gpu.abi import staging
from attnkit.verify import accuracy
from attnkit.verify.cases import Shape

pytestmark = pytest.mark.gpu
SHAPE = Shape(3, 48, 4, 300, 333, 64, 64)  # several work items per multiprocessor


@pytest.fixture
def cupy():
    return cuda_runtime.cupy()


@every_gpu_stage
@pytest.mark.parametrize("q_len", [1, 300])
def test_two_streams_at_once(cupy, stage, dtype, q_len):
    inputs = [on("gpu", *SHAPE._replace(q_len=q_len).random_inputs(dtype, seed=seed)) for seed in range(2)]
    wanted = [run(stage, *qkv, causal=True)[0] for qkv in inputs]
    streams, results = [cupy.cuda.Stream(non_blocking=True) for _ in inputs], []
    for _ in range(5):
        for stream, (q, k, v) in zip(streams, inputs, strict=True):
            with stream:  # the copy is queued first, so a launch on any other stream would race with it
                results.append(attnkit.attention(q.copy(), k, v, causal=True, stage=stage))
    cupy.cuda.Device().synchronize()
    for result, expected in zip(results, wanted * 5, strict=True):
        assert_same_bits(result, expected)


@every_gpu_stage
@pytest.mark.parametrize("shape", [SHAPE, SHAPE._replace(q_len=2, kv_len=2000)], ids=str)
def test_a_captured_graph_replays_and_keeps_its_scratch(cupy, stage, dtype, shape):
    require(stage)
    q, k, v = on("gpu", *shape.random_inputs(dtype))
    out, q_offset = cupy.empty_like(q), cupy.array([0, 5, 9], np.int32)
    options = {"causal": True, "q_offset": q_offset, "kv_offset": [3, 2, 1]}
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        attnkit.attention(q, k, v, stage=stage, out=out, **options)
        stream.begin_capture()
        attnkit.attention(q, k, v, stage=stage, out=out, **options)
        graph = stream.end_capture()
        # Had the graph's scratch gone back to the pool, these would now own it.
        sizes = [1] * 8 + [1024] * 4 + [q.size // 64 * shape.kv_len]
        bystanders = [cupy.full(size, 7, np.int32) for size in sizes]
        for seed in (1, 2):
            q[...] = cupy.asarray(shape.random_inputs(dtype, seed=seed)[0])
            q_offset += 40
            graph.launch(stream)
            assert_same_bits(out, run(stage, q, k, v, **options)[0])
        assert all((host(array) == 7).all() for array in bystanders)


@on_kernels(*BACKWARD_KERNELS[1:])
def test_a_captured_backward_pass_replays_and_keeps_its_scratch(cupy, stage, dtype):
    require(stage)
    q, k, v, bias = on("gpu", *SHAPE.random_inputs(dtype), np.linspace(0, 1, SHAPE.kv_len, dtype=F32))
    options = {"causal": True, "bias": bias, "sinks": [0] * SHAPE.heads, "deterministic": True, "stage": stage}
    d_out, (out, lse) = normal_like(q), attnkit.attention(q, k, v, return_lse=True, **options)

    def backward():
        return attnkit.attention_backward(d_out, q, k, v, out, lse, wrt=("bias", "sinks"), **options)

    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        backward()
        stream.begin_capture()
        captured = backward()
        graph = stream.end_capture()
        bystanders = [cupy.full(size, 7, np.int32) for size in [1, 333, 666, 1332, lse.size, 3 * lse.size] * 4]
        for seed in (1, 2):
            d_out[...] = normal_like(q, seed)
            graph.launch(stream)
            for found, wanted in zip(as_dict(captured).values(), as_dict(backward()).values(), strict=True):
                assert_same_bits(found, wanted)
        assert all((host(array) == 7).all() for array in bystanders)


@on_kernels(*BACKWARD_KERNELS[1:])
def test_gradients_more_than_2_to_the_31_elements_in(cupy, stage, dtype):
    require(stage)
    if cupy.cuda.Device().mem_info[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of free GPU memory")
    x = cupy.zeros((2**15 + 1, 8, 128, 64), F16)
    x[-1] = normal_like(x[-1])
    found = attnkit.attention_vjp(x, x, x, stage=stage)[1](x)
    for name, wanted in run_backward(stage, *[x[-1].copy()] * 4)[0].items():
        assert_same_bits(getattr(found, name)[-1], wanted)
    del x, found
    cupy.get_default_memory_pool().free_all_blocks()


def test_decoding_from_a_new_thread_sees_what_was_queued_before(cupy):
    q, k, v = on("gpu", *Shape(2, 8, 2, 1, 5000, 64, 64).random_inputs(F16))

    def chain():
        """Each call reads the last one's result, and may start before that has ended."""
        return functools.reduce(lambda x, _: attnkit.attention(x, k, v, scale=9), range(20), q)

    wanted = q
    for _ in range(20):
        wanted = cupy.asarray(host(attnkit.attention(wanted, k, v, scale=9)))
    assert_same_bits(chain(), wanted)
    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(chain).result(), wanted)


@every_gpu_stage
def test_new_lengths_and_batches_do_not_compile(stage, dtype):
    many_rows = Shape(1, 8, 1, 16, 3000, 64, 64)  # for each key head, which `gpu.hopper` decodes with another kernel
    for shape in (SHAPE, SHAPE._replace(q_len=2), SHAPE._replace(q_len=100), many_rows):
        run(stage, *shape.random_inputs(dtype))
    compiled = cuda_compiler.build.cache_info().misses
    for shape in (Shape(1, 1, 1, 1, 1, 64, 64), Shape(7, 2, 1, 1000, 17, 64, 64), Shape(9, 7, 1, 16, 5000, 64, 64)):
        run(stage, *shape.random_inputs(dtype))
    assert cuda_compiler.build.cache_info().misses == compiled


@pytest.mark.parametrize("name", ["gpu.flash", "gpu.mma", "gpu.hopper"])
def test_more_than_2_to_the_31_elements(cupy, name):
    require(attnkit.stage(name))
    if cupy.cuda.Device().mem_info[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of free GPU memory")
    x = cupy.zeros((2**15 + 1, 8, 128, 64), F16)
    x[-1] = cupy.asarray(Shape(1, 8, 8, 128, 128, 64, 64).random_inputs(F16)[0][0])
    assert x.size > 2**31
    last = x[-1].copy()
    assert_same_bits(attnkit.attention(x, x, x, stage=name)[-1], attnkit.attention(last, last, last, stage=name))
    del x
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.mark.parametrize("quantized", [False, True])
def test_a_cache_of_more_than_2_to_the_31_elements(cupy, quantized):
    if cupy.cuda.Device().mem_info[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of free GPU memory")
    q, k, v = on("gpu", *Shape(1, 2, 2, 200, 200, 64, 64).random_inputs(F16))
    settings = {"dtype": F16, "device": "gpu", "quantized": quantized}
    large, small = (attnkit.KVCache(1, 2, 64, 200, pages=pages, **settings) for pages in (2**20 + 13, 13))
    large._store.edit([0], lambda manager: manager.free_pages.sort())  # so that it uses its last pages
    large.append(k, v), small.append(k, v)
    for queries in (q, q[:, :, -1:]):
        assert_same_bits(large.attend(queries), small.attend(queries))
    del large
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_hopper_across_many_work_items(dim):
    """Each block crosses seams between long, short and wholly hidden items."""
    inputs = Shape(4, 40, 8, 400, 400, dim, dim).random_inputs(F16)
    options = {"causal": True, "q_offset": [0, -400, -200, 400]}
    results = run(attnkit.stage("gpu.hopper"), *inputs, **options)
    assert_meets(accuracy.expect(*inputs, **options), results)


@pytest.mark.parametrize(
    ("dtype", "dim", "wanted", "passed_over"),
    [
        (F16, 64, "gpu.hopper", []),
        (F32, 64, "gpu.mma", ["gpu.hopper"]),
        (F64, 64, "gpu.flash", ["gpu.hopper", "gpu.mma"]),
        (F16, 257, "gpu.hopper", []),
        (F32, 257, "gpu.flash", ["gpu.hopper", "gpu.mma"]),
    ],
)
def test_the_default_is_the_fastest_stage_that_fits(dtype, dim, wanted, passed_over):
    require(attnkit.stage("gpu.hopper"))
    explanation = attnkit.explain(*on("gpu", *Shape(1, 1, 1, 9, 9, dim, dim).random_inputs(dtype)))
    assert (explanation.stage, list(explanation.passed_over)) == (wanted, passed_over)


@pytest.mark.parametrize(
    ("name", "dtype", "cause"),
    [
        ("gpu.hopper", F32, "takes float16 and bfloat16"),
        ("gpu.hopper:block_q=192", F16, "registers"),
        ("gpu.hopper:block_kv=96", F16, "shared memory"),
        ("gpu.flash:block_q=128,block_kv=128", F64, "shared memory"),
        ("gpu.mma", F64, "takes float16, bfloat16 and float32"),
        ("gpu.mma:block_q=128,block_kv=128", F32, "shared memory"),
        ("cpu.simd", F32, "arrays are on the GPU"),
    ],
)
def test_a_named_stage_never_hands_over(name, dtype, cause):
    require(attnkit.stage(name))
    with pytest.raises(attnkit.UnsupportedError, match=f"{cause}.*Stages that can: gpu"):
        attnkit.attention(*on("gpu", *Shape(1, 1, 1, 9, 9, 256, 256).random_inputs(dtype)), stage=name)


def test_mixed_devices_and_overlap_are_refused(cupy):
    q, k, v = on("gpu", *Shape(1, 1, 1, 8, 8, 8, 8).random_inputs(F32))
    with pytest.raises(ValueError, match=r"k must be on GPU \d+, like q; it is on the CPU"):
        attnkit.attention(q, host(k), v)
    with pytest.raises(ValueError, match="out overlaps v"):
        attnkit.attention(q, k, v, out=v[:, :, ::-1])
    with pytest.raises(ValueError, match="q_offset is on GPU"):
        attnkit.attention(host(q), host(k), host(v), q_offset=cupy.zeros(1, int))


def test_dlpack_arrays_come_back_as_cupy(cupy):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    inputs = on("gpu", *SHAPE.random_inputs(F16))
    out = attnkit.attention(*map(Foreign, inputs))
    assert isinstance(out, cupy.ndarray)
    assert_same_bits(out, attnkit.attention(*inputs))


def test_a_bad_launch_raises(cupy):
    program, target = staging.upload_function(cuda_runtime.current_gpu()).program, cupy.zeros(4096, np.int64)
    upload, values = launch.Function(program, "upload", 1), ctypes.create_string_buffer(2048)
    with pytest.raises(TypeError, match=r"takes 2 arguments \(target, values\), got target"):
        upload(1, target=target.data.ptr)
    with pytest.raises(TypeError, match="has 2048 bytes, got 8"):
        upload(1, target=target.data.ptr, values=ctypes.c_int64())
    with pytest.raises(ValueError, match="blocks"):
        upload(2**31, target=target.data.ptr, values=values)
    with pytest.raises(cupy.cuda.driver.CUDADriverError):
        upload(1, 4096, target=target.data.ptr, values=values)


@pytest.mark.parametrize(
    ("name", "dtype"), [("gpu.flash", F32), ("gpu.mma", F32), ("gpu.mma", F16), ("gpu.hopper", F16)]
)
def test_a_graph_replays_with_new_lengths_and_table_contents(cupy, name, dtype):
    require(attnkit.stage(name))
    q, k, v = on("gpu", *SHAPE.random_inputs(dtype))
    out, lengths, ids = cupy.empty_like(q), cupy.array([9, 200, 333], np.int32), attnkit.table(np.arange(333) // 50)
    options = {"kv_lengths": lengths, "q_offset": 0, "mask_mod": gallery.documents(ids), "sinks": [1] * SHAPE.heads}
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        attnkit.attention(q, k, v, stage=name, out=out, **options)
        stream.begin_capture()
        attnkit.attention(q, k, v, stage=name, out=out, **options)
        graph = stream.end_capture()
        lengths += cupy.array([-9, 17, 0], np.int32)
        ids.update(np.arange(333) // 140)
        graph.launch(stream)
        assert_meets(accuracy.expect(q, k, v, **options | {"kv_lengths": [0, 217, 333]}), [out])


def test_explain_takes_options_on_the_host():
    inputs = on("gpu", *Shape(2, 1, 1, 9, 8, 64, 64).random_inputs(F32))
    assert attnkit.explain(*inputs, q_offset=[0, 1], bias=[0] * 8, stage="gpu.flash").configuration["has_bias"]


@pytest.mark.gpu
def test_calls_that_share_a_plan_each_get_their_own_result():
    first, second = (on("gpu", *Shape(2, 4, 4, 4, 4, 64, 64).random_inputs(F16, seed=seed)) for seed in (1, 2))
    calls = [({}, first), ({}, second), ({"layout": "blhd"}, first), ({"causal": True}, first), ({"scale": 0.5}, first)]
    for options, inputs in [*calls, ({}, [x[0] for x in first])] * 2:
        assert_meets(accuracy.expect(*inputs, **options), [attnkit.attention(*inputs, **options)])
    for view in [*VIEWS.values()] * 2:
        assert_meets(accuracy.expect(*second), [attnkit.attention(*map(view, second))])
    with pytest.raises(TypeError, match="causal must be"):
        attnkit.attention(*first, causal=1)
    wanted = {stage: attnkit.attention(*second, stage=stage, return_lse=True)[0] for stage in (None, "gpu.naive")}
    for stage in wanted:
        assert_same_bits(attnkit.attention(*second, stage=stage), wanted[stage])
    with pytest.raises(attnkit.UnsupportedError, match="the arrays are on the GPU"):
        attnkit.attention(*second, stage="cpu.simd")


@pytest.mark.gpu
@pytest.mark.parametrize("quantized", [False, True])
def test_a_repeated_attend_sees_new_queries_new_tokens_and_its_own_copy(quantized):
    cache = attnkit.KVCache(2, 2, 64, 99, dtype=F16, device="gpu", quantized=quantized)
    for seed in range(4):
        q, k, v = on("gpu", *Shape(2, 4, 2, 1, 9, 64, 64).random_inputs(F16, seed=seed))
        cache = copy.deepcopy(cache) if seed == 2 else cache
        cache.append(k, v)
        assert_same_bits(cache.attend(q), cache.attend(q, return_lse=True)[0])
