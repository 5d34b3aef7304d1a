"""Every kernel, compiled by NVRTC for each architecture that it claims. No GPU is needed."""

import ctypes
import os
import re
import shutil

import numpy as np
import pytest
from msgspec.structs import replace
from support.inputs import kernel_of, problem, program_of
from support.params import BF16, F16, F32, F64, SHARED_KB, TENSOR_CORE_STAGES, card, compilable, needs_nvrtc
from support.processes import PACKAGE, run_python

import attnkit
from attnkit.cache import gpu as cache
from attnkit.cache import shared_prefix
from attnkit.device import cuda_compiler, cuda_runtime, structs
from attnkit.dispatch import registry
from attnkit.gpu import decode, hopper_decode, invalid, preludes, tables
from attnkit.gpu.abi import params, staging
from attnkit.gpu.layers import embedding, linear, norm, rotary
from attnkit.nn import generation_state
from attnkit.variants import derivative
from attnkit.verify.cases import VARIANTS, Shape

pytestmark = needs_nvrtc


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "dim"), [(F64, 128), (F32, 64), (F16, 512), (BF16, 128)], ids=str)
@pytest.mark.parametrize(
    ("name", "capability"),
    [
        (name, capability)
        for name, stage in registry.LADDER.items()
        for capability in SHARED_KB
        if stage.device == "gpu" and name not in TENSOR_CORE_STAGES and not stage.why_not_on(capability)
    ],
)
def test_portable_kernels_compile_and_fit(name, capability, dtype, dim):
    gpu = compilable(capability)
    binary = cuda_compiler.build(program_of(name, problem(dtype, dim, causal=dim > 64), gpu))
    assert binary.cubin.startswith(b"\x7fELF")
    assert "): warning" not in binary.log
    assert binary.shared_bytes <= gpu.shared_bytes


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_KB)
def test_the_small_kernels_compile(capability):
    gpu, dtype = compilable(capability), np.dtype(("bool", "int32", "int64", "float32", "float64")[capability % 5])
    for kernel in (staging.upload_function(gpu), *invalid.functions(gpu), tables.ranges_function(gpu, dtype)):
        binary = cuda_compiler.build(kernel.program)
        assert f".entry {kernel.name}" in binary.ptx
        assert "): warning" not in binary.log


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_KB)
def test_flash_leaves_registers_for_a_second_block_only_where_one_fits(capability):
    binary = cuda_compiler.build(program_of("gpu.flash", problem(F32, 64), compilable(capability)))
    two_fit = capability in (80, 90, 100)
    assert f".minnctapersm {2 if two_fit else 1}" in binary.ptx
    assert two_fit or " 0 bytes spill stores" in binary.log


@pytest.mark.slow
@pytest.mark.parametrize("capability", [70, 90])
def test_every_operation_of_a_function_compiles(capability):
    narrow = attnkit.table(np.arange(4, dtype=np.int8))

    def score_mod(s, b, h, p, n):
        return (
            s.astype(BF16)
            + (p * 0.1).astype(F16)
            + np.floor(np.log10(3**p) ** h)
            + narrow[p] * narrow[n]
            + (n / 3) // 2
        )

    gpu = compilable(capability)
    assert_all_compile_and_fit(gpu, program_of("gpu.flash", problem(F32, 64, score_mod=score_mod), gpu))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "dims", "options"),
    [
        *(
            (dtype, (dim,), {"causal": causal, "length": 1024})
            for dtype in (F16, BF16)
            for dim in (64, 128, 256)
            for causal in (False, True)
        ),
        *(
            (BF16, dims, {"causal": True, "length": 1024})
            for dims in [(8,), (32,), (80,), (96,), (160,), (192,), (224,)]
        ),
        (BF16, (64,), {"length": 197}),
        *((BF16, (128,), {"causal": causal, "length": 4096, "batch": 64}) for causal in (False, True)),
        *((BF16, dims, {}) for dims in [(192, 128), (256, 64), (8, 256)]),
        *((F16, (dim,), {"causal": True}) for dim in (1, 33, 50, 100, 250, 255)),  # the gathering loader
        *((F16, (dim,), {"causal": True, "scale": -1, "length": 1024}) for dim in (64, 128, 256)),
    ],
    ids=str,
)
def test_hopper_has_no_spills_and_no_serialised_wgmma(dtype, dims, options):
    gpu = card(90)
    binary = cuda_compiler.build(program_of("gpu.hopper", problem(dtype, *dims, **options), gpu))
    assert "wgmma.mma_async" in binary.ptx
    assert re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", binary.log) == ["0", "0", "0"]
    assert not re.search(r"C75\d\d|serialized|warning", binary.log)
    assert 0 < binary.shared_bytes <= gpu.shared_bytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "capability", "dtype", "variant"),
    [
        ("gpu.flash", 70, F64, "everything"),
        ("gpu.mma", 80, F32, "everything"),
        ("gpu.mma", 120, F16, "everything"),
        *(("gpu.hopper", 90, BF16, variant) for variant in ("everything", "documents", "softcap", "bias")),
    ],
    ids=str,
)
def test_variants_compile_and_fit(name, capability, dtype, variant):
    gpu, options = compilable(capability), VARIANTS[variant](Shape(1, 1, 1, 4, 4, 128, 128))
    binary = cuda_compiler.build(program_of(name, problem(dtype, 128, **options), gpu))
    assert not re.search(r"C75\d\d|serialized|\): warning", binary.log)
    assert 0 < binary.shared_bytes <= gpu.shared_bytes


