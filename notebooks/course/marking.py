"""Mark an exercise. CUDA always runs in the emulator, since that sees races and counts what a GPU would hide."""

import functools
import html
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import attnkit
from attnkit import lab
from attnkit.verify import accuracy
from attnkit.verify.accuracy import Verdict
from course.excerpts import KERNELS, boxed, with_code
from course.exercises import answer, completed

# Runs a stage on some inputs in turn, and gives a description and a verdict for each.
Trials = Callable[[lab.Stage], Iterator[tuple[str, Verdict]]]

_COUNTS = {
    "global_requests": "requests to global memory",
    "global_bytes": "bytes of global memory",
    "sectors": "sectors",
    "shared_requests": "requests to shared memory",
    "bank_conflicts": "bank conflicts",
    "barriers": "barriers",
    "tensor_instructions": "tensor-core instructions",
    "flops": "FLOPs",
}


class Sizes(NamedTuple):
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    causal: bool = False
    scale: float | None = None  # of the scores

    def __str__(self) -> str:
        heads = "1 head" if self.heads == 1 else f"{self.heads} heads"
        heads += f" that share {self.kv_heads} of keys" if self.kv_heads != self.heads else ""
        options = ["causal"] * self.causal + [f"scale {self.scale}"] * (self.scale is not None)
        return ", ".join([f"{self.q_len} queries", f"{self.kv_len} keys", heads, *options])


class Marks:
    """A checklist. It is true if every check has passed."""

    def __init__(self, name: str) -> None:
        self.name, self.checks = name, list[tuple[bool, str, str]]()
        self.counts: lab.Counts | None = None  # of a kernel, by line

    def check(self, passed: Any, text: str, details: str = "") -> "Marks":
        """Adds a line. `details` are shown under it if it has failed."""
        self.checks.append((bool(passed), text, "" if passed else details))
        return self

    def __bool__(self) -> bool:
        return bool(self.checks) and all(passed for passed, _, _ in self.checks)

    def _verdict(self) -> str:
        right = sum(passed for passed, _, _ in self.checks)
        return f"{self.name} {'passes' if self else 'FAILS'}: {right} of {len(self.checks)} checks"

    def __repr__(self) -> str:
        lines = [f"[{'ok' if passed else 'NO'}] {text}\n{details}".rstrip() for passed, text, details in self.checks]
        return "\n".join([self._verdict(), *lines])

    def _repr_html_(self) -> str:
        rows = [
            f"<div>{'&#x2714;' if passed else '&#x2718;'} {with_code(text)}</div>"
            + (boxed([html.escape(details)]) if details else "")
            for passed, text, details in self.checks
        ]
        style = f"padding:4px 10px;border-left:5px solid {'#2e8b57' if self else '#c0392b'}"
        return f'<div style="{style}"><b>{html.escape(self._verdict())}</b>{"".join(rows)}</div>'


def mark(
    file: str,
    code: str,
    *,
    at_most: Sequence[str] = (),
    exactly: Sequence[str] = (),
    sizes: Sequence[Sizes] = (),
    trials: Trials | None = None,
    **declarations: Any,
) -> Marks:
    """Runs a kernel of notebooks/kernels with `code` in its gap, and checks for races, the result and some counts.

    `at_most` and `exactly` name fields of `lab.Count`, which are held against those of our own answer. The kernel must
    give plain attention at the `sizes`, or pass the `trials`. By default the sizes follow from its declarations,
    which further keywords override.
    """
    marks, trials = Marks(file), trials or _PlainAttention(tuple(sizes))
    try:
        verdicts, marks.counts = _run(file, code, trials, **declarations)
    except attnkit.CompileError as error:
        return marks.check(False, "It does not compile.", _without_folder(error, file))
    except (attnkit.KernelError, attnkit.UnsupportedError) as error:
        return marks.check(False, "The emulator stopped it.", _without_folder(error, file))
    marks.check(True, "No race, deadlock or stray access.")
    for case, verdict in verdicts:
        details = f"It is off by {verdict.error:.2g}, and rounding explains {verdict.allowed:.2g}."
        if np.isnan(verdict.error):
            details = "It holds NaN, which comes from an overflow, from 0 / 0, or from memory that nobody wrote."
        marks.check(verdict.passed, f"The result is {'right' if verdict.passed else 'wrong'} for {case}.", details)
    for name in (*at_most, *exactly) if marks else ():
        _, ours = _run(file, answer(file), trials, **declarations)
        found, wanted = getattr(marks.counts.total, name), getattr(ours.total, name)
        goal = f"{wanted:,}" if name in exactly or not wanted else f"at most {wanted:,}"
        passed = found == wanted if name in exactly else found <= wanted
        marks.check(passed, f"{found:,} {_COUNTS[name]}. The goal is {goal}.")
    return marks


def _without_folder(error: Exception, file: str) -> str:
    """Its message, less the temporary folder in which the kernel was compiled."""
    return re.sub(rf"[^\s\"]*/(?={re.escape(file)})", "", str(error))


@functools.lru_cache(64)
def _run(file: str, code: str, trials: Trials, **declarations: Any) -> tuple[list[tuple[str, Verdict]], lab.Counts]:
    with tempfile.TemporaryDirectory() as folder, lab.emulator(count=True) as gpu:
        for header in KERNELS.glob("*.cuh"):
            shutil.copy(header, folder)
        (path := Path(folder, file)).write_text(completed(file, code), "utf-8")
        return list(trials(lab.kernel(path, **declarations))), gpu.counts


@dataclass(frozen=True)
class _PlainAttention:
    """The usual trials: normal random inputs, held to the accuracy rule."""

    sizes: tuple[Sizes, ...]

    def __call__(self, stage: Any) -> Iterator[tuple[str, Verdict]]:
        dtype, dim = stage.declared.dtypes[0], (*stage.declared.dims, 64)[0]
        for sizes in self.sizes or _usual_sizes(stage):
            generator, of_keys = np.random.default_rng(0), (sizes.kv_heads, sizes.kv_len)
            shapes = (sizes.heads, sizes.q_len), of_keys, of_keys
            q, k, v = (generator.standard_normal((1, *shape, dim)).astype(dtype) for shape in shapes)
            options: dict[str, Any] = {"causal": sizes.causal, "scale": sizes.scale}
            out = attnkit.attention(q, k, v, stage=stage, **options)
            yield str(sizes), accuracy.expect(q, k, v, **options)[0].judge(out)


def _usual_sizes(stage: Any) -> list[Sizes]:
    """Several tiles each way. Then few, with scores so large that `exp` overflows unless the maximum is right."""
    (q_step, kv_step), without = stage.length_steps, stage.declared.without
    is_whole = stage.declared.whole_tiles
    many = Sizes(1, 1, 2 * q_step, 4 * kv_step) if is_whole else Sizes(1, 1, 128, 128)
    few = Sizes(1, 1, q_step, kv_step) if is_whole else Sizes(1, 1, 37, 75)
    sizes = [many, few._replace(heads=2, kv_heads=2 if "grouped_heads" in without else 1, scale=4.0)]
    return sizes if "causal" in without else [*sizes, many._replace(causal=True), few._replace(causal=True)]
