"""The benchmark's flags, as a request to the planner."""

import argparse
import dataclasses
import functools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from attnkit.bench.flags import OPTION_FLAGS, SHAPE_FLAGS, refuse
from attnkit.core.kernel import Op
from attnkit.dispatch import registry
from attnkit.lab import planning
from attnkit.lab.timing import implementations, rivals
from attnkit.lab.timing.sweep import Sweep
from attnkit.lab.workloads import extras, specs
from attnkit.lab.workloads.extras import NO_EXTRAS, Extras
from attnkit.lab.workloads.grids import DECODE, GRIDS
from attnkit.verify.cases import Shape


def plan(flags: argparse.Namespace) -> Sweep:
    impls = named_stages(flags)
    of_grid, time_limit = flags.grid and GRIDS[flags.grid][0].device, flags.time_limit or (60 if impls else 2)
    if of_grid and flags.device not in (None, "all", of_grid):
        raise ValueError(f"--grid {flags.grid} does not run on --device {flags.device}")
    devices = planning.choose_devices(of_grid or flags.device, impls)
    on_top_stages = not impls and (flags.grid or flags.decode or flags.jvp or flags.stats)
    names = [] if impls or on_top_stages else _every_name(devices)
    if flags.grid == "fp8" and not impls:
        names.append("gpu.fp8")
    if flags.rivals is not None:
        names += flags.rivals or [name for name, device in rivals.DEVICES.items() if device in devices]
    impls += [implementations.named(name, flags.threads) for name in names]
    sweep = planning.plan(request(flags), impls, devices, flags.threads, flags.num_runs or 5, time_limit)
    first = [implementations.reader(flags.threads)] if flags.decode and "cpu" in devices else []
    if on_top_stages:
        first += implementations.top_stages(sweep.workloads, op(flags), flags.threads)
    return dataclasses.replace(sweep, implementations=first + sweep.implementations)


def op(flags: argparse.Namespace) -> Op:
    return "jvp" if flags.jvp else "stats" if flags.stats else "backward" if flags.backward else "forward"


def named_stages(flags: argparse.Namespace) -> list[implementations.Implementation]:
    return [implementations.named(name, flags.threads) for name in stage_names(flags)]


def stage_names(flags: argparse.Namespace) -> list[str]:
    """The names in `--stages`. A comma separates two, unless a setting follows it."""
    return [name.strip() for word in flags.stages or () for name in re.split(r",(?!\s*\w+\s*=)", word) if name]


def given_sizes(flags: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(flags, name) for name in names if getattr(flags, name)}


def _every_name(devices: list[str]) -> list[str]:
    stages = [name for name, stage in registry.LADDER.items() if stage.device in devices]
    return [name for name, device in implementations.BASELINES.items() if device in devices] + stages


def request(flags: argparse.Namespace) -> planning.Request:
    functions = list(map(extras.load_function, flags.variant or ()))
    if len({option for _, option, _ in functions}) < len(functions):
        raise ValueError("--variant takes at most one mask_mod and one score_mod")
    extras_for = functools.partial(_extras, flags, functions)
    sizes, inputs, grid = given_sizes(flags, planning.Sizes._fields), None, None
    if flags.decode:
        refuse(flags, (*SHAPE_FLAGS, "lengths", "packed", "inputs", "grid", "backward"), "--decode, which decides it")
        grid = [x._replace(causal=flags.causal, extras=extras_for(x.shape)) for x in (*DECODE["cpu"], *DECODE["gpu"])]
    elif flags.grid:
        refuse(flags, (*SHAPE_FLAGS, *OPTION_FLAGS, "causal", "inputs"), "--grid, which decides it")
        grid = [x._replace(extras=extras_for(x.shape, x.extras)) for x in GRIDS[flags.grid]]
    elif flags.inputs:
        refuse(flags, (*SHAPE_FLAGS, "lengths", "packed"), "--inputs, which decides it")
        inputs = specs.load(flags.inputs)
    elif flags.packed:
        refuse(flags, ("batch_size", "seq_len", "kv_len", "lengths"), "--packed, which decides it")
        sizes |= {"batch_size": [1], "seq_len": [sum(flags.packed)]}
    elif flags.lengths:
        refuse(flags, ("batch_size", "seq_len", "kv_len"), "--lengths, which decides it")
        sizes |= {"batch_size": [len(flags.lengths)], "seq_len": [max(flags.lengths)]}
    return planning.Request(sizes, extras_for, flags.causal, flags.backward, flags.sustained, inputs, grid)


def _extras(flags: argparse.Namespace, functions: list[Any], shape: Shape, found: Extras = NO_EXTRAS) -> Extras:
    """Adds the options that the flags ask for."""
    if flags.window:
        found = found.plus("window {} to {}".format(*flags.window), window=tuple(flags.window))
    if flags.softcap is not None:
        found = found.plus(f"softcap {flags.softcap:g}", softcap=flags.softcap)
    if flags.dropout is not None:
        found = found.plus(f"dropout {flags.dropout:g}", dropout=flags.dropout, seed=0)
    if flags.alibi:
        found = found.plus("alibi", alibi_slopes=extras.alibi_slopes(shape.heads))
    if flags.sinks:
        found = found.plus(sinks=np.zeros(shape.heads, np.float32))
    if flags.bias:
        found = found.plus("bias")._replace(bias=True)
    if flags.mask:
        found = found.plus("mask")._replace(mask=True)
    if flags.deterministic:
        found = found.plus("deterministic", deterministic=True)
    if flags.packed:
        found = found.packed(flags.packed)
    if flags.lengths:
        label, lengths = f"padded lengths {' '.join(map(str, flags.lengths))}", np.array(flags.lengths)
        found = found.plus(label, q_lengths=lengths, kv_lengths=lengths)
    for name, option, function in functions:
        found = found.plus(name, **{option: function})
    return found
