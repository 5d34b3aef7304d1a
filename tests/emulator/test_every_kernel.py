"""Every file of kernels, in the emulator at small sizes: its results are right, and the emulator finds no fault."""

import contextlib

import numpy as np
import pytest
from support import small_llama, small_model
from support.asserts import (
    assert_accurate,
    assert_accurate_gradients,
    assert_accurate_jvp,
    assert_accurate_stats,
    assert_meets,
    run,
)
from support.forks import assert_attends_to_what_it_holds, forked_cache
from support.inputs import host, on
from support.params import BF16, F16, F32, F64, compilable, needs_nvrtc

import attnkit
from attnkit import lab, nn
from attnkit.cache import shared_prefix
from attnkit.core import problem
from attnkit.device import cuda_compiler, launch
from attnkit.gpu import hopper, mma_backward, rounding, split_kv
from attnkit.verify import accuracy
from attnkit.verify.cases import INDICES, VARIANTS, Shape

pytestmark = needs_nvrtc
SHAPE = Shape(2, 2, 1, 150, 201, 64, 64)
NOT_EMULATED = {"tools/peaks.cu"}  # its kernels only take time
_claimed = set()


def running(*files, capability=90):
    """A pytest parameter: a context that emulates that card, and fails unless each of the files has run in it."""
    _claimed.update(files)

    @contextlib.contextmanager
    def context():
        def note(each):
            launched.add(each.function.program.file)
            each.start()

        compilable(capability)
        launched = set()
        with lab.emulator(capability), launch.watching(note):
            yield
        assert launched >= set(files)

    return context


def case(name, dtype, *files, capability=90, quick=False):
    context, marks = running(*files, capability=capability), [] if quick else [pytest.mark.slow]
    return pytest.param(attnkit.stage(name), dtype, context, id=f"{name}-{dtype}-{capability}", marks=marks)


def for_each(*cases):
    return pytest.mark.parametrize(("stage", "dtype", "emulated"), cases)


def using(*files):
    return pytest.mark.parametrize("emulated", [running(*files)], ids=[""])


@for_each(
    case("gpu.naive", F64, "forward/1_naive.cu", quick=True),
    case("gpu.tiled", F32, "forward/2_tiled.cu", quick=True),
    case("gpu.flash", F16, "forward/3_flash.cu", quick=True),
    case("gpu.mma", BF16, "forward/4_mma.cu", quick=True),
    case("gpu.mma", F32, "forward/4_mma_float32.cu"),
    case("gpu.hopper", F16, "forward/5_hopper.cu", quick=True),
    case("gpu.hopper", BF16, "forward/5_hopper.cu"),
    case("gpu.fp8", BF16, "forward/6_fp8.cu", "fp8/quantize.cu", quick=True),
    *(case("gpu.flash", BF16, "forward/3_flash.cu", capability=each) for each in (70, 75)),
    *(case("gpu.mma", F16, "forward/4_mma.cu", capability=each) for each in (80, 86, 89, 100, 120)),
)
def test_forward(stage, dtype, emulated):
    with emulated():
        assert_accurate(stage, *SHAPE.random_inputs(dtype), causal=True)


@for_each(
    case("gpu.flash", F32, "forward/3_flash.cu"),
    case("gpu.mma", F16, "forward/4_mma.cu"),
    case("gpu.hopper", F16, "forward/5_hopper.cu"),
    case("gpu.fp8", F16, "forward/6_fp8.cu"),
)
@pytest.mark.parametrize("shape", [Shape(1, 2, 1, 70, 150, 20, 100), Shape(1, 1, 1, 130, 170, 256, 256)], ids=str)
def test_unaligned_and_wide_heads(stage, dtype, emulated, shape):
    with emulated():
        assert_accurate(stage, *shape.random_inputs(dtype))


