"""What users' stages share: the limits that they declare, and following edits."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from attnkit.core.kernel import Kernel, Run
from attnkit.core.problem import BackwardOperands, Operands, Problem
from attnkit.core.stage import Stage
from attnkit.custom.declarations import Declarations
from attnkit.custom.source import Source
from attnkit.device.formats import DTYPES
from attnkit.utils.errors import UnsupportedError
from attnkit.utils.printing import printable

DEFAULT_TILE = 64


class Origin(NamedTuple):
    """All that a stage is made from. The last two are as they were last read."""

    name: str
    keywords: tuple[tuple[str, Any], ...]
    path: Path | None = None  # that of the file, or for a string the folder with its headers; None follows no edits
    function: Callable[..., Any] | str | None = None  # or its name in the source
    source: Source | None = None
    backward_source: Source | None = None


@dataclass(frozen=True)
class CustomStage(Stage):
    """A user's stage. loading.py makes a subclass for each edit, with this first among its bases."""

    is_custom = True
    takes_indices: ClassVar[bool] = False
    origin: ClassVar[Origin]
    declared: ClassVar[Declarations]
    reread: ClassVar[Callable[..., Origin]]  # loading.py sets these two to its functions of the same names
    make: ClassVar[Callable[..., "CustomStage"]]

    def current(self) -> Stage:
        latest = self.reread(self.origin)
        return self if latest == self.origin else self.make(latest, self.settings)

    def pinned(self) -> "CustomStage":
        """The stage as it stands now, whatever is edited later."""
        return self.make(self.reread(self.origin)._replace(path=None), self.settings)

    def with_uneven_warps(self) -> "CustomStage":
        """A pinned CUDA stage whose warps are delayed unevenly at each barrier, which brings races out."""
        prelude = '#include "tools/uneven_warps.cuh"'
        forward, backward = (
            x and x._replace(prelude=prelude) for x in (self.origin.source, self.origin.backward_source)
        )
        return self.make(self.origin._replace(source=forward, backward_source=backward), self.settings)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.make, (self.origin, self.settings)

    def __repr__(self) -> str:
        return printable(f"<stage {self}: {self.idea}>")

    @property
    def digest(self) -> str:
        return self.origin.source.digest if self.origin.source else ""

    @property
    def values(self) -> dict[str, int]:
        """The value of every declared setting."""
        return {name: values[0] for name, values in self.declared.settings} | self.settings

    @property
    def length_steps(self) -> tuple[int, int]:
        """What the lengths of the queries and of the keys must be multiples of."""
        if not self.declared.whole_tiles:
            return 1, 1
        return self.values.get("block_q", DEFAULT_TILE), self.values.get("block_kv", DEFAULT_TILE)

    def gives_lse(self) -> bool:
        return "lse" not in self.declared.without

    @abstractmethod
    def own_kernels(self) -> list[Kernel]:
        """The user's forward kernel, and any backward one."""

    def kernels(self) -> list[Kernel]:
        return [_Declared(kernel, self) for kernel in self.own_kernels()]


class _Declared(Kernel):
    """A user's kernel, within the limits that its stage declares."""

    def __init__(self, kernel: Kernel, stage: CustomStage) -> None:
        self.kernel, self._stage, self._declared = kernel, stage, stage.declared
        self.op, self.takes_variants = kernel.op, kernel.takes_variants
        self.dtypes = tuple(DTYPES[name] for name in stage.declared.dtypes if DTYPES[name] in kernel.dtypes)

    def why_unsupported(self, problem: Problem) -> str | None:
        dims = self._declared.dims
        if problem.index_block and not self._stage.takes_indices:
            return "of users' kernels, only a Python function takes indices"
        if dims and not (problem.dim == problem.v_dim and problem.dim in dims):
            return f"dim and v_dim must be equal, and one of {', '.join(map(str, dims))}"
        uses = {"causal": problem.causal, "grouped_heads": problem.group > 1}
        uses["deterministic"] = problem.deterministic and self.op == "backward"
        if missing := [feature for feature in self._declared.without if uses.get(feature)]:
            return f"it is declared without {missing[0]}"
        return self.kernel.why_unsupported(problem)

    def why_not_these_sizes(self, problem: Problem) -> str | None:
        q_step, kv_step = self._stage.length_steps
        if problem.q_len % q_step or problem.kv_len % kv_step:
            return f"it takes whole tiles, of {q_step} queries and {kv_step} keys"
        return self.kernel.why_not_these_sizes(problem)

    def prepare(self, problem: Problem, operands: Operands) -> Operands:
        self._check_operands(operands)
        return self.kernel.prepare(problem, operands)

    def plan(self, problem: Problem) -> Run:
        run = self.kernel.plan(problem)

        def run_backward(problem: Problem, operands: Operands, backward: BackwardOperands) -> None:
            self._check_strides(backward.d_out)
            run(problem, operands, backward)

        return run_backward if self.op == "backward" else run

    def configuration(self, problem: Problem, operands: Operands) -> Mapping[str, object]:
        self._check_operands(operands)
        source = self._stage.origin.source
        return {**self.kernel.configuration(problem, operands), "source": source.name if source else self._stage.name}

    def _check_operands(self, operands: Operands) -> None:
        if operands.lse is not None and not self._stage.gives_lse():
            raise UnsupportedError(f"{self._stage} cannot run: it gives no lse")
        self._check_strides(operands.q, operands.k, operands.v, operands.out)

    def _check_strides(self, *arrays: Any) -> None:
        if "strides" in self._declared.without and not all(x is None or x.flags.c_contiguous for x in arrays):
            raise UnsupportedError(
                f"{self._stage} cannot run: it takes only arrays that are contiguous in the bhld layout"
            )
