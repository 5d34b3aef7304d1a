"""gpu.mma on the cards that the tests do not have: its choice of tiles, their binaries, and their results here."""

import re

import numpy as np
import pytest
from support.asserts import assert_accurate, require
from support.inputs import kernel_of, problem, program_of
from support.params import BF16, F16, F32, F64, SHARED_KB, card, compilable, needs_nvrtc

import attnkit
from attnkit.core.problem import Problem
from attnkit.device import cuda_compiler, cuda_runtime
from attnkit.dispatch import registry
from attnkit.gpu.stages import GpuStage
from attnkit.verify.cases import Shape

MMA = attnkit.stage("gpu.mma")
CAPABILITIES = [80, 86, 89, 90, 100, 120]


def tiles_of(traced, gpu, stage=MMA):
    return kernel_of(stage, traced).tiles(traced, gpu)


def test_it_claims_every_card_from_8_0():
    assert [capability for capability in SHARED_KB if not MMA.why_not_on(capability)] == CAPABILITIES


@pytest.mark.parametrize("capability", SHARED_KB)
def test_it_is_the_default_wherever_hopper_cannot_run(monkeypatch, capability):
    monkeypatch.setattr(GpuStage, "why_unavailable", lambda stage: stage.why_not_on(capability))
    monkeypatch.setattr(Problem, "device", "gpu")

    def default(dtype, dim):
        return registry.choose(None, problem(dtype, dim)).name

    tensor_cores = "gpu.mma" if capability >= 80 else "gpu.flash"
    assert {default(F16, 1), default(BF16, 256), default(F16, 512)} == {
        "gpu.hopper" if capability == 90 else tensor_cores
    }
    assert {default(F32, 1), default(F32, 256)} == {tensor_cores}
    assert {default(F64, 64), default(F32, 257)} == {"gpu.flash"}


@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_the_tiles_of_every_dim_fit_the_card(capability, dtype):
    gpu, slots = card(capability), 1 if dtype == F32 else 2
    for dim in range(1, 257):
        for v_dim in (1, dim, 256):
            tiles = tiles_of(problem(dtype, dim, v_dim), gpu)
            assert (tiles.dim >= dim, tiles.v_dim >= v_dim) == (True, True)
            width, v_width = (-(-size // 64) * 64 for size in (dim, v_dim))
            elements = tiles.block_q * width + slots * tiles.block_kv * (width + v_width)
            assert elements * dtype.itemsize + 1024 <= gpu.shared_bytes


def test_tiles_follow_the_shared_memory():
    blocks = {capability: tiles_of(problem(BF16, 256), card(capability))[2:4] for capability in CAPABILITIES}
    assert blocks == {80: (128, 32), 86: (64, 32), 89: (64, 32), 90: (128, 64), 100: (128, 64), 120: (64, 32)}


def assert_compiles_and_fits(program, gpu):
    binary = cuda_compiler.build(program)
    assert "warning" not in binary.log
    assert 0 < binary.shared_bytes <= gpu.shared_bytes
    return binary


@pytest.mark.slow
@needs_nvrtc
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize(
    ("capability", "dim"),
    [
        *((capability, dim) for capability in (80, 86, 90) for dim in (64, 128, 192, 256)),  # each size of memory
        *((capability, dim) for capability in (89, 100, 120) for dim in (128, 256)),
        *((86, dim) for dim in (1, 50, 100)),  # narrow copies
    ],
)
def test_it_compiles_and_fits(capability, dim, dtype):
    gpu = compilable(capability)
    binary = assert_compiles_and_fits(program_of(MMA, problem(dtype, dim, causal=dim != 128), gpu), gpu)
    assert all(instruction in binary.ptx for instruction in ("mma.sync", "ldmatrix", "cp.async"))
    # A few registers may be spilled, but never a tile.
    assert int(re.search(r"(\d+) bytes spill stores", binary.log)[1]) <= 192


@pytest.mark.slow
@needs_nvrtc
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_the_second_kernel_for_float32_compiles_and_fits(capability):
    gpu = compilable(capability)
    assert_compiles_and_fits(kernel_of(MMA, problem(F32, 64)).programs(problem(F32, 64), gpu)[1], gpu)


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
@pytest.mark.parametrize("dim", [64, 128, 192, 256])
@pytest.mark.parametrize("capability", [80, 86])
def test_the_tiles_of_cards_with_less_memory(capability, dim, dtype, causal):
    require(MMA)
    if card(capability).shared_bytes > cuda_runtime.current_gpu().shared_bytes:
        pytest.skip("this card has less shared memory still")
    tiles = tiles_of(problem(dtype, dim), card(capability))
    stage = attnkit.stage(MMA, block_q=tiles.block_q, block_kv=tiles.block_kv)
    assert tiles_of(problem(dtype, dim), cuda_runtime.current_gpu(), stage) == tiles
    assert_accurate(stage, *Shape(2, 2, 1, 301, 1100, dim, dim).random_inputs(dtype), causal=causal)


@pytest.mark.gpu
def test_fewer_keys_in_a_block_than_the_threads_copy_at_once():
    assert_accurate(attnkit.stage(MMA, block_kv=16), *Shape(1, 2, 1, 200, 170, 256, 256).random_inputs(F16))


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [100, 1024, 4608, 2**21])
def test_float32_meets_the_rule_on_identical_terms(keys):
    values = np.broadcast_to(np.linspace(0.1, 1.9, 16, dtype=F32), (keys, 16))
    assert_accurate(MMA, np.zeros((3, 1), F32), np.ones((keys, 1), F32), values)
