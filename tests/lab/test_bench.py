"""`python -m attnkit.bench`, at sizes too small for its timings to mean anything."""

import json
import zipfile

import numpy as np
import pytest
from support.asserts import require
from support.params import BF16, F16, F32, both_devices, needs_nvrtc

import attnkit
from attnkit import lab
from attnkit.bench import flags, from_flags
from attnkit.bench.__main__ import main
from attnkit.device import launch
from attnkit.dispatch import registry
from attnkit.dispatch.plans import Plan
from attnkit.lab.timing import checking, costs
from attnkit.lab.workloads import grids, specs
from attnkit.lab.workloads.cached import Cached
from attnkit.lab.workloads.extras import NO_EXTRAS, Extras
from attnkit.verify.cases import Shape

SMALL = ["--seq_len", "40", "--num_heads", "2", "--head_dim", "16", "--device", "cpu"]


@pytest.fixture
def bench(tmp_path, capsys, short_rounds):
    """Runs the benchmark, and gives its exit status, what it printed and what it saved."""

    def run(*arguments):
        path = tmp_path / "results.json"
        status = main(["--num-runs", "2", "--json", str(path), *map(str, arguments)])
        return status, " ".join(capsys.readouterr().out.split()), json.loads(path.read_text())

    return run


@pytest.fixture
def refusal(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit, match="2"):
            main(list(map(str, arguments)))
        return capsys.readouterr().err

    return run


@both_devices
@pytest.mark.parametrize(("job", "products"), [("jvp", 3), ("stats", 1)])
def test_the_jvp_and_the_statistics_are_timed_beside_the_forward_pass(bench, tmp_path, device, job, products):
    shape = "--batch_size", 1, "--num_heads", 2, "--seq_len", 150, "--head_dim", 64, "--dtype", "float16"
    status, _, saved = bench(f"--{job}", *shape, "--device", device, "--causal", "--sinks", "--verify")
    forward, other = saved["results"]
    assert (status, other["passed"], other["name"]) == (0, True, f"{forward['name']} {job}")
    assert other["flops"] == products * forward["flops"]
    assert str(lab.load(tmp_path / "results.json")).count("Speed-up is over") == 1  # they still share a table


@pytest.mark.gpu
def test_8_bits_show_their_rms_error_and_have_their_own_ceiling(bench):
    require(attnkit.stage("gpu.fp8"))
    status, printed, saved = bench(
        "--stages", "gpu.hopper", "gpu.fp8", "--dtype", "bfloat16", "--seq_len", 512, "--verify"
    )
    exact, approximate = saved["results"]
    assert (status, exact["error_is_rms"], approximate["error_is_rms"]) == (0, False, True)
    assert 0.02 < approximate["error"] < 0.045
    assert f"{approximate['error']:.1%} RMS" in printed
    assert (exact["roof"]["unit"], approximate["roof"]["unit"]) == ("wgmma", "8-bit wgmma")


@both_devices
def test_every_stage_is_verified_saved_and_plotted(bench, tmp_path, device):
    shape = [
        "--batch-size",
        2,
        "--num-heads",
        4,
        "--kv_heads",
        2,
        "--head-dim",
        64,
        "--seq_len",
        30,
        50,
        "--kv_len",
        70,
    ]
    status, printed, saved = bench(*shape, "--device", device, "--causal", "--verify", "--output", tmp_path / "a.png")
    names = ["numpy" if device == "cpu" else "cupy", *(name for name in registry.LADDER if name.startswith(device))]
    assert status == 0
    assert all(word in printed for word in [*names, "ms", "GFLOP/s", "GB/s", "traffic", "memory", "speed-up", "error"])
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert saved["format_version"] == 1
    assert saved["hardware"][device]["name"]
    assert saved["versions"]["numpy"] == np.__version__
    dtypes = ["float32"] if device == "cpu" else ["bfloat16", "float32"]
    ran = [(result["dtype"], result["name"]) for result in saved["results"]]
    assert ran == [(dtype, name) for dtype in dtypes for name in names * 2]
    first = saved["results"][0]
    assert first["shape"] == Shape(2, 4, 2, 30, 70, 64, 64)._asdict()
    assert first["flops"] == 2 * 128 * 8 * sum(range(41, 71))
    assert first["passed"]
    assert first["seconds"] == np.median(first["round_seconds"]) > 0


