"""The workbench: bring your own kernel, ask whether it is right, how fast it is, and what limits it.

Wherever a stage is asked for, a name, a `Stage`, a file or a callable will do. `compare`, `count`, `inspect`, `profile`
and `tune` describe their workloads with the same keywords, which `compare` explains. Each result prints as text, and
shows itself in a notebook.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from attnkit.core.checks import check_device, check_flag
from attnkit.core.stage import Stage
from attnkit.custom import copies, loading
from attnkit.custom.declarations import dtype_names
from attnkit.custom.loading import StageLike
from attnkit.lab import counting, emulation, inspection, nsight, planning, tuner
from attnkit.lab.emulation import Emulator, emulator
from attnkit.lab.heatmaps import Mask, Weights, mask, weights
from attnkit.lab.inspection import Inspection
from attnkit.lab.nsight import Profile
from attnkit.lab.results import storage
from attnkit.lab.results.counts import Count, Counts
from attnkit.lab.results.records import Result
from attnkit.lab.results.run import Run
from attnkit.lab.timing import model
from attnkit.lab.tuner import Tuning
from attnkit.utils.display import Drawn, FilePath, Shown
from attnkit.verify import runner
from attnkit.verify.report import Failure, Report

__all__ = ["compare", "compare_model", "copy", "count", "emulator", "inspect", "kernel", "load"]
__all__ += ["mask", "profile", "tune", "verify", "weights"]
# The types that those return, and that their results hold or return.
__all__ += ["Counts", "Emulator", "Inspection", "Mask", "Profile", "Report", "Run", "Stage", "Tuning", "Weights"]
__all__ += ["Count", "Drawn", "Failure", "Result", "Shown"]


def kernel(source: Any, *, name: str | None = None, **declarations: Any) -> Stage:
    """Makes a stage of your own kernel, which works wherever a built-in stage does.

    A file is read again at each call, so an edit takes effect at once. The declarations say what the kernel takes, and
    any other call raises `UnsupportedError`. They override the `attnkit:` comments in the source.

    Args:
        source: "FILE.cu" or a string of CUDA; "FILE.py", for a copy of a CPU rung; or a function, given as a callable
            or as "FILE.py:FUNCTION". A function gets `q`, `k` and `v` as (batch, heads, length, dim), and by keyword
            its settings and the options of `attention` that it has parameters for. It returns the result.
        name: The stage's name; by default that of the file or the function.
        **declarations: Any of the keywords below.

    Keyword Args:
        dtypes: The dtypes that it takes; by default all four.
        dims: The head dimensions that it takes, with `v_dim` equal to `dim`; by default any.
        whole_tiles: True if the lengths must be multiples of `block_q` and `block_kv`, which are 64 unless they are
            settings.
        tma: For a draft in CUDA, True if `forward` also takes TMA tensor maps of `q`, `k` and `v`, as
            `attnkit_tma.cuh` describes.
        persistent: For a draft in CUDA, True to launch at most one thread block for each SM, or the most thread blocks
            to launch. The kernel must then loop over the tiles of queries.
        without: What it lacks, among "causal", "grouped_heads", "strides" (arrays that are not contiguous), "lse" and
            "deterministic" (a backward pass that repeats bit for bit).
        settings: For each name, the integers that `attnkit.stage` may set and `tune` tries, as in
            `{"block_q": [64, 128]}`. The first is the default.
        device: For a function, where its arrays lie: "cpu", the default, or "gpu".
        backward: For a function, `backward(d_out, q, k, v, out, lse, **options)`, which returns `(d_q, d_k, d_v)`, or
            its name in the file. For a copy of a rung, the file of its backward kernel.
        copy_of: For a copy, the rung whose host code launches it.
        version: The version of `attnkit.cuh` that it was written for.

    Returns:
        The `Stage`.

    Examples:
        >>> import numpy as np, attnkit
        >>> from attnkit import lab
        >>> def plain(q, k, v, scale):
        ...     weights = np.exp(scale * q @ k.mT)
        ...     return weights @ v / weights.sum(-1, keepdims=True)
        >>> mine = lab.kernel(plain, dtypes="float32", without="grouped_heads")
        >>> q, k, v = np.random.default_rng(0).standard_normal((3, 2, 32, 16), np.float32)
        >>> np.allclose(attnkit.attention(q, k, v, stage=mine), attnkit.attention(q, k, v), atol=1e-5)
        True
    """
    return loading.kernel(source, name, declarations)


def copy(stage: str, path: FilePath, *, backward: bool = False) -> Stage:
    """Writes a rung's source to a new file for you to edit, and gives that file as a stage. It overwrites nothing.

    Args:
        stage: The rung's name, such as "gpu.flash", or "draft" for a small CUDA kernel to start from.
        path: The new file. It must end in .py for a CPU rung, and otherwise in .cu.
        backward: Also copy a GPU rung's backward kernel, to `NAME_backward.cu` beside it.

    Returns:
        The `Stage`, as `kernel(path)` gives it.

    Examples:
        >>> from pathlib import Path
        >>> from attnkit import lab
        >>> mine = lab.copy("gpu.flash", "mine.cu")
        >>> mine.name, "__global__" in Path("mine.cu").read_text("utf-8")
        ('mine.cu', True)
    """
    copies.write(stage, Path(path), check_flag("backward", backward))
    return kernel(Path(path))


def verify(
    stage: StageLike,
    *,
    dtype: Any = None,
    variants: bool = True,
    backward: bool = True,
    sanitizer: str | None = None,
    time_limit: float = runner.TIME_LIMIT,
) -> Report:
    """Checks a stage against the float64 reference on many shapes and options, and finds the smallest case that fails.

    The cases run in child processes, so a crash or a deadlock does not harm this one. Where there is no GPU, a stage
    in CUDA runs in the emulator.

    Args:
        stage: A name, a `Stage`, a file or a callable.
        dtype: One dtype or a list; by default all that the stage takes.
        variants: False leaves out the cases with masks, biases, dropout and the like.
        backward: False leaves out the gradients.
        sanitizer: A tool of compute-sanitizer to run under, which needs a GPU: "memcheck", "racecheck", "initcheck"
            or "synccheck".
        time_limit: The seconds allowed for any one case, compiling included. A longer one counts as a deadlock.

    Returns:
        A `Report`, which is true if the stage passed.

    Examples:
        >>> from attnkit import lab
        >>> lab.verify("cpu.blocked", dtype="float32", backward=False).passed
        True
    """
    dtypes = None if dtype is None else dtype_names(dtype)
    kinds = check_flag("variants", variants), check_flag("backward", backward)
    with emulation.where_needed(chosen := loading.resolve(stage)) as note:
        return runner.verify(chosen, dtypes, *kinds, sanitizer, planning.check_time_limit(time_limit), note)


def compare(
    stages: StageLike | Sequence[StageLike], *, num_runs: int = 5, time_limit: float = 60, **workload: Any
) -> Run:
    """Benchmarks stages: it checks and times each on every combination of the sizes.

    It runs in this process, so `verify` a new kernel first. Each size is one value or a list, and together they may
    make up to 1000 workloads. The default dtype and head dimension follow what a kernel of your own declares.

    Args:
        stages: One or a list, each a name, a `Stage`, a file or a callable. The baselines "numpy" and "cupy" may be
            among them, and rivals from your own PyTorch, such as "torch", "sdpa", "cudnn", "flash2" and "flex".
        num_runs: The rounds of timing.
        time_limit: Skip a lower rung whose call would take more seconds than this, as judged by a small trial.
        **workload: The keywords below, and the options of `attention`, such as `causal=True` or `window=(256, 0)`,
            except `stage`, `return_lse` and `out`.

    Keyword Args:
        seq_len: The number of queries. By default 512 and 2048 on the CPU, and 1024 and 4096 on the GPU.
        kv_len: The number of keys; by default `seq_len`.
        head_dim: The head dimension. By default 64 on the CPU, and 128 on the GPU.
        batch_size: The number of sequences. By default 1 on the CPU, and 4 on the GPU.
        num_heads: The number of query heads. By default 8 on the CPU, and 16 on the GPU.
        kv_heads: The number of key and value heads, for GQA; by default `num_heads`.
        dtype: By default float32 on the CPU, and both bfloat16 and float32 on the GPU.
        inputs: Your own `(q, k, v)` in place of random arrays. Of the sizes, only `dtype` may then be given.
        backward: True times the backward pass instead.
        options_for: A function that gives more options for each shape, such as
            `lambda shape: {"bias": make(shape.q_len)}`. A shape has `batch`, `heads`, `kv_heads`, `q_len`, `kv_len`,
            `dim` and `v_dim`.

    Returns:
        A `Run`, which prints as tables, and can be plotted and saved.

    Examples:
        >>> from attnkit import lab
        >>> run = lab.compare(["numpy", "cpu.simd"], seq_len=[64, 128], causal=True, num_runs=1)
        >>> for result in run.results:
        ...     print(result.name, result.shape.q_len, result.passed)
        numpy 64 True
        cpu.simd 64 True
        numpy 128 True
        cpu.simd 128 True
    """
    return planning.from_keywords(stages, num_runs, time_limit, **workload).run()


def compare_model(
    *, stage: StageLike | None = None, device: str | None = None, rivals: bool = False, num_runs: int = 5, **sizes: Any
) -> Run:
    """Benchmarks a transformer of GPT-2's shape: its layers, its forward pass as each is optimised, and generation.

    The weights are random. Each size is one value or a list, and every combination is run.

    Args:
        stage: The stage for attention; by default the fastest that fits.
        device: "cpu" or "gpu". By default it is the stage's, or else the CPU.
        rivals: Also time your own install of PyTorch and `transformers`.
        num_runs: The rounds of timing.
        **sizes: The keywords below.

    Keyword Args:
        seq_len: The tokens in a sequence; by default 1024.
        batch_size: The number of sequences. By default 1 on the CPU, and 16 on the GPU.
        width: The hidden size, with a head for each 64 of it; by default 768.
        dtype: By default float32 on the CPU, and bfloat16 on the GPU.

    Returns:
        A `Run`.

    Examples:
        >>> from attnkit import lab
        >>> run = lab.compare_model(seq_len=16, width=64, num_runs=1)
        >>> [result.name for result in run.results if result.passed]
        ['layer_norm', 'layer_norm', 'attention', 'mlp', '+attention', '+layer_norm', '+mlp', 'generate']
    """
    checked = planning.take_sizes(model.ModelSizes._fields, sizes)
    if sizes:
        raise TypeError(f"compare_model has no size {min(sizes)!r}; it has {', '.join(model.ModelSizes._fields)}")
    chosen = None if stage is None else loading.resolve(stage)
    check_device(device := device or (chosen.device if chosen else "cpu"))
    rounds, with_rival = planning.check_rounds(num_runs), check_flag("rivals", rivals)
    return model.ModelBenchmark(planning.choose_devices(device), None, rounds, checked, chosen, with_rival).run()


def load(path: FilePath) -> Run:
    """Reads a saved benchmark run.

    Args:
        path: A .json file that `Run.save` or the benchmark's `--json` wrote.

    Returns:
        The `Run`.

    Examples:
        >>> from attnkit import lab
        >>> lab.compare("cpu.simd", seq_len=64, num_runs=1).save("before.json")
        >>> [result.name for result in lab.load("before.json").results]
        ['cpu.simd']
    """
    return Run(*storage.from_json(Path(path)))


def inspect(stage: StageLike, **workload: Any) -> Inspection:
    """Compiles a stage, and shows what the compiler made of it. It launches no kernel, and needs no GPU.

    Args:
        stage: A name, a `Stage` or a file.
        **workload: As for `compare`: `seq_len`, `kv_len`, `head_dim`, `batch_size`, `num_heads`, `kv_heads`, `dtype`,
            `inputs`, `backward`, `options_for`, and options of `attention`. Of several workloads, it compiles for
            the longest that the stage takes.

    Returns:
        An `Inspection`. For a GPU stage that has each kernel's registers, shared memory, spills and occupancy, with the
        PTX and SASS. For a CPU stage it has the assembly.

    Examples:
        >>> from attnkit import lab
        >>> found = lab.inspect("gpu.tiled", seq_len=64, dtype="float32")
        >>> [kernel.name for kernel in found.kernels]
        ['tiled_scores', 'tiled_softmax', 'tiled_output']
    """
    with emulation.where_needed(chosen := loading.resolve(stage)) as note:
        return inspection.inspect(*planning.from_keywords([chosen], **workload).single(), note)


def count(stages: StageLike | Sequence[StageLike], **workload: Any) -> Counts:
    """Runs CUDA stages in the emulator, and counts their sectors, bank conflicts, barriers and FLOPs by line of source.

    Args:
        stages: One or a list, each a name, a `Stage` or a file.
        **workload: As for `compare`: `seq_len`, `kv_len`, `head_dim`, `batch_size`, `num_heads`, `kv_heads`, `dtype`,
            `inputs`, `backward`, `options_for`, and options of `attention`. The emulator is slow, so the default
            is one sequence of 256 tokens, with 2 heads of dimension 64, in float16.

    Returns:
        The `Counts`, which print beside the source.

    Examples:
        Tiles in shared memory save reads of global memory:

        >>> from attnkit import lab
        >>> naive, tiled = (lab.count(name, seq_len=32, dtype="float32") for name in ("gpu.naive", "gpu.tiled"))
        >>> naive.total.sectors > 4 * tiled.total.sectors
        True
    """
    return counting.count(lambda: planning.from_keywords(stages, **workload))


def profile(stage: StageLike, report: FilePath = nsight.REPORT, **workload: Any) -> Profile:
    """Profiles one call under Nsight Compute, and shows its measured memory traffic beside the roofline model's.

    It needs a GPU to itself, and `ncu` with permission to read the counters.

    Args:
        stage: A GPU stage, as a name, a `Stage`, a file or a callable.
        report: Where to keep the report, for `ncu-ui`. It must end in .ncu-rep.
        **workload: As for `compare`: `seq_len`, `kv_len`, `head_dim`, `batch_size`, `num_heads`, `kv_heads`, `dtype`,
            `inputs`, `backward`, `options_for`, and options of `attention`. Of several workloads, it profiles the
            longest that the stage takes.

    Returns:
        A `Profile`.

    Examples:
        >>> from attnkit import lab
        >>> lab.profile("gpu.flash", "flash.ncu-rep", seq_len=1024).report.name  # doctest: +SKIP
        'flash.ncu-rep'
    """
    return nsight.profile(*planning.from_keywords([stage], **workload).single(), Path(report))


def tune(
    stage: StageLike, candidates: Mapping[str, Sequence[int]] | None = None, *, num_runs: int = 5, **workload: Any
) -> Tuning:
    """Autotunes a stage's tile sizes, and saves the fastest that give right results.

    Later calls use them on this device, stage, dtype, head dimension and `causal`, at any length. They are saved in
    `$ATTNKIT_TUNING_FILE`, or else in tuning.json in attnkit's cache folder. Delete that to go back to the defaults.

    Args:
        stage: A name, a `Stage`, a file or a callable, with none of its settings given.
        candidates: The values to try for some settings, such as `{"block_q": [64, 128]}`. The others get usual values.
        num_runs: The rounds of timing for the five fastest.
        **workload: As for `compare`: `seq_len`, `kv_len`, `head_dim`, `batch_size`, `num_heads`, `kv_heads`, `dtype`,
            `inputs`, `options_for` and `causal`. Only plain or causal calls with more than 16 queries are tuned, so
            `backward` and the variants are refused.

    Returns:
        A `Tuning`.

    Examples:
        >>> from attnkit import lab
        >>> tuning = lab.tune("cpu.blocked", {"block_q": [32, 64], "block_kv": [64]}, seq_len=128, num_runs=1)
        >>> list(tuning.best)
        [('float32', 64)]
    """
    return tuner.tune(planning.from_keywords([stage], num_runs, **workload), candidates or {})
