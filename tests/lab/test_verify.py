"""`lab.verify` on stages with planted faults."""

import ctypes
import itertools
import re
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from support.asserts import require
from support.inputs import on
from support.processes import edit

import attnkit
from attnkit import lab
from attnkit.bench.__main__ import main
from attnkit.dispatch import registry
from attnkit.verify import locating, matrix, runner
from attnkit.verify.cases import Shape

pytestmark = pytest.mark.usefixtures("in_empty_folder")


@pytest.fixture(autouse=True)
def few_shapes(monkeypatch):
    monkeypatch.setattr(matrix, "SHAPES", [Shape(1, 1, 1, 1, 1, 8, 8), Shape(2, 4, 2, 130, 150, 8, 8)])
    monkeypatch.setattr(runner, "_MAX_CHILDREN", 2)


def planted(fault):
    """A stage that is right but for that fault."""
    calls = itertools.count()

    def attend(q, k, v, scale, causal, block_q, block_kv):
        q_len, kv_len = q.shape[2], k.shape[2]
        scores = scale * (q.astype(float) @ k.astype(float).mT)
        if causal:
            scores[..., ~np.tri(q_len, kv_len, kv_len - q_len + (fault == "mask"), bool)] = -np.inf
        if fault == "last tile" and kv_len > block_kv:
            scores[..., kv_len // block_kv * block_kv :] = -np.inf
        row_max = scores.max(-1, keepdims=True, initial=-1e30)
        weights = np.exp(scores.astype(q.dtype) if fault == "no maximum" else scores - row_max)
        out = weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1e-300)
        if fault == "unsteady":
            out[..., 32:33, 5:6] += 1e-6 * (next(calls) % 2)
        elif fault == "input":
            k[0, 0, 0, 0] = 5
        elif q_len > 20 and fault == "crash":
            ctypes.string_at(8)
        elif q_len > 20 and fault == "deadlock":
            threading.Event().wait()
        elif q_len > 20 and fault == "exception":
            raise KeyError("[red]oops")
        return out

    settings = {"block_q": 32, "block_kv": 64}
    return lab.kernel(attend, name="mine", dtypes="float32", without="grouped_heads", settings=settings)


def failure_of(stage, **options):
    report = lab.verify(stage, **options)
    assert not report
    with pytest.raises(AssertionError, match="Smallest failure"):
        report.assert_passed()
    return report.failure, "\n".join(report.failure.faults)


def test_a_right_stage_passes():
    report = lab.verify(planted(None))
    report.assert_passed()
    assert (report.passed, bool(report), report.failure) == (True, True, None)
    assert repr(report).startswith("mine passes: right in 13 cases\n")
    assert "Not checked, as it brings no backward pass: plain (backward)," in report._repr_html_()


def test_a_stage_that_takes_no_case_does_not_pass():
    report = lab.verify(planted(None), dtype="float16")
    assert not report.passed
    assert "NO CASE" in repr(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "case", "lengths", "text"),
    [
        ("no maximum", "huge-scores", (1, 1), "out is wrong in 1 of 1 elements"),
        ("mask", "causal", (2, 1), "out is wrong in 1 of 2 elements: row 0, column 0"),
        ("last tile", "plain", (1, 65), "the keys make 1 whole and a last one of 1"),
        (
            "unsteady",
            "plain",
            (33, 1),
            "from run to run in 1 of 198 elements: row 32, column 5 (in the last tile of 32",
        ),
        ("input", "plain", (1, 1), "it writes to its input k"),
    ],
)
def test_planted_faults_shrink_to_their_cause(fault, case, lengths, text):
    failure, faults = failure_of(planted(fault))
    assert (failure.case, failure.shape[:5]) == (case, (1, 1, 1, *lengths))
    assert text in faults


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "text"), [("crash", "SIGSEGV"), ("deadlock", "may be deadlocked"), ("exception", "KeyError: '[red]oops'")]
)
def test_this_process_outlives_the_stage(fault, text, monkeypatch):
    monkeypatch.setattr(matrix, "SHAPES", [Shape(1, 1, 1, 21, 1, 1, 1)])
    failure, faults = failure_of(planted(fault), time_limit=3)
    assert text in faults
    assert failure.shape.q_len == 21


@pytest.mark.slow
def test_unwritten_and_stray_output_of_a_cpu_copy():
    stage = lab.copy("cpu.simd", "mine.py")
    edit(Path("mine.py"), "q_row + i, min(lanes, rows - i)", "q_row + i + 1, min(lanes, rows - i)")
    _, faults = failure_of(stage, dtype="float32", variants=False)
    assert "it writes outside out: 1 elements after it" in faults
    assert "it leaves out unwritten in 1 of 1 elements: row 0, column 0" in faults


@pytest.mark.slow
def test_a_wrong_gradient():
    def attend(q, k, v, **options):
        return attnkit.attention(q, k, v, stage="cpu.naive", **options)

    def backward(d_out, q, k, v, out, lse, **options):
        found = attnkit.attention_backward(d_out, q, k, v, out, lse, stage="cpu.naive", **options)
        return found.q, found.k, found.v * 1.001

    failure, faults = failure_of(lab.kernel(attend, backward=backward), dtype="float32", variants=False)
    assert failure.case == "plain, backward"
    assert faults.startswith("d_v is wrong")


