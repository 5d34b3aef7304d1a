"""A plan is made once for a kind of call, and serves any addresses, seeds and lengths."""

import inspect
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from support.asserts import as_dict, assert_meets, assert_same_bits
from support.inputs import VIEWS, host, kernel_of, on, problem
from support.params import BF16, F16, F32, F64, both_devices, card

import attnkit
from attnkit import gallery
from attnkit.arguments import tracing
from attnkit.arguments.call import check_call
from attnkit.core.kernel import Decoded, Op
from attnkit.device import cuda_compiler, cuda_runtime, launch
from attnkit.dispatch import plans, registry
from attnkit.gpu import decode, order, split_kv
from attnkit.verify import accuracy
from attnkit.verify.cases import Shape

DTYPES = {"cpu": F32, "gpu": F16}
STEPS = {
    "plain": lambda step: {},
    "lse": lambda step: {"return_lse": True},
    "seed": lambda step: {"dropout": 0.1, "seed": step << 30},
    "numbers": lambda step: {"window": (step, 0), "softcap": 1.0 + step, "scale": 1 / (1 + step)},
    "closure": lambda step: {"mask_mod": lambda b, h, q_pos, kv_pos: q_pos - kv_pos < step},
}


@both_devices
@pytest.mark.parametrize("q_len", [1, 40])
@pytest.mark.parametrize("name", STEPS)
def test_a_hundred_steps_with_new_arrays_seeds_and_lengths_make_one_plan(monkeypatch, device, q_len, name):
    monkeypatch.setattr(plans, "_plans", {})
    for step in range(100):
        inputs = on(device, *Shape(1 + step % 3, 2, 1, q_len, 300 + 7 * step, 64, 64).random_inputs(DTYPES[device]))
        result = attnkit.attention(*inputs, **STEPS[name](step))
        if step == 0:
            compiled = cuda_compiler.build.cache_info().misses
    assert (len(plans._plans), cuda_compiler.build.cache_info().misses) == (1, compiled)
    options = {key: value for key, value in STEPS[name](step).items() if key != "return_lse"}
    assert_meets(accuracy.expect(*inputs, **options), result if name == "lse" else [result])


@pytest.mark.parametrize("name", ["gpu.flash", "gpu.mma", "gpu.hopper", "gpu.hopper:atomics=1"])
@pytest.mark.parametrize("op", ["forward", "backward"])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_problems_with_one_signature_compile_the_same_programs(name, op, dim):
    lengths, by_signature = (1, 16, 17, 64, 65, 128, 129, 192, 193, 256, 384, 385, 4095, 4096, 8191, 8192, 10**5), {}
    for q_len in lengths:
        for kv_len in (0, *lengths):
            for batch, scale in ((1, 0.1), (7, 3.0), (7, -1.0), (300, 0.1)):
                x, y = (np.broadcast_to(F16.type(0), (batch, 2, length, dim)) for length in (q_len, kv_len))
                traced = check_call(x, y, y, causal=True, scale=scale).problem
                programs = kernel_of(name, traced, op).programs(traced, card(90))
                assert by_signature.setdefault(traced.signature(), programs) == programs


numbers = st.none() | st.sampled_from([0, 5, 2**31 - 1, 2**31, 2**40])


@given(
    st.sampled_from([F64, F32, BF16]),
    st.tuples(numbers, numbers),
    st.none() | st.sampled_from([1e-30, 0.5, 30.0, 1e30]),
    st.sampled_from([0, 2**29, 2**30]),
    st.sets(st.sampled_from(["mask", "bias", "alibi_slopes", "sinks", "dropout"]), min_size=1),
)
def test_built_in_options_give_without_tracing_what_a_trace_gives(dtype, window, softcap, q_offset, chosen):
    x, values = np.zeros((1, 2, 3, 4), dtype), {"mask": [True] * 3, "bias": [0.5] * 3, "dropout": 0.25}
    options = {name: values.get(name, [1.0, 2.0]) for name in chosen}
    call = check_call(x, x, x, window=window, softcap=softcap, q_offset=q_offset, seed=2**40 + 3, **options)
    variant, arguments = tracing.trace(call)
    for found in (tracing.traced(call), tracing.traced(call)):
        assert found.problem.variant is variant
        assert all(
            a is b or (type(a), a) == (type(b), b) for a, b in zip(found.operands.arguments, arguments, strict=True)
        )


def test_a_size_limit_holds_for_a_plan_that_is_already_made():
    small, large = (np.broadcast_to(F32.type(0), (length, 1)) for length in (5000, 2**21))
    attnkit.explain(small, small, small, stage="cpu.naive")
    with pytest.raises(attnkit.UnsupportedError, match=r"one head's scores need.*Stages that can: cpu.parallel"):
        attnkit.explain(small, large, large, stage="cpu.naive")


