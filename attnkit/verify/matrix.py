"""The cases that a stage is verified on, cut to the limits that it declares, and the search for a smallest one."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from attnkit.core.stage import Stage
from attnkit.custom.base import CustomStage
from attnkit.device import cuda_runtime
from attnkit.gpu.stages import GpuStage
from attnkit.utils.sizes import round_up
from attnkit.verify import cases
from attnkit.verify.cases import INDICES, SHAPES, VARIANTS, Shape

_PLAIN = cases.OPTIONS | {"huge-scores": lambda shape: {"scale": 100.0}}  # past the range of exp, even in float64
_DTYPES = ("float32", "float16", "bfloat16", "float64")
UNEVEN_WARPS = "uneven-warps"  # see cuda_src/tools/uneven_warps.cuh
_OF_GRADIENTS = ("plain", "causal-per-sequence", "huge-scores", "everything", UNEVEN_WARPS, *INDICES)
_ONE_SHAPE = Shape(2, 4, 2, 193, 257, 64, 64)


class Case(NamedTuple):
    shape: Shape
    dtype: str
    option: str
    backward: bool = False

    def options(self) -> dict[str, Any]:
        return {} if self.option == UNEVEN_WARPS else (_PLAIN | VARIANTS | INDICES)[self.option](self.shape)

    @property
    def row(self) -> str:
        return f"{self.option}, backward" if self.backward else self.option

    @property
    def size(self) -> tuple[int, ...]:
        shape = self.shape
        return shape.batch * shape.heads * shape.q_len * shape.kv_len * (shape.dim + shape.v_dim), self.backward


def is_emulated(stage: Stage) -> bool:
    """Then each run gives the same bits, and a race or a stray access raises, so cases need not provoke them."""
    return stage.device == "gpu" and cuda_runtime.is_emulating()


def for_stage(stage: Stage, dtypes: Sequence[str] | None, variants: bool, backward: bool) -> list[Case]:
    declared = stage.declared.dtypes if isinstance(stage, CustomStage) else _DTYPES
    dtypes = dtypes or [dtype for dtype in _DTYPES if dtype in declared]
    shapes = list(dict.fromkeys(fit(stage, shape) for shape in SHAPES))
    found = [Case(shape, dtype, option) for option in _PLAIN for dtype in dtypes for shape in shapes]
    # Each of these is a kernel to compile, so they run in one dtype and on one shape.
    rare = [*VARIANTS] if variants and stage.takes_variants else []
    rare += [*INDICES] if rare and not stage.is_custom and not stage.tuned_settings else []
    rare += [UNEVEN_WARPS] if stage.is_custom and isinstance(stage, GpuStage) and not is_emulated(stage) else []
    dtype = "float16" if stage.device == "gpu" and "float16" in dtypes else dtypes[0]
    found += [Case(fit(stage, _ONE_SHAPE), dtype, option) for option in rare]
    if backward:
        found += [case._replace(backward=True) for case in found if case.option in _OF_GRADIENTS]
    return found


def fit(stage: Stage, shape: Shape) -> Shape:
    if not isinstance(stage, CustomStage):
        return shape
    (q_step, kv_step), dims = stage.length_steps, stage.declared.dims
    shape = shape._replace(q_len=round_up(shape.q_len, q_step), kv_len=round_up(shape.kv_len, kv_step))
    if dims:
        dim = min(dims, key=lambda each: abs(each - shape.dim))
        shape = shape._replace(dim=dim, v_dim=dim)
    return shape._replace(heads=shape.kv_heads) if "grouped_heads" in stage.declared.without else shape


def shrink(stage: Stage, case: Case, fails: Callable[[Case], bool]) -> Case:
    """Bisects each size in turn, until none can be cut."""
    tried: dict[Shape, bool] = {case.shape: True}
    shape, before = case.shape, None
    while shape != before:
        before = shape
        for size, resized in _sizes(stage):
            passing, failing, attempt = 0, size(shape), 1
            while passing + 1 < failing:
                if (smaller := fit(stage, resized(shape, attempt))) not in tried:
                    tried[smaller] = fails(case._replace(shape=smaller))
                if tried[smaller]:
                    shape, failing = smaller, attempt
                else:
                    passing = attempt
                attempt = (passing + failing) // 2
    return case._replace(shape=shape)


def _sizes(stage: Stage) -> Iterator[tuple[Callable[[Shape], int], Callable[[Shape, int], Shape]]]:
    """How to read each size of a shape, and how to set it."""
    yield lambda x: x.batch, lambda x, n: x._replace(batch=n)
    yield lambda x: x.kv_heads, lambda x, n: x._replace(heads=x.heads // x.kv_heads * n, kv_heads=n)
    yield lambda x: x.heads // x.kv_heads, lambda x, n: x._replace(heads=n * x.kv_heads)
    yield lambda x: x.q_len, lambda x, n: x._replace(q_len=n)
    yield lambda x: x.kv_len, lambda x, n: x._replace(kv_len=n)
    if stage.device == "cpu" and not (
        isinstance(stage, CustomStage) and stage.declared.dims
    ):  # a GPU compiles for each dim
        yield lambda x: x.dim, lambda x, n: x._replace(dim=n)
        yield lambda x: x.v_dim, lambda x, n: x._replace(v_dim=n)