@pytest.mark.parametrize(("spoiler", "check_all_up_to"), [(1.0, 2**23), (1.0, 0), (np.nan, 0)])
def test_verify_fails_on_a_wrong_result(bench, monkeypatch, spoiler, check_all_up_to):
    right = Plan.forward

    def wrong(self, problem, operands):
        right(self, problem, operands)
        if self.stage.name == "cpu.simd":
            operands.out[0, -1, -1, -1] += spoiler

    monkeypatch.setattr(Plan, "forward", wrong)
    monkeypatch.setattr(checking, "_CHECK_ALL_UP_TO", check_all_up_to)
    status, printed, saved = bench(*SMALL, "--causal", "--stages", "cpu.blocked", "cpu.simd", "--verify")
    assert status == 1
    assert "WRONG: cpu.simd" in printed
    assert [result["passed"] for result in saved["results"]] == [True, False]


@both_devices
def test_options_and_functions_from_a_file(bench, tmp_path, device):
    file = tmp_path / "my: variants.py"
    file.write_text("near = lambda b, h, q, k: q - k < 3\ndef halved(s, b, h, q, k, by=2):\n    return s / by\n")
    options = ["--alibi", "--sinks", "--bias", "--softcap", 9, "--dropout", 0.1]
    options += ["--window", "none", 0, "--packed", 5, 30]
    functions = ["--variant", f"{file}:near", f"{file}:halved"]
    status, printed, saved = bench(
        *SMALL[2:6], "--dtype", "float16", "--device", device, *options, *functions, "--verify"
    )
    assert status == 0
    assert f"skipped {device}.naive: of the options" in printed
    last = next(result for result in reversed(saved["results"]) if not result["skipped"])
    assert last["options"][-3:] == ["packed lengths 5 30", "near", "halved"]
    assert last["flops"] == 2 * 32 * 2 * (3 * 35 - 2 * 3)
    assert last["passed"]


def test_samples_of_a_padded_batch_with_a_mask(bench, monkeypatch):
    monkeypatch.setattr(checking, "_CHECK_ALL_UP_TO", 0)
    status, _, saved = bench(*SMALL[2:], "--stages", "cpu.simd", "--lengths", 70, 9, "--mask", "--verify")
    assert status == 0
    assert saved["results"][0]["flops"] == pytest.approx(2 * 32 * 2 * 0.9 * (70**2 + 9**2), rel=0.03)


def test_a_slow_rung_is_skipped_and_the_top_one_is_not(bench):
    _, printed, saved = bench(*SMALL, "--stages", "cpu.naive,cpu.parallel", "--time_limit", 1e-12)
    assert "skipped cpu.naive: a call would take about" in printed
    assert [result["seconds"] is None for result in saved["results"]] == [True, False]


def test_a_rival_that_is_not_installed_is_reported(bench, without_torch):
    status, printed, _ = bench(*SMALL, "--stages", "cpu.simd", "--rivals")
    assert status == 0
    assert "skipped torch: it needs your own install of PyTorch" in printed


def plan(*arguments):
    return from_flags.plan(flags.parser().parse_args(arguments))


def test_stage_settings_and_threads():
    chosen = plan("--stages", "cpu.simd:block_q=64,block_kv=32,numpy", "cpu.parallel", "--threads", "3")
    names = [impl.name for impl in chosen.implementations]
    assert names == ["cpu.simd:block_q=64,block_kv=32", "numpy", "cpu.parallel:threads=3"]


