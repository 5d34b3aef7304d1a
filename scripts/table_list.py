"""The tables of the README and of docs/performance.md, by the names in their markers."""

from collections.abc import Callable

import saved_runs
from measure import RUNS
from saved_runs import Case
from table_shapes import (
    Cell,
    Columns,
    Contest,
    Pick,
    by_head_dim,
    by_workload,
    byte_rate,
    fastest_rival,
    figure,
    first_stage,
    flop_rate,
    last_stage,
    markdown,
    named,
    speedup,
    summary,
    time,
)

from attnkit.dispatch import registry
from attnkit.lab import Result
from attnkit.lab.results.records import grouped

MICRO, MILLI, GIGA, TERA = 1e-6, 1e-3, 1e9, 1e12
HOPPER, MMA, FP8, ATOMICS = map(named, ("gpu.hopper", "gpu.mma", "gpu.fp8", "gpu.hopper:atomics=1"))
CUDNN, FLASH2, FLASH3, FLEX, TORCH = map(named, ("cudnn", "flash2", "flash3", "flex", "torch"))
ADAPTER = named("adapter.gpu")
_CPUS = "large_cpu", "small_cpu"
_LIBRARIES = "numba", "cupy", "nvrtc", "torch", "cudnn", "transformers"


def headline() -> str:
    contests = [
        Contest("forward pass, lengths 1k to 16k", "cuDNN", ["gpu/forward"], HOPPER, CUDNN),
        Contest("forward pass, lengths 4k to 16k", "FlashAttention-3", ["gpu/forward"], HOPPER, FLASH3, 4096),
        Contest("backward pass, lengths 1k to 16k", "cuDNN", ["gpu/backward"], HOPPER, CUDNN),
        Contest("forward pass, real models' shapes", "the fastest on each", ["gpu/models"], HOPPER, fastest_rival),
        Contest("forward pass, custom masks and scores", "FlexAttention", ["gpu/variants"], HOPPER, FLEX),
        Contest("decoding one token", "cuDNN", ["gpu/decode"], HOPPER, CUDNN),
        Contest("forward pass on the CPU", "PyTorch", [f"{cpu}/cpu" for cpu in _CPUS], first_stage, TORCH),
    ]
    on_gpu, on_cpu = (
        " and ".join(dict.fromkeys(saved_runs.hardware(run) for each in part for run in each.runs))
        for part in (contests[:-1], contests[-1:])
    )
    return summary(*contests, note=f"Geometric means. Measured in bfloat16 on {on_gpu}, and in float32 on {on_cpu}.")


def ladder() -> str:
    timed = [result for case in saved_runs.cases("gpu/ladder") for result in case]
    rates = {(x.name, x.dtype): x.flops / x.seconds / GIGA for x in timed}
    cells = {key: f"{float(f'{rate:.3g}'):,.7g}" for key, rate in rates.items()}  # three significant digits
    rows = [
        [f"`{name}`", stage.idea, cells.get((name, "float32"), ""), cells.get((name, "bfloat16"), "")]
        for name, stage in registry.LADDER.items()
    ]
    note = saved_runs.source(["gpu/ladder"])
    if rates["gpu.fp8", "bfloat16"] <= rates["gpu.hopper", "bfloat16"]:
        note += " `gpu.fp8` does not pay at this short length: it [needs longer sequences](docs/performance.md#8-bits)."
    return markdown(["stage", "idea", "float32, GFLOP/s", "bfloat16, GFLOP/s"], rows, note, text_columns=2)


def machines() -> str:
    runs = [f"{machine}/{name}" for machine in RUNS for name in RUNS[machine] if name != "ladder"]
    rows = []
    for (machine, where), own in grouped(runs, lambda run: (run.split("/")[0], saved_runs.hardware(run))).items():
        versions = dict.fromkeys(pair for run in own for pair in saved_runs.load(run).versions.items())
        libraries = ", ".join(f"{name} {version}" for name, version in versions if name in _LIBRARIES)
        rows.append([f"`{machine}`", where, libraries])
    note = "`python scripts/measure.py MACHINE` renews a machine's runs."
    return markdown(["machine", "hardware", "libraries"], rows, note, text_columns=3)


def memory() -> str:
    runs = ["gpu/memory", "small_cpu/memory"]
    timed = [result for run in runs for case in saved_runs.cases(run) for result in case]
    rows = [[_stage_and_work([result]), f"{result.extra_bytes:,}"] for result in timed]
    return markdown(["work", "bytes beyond the inputs and output"], rows, saved_runs.source(runs))