@for_each(
    case("gpu.flash", F32, "backward/3_flash.cu", "backward/preprocess.cu"),
    case("gpu.mma", F16, "backward/4_mma.cu", capability=80),
    case("gpu.mma", F32, "backward/4_mma_float32.cu", capability=80),
    case("gpu.hopper", F16, "backward/5_hopper.cu"),
    case("gpu.hopper:atomics=1", BF16, "backward/5_hopper.cu", "backward/convert_dq.cu"),
)
def test_backward(stage, dtype, emulated, monkeypatch):
    monkeypatch.setitem(hopper.ONE_PASS_LENGTH, True, 0)  # from which atomics=1 has any effect
    with emulated():
        assert_accurate_gradients(stage, *SHAPE.random_inputs(dtype), causal=True)


@for_each(
    case("gpu.flash", F32, "backward/3_flash.cu", "tools/upload.cu"),
    case("gpu.mma", F16, "backward/4_mma.cu"),
    case("gpu.hopper", F16, "backward/5_hopper.cu"),
)
def test_every_option_and_traced_functions_together(stage, dtype, emulated):
    inputs, options = SHAPE.random_inputs(dtype), VARIANTS["everything"](SHAPE)
    with emulated():
        assert_accurate(stage, *inputs, **options)
        assert_accurate_gradients(stage, *inputs, wrt=("bias", "sinks", "alibi_slopes"), **options)


@for_each(case("gpu.mma", F16, "backward/4_mma.cu", capability=80), case("gpu.hopper", F16, "backward/5_hopper.cu"))
@pytest.mark.parametrize("learned", ["bias", "table", None])
def test_the_unrolled_code_for_parameters_and_dropout(stage, dtype, emulated, learned):
    rng, options = np.random.default_rng(0), {"causal": True, "dropout": 0.2, "seed": 5}
    if learned == "bias":
        options |= {"bias": rng.standard_normal((2, 150, 201)).astype(dtype), "wrt": ("bias",)}
    elif learned:
        by_distance = attnkit.table(rng.standard_normal((2, 402)).astype(F32))
        options |= {"score_mod": lambda s, b, h, i, j: s + by_distance[h, i - j + 201], "wrt": (by_distance,)}
    with emulated():
        assert_accurate_gradients(stage, *SHAPE.random_inputs(dtype), **options)


@for_each(
    case("gpu.mma", F16, *(f"{x}_mma_wide.cu" for x in ("forward/4", "backward/4", "decode/2")), capability=86),
    case("gpu.hopper", F16, "forward/5_hopper_wide.cu", "backward/5_hopper_wide.cu", "decode/2_hopper_wide.cu"),
)
@pytest.mark.parametrize("is_latent", [False, True], ids=["512", "latent"])
def test_wide_heads(stage, dtype, emulated, is_latent):
    with emulated():
        q, k, v = on("gpu", *Shape(1, 2, 1, 130, 530, 576 if is_latent else 512, 512).random_inputs(dtype))
        v = k[..., :512] if is_latent else v
        assert_accurate(stage, q[:, :, :1], k, v)
        assert_accurate(stage, q, k[:, :, :200], v[:, :, :200], causal=True)
        assert_accurate_gradients(stage, q[:, :, :70], k[:, :, :130], v[:, :, :130], causal=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype", "choice", "emulated"),
    [
        ("gpu.hopper", F16, "blocks-of-128", running("sparse/lists.cu", "sparse/transpose.cu", "backward/5_hopper.cu")),
        ("gpu.mma", F16, "odd-blocks", running("sparse/by_key_mma.cu", "sparse/convert.cu", capability=86)),
        ("gpu.hopper", BF16, "tokens-for-many-queries", running("sparse/scatter_mma.cu")),
        ("gpu.flash", F32, "blocks-for-each-query", running("sparse/by_key_simt.cu", capability=75)),
    ],
    ids=["tiles", "by-key", "scatter", "simt"],
)
def test_indices(name, dtype, choice, emulated):
    shape = SHAPE._replace(batch=1, q_len=150 if "128" in choice else 21)
    stage, few = attnkit.stage(name), shape._replace(q_len=2)
    with emulated():
        assert_accurate_gradients(stage, *shape.random_inputs(dtype), causal=True, **INDICES[choice](shape))
        assert_accurate(stage, *few.random_inputs(dtype), **INDICES[choice](few))


