"""`lab.inspect`, `lab.profile`, `lab.weights` and `lab.mask`."""

import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from support.inputs import on, problem, program_of
from support.params import F16, F32, both_devices, compilable
from support.processes import edit

import attnkit
from attnkit import gallery, lab
from attnkit.bench.__main__ import main
from attnkit.device import cuda_compiler, cuda_runtime
from attnkit.lab import heatmaps, inspection, nsight
from attnkit.verify.cases import VARIANTS, Shape

pytestmark = pytest.mark.usefixtures("in_empty_folder")


def test_the_assembly_of_a_cpu_stage(capsys):
    found = lab.inspect("cpu.naive", seq_len=20)
    assert "expf" in found.assembly
    assert "instructions" in repr(found)
    assert main(["--stages", "cpu.blocked", "--dtype", "float64", "--seq_len", "20", "--inspect", "assembly"]) == 0
    assert "attend" in (printed := capsys.readouterr().out)
    assert "expf" not in printed
    with pytest.raises(attnkit.UnsupportedError, match="not compiled by attnkit"):
        lab.inspect(lambda q, k, v: q, seq_len=20)


def tiled_binary(capability):
    pytest.importorskip("cuda.bindings")
    return cuda_compiler.build(program_of("gpu.tiled", problem(F32, 64), compilable(capability)))


@pytest.mark.parametrize("capability", [70, 80])
def test_resources_and_sass_need_no_gpu(capability):
    binary = tiled_binary(capability)
    found = [inspection.resources(binary, name) for name in ("tiled_scores", "tiled_softmax", "tiled_output")]
    assert [(shared, spilled) for _, shared, spilled in found] == [(4 * 16 * 33, 0), (0, 0), (4 * 16 * 32, 0)]
    assert all(16 <= registers <= 255 for registers, _, _ in found)
    sass = inspection.disassemble(binary.cubin)
    assert "FFMA" in sass
    assert set(re.findall(r"(?:EF_CUDA_SM|\.target\s+sm_)(\d+)", sass)) == {str(capability)}


def test_an_nvdisasm_that_refuses_the_binary_is_passed_over(monkeypatch):
    cubin, working = tiled_binary(80).cubin, list(cuda_runtime.find_tools("nvdisasm"))
    tools = [sys.executable, *working]  # Python fails on nvdisasm's flags
    monkeypatch.setattr(cuda_runtime, "find_tools", lambda name: tools)
    assert "FFMA" in inspection.disassemble(cubin)
    for left, reason in ((1, "cannot read this binary"), (0, "is not installed")):
        del tools[left:]
        with pytest.raises(attnkit.UnsupportedError, match=f"(?s){reason}.*pip install .*nvidia-cuda-nvdisasm"):
            inspection.disassemble(cubin)


@pytest.mark.gpu
def test_a_gpu_stage_is_inspected_without_running():
    stage = lab.copy("draft", "mine.cu")
    edit(Path("mine.cu"), "result(query, d) =", "(result.data + (1ll << 40))[d] =")
    found = lab.inspect(stage, seq_len=100, head_dim=64, batch_size=1, num_heads=3)
    (kernel,) = found.kernels
    assert (kernel.name, kernel.blocks, kernel.threads, kernel.shared_bytes) == ("forward", 6, 64, 4 * 32 * 128)
    assert 0 < kernel.resident_blocks * kernel.threads * kernel.registers <= 2**16
    assert 0 < kernel.occupancy <= 1
    assert ".entry forward" in found.ptx
    assert "mine.cu" in found.sass
    names = [each.name for each in lab.inspect(stage, seq_len=100, head_dim=64, backward=True).kernels]
    assert names == ["preprocess", "backward_queries", "backward_keys"]
    assert on("gpu", np.arange(4))[0].sum() == 6


def test_the_profilers_table():
    text = '"ID","Kernel Name","dram__bytes_read.sum","dram__bytes_write.sum","gpu__time_duration.sum"\n'
    (kernel,) = nsight.read_table(text + '"","","byte","byte","ns"\n"0","f<1, 2>","1,024","512","2,000"\n')
    assert kernel[:3] == ("f<1, 2>", 2e-6, 1536)


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("ncu"), reason="Nsight Compute is not on the PATH")
@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="the profiler needs the card to itself: use -n 0")
def test_nsight_compute_sees_one_call():
    found = lab.profile("gpu.tiled", "mine.ncu-rep", seq_len=256, batch_size=1, num_heads=4, head_dim=64, dtype=F16)
    assert [kernel.name for kernel in found.kernels] == ["tiled_scores", "tiled_softmax", "tiled_output"]
    assert found.modelled_bytes == 4 * 4 * 256 * 64 * 2
    assert found.measured_bytes > found.modelled_bytes / 2
    assert all(0 <= share <= 1 for kernel in found.kernels for share in kernel.busy.values())
    assert Path("mine.ncu-rep").stat().st_size > 0


@both_devices
@pytest.mark.parametrize("rows", [slice(3, None, 7), [40, -1, 0], 5, slice(None, None, -20)])
def test_weights_times_v_are_the_result(device, rows, monkeypatch):
    monkeypatch.setattr(heatmaps, "_SCORES_AT_ONCE", 200)
    shape = Shape(2, 4, 2, 50, 60, 8, 8)
    (q, k, v), options = shape.random_inputs(F32), VARIANTS["everything"](shape)
    del options["q_lengths"], options["kv_lengths"]
    found = lab.weights(*on(device, q, k), heads=[3, 0], rows=rows, sequence=1, **options)
    assert found.rows == np.ravel(np.arange(50)[rows]).tolist()
    wanted = attnkit.reference.attention(q, k, v, **options)[1, [3, 0]][:, found.rows]
    np.testing.assert_allclose(found.array @ v[1, [1, 0]], wanted, atol=1e-5, equal_nan=False)


