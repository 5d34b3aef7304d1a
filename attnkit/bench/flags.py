"""The benchmark's flags, and which of them go together."""

import argparse
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from attnkit.device.formats import DTYPES
from attnkit.lab.nsight import REPORT
from attnkit.lab.planning import DEFAULTS
from attnkit.lab.timing import language_models, rivals
from attnkit.lab.workloads.grids import GRIDS
from attnkit.utils import display
from attnkit.verify.runner import SANITIZERS

SHAPE_FLAGS = ("batch_size", "num_heads", "kv_heads", "seq_len", "kv_len", "head_dim")
OPTION_FLAGS = ("window", "softcap", "dropout", "alibi", "sinks", "bias", "mask", "lengths", "packed", "variant")
FILE_FLAGS = ("output", "plot", "roofline", "json", "csv")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def side(text: str) -> int | None:
    return None if text.lower() == "none" else int(text)


def parser() -> argparse.ArgumentParser:
    description = "Check and time every stage that can run here."
    parser = argparse.ArgumentParser("python -m attnkit.bench", description=description, allow_abbrev=False)

    def flag(name: str, help: str, **options: Any) -> None:
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        if options.get("type") is positive:
            options["metavar"] = "N"
        parser.add_argument(*spellings, help=help, **options)

    def defaults(name: str) -> str:
        cpu, gpu = (" ".join(map(str, getattr(DEFAULTS[device], name))) for device in ("cpu", "gpu"))
        return f"(default: {cpu} on the CPU, {gpu} on the GPU)"

    flag("batch_size", f"sequences {defaults('batch_size')}", type=positive, nargs="+")
    flag("num_heads", f"query heads {defaults('num_heads')}", type=positive, nargs="+")
    flag("kv_heads", "key heads (default: as many)", type=positive, nargs="+")
    flag("seq_len", f"query lengths {defaults('seq_len')}", type=positive, nargs="+")
    flag("kv_len", "key lengths (default: the same)", type=positive, nargs="+")
    flag("head_dim", f"size of a head {defaults('head_dim')}", type=positive, nargs="+")
    flag("dtype", defaults("dtype"), choices=DTYPES, nargs="+")
    flag("causal", "apply the causal mask", action="store_true")
    flag("window", "keys before and after the query, or none for all", type=side, nargs=2, metavar=("LEFT", "RIGHT"))
    flag("softcap", "cap the scores", type=float, metavar="CAP")
    flag("dropout", "drop this share of the weights", type=float, metavar="P")
    flag("alibi", "use ALiBi's usual slopes", action="store_true")
    flag("sinks", "give each head a sink", action="store_true")
    flag("bias", "add a random bias, (heads, q_len, kv_len)", action="store_true")
    flag("mask", "hide a random tenth of the keys, (q_len, kv_len)", action="store_true")
    flag("lengths", "a padded batch of sequences of these lengths", type=positive, nargs="+")
    flag("packed", "packed sequences of these lengths", type=positive, nargs="+")
    flag("variant", "your own mask_mod, score_mod or both", nargs="+", metavar="FILE.py:FUNCTION")
    flag("backward", "time the gradients of q, k and v instead", action="store_true")
    flag("jvp", "time attention_jvp beside the forward pass, on the best stage for each dtype", action="store_true")
    flag("stats", "time attention_stats likewise", action="store_true")
    flag("deterministic", "pass deterministic=True", action="store_true")
    flag("inputs", "use the arrays q, k and v of this file", type=Path, metavar="FILE.npz")
    flag("grid", "run a fixed set of shapes on the best stage for their dtype", choices=GRIDS)
    flag("decode", "run fixed shapes with one query and a long KV cache, likewise", action="store_true")
    flag("device", "(default: all that are here)", choices=("cpu", "gpu", "all"))
    flag("stages", "such as numpy gpu.flash:block_q=64 mine.cu mine.py:f (default: all)", nargs="+", metavar="NAME")
    every_rival = rivals.DEVICES | rivals.IN_8_BITS
    flag("rivals", "also time these, through your own PyTorch (no name: all exact)", nargs="*", choices=every_rival)
    flag("threads", "for cpu.parallel and torch (default: all cores)", type=positive)
    flag("sustained", "time half-second rounds with no rests, at the card's power limit", action="store_true")
    flag("num_runs", "rounds to take the median of (default: 5)", type=positive)
    limit = "seconds past which a lower rung is skipped (default: 2; 60 with --stages) or a --matrix case fails (120)"
    flag("time_limit", limit, type=float, metavar="S")
    flag("verify", "exit with status 1 if a result is wrong", action="store_true")
    flag("output", f"save a bar for each result ({', '.join(display.PLOT_FORMATS)})", type=Path, metavar="PLOT.png")
    flag("plot", "save time, throughput, speed-up and memory against the swept size", type=Path, metavar="PLOT.png")
    flag("roofline", "say what limits each stage, and draw it", type=Path, nargs="?", const=True, metavar="PLOT.png")
    flag("json", "save the results, the hardware and the library versions", type=Path, metavar="FILE")
    flag("csv", "save a row for each result", type=Path, metavar="FILE")
    models = "gpt2", *language_models.CONFIGS
    flag(
        "model", "time a model of these sizes, by default GPT-2's, layers too", nargs="?", const="gpt2", choices=models
    )
    flag("width", "of that GPT-2 (default: 768)", type=positive, nargs="+")
    flag("distributed", "time attention on Dask arrays against a single call", action="store_true")
    flag("workers", "its one-thread processes (default: 1, 2, 4 and so on up to the cores)", type=positive, nargs="+")
    flag("chunk", "its tokens in a chunk (default: 8192 on the CPU, 65536 on the GPU)", type=positive)
    flag("small_calls", "time short calls on new arrays, with each option, beside PyTorch", action="store_true")
    flag("load", "show a saved run, or compare an earlier one with a later", type=Path, nargs="+", metavar="FILE.json")
    flag("copy", "write out a rung's source, or a small CUDA draft, to edit", nargs=2, metavar=("STAGE|draft", "FILE"))
    flag("matrix", "verify the stages on the correctness matrix, in child processes", action="store_true")
    flag("sanitizer", "the same under this tool of compute-sanitizer", choices=SANITIZERS)
    listings = "ptx", "sass", "assembly"
    flag("inspect", "show a stage's registers and occupancy, or its code", nargs="?", const=True, choices=listings)
    flag("count", "count sectors, bank conflicts and barriers by line of source, in the emulator", action="store_true")
    flag("ncu", "profile a stage with Nsight Compute", type=Path, nargs="?", const=Path(REPORT), metavar="R.ncu-rep")
    flag("tune", "find the stages' best tiles, and save them for later calls", action="store_true")
    return parser