@for_each(case("gpu.hopper", F16, "forward/5_hopper_wide.cu", "backward/5_hopper_wide.cu"))
def test_indices_on_latent_heads(stage, dtype, emulated):
    shape = Shape(1, 20, 1, 3, 200, 576, 512)
    with emulated():
        q, k, _ = on("gpu", *shape.random_inputs(dtype))
        assert_accurate_gradients(stage, q, k, k[..., :512], **INDICES["tokens"](shape))


@for_each(case("gpu.hopper", F16, "tools/mask_tiles.cu"))
def test_a_mask_with_empty_and_full_tiles(stage, dtype, emulated):
    with emulated():
        assert_accurate(stage, *Shape(1, 1, 1, 130, 400, 64, 64).random_inputs(dtype), mask=np.tri(130, 400, 140, bool))


@pytest.mark.slow
@using("tools/ranges.cu")
def test_a_mask_whose_table_is_on_the_gpu(emulated):
    with emulated():
        mask_mod = attnkit.gallery.documents(*on("gpu", np.arange(400) // 90))
        assert_accurate(attnkit.stage("gpu.flash"), *SHAPE.random_inputs(F32), mask_mod=mask_mod)


@for_each(
    case("gpu.flash", F32, "decode/1_plan.cu", "decode/2_simt.cu", "decode/3_merge.cu"),
    case("gpu.hopper", F16, "decode/1_plan.cu", "decode/2_mma.cu", "decode/3_merge.cu"),
)
def test_decoding(stage, dtype, emulated):
    inputs = Shape(2, 4, 2, 1, 1500, 64, 64).random_inputs(dtype)
    with emulated():
        assert_accurate(stage, *inputs)
        assert_accurate(stage, *inputs, kv_lengths=[1500, 77])


@for_each(
    case("gpu.mma", F16, "decode/2_mma.cu", "decode/3_merge.cu"),
    case("gpu.hopper", F16, "decode/2_hopper.cu", "decode/3_merge.cu"),
)
def test_a_few_dozen_queries_on_many_keys(stage, dtype, emulated, monkeypatch):
    monkeypatch.setattr(split_kv, "beats_forward", lambda *_: True)  # the emulated card is too small to gain
    with emulated():
        assert_accurate(stage, *Shape(1, 2, 1, 40, 2100, 64, 64).random_inputs(dtype), causal=True)


@for_each(case("gpu.hopper", BF16, "decode/2_mma.cu", "forward/5_hopper.cu", "decode/3_merge.cu"))
def test_decoding_beside_prefill(stage, dtype, emulated):
    q, k, v = (x[0] for x in Shape(1, 4, 2, 160, 1900, 64, 64).random_inputs(dtype))
    with emulated():
        assert_accurate(stage, q, k, v, causal=True, cu_seqlens_q=[0, 1, 151, 160], cu_seqlens_k=[0, 1100, 1400, 1900])


@for_each(case("gpu.hopper", BF16, "forward/4_mma.cu", "backward/4_mma.cu"))
def test_many_small_heads(stage, dtype, emulated, monkeypatch):
    monkeypatch.setattr(problem, "MANY_HEADS", 4)
    shape = Shape(2, 2, 2, 49, 49, 32, 32)
    with emulated():
        assert_accurate_gradients(stage, *shape.random_inputs(dtype), **VARIANTS["bias"](shape))


@for_each(*(case("gpu.mma", F16, "backward/4_mma.cu", capability=each) for each in (80, 90)))
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_the_ordered_sum_of_d_q(stage, dtype, emulated, dim, monkeypatch):
    monkeypatch.setattr(mma_backward, "ONE_PASS_LENGTH", 0)
    with emulated():
        assert_accurate_gradients(stage, *Shape(1, 2, 1, 150, 270, dim, dim).random_inputs(dtype), causal=dim != 128)


@for_each(case("gpu.mma", F32, "backward/4_mma_float32.cu"))
def test_float32_gradients_in_two_slices(stage, dtype, emulated):
    with emulated():
        assert_accurate_gradients(stage, *Shape(1, 1, 1, 70, 90, 256, 200).random_inputs(dtype), causal=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batch", "dtype", "emulated"),
    [(2, F16, running("backward/5_hopper.cu")), (3, BF16, running("backward/5_hopper.cu", "tools/round.cu"))],
    ids=["summed in 16 bits", "summed in float32"],
)
def test_a_bias_with_whole_tiles(batch, dtype, emulated, monkeypatch):
    monkeypatch.setattr(rounding, "MIN_SIZE", 0)
    stage, shape = attnkit.stage("gpu.hopper"), Shape(batch, 1, 1, 200, 296, 64, 64)
    bias = np.random.default_rng(0).standard_normal((200, 296)).astype(dtype)
    with emulated():
        assert_accurate(stage, *shape.random_inputs(dtype), bias=bias)
        assert_accurate_gradients(stage, *shape.random_inputs(dtype), bias=bias, wrt=("bias",))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("quantized", "q_len", "page_size", "emulated"),
    [
        *((quantized, 1, 16, running("cache/allocate.cu", "cache/write.cu")) for quantized in (False, True)),
        *((False, 70, page_size, running("forward/5_hopper.cu")) for page_size in (1, 16, 64)),
        (True, 70, 16, running("decode/2_mma.cu")),
        (True, 130, 16, running("cache/dequantize.cu", "forward/5_hopper.cu")),
    ],
    ids=lambda value: "" if callable(value) else None,
)
def test_the_cache(emulated, quantized, q_len, page_size):
    q, k, v = Shape(2, 2, 1, q_len, 300, 64, 64).random_inputs(F16)
    with emulated():
        cache = attnkit.KVCache(2, 1, 64, 400, dtype=F16, device="gpu", quantized=quantized, page_size=page_size)
        for part in (np.s_[:, :, :99], np.s_[:, :, 99:]):
            cache.append(*on("gpu", k[part], v[part]))
        out = host(cache.attend(*on("gpu", q)))
        held = [np.stack([host(cache.read(sequence)[side]) for sequence in (0, 1)]) for side in (0, 1)]
    np.testing.assert_allclose(held, [k, v], atol=0.03 * quantized, equal_nan=False)
    assert_meets(accuracy.expect(q, *held, causal=True), [out])


@pytest.mark.slow
@using("cache/shared_prefix.cu")
def test_forks(emulated, monkeypatch):
    monkeypatch.setattr(shared_prefix, "MIN_SAVED_BYTES", 0)
    with emulated():
        cache, q = forked_cache(F16, "gpu")
        assert_attends_to_what_it_holds(cache, q)


@pytest.mark.slow
@using("tools/invalid.cu")
def test_sequences_that_are_out_of_range_on_the_gpu(emulated):
    inputs, stage = Shape(1, 1, 1, 90, 90, 64, 64).random_inputs(F32), attnkit.stage("gpu.flash")
    with emulated():
        good, bad = on("gpu", [0, 40, 90], [0, 40, 91])
        out, _ = run(stage, *(x[0] for x in inputs), cu_seqlens_q=good, cu_seqlens_k=bad)
    assert np.isnan(out[:, 40:]).all()
    assert_meets(accuracy.expect(*(x[:, :, :40] for x in inputs)), [out[None, :, :40]])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "batch", "emulated"),
    [
        (F32, 2, running("layers/norm.cu", "layers/bias_activation.cu", "layers/linear_vector.cu", "layers/sample.cu")),
        (F16, 7, running("layers/embedding.cu", "layers/linear_hopper.cu")),  # over 128 rows, for a cluster of two
    ],
    ids=["float32", "float16"],
)
def test_the_transformer(dtype, batch, emulated):
    prompts = np.random.default_rng(0).integers(0, 101, (batch, 23))
    with emulated():
        model = nn.Transformer(small_model.CONFIG, small_model.WEIGHTS, device="gpu", dtype=dtype)
        logits, tokens = host(model(prompts)), host(model.generate(prompts, 3))
    weights = {name: x.astype(dtype) for name, x in small_model.WEIGHTS.items()}
    wanted = small_model.reference(tokens[:, :-1], weights)[0]
    small_model.assert_near(logits, wanted[:, :23], dtype)
    chosen = np.take_along_axis(wanted[:, 22:], tokens[:, 23:, None], -1)[..., 0]
    small_model.assert_near(chosen.astype(dtype), wanted[:, 22:].max(-1), dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "emulated"),
    [
        (F32, running("layers/rotary.cu", "cache/find_slots.cu", capability=75)),
        (BF16, running("layers/linear_hopper.cu")),
    ],
    ids=["float32", "bfloat16"],
)
def test_a_model_of_the_llama_family(dtype, emulated):
    prompts, weights = [small_llama.IDS[0, :19], small_llama.IDS[1, :2]], small_llama.rounded(dtype)
    with emulated():
        model = nn.Transformer(small_llama.CONFIG, weights, device="gpu", dtype=dtype)
        cache = model.new_cache(2, 30)
        logits = [host(model(part, cache)) for part in np.split(small_llama.IDS, [22], 1)]
        together = [x.tolist() for x in model.generate(prompts, 3)]
        assert together == [model.generate([prompt], 3)[0].tolist() for prompt in prompts]
    small_model.assert_near(np.concatenate(logits, 1), small_llama.reference(small_llama.IDS, weights)[0], dtype)


