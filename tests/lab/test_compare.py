"""`lab.compare`, its plots and roofline, and the files that hold a run."""

import csv
import dataclasses
import json
import os
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from support.asserts import require
from support.params import BF16, F32, SHARED_KB, both_devices, card, compilable

import attnkit
from attnkit import gallery, lab
from attnkit.bench.__main__ import main
from attnkit.device import cuda_compiler, cuda_runtime
from attnkit.dispatch import registry
from attnkit.lab.results.records import Peaks, Result
from attnkit.lab.results.run import Run
from attnkit.lab.timing import costs, gpu_peaks, implementations, rivals
from attnkit.lab.workloads import specs
from attnkit.verify.cases import Shape

pytestmark = pytest.mark.usefixtures("in_empty_folder", "short_rounds")
SMALL = {"seq_len": 40, "num_heads": 2, "head_dim": 16, "num_runs": 1}
HARDWARE = {"cpu": {"name": "A CPU", "cores": 2, "threads": 2, "vectors": "AVX2"}}
# A file of format version 1 with only the keys that it must have. It must never be edited to pass.
VERSION_1 = """{"format_version": 1, "versions": {"attnkit": "0.1.0"},
 "hardware": {"cpu": {"name": "A CPU", "cores": 2, "threads": 2, "vectors": "AVX2"}},
 "results": [{"name": "cpu.simd", "kind": "stage", "device": "cpu", "dtype": "float32", "causal": true,
  "shape": {"batch": 1, "heads": 8, "kv_heads": 4, "q_len": 512, "kv_len": 512, "dim": 64, "v_dim": 64},
  "flops": 268959744, "least_bytes": 3145728, "round_seconds": [0.004, 0.002, 0.003], "seconds": 0.003,
  "extra_bytes": 500, "error": null, "allowed_error": 1e-05, "passed": false, "skipped": null}]}"""


def made_up(name="mine", length=64, dim=8, seconds=1.0, roof=None):
    shape = Shape(1, 1, 1, length, length, dim, dim)
    return Result(name, "stage", "cpu", "float32", shape, False, [], 100, 10, False, [seconds], 0, 0.0, 1.0, roof=roof)


def test_a_sweep_runs_every_combination():
    run = lab.compare(["numpy", "cpu.simd"], **SMALL | {"seq_len": [20, 40], "dtype": [np.float16, "float32"]})
    assert [(x.dtype, x.shape.q_len, x.name, x.passed) for x in run.results] == [
        (dtype, length, name, True)
        for dtype in ("float16", "float32")
        for length in (20, 40)
        for name in ("numpy", "cpu.simd")
    ]
    assert "speed-up" in repr(run)
    assert len(run.plot().figure().axes) == 2 * 4
    assert "data:image/png" in run.roofline()._repr_html_()


@pytest.mark.parametrize(
    "options",
    [
        {"layout": "blhd", "scale": 0.7, "causal": True, "q_offset": 5, "kv_len": 70},
        {"layout": "blhd", "backward": True},
        {"mask_mod": gallery.sliding_window(9), "options_for": lambda shape: {"bias": np.ones(shape[3:5], F32)}},
        {"cu_seqlens_q": [0, 9, 40], "cu_seqlens_k": [0, 30, 40]},
    ],
)
def test_any_option_of_attention(options):
    baseline, stage = lab.compare(["numpy", "cpu.simd"], **SMALL, **options).results
    assert baseline.skipped
    assert stage.passed


def test_a_0d_array_stands_for_its_number():
    def results(number):
        keywords = SMALL | {"causal": True, "backward": False, "time_limit": 9.0, "q_offset": 3, "softcap": 2.0}
        sizes = {"block_q": 4, "batch_size": 2, "num_heads": 2, "sequence": 1, "head": 1}
        declared = {"version": number(1), "dims": number(8), "settings": {"tile": number(4)}}
        (result,) = lab.compare("cpu.simd", **{name: number(x) for name, x in keywords.items()}).results
        tiles = lab.mask(number(16), causal=True, **{name: number(x) for name, x in sizes.items()}).tiles
        weights = lab.weights(q, q, heads=number(1), rows=number(2), sequence=number(1)).array
        stage = lab.kernel(lambda q, k, v, tile: v, **declared)
        return result.shape, result.workload_digest, tiles.tolist(), weights.tolist(), repr(stage.declared)

    q = Shape(2, 2, 2, 4, 4, 8, 8).random_inputs(F32)[0]
    assert results(np.array) == results(lambda x: x)