@needs_nvrtc
@pytest.mark.parametrize(
    ("job", "in_float32"),
    [(job, "gpu.mma") for job in ("--grid gpu", "--grid gpu --backward", "--decode", "--stats")]
    + [(job, "gpu.flash") for job in ("--grid wide", "--jvp")],
)
def test_each_dtype_gets_the_best_stage_that_takes_it_and_no_other(job, in_float32):
    pytest.importorskip("cuda.bindings")
    with lab.emulator():
        chosen = plan(*job.split(), "--device", "gpu", "--dtype", "bfloat16", "float32")
    pairs = {(x.dtype.name, impl.name) for x in chosen.workloads for impl in chosen.implementations if impl.takes(x)}
    assert pairs == {("bfloat16", "gpu.hopper"), ("float32", in_float32)}


@pytest.mark.gpu
@pytest.mark.parametrize("job", ["--jvp", "--stats"])
def test_float32_is_timed_without_naming_a_stage(bench, job):
    status, _, saved = bench(job, *SMALL, "--device", "gpu", "--dtype", "float32", "--verify")
    assert (status, [result["passed"] for result in saved["results"]]) == (0, [True, True])


def test_the_cpu_grid():
    chosen = plan("--grid", "cpu")
    assert len({(workload.shape, workload.causal) for workload in chosen.workloads}) == 8
    assert [impl.name for impl in chosen.implementations] == ["cpu.parallel"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--seq_len 0", "at least 1"),
        ("--head_dim 513", "from 1 to 512"),
        ("--num_heads 4 --kv_heads 3", "multiple"),
        ("--seq_len 99999999", "benchmark's limit"),
        ("--stages cpu.quick", "no stage 'cpu.quick'"),
        ("--stages gpu.flash --device cpu", "gpu.flash runs on the GPU"),
        ("--grid cpu --seq_len 5", "--seq_len cannot be used with --grid"),
        ("--grid cpu --dropout 0", "--dropout cannot be used with --grid"),
        ("--window -1 0", "pass None"),
        ("--softcap 0", "above 0"),
        ("--packed 3 4 --seq_len 7", "--seq_len cannot be used with --packed"),
        ("--bias --seq_len 100000", "benchmark's limit"),
        ("--variant absent.py:f", "a file that exists"),
        ("--time_limit nan", "above 0"),
        ("--output plot.txt", "must end in"),
        ("--json no/such/folder.json", "cannot write"),
        ("--inputs a.npz --json a.npz", "different files"),
        ("--inputs absent.npz", "is not a file"),
        ("--stages absent.cu", "is not a file"),
        ("--matrix", "needs a stage"),
        ("--matrix --stages cpu.simd --seq_len 5", "--seq_len cannot be used with --matrix"),
        ("--sanitizer memcheck --stages cpu.simd", "is for GPU stages"),
        ("--tune --inspect --stages cpu.simd", "cannot be used with"),
        ("--inspect --stages cpu.simd cpu.naive", "takes one stage"),
        ("--ncu --stages cpu.simd", "profiles a GPU stage"),
        ("--load a.json --json a.json", "different files"),
        ("--load a b c", "an earlier one and a later one"),
        ("--roofline plot.txt", "must end in"),
    ],
)
def test_bad_flags_stop_the_run_at_once(refusal, arguments, message):
    assert message in refusal(*arguments.split())


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("dtype", [F16, BF16, np.dtype(">f4")], ids=str)
def test_inputs_from_a_file(bench, tmp_path, save, dtype):
    q, k, v = (np.asfortranarray(x[0].astype(dtype)) for x in Shape(1, 4, 2, 20, 30, 8, 5).random_inputs(F32))
    save(tmp_path / "my [layer].npz", v=v, q=q, k=k, notes=np.array({"never": "read"}))
    status, _, saved = bench("--inputs", tmp_path / "my [layer].npz", "--device", "cpu", "--verify")
    assert status == 0
    assert saved["results"][0]["dtype"] == dtype.name
    assert saved["results"][0]["shape"] == Shape(1, 4, 2, 20, 30, 8, 5)._asdict()


