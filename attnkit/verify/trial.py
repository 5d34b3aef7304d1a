"""Run one case, with guard bands round every array, and say what went wrong and where."""

import math
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from attnkit.arguments.call import check_call
from attnkit.arguments.inputs import four_axes
from attnkit.arguments.tracing import traced
from attnkit.autodiff.param_grads import ParamGradients
from attnkit.core.problem import BackwardOperands
from attnkit.core.stage import Stage
from attnkit.custom.base import CustomStage
from attnkit.device import arrays, cuda_runtime
from attnkit.device.formats import DTYPES
from attnkit.dispatch import plans, registry
from attnkit.utils.errors import CompileError, KernelError, UnsupportedError
from attnkit.verify import accuracy, gradients, locating
from attnkit.verify.matrix import UNEVEN_WARPS, Case, is_emulated
from attnkit.verify.rules import Expected, rule

_RUNS = 3
_BAND_ROWS = 256  # a tile's overhang
_PACKAGE = Path(__file__).parents[1]


class Outcome(NamedTuple):
    faults: tuple[str, ...] = ()
    skipped: str | None = None
    is_fatal: bool = False  # the process is gone, or its GPU context may be
    can_shrink: bool = True


class _Guarded:
    """An array between two bands of NaN. A stray read brings NaN in, and a stray write shows in the bands."""

    def __init__(self, device: str, values: np.ndarray, has_bands: bool, around: Any = np.nan) -> None:
        self._band = _BAND_ROWS * values.shape[-1] if has_bands else 0
        self._before = np.empty(values.size + 2 * self._band, values.dtype)
        self._before[...] = around
        self._inside(self._before)[...] = values.ravel()
        self._whole = arrays.library(device).array(self._before)
        self.array = self._inside(self._whole).reshape(values.shape)

    @classmethod
    def for_output(cls, device: str, shape: tuple[int, ...], dtype: np.dtype, has_bands: bool) -> "_Guarded":
        """Every bit is set, which is a NaN that no arithmetic makes."""
        blank = np.full(math.prod(shape) * dtype.itemsize, 255, np.uint8).view(dtype)
        return cls(device, blank.reshape(shape), has_bands, blank[:1])

    def _inside(self, whole: Any) -> Any:
        return whole[self._band : whole.size - self._band]

    def read(self) -> tuple[np.ndarray, np.ndarray, str]:
        """Its values, which of them have changed, and in words any change outside it."""
        now = arrays.to_numpy(self._whole)
        changed = _bits(now) != _bits(self._before)
        before, after = changed[: self._band].sum(), changed[changed.size - self._band :].sum()
        sides = [f"{count} elements {side}" for count, side in ((before, "before it"), (after, "after it")) if count]
        return *(self._inside(x).reshape(self.array.shape) for x in (now, changed)), " and ".join(sides)  # type: ignore[return-value]


def attempt(stage: Stage, case: Case, sanitized: bool, settings: dict[str, int]) -> Outcome:
    try:
        if sanitized and stage.device == "gpu":
            cuda_runtime.cupy().cuda.set_allocator(None)  # a pool, like a band, would hide a stray access from it
        if case.option == UNEVEN_WARPS and isinstance(stage, CustomStage):
            stage = stage.with_uneven_warps()
        return Outcome(tuple(_faults(registry.stage(stage, **settings), case, not (sanitized or is_emulated(stage)))))
    except UnsupportedError as error:
        return Outcome(skipped=str(error).partition(". Stages that can")[0].removeprefix(f"{stage} cannot run: "))
    except KernelError as error:
        return Outcome((str(error),))
    except CompileError as error:
        return Outcome((str(error),), is_fatal=True, can_shrink=False)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if frame.line and not Path(frame.filename).is_relative_to(_PACKAGE)]
        lines = [f"it raised {type(error).__name__}: {error}\n", *traceback.format_list(theirs[:3])]
        return Outcome(("".join(lines).rstrip(),), is_fatal=True)