def test_a_rivals_dropout_is_not_held_to_our_kept_set(monkeypatch):
    monkeypatch.setattr(rivals, "import_first", lambda: None)
    monkeypatch.setattr(rivals, "prepare", lambda name, task, threads: lambda: task.inputs[2])
    found = [lab.compare("torch", **SMALL, dropout=share, seed=0).results[0].passed for share in (0.5, 0.0)]
    assert found == [None, False]


def test_inputs_in_pages():
    q, k, v = (np.random.default_rng(0).standard_normal(x, F32) for x in [(2, 2, 3, 8), (5, 1, 4, 8), (5, 1, 4, 8)])
    (result,) = lab.compare("cpu.simd", inputs=(q, k, v), page_table=[[4, 0], [1, 3]], kv_lengths=[8, 5]).results
    assert result.passed
    assert result.flops == 2 * 16 * 2 * 3 * (8 + 5)


def test_a_drafts_limits_set_the_defaults_and_a_wrong_result_is_marked():
    stage = lab.kernel(lambda q, k, v: v, name="$^{ <b>[red]", dtypes="float16", dims=[8])
    run = lab.compare(stage, seq_len=[20, 30], num_runs=1)
    assert [(x.dtype, x.shape.dim, x.passed) for x in run.results] == [("float16", 8, False)] * 2
    assert all(text in repr(run) for text in ("WRONG", stage.name))
    assert "&lt;b&gt;[red]" in run._repr_html_()
    for picture in (run.plot(), run.roofline(), run._bars()):
        picture.save("a.svg")
        assert "WRONG" in Path("a.svg").read_text()


@pytest.mark.parametrize(
    ("stages", "options", "error", "message"),
    [
        ([lambda q, k, v: q, lambda q, k, v: v], {}, ValueError, "two stages are called <lambda>"),
        ([], {}, ValueError, "at least one"),
        ("cpu.simd", {"length": 5}, TypeError, "no option 'length'"),
        ("cpu.simd", {"seq_len": [4, 0]}, ValueError, "seq_len must be from 1"),
        ("cpu.simd", {"seq_len": range(1, 2000)}, ValueError, "the limit is 1000"),
        ("cpu.simd", {"dtype": "int8"}, ValueError, "dtype must be one of"),
        ("cpu.simd", {"inputs": np.ones((3, 2, 2)), "seq_len": 4}, ValueError, "cannot be given with inputs"),
    ],
)
def test_bad_arguments(stages, options, error, message):
    with pytest.raises(error, match=message):
        lab.compare(stages, **options)


@pytest.mark.parametrize(
    ("roof", "bound", "share"),
    [
        (Peaks("unit", 200, 100, 10, 0.1), "compute", 0.5),
        (Peaks("unit", 200, 100, 80, 0.1), "memory", 0.8),
        (Peaks("unit", 204, 100, 10, 0.1), "neither", 100 / 204),
        (Peaks("unit", 8000, 1000, 20, 0.1), "neither", 0.02),
        (Peaks("unit", 1000, 1000, 10, 0.6), "launch", 0.1),
    ],
)
def test_verdicts(roof, bound, share):
    result = made_up(roof=roof)
    assert (result.bound, result.share_of_ceiling) == (bound, pytest.approx(share))
    assert f"{share:.1%} {bound}" in " ".join(repr(Run([result], HARDWARE, {}).roofline()).split())


