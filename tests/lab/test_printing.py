"""Results print whatever the encoding of standard output, and whatever users call their stages."""

import dataclasses
import io
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from rich.console import Console

import attnkit
from attnkit import lab
from attnkit.bench.__main__ import main
from attnkit.lab.results import tables
from attnkit.lab.workloads import specs
from attnkit.verify.cases import Shape

pytestmark = pytest.mark.usefixtures("in_empty_folder", "short_rounds")
SAVED = Path(__file__).parents[1] / "fixtures" / "run_format_1.json"
NAME = "é注意"
encodings = pytest.mark.parametrize(
    ("encoding", "shown"), [("utf-8", NAME), ("cp1252", r"é\u6ce8\u610f"), ("ascii", r"\xe9\u6ce8\u610f")]
)


def printed(monkeypatch, encoding, show):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), encoding, write_through=True))
        show()
    return stream.buffer.getvalue().decode(encoding)


def saved_run(name):
    run = lab.load(SAVED)
    run.results[1].name = name
    return run


def test_our_own_text_is_ascii():
    run = lab.load(SAVED)
    for shown in (run, run.roofline(), run.against(run)):
        assert "-----" in repr(shown)
        assert repr(shown).isascii()


@encodings
@pytest.mark.parametrize("show", [print, lambda x: print([x]), lambda x: Console(width=200).print(x)])
def test_a_users_name(monkeypatch, encoding, shown, show):
    run = saved_run(NAME)
    for result in (run, run.roofline(), run.against(run)):
        assert shown in printed(monkeypatch, encoding, lambda result=result: show(result))


@encodings
def test_a_users_stage(monkeypatch, encoding, shown):
    stage = lab.kernel(lambda q, k, v: v, name=NAME)
    assert printed(monkeypatch, encoding, lambda: print([stage])) == f"[<stage {shown}: your function>]\n"
    x = np.ones((2, 2))
    assert printed(monkeypatch, encoding, lambda: print(attnkit.explain(x, x, x, stage=stage))).startswith(shown)


@encodings
def test_the_command_line(monkeypatch, encoding, shown):
    Path(f"{NAME}.py").write_text("def attend(q, k, v):\n    return v\n")
    timing = f"--stages {NAME}.py:attend --seq_len 20 --num_runs 1 --verify --csv a.csv"
    assert f"WRONG: {shown}.py:attend" in printed(monkeypatch, encoding, lambda: main(timing.split()))
    assert f"\n{NAME}.py:attend," in Path("a.csv").read_text("utf-8")
    assert f"Wrote {shown}.cu" in printed(monkeypatch, encoding, lambda: main(["--copy", "draft", f"{NAME}.cu"]))


def test_a_file_name_that_is_not_utf_8(monkeypatch):
    run = saved_run(os.fsdecode(b"caf\xe9.cu"))
    run.save("a.csv")
    run.plot().save("a.svg")
    texts = printed(monkeypatch, "utf-8", lambda: print(run)), Path("a.csv").read_text(), Path("a.svg").read_text()
    assert all(r"caf\udce9.cu" in text for text in texts)


def test_the_ratios_to_the_fastest_rival_come_worst_first():
    def case(length, **seconds):
        blank = specs.Workload("cpu", np.dtype("float32"), Shape(1, 1, 1, length, length, 8, 8), False).blank_result(
            1, 1
        )
        kinds = {name: "stage" if name == "ours" else "rival" for name in seconds}
        return [dataclasses.replace(blank, name=x, kind=kinds[x], round_seconds=[each]) for x, each in seconds.items()]

    lines = [*map(str, tables.against_rivals([case(16, ours=1, a=3, b=2), case(32, ours=2, a=1, b=4)]))]
    assert lines[-3:] == ["0.50x a: length 32", "2.00x b: length 16", ""]
