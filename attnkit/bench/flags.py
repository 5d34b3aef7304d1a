"""The benchmark's command line, turned into workloads and contenders."""

import argparse
import dataclasses
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from attnkit import cuda_runtime, registry
from attnkit.arrays import DTYPES
from attnkit.bench import baselines, contenders, extras, rivals, workloads
from attnkit.bench.contenders import Contender
from attnkit.bench.extras import Extras
from attnkit.bench.grids import DECODE, GRIDS
from attnkit.bench.workloads import Workload
from attnkit.cpu.stages import CpuParallel
from attnkit.verify.cases import Shape

PLOT_FORMATS = (".png", ".svg", ".pdf")
_SHAPE_FLAGS = ("batch_size", "num_heads", "kv_heads", "seq_len", "kv_len", "head_dim")
_OPTION_FLAGS = ("window", "softcap", "dropout", "alibi", "sinks", "bias", "mask", "lengths", "packed", "variant")


class _Defaults(NamedTuple):
    batch_size: int
    num_heads: int
    seq_len: tuple[int, ...]
    head_dim: int
    dtype: tuple[str, ...]


_DEFAULTS = {
    "cpu": _Defaults(1, 8, (512, 2048), 64, ("float32",)),
    "gpu": _Defaults(4, 16, (1024, 4096), 128, ("bfloat16", "float32")),
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def side(text: str) -> int | None:
    return None if text.lower() == "none" else int(text)


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m attnkit.bench",
        description="Check and time every stage that can run here.",
        allow_abbrev=False,
    )

    def flag(name: str, help: str, **options: Any) -> None:
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        if options.get("type") is positive:
            options["metavar"] = "N"
        parser.add_argument(*spellings, help=help, **options)

    def defaults(name: str) -> str:
        cpu, gpu = (" ".join(map(str, np.ravel(getattr(_DEFAULTS[device], name)))) for device in ("cpu", "gpu"))
        return f"(default: {cpu} on the CPU, {gpu} on the GPU)"

    flag("batch_size", f"sequences {defaults('batch_size')}", type=positive)
    flag("num_heads", f"query heads {defaults('num_heads')}", type=positive)
    flag("kv_heads", "key heads (default: as many)", type=positive)
    flag("seq_len", f"query lengths {defaults('seq_len')}", type=positive, nargs="+")
    flag("kv_len", "key length (default: the same)", type=positive)
    flag("head_dim", f"size of a head {defaults('head_dim')}", type=positive)
    flag("dtype", defaults("dtype"), choices=DTYPES)
    flag("causal", "apply the causal mask", action="store_true")
    flag(
        "window",
        "keys before and after the query; none for an open side",
        type=side,
        nargs=2,
        metavar=("LEFT", "RIGHT"),
    )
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
    flag("deterministic", "pass deterministic=True", action="store_true")
    flag("inputs", "use the arrays q, k and v of this file", type=Path, metavar="FILE.npz")
    flag("grid", "run a fixed set of shapes on the top stage", choices=GRIDS)
    flag("decode", "run fixed shapes with one query and a long cache on the top stages", action="store_true")
    flag("device", "(default: all that are here)", choices=("cpu", "gpu", "all"))
    flag("stages", "such as numpy cpu.simd gpu.flash:block_q=64 (default: all)", nargs="+", metavar="NAME")
    flag("rivals", "also time these, through your own PyTorch (no name: all)", nargs="*", choices=rivals.DEVICES)
    flag("threads", "for cpu.parallel and torch (default: all cores)", type=positive)
    flag("num_runs", "rounds to take the median of (default: 5)", type=positive, default=5)
    flag(
        "time_limit",
        "skip a lower rung past this many seconds a call (default: 2; 60 with --stages)",
        type=float,
        metavar="S",
    )
    flag("verify", "exit with status 1 if a result is wrong", action="store_true")
    flag("output", f"save a plot ({', '.join(PLOT_FORMATS)})", type=Path, metavar="PLOT.png")
    flag("json", "save the results, the hardware and the library versions", type=Path, metavar="FILE")
    return parser


class Plan(NamedTuple):
    devices: list[str]
    workloads: list[Workload]
    contenders: list[Contender]
    threads: int
    time_limit: float


def plan(flags: argparse.Namespace) -> Plan:
    """Raises ValueError or TypeError for all that can be known to be wrong before the run."""
    _check_files(flags)
    if flags.time_limit is not None and not flags.time_limit > 0:
        raise ValueError(f"--time_limit must be above 0, got {flags.time_limit}")
    if flags.rivals is not None:
        rivals.import_first()
    threads = CpuParallel(threads=flags.threads).most_threads()
    # A comma parts two names, unless a setting follows it.
    names = [name for word in flags.stages or () for name in re.split(r",(?!\s*\w+\s*=)", word) if name]
    named = [_contender(name.strip(), flags.threads) for name in names]
    devices = _devices(flags, named)
    options = _extras(flags)
    chosen = [
        workload._replace(backward=flags.backward, extras=workload.extras._replace(deterministic=flags.deterministic))
        for device in devices
        for workload in _workloads(flags, device, options)
    ]
    for workload in chosen:
        workload.check()

    entrants = named or [
        _contender(name, flags.threads) for name in _default_names(devices, flags.grid or flags.decode)
    ]
    if flags.decode and "cpu" in devices:
        entrants.insert(0, contenders.reader(threads))
    if flags.rivals is not None:
        rival_names = flags.rivals or [name for name, device in rivals.DEVICES.items() if device in devices]
        entrants += [contenders.rival(name, threads) for name in rival_names]
    for entrant in entrants:
        if entrant.device not in devices:
            raise ValueError(f"{entrant.name} runs on the {entrant.device.upper()}, which this run does not use")
    entrants = list({entrant.name: entrant for entrant in entrants}.values())
    chosen = [workload for workload in chosen if any(entrant.enters(workload) for entrant in entrants)]
    return Plan(devices, chosen, entrants, threads, flags.time_limit or (60 if named else 2))