@pytest.mark.slow
@using("forward/6_fp8.cu")
def test_every_option_in_8_bits(emulated):
    with emulated():
        assert_accurate(attnkit.stage("gpu.fp8"), *SHAPE.random_inputs(F16), **VARIANTS["everything"](SHAPE))


@for_each(
    case("gpu.flash", F64, "jvp/3_flash.cu", "stats/simt.cu", "stats/key_mass.cu", capability=75),
    case("gpu.mma", F16, "jvp/4_mma.cu", "stats/tensor_cores.cu", capability=86),
    case("gpu.hopper", BF16, "jvp/5_hopper.cu", "stats/tensor_cores.cu"),
)
@pytest.mark.parametrize("name", ["plain", "everything"])
def test_the_jvp_and_the_statistics(stage, dtype, emulated, name):
    (q, k, v), options = SHAPE.random_inputs(dtype), VARIANTS[name](SHAPE) if name in VARIANTS else {"causal": True}
    with emulated():
        assert_accurate_jvp(stage, (q, k, v), **options)
        assert_accurate_stats(stage, q, k, **options)


@for_each(case("gpu.mma", F32, "stats/tensor_cores.cu", capability=80))
@pytest.mark.parametrize("name", ["plain", "everything"])
def test_the_statistics_of_float32_on_tensor_cores(stage, dtype, emulated, name):
    options = VARIANTS[name](SHAPE) if name in VARIANTS else {"causal": True}
    with emulated():
        assert_accurate_stats(stage, *SHAPE.random_inputs(dtype)[:2], **options)