def _faults(stage: Stage, case: Case, has_bands: bool) -> Iterator[str]:
    options, dtype, device = case.options(), DTYPES[case.dtype], stage.device
    layout, without = options.get("layout", "bhld"), stage.declared.without if isinstance(stage, CustomStage) else ()
    must_repeat = not (case.backward and "deterministic" in without)
    inputs = case.shape.random_inputs(dtype, layout)
    guarded = {name: _Guarded(device, values, has_bands) for name, values in zip("qkv", inputs, strict=True)}
    call = traced(
        check_call(*(x.array for x in guarded.values()), deterministic=case.backward and must_repeat, **options)
    )
    problem, operands = call.problem, call.operands
    if case.backward:
        differentiated = ParamGradients([], call).problem
        backward_plan = plans.find(stage, differentiated, "backward")
    plan = plans.find(stage, problem)
    outputs = {"out": (call.out_shape, dtype)}
    if case.backward or not isinstance(stage, CustomStage) or stage.gives_lse():
        outputs["lse"] = call.rows_shape, problem.acc_dtype

    def blank() -> dict[str, _Guarded]:
        return {name: _Guarded.for_output(device, *kind, has_bands) for name, kind in outputs.items()}

    def forward() -> dict[str, _Guarded]:
        made = blank()
        lse = made["lse"].array if "lse" in made else None
        plan.forward(problem, replace(operands, out=four_axes(made["out"].array, layout), lse=lse))
        return made

    def backward() -> dict[str, _Guarded]:
        made = blank()
        d_out, *targets = (four_axes(x.array, layout) for x in (guarded["d_out"], *made.values()))
        backward_plan.backward(differentiated, operands, BackwardOperands(d_out, None, *targets))
        return made

    if case.backward:
        d_out = np.random.default_rng(7).standard_normal(call.out_shape).astype(dtype)
        guarded["d_out"], (out, lse) = _Guarded(device, d_out, has_bands), forward().values()
        operands = replace(operands, out=four_axes(out.array, layout), lse=lse.array)
        outputs = {f"d_{name}": (x.shape, dtype) for name, x in zip("qkv", inputs, strict=True)}
    run = backward if case.backward else forward
    count = _RUNS if must_repeat and not is_emulated(stage) else 1
    runs = [{name: made.read() for name, made in run().items()} for _ in range(count)]

    for name, each in guarded.items():
        _, changed, outside = each.read()
        if outside or changed.any():
            yield f"it writes to its input {name}" + (f", {outside}" if outside else "")
    tiles = {} if case.backward else plan.configuration(problem, operands)  # a backward pass has tiles of its own
    expect = rule(stage.is_approximate).expect
    expected = gradients.expect(d_out, *inputs, **options).values() if case.backward else expect(*inputs, **options)
    faults = [
        fault
        for name, wanted in zip(outputs, expected, strict=False)
        for fault in _judge(name, [each[name] for each in runs], wanted, layout, tiles)
    ]
    yield from faults
    if faults:
        yield from locating.key_edge(problem.kv_len, tiles)


def _judge(name: str, runs: list[Any], expected: Expected, layout: str, tiles: Mapping[str, Any]) -> Iterator[str]:
    def where(bad: np.ndarray) -> str:
        return locating.describe(bad if name == "lse" else four_axes(bad, layout), tiles)

    values, written, _ = runs[0]
    if outside := next(filter(None, (outside for _, _, outside in runs)), None):
        yield f"it writes outside {name}: {outside}"
    if not written.all():
        yield f"it leaves {name} unwritten {where(~written)}"
    if (differs := np.any([_bits(other) != _bits(values) for other, _, _ in runs], axis=0)).any():
        yield f"{name} changes from run to run {where(differs)}"
    errors = np.where(written, accuracy.errors(values, expected.values), 0)
    if (wrong := ~(errors <= expected.allowed)).any():
        worst = np.unravel_index(np.where(wrong, errors, 0).argmax(), errors.shape)  # the first NaN, if there is one
        found = f"{float(values[worst]):.6g} for {expected.values[worst]:.6g}"
        allowed = np.broadcast_to(expected.allowed, errors.shape)[worst]
        yield f"{name} is wrong {where(wrong)}. The worst is {found}, and the rule allows {allowed:.1e}"
    elif written.all() and not (verdict := expected.judge(values)).passed:
        yield f"{name} has a relative RMS error of {verdict.error:.1%}, and the rule allows {verdict.allowed:.1%}"


def _bits(values: np.ndarray) -> np.ndarray:
    return values.view(f"u{values.itemsize}")