def assert_all_compile_and_fit(gpu, *programs, may_serialise=False):
    cuda_compiler.build_together(*programs)
    binaries = list(map(cuda_compiler.build, programs))
    for binary in binaries:
        assert "): warning" not in binary.log
        assert may_serialise or not re.search(r"C75\d\d|serialized", binary.log)
        assert binary.shared_bytes <= gpu.shared_bytes
    return binaries


def in_pages(dtype, dim, page_size=16, **options):
    options |= {"page_table": [[0]], "kv_lengths": [1], "causal": True}
    return problem(dtype, dim, length=page_size, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "dtype", "dim", "quantized"),
    [
        *((70, F16, 128, True), (75, F32, 512, False), (80, BF16, 128, True), (86, F16, 256, False)),
        *((89, BF16, 64, False), (90, F64, 128, False), (100, F16, 256, True), (120, BF16, 192, False)),
    ],
    ids=str,
)
def test_decoding_and_appending_compile_and_fit(capability, dtype, dim, quantized):
    gpu, traced = compilable(capability), replace(in_pages(dtype, dim, window=(9, 0)), quantized=quantized)
    kernel = decode.Mma() if capability >= 80 and dtype in (F16, BF16) else decode.Simt()
    appending = cache.function(gpu, "allocate").program, cache.write_function(gpu, dtype, traced.stored_dtype).program
    assert_all_compile_and_fit(gpu, *kernel.programs(traced, gpu), *appending)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "capability", "page_size"),
    [("gpu.flash", 75, 16), ("gpu.mma", 80, 16), ("gpu.hopper", 90, 16), ("gpu.hopper", 90, 5)],
)
def test_long_queries_on_pages_compile_and_fit(name, capability, page_size):
    gpu, traced = compilable(capability), replace(in_pages(F16, 128, page_size), skips_decoded=True)
    assert_all_compile_and_fit(gpu, program_of(name, traced, gpu))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "dtype", "width"),
    [
        *((70, F16, 768), (75, F32, 7), (80, BF16, 2048), (86, F64, 9000)),
        *((89, F32, 1024), (90, BF16, 512), (100, F16, 100), (120, BF16, 2049)),
    ],
    ids=str,
)
def test_the_layers_compile(capability, dtype, width):
    gpu, gelu, inputs = compilable(capability), "exact" if width % 8 else "tanh", min(width // 8 * 8 + 8, 2048)
    functions = [
        linear.vector_function(gpu, dtype, gelu, 16, inputs, 256, "NO_NORM", False),
        linear.vector_function(gpu, dtype, "swiglu", 1, inputs, 128, "RMS_NORM", True),
        linear.activation_function(gpu, dtype, "swiglu" if width % 8 else gelu),
        norm.function(gpu, dtype, width, "LAYER_NORM", True),
        embedding.function(gpu, dtype, width),
        rotary.function(gpu, dtype, dtype, 96, True, True),
        cache.function(gpu, "find_slots"),
        generation_state.sample_function(gpu, dtype),
    ]
    assert_all_compile_and_fit(gpu, *(each.program for each in functions))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "rows", "activation", "columns"),
    [(BF16, 2**14, "tanh", 256), (F16, 2**14, None, 256), (F16, 9, "exact", 64), (BF16, 2**14, "swiglu", 256)],
)
def test_hoppers_product_has_no_spills(dtype, rows, activation, columns):
    found, cluster, _ = linear.hopper_tiles(card(90), rows, 3072, activation)
    assert found == columns
    program = linear.hopper_function(card(90), dtype, activation, columns, cluster).program
    assert " 0 bytes spill stores" in assert_all_compile_and_fit(card(90), program)[0].log