@pytest.mark.parametrize(
    ("name", "heads", "length", "passes"),
    [
        ("numpy", 1, 64, 0),
        ("numpy", 8, 512, 8),  # one array of scores would fit, but it holds three
        ("cpu.naive", 8, 512, 0),  # it holds one head's at a time
        ("cpu.naive", 1, 2048, 4),  # they alone fill the cache
        ("cpu.simd", 1, 2048, 0),
    ],
)
def test_the_traffic_model_counts_scores_that_outgrow_the_cache(name, heads, length, passes):
    (result,) = lab.compare(name, num_heads=heads, head_dim=1, seq_len=length, num_runs=1).results
    assert result.roof.modelled_bytes - result.least_bytes == passes * 4 * heads * length**2


def test_a_functions_traffic_includes_what_it_allocates():
    (result,) = lab.compare(lambda q, k, v: v * np.ones(2**23, F32)[0], **SMALL).results
    assert result.roof.modelled_bytes - result.least_bytes == pytest.approx(2 * 2**25, rel=0.01)


@pytest.mark.parametrize(
    ("name", "shape", "megabytes"),
    [
        ("gpu.naive", Shape(1, 16, 16, 2048, 2048, 128, 128), 1605),
        ("gpu.tiled", Shape(1, 16, 16, 2048, 2048, 128, 128), 1574),
        ("gpu.hopper", Shape(4, 16, 16, 2048, 2048, 128, 128), 127),
        ("gpu.hopper", Shape(1, 1, 1, 131072, 131072, 128, 128), 604),
    ],
)
def test_the_traffic_model_is_near_what_nsight_compute_counted_on_an_h100(name, shape, megabytes, monkeypatch):
    monkeypatch.setattr(cuda_runtime, "current_gpu", lambda: card(90)._replace(l2_bytes=50 * 2**20))
    task = specs.task([np.broadcast_to(np.zeros((), BF16), each) for each in shape.arrays()])
    task = task._replace(problem=replace(task.problem, gpu_id=0))
    extra = costs.excess_bytes(implementations.from_stage(registry.stage(name)), task, 128, 132)
    assert (task.problem.least_bytes() + extra) / 1e6 == pytest.approx(megabytes, rel=0.07)


def test_sizes_that_follow_the_swept_one_share_a_plot():
    results = [made_up(length=length, dim=dim) for dim in (8, 16) for length in (64, 128)]
    assert len(Run(results, HARDWARE, {}).plot().figure().axes) == 2 * 4
    (line,) = Run([results[3], results[0]], HARDWARE, {}).plot().figure().axes[0].lines
    assert line.get_xydata().tolist() == [[64, 1000], [128, 1000]]


@both_devices
def test_a_saved_run_reloads_whole(device):
    run = lab.compare([f"{device}.naive", f"{device}.simd" if device == "cpu" else "gpu.flash"], **SMALL, softcap=3.0)
    run.save("run.json")
    again = lab.load("run.json")
    assert (again.hardware, again.versions) == (run.hardware, run.versions)
    assert repr(again.results) == repr(run.results)
    assert again.results[0].skipped
    assert again.results[1].roof.flops_per_second > 0