@for_each(
    case("gpu.flash", F32, "stats/simt.cu", "stats/merge.cu"),
    case("gpu.mma", F32, "stats/tensor_cores.cu", "stats/merge.cu"),
    case("gpu.hopper", F16, "stats/tensor_cores.cu", "stats/merge.cu"),
)
def test_the_statistics_of_few_queries_on_many_keys(stage, dtype, emulated):
    with emulated():
        assert_accurate_stats(stage, *Shape(1, 6, 1, 3, 1100, 64, 1).random_inputs(dtype)[:2], causal=True)


@pytest.mark.slow
def test_the_draft(in_empty_folder):
    mine, inputs = lab.copy("draft", "mine.cu"), SHAPE.random_inputs(F32)
    with lab.emulator():
        assert_accurate(mine, *inputs, causal=True)
        assert_accurate_gradients(mine, *inputs, causal=True)


def test_no_file_is_left_out():
    files = {name for name in cuda_compiler.package_sources() if name.endswith(".cu")}
    assert _claimed == files - NOT_EMULATED - {"draft.cu"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dim", "check"),
    [
        ("gpu.fp8", 64, assert_accurate),
        ("gpu.hopper", 64, assert_accurate),
        ("gpu.hopper", 512, assert_accurate),
        ("gpu.hopper", 64, lambda stage, *inputs: assert_accurate_jvp(stage, inputs)),
        ("gpu.hopper", 64, assert_accurate_gradients),
    ],
)
def test_a_pipeline_is_safe_when_its_stages_are_used_again(name, dim, check):
    with running()():
        check(attnkit.stage(name), *Shape(1, 1, 1, 400, 900, dim, dim).random_inputs(F16))