def test_weights_take_keys_wider_than_any_value():
    q, k, v = Shape(1, 1, 1, 3, 5, 576, 8).random_inputs(F32)
    wanted = attnkit.reference.attention(q, k, v)[0]
    np.testing.assert_allclose(lab.weights(q, k).array @ v[0], wanted, atol=1e-5, equal_nan=False)


def test_the_array_of_weights_is_whole_or_an_error(monkeypatch):
    q, k, _ = Shape(1, 6, 6, 600, 20, 8, 8).random_inputs(F32)
    found = lab.weights(q, k)
    assert found.array.shape == (6, 600, 20)
    assert found.figure().get_suptitle() == "4 of 6 heads, 600 queries"
    monkeypatch.setattr(heatmaps, "MAX_UNASKED_WEIGHTS", 1000)
    for options, shown in (({}, "4 of 6 heads, 300 of 600 queries"), ({"heads": 1}, "1 heads, 300 of 600 queries")):
        found = lab.weights(q, k, **options)
        assert shown in str(found)
        with pytest.raises(ValueError, match=f"only {shown}.*pass both heads and rows"):
            found.array  # noqa: B018
    assert lab.weights(q, k, heads=slice(None), rows=slice(None)).array.shape == (6, 600, 20)


@pytest.mark.parametrize("heads", [1, 2])
def test_weights_take_labels(heads):
    q, k, _ = Shape(1, heads, heads, 2, 4, 8, 8).random_inputs(F32)
    figure = lab.weights(q, k, labels=["a", "$b$", " c", "\n"], rows=[1, 0]).figure()
    assert [x.get_text() for x in figure.axes[0].get_xticklabels()] == ["a", r"\$b\$", " c", r"\n"]
    assert [x.get_text() for x in figure.axes[0].get_yticklabels()] == [r"\n", " c"]
    figure = lab.weights(q, k, query_labels=["x", "y"]).figure()
    assert [x.get_text() for x in figure.axes[0].get_yticklabels()] == ["x", "y"]
    with pytest.raises(ValueError, match="labels must be a list of 4"):
        lab.weights(q, k, labels="abcd")


def test_one_bright_key_among_a_million_is_drawn():
    q, k = np.ones((2**20, 1), F32), np.zeros((2**20, 1), F32)
    k[123_457] = 50
    found = lab.weights(q, k, rows=[100, -1], causal=True)
    assert found.array[0, 1, 123_457] == pytest.approx(1)
    assert (found.array[0, 0] > 0).sum() == 101
    assert found.figure().axes[0].images[0].get_array().max() == pytest.approx(1)
    with pytest.raises(ValueError, match="choose fewer heads or rows"):
        lab.weights(q, k, rows=slice(None))
    with pytest.raises(ValueError, match="rows must be from"):
        lab.weights(q, k, rows=2**20)


@pytest.mark.parametrize(
    ("options", "tiles"),
    [
        ({}, [[2, 2, 2]] * 3),
        ({"causal": True}, [[1, 0, 0], [2, 1, 0], [2, 2, 1]]),
        ({"causal": True, "q_offset": 4}, [[2, 1, 0], [2, 2, 1], [2, 2, 2]]),
        ({"window": (2, 0)}, [[1, 0, 0], [1, 1, 0], [0, 1, 1]]),
        ({"mask_mod": gallery.documents([0] * 4 + [1] * 7)}, [[2, 0, 0], [0, 2, 2], [0, 2, 2]]),
        ({"mask": np.eye(11, dtype=bool)}, [[1, 0, 0], [0, 1, 0], [0, 0, 1]]),
        ({"cu_seqlens_q": [0, 3, 11], "cu_seqlens_k": [0, 3, 11], "sequence": 1, "causal": True}, [[1, 0], [2, 1]]),
    ],
)
def test_the_tiles_of_a_mask(options, tiles):
    assert lab.mask(11, block_q=4, block_kv=4, **options).tiles.tolist() == tiles


def test_the_tiles_of_indices_and_of_a_mask_array():
    chosen = lab.mask(
        6, block_q=2, block_kv=2, indices=[[1, -1], [1, 0], [2, 2], [-1, -1], [2, 0], [0, 2]], index_block=(1, 2)
    )
    assert chosen.tiles.tolist() == [[1, 2, 0], [0, 0, 1], [2, 0, 2]]
    assert chosen.figure().axes[0].images[0].get_array()[0].tolist() == [0, 0, 1, 1, 0, 0]
    assert lab.mask(6, block_q=2, block_kv=2, mask=np.tri(6, dtype=bool)).tiles.tolist() == [
        [1, 0, 0],
        [2, 1, 0],
        [2, 2, 1],
    ]


def test_the_picture_of_a_mask():
    found = lab.mask(6, 9, causal=True)
    assert (found.figure().axes[0].images[0].get_array() == np.tri(6, 9, 3)).all()
    found.save("mask.png")
    assert Path("mask.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="must end in"):
        found.save("mask.txt")
