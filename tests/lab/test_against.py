"""`run.against` and `--load A B` pair a result only with one of the same workload."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from support.inputs import on
from support.params import BF16, F32, both_devices
from support.processes import run_python

import attnkit
from attnkit import gallery, lab
from attnkit.bench import flags, from_flags
from attnkit.bench.__main__ import main
from attnkit.lab.planning import from_keywords
from attnkit.lab.results.run import Run
from attnkit.lab.workloads import digests, grids
from attnkit.verify.cases import Shape

pytestmark = pytest.mark.usefixtures("in_empty_folder", "short_rounds")
ROOT = Path(__file__).parents[2]
# Written by release 0.1.0, from the workloads of SAVED_OPTIONS. It must never be edited to pass.
SAVED = ROOT / "tests" / "fixtures" / "run_format_1.json"
LOWER = np.tri(40, dtype=bool)
SAVED_OPTIONS = [
    {},
    {"causal": True, "backward": True},
    {"mask": LOWER},
    {"mask_mod": gallery.sliding_window(9)},
    {"kv_lengths": [40, 30], "batch_size": 2},
    {"softcap": 5.0, "window": (3, 0)},
]
SMALL = {"seq_len": 40, "num_heads": 2, "head_dim": 16, "batch_size": 1, "dtype": "float32"}
X = Shape(1, 2, 2, 4, 4, 8, 8).random_inputs(F32)


def timed(**options):
    return lab.compare("cpu.simd", num_runs=1, **SMALL | options)


def pairs(shown):
    return len(re.findall(r"^cpu\.simd .*x +\d+%$", str(shown), re.MULTILINE))


def digest(options, device="cpu"):
    (workload,) = from_keywords(f"{device}.naive", **({} if "inputs" in options else SMALL) | options).workloads
    return digests.of_workload(workload, workload.task())


def digest_of_flags(arguments):
    workload = from_flags.plan(flags.parser().parse_args(["--device", "cpu", *arguments.split()])).workloads[0]
    return digests.of_workload(workload, workload.task())


def scaled(factor):
    return lambda score, b, h, q_pos, kv_pos: score * factor


def test_another_mask_has_no_match_though_it_hides_as_many(capsys):
    for name, mask in (("a.json", LOWER), ("b.json", LOWER.T), ("c.json", LOWER.copy())):
        timed(mask=mask).save(name)
    assert main(["--load", "a.json", "b.json"]) == 0
    printed = capsys.readouterr().out
    assert pairs(printed) == 0
    assert "With no match: 1 results before and 1 after" in printed
    assert pairs(lab.load("c.json").against(lab.load("a.json"))) == 1


def test_workloads_with_the_same_labels_stay_apart_within_a_run():
    first, second = timed(mask=LOWER), timed(mask=LOWER.T)
    both = Run(first.results + second.results, first.hardware, first.versions)
    assert repr(both).count("speed-up") == 2
    assert pairs(both.against(both)) == 2


@both_devices
@pytest.mark.parametrize(
    ("shared", "name", "first", "second"),
    [
        ({}, "mask", LOWER[0], LOWER[0][:, None]),
        ({}, "bias", np.zeros(40, BF16), np.ones(40, BF16)),
        ({}, "kv_lengths", [40], [3]),
        ({}, "q_lengths", np.array([40]), np.array([3])),
        ({"cu_seqlens_k": [0, 20, 40]}, "cu_seqlens_q", [0, 9, 40], [0, 31, 40]),
        ({}, "window", [3, 0], [0, 3]),
        ({"causal": True}, "q_offset", np.int64(0), np.int64(-30)),
        ({"causal": True, "q_offset": 0}, "kv_offset", [0], [30]),
        ({}, "scale", np.float32(1), np.float32(2)),
        ({}, "softcap", np.array(1.0), np.array(2.0)),
        ({"seed": 0}, "dropout", np.float32(0), np.float32(0.5)),
        ({}, "deterministic", np.True_, np.False_),
        ({}, "alibi_slopes", [1.0, 2.0], [0.0, 0.0]),
        ({}, "sinks", [1.0, 2.0], [0.0, 0.0]),
        ({}, "layout", "bhld", "blhd"),
        ({}, "mask_mod", gallery.sliding_window(3), gallery.sliding_window(30)),
        ({}, "mask_mod", gallery.sliding_window(3), gallery.chunked(3)),
        ({}, "mask_mod", gallery.documents(np.arange(40) // 4), gallery.documents(np.arange(40) % 10)),
        ({}, "score_mod", scaled(2.0), scaled(3.0)),
        ({}, "score_mod", lambda score, *_: np.tanh(score), lambda score, *_: np.sin(score)),
        ({}, "inputs", X, [X[0], X[2], X[1]]),
        ({"inputs": X, "kv_lengths": [4]}, "page_table", [[0]], [[0, 0]]),
    ],
)
def test_what_changes_the_work_changes_the_digest(device, shared, name, first, second):
    found = [digest(shared | {name: value}, device) for value in (first, first, second)]
    assert found[0] == found[1] != found[2]


@both_devices
def test_the_spelling_does_not(device):
    ids = attnkit.table(np.arange(40) // 4)
    first = {"window": (3, None), "kv_lengths": [9], "q_offset": 2, "sinks": [1, 2], "mask": LOWER}
    second = {"mask": np.asfortranarray(LOWER), "sinks": np.array([1, 2], F32), "q_offset": np.int32(2)}
    second |= {"kv_lengths": on(device, np.array([9], np.int32))[0], "window": [3, None], "dropout": 0.0}
    assert digest(first, device) == digest(second, device)
    by_hand = {"mask_mod": lambda b, h, q_pos, kv_pos: ids[q_pos] == ids[kv_pos]}
    assert digest(by_hand, device) == digest({"mask_mod": gallery.documents(np.arange(40) // 4)}, device)


def test_flags(monkeypatch):
    sizes = "--seq_len 40 --num_heads 2 --head_dim 16"
    assert digest_of_flags(f"{sizes} --window 3 0") == digest({"window": (3, 0)})
    found = {digest_of_flags(f"{sizes} {flag}") for flag in ("", "--mask", "--bias", "--sustained")}
    for width in (3, 30):
        Path("mine.py").write_text(f"near = lambda b, h, q, k: q - k < {width}")
        found.add(digest_of_flags(f"{sizes} --variant mine.py:near"))
    monkeypatch.setitem(grids.DECODE, "cpu", [grids.DECODE["cpu"][0]._replace(shape=Shape(1, 2, 2, 40, 40, 16, 16))])
    assert len(found | {digest_of_flags("--decode")}) == 7


def test_another_process_finds_the_same_digest():
    code = f"""