def test_cases_are_cut_to_the_declared_limits():
    stage = lab.kernel(lambda q, k, v: q, dims=[16], whole_tiles=True, without="grouped_heads", dtypes="float16")
    cases = matrix.for_stage(stage, None, False, False)
    assert {(case.shape, case.dtype) for case in cases} == {
        (Shape(1, 1, 1, 64, 64, 16, 16), "float16"),
        (Shape(2, 2, 2, 192, 192, 16, 16), "float16"),
    }


@pytest.mark.parametrize(
    ("rows", "text"),
    [
        ([63, 127], "rows 63 and 127, all 4 columns (the last row of a tile of 64 queries)"),
        ([70, 71, 72], "rows 70 to 72, all 4 columns (from row 6 of tile 1, in tiles of 64 queries)"),
    ],
)
def test_tile_edges(rows, text):
    bad = np.zeros((1, 2, 130, 4), bool)
    bad[0, 1, rows] = True
    assert locating.describe(bad, {"block_q": 64}).endswith(f"elements: head 1, {text}")


@pytest.mark.slow
def test_from_the_command_line(capsys):
    assert main(["--copy", "cpu.naive", "mine.py"]) == 0
    assert main(["--stages", "mine.py", "--matrix", "--dtype", "float32"]) == 0
    edit(Path("mine.py"), "j <= i + diagonal else", "j < i + diagonal else")
    assert main(["--stages", "mine.py", "--matrix", "--dtype", "float32"]) == 1
    assert "Smallest failure: causal in float32" in capsys.readouterr().out


FIRST_BARRIER = "__syncthreads();  // the tiles are whole"


@pytest.fixture
def draft():
    stage = lab.copy("draft", "mine.cu")
    edit(Path("mine.cu"), '"float32", "float16", "bfloat16"', '"float32"', "[64, 32, 128]", "[64]")
    return stage


@pytest.mark.gpu
def test_the_draft_passes(draft):
    report = lab.verify(draft)
    report.assert_passed()
    assert "Not checked" not in repr(report)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpu.tiled", "gpu.hopper"])
def test_built_in_stages_pass(name):
    require(registry.stage(name))
    lab.verify(name, dtype="float16", variants=False).assert_passed()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("old", "new", "text"),
    [
        ("fmax(row_max, score)", "0", "out is wrong"),
        ("j <= query + mine.diagonal", "j < query + mine.diagonal", "out is wrong in 64 of 64 elements"),
        ("first < kv_end;", "first + BLOCK_KV <= max(kv_end, BLOCK_KV);", "1 whole and a last one of 1"),
        (FIRST_BARRIER, "", "out (changes from run to run|is wrong)"),
        ("__syncthreads();  // the tiles may be overwritten", "", "out (changes from run to run|is wrong)"),
        ("if (query >= p.q_len) return;", "", "it writes outside out: 4032 elements after it"),
        ("d < V_DIM; ++d) result", "d < V_DIM - 1; ++d) result", "leaves out unwritten in 1 of 64.*column 63"),
        ("result(query, d) =", "(result.data + (1ll << 40))[d] =", "ILLEGAL_ADDRESS|IllegalAddress"),
        (FIRST_BARRIER, "while (*(volatile const Element*)q.data != 12345) {}", "may be deadlocked"),
        ("Sum dot = 0;", "Sum dot = oops;", r"mine\.cu\(\d+\): error"),
    ],
    ids=[
        "no maximum",
        "mask",
        "last tile",
        "barrier",
        "other barrier",
        "overhang",
        "unwritten",
        "address",
        "deadlock",
        "compile",
    ],
)
def test_planted_faults_in_cuda(draft, old, new, text):
    edit(Path("mine.cu"), old, new)
    _, faults = failure_of(draft, backward=False, time_limit=15 if "deadlock" in text else 120)
    assert re.search(text, faults), faults
    assert on("gpu", np.arange(4))[0].sum() == 6


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="compute-sanitizer is not on the PATH")
@pytest.mark.parametrize(
    ("tool", "old", "new", "text"),
    [
        ("memcheck", "", "", None),
        ("memcheck", "query < p.q_len ? Sum(q(query, d)) : 0", "q(query, d)", "Invalid __global__ read"),
        ("racecheck", FIRST_BARRIER, "", "Race reported"),
    ],
)
def test_under_the_sanitizer(draft, tool, old, new, text, monkeypatch):
    monkeypatch.setattr(matrix, "SHAPES", [Shape(1, 1, 1, 1, 1, 64, 64)])
    edit(Path("mine.cu"), old, new)
    report = lab.verify(draft, backward=False, sanitizer=tool)
    if text is None:
        report.assert_passed()
    else:
        assert text in report.failure.faults[0], report
        assert "mine.cu" in report.failure.faults[0]
