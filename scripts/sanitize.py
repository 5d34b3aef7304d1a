"""Run every GPU stage on ragged shapes, forward and backward, and a model. Start it under compute-sanitizer:

compute-sanitizer --tool memcheck --report-api-errors no --error-exitcode 1 python scripts/sanitize.py
"""

import itertools
from typing import Any

import cupy
import numpy as np

import attnkit
from attnkit import gallery, nn
from attnkit.core.stage import Stage
from attnkit.device.formats import DTYPES
from attnkit.gpu import hopper, mma_backward
from attnkit.nn.models.llama import Llama
from attnkit.verify import accuracy, fp8_accuracy, gradients, stats, tangents
from attnkit.verify.cases import INDICES, Shape

SHAPES = [
    Shape(2, 2, 1, 193, 257, 64, 64),
    Shape(1, 2, 1, 131, 301, 128, 128),
    Shape(1, 1, 1, 130, 170, 256, 256),
    Shape(1, 2, 1, 77, 290, 33, 7),
    Shape(1, 1, 1, 150, 131, 20, 100),
]
# More work items than multiprocessors, so that a persistent kernel crosses seams, with each kind of loader.
MANY_HEADS = [Shape(3, 100, 20, 9, 140, 64, 64), Shape(3, 100, 20, 9, 140, 20, 100)]
WITH_VARIANTS = [Shape(2, 40, 2, 193, 258, 64, 64), Shape(2, 2, 1, 193, 257, 20, 100)]
FEW_QUERIES = Shape(2, 6, 2, 13, 1700, 72, 72)  # the statistics split these keys, and store their masses
DECODED = Shape(2, 10, 2, 7, 1100, 40, 72)
DOZENS = Shape(2, 6, 2, 50, 2101, 64, 64)
IN_ONE_PASS = [Shape(1, 2, 1, 270, 401, dim, dim) for dim in (64, 128, 256)]
WITH_A_BIAS = [Shape(2, 1, 1, 200, 296, 128, 128), Shape(3, 1, 1, 200, 296, 32, 32), Shape(128, 4, 4, 49, 49, 32, 32)]
WIDE = [Shape(1, 2, 1, 150, 201, 512, 512), Shape(2, 2, 1, 70, 130, 576, 300), Shape(2, 10, 2, 7, 1100, 576, 512)]
CACHES: list[Any] = [((64, 64), {}), ((20, 100), {"page_size": 5}), ((33, 7), {"quantized": True})]
MODELS = [("float16", 328, 33), ("float16", 50, 1), ("float32", 50, 3)]
TABLE = attnkit.table(np.random.default_rng(0).standard_normal((1, 9)))