def test_every_kernel_names_its_operation_and_every_stage_goes_forward():
    ops = {name: [kernel.op for kernel in stage.kernels()] for name, stage in registry.LADDER.items()}
    assert all("forward" in listed and set(listed) <= set(get_args(Op)) for listed in ops.values())
    decoding = [name for name in ops if "decode" in ops[name]]
    assert decoding == ["cpu.parallel", "gpu.flash", "gpu.mma", "gpu.hopper", "gpu.fp8"]


def test_help_shows_every_option():
    shown, checked = (inspect.signature(each).parameters for each in (attnkit.attention, check_call))
    options = {name: each.default for name, each in shown.items() if each.kind is each.KEYWORD_ONLY}
    assert all(options[name] == each.default for name, each in checked.items() if each.kind is each.KEYWORD_ONLY)
    assert all(name in attnkit.attention.__doc__ for name in options)
    x = np.ones((1, 2, 3, 4))
    assert_same_bits(attnkit.attention(x, x, x, **options), attnkit.attention(x, x, x))


@pytest.mark.parametrize(
    ("q_len", "kv_len", "options", "wanted"),
    [
        (1, 64, {}, Decoded.NONE),
        (1, 64, {"deterministic": True}, Decoded.ALL),
        (16, 65, {}, Decoded.ALL),
        (100, 200, {"kv_lengths": [200]}, Decoded.NONE),
        (100, 200, {"q_lengths": [100]}, Decoded.SHORT),
        (100, 199, {"q_lengths": [100]}, Decoded.NONE),
    ],
)
def test_which_calls_the_gpu_decodes(q_len, kv_len, options, wanted):
    q, k = np.zeros((1, 1, q_len, 8), F16), np.zeros((1, 1, kv_len, 8), F16)
    call = check_call(q, k, k, **options)
    assert split_kv.decoded(call.problem, call.operands) is wanted


