"""Each kind of fault, planted in a few lines of CUDA or in a copy of a rung, and beside it code that is right."""

import re
from pathlib import Path

import numpy as np
import pytest
from support.emulator import run_cuda
from support.params import F16, needs_nvrtc
from support.processes import edit

import attnkit
from attnkit import KernelError, UnsupportedError, lab
from attnkit.verify.cases import Shape

pytestmark = needs_nvrtc
COPY = """__shared__ __align__(16) float tile[256];
asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(unsigned(__cvta_generic_to_shared(tile + 4 * t))), "l"(x + 4 * t) : "memory");
"""  # noqa: E501
WAIT = 'asm volatile("cp.async.wait_all;" ::: "memory");'
MBARRIER = """__shared__ unsigned long long cell; const unsigned at = __cvta_generic_to_shared(&cell);
if (t == 0) asm volatile("mbarrier.init.shared.b64 [%0], COUNT;" :: "r"(at) : "memory"); __syncthreads();
asm volatile("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(at) : "memory");
asm volatile("{ .reg .pred p; L: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra L; }" :: "r"(at) : "memory");
"""

# A kernel's body, and a pattern for the message.
FAULTS = {
    "read-after-write": (
        "__shared__ float tile[64]; tile[t] = x[t];\nx[t] = tile[63 - t];",
        r"a race on shared memory, in block 0 of test.*write of 4 bytes at byte 128 of `tile`, which has 256, "
        r"by thread 32 at test\.cu:2.*earlier read there, by thread 31 at test\.cu:3\s+x\[t\] = tile\[63 - t\];",
    ),
    "write-after-read": (
        "__shared__ float tile[64]; tile[t] = x[t]; __syncthreads();\nx[t] = tile[t ^ 32];\ntile[t] = x[t + 64];"
        "__syncthreads(); x[t + 64] = tile[0];",
        r"a race on shared memory.*by thread \d+ at test\.cu:3.*by thread \d+ at test\.cu:4.*__syncthreads",
    ),
    "two-writes": (
        "__shared__ float cell; cell = x[t]; __syncthreads(); x[t] = cell;",
        r"a race on shared memory.*by thread 1 at test\.cu:2.*earlier write there, by thread 0",
    ),
    "within-a-warp": (
        "__shared__ float tile[64]; tile[t] = x[t];\nx[t] = tile[t ^ 1];",
        r"a race on shared memory.*by thread 0 at test\.cu:3.*by thread 1 at test\.cu:2.*__syncwarp",
    ),
    "cp.async-with-no-wait": (
        COPY + "__syncthreads();\nx[t] = tile[t];",
        r"asynchronous copy that was not waited for.*test\.cu:5.*the cp\.async of thread.*test\.cu:3",
    ),
    "cp.async-with-no-barrier": (
        COPY + WAIT + "\nx[t] = tile[255 - t];",
        r"a race.*write of 16 bytes.*test\.cu:3.*read there.*test\.cu:5",
    ),
    "past-an-array": ("x[t] = x[t + 193];", r"out of bounds.*read of 4 bytes at byte 1024 of an array.*thread 63 at"),
    "before-an-array": ("x[t - 1] = 0;", r"out of bounds.*write of 4 bytes at byte -4 of an array.*thread 0 at"),
    "past-an-array-in-every-lane": ("x[t] = x[256];", r"out of bounds.*byte 1024 of an array"),
    "past-an-array-in-a-loop": (
        '_Pragma("unroll 1") for (int i = t; i <= 256; i += 64) x[i] += 1;',
        r"out of bounds.*byte 1024 of an array.*thread 0 at",
    ),
    "null": ("x[t] = *(float*)(long long)x[0];", r"out of bounds.*address 0x0, which is near no array"),
    "past-a-tile": (
        "__shared__ float first[63], second[64]; first[t] = second[t] = x[t]; __syncthreads();"
        "x[t] = first[t / 2] + second[t / 2];",
        r"out of bounds.*byte 252 of `first`, which has 252, by thread 63",
    ),
    "past-dynamic-memory": (
        "extern __shared__ float rest[]; rest[t] = x[t]; __syncthreads(); x[t] = rest[0];",
        r"out of bounds.*byte 128 of dynamic shared memory, which has 128, by thread 32",
    ),
    "past-a-local-array": (
        "float own[8]; for (int i = 0; i < 8; ++i) own[i] = x[i]; x[t] = own[t];",
        r"out of bounds.*byte 32 of the thread's 32 bytes of local memory, by thread 8",
    ),
    "misaligned": ("((float4*)(x + 1))[t / 2] = float4{};", r"a misaligned access.*thread 0 at.*multiple of 16"),
    "misaligned-later": (
        '_Pragma("unroll 1") for (int i = 0; i < 2; ++i) ((float2*)(x + i))[t] = float2{x[255], x[254]};',
        r"a misaligned access.*multiple of 8",
    ),
    "uninitialised": (
        "__shared__ float tile[64]; if (t < 63) tile[t] = x[t]; __syncthreads();\nx[t] = tile[t];",
        r"uninitialised shared memory.*byte 252 of `tile`.*thread 63 at test\.cu:3",
    ),
    "barrier-in-half-a-warp": (
        "if (t < 16) { x[t] = 1;\n__syncthreads(); }\nx[t + 64] += __shfl_sync(~0u, x[0], 0);",
        r"a divergent barrier.*threads 0-15.*test\.cu:3",
    ),
    "barrier-in-one-warp": (
        "if (t < 32) { x[t] = 1;\n__syncthreads(); }\nx[t + 64] = x[0];",
        r"a divergent barrier.*threads 0-31 came to it at test\.cu:3.*threads 32-63 went round it",
    ),
    "named-barriers-that-never-meet": (
        'asm volatile("bar.sync %0, 64;" :: "r"(1 + t / 32));',
        r"a deadlock.*threads 0-31, waiting for barrier 1, which lacks 32 threads.*threads 32-63.*barrier 2",
    ),
    "mbarrier-that-lacks-an-arrival": (
        MBARRIER.replace("COUNT", "65"),
        r"a deadlock.*threads 0-63, waiting for phase 0 of an mbarrier, which lacks 1 arrivals.*test\.cu:5",
    ),
    "flag-that-nobody-sets": ("while (*(volatile float*)x == 0) {}", r"a deadlock.*memory to change.*test\.cu:2"),
    "assertion": ("assert(x[t] < 40);", r"the assertion `x\[t\] < 40` fails.*threads 40-63 at test\.cu:2"),
    "trap": ("if (t == 5) __trap();", r"a trap.*thread 5 at test\.cu:2"),
}
# A kernel's body, and the first 64 numbers that it leaves, where x held 0, 1, 2, ...
T = np.arange(64)
SOUND = {
    "barrier": ("__shared__ float tile[64]; tile[t] = x[t]; __syncthreads(); x[t] = tile[63 - t];", 63 - T),
    "syncwarp": ("__shared__ float tile[64]; tile[t] = x[t]; __syncwarp(); x[t] = tile[t ^ 1];", T ^ 1),
    "one-value-from-all": ("__shared__ float flag; flag = x[99]; __syncthreads(); x[t] = flag;", T * 0 + 99),
    "atomics": (
        "__shared__ int n; if (!t) n = 0; __syncthreads(); atomicAdd(&n, t); __syncthreads(); x[t] = n;",
        T * 0 + T.sum(),
    ),
    "cp.async": (COPY + WAIT + "__syncthreads(); x[t] = tile[255 - t];", 255 - T),
    "return-before-a-barrier": ("if (t >= 40) return; x[t] = 1; __syncthreads(); x[t] += 1;", np.where(T < 40, 2, T)),
    "mbarrier": (
        "__shared__ float s[64]; s[t] = x[t];" + MBARRIER.replace("COUNT", "64") + "x[t] = s[63 - t];",
        63 - T,
    ),
    "flag-that-a-later-warp-sets": (
        "volatile float* flag = x + 99; if (t == 63) *flag = 0; while (*flag) {} x[t] = 7;",
        T * 0 + 7,
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_with_its_lines_and_threads(name):
    body, message = FAULTS[name]
    with pytest.raises(KernelError, match=re.compile(message, re.DOTALL)):
        run_cuda(body, x=np.arange(256, dtype=np.float32), shared_bytes=128)


@pytest.mark.parametrize("name", SOUND)
def test_code_that_is_right_runs(name):
    body, wanted = SOUND[name]
    run_cuda(body, x=(x := np.arange(256, dtype=np.float32)))
    np.testing.assert_array_equal(x[:64], wanted)


def test_each_block_starts_with_uninitialised_shared_memory():
    body = "__shared__ float s[64]; if (blockIdx.x == 0) s[t] = x[t]; __syncthreads(); x[t] = s[63 - t];"
    with pytest.raises(KernelError, match="uninitialised shared memory, in block 1"):
        run_cuda(body, blocks=2, x=np.zeros(64, np.float32))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('asm volatile("sad.u32 %0, %0, %0, %0;" : "+r"(x[t]));', r"cannot run `sad\.u32`, at test\.cu:2"),
        ('asm volatile("add.sat.s32 %0, %0, %0;" : "+r"(x[t]));', r"cannot run `add\.sat\.s32`"),
        ("x[t] = *(int*)malloc(4);", "cannot run `call malloc`"),
        ('asm volatile("mov.u32 %0, %%pm0;" : "=r"(x[t]));', "reads %pm0"),
    ],
)
def test_what_it_cannot_run_is_named(body, message):
    with pytest.raises(UnsupportedError, match=message):
        run_cuda(body, x=np.zeros(64, np.int32))