@pytest.mark.parametrize("error", [np.nan, np.inf])
def test_a_wrong_result_with_an_undecodable_name_reloads_as_wrong(error):
    name = os.fsdecode(b"caf\xe9.cu")
    Run([dataclasses.replace(made_up(name), error=error)], HARDWARE, {}).save("run.json")
    (result,) = lab.load("run.json").results
    assert (result.name, result.passed, np.isnan(result.error)) == (name, False, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_version_1(encoding):
    Path("old.json").write_text(VERSION_1, encoding)
    run = lab.load("old.json")
    (result,) = run.results
    assert (result.seconds, result.shape.kv_heads, result.passed, result.bound) == (0.003, 4, False, None)
    with pytest.raises(ValueError, match="no result of this run has peaks"):
        run.roofline()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VERSION_1[:300], "does not hold attnkit's results"),
        ("[]", "does not hold"),
        (VERSION_1.replace("0.004, 0.002, 0.003", ""), "no usable"),
        (VERSION_1.replace("0.004", "NaN"), "no usable"),
        (VERSION_1.replace("0.004", "Infinity"), "no usable"),
        (VERSION_1.replace("0.004", "1" + 400 * "0"), "does not hold"),
        (VERSION_1.replace("268959744", '"many"'), r"Expected `int`.* at `\$.flops`"),
        (VERSION_1.replace('"dtype": "float32",', ""), "missing required field `dtype`"),
        (VERSION_1.replace('"results": [', '"results": [7, '), "does not hold"),
        (VERSION_1.replace(": 1,", ": 2,", 1), "format version 2"),
    ],
)
def test_a_damaged_file(text, message):
    Path("run.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        lab.load("run.json")


def test_csv_keeps_names_as_text():
    names = ["=1+1", 'a,"b"\nc', "é"]
    Run([made_up(name, roof=Peaks("unit", 200, 100, 10, 0)) for name in names], HARDWARE, {}).save("run.csv")
    with open("run.csv", newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["name"] for row in rows] == ["'=1+1", *names[1:]]
    assert [rows[0][key] for key in ("q_len", "seconds", "bound", "share_of_ceiling")] == [
        "64",
        "1.0",
        "compute",
        "0.5",
    ]


def test_two_runs_from_the_command_line(capsys):
    Run([made_up(seconds=3), made_up("gone")], HARDWARE, {}).save("before.json")
    Run([made_up(seconds=2), dataclasses.replace(made_up(), causal=True)], HARDWARE, {}).save("after.json")
    assert main(["--load", "before.json", "after.json"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "mine 3,000 2,000 1.50x" in printed
    assert "1 results before and 1 after" in printed


def test_a_sweep_from_the_command_line(capsys):
    flags = "--stages cpu.simd --seq_len 30 --head_dim 8 16 --batch_size 1 2 --num_runs 1 --json a.json"
    assert main([*flags.split(), "--plot", "a.png", "--roofline", "b.png", "--csv", "a.csv"]) == 0
    assert "Roofline, CPU" in capsys.readouterr().out
    assert (
        len(json.loads(Path("a.json").read_text())["results"]) == len(Path("a.csv").read_text().splitlines()) - 1 == 4
    )
    assert {Path(name).read_bytes()[:4] for name in ("a.png", "b.png")} == {b"\x89PNG"}


@pytest.mark.parametrize("capability", SHARED_KB)
def test_the_peak_kernels_compile(capability):
    pytest.importorskip("cuda.bindings")
    binary = cuda_compiler.build(gpu_peaks.program(compilable(capability)))
    assert ("mma.sync" in binary.ptx, "wgmma" in binary.ptx) == (capability >= 80, capability == 90)
    assert "Performance Loss" not in binary.log


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype", "unit", "kernels"),
    [
        ("gpu.tiled", "float64", "float64 cores", ["tiled_scores", "tiled_softmax", "tiled_output"]),
        ("gpu.mma", "float32", "mma.sync / 3", ["mma_forward", "flash_forward"]),
        ("gpu.hopper", "float16", "wgmma", ["hopper_forward"]),
    ],
)
def test_each_kernel_is_timed_and_the_unit_found(name, dtype, unit, kernels):
    require(registry.stage(name))
    (result,) = lab.compare(name, dtype=dtype, seq_len=2048, head_dim=64, num_runs=1).results
    assert result.roof.unit == unit
    assert [kernel.name for kernel in result.kernels] == kernels
    assert all(kernel.seconds > 0 for kernel in result.kernels)


@pytest.mark.gpu
def test_a_function_on_the_gpu_beside_a_draft():
    function = lab.kernel(lambda q, k, v, causal: attnkit.attention(q, k, v, causal=causal), device="gpu")
    run = lab.compare(
        [function, lab.copy("draft", "mine.cu"), "cupy"], seq_len=100, batch_size=1, causal=True, num_runs=1
    )
    assert [result.passed for result in run.results] == [True] * 6