def check(flags: argparse.Namespace, jobs: Mapping[str, Sequence[str]]) -> str | None:
    """The job that the flags choose, if any. `jobs` has the other flags that each one reads."""
    flags.matrix |= bool(flags.sanitizer)
    if job := next((name for name in jobs if getattr(flags, name)), None):
        refuse(flags, [name for name in vars(flags) if name not in (job, *jobs[job])], f"--{job}")
        if "stages" in jobs[job] and job not in ("model", "jvp", "stats") and not flags.stages:
            raise ValueError(f"--{job} needs a stage, as in --stages gpu.flash or --stages mine.cu")
    for name, its_job in (("width", "model"), ("workers", "distributed"), ("chunk", "distributed")):
        if getattr(flags, name) and job != its_job:
            raise ValueError(f"--{name} is for --{its_job}")
    if flags.time_limit is not None and not flags.time_limit > 0:
        raise ValueError(f"--time_limit must be above 0, got {flags.time_limit}")
    if len(flags.load or ()) > 2:
        raise ValueError("--load takes one run, or an earlier one and a later one")
    return job


def were_given(flags: argparse.Namespace, names: Iterable[str]) -> list[str]:
    return [name for name in names if getattr(flags, name) is not None and getattr(flags, name) is not False]


def refuse(flags: argparse.Namespace, names: Iterable[str], because: str) -> None:
    """Raises ValueError if any of the named flags was given."""
    if found := were_given(flags, names):
        raise ValueError(f"--{found[0]} cannot be used with {because}")