def assert_backward_compiles(name, gpu, traced):
    """Gives the most bytes that any of its passes spills."""
    if traced.variant:  # with the gradients of all its arrays
        words = frozenset(range(derivative.BIAS, traced.variant.words))
        traced = replace(traced, derivative=derivative.derive(traced.variant, words, traced.acc_dtype))
    programs = kernel_of(name, traced, "backward").programs(traced, gpu)
    is_old = cuda_runtime.nvrtc().nvrtcVersion()[1:] < (12, 9)  # PyTorch may have pinned one that serialises wgmma here
    binaries = assert_all_compile_and_fit(gpu, *programs, may_serialise=is_old)
    return max(int(re.search(r"(\d+) bytes spill stores", binary.log)[1]) for binary in binaries)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "capability", "dtype", "dim"),
    [
        *(("gpu.flash", 70, F16, 128), ("gpu.flash", 75, F64, 512), ("gpu.flash", 100, F32, 64)),
        *(("gpu.mma", 80, BF16, 256), ("gpu.mma", 86, F16, 256), ("gpu.mma", 89, BF16, 128)),
        *(("gpu.mma", 100, F16, 64), ("gpu.mma", 120, BF16, 192)),
        *(("gpu.mma", 80, F32, 128), ("gpu.mma", 89, F32, 128), ("gpu.mma", 90, F32, 256)),
    ],
    ids=str,
)
def test_backward_kernels_compile_and_fit(name, capability, dtype, dim):
    assert_backward_compiles(name, compilable(capability), problem(dtype, dim, causal=True))


@pytest.mark.slow
@pytest.mark.parametrize("dims", [(64,), (128,), (256,), (192, 128), (128, 256)], ids=str)
def test_hoppers_backward_pass_spills_only_a_few_words(dims):
    """Those are the producer's, which has given all that it can to the consumers."""
    assert assert_backward_compiles("gpu.hopper", card(90), problem(BF16, *dims, causal=True)) <= 48


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "variant"),
    [("gpu.flash", "everything"), ("gpu.mma", "everything"), ("gpu.hopper", "everything"), ("gpu.hopper", "softcap")],
)
def test_variants_compile_backward(name, variant):
    options = VARIANTS[variant](Shape(1, 1, 1, 4, 4, 128, 128))
    assert_backward_compiles(name, card(90), problem(F16, 128, **options))


@pytest.mark.slow
@pytest.mark.parametrize("dims", [(256,), (576, 512)], ids=str)
def test_dropouts_row_words_fit_beside_the_largest_tiles(dims):
    assert_backward_compiles("gpu.hopper", card(90), problem(BF16, *dims, dropout=0.1, seed=0))


@pytest.mark.slow
def test_the_pass_for_d_k_spills_no_more_with_alibi():
    slopes = attnkit.table(np.ones(1, F32))
    traced = problem(BF16, 128, causal=True, score_mod=lambda s, b, h, i, j: s - slopes[h] * abs(i - j))
    for_d_k = kernel_of("gpu.hopper", traced, "backward").programs(traced, card(90))[-1]
    assert int(re.search(r"(\d+) bytes spill stores", cuda_compiler.build(for_d_k).log)[1]) <= 48


def test_hoppers_backward_tiles_at_dim_256_fill_shared_memory_to_the_last_kilobyte():
    """A few bytes more in the budget would make them 48 rows, and the pass 15% slower."""
    traced = problem(BF16, 256)
    programs = kernel_of("gpu.hopper", traced, "backward").programs(traced, card(90))
    assert [dict(each.macros)["BLOCK_STREAMED"] for each in programs] == [64, 64, 96]


