"""The emulator and a real card, on the same inputs."""

import numpy as np
import pytest
from support.asserts import expect, require
from support.inputs import host, normal_like, on
from support.params import every_gpu_stage

import attnkit
from attnkit import lab
from attnkit.device import cuda_runtime
from attnkit.verify import gradients
from attnkit.verify.cases import Shape


@every_gpu_stage
def test_they_agree_within_the_accuracy_rule(stage, dtype):
    require(stage)
    inputs = Shape(1, 4, 2, 150, 200, 64, 64).random_inputs(dtype)
    d_out = normal_like(inputs[0])
    has_backward = stage.name in ("gpu.flash", "gpu.mma", "gpu.hopper")

    def results(q, k, v, d_out):
        if not has_backward:
            return attnkit.attention(q, k, v, causal=True, return_lse=True, stage=stage)
        pair, backward = attnkit.attention_vjp(q, k, v, causal=True, return_lse=True, stage=stage)
        return *pair, (found := backward(d_out)).q, found.k, found.v

    real = [host(x) for x in results(*on("gpu", *inputs, d_out))]
    with lab.emulator(cuda_runtime.current_gpu().capability):
        emulated = results(*inputs, d_out)
    expected = [*expect(stage, *inputs, causal=True), *gradients.expect(d_out, *inputs, causal=True).values()]
    for ours, theirs, rule in zip(emulated, real, expected, strict=False):
        assert (np.abs(ours.astype(float) - theirs.astype(float)) <= rule.allowed).all()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpu.tiled", "gpu.flash", "gpu.mma"])
def test_they_agree_on_registers_and_occupancy(name):
    require(attnkit.stage(name))
    sizes = {"dtype": "float16", "head_dim": 64, "batch_size": 1, "num_heads": 2, "seq_len": 256}
    real = lab.inspect(name, **sizes).kernels
    with lab.emulator(cuda_runtime.current_gpu().capability):
        assert lab.inspect(name, **sizes).kernels == real