@given(st.integers(1, 300), st.sampled_from([1, 4, 8]), st.integers(1, 16), st.integers(1, 2**20), st.booleans())
def test_the_splits_have_an_item_for_each_tile_and_fit_their_limits(batch, group, q_len, kv_len, deterministic):
    q, k = (np.broadcast_to(F16.type(0), (batch, *sizes, 64)) for sizes in ((2 * group, q_len), (2, kv_len)))
    traced, gpu = check_call(q, k, k, deterministic=deterministic).problem, card(90)
    tiles = decode.Mma().tiles(traced, gpu)
    (blocks, splits), tile_count = split_kv.splits(traced, gpu, tiles), batch * 2 * -(-group * q_len // tiles.tile_rows)
    assert 1 <= blocks <= splits.max_items
    assert tile_count <= splits.max_items <= tile_count * max(1, kv_len // splits.min_split_keys)
    assert splits.merges or splits.max_items == tile_count


@pytest.mark.parametrize(("causal", "section_heads"), [(False, 1), (True, 4)])
def test_causal_heads_go_in_sections_that_fit_the_l2_cache(causal, section_heads):
    traced = replace(problem(F16, 64, causal=causal), heads=16, kv_heads=16, q_len=10**4, kv_len=10**4)
    items, packed = order.work_items(traced, card(90), 128)
    assert (items, packed.tiles, packed.section_heads) == (16 * 79, 79, section_heads)


@pytest.mark.gpu
@pytest.mark.parametrize("q_len", [1, 300])
def test_a_plan_takes_the_callers_stream_outputs_and_scratch(q_len):
    cupy, inputs = cuda_runtime.cupy(), on("gpu", *Shape(2, 4, 2, q_len, 3000, 64, 64).random_inputs(F16))
    wanted, call = attnkit.attention(*inputs, kv_lengths=[9, 3000]), check_call(*inputs, kv_lengths=[9, 3000])
    stream, out, workspace, taken = (
        cupy.cuda.Stream(non_blocking=True),
        call.new_out(),
        cupy.full(2**24, 7, np.uint8),
        [0],
    )

    def allocate(size):
        taken.append(taken[-1] + -(-size // 256) * 256)
        return workspace.data.ptr + taken[-2], workspace

    streams = []
    cupy.cuda.Device().synchronize()
    watching = launch.watching(lambda each: (streams.append(cupy.cuda.get_current_stream().ptr), each.start()))
    with watching, launch.using(stream.ptr, allocate):
        plans.find(None, call.problem).forward(call.problem, replace(call.operands, out=out))
    stream.synchronize()
    assert (set(streams), cupy.cuda.get_current_stream().ptr) == ({stream.ptr}, 0)
    assert 0 < taken[-1] <= workspace.size
    assert_same_bits(out, wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("q_len", [1, 200])
def test_one_plan_follows_arrays_whose_addresses_strides_and_alignment_change(q_len):
    shape, views = Shape(2, 2, 2, q_len, 300, 64, 64), [lambda x: x, *VIEWS.values()]
    for step, view in enumerate(views + views[::-1]):
        inputs = on("gpu", *shape._replace(kv_len=300 + step // 3).random_inputs(F16, seed=step))
        inputs[step % 3] = view(inputs[step % 3])
        options = {"q_offset": [step, 0]} if step % 2 else {}
        found = attnkit.attention(*inputs, causal=True, return_lse=step % 4 == 0, **options)
        assert_meets(accuracy.expect(*inputs, causal=True, **options), found if step % 4 == 0 else [found])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64], ids=str)
def test_slopes_and_sinks_on_the_gpu_are_read_in_their_own_dtype(dtype):
    inputs, per_head = on("gpu", *Shape(1, 2, 2, 70, 70, 64, 64).random_inputs(F16)), np.array([0.25, 1.5], dtype)
    results = []
    for values in (per_head, *on("gpu", per_head)):
        out, backward = attnkit.attention_vjp(*inputs, alibi_slopes=values, sinks=values, deterministic=True)
        results.append([out, *as_dict(backward(inputs[0], wrt=("sinks", "alibi_slopes"))).values()])
    for found, wanted in zip(*results, strict=True):
        assert_same_bits(found, wanted)


@pytest.mark.gpu
def test_a_new_thread_runs_a_plan_that_another_made():
    inputs = on("gpu", *Shape(1, 2, 2, 200, 200, 64, 64).random_inputs(F16))
    wanted, out = attnkit.attention(*inputs), cuda_runtime.cupy().empty_like(inputs[0])
    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(attnkit.attention, *inputs, out=out).result(), wanted)


@pytest.mark.gpu
def test_a_seed_on_the_gpu_is_read_at_each_replay_and_kept_for_the_backward_pass():
    cupy, inputs = cuda_runtime.cupy(), on("gpu", *Shape(1, 2, 2, 200, 200, 64, 64).random_inputs(F16))
    seed, out = cupy.array(1, np.uint64), cupy.empty_like(inputs[0])
    _, backward = attnkit.attention_vjp(*inputs, dropout=0.3, seed=seed)
    attnkit.attention(*inputs, dropout=0.3, seed=seed, out=out)
    graph = launch.Graph(lambda: attnkit.attention(*inputs, dropout=0.3, seed=seed, out=out))
    for value in (2, 2**63 + 2**32 + 5):
        seed.set(np.array(value, np.uint64))
        graph.replay()
        assert_same_bits(out, attnkit.attention(*inputs, dropout=0.3, seed=value))
    assert_meets(accuracy.expect(*inputs, dropout=0.3, seed=seed), [out])
    wanted = attnkit.attention_vjp(*inputs, dropout=0.3, seed=1)[1](inputs[0])
    for found, expected in zip(as_dict(backward(inputs[0])).values(), as_dict(wanted).values(), strict=True):
        assert_same_bits(found, expected)


@pytest.mark.gpu
def test_a_table_on_the_gpu_is_read_where_it_lies():
    inputs, (ids,) = on("gpu", *Shape(1, 2, 2, 200, 200, 64, 64).random_inputs(F16)), on("gpu", np.arange(200) // 70)
    call = tracing.traced(check_call(*inputs, mask_mod=gallery.documents(ids)))
    tables = [x.on(call.problem.gpu_id) for x in call.operands.arguments if hasattr(x, "on")]
    assert ids.data.ptr in [x.data.ptr for x in tables]
    found = attnkit.attention(*inputs, mask_mod=gallery.documents(ids))
    assert_same_bits(found, attnkit.attention(*inputs, mask_mod=gallery.documents(host(ids))))


@pytest.mark.gpu
@pytest.mark.parametrize(("kinds", "others"), [("i4 i8", ["fill_invalid"]), ("", ["upload"])])
def test_lengths_take_one_more_launch(kinds, others):
    inputs = on("gpu", *Shape(2, 2, 2, 70, 70, 64, 64).random_inputs(F16))
    lengths = [[70, 20], [3, 69]]
    given = on("gpu", *map(np.array, lengths, kinds.split())) if kinds else lengths
    names = []
    with launch.watching(lambda each: (names.append(each.function.name), each.start())):
        found = attnkit.attention(*inputs, q_lengths=given[0], kv_lengths=given[1])
    assert [name for name in names if not name.endswith("forward")] == others
    assert_meets(accuracy.expect(*inputs, q_lengths=lengths[0], kv_lengths=lengths[1]), [found])
