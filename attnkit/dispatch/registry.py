"""The one table of stages. Dispatch, the tests and the benchmark all read it."""

import dataclasses
import re

from attnkit.core.kernel import Kernel, Op
from attnkit.core.problem import MAX_SPLIT_QUERIES, Problem
from attnkit.core.stage import Stage
from attnkit.cpu.stages import CpuBlocked, CpuNaive, CpuParallel, CpuSimd
from attnkit.device import cuda_runtime
from attnkit.dispatch import tuning
from attnkit.gpu.stages import GpuFlash, GpuFp8, GpuHopper, GpuMma, GpuNaive, GpuStage, GpuTiled
from attnkit.utils.errors import UnsupportedError

# Slowest first on each device.
LADDER: dict[str, Stage] = {
    rung.name: rung
    for rung in (
        CpuNaive(),
        CpuBlocked(),
        CpuSimd(),
        CpuParallel(),
        GpuNaive(),
        GpuTiled(),
        GpuFlash(),
        GpuMma(),
        GpuHopper(),
        GpuFp8(),
    )
}


def stages() -> list[Stage]:
    """The stages that can run on this machine, slowest first on each device.

    Returns:
        A list of `Stage`. Each has a `name`, a `device` and the `idea` that it adds to the one before.

    Examples:
        >>> import attnkit
        >>> [stage.name for stage in attnkit.stages() if stage.device == "cpu"]
        ['cpu.naive', 'cpu.blocked', 'cpu.simd', 'cpu.parallel']
    """
    return [rung for rung in LADDER.values() if not rung.why_unavailable()]


def stage(name: str | Stage, **settings: int | None) -> Stage:
    """A stage with its tile sizes or threads set, to pass as `attention(..., stage=...)`.

    Args:
        name: A stage's name, which may spell out settings, as in "gpu.flash:block_q=64"; or a `Stage`.
        **settings: Integers, or None to let the stage choose for each call. `block_q` and `block_kv` are the queries
            and keys in a tile, on "cpu.blocked", "cpu.simd", "cpu.parallel", "gpu.flash", "gpu.mma" and "gpu.hopper".
            "cpu.parallel" also has `threads`, and "gpu.tiled" has only `tile`. On "gpu.hopper", `atomics=1` allows a
            faster backward pass whose bits vary. `Stage.allowed` has the values that each can take.

    Returns:
        The `Stage`. Whether this machine can run it is checked when it is used.

    Raises:
        TypeError: The stage has no such setting.
        ValueError: There is no such stage, or a value is not allowed.

    Examples:
        >>> import attnkit
        >>> flash = attnkit.stage("gpu.flash", block_q=64, block_kv=32)
        >>> print(flash)
        gpu.flash:block_q=64,block_kv=32
        >>> flash == attnkit.stage("gpu.flash:block_q=64,block_kv=32")
        True
    """
    if not isinstance(name, (str, Stage)):
        raise TypeError(f"stage must be a name such as 'cpu.simd' or a stage object, got {name!r}")
    if isinstance(name, Stage):
        found = name.current()
    else:
        name, _, spelled = name.partition(":")
        if name not in LADDER:
            raise ValueError(f"there is no stage {name!r}; the stages are {', '.join(LADDER)}")
        found, settings = LADDER[name], {**read_settings(name, spelled), **settings}
    for key in settings:
        if key not in found.allowed:
            raise TypeError(f"{found.name} has no setting {key!r}; it has {', '.join(found.allowed) or 'none'}")
    return dataclasses.replace(found, **settings) if settings else found


def read_settings(name: str, spelled: str) -> dict[str, int]:
    settings: dict[str, int] = {}
    for pair in filter(None, spelled.split(",")):
        if not (match := re.fullmatch(r"\s*(\w+)\s*=\s*(-?\d+)\s*", pair)):
            raise ValueError(f"a stage's settings are written like {name}:block_q=64, got {pair!r}")
        settings.setdefault(match[1], int(match[2]))
    return settings


def fastest_first(device: str) -> list[Stage]:
    """The rungs that a call may get without naming one."""
    return [rung for rung in reversed(LADDER.values()) if rung.device == device and not rung.is_approximate]


def top(device: str) -> Stage:
    """The highest rung that can run here."""
    return next(rung for rung in fastest_first(device) if not rung.why_unavailable())


def decode_kernel(rung: Stage, problem: Problem, op: Op) -> Kernel | None:
    """The kernel to which a forward pass may give its short sequences."""
    may_be_split = problem.device == "gpu" and problem.q_len <= MAX_SPLIT_QUERIES
    may_have_short = problem.few_queries or problem.ragged or may_be_split
    found = may_have_short and op == "forward" and not problem.wants_statistics and rung.kernel_for("decode", problem)
    return found if isinstance(found, Kernel) else None


def refusal(rung: Stage, problem: Problem, op: Op = "forward") -> str | None:
    """Why `rung` cannot take `problem` on this machine, or None if it can. Backward implies forward."""
    found = _kernel(rung, problem, op)
    return found.why_not_these_sizes(problem) if isinstance(found, Kernel) else found


def refused(rung: Stage, reason: str, problem: Problem, op: Op) -> UnsupportedError:
    able = ", ".join(each.name for each in fastest_first(problem.device) if not refusal(each, problem, op))
    lacks_gpu = isinstance(rung, GpuStage) and cuda_runtime.what_is_missing() and not cuda_runtime.is_emulating()
    advice = ". Inside `with attnkit.lab.emulator():` a GPU stage runs on the CPU" if lacks_gpu else ""
    return UnsupportedError(f"{rung} cannot run: {reason}. Stages that can: {able or 'none'}{advice}")


def choose(requested: Stage | None, problem: Problem, op: Op = "forward") -> Stage:
    """The requested stage, which is never replaced, or else the fastest that fits; with any saved tuning.

    It goes by the problem's signature alone.
    """
    reasons = []
    for rung in fastest_first(problem.device) if requested is None else [requested]:
        if isinstance(found := _kernel(rung, problem, op), Kernel):
            tuned = tuning.apply(rung, problem)
            return tuned if tuned is not rung and isinstance(_kernel(tuned, problem, op), Kernel) else rung
        if requested is not None:
            raise refused(rung, found, problem, op)
        reasons.append(found)
    raise UnsupportedError(f"no stage can run: {'; '.join(dict.fromkeys(reasons))}")


def _kernel(rung: Stage, problem: Problem, op: Op) -> Kernel | str:
    if missing := rung.why_unavailable():
        return missing
    if rung.device != problem.device:
        move = "cupy.asarray" if rung.device == "gpu" else "cupy.asnumpy"
        return f"the arrays are on the {problem.device.upper()} ({move} moves them)"
    if op in ("jvp", "stats"):  # these need no forward pass
        return rung.kernel_for(op, problem)
    forward = rung.kernel_for("forward", problem)
    if isinstance(forward, str):
        is_all_decoded = problem.quantized or problem.few_queries
        return (is_all_decoded and decode_kernel(rung, problem, op)) or forward
    if op == "backward" and problem.page_size:
        return "there is no backward pass with page_table"
    return forward if op == "forward" else rung.kernel_for(op, problem)
