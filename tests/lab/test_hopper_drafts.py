"""Drafts that declare `tma` or `persistent`."""

from pathlib import Path

import numpy as np
import pytest
from support.params import needs_nvrtc

import attnkit
from attnkit import lab

pytestmark = [needs_nvrtc, pytest.mark.usefixtures("in_empty_folder")]
# Everything that docs/own-kernels.md promises of them. It may grow, and must never be edited to pass.
# Each tile of the result gets the sum of the three inputs' tiles, and its first element the number of thread blocks.
ADDS_BOXES = """
#include "attnkit_tma.cuh"
struct alignas(1024) Shared { Element q[BLOCK_Q][64], k[BLOCK_KV][64], v[BLOCK_KV][64]; u64 barrier; };
NEEDS_SHARED_MEMORY(Shared)
extern "C" __global__ __launch_bounds__(1) void forward(const Params p, const __grid_constant__ TensorMap q_map,
    const __grid_constant__ TensorMap k_map, const __grid_constant__ TensorMap v_map) {
  Shared& s = shared_memory<Shared>();
  auto& full = reinterpret_cast<ptx::Mbarrier&>(s.barrier);
  ptx::mbarrier_init(full, 1);
  for (u32 tile = blockIdx.x, n = 0; tile < p.batch * p.heads * (p.q_len / BLOCK_Q); tile += gridDim.x, ++n) {
    const Assignment a = my_queries(p, tile);
    ptx::fence_proxy_async();
    ptx::mbarrier_arrive_expect_tx(full, sizeof(s.q) + sizeof(s.k) + sizeof(s.v));
    ptx::tma_load(s.q, q_map, 0, a.first, a.head, a.batch, full);
    ptx::tma_load(s.k, k_map, 0, a.first, a.kv_head, a.batch, full);
    ptx::tma_load(s.v, v_map, 0, a.first, a.kv_head, a.batch, full);
    ptx::mbarrier_wait(full, n % 2);
    const auto out = p.out.of(a.batch, a.head);
    for (int row = 0; row < BLOCK_Q; ++row)
      for (int d = 0; d < V_DIM; ++d) {
        const int place = d ^ row % 8 * 8;
        out(a.first + row, d) = Output(float(s.q[row][place]) + s.k[row][place] + s.v[row][place]);
      }
    out(a.first, 0) = Output(float(gridDim.x));
  }
}
"""


def adds_boxes(block_kv=16, **declarations):
    return lab.kernel(ADDS_BOXES, **{"tma": True} | declarations, settings={"block_q": 8, "block_kv": block_kv})


def inputs(length=24):
    return np.random.default_rng(0).integers(-99, 99, (3, 2, 2, length, 16)).astype(np.float16)


@pytest.mark.parametrize(
    ("persistent", "length", "thread_blocks"), [(False, 24, 12), (5, 24, 5), (True, 24, 12), (True, 272, 132)]
)
def test_a_draft_gets_maps_of_each_call_and_the_thread_blocks_that_it_declares(persistent, length, thread_blocks):
    stage, (q, k, v) = adds_boxes(persistent=persistent), inputs(length)
    with lab.emulator():
        for arrays in ((q, k, v), (v, -q, k)):
            wanted = sum(arrays)
            wanted[..., ::8, 0] = thread_blocks
            np.testing.assert_array_equal(attnkit.attention(*arrays, stage=stage), wanted)


@pytest.mark.parametrize(
    ("capability", "columns", "block_kv", "message"),
    [(80, 16, 16, "compute capability 9.0"), (90, 12, 16, "aligned to 16 bytes"), (90, 16, 264, "at most 256 rows")],
)
def test_what_tma_cannot_do_is_refused(capability, columns, block_kv, message):
    with lab.emulator(capability), pytest.raises(attnkit.UnsupportedError, match=message):
        attnkit.attention(*inputs()[..., :columns].copy(), stage=adds_boxes(block_kv))


def test_the_signature_must_follow_the_declaration():
    with lab.emulator():
        with pytest.raises(attnkit.CompileError, match=r"must define .*forward\(const Params p\)"):
            attnkit.attention(*inputs(), stage=adds_boxes(tma=False))
        lab.copy("draft", "mine.cu")
        with pytest.raises(attnkit.CompileError, match="TensorMap v_map"):
            attnkit.attention(*np.ones((3, 8, 64), np.float16), stage=lab.kernel("mine.cu", tma=True))


@pytest.mark.parametrize("name", ["tma", "persistent"])
def test_only_a_draft_declares_them(name):
    lab.copy("gpu.hopper", "mine.cu")
    for given in (Path("mine.cu"), lambda q, k, v: v):
        with pytest.raises(ValueError, match=f"cannot declare {name}"):
            lab.kernel(given, **{name: True})
