"""`lab.emulator` around ordinary calls, and the workbench where there is no GPU."""

import gc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.asserts import as_dict, assert_each_meets, assert_meets, assert_same_bits
from support.inputs import normal_like
from support.params import F16, needs_nvrtc
from support.processes import edit, run_python

import attnkit
from attnkit import UnsupportedError, lab
from attnkit.bench.__main__ import main as bench
from attnkit.device import cuda_runtime, launch
from attnkit.emulator import memory
from attnkit.verify import accuracy, gradients
from attnkit.verify.cases import Shape

pytestmark = [needs_nvrtc, pytest.mark.usefixtures("in_empty_folder")]
without_a_gpu = pytest.mark.skipif(not cuda_runtime.what_is_missing(), reason="the workbench would use the GPU")
INPUTS = Shape(2, 2, 1, 40, 70, 64, 64).random_inputs(F16)
FLASH = {"stage": "gpu.flash", "causal": True}
SMALL = "--seq_len", "128", "--head_dim", "64", "--batch_size", "1", "--num_heads", "1", "--dtype", "float16"


def test_numpy_arrays_go_in_and_come_out():
    with lab.emulator() as gpu:
        out, lse = attnkit.attention(*INPUTS, return_lse=True, **FLASH)
        target = np.empty((*out.shape[:3], 128), F16)[..., ::2]
        assert attnkit.attention(*INPUTS, out=target, **FLASH) is target
        on_the_gpu = attnkit.attention(*map(gpu.asarray, INPUTS), **FLASH)
        assert "gpu.flash" in str(attnkit.explain(*INPUTS, **FLASH))
    assert (type(out), type(lse)) == (np.ndarray, np.ndarray)
    assert_meets(accuracy.expect(*INPUTS, causal=True), (out, lse))
    assert_same_bits(target, out)
    assert_same_bits(on_the_gpu.get(), out)


@pytest.mark.slow
def test_gradients_are_numpy_arrays_even_after_the_context():
    with lab.emulator():
        (out, lse), backward = attnkit.attention_vjp(*INPUTS, return_lse=True, **FLASH)
        direct = attnkit.attention_backward(d_out := normal_like(out), *INPUTS, out, lse, **FLASH)
    for found in (direct, backward(d_out)):
        assert type(found.q) is np.ndarray
        assert_each_meets(gradients.expect(d_out, *INPUTS, causal=True), as_dict(found))


def test_a_plain_call_is_never_emulated():
    launches = []
    with lab.emulator(), launch.watching(launches.append):
        attnkit.attention(*(x.astype(np.float32) for x in INPUTS))
        assert attnkit.explain(*INPUTS).stage.startswith("cpu.")
    assert not launches


@without_a_gpu
def test_it_ends_with_its_context_and_holds_for_one_thread():
    with lab.emulator(), ThreadPoolExecutor() as pool:
        attnkit.attention(*INPUTS, **FLASH)
        assert isinstance(pool.submit(attnkit.attention, *INPUTS, **FLASH).exception(), UnsupportedError)
    with pytest.raises(UnsupportedError, match=r"lab\.emulator"):
        attnkit.attention(*INPUTS, **FLASH)


def test_a_call_gives_its_memory_back():
    def held():
        attnkit.attention(*INPUTS, **FLASH)
        gc.collect()
        return len(memory.allocations())

    with lab.emulator():
        assert held() == held()


def test_the_card_decides_what_can_run():
    with lab.emulator(8.0) as gpu, pytest.raises(UnsupportedError, match=r"gpu\.hopper.*9\.0"):
        attnkit.attention(*INPUTS, stage="gpu.hopper")
    assert repr(gpu) == "<emulated A100>"
    with pytest.raises(ValueError, match=r"capability must be one of 7\.0, .*got 6\.1"), lab.emulator(6.1):
        pass


@pytest.mark.parametrize("tool", [lab.compare, lab.tune, lab.profile])
def test_it_gives_no_time(tool):
    with lab.emulator(), pytest.raises(UnsupportedError, match="emulat"):
        tool("gpu.flash", seq_len=64)


@pytest.mark.slow
def test_importing_attnkit_does_not_load_it():
    assert run_python("import sys, attnkit.lab; print('attnkit.emulator.linker' in sys.modules)") == "False"


@without_a_gpu
@pytest.mark.slow
def test_the_matrix_calls_a_missing_barrier_a_race(capsys):
    assert not bench(["--copy", "gpu.tiled", "mine.cu"])
    edit(Path("mine.cu"), "__syncthreads();  // the tiles may be overwritten", "")
    assert bench(["--stages", "mine.cu", "--matrix", "--dtype", "float32"]) == 1
    printed = " ".join(capsys.readouterr().out.split())
    assert "a race on shared memory" in printed
    assert "On the CPU, as an emulated H100" in printed


@without_a_gpu
@pytest.mark.slow
def test_the_draft_passes_the_matrix():
    lab.copy("draft", "mine.cu")
    report = lab.verify(lab.kernel("mine.cu", dims=[32]), dtype="float16")
    assert report.passed
    assert "emulated H100" in str(report)


@without_a_gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "shown"), [("--inspect", "registers"), ("--count", "sectors"), ("--roofline", "No speed was measured")]
)
def test_the_workbench_looks_inside(capsys, flag, shown):
    assert not bench(["--copy", "gpu.flash", "mine.cu"])
    assert not bench(["--stages", "mine.cu", *SMALL, flag])
    printed = " ".join(capsys.readouterr().out.split())
    assert shown in printed
    assert "emulated H100" in printed