X = np.ones((3, 4), F32)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"query": X, "key": X, "value": X}, "named q, k and v, but has: query, key, value"),
        ({"q": np.array([{}]), "k": X, "v": X}, "allow_pickle"),
        ({"q": X, "k": X.astype(F16), "v": X}, "k must have the dtype of q"),
        ({"q": X, "k": X, "v": X * np.nan}, "v is empty or holds NaN"),
        ({"q": X[:0], "k": X, "v": X}, "q is empty"),
    ],
)
def test_unusable_arrays(refusal, tmp_path, contents, message):
    np.savez(tmp_path / "a.npz", **contents)
    assert message in refusal("--inputs", tmp_path / "a.npz")


def test_files_that_are_not_npz(refusal, tmp_path):
    np.save(tmp_path / "a.npy", X)
    assert "is not an .npz file" in refusal("--inputs", tmp_path / "a.npy")
    with zipfile.ZipFile(tmp_path / "b.npz", "w") as archive:
        for name in "qkv":
            archive.writestr(f"{name}.npy", b"\x93NUMPY\x01\x00broken")
    assert "cannot use" in refusal("--inputs", tmp_path / "b.npz")


@both_devices
def test_the_backward_pass_is_verified_and_counted(bench, device):
    status, printed, saved = bench(
        *SMALL, "--device", device, "--dtype", "float32", "--backward", "--deterministic", "--verify"
    )
    timed = [result for result in saved["results"] if not result["skipped"]]
    assert status == 0
    assert "deterministic, backward" in printed
    assert [result["name"] for result in timed] == (
        ["cpu.naive", "cpu.simd", "cpu.parallel"] if device == "cpu" else ["gpu.flash", "gpu.mma"]
    )
    assert all(result["backward"] and result["passed"] for result in timed)
    assert timed[0]["flops"] == 10 * 16 * timed[0]["shape"]["batch"] * 2 * 40 * 40


@pytest.mark.parametrize("spoiled", [None, "d_q", "d_k", "d_v"])
def test_a_sample_shows_a_wrong_gradient(bench, monkeypatch, spoiled):
    def backward(self, problem, operands, arrays):
        right(self, problem, operands, arrays)
        if spoiled:
            getattr(arrays, spoiled)[-1, -1, -1] *= 1.01

    right = Plan.backward
    monkeypatch.setattr(Plan, "backward", backward)
    monkeypatch.setattr(checking, "_CHECK_ALL_UP_TO", 0)
    status, _, _ = bench(*SMALL, "--seq_len", 200, "--stages", "cpu.simd", "--backward", "--verify")
    assert status == bool(spoiled)


def test_decoding_goes_round_copies_of_the_cache_beside_a_plain_read(bench, refusal, monkeypatch):
    def forward(self, problem, operands):
        caches.add(operands.k.ctypes.data)
        right(self, problem, operands)

    right, caches = Plan.forward, set()
    monkeypatch.setattr(Plan, "forward", forward)
    monkeypatch.setitem(grids.DECODE, "cpu", [grids.DECODE["cpu"][0]._replace(shape=Shape(1, 4, 1, 1, 128, 16, 16))])
    monkeypatch.setattr(specs, "_ROTATED_BYTES", 3 * 2 * 128 * 16 * 4)
    status, _, saved = bench("--decode", "--device", "cpu", "--verify")
    assert status == 0
    assert [(each["name"], each["passed"]) for each in saved["results"]] == [("read", None), ("cpu.parallel", True)]
    assert len(caches) == 3
    assert "--seq_len cannot be used with --decode" in refusal("--decode", "--seq_len", 5)