@pytest.mark.slow
@pytest.mark.parametrize("dims", [(32,), (64,), (128,), (128, 64), (192, 128), (256,)], ids=str)
def test_a_bias_in_shared_memory_fits(dims):
    traced = problem(BF16, *dims, bias=np.zeros(4, BF16))
    assert_all_compile_and_fit(card(90), program_of("gpu.hopper", traced, card(90)))
    assert_backward_compiles("gpu.hopper", card(90), traced)


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "dim"), [(80, 128), (86, 64), (100, 256), (120, 64)])
def test_the_ordered_sum_of_d_q_compiles_and_fits(capability, dim):
    gpu, traced = compilable(capability), problem(F16, dim, length=4096, causal=True)
    assert dict(kernel_of("gpu.mma", traced, "backward").programs(traced, gpu)[1].macros)["ORDERED_DQ"]
    assert_backward_compiles("gpu.mma", gpu, traced)


@pytest.mark.slow
@pytest.mark.parametrize("dims", [(64,), (128,), (256,), (33, 200)], ids=str)
def test_decoding_with_wgmma_has_no_spills(dims):
    traced = problem(BF16, *dims, length=64, causal=True)
    programs = hopper_decode.Decode().programs(traced, card(90))
    assert " 0 bytes spill stores" in assert_all_compile_and_fit(card(90), *programs)[0].log


@pytest.mark.slow
@pytest.mark.parametrize("dim", [64, 128])
def test_hoppers_one_pass_compiles(dim):
    traced = problem(BF16, dim, length=8192, causal=True)
    assert assert_backward_compiles("gpu.hopper:atomics=1", card(90), traced) <= 48
    programs = kernel_of("gpu.hopper:atomics=1", traced, "backward").programs(traced, card(90))
    assert programs[-1].file == "backward/convert_dq.cu"


@pytest.mark.slow
@pytest.mark.parametrize("op", ["forward", "decode", "backward"])
@pytest.mark.parametrize(
    ("name", "capability", "dims"),
    [
        *(("gpu.mma", capability, (576, 512)) for capability in (80, 86, 100, 120)),
        *(("gpu.hopper", 90, dims) for dims in [(512,), (576, 512), (384, 257), (64, 512)]),
    ],
    ids=str,
)
def test_wide_kernels_compile_and_fit(name, capability, dims, op):
    gpu, traced = compilable(capability), problem(BF16, *dims, length=1024, causal=True)
    binaries = assert_all_compile_and_fit(gpu, *kernel_of(name, traced, op).programs(traced, gpu))
    assert op != "forward" or dims != (512,) or " 0 bytes spill stores" in binaries[0].log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "capability", "dims", "block"),
    [
        *(("gpu.flash", 70, (64,), (1, 1)), ("gpu.mma", 80, (256,), (32, 1)), ("gpu.mma", 120, (128,), (64, 64))),
        *(("gpu.hopper", 90, (128,), (128, 128)), ("gpu.hopper", 90, (576, 512), (128, 1))),
    ],
    ids=str,
)
def test_kernels_with_indices_compile_and_fit(name, capability, dims, block):
    gpu, traced = compilable(capability), problem(BF16, *dims, length=block[0], indices=[[0]], index_block=block)
    forward, _ = assert_all_compile_and_fit(
        gpu, program_of(name, traced, gpu), preludes.CleanLists(traced, gpu).function.program
    )
    # A loader may spill a word or two, outside the consumers' loops.
    assert name != "gpu.hopper" or re.search(r" [048] bytes spill stores", forward.log)
    assert_backward_compiles(name, gpu, traced)


@pytest.mark.parametrize(
    ("setting", "tiles"), [("", (192, 80)), (":block_kv=128", (128, 128)), (":block_q=128", (128, 128))]
)
def test_one_setting_leaves_the_other_as_it_is_for_small_calls(setting, tiles):
    traced = problem(BF16, 128, batch=64, length=4096)
    assert kernel_of(f"gpu.hopper{setting}", traced).tiles(traced)[2:] == tiles


