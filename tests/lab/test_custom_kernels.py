"""Users' files, strings and functions as stages."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from support.asserts import assert_accurate, assert_accurate_gradients, assert_same_bits, require, run
from support.inputs import kernel_of, on, problem, program_of, random_call
from support.params import BF16, F16, F32, SHARED_KB, card, compilable, needs_nvrtc
from support.processes import edit

import attnkit
from attnkit import lab
from attnkit.device import cuda_compiler
from attnkit.dispatch import registry
from attnkit.gpu.abi.tensors import Alignment
from attnkit.verify.cases import Shape

pytestmark = pytest.mark.usefixtures("in_empty_folder")
SHAPE = Shape(2, 4, 2, 150, 201, 64, 64)
RUNGS = [pytest.param(x, id=x.name, marks=[pytest.mark.gpu] * (x.device == "gpu")) for x in registry.LADDER.values()]
# Everything that docs/own-kernels.md promises of version 1. It may grow, and must never be edited to pass.
VERSION_1 = """
#include "attnkit.cuh"
static_assert(PARAMS_VERSION >= 1 && DIM == 64 && V_DIM == 32 && CAUSAL);
static_assert(BLOCK_Q == 64 && BLOCK_KV == 64 && WARPS == 2);
struct Memory { Sum cell; };
NEEDS_SHARED_MEMORY(Memory)
INLINE float hidden() { return minus_infinity(); }
extern "C" __global__ __launch_bounds__(WARPS * WARP) void forward(const Params p) {
  const Assignment a = my_queries(p);
  const Element* first = p.q.data + p.q.batch_stride + p.q.head_stride + p.q.row_stride + p.q.column_stride;
  Sum x = scale_of(p) * *first * p.k.of(a.batch, a.kv_head)(a.diagonal, 0) * p.v.of(0, 0)(0, 0) + LOWEST;
  UNROLL for (int i = 0; i < 2; ++i) x += p.batch + p.heads + p.group + p.q_len + p.kv_len + p.dim + p.v_dim;
  shared_memory<Memory>().cell = x = max_across<WARP>(sum_across<4>(rounded_product(x, normaliser(x))));
  p.out.of(a.batch, a.head)(a.first, 0) = Output(x);
  p.store_row_statistics(a.batch, a.head, a.first, x, x);
}
extern "C" __global__ __launch_bounds__(32) void backward_keys(const Params p, const Backward g) {
  const QueryTerms row(p, g, 0, 0, my_keys(p).first);
  const Element x = Element(row.weight(g.d_out.of(0, 0)(0, 0)) * row.delta());
  g.d_q.of(0, 0)(0, 0) = g.d_k.of(0, 0)(0, 0) = g.d_v.of(0, 0)(0, 0) = x;
}
"""


def binary_of(stage, capability=80, dtype=F16):
    return cuda_compiler.build(program_of(stage, problem(dtype, 64), compilable(capability)))


def through_attnkit(q, k, v, **options):
    return attnkit.attention(q, k, v, **options)


def back_through_attnkit(d_out, q, k, v, out, lse, **options):
    found = attnkit.attention_backward(d_out, q, k, v, out, lse, **options)
    return found.q, found.k, found.v


@pytest.mark.parametrize("seed", range(8))
def test_a_function_is_given_every_option_of_the_call(seed):
    inputs, options = random_call(np.random.default_rng(seed), F32, (60, 60))
    stage = lab.kernel(through_attnkit, backward=back_through_attnkit)
    assert_accurate(stage, *inputs, **options)
    if seed < 2:
        assert_accurate_gradients(stage, *inputs, **options)


def test_a_function_reads_a_kv_cache():
    q, k, v = Shape(2, 2, 2, 5, 40, 8, 8).random_inputs(F32)
    cache = attnkit.KVCache(2, 2, 8, 64, dtype=F32)
    cache.append(k, v, lengths=[40, 23])
    assert_same_bits(cache.attend(q, stage=lab.kernel(through_attnkit)), cache.attend(q))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": 2}, "no parameter scale"),
        ({"causal": True, "q_offset": 3}, "no parameter q_offset"),
        ({"window": (3, 0)}, "no parameter window"),
        ({"kv_lengths": [4]}, "no parameter kv_lengths"),
        ({"return_lse": True}, "gives no lse"),
    ],
)
def test_an_option_that_a_function_lacks_is_refused_and_not_dropped(options, message):
    inputs, stage = Shape(1, 1, 1, 5, 9, 4, 4).random_inputs(F32), lab.kernel(lambda q, k, v, causal: q)
    assert_same_bits(attnkit.attention(*inputs, stage=stage, causal=True, kv_offset=7), inputs[0])
    with pytest.raises(attnkit.UnsupportedError, match=message):
        attnkit.attention(*inputs, stage=stage, **options)


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [(None, TypeError, "got NoneType"), (np.zeros(4), ValueError, r"must be \(1, 1, 5, 4\) on the CPU, got \(4,\)")],
)
def test_a_functions_result_is_checked_before_it_is_written(result, error, message):
    out = np.ones((1, 1, 5, 4), F32)
    with pytest.raises(error, match=message):
        attnkit.attention(*np.zeros((3, 1, 1, 5, 4), F32), stage=lab.kernel(lambda q, k, v: result), out=out)
    assert (out == 1).all()


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "message"),
    [
        (Shape(1, 1, 1, 8, 64, 4, 4), F16, {}, "takes float32, not float16"),
        (Shape(1, 1, 1, 8, 64, 4, 8), F32, {}, "must be equal, and one of 4, 8"),
        (Shape(1, 1, 1, 8, 65, 4, 4), F32, {}, "whole tiles, of 8 queries and 64 keys. Stages that can: cpu.parallel"),
        (Shape(1, 2, 1, 8, 64, 4, 4), F32, {}, "without grouped_heads"),
        (Shape(1, 1, 1, 8, 64, 4, 4), F32, {"causal": True}, "without causal"),
        (Shape(1, 2, 2, 8, 64, 4, 4), F32, {"layout": "blhd"}, "contiguous"),
    ],
)
def test_declared_limits(shape, dtype, options, message):
    limits = {"dtypes": np.float32, "dims": [4, 8], "whole_tiles": True, "settings": {"block_q": [8, 16]}}
    stage = lab.kernel(lambda q, k, v, **_: q, without=["causal", "grouped_heads", "strides"], **limits)
    for call in (attnkit.attention, attnkit.explain):
        with pytest.raises(attnkit.UnsupportedError, match=message):
            call(*shape.random_inputs(dtype, options.get("layout", "bhld")), stage=stage, **options)


@pytest.mark.parametrize("encode", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_function_in_a_file_follows_edits_and_keeps_its_settings(encode):
    text = "# attnkit: settings.factor = [2, 3]  # café\ndef attend(q, k, v, factor):\n    return q * factor\n"
    Path("mine.py").write_bytes(encode(text))
    x, stage = np.ones((3, 4), F32), lab.kernel("mine.py:attend")
    tripled = attnkit.stage(stage, factor=3)
    assert str(tripled) == str(lab.kernel("mine.py:attend:factor=3")) == "mine.py:attend:factor=3"
    stages = stage, tripled, stage.pinned(), pickle.loads(pickle.dumps(tripled))
    assert [attnkit.attention(x, x, x, stage=each)[0, 0] for each in stages] == [2, 3, 2, 3]
    edit(Path("mine.py"), "q *", "q +")
    assert [attnkit.attention(x, x, x, stage=each)[0, 0] for each in stages] == [3, 4, 2, 4]
    assert attnkit.explain(x, x, x, stage=tripled).configuration["factor"] == 3


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.cu", "\n\n// attnkit: dims = 64,\n", "a.cu.*line 3"),
        ("a.cu", "// attnkit: dtype = 'float16'", "no declaration 'dtype'; they are"),
        ("a.cu", "// attnkit: version = 2", "version must be one of 1"),
        ("a.cu", "// attnkit: settings.block_q = 0", "block_q must be from 1"),
        ("a.cu", "// attnkit: settings.dim = 4", "that name is taken"),
        ("a.cu", "// attnkit: without = ['masks']", "without must be one of"),
        ("a.cu", "// attnkit: copy_of = 'cpu.simd'", "must be in Python"),
        ("a.cu", "// attnkit: copy_of = 'gpu.mma'\n// attnkit: whole_tiles = true", "cannot declare whole_tiles"),
        ("a.cu", "// attnkit: copy_of = 'gpu.mma'\n// attnkit: backward = 'b.cu'", "b.cu is not a file"),
        ("a.cu", "caf\udce9", "must be saved as UTF-8"),
        ("a.py", "def f(q, k, v): ...", "name its function"),
        ("a.py:g", "def f(q, k, v): ...", "no Python function 'g'"),
        ("a.py:f", "\n\n1 / 0", r"ZeroDivisionError.*\n  at .*a\.py, line 3"),
        ("a.py:f", "\ndef f(", r"SyntaxError.*a\.py, line 2"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(name, text, message):
    Path(name.partition(":")[0]).write_bytes(text.encode(errors="surrogateescape"))
    with pytest.raises(ValueError, match=message):
        lab.kernel(name)


def test_copy_overwrites_nothing():
    Path("mine_backward.cu").write_text("my work")
    with pytest.raises(ValueError, match="exists already"):
        lab.copy("gpu.mma", "mine.cu", backward=True)
    assert [path.read_text() for path in Path().iterdir()] == ["my work"]


@pytest.mark.slow
@pytest.mark.parametrize("rung", RUNGS)
def test_a_copy_gives_its_rungs_bits(rung):
    require(rung)
    differentiates = rung.name in ("gpu.flash", "gpu.mma", "gpu.hopper")
    copy = lab.copy(rung.name, "mine.py" if rung.device == "cpu" else "mine.cu", backward=differentiates)
    inputs, options = SHAPE.random_inputs(F16), {"window": (70, 0)} if rung.takes_variants else {"causal": True}
    assert_same_bits(run(copy, *inputs, **options)[0], run(rung, *inputs, **options)[0])
    if differentiates:
        assert_accurate_gradients(copy, *inputs, **options)
    else:
        with pytest.raises(attnkit.UnsupportedError, match="brings no backward pass"):
            attnkit.attention_vjp(*on(rung.device, *inputs), stage=copy)


@pytest.mark.parametrize(
    ("name", "path", "old", "new"),
    [
        ("cpu.naive", "mine.py", "total / row_sum[i]", "7.0"),
        pytest.param("draft", "mine.cu", "out[d] * normaliser(row_sum)", "7.f", marks=pytest.mark.gpu),
        pytest.param("gpu.flash", "mine.cu", "total * factor", "7.f", marks=pytest.mark.gpu),
    ],
)
def test_an_edit_runs_in_the_next_call_even_for_one_query(name, path, old, new):
    stage, inputs = lab.copy(name, path), Shape(1, 2, 1, 1, 700, 64, 64).random_inputs(F32)
    assert_accurate(stage, *inputs)
    edit(Path(path), old, new)
    assert (run(stage, *inputs)[0] == 7).all()


@pytest.mark.gpu
@pytest.mark.parametrize("closure", [True, False])
def test_the_draft_brings_a_backward(closure):
    stage = attnkit.stage(lab.copy("draft", "mine.cu"), block_q=32)
    assert_accurate_gradients(stage, *SHAPE.random_inputs(BF16), closure=closure, causal=True, q_offset=[-20, 90])


@pytest.mark.slow
@needs_nvrtc
@pytest.mark.parametrize("capability", SHARED_KB)
def test_the_draft_compiles(capability):
    assert "): warning" not in binary_of(lab.copy("draft", "mine.cu"), capability).log


@pytest.mark.slow
@needs_nvrtc
@pytest.mark.parametrize("name", ["draft", "gpu.flash", "gpu.mma", "gpu.hopper"])
def test_warps_are_held_back_only_for_verifying(name):
    stage = lab.copy(name, 'é "x".cu').pinned()
    assert ["%clock" in binary_of(each, 90).ptx for each in (stage, stage.with_uneven_warps())] == [False, True]


@needs_nvrtc
def test_a_kernel_written_against_version_1_compiles():
    traced = problem(BF16, 64, 32, causal=True)
    (forward,) = kernel_of(lab.kernel(VERSION_1, settings={"warps": 2}), traced).functions(
        traced, card(90), Alignment.of_new_arrays(traced)
    )
    assert forward.threads == (64, 1)


@needs_nvrtc
@pytest.mark.parametrize(
    "signature",
    [
        "void forward(Params p)",
        "__launch_bounds__(32) void attend(Params p)",
        "__launch_bounds__(32) void forward(int* p)",
    ],
)
def test_a_kernel_with_another_signature_is_never_launched(signature):
    stage, traced = lab.kernel(f'#include "attnkit.cuh"\nextern "C" __global__ {signature} {{}}'), problem(F16, 64)
    with pytest.raises(RuntimeError, match=r"must define .*void forward\(const Params p\)"):
        program_of(stage, traced, card(80))


@needs_nvrtc
@pytest.mark.parametrize("name", ["draft", "gpu.tiled"])
def test_a_compile_error_has_the_users_file_and_line(name):
    stage, lines = lab.copy(name, "my kernel.cu"), Path("my kernel.cu").read_text().splitlines()
    Path("my kernel.cu").write_text("\n".join([*lines, "int broken = oops;"]))
    with pytest.raises(RuntimeError, match=rf'my kernel\.cu\({len(lines) + 1}\): error: identifier "oops"'):
        binary_of(stage)


@needs_nvrtc
def test_headers_beside_the_file_hide_ours_and_are_followed():
    stage = lab.copy("gpu.naive", "mine.cu")
    assert "planted" not in binary_of(stage).ptx
    Path("common").mkdir()
    ours = (cuda_compiler.SOURCE_ROOT / "common/numbers.cuh").read_text()
    Path("common/numbers.cuh").write_text(f'{ours}\n#include "extra.h"\n')
    for name in ("planted_one", "planted_two"):
        Path("extra.h").write_text(f'extern "C" __global__ void {name}() {{}}\n')
        assert name in binary_of(stage).ptx


@pytest.mark.gpu
def test_a_kernel_may_include_the_toolkits_headers():
    code = """#include <cuda_fp16.h>
    #include "attnkit.cuh"
    extern "C" __global__ __launch_bounds__(1) void forward(const Params p) {
      p.out.of(0, 0)(0, 0) = __half2float(__float2half(0.1f));
    }"""
    x = on("gpu", np.ones((1, 1), F32))[0]
    assert attnkit.attention(x, x, x, stage=lab.kernel(code)).item() == float(np.float16(0.1))