import numpy as np
from attnkit import gallery
from attnkit.lab.workloads import digests
from attnkit.lab.planning import from_keywords
options = dict(mask_mod=gallery.documents(np.arange(40) // 4), score_mod=lambda s, *_: s * 2.0, alibi_slopes=[1, 2])
(workload,) = from_keywords("cpu.simd", **{SMALL}, **options).workloads
print(digests.of_workload(workload, workload.task()))
"""
    options = {"mask_mod": gallery.documents(np.arange(40) // 4), "score_mod": scaled(2.0), "alibi_slopes": [1, 2]}
    assert run_python(code) == digest(options)


def test_digests_stay_as_they_were_saved():
    """If these change, new runs stop matching the ones that users have saved."""
    options = {"mask": LOWER, "kv_lengths": [9], "window": (3, 0), "q_offset": 0}
    function = {"mask_mod": lambda b, h, q_pos, kv_pos: q_pos - kv_pos < 3}
    assert [digest(each) for each in ({}, options, function)] == [
        "7c5ead219e107d4c",
        "1be20343a20d484b",
        "7cb3e2031c82cee7",
    ]


@pytest.mark.parametrize("options", SAVED_OPTIONS)
def test_a_run_of_format_1_matches_the_same_workload(options):
    old, new = lab.load(SAVED), timed(**options)
    assert pairs(new.against(old)) == pairs(old.against(new)) == 1


@pytest.mark.parametrize(
    "options", [{"mask": LOWER[0]}, {"mask_mod": gallery.sliding_window(2)}, {"kv_lengths": [4, 3], "batch_size": 2}]
)
def test_a_run_of_format_1_matches_no_other(options):
    assert "With no match: 7 results before and 1 after" in repr(timed(**options).against(lab.load(SAVED)))


@pytest.mark.parametrize(
    "path",
    [SAVED, SAVED.with_name("h100_ladder.json"), *sorted(ROOT.glob("notebooks/runs/*.json"))],
    ids=lambda x: x.name,
)
def test_a_saved_run_opens_whole(path):
    (run := lab.load(path)).save("again.json")
    saved, again = (json.loads(each.read_bytes()) for each in (path, Path("again.json")))
    for old, new in zip(saved.pop("results"), again.pop("results"), strict=True):
        assert old.items() <= new.items()
    assert saved == again
    assert "no match" not in repr(run.against(lab.load("again.json")))


def test_our_adapter_is_never_the_fastest_rival():
    run = lab.load(ROOT / "docs" / "runs" / "gpu" / "forward.json")
    before, worst_first = repr(run).split("Over the fastest rival, worst first")
    assert "adapter.gpu" in before
    assert "flash3" in worst_first
    assert "adapter.gpu" not in worst_first
