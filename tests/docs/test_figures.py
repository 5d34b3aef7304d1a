"""scripts/figures.py: the committed tables are those of the saved runs."""

import importlib
import re
from dataclasses import replace
from pathlib import Path

import pytest

from attnkit import lab

ROOT = Path(__file__).parents[2]


@pytest.fixture
def script(monkeypatch):
    """Imports a module of scripts/ by its name."""
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module


@pytest.mark.parametrize("page", ["README.md", "docs/performance.md"])
def test_the_tables_are_those_of_the_saved_runs(script, page):
    text = (ROOT / page).read_text("utf-8")
    assert script("figures").with_tables(text) == text, "run python scripts/figures.py"


def test_each_table_is_shown_once(script):
    figures = script("figures")
    text = "".join(page.read_text("utf-8") for page in figures.PAGES)
    assert sorted(re.findall(r"<!-- figures: (.*) -->", text)) == sorted(figures.TABLES)
    assert text.count("<!-- end -->") == len(figures.TABLES)


@pytest.mark.parametrize("error", [1.0, float("nan")])
def test_a_wrong_result_is_refused(script, monkeypatch, tmp_path, error):
    run = lab.load(ROOT / "docs" / "runs" / "gpu" / "ladder.json")
    run.results[0].error = error
    run.save(tmp_path / "faulty.json")
    monkeypatch.setattr(script("saved_runs"), "FOLDER", tmp_path)
    with pytest.raises(ValueError, match="the run faulty has a wrong result: numpy on float32"):
        script("saved_runs").load("faulty")


def test_our_adapter_is_no_rival(script):
    case = script("saved_runs").cases("gpu/forward")[0]
    (adapter,) = (result for result in case if result.name == "adapter.gpu")
    (cudnn,) = (result for result in case if result.name == "cudnn")
    assert script("table_shapes").fastest_rival([replace(adapter, round_seconds=[1e-9]), cudnn]) is cudnn


def test_a_summary_has_the_geometric_mean_and_the_worst(script, monkeypatch):
    shapes, result = script("table_shapes"), script("saved_runs").cases("gpu/forward")[0][0]
    ours = replace(result, round_seconds=[1.0])
    cases = [[ours, replace(result, kind="rival", round_seconds=[seconds])] for seconds in (0.5, 8.0)]
    monkeypatch.setattr(script("saved_runs"), "cases", lambda name: [*cases, [ours]])
    contest = shapes.Contest("work", "rival", ["any"], shapes.first_stage, shapes.fastest_rival)
    assert "| work | rival | 2.00x | **0.50x** |" in shapes.summary(contest, note="note")