def test_too_much_shared_memory_for_the_card():
    body = "extern __shared__ int rest[]; rest[t] = 1; x[t] = rest[t];"
    with pytest.raises(KernelError, match="needs 100000 bytes of shared memory, and the emulated T4 has 65536"):
        run_cuda(body, x=np.zeros(64, np.int32), shared_bytes=100_000, capability=75)


@pytest.mark.slow
@pytest.mark.usefixtures("in_empty_folder")
@pytest.mark.parametrize(
    ("rung", "old", "new", "message"),
    [
        ("gpu.tiled", "__syncthreads();  // the tiles are loaded", "", "a race on shared memory"),
        ("gpu.tiled", "__syncthreads();  // the tiles may be overwritten", "", "a race on shared memory"),
        ("gpu.mma", "ptx::cp_async_wait_all();", "", "asynchronous copy that was not waited for.*cp.async"),
        ("gpu.hopper", "    wait_for<Loader>(k);\n", "", "asynchronous copy that was not waited for.*TMA load"),
        ("gpu.fp8", "ptx::fence_proxy_async();  // keeps", "//", "may overtake an earlier read.*scales"),
    ],
)
def test_a_fault_in_a_copy_of_a_rung(rung, old, new, message):
    mine = lab.copy(rung, "mine.cu")
    edit(Path("mine.cu"), old, new)
    with lab.emulator(), pytest.raises(KernelError, match=re.compile(message, re.DOTALL)) as caught:
        attnkit.attention(*Shape(1, 1, 1, 128, 900, 64, 64).random_inputs(F16), stage=mine)
    assert re.search(r"by thread.* at .*mine\.cu:\d+", str(caught.value))