def _in_tflops(run: str, picks: dict[str, Pick]) -> str:
    return by_head_dim(run, {heading: flop_rate(pick, TERA) for heading, pick in picks.items()}, "TFLOP/s")


def _both_passes(*runs: str) -> str:
    """Our time, and our speed over the fastest rival's, forward and backward."""
    over = speedup(HOPPER, fastest_rival, with_name=True)
    return by_workload(
        (list(runs), {"forward, µs": time(HOPPER, MICRO), "speed-up over": over}),
        ([f"{run}_backward" for run in runs], {"backward, µs": time(HOPPER, MICRO), "speed-up over": over}),
    )


def _both_cpus(name: str, unit: str, ours: Cell, others: Columns) -> str:
    return by_workload(*(([f"{cpu}/{name}"], {f"`{cpu}`, {unit}": ours} | others) for cpu in _CPUS))


def _fp8_kernel_tflops(result: Result) -> float:
    return result.flops / dict(result.kernels)["fp8_forward"] / TERA


def _generates(case: Case) -> bool:
    return "generation" in case[0].options[0]


def _model_work(case: Case) -> str:
    result = case[0]
    tokens = "" if _generates(case) else f" x {result.shape.q_len} tokens"
    return f"{result.options[0]} ({result.dtype}, batch {result.shape.batch}{tokens})"


def _weights_read(case: Case) -> str:
    """A step of generation reads each weight once."""
    return byte_rate(last_stage, GIGA)(case) if _generates(case) else ""


def _stage_and_work(case: Case) -> str:
    return f"`{case[0].name}`: {', '.join(case[0].facts)}"


_OVER_TORCH = {"speed-up over PyTorch": speedup(first_stage, TORCH)}
_BESIDE_FORWARD = {
    "forward pass, ms": time(first_stage, MILLI),
    "this call, ms": time(last_stage, MILLI),
    "times as long": lambda case: f"{last_stage(case).seconds / first_stage(case).seconds:.1f}",
}
_READ = {"µs": time(HOPPER, MICRO), "TB/s": byte_rate(HOPPER, TERA)}
_MODEL = {
    "ours, ms": time(last_stage, MILLI),
    "weights read, GB/s": _weights_read,
    "rival, ms": time(fastest_rival, MILLI),
    "speed-up": speedup(last_stage, fastest_rival),
}