def _check_files(flags: argparse.Namespace) -> None:
    if flags.output and flags.output.suffix.lower() not in PLOT_FORMATS:
        raise ValueError(f"--output must end in one of {', '.join(PLOT_FORMATS)}, got {flags.output}")
    for path in filter(None, (flags.output, flags.json)):
        if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise ValueError(f"cannot write {path}: it must name a file in a folder that exists and is writable")
    paths = [path.resolve() for path in (flags.inputs, flags.output, flags.json) if path]
    if len(set(paths)) < len(paths):
        raise ValueError("--inputs, --output and --json must name different files")


def _devices(flags: argparse.Namespace, named: list[Contender]) -> list[str]:
    of_grid = flags.grid and GRIDS[flags.grid][0].device
    missing = None if "cpu" in (of_grid, flags.device) else cuda_runtime.what_is_missing()
    if flags.grid and flags.device not in (None, "all", of_grid):
        raise ValueError(f"--grid {flags.grid} does not run on --device {flags.device}")
    if only := of_grid or (flags.device != "all" and flags.device):
        devices = [only]
    else:
        devices = sorted({entrant.device for entrant in named}) or (["cpu"] if missing else ["cpu", "gpu"])
    if "gpu" in devices and missing:
        raise ValueError(missing)
    return devices


def _default_names(devices: list[str], only_the_top: bool) -> list[str]:
    if only_the_top:
        return [next(x.name for x in registry.fastest_first(device) if not x.why_unavailable()) for device in devices]
    stages = [name for name, stage in registry.LADDER.items() if stage.device in devices]
    return [baselines.NAMES[device] for device in devices] + stages


def _contender(name: str, threads: int | None) -> Contender:
    for device, baseline_name in baselines.NAMES.items():
        if name == baseline_name:
            return contenders.baseline(device)
    stage = registry.stage(name)
    if isinstance(stage, CpuParallel) and stage.threads is None:
        stage = dataclasses.replace(stage, threads=threads)
    return contenders.from_stage(stage)


def _extras(flags: argparse.Namespace) -> Extras:
    functions = tuple(map(extras.load_function, flags.variant or ()))
    if len({function.option for function in functions}) < len(functions):
        raise ValueError("--variant takes at most one mask_mod and one score_mod")
    if flags.packed:
        _refuse(flags, ("lengths",), "--packed")
    as_given = {name: getattr(flags, name) for name in ("softcap", "dropout", "alibi", "sinks", "bias", "mask")}
    lengths = flags.packed or flags.lengths
    return Extras(
        window=flags.window and tuple(flags.window),
        lengths=lengths and tuple(lengths),
        packed=bool(flags.packed),
        functions=functions,
        **as_given,
    )


def _workloads(flags: argparse.Namespace, device: str, chosen: Extras) -> list[Workload]:
    dtype = DTYPES.get(flags.dtype)
    if flags.decode:
        _refuse(flags, (*_SHAPE_FLAGS, "lengths", "packed", "inputs", "grid", "backward"), "--decode")
        return [
            cell._replace(dtype=cell.dtype if dtype is None else dtype, causal=flags.causal, extras=chosen)
            for cell in DECODE[device]
            if not (flags.dtype == "float64" and cell.cached and cell.cached.quantized)
        ]
    if flags.grid:
        _refuse(flags, (*_SHAPE_FLAGS, *_OPTION_FLAGS, "causal", "inputs"), "--grid")
        return [cell if dtype is None else cell._replace(dtype=dtype) for cell in GRIDS[flags.grid]]
    if flags.inputs:
        _refuse(flags, (*_SHAPE_FLAGS, "lengths", "packed"), "--inputs")
        shape, saved = workloads.load(flags.inputs)
        return [Workload(device, saved[0].dtype if dtype is None else dtype, shape, flags.causal, chosen, saved)]
    given = {name: getattr(flags, name) for name in _Defaults._fields if getattr(flags, name)}
    batch, heads, lengths, dim, dtype_names = _DEFAULTS[device]._replace(**given)
    if chosen.lengths:
        _refuse(flags, ("batch_size", "seq_len", "kv_len"), "--packed" if chosen.packed else "--lengths")
        batch, lengths = (1, (sum(chosen.lengths),)) if chosen.packed else (len(chosen.lengths), (max(chosen.lengths),))
    shapes = [Shape(batch, heads, flags.kv_heads or heads, n, flags.kv_len or n, dim, dim) for n in lengths]
    dtypes = [DTYPES[name] for name in dtype_names] if dtype is None else [dtype]
    return [Workload(device, each, shape, flags.causal, chosen) for each in dtypes for shape in shapes]


def _refuse(flags: argparse.Namespace, names: tuple[str, ...], because: str) -> None:
    for name in names:
        if getattr(flags, name) is not None and getattr(flags, name) is not False:
            raise ValueError(f"--{name} cannot be used with {because}, which decides it")