@pytest.mark.parametrize("name", grids.GRIDS)
def test_every_workload_of_a_grid_is_a_valid_call(name):
    for workload in grids.GRIDS[name]:
        on_cpu = workload._replace(device="cpu")
        on_cpu.check()
        assert on_cpu.problem().heads == workload.shape.heads


def test_forks_and_learned_parameters_in_a_grid(bench, monkeypatch):
    plain = specs.Workload("cpu", F32, Shape(3, 4, 1, 1, 40, 16, 16), False)
    learned = plain._replace(extras=Extras(("learned",), bias=True, wrt=("bias",)))
    monkeypatch.setitem(grids.GRIDS, "cpu", [plain._replace(cached=Cached(page_size=4, shared_keys=32)), learned])
    status, _, saved = bench("--grid", "cpu", "--verify")
    assert (status, saved["results"][0]["least_bytes"]) == (0, (32 + 3 * 8 + 3 * 4) * 32 * 4)
    status, _, saved = bench("--grid", "cpu", "--verify", "--backward")
    assert (status, [each["options"] for each in saved["results"]]) == (0, [["learned"]])
    assert learned._replace(backward=True).task().wrt == ("bias",)


def test_decode_from_a_kv_cache(bench, monkeypatch):
    kinds = Cached(), Cached(quantized=True), Cached(lengths=(128, 5, 5))
    cells = [grids.DECODE["cpu"][0]._replace(shape=Shape(3, 4, 1, 1, 128, 16, 16), cached=kind) for kind in kinds]
    monkeypatch.setitem(grids.DECODE, "cpu", cells)
    monkeypatch.setattr(specs, "_ROTATED_BYTES", 1)
    status, _, saved = bench("--decode", "--device", "cpu", "--verify")
    assert status == 0
    assert [(each["options"][1:], each["least_bytes"] - 3 * 4 * 32 * 4) for each in saved["results"]] == [
        ([], 384 * 128),
        (["8 bits"], 384 * 40),
        (["2 of 5 keys and 1 of 128 keys"], 138 * 128),
    ]


@pytest.mark.parametrize(
    ("length", "wanted"), [(5, range(5)), (40, range(40)), (129, [*range(32), *range(48, 80), *range(97, 129)])]
)
def test_samples_hold_32_rows_at_the_start_middle_and_end_once_each(monkeypatch, length, wanted):
    monkeypatch.setattr(checking, "_CHECK_ALL_UP_TO", 0)
    first_head, _ = checking.sampled_heads(specs.task(Shape(1, 1, 1, length, 9, 4, 4).random_inputs(F32)))
    assert [row for piece in first_head for row in range(length)[piece.rows[2]]] == list(wanted)


@pytest.mark.gpu
def test_the_programs_that_are_compiled_ahead_are_the_ones_that_run():
    plan = from_flags.plan(flags.parser().parse_args(["--device", "gpu", "--dtype", "bfloat16", "--seq_len", "200"]))
    launches, task = [], plan.workloads[0].task()
    with launch.watching(launches.append):
        for stage in (stage for stage in registry.stages() if stage.device == "gpu"):
            attnkit.attention(*task.inputs, stage=stage)
    assert launches
    assert plan.gpu_programs() == {each.function.program for each in launches}


@pytest.mark.parametrize("causal", [False, True])
def test_random_indices_are_visible_and_their_pairs_are_counted(causal):
    shape, extras = Shape(2, 4, 2, 37, 50, 8, 8), NO_EXTRAS.sparse((3, 4), 6)
    task = specs.Workload("cpu", F32, shape, causal, extras).task()
    lists = np.sort(task.operands.indices)
    assert ((lists[..., 1:] > lists[..., :-1]) | (lists[..., 1:] < 0)).all()
    assert (lists[0, 0, 0] >= 0).sum() == (4 if causal else 6)
    assert costs.flops(task) == costs._visible_flops(task) > 0