@pytest.mark.slow
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("causal", [False, True])
def test_fp8_has_no_spills_and_the_host_knows_its_blocks(dim, causal):
    traced = problem(BF16, dim, causal=causal, length=1024)
    programs = (kernel := kernel_of("gpu.fp8", traced)).programs(traced, card(90))
    assert_all_compile_and_fit(card(90), *programs)
    assert " 0 bytes spill stores" in cuda_compiler.build(programs[0]).log
    sizes = zip(("QueryBlock", "KeyBlock", "ValueBlock"), kernel.tiles(traced).block_bytes(), strict=True)
    text = '#include "fp8/blocks.cuh"\n' + "".join(f"static_assert(sizeof({name}) == {size});" for name, size in sizes)
    cuda_compiler._compile(programs[1], {**cuda_compiler.package_sources(), programs[1].file: text})


@pytest.mark.slow
@pytest.mark.parametrize("op", ["jvp", "stats"])
@pytest.mark.parametrize(
    ("name", "capability", "dtype", "dim"),
    [
        *(("gpu.flash", capability, dtype, 128) for capability, dtype in ((70, F32), (75, F64), (120, F32))),
        *(("gpu.mma", capability, F16, dim) for capability in (80, 86, 100) for dim in (128, 256)),
        *(("gpu.hopper", 90, BF16, dim) for dim in (64, 128, 256)),
    ],
    ids=str,
)
def test_the_jvp_and_the_statistics_compile_and_fit(op, name, capability, dtype, dim):
    gpu, traced = compilable(capability), problem(dtype, dim, min(dim, 512 // max(4, dtype.itemsize)), length=1024)
    assert_all_compile_and_fit(gpu, *kernel_of(name, traced, op).programs(traced, gpu))


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 86, 90])
@pytest.mark.parametrize("dim", [64, 128, 192, 256])
def test_the_statistics_of_float32_compile_and_fit(capability, dim):
    gpu, traced = compilable(capability), problem(F32, dim, 1, length=1024)
    for binary in assert_all_compile_and_fit(gpu, *kernel_of("gpu.mma", traced, "stats").programs(traced, gpu)):
        # If a loop fails to unroll, the queries move to local memory, and the assembler does not call that a spill.
        assert int(re.search(r"(\d+) bytes stack frame", binary.log)[1]) <= 160


def test_hopper_claims_only_its_own_architecture():
    assert [capability for capability in SHARED_KB if not attnkit.stage("gpu.hopper").why_not_on(capability)] == [90]


@pytest.mark.parametrize("name", [name for name in registry.LADDER if name.startswith("gpu")])
@pytest.mark.parametrize("dim", [64, 20])
@pytest.mark.parametrize("lengths", [(1, 77, 128, 193, 256), (129, 192, 257, 4096)], ids=["short", "the rest"])
def test_one_program_serves_all_batches_and_a_class_of_lengths(name, dim, lengths):
    has_classes = (name, dim) == ("gpu.hopper", 64)
    sizes = enumerate(lengths if has_classes else (1, *lengths, 4096), 1)
    problems = [problem(F16, dim, batch=batch, length=length, causal=True) for batch, length in sizes]
    assert len({program_of(name, each, card(90)) for each in problems}) == 1


def field_offsets(kind, prefix="", start=0):
    for name, field in kind._fields_:
        offset = start + getattr(kind, name).offset
        yield prefix + name, offset, ctypes.sizeof(field)
        if hasattr(field, "_fields_"):
            yield from field_offsets(field, f"{prefix}{name}.", offset)


def with_structs(gpu):
    """For each struct that the host fills in: a program that defines it, and the problem that it is built for."""
    plain, paged = problem(F16, 64), in_pages(F16, 64, window=(9, 0), softcap=1.0)
    sparse = problem(F16, 64, indices=[[0]], index_block=(4, 4))
    product = linear.hopper_function(gpu, F16, None, 64, 1)
    return {
        "Params Backward": (kernel_of("gpu.flash", plain, "backward").programs(plain, gpu)[0], plain),
        "Params Plan SplitKv": (decode.Mma().programs(paged, gpu)[0], paged),
        "GivenIndices": (preludes.CleanLists(sparse, gpu).function.program, sparse),
        "MaskShape": (preludes.SummariseMask(plain, gpu).function.program, plain),
        "Quantized": (program_of("gpu.fp8", plain, gpu), plain),
        "Tangents": (kernel_of("gpu.flash", paged, "jvp").programs(paged, gpu)[0], paged),
        "Stats": (kernel_of("gpu.flash", plain, "stats").programs(plain, gpu)[0], plain),
        "Schedule": (program_of("gpu.hopper", plain, gpu), plain),
        "BlockManager Batch Transfer PageTable": (cache.write_function(gpu, F16, F16).program, plain),
        "CheckedSide Result Results": (invalid.functions(gpu)[0].program, plain),
        "Norm": (norm.function(gpu, F16, 64, "RMS_NORM", False).program, plain),
        "Lookup": (embedding.function(gpu, F16, 64).program, plain),
        "Heads Rotation Target": (rotary.function(gpu, F16, F16, 64, True, False).program, plain),
        "GenerationState SamplingParams": (generation_state.sample_function(gpu, F16).program, plain),
        "Sizes": (product.program, plain),
        "Layout Pages PackedArrays": (shared_prefix._functions(gpu, F16)[0].program, plain),
    }


