"""The benchmark's tables and plots explain themselves."""

import dataclasses
import re
from pathlib import Path

import pytest

from attnkit import lab
from attnkit.bench.__main__ import main
from attnkit.dispatch import registry
from attnkit.lab import planning
from attnkit.lab.results import names
from attnkit.lab.results.records import Peaks, Result
from attnkit.lab.timing import implementations, rivals
from attnkit.verify.cases import Shape

pytestmark = pytest.mark.usefixtures("in_empty_folder", "short_rounds")
HARDWARE = {"cpu": {"name": "A CPU", "threads": 2, "vectors": "AVX2"}, "gpu": {"name": "A GPU"}}


def made_up(name, kind="stage", seconds=1.0, traffic=1000, device="cpu", length=64, **fields):
    """Its peaks allow it to take 0.01 s."""
    result = Result(name, kind, device, "float32", Shape(1, 1, 1, length, length, 8, 8), False, [], 100, 1000)
    measured = {"round_seconds": [seconds], "error": 1e-7, "allowed_error": 2e-6}
    return dataclasses.replace(result, roof=Peaks("unit", 1e4, 1e12, traffic, 0), **measured | fields)


def run_of(*results):
    return lab.Run(list(results), HARDWARE, {})


def words(shown):
    return " ".join(str(shown).split())


def test_a_default_run_ends_with_a_key_and_with_commands_that_work(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(planning.cuda_runtime, "what_is_missing", lambda: "there is no GPU")
    monkeypatch.setitem(planning.DEFAULTS, "cpu", planning.Sizes(["float32"], [8], [1], [1], [20, 30]))
    assert main([]) == 0
    printed = capsys.readouterr().out
    assert printed.count("Speed-up is over numpy. The error limit is ") == 2
    assert len(re.findall(r"^(numpy|cpu\.\w+) .* ok$", printed, re.MULTILINE)) == 2 * 5
    meanings = ["numpy Plain NumPy", *(f"{x.name} {x.idea}" for x in registry.LADDER.values() if x.device == "cpu")]
    assert [words(printed).count(meaning) for meaning in meanings] == [1] * 5
    _, advice = printed.split("Next, try")
    assert main(re.search(r"--copy \S+ \S+", advice)[0].split()) == 0
    assert Path("mine.py").exists()
    assert main(["--num_runs", "1"]) == 0
    assert "Next, try" not in capsys.readouterr().out


def test_a_table_gives_each_rows_own_traffic_and_verdict():
    shown = words(
        run_of(
            made_up("numpy", "baseline", traffic=9_000_000, extra_bytes=3_000_000),
            made_up("cpu.naive", error=float("nan"), extra_bytes=5000),
            made_up("torch", "rival", seconds=2.0),
        )
    )
    assert "2.00x 9.0 MB 3.0 MB 1.0e-07 ok cpu.naive" in shown
    assert "2.00x 1.0 kB 5.0 kB nan WRONG torch" in shown
    assert "1.00x - - 1.0e-07 ok Speed-up is over torch. The error limit is 2.0e-06." in shown
    assert shown.endswith("2.0e-06. cpu.naive: the stored scores fit in the cache, so they add no traffic")


def test_8_bits_have_their_own_limit_and_an_unjudged_error_is_not_called_ok():
    in_8_bits = {"error_is_rms": True, "error": 0.03, "allowed_error": 0.05}
    shown = words(run_of(made_up("ours", **in_8_bits), made_up("theirs", "rival", checked=False, **in_8_bits)))
    assert shown.endswith("3.0% RMS Speed-up is over theirs. The error limit in 8 bits is 5.0% RMS.")
    assert shown.count("RMS ok") == 1


def test_ratios_to_a_rival_are_summarised_over_the_workloads():
    results = [
        made_up(name, kind, seconds, length=length)
        for length, theirs in ((16, 2.0), (32, 8.0))
        for name, kind, seconds in (("ours", "stage", 1.0), ("torch", "rival", theirs))
    ]
    assert "ours torch 4.00x 2.00x 8.00x 2 of 2" in words(run_of(*results))


@pytest.mark.parametrize(
    ("device", "seconds", "tools"),
    [("cpu", 1.0, {"--inspect"}), ("gpu", 1.0, {"--count", "--inspect", "--ncu"}), ("gpu", 0.0125, set())],
)
def test_a_result_far_below_its_ceiling_is_told_where_to_look(device, seconds, tools):
    roofline = run_of(made_up("mine", device=device, seconds=seconds)).roofline()
    assert set(re.findall(r"--[a-z]+", str(roofline))) == tools
    (entry,) = roofline.figure().axes[0].get_legend().get_texts()
    assert entry.get_text() == ("mine: 1.0%, far below both" if tools else "mine: 80.0%, compute-bound")


def test_bars_leave_out_what_was_skipped_and_name_the_rest_in_words():
    skipped = {"skipped": "it cannot", "round_seconds": []}
    results = made_up("numpy", "baseline"), made_up("cpu.simd"), made_up("flex", "rival", **skipped)
    (axes,) = run_of(*results, made_up("gpu.mma", device="gpu", **skipped))._bars().figure().axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["Plain NumPy", "cpu.simd"]
    assert registry.LADDER["cpu.simd"].idea in [text.get_text() for text in axes.texts]


@pytest.mark.parametrize("name", implementations.BASELINES | rivals.DEVICES | rivals.IN_8_BITS | rivals.ADAPTERS)
def test_every_baseline_and_rival_has_words_that_a_users_stage_of_that_name_does_not_get(name):
    assert names.label(made_up(name, "rival")) != name
    assert (names.label(made_up(name)), names.idea(made_up(name))) == (name, "")