TABLES: dict[str, Callable[[], str]] = {
    "headline": headline,
    "ladder": ladder,
    "machines": machines,
    "forward": lambda: _in_tflops(
        "gpu/forward",
        {
            "`gpu.hopper`": HOPPER,
            "cuDNN": CUDNN,
            "FlashAttention-3": FLASH3,
            "`gpu.mma`": MMA,
            "FlashAttention-2": FLASH2,
        },
    ),
    "forward_summary": lambda: summary(
        Contest("`gpu.hopper`", "cuDNN", ["gpu/forward"], HOPPER, CUDNN),
        Contest("in float16", "cuDNN", ["gpu/float16"], HOPPER, CUDNN),
        Contest("at the card's power limit", "cuDNN", ["gpu/sustained"], HOPPER, CUDNN),
        Contest(
            "on awkward lengths, dims and layouts",
            "the faster of cuDNN and FlashAttention-2",
            ["gpu/odd"],
            HOPPER,
            fastest_rival,
        ),
        Contest("`gpu.hopper`", "FlashAttention-3", ["gpu/forward"], HOPPER, FLASH3),
        Contest("from length 4096", "FlashAttention-3", ["gpu/forward"], HOPPER, FLASH3, 4096),
        Contest("`gpu.mma`", "FlashAttention-2", ["gpu/forward"], MMA, FLASH2),
    ),
    "backward": lambda: _in_tflops(
        "gpu/backward",
        {
            "`gpu.hopper`": HOPPER,
            "with `atomics=1`": ATOMICS,
            "cuDNN": CUDNN,
            "`gpu.mma`": MMA,
            "FlashAttention-2": FLASH2,
        },
    ),
    "backward_summary": lambda: summary(
        Contest("`gpu.hopper`", "cuDNN", ["gpu/backward"], HOPPER, CUDNN),
        Contest("with `atomics=1`", "cuDNN", ["gpu/backward"], ATOMICS, CUDNN),
        Contest("`gpu.mma`", "FlashAttention-2", ["gpu/backward"], MMA, FLASH2),
    ),
    "models": lambda: _both_passes("gpu/models"),
    "variants": lambda: _both_passes("gpu/variants", "gpu/scores"),
    "sparse": lambda: _both_passes("gpu/sparse"),
    "sparse_cpu": lambda: by_workload((["small_cpu/sparse"], {"ms": time(first_stage, MILLI)})),
    "wide": lambda: _both_passes("gpu/wide"),
    "latent": lambda: by_workload(
        (
            ["gpu/latent"],
            _READ | {"TFLOP/s": flop_rate(HOPPER, TERA), "speed-up over FlashAttention-3": speedup(HOPPER, FLASH3)},
        )
    ),
    "float32": lambda: _in_tflops("gpu/float32", {"`gpu.mma`": MMA, "PyTorch": named("efficient")}),
    "float32_backward": lambda: _in_tflops(
        "gpu/float32_backward", {"`gpu.mma`, backward": MMA, "PyTorch": named("efficient")}
    ),
    "fp8_gain": lambda: by_head_dim("gpu/fp8", {"`gpu.fp8` over `gpu.hopper`": speedup(FP8, HOPPER)}, "Speed-ups"),
    "fp8": lambda: by_head_dim(
        "gpu/fp8",
        {
            "`gpu.fp8`": flop_rate(FP8, TERA),
            "its attention kernel alone": figure(FP8, _fp8_kernel_tflops),
            "FlashAttention-3 in FP8": flop_rate(named("flash3_fp8"), TERA),
        },
        "TFLOP/s",
        shortest=4096,
    ),
    "decode": lambda: by_workload((["gpu/decode"], _READ | {"speed-up over cuDNN": speedup(HOPPER, CUDNN)})),
    "cache": lambda: by_workload((["gpu/cache"], {"µs": time(HOPPER, MICRO)})),
    "decode_cpu": lambda: _both_cpus(
        "decode", "GB/s", byte_rate(first_stage, GIGA), {"a plain read": byte_rate(named("read"), GIGA)} | _OVER_TORCH
    ),
    "cpu": lambda: _both_cpus("cpu", "GFLOP/s", flop_rate(first_stage, GIGA), _OVER_TORCH),
    "cpu_summary": lambda: summary(
        *(
            Contest(f"`{cpu}`: {work}", "PyTorch", [f"{cpu}/{name}"], first_stage, TORCH)
            for cpu in _CPUS
            for name, work in {"cpu": "forward", "bfloat16": "forward in bfloat16", "backward": "backward"}.items()
        ),
        Contest("`small_cpu`: dim 512, and latent decoding", "PyTorch", ["small_cpu/wide"], first_stage, TORCH),
    ),
    "threads": lambda: by_workload(
        (
            ["small_cpu/threads"],
            {
                "one thread, ms": time(first_stage, MILLI),
                "two, ms": time(last_stage, MILLI),
                "speed-up": speedup(last_stage, first_stage),
            },
        )
    ),
    "jvp": lambda: by_workload((["gpu/jvp", "small_cpu/jvp"], _BESIDE_FORWARD), label=_stage_and_work),
    "stats": lambda: by_workload(
        (["gpu/stats", "gpu/stats_few_queries", "gpu/stats_float32", "small_cpu/stats"], _BESIDE_FORWARD),
        label=_stage_and_work,
    ),
    "language_models": lambda: by_workload((["gpu/llama", "small_cpu/smollm2"], _MODEL), label=_model_work),
    "gpt2": lambda: by_workload((["gpu/gpt2"], _MODEL), label=_model_work),
    "small_calls": lambda: by_workload(
        (["gpu/small_calls"], {"ours, µs": time(first_stage, MICRO), "PyTorch, µs": time(TORCH, MICRO)})
    ),
    "adapter": lambda: summary(
        Contest("forward, through the adapter", "our plain call", ["gpu/forward"], ADAPTER, HOPPER),
        Contest("from length 4096", "our plain call", ["gpu/forward"], ADAPTER, HOPPER, 4096),
        Contest("backward, through the adapter", "our plain call", ["gpu/backward"], ADAPTER, HOPPER),
        Contest("from length 4096", "our plain call", ["gpu/backward"], ADAPTER, HOPPER, 4096),
    ),
    "dask": lambda: by_workload(
        (
            ["small_cpu/dask"],
            {
                "one worker, ms": time(named("dask:workers=1"), MILLI),
                "two workers, ms": time(named("dask:workers=2"), MILLI),
                "one call on two threads, ms": time(last_stage, MILLI),
            },
        )
    ),
    "memory": memory,
}