def test_the_host_lays_out_each_struct_as_the_compiler_does():
    for names, (program, traced) in with_structs(card(90)).items():
        lines = [cuda_compiler.package_sources()[program.file]]
        for name in names.split():
            kind = structs.struct(
                program.file,
                name,
                WORDS=params.word_count(traced),
                KeyTensor="PagedTensor" if traced.page_size else "Tensor",
            )
            lines.append(f"static_assert(sizeof({name}) == {ctypes.sizeof(kind)});")
            for path, offset, size in field_offsets(kind):
                field = f"(({name}*)0)->{path}"
                lines.append(f"static_assert(__INTADDR__(&{field}) == {offset} && sizeof({field}) == {size});")
        sources = {**cuda_compiler.package_sources(), program.file: "\n".join(lines)}
        assert cuda_compiler._compile(program, sources).cubin.startswith(b"\x7fELF")


def test_a_struct_refuses_a_field_that_it_does_not_have():
    order = structs.struct("common/order.cuh", "Order")
    assert np.frombuffer(order(section_heads=2), np.int32).tolist() == [0, 2, 0, 0, 0]
    with pytest.raises(AttributeError, match="heads"):
        order(heads=2)


BUILD = """
from attnkit.device import cuda_compiler
compile_, calls = cuda_compiler._compile, []
cuda_compiler._compile = lambda *arguments: calls.append(1) or compile_(*arguments)
print("planted" in cuda_compiler.build(cuda_compiler.Program.of("tools/upload.cu", "sm_80", count=4)).ptx, len(calls))
"""


@pytest.mark.slow
def test_the_disk_cache(tmp_path):
    package = shutil.copytree(PACKAGE, tmp_path / "attnkit", ignore=shutil.ignore_patterns("__pycache__"))

    def build(cache=tmp_path / "cache"):
        return run_python(BUILD, tmp_path, ATTNKIT_CACHE_DIR=str(cache))

    assert [build(), build()] == ["False 1", "False 0"]

    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(entry.read_bytes()[:-50])
    assert [build(), build()] == ["False 1", "False 0"]

    for unrelated in ("forward/5_hopper.cu", "ptx/wgmma.cuh"):
        with (package / "cuda_src" / unrelated).open("a") as file:
            file.write("// an edit\n")
    assert build() == "False 0"

    with (package / "cuda_src/base/types.cuh").open("a") as header:
        header.write('extern "C" __global__ void planted() {}\n')
    assert build() == "True 1"

    assert build(cache=entry / "under a file") == "True 1"


def test_the_disk_cache_drops_its_oldest_binaries_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNKIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cuda_compiler, "MAX_CACHE_BYTES", 150_000)
    names = [f"old-{'0' * 32}.zip", f"newer-{'1' * 32}.zip", "tuning.json", "mine.zip"]
    for age, name in zip((2, 1, 3, 3), names, strict=True):
        (tmp_path / name).write_bytes(bytes(100_000))
        os.utime(tmp_path / name, (1e9 - age, 1e9 - age))
    cuda_compiler.build(cuda_compiler.Program.of("tools/upload.cu", "sm_80", count=3))
    assert [(tmp_path / name).exists() for name in names] == [False, True, True, True]
    assert len(list(tmp_path.glob("upload-*.zip"))) == 1


def test_a_compile_error_names_the_file_and_line():
    with pytest.raises(RuntimeError, match=r"(?s)upload\.cu\(\d+\).*COUNT"):
        cuda_compiler.build(cuda_compiler.Program("tools/upload.cu", "sm_80"))
