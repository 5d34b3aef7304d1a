"""Sectors, bank conflicts and the other counts, against what follows from the addresses."""

import json
from pathlib import Path

import numpy as np
import pytest
from support.emulator import run_cuda
from support.params import F16, needs_nvrtc

import attnkit
from attnkit import lab
from attnkit.lab.results import counted_roofline
from attnkit.verify.cases import Shape

pytestmark = needs_nvrtc
SIZES = {"seq_len": 128, "head_dim": 64, "batch_size": 1, "num_heads": 1, "dtype": "float16"}


def by_line(counts, field, lines):
    return [getattr(counts.lines["test.cu", 3 + index], field) for index in range(len(lines))]


def test_sectors_of_one_warps_request():
    sectors = {"x[t]": 4, "x[t + 1]": 5, "x[2 * t]": 8, "x[32 * t]": 32, "x[999]": 1, "((float4*)x)[t]": 16}
    stores = [f"{place} = {{}}; __syncwarp();" for place in sectors]
    counts = run_cuda("\n".join(["", *stores]), threads=32, x=np.ones(1024, np.float32))
    assert by_line(counts, "sectors", stores) == list(sectors.values())
    assert by_line(counts, "global_bytes", stores) == [128] * 5 + [512]
    assert counts.total.global_requests == 6


def test_bank_conflicts_of_one_warps_request():
    conflicts = {
        "s[t]": 0,
        "s[7]": 0,  # a broadcast
        "s[2 * t]": 1,
        "s[32 * t]": 31,
        "s[33 * t]": 0,  # padding
        "s[32 * t + (5 ^ t)]": 0,  # a swizzle
        "sum(((float4*)s)[t])": 0,
        "sum(((float4*)s)[8 * t])": 28,
    }
    start = "__shared__ __align__(16) float s[1056]; for (int i = t; i < 1056; i += 32) s[i] = i;"
    loads = [f"__syncthreads(); x[t] += {place};" for place in conflicts]
    before = "float sum(float4 v) { return v.x + v.y + v.z + v.w; }"
    counts = run_cuda("\n".join([start, *loads]), before=before, threads=32, x=np.ones(32, np.float32))
    assert by_line(counts, "bank_conflicts", loads) == list(conflicts.values())
    assert by_line(counts, "barriers", loads) == [1] * len(loads)


def test_counts_add_up_over_warps_blocks_and_a_long_trace():
    body = '_Pragma("unroll 1") for (int i = 0; i < 1000; ++i) { x[t] = fmaf(x[t], 0.5f, 1); __syncthreads(); }'
    total = run_cuda(body, blocks=5, x=np.ones(64, np.float32)).total
    assert total == lab.Count(20_000, 20_000 * 128, 80_000, barriers=10_000, flops=640_000)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpu.mma", "gpu.hopper"])
def test_tensor_cores_do_both_products(name):
    with lab.emulator(count=True) as gpu:
        attnkit.attention(*Shape(1, 1, 1, 384, 256, 64, 64).random_inputs(F16), stage=name)
    total, products = gpu.counts.total, 4 * 384 * 256 * 64
    assert total.tensor_instructions > 0
    assert products <= total.flops < 1.2 * products


@pytest.mark.slow
def test_counts_show_beside_the_source_with_a_picture(tmp_path):
    counts = lab.count(["gpu.naive", "gpu.tiled"], **SIZES)
    assert counts.kernels["naive_scores"].sectors > 10 * counts.kernels["tiled_scores"].sectors
    assert "__syncthreads();  // the tiles are loaded" in str(counts)
    assert "data:image/png" in counts._repr_html_()
    for name, picture in (("counts.png", counts), ("roofline.png", counts.roofline())):
        picture.save(tmp_path / name)
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")


def test_only_cuda_can_be_counted():
    with pytest.raises(attnkit.UnsupportedError, match=r"only a stage in CUDA can be counted, and cpu\.naive"):
        lab.count("cpu.naive", **SIZES)
    with lab.emulator() as gpu, pytest.raises(ValueError, match="count=True"):
        gpu.counts  # noqa: B018


def test_the_rooflines_peaks_are_the_saved_ones():
    results = json.loads((Path(__file__).parents[1] / "fixtures/h100_ladder.json").read_text())["results"]
    roofs = [each["roof"] for each in results if each["device"] == "gpu" and each["kind"] == "stage" and each["roof"]]
    saved = {roof["unit"]: roof["flops_per_second"] for roof in roofs}
    for unit in ("float32 cores", "mma.sync", "wgmma"):
        assert counted_roofline.H100_FLOPS_PER_SECOND[unit] == pytest.approx(saved[unit], 1e-3)
    assert roofs[0]["bytes_per_second"] == pytest.approx(counted_roofline.H100_BYTES_PER_SECOND, 1e-3)