def variants(shape: Shape) -> list[tuple[bool, dict[str, Any]]]:
    """Whether to pack the arrays, and the options."""
    generator, pairs = np.random.default_rng(0), (shape.q_len, shape.kv_len)
    shared = {"causal": True, "mask_mod": gallery.documents(cupy.arange(2200) // 30), "sinks": [0] * shape.heads}
    padded = {
        "q_lengths": cupy.array([shape.q_len, 5]),
        "kv_lengths": cupy.array([140, 0]),
        "mask": cupy.asarray(generator.random(pairs) < 0.9),
        "score_mod": gallery.relative_position_bias(TABLE),
    }
    packed = {
        "cu_seqlens_q": cupy.array([0, 3, 3, shape.q_len - 2, shape.q_len]),
        "cu_seqlens_k": cupy.array([0, 129, 140, 140, shape.kv_len]),
        "bias": cupy.asarray(generator.standard_normal(pairs).astype(np.float16)),
        "dropout": 0.1,
        "seed": 1,
    }
    return [(False, shared | padded), (True, shared | packed)]


def check(stage: Stage, dtype: str, shape: Shape, packed: bool, options: dict[str, Any]) -> None:
    inputs = shape.random_inputs(DTYPES[dtype])
    if dtype == "float32":
        inputs[2][0, 0, :, 0] *= 1e-20  # so that some tiles are done again
    inputs = [cupy.asarray(x[0] if packed else x) for x in inputs]
    results = attnkit.attention(*inputs, stage=stage, return_lse=True, **options)
    for expected, result in zip(accuracy.expect(*inputs, **options), results, strict=True):
        if not expected.judge(result).passed:
            raise SystemExit(f"{stage} is wrong in {dtype} on {shape} with {', '.join(options)}")
    if not stage.takes_variants:
        return
    (q, k, v), (out, lse) = inputs, results
    wrt = [name for name in ("bias", "sinks") if name in options] + ([TABLE] if "score_mod" in options else [])
    found = attnkit.attention_backward(out, q, k, v, out, lse, wrt=wrt, stage=stage, deterministic=packed, **options)
    for key, expected in gradients.expect(out, q, k, v, wrt=wrt, **options).items():
        if not expected.judge(getattr(found, key) if isinstance(key, str) else found.tables[key]).passed:
            raise SystemExit(f"{stage} has a wrong gradient of {key} in {dtype} on {shape} with {', '.join(options)}")


def check_fp8(shape: Shape, packed: bool, options: dict[str, Any]) -> None:
    inputs = [cupy.asarray(x[0] if packed else x) for x in shape.random_inputs(DTYPES["float16"])]
    out = attnkit.attention(*inputs, stage="gpu.fp8", **options)
    if not fp8_accuracy.expect(*inputs, **options)[0].judge(out).passed:
        raise SystemExit(f"gpu.fp8 is wrong on {shape} with {', '.join(options)}")


def check_tangents_and_stats(stage: Stage, dtype: str, shape: Shape, packed: bool, options: dict[str, Any]) -> None:
    inputs = [cupy.asarray(x[0] if packed else x) for x in shape.random_inputs(DTYPES[dtype])]
    along = [x[..., ::-1].copy() for x in inputs]
    _, t_out = attnkit.attention_jvp(inputs, along, stage=stage, **options)
    if not tangents.expect(inputs, along, **options)[0].judge(t_out).passed:
        raise SystemExit(f"{stage} has a wrong tangent in {dtype} on {shape} with {', '.join(options)}")
    check_stats(stage, dtype, shape, packed, options)


def check_stats(stage: Stage, dtype: str, shape: Shape, packed: bool, options: dict[str, Any]) -> None:
    q, k, _ = (cupy.asarray(x[0] if packed else x) for x in shape.random_inputs(DTYPES[dtype]))
    found = attnkit.attention_stats(q, k, stage=stage, **options)
    for name, expected in stats.expect(q, k, **options).items():
        if not expected.judge(getattr(found, name)).passed:
            raise SystemExit(f"{stage} has a wrong {name} in {dtype} on {shape} with {', '.join(options)}")


def check_invalid(stage: Stage, dtype: str, shape: Shape) -> None:
    """Values on the GPU that are out of range must give NaN, and take no kernel outside its arrays."""
    q, k, v = (cupy.asarray(x) for x in shape.random_inputs(DTYPES[dtype]))
    cu_seqlens = {
        "cu_seqlens_q": cupy.array([1, 5, 3, -9, 10**6]),
        "cu_seqlens_k": cupy.array([0, 10**6, 129, 7, 2**40]),
    }
    lengths = {"q_lengths": cupy.array([10**6, 5]), "kv_lengths": cupy.array([140, -1])}
    pages = {"page_table": cupy.array([[0, 2**33], [-1, 9]]), "kv_lengths": cupy.array([10**6, 1])}
    calls: list[Any] = [((q[0], k[0], v[0]), cu_seqlens), ((q, k, v), lengths), ((q, k, v), pages)]
    for inputs, options in calls:
        results = [attnkit.attention(*inputs, stage=stage, causal=True, **options)]
        if options is not pages and dtype == "float16":
            results += [attnkit.attention_vjp(*inputs, stage=stage, causal=True, **options)[1](results[0]).k]
        if not all(cupy.isnan(x).all() for x in results):
            raise SystemExit(f"{stage} gives numbers in {dtype} on {shape} with bad {', '.join(options)}")


def check_cache(stage: Stage, dtype: str, dims: tuple[int, int], settings: dict[str, Any]) -> None:
    """A packed mix of long and short appends. The second recycles pages, and the last is one token each."""
    cache = attnkit.KVCache(4, 2, dims[0], 600, v_dim=dims[1], dtype=dtype, device="gpu", window=(300, 0), **settings)
    for cu_seqlens in ([0, 300, 301, 301, 590], [0, 131, 147, 150, 440], [0, 1, 2, 3, 4]):
        q, k, v = (
            cupy.asarray(x[0])
            for x in Shape(1, 6, 2, cu_seqlens[-1], cu_seqlens[-1], *dims).random_inputs(DTYPES[dtype])
        )
        cache.append(k, v, cu_seqlens=cu_seqlens)
        out = cache.attend(q, cu_seqlens_q=cu_seqlens, stage=stage)
        for b, rows in enumerate(itertools.starmap(slice, itertools.pairwise(cu_seqlens))):
            expected, _ = accuracy.expect(q[:, rows], *cache.read(b), causal=True, window=(300, 0))
            if not expected.judge(out[:, rows]).passed:
                raise SystemExit(f"{stage} is wrong in {dtype} on a cache with {dims} and {settings}")


def check_model(dtype: str, width: int, batch: int) -> None:
    sizes = {"vocab_size": 1001, "hidden_size": width, "intermediate_size": 70, "num_hidden_layers": 1, "head_dim": 40}
    qwen3 = {"model_type": "qwen3", "num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}
    for config in (
        nn.Config(vocab_size=1001, context=99, width=width, layers=1, heads=2),
        Llama.from_saved(sizes | qwen3),
    ):
        ids = np.random.default_rng(0).integers(0, config.vocab_size, (batch, 77))
        model, truth = nn.Transformer(config, device="gpu", dtype=dtype), nn.Transformer(config, dtype="float64")
        wanted = truth.using(plain=True)(ids)
        if not np.abs(model(ids).get() - wanted).max() < 8 * np.finfo(dtype).eps * np.abs(wanted).max():
            raise SystemExit(f"{config} is wrong in {dtype}")
        for prompts in (ids, ids[:, :5], [ids[0], ids[0, :3]]):  # short ones are padded and captured
            model.generate(prompts, 3, temperature=1, top_k=9, top_p=0.9, seed=0)
        model.using(quantized=True).generate(ids, 3)


def main() -> None:
    cupy.cuda.set_allocator(None)  # a pool would hide an access just outside an array
    stages = [stage for stage in attnkit.stages() if stage.device == "gpu" and not stage.is_approximate]
    kernels = [(stage, "float16") for stage in stages]
    kernels += [(stage, "float32") for stage in stages if stage.name == "gpu.mma"]
    plain = [*itertools.product(kernels, SHAPES), *itertools.product([(stages[-1], "float16")], MANY_HEADS)]
    cases = [
        (*kernel, shape, False, {"causal": causal, "q_offset": [50 * b - 3 for b in range(shape.batch)]})
        for (kernel, shape), causal in itertools.product(plain, (False, True))
    ]
    for stage, dtype in kernels:
        shapes = WITH_VARIANTS if stage is stages[-1] else WITH_VARIANTS[:1] if stage.takes_variants else []
        cases += [(stage, dtype, shape, *variant) for shape in shapes for variant in variants(shape)]
    cases += [(stage, dtype, DECODED, False, {}) for stage, dtype in kernels if stage.takes_variants]
    cases += [(stage, "float16", DECODED, *variant) for stage in stages[2:4] for variant in variants(DECODED)]
    cases += [(stage, "float16", shape, False, {"causal": True}) for stage in stages[3:] for shape in WIDE]
    for shape, choice in itertools.product((WITH_VARIANTS[0], DECODED, WIDE[-1]), INDICES.values()):
        cases.append((stages[-1], "float16", shape, False, {"causal": True, **choice(shape)}))
    mma_backward.ONE_PASS_LENGTH = 250
    cases += [(stage, "float16", shape, False, {"causal": True}) for stage in stages[3:4] for shape in IN_ONE_PASS]
    cases += [(stages[-1], "float16", DOZENS, *each) for each in ((False, {}), variants(DOZENS)[0])]
    for shape in WITH_A_BIAS:
        bias = cupy.asarray(np.random.default_rng(0).standard_normal((shape.q_len, shape.kv_len)).astype(np.float16))
        cases.append((stages[-1], "float16", shape, False, {"bias": bias}))
    if stages[-1].name == "gpu.hopper":
        hopper.ONE_PASS_LENGTH = {False: 1, True: 1}
        one_pass = attnkit.stage("gpu.hopper", atomics=1)
        cases += [(one_pass, "float16", shape, False, {"causal": True}) for shape in (*SHAPES[:2], MANY_HEADS[0])]
    for case in cases:
        check(*case)
    calls = [(shape, False, {"causal": True}) for shape in (*SHAPES, MANY_HEADS[0])]
    for call in calls + [(WITH_VARIANTS[1], *variant) for variant in variants(WITH_VARIANTS[1])]:
        for stage in stages[2:]:
            check_tangents_and_stats(stage, "float16", *call)
        for stage in stages[3:4]:
            check_stats(stage, "float32", *call)
        if stages[-1].name == "gpu.hopper":
            check_fp8(*call)
    for stage, dtype in kernels:
        if stage.takes_variants:
            check_stats(stage, dtype, FEW_QUERIES, False, {"causal": True})
    for (stage, dtype), shape in itertools.product(kernels, (SHAPES[0], DECODED)):
        if stage.takes_variants:
            check_invalid(stage, dtype, shape)
    caches: list[Any] = [(*kernel, *each) for kernel in kernels if kernel[0].takes_variants for each in CACHES]
    for cache in caches:
        check_cache(*cache)
    for model in MODELS:
        check_model(*model)
    print(
        f"{len(cases)} calls, {len(caches)} caches and {len(MODELS)} models were right on {', '.join(map(str, stages))}"
    )


if __name__ == "__main__":
    main()
